"""One rank of `collectives.py`: times a list of cases, each under its library, checking each result."""

import asyncio
import functools
import json
import mmap
import sys

import harness
import numpy as np
import uvloop

import aiocomm
from aiocomm._arrays.dtypes import extension_dtype
from aiocomm._cli.bench import shared_copy, sweep

HUGE_PAGE = 2 << 20


def to_tensor(values):
    import torch

    if values.dtype.name == "bfloat16":
        return torch.from_numpy(values.view("i2")).view(torch.bfloat16)
    return torch.from_numpy(values)


def to_numpy(array):
    return array if isinstance(array, np.ndarray) else array.float().numpy()


def on_pages(array, huge):
    """A copy, placed in its page as malloc would."""
    memory = mmap.mmap(-1, array.nbytes + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    start = -np.frombuffer(memory, "u1").ctypes.data % HUGE_PAGE + 16
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy


def rewriting(x, call):
    """Write the input before each call, as programs do. An unchanged one stays in the reader's cache."""

    def rewrite_and_call():
        x.fill(1)
        return call()

    return rewrite_and_call


class Blocking:
    """A library whose calls return when they are done."""

    async def check(self, case, variant):
        call, result = self.bind(case, variant)
        given = call()
        call = rewriting(case.x, call) if variant == "rewritten" else call

        async def repeat(calls):
            for _ in range(calls):
                call()

        return repeat, given if result is None else result


class Gloo(Blocking):
    async def start(self):
        import torch.distributed as dist

        dist.init_process_group("gloo")
        self.dist, self.rank, self.ranks = dist, dist.get_rank(), dist.get_world_size()

    async def stop(self):
        self.dist.destroy_process_group()

    async def slowest(self, seconds):
        value = to_tensor(np.array([seconds]))
        self.dist.all_reduce(value, self.dist.ReduceOp.MAX)
        return float(value)

    def bind(self, case, variant):
        import torch

        dist, rank, ranks = self.dist, self.rank, self.ranks
        x, out = to_tensor(case.x), to_tensor(case.out)
        gathered = list(out.chunk(ranks)) if rank == 0 else None
        scattered = list(x.chunk(ranks)) if rank == 0 else None

        def sendrecv():
            sending = dist.isend(x, (rank + 1) % ranks)
            dist.recv(out, (rank - 1) % ranks)
            sending.wait()

        def allgatherv():  # Gloo gathers only equal sizes, so this one has less to do than ours
            sizes = torch.empty(ranks, dtype=torch.int64)
            dist.all_gather_single(sizes, torch.tensor([len(x)]))
            result = x.new_empty(int(sizes.sum()))
            dist.all_gather_single(result, x)
            return result

        def alltoallv():
            sent, sizes = torch.full([ranks], len(x) // ranks), torch.empty(ranks, dtype=torch.int64)
            dist.all_to_all_single(sizes, sent)
            result = x.new_empty(int(sizes.sum()))
            dist.all_to_all_single(result, x, sizes.tolist(), sent.tolist())
            return result

        def broadcast_object():
            objects = [x]
            dist.broadcast_object_list(objects)
            return objects[0]

        # Gloo's reduce spoils the other ranks' inputs, so only the root's result is checked.
        if case.op == "reduce" and rank:
            case.expected = None
        return {
            "allreduce": (lambda: dist.all_reduce(x), x),
            "reduce": (lambda: dist.reduce(x, 0), x),
            "broadcast": (lambda: dist.broadcast(x, 0), x),
            "allgather": (lambda: dist.all_gather_single(out, x), out),
            "gather": (lambda: dist.gather(x, gathered), out),
            "scatter": (lambda: dist.scatter(out, scattered), out),
            "reduce_scatter": (lambda: dist.reduce_scatter_single(out, x), out),
            "alltoall": (lambda: dist.all_to_all_single(out, x), out),
            "sendrecv": (sendrecv, out),
            "allgatherv": (allgatherv, None),
            "alltoallv": (alltoallv, None),
            "broadcast_object": (broadcast_object, None),
            "barrier": (dist.barrier, None),
        }[case.op]


class Mpi(Blocking):
    async def start(self):
        from mpi4py import MPI

        self.mpi, self.comm = MPI, MPI.COMM_WORLD
        self.rank, self.ranks = self.comm.rank, self.comm.size

    async def stop(self):
        self.comm.Barrier()

    async def slowest(self, seconds):
        return self.comm.allreduce(seconds, self.mpi.MAX)

    async def check(self, case, variant):
        if variant != "polled":
            return await super().check(case, variant)

        async def polled():
            request = self.comm.Iallreduce(self.mpi.IN_PLACE, case.x)
            while not request.Test():
                await asyncio.sleep(0)

        await polled()
        return sweep.repeating(polled), case.x

    def bind(self, case, variant):
        comm, x, out, in_place = self.comm, case.x, case.out, self.mpi.IN_PLACE
        after, before = (self.rank + 1) % self.ranks, (self.rank - 1) % self.ranks
        reduced = (x, None) if self.rank else (in_place, x)
        return {
            "allreduce": (lambda: comm.Allreduce(in_place, x), x),
            "reduce": (lambda: comm.Reduce(*reduced), x),
            "gather": (lambda: comm.Gather(x, out), out),
            "scatter": (lambda: comm.Scatter(x, out), out),
            "broadcast": (lambda: comm.Bcast(x), x),
            "allgather": (lambda: comm.Allgather(x, out), out),
            "reduce_scatter": (lambda: comm.Reduce_scatter_block(x, out), out),
            "alltoall": (lambda: comm.Alltoall(x, out), out),
            "sendrecv": (lambda: comm.Sendrecv(x, after, 0, out, before), out),
        }[case.op]


class Copy(Mpi):
    """No library and no waiting: only the copies that a rank makes, into a buffer and out of one."""

    async def check(self, case, variant):
        source, piece = on_pages(case.expected, variant == "huge pages"), 1 << 17
        result, buffer = (
            on_pages(np.zeros_like(source), variant == "huge pages"),
            np.empty(piece, source.dtype),
        )
        # A rank's own block needs no buffer. In a broadcast, one rank makes each of the two copies.
        direct = {"broadcast": len(source), "sendrecv": 0}.get(case.op, len(source) // self.ranks)
        copies = []
        for start in range(0, direct, piece):
            span = slice(start, min(start + piece, direct))
            copies.append((result[span], source[span]))
        for start in range(direct, len(source), piece):
            part = source[start : start + piece]
            copies += [(buffer[: len(part)], part), (result[start : start + piece], buffer[: len(part)])]

        async def repeat(calls):
            for _ in range(calls):
                for target, part in copies:
                    target[...] = part

        await repeat(1)
        return repeat, result


class Aiocomm:
    async def start(self):
        self.pg = await aiocomm.init_process_group()
        self.over_tcp = await aiocomm.init_process_group(name="tcp", backend="tcp")
        self.rank, self.ranks = self.pg.rank, self.pg.world_size
        self.slowest = functools.partial(sweep.slowest_of, self.pg)

    async def stop(self):
        await self.over_tcp.close()
        await self.pg.close()

    async def check(self, case, variant):
        pg = self.over_tcp if variant == "tcp" else self.pg
        place = {"torch": to_tensor, "shared": functools.partial(shared_copy, pg)}.get(variant, np.asarray)
        call, result = await sweep.rehearse(pg, case, place)
        return sweep.repeating(rewriting(case.x, call) if variant == "rewritten" else call), result


async def main(cases, seconds):
    kinds = {"aiocomm": Aiocomm, "gloo": Gloo, "copy": Copy}
    # MPI must start first, since the launcher serves only one client in each process.
    names = sorted({case[3] for case in cases}, key=lambda name: (name == "aiocomm", name))
    libraries = {name: kinds.get(name, Mpi)() for name in names}
    for library in libraries.values():
        await library.start()
    for op, size, dtype, name, variant in cases:
        library = libraries[name]
        numpy_dtype = extension_dtype(dtype) if dtype == "bfloat16" else np.dtype(dtype)
        case = sweep.make_case(op, size, numpy_dtype, library.rank, library.ranks)
        if variant.endswith("pages"):
            case.x, case.out = (on_pages(each, variant == "huge pages") for each in (case.x, case.out))
        repeat, result = await library.check(case, variant)
        if wrong := sweep.count_wrong(case, result, to_numpy):
            raise SystemExit(f"{name}: {wrong} wrong elements in {op} of {size} bytes of {dtype}")
        each = await sweep.time_calls(repeat, library.slowest, seconds)
        if library.rank == 0:
            harness.report([op, size, dtype, name, variant, each])
    for library in libraries.values():
        await library.stop()


if __name__ == "__main__":
    uvloop.run(main(json.loads(sys.argv[1]), float(sys.argv[2])))
