"""One rank of `links.py`: checks and times a list of cases under one library."""

import asyncio
import json
import sys
import time

import harness
import numpy as np
import sweep_rank
import uvloop
from calls import longest_turn

import aiocomm
from aiocomm._arrays.dtypes import extension_dtype
from aiocomm._cli.bench import sweep

#: The relative error (L2) that an allreduce may have.
TOLERANCE = {"float32": 1e-6, "bfloat16": 0.015, "int8": 0.015}


def noise(rank, count, dtype):
    """Normally distributed floats, or integers that no codec can shrink."""
    generator = np.random.default_rng(rank)
    if dtype.kind == "i":
        return np.frombuffer(generator.bytes(count * dtype.itemsize), dtype)
    return generator.standard_normal(count, np.float32).astype(dtype)


class Aiocomm:
    async def start(self):
        self.pg = await aiocomm.init_process_group()
        self.rank, self.ranks, self.stop = self.pg.rank, self.pg.world_size, self.pg.close

    async def slowest(self, seconds):
        return await sweep.slowest_of(self.pg, seconds)

    async def check(self, case, variant):
        call = sweep.bind(self.pg, case.op, case.x, case.out)
        return sweep.repeating(call), await call()

    async def allreduce_all(self, arrays, compress):
        options = {"compress": compress} if compress else {}
        for work in [self.pg.allreduce(x, **options) for x in arrays]:
            await work


class Gloo(sweep_rank.Gloo):
    async def allreduce_all(self, arrays, compress):
        for work in [self.dist.all_reduce(sweep_rank.to_tensor(x), async_op=True) for x in arrays]:
            work.wait()


class Mpi(sweep_rank.Mpi):
    async def allreduce_all(self, arrays, compress):
        if len(arrays) == 1:
            self.comm.Allreduce(self.mpi.IN_PLACE, arrays[0])
        else:
            self.mpi.Request.Waitall([self.comm.Iallreduce(self.mpi.IN_PLACE, x) for x in arrays])


async def timed(library, call, lead):
    """Seconds from a common start until the last rank is done. The hosts share this machine's clock."""
    start = await library.slowest(time.monotonic()) + lead
    await asyncio.sleep(start - time.monotonic() - 0.002)
    while time.monotonic() < start:
        await asyncio.sleep(0)
    await call()
    return await library.slowest(time.monotonic() - start)


async def measure(library, op, size, dtype, parts, compress, stall, repeats, lead):
    numpy_dtype = extension_dtype(dtype) if dtype == "bfloat16" else np.dtype(dtype)
    case = sweep.make_case(op, size, numpy_dtype, library.rank, library.ranks)
    repeat, result = await library.check(case, "")
    if wrong := sweep.count_wrong(case, result, sweep_rank.to_numpy):
        raise SystemExit(f"{wrong} wrong elements in {op} of {size} bytes of {dtype}")
    values, arrays, times = noise(library.rank, len(case.x), numpy_dtype), np.array_split(case.x, parts), []

    def call():
        return library.allreduce_all(arrays, compress) if op == "allreduce" else repeat(1)

    for _ in range(1 + repeats):  # the check's data compresses, so it has not filled the links
        case.x[...] = values
        if stall:
            times.append(await library.slowest(await longest_turn(call()) / 1000))
        else:
            times.append(await timed(library, call, lead))
    if op == "allreduce" and dtype in TOLERANCE and library.rank == 0:
        exact = sum(noise(rank, len(values), numpy_dtype).astype("f8") for rank in range(library.ranks))
        error = np.linalg.norm(case.x.astype("f8") - exact) / np.linalg.norm(exact)
        if not error < TOLERANCE[compress or dtype]:
            raise SystemExit(f"an allreduce of {dtype} is off by {error:.2%}")
    return times[1:]


async def main(name, cases, repeats, lead):
    library = {"aiocomm": Aiocomm, "gloo": Gloo, "mpich": Mpi}[name]()
    await library.start()
    for case in cases:
        times = await measure(library, *case, repeats, lead)
        if library.rank == 0:
            harness.report(times)
    await library.stop()


def train(name, width, compress, repeats):
    """Times DDP steps of four square layers on a tiny batch."""
    import torch
    import torch.distributed as dist

    import aiocomm.torch

    dist.init_process_group(name)
    torch.manual_seed(0)
    layers = [torch.nn.Linear(width, width) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    if compress and name == "aiocomm":
        model.register_comm_hook(None, aiocomm.torch.compression_hook(compress))
    optimizer, times = torch.optim.SGD(model.parameters(), 0.01), []
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(2 + repeats):  # DDP rebuilds its buckets after the first step
        dist.barrier()
        start = time.monotonic()
        optimizer.zero_grad()
        model(torch.randn(8, width)).square().mean().backward()
        optimizer.step()
        times.append(time.monotonic() - start)
    extremes = torch.stack([layers[0].weight.detach(), -layers[0].weight.detach()])[:, :8].contiguous()
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if not extremes[0].equal(-extremes[1]):
        raise SystemExit("the replicas differ")
    if dist.get_rank() == 0:
        harness.report(times[2:])
    dist.destroy_process_group()


if __name__ == "__main__":
    name, cases, repeats, lead = sys.argv[1], *map(json.loads, sys.argv[2:])
    if cases[0][0] == "ddp":
        [(_, size, _, _, compress, _)] = cases
        train(name, round((size / 16) ** 0.5), compress, repeats)
    else:
        uvloop.run(main(name, cases, repeats, lead))
