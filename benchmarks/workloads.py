"""Whole workloads on 2 ranks beside Gloo: trees, overlap with compute, loop stalls, idling and memory.

python benchmarks/workloads.py [NAME ...]
"""

import asyncio
import resource
import statistics
import sys
import time
import warnings

import harness
import numpy as np
import uvloop
from tabulate import tabulate

import aiocomm

_LAYER = [(768,)] * 6 + [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768)]
GPT2 = [(50257, 768), (1024, 768), (768,), (768,), *_LAYER * 12]
TINY = [(1 + index % 16,) for index in range(10_000)]


def tensors(shapes, rank):
    import torch

    return [torch.full(shape, float((rank + 1) * (1 + index % 7))) for index, shape in enumerate(shapes)]


class Ours:
    async def start(self):
        self.pg = await aiocomm.init_process_group()
        self.rank, self.barrier, self.stop = self.pg.rank, self.pg.barrier, self.pg.close
        self.allreduce = self.pg.allreduce

    async def overlap(self, x, compute):
        work = self.pg.allreduce(x)
        compute()
        await work


class Gloo:
    async def start(self):
        import torch.distributed as dist

        warnings.simplefilter("ignore", FutureWarning)
        dist.init_process_group("gloo")
        self.dist, self.rank = dist, dist.get_rank()

    async def stop(self):
        self.dist.destroy_process_group()

    async def barrier(self):
        self.dist.barrier()

    async def allreduce(self, x):
        (self.dist.all_reduce_coalesced if isinstance(x, list) else self.dist.all_reduce)(x)

    async def overlap(self, x, compute):
        work = self.dist.all_reduce(x, async_op=True)
        compute()
        work.wait()


async def median_ms(library, call, repeats):
    times = []
    for _ in range(repeats):
        await library.barrier()
        start = time.perf_counter()
        await call()
        await library.barrier()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


async def trees(library):
    cases = {
        "GPT-2's 148 tensors, 498 MB (ms)": (GPT2, 7),
        "the same as one flat tensor (ms)": ([(sum(map(np.prod, GPT2)),)], 7),
        "10,000 tiny tensors (ms)": (TINY, 21),
    }
    for label, (shapes, repeats) in cases.items():
        tree = tensors(shapes, library.rank)
        await library.allreduce(tree)
        assert all((tensor == 3 * (1 + index % 7)).all() for index, tensor in enumerate(tree))
        x = tree if len(tree) > 1 else tree[0]
        yield label, await median_ms(library, lambda x=x: library.allreduce(x), repeats)
    if isinstance(library, Ours):
        tree = [np.array(tensor.tolist(), "f4") for tensor in tree]
        yield "10,000 tiny NumPy arrays (ms)", await median_ms(library, lambda: library.allreduce(tree), 21)


async def overlap(library):
    import torch

    matrix = torch.rand(700, 700)
    for name, operand in (("torch", matrix), ("NumPy", matrix.numpy())):
        # The compute must outlast the transfer, but its jitter must not drown what is lost.
        for size, products, repeats in ((4 << 20, 1, 301), (64 << 20, 16, 15)):

            def compute(operand=operand, products=products):
                for _ in range(products):
                    operand @ operand

            (x,) = tensors([(size // 4,)], library.rank)
            await library.overlap(x, compute)
            assert (x == 3).all()

            async def alone(compute=compute):
                compute()

            lost = [
                await median_ms(library, lambda x=x, compute=compute: library.overlap(x, compute), 1)
                - await median_ms(library, alone, 1)
                for _ in range(repeats)
            ]
            yield (
                f"time lost to {harness.size_label(size)} beside {name} compute (ms)",
                statistics.median(lost),
            )


async def stalls(library):
    if not isinstance(library, Ours):
        return
    cases = {
        "256 MiB": (np.ones(64 << 20, "f4"), 60),
        "a tight loop of 8 B": (np.ones(2, "f4"), 400_000),
        "256 MiB, transposed": (np.ones((8192, 8192), "f4").T, 3),
        "64 MiB of float16": (np.ones(32 << 20, "f2"), 30),
        "GPT-2's tensors": (tensors(GPT2, 0), 30),
        "10,000 tiny NumPy arrays": ([np.ones(shape, "f4") for shape in TINY], 300),
        "10,000 tiny tensors": (tensors(TINY, 0), 60),
    }
    for label, (x, repeats) in cases.items():
        await library.allreduce(x)
        gaps = []

        async def tick(gaps=gaps):
            while True:
                start = time.perf_counter()
                await asyncio.sleep(0)
                gaps.append(time.perf_counter() - start)

        ticker = asyncio.create_task(tick())
        for _ in range(repeats):
            await library.allreduce(x)
        ticker.cancel()
        yield f"loop stall, {label}: 99.9th percentile (ms)", np.percentile(gaps, 99.9) * 1e3
        yield f"loop stall, {label}: longest (ms)", max(gaps) * 1e3


async def idle(library):
    await library.barrier()
    start = time.process_time()
    if library.rank:
        await asyncio.sleep(3)
    await library.barrier()
    yield "waiting 3 s for a peer (% of a core)", (time.process_time() - start) / 3 * 100


async def memory(library):
    (x,) = tensors([(1 << 29,)], library.rank)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    await library.allreduce(x)
    yield (
        "memory beyond a 2 GiB array (MiB)",
        (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024,
    )
    assert x.min() == x.max() == 3


WORKLOADS = {workload.__name__: workload for workload in (memory, trees, overlap, stalls, idle)}


async def run_rank(name, workloads):
    library = Ours() if name == "aiocomm" else Gloo()
    await library.start()
    for workload in workloads:
        async for label, value in WORKLOADS[workload](library):
            if library.rank == 0:
                harness.report([label, value])
    await library.stop()


def main(names):
    ours, theirs = (
        dict(harness.run(name, 2, __file__, "--rank", name, *names)) for name in ("aiocomm", "gloo")
    )
    rows = [[label, value, theirs.get(label)] for label, value in ours.items()]
    print(tabulate(rows, ["Workload", "aiocomm", "Gloo"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        uvloop.run(run_rank(sys.argv[2], sys.argv[3:]))
    else:
        main(sys.argv[1:] or list(WORKLOADS))
