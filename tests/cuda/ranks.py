"""Ranks on simulated GPUs. None is on GPU 0, which is where a mistake would put things.

`on_own_loops` runs whole groups. A `World` is CUDA backends with no group above them, so that a test
decides what starts, fails and aborts when.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import math
import os
import threading
from pathlib import Path

import numpy as np

import aiocomm
from aiocomm._arrays import reduce_op, view_of
from aiocomm._runtime import monitor
from aiocomm._store import MemoryStore
from aiocomm.backends.cuda import CudaBackend, CudaOptions
from aiocomm.backends.protocol import Operation


def on_own_loops(gpus, devices, function, *, choose=True, **options):
    """Run `await function(pg, device)` for each device, on a thread and a loop of its own."""
    options = {"store": MemoryStore(), "world_size": len(devices), "timeout": 60, **options}

    async def main(rank):
        async with aiocomm.init_process_group(rank=rank, **options) as pg:
            return await function(pg, devices[rank])

    def run(rank):
        if choose:
            gpus.cupy.cuda.Device(devices[rank]).use()
        return asyncio.run(main(rank))

    with concurrent.futures.ThreadPoolExecutor(len(devices)) as threads:
        futures = [threads.submit(run, rank) for rank in range(len(devices))]
    if errors := [future.exception() for future in futures if future.exception()]:
        raise min(errors, key=lambda error: isinstance(error, aiocomm.CommError))
    return [future.result() for future in futures]


class World:
    def __init__(self, gpus, devices, options):
        self.gpus, self.size = gpus, len(devices)
        self.loop = asyncio.get_running_loop()
        #: (rank, operation, reason, timed_out) of the first failure.
        self.failure = concurrent.futures.Future()
        self.lock = threading.RLock()
        self.meetings = {}
        self.ranks = [Rank(self, rank, device, options) for rank, device in enumerate(devices)]

    def __iter__(self):
        return iter(self.ranks)

    def __getitem__(self, rank):
        return self.ranks[rank]

    async def done(self, futures):
        """Wait for the operations, and raise if the world fails instead."""
        everything = asyncio.gather(*futures)
        failure = asyncio.wrap_future(self.failure)
        await asyncio.wait([everything, failure], timeout=30, return_when=asyncio.FIRST_COMPLETED)
        assert not self.failure.done(), self.failure.result()
        everything.result()

    async def failed(self):
        return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(self.failure)), 30)

    async def allreduce(self, count=4):
        """Connects, and makes the next allreduce of that many float32 a direct launch from the loop."""
        arrays = [rank.array(np.arange(count, dtype="f4") + rank.rank) for rank in self]
        await self.done([rank.allreduce(x) for rank, x in zip(self, arrays, strict=True)])
        await self.idle()
        return arrays

    async def idle(self):
        lanes = [lane for rank in self for lane in rank.backend._lanes.values()]
        await until(lambda: all(lane.idle for lane in lanes))


class Rank:
    """A backend and its context."""

    def __init__(self, world, rank, device, options):
        self.world, self.rank, self.device = world, rank, device
        self.world_size, self.loop = world.size, world.loop
        self._met = collections.Counter()
        self.gpu = world.gpus.gpus[device].start()
        self.backend = CudaBackend(self, device, options)

    @property
    def broken(self):
        return self.world.failure.done()

    def succeed(self, operation):
        assert asyncio.get_running_loop() is self.loop
        operation.handle.set_result(None)

    def fail(self, operation, reason, *, timed_out=False):
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.world.failure.set_result((self.rank, operation, reason, timed_out))

    def exchange(self, key, value, ranks):
        with self.world.lock:
            self._met[key] += 1
            meeting = key, self._met[key]
            values, future = self.world.meetings.setdefault(meeting, ({}, concurrent.futures.Future()))
            values[self.rank] = value
            if len(values) == len(ranks):
                future.set_result([values[rank] for rank in ranks])
        return future

    def when_broken(self, callback):
        self.world.failure.add_done_callback(lambda _: monitor.call(callback))

    def array(self, values):
        return self.world.gpus.array(values, self.device)

    def prepare(self, kind, sources, targets, op=None, channel=None, deadline=math.inf, **fields):
        views = {id(array): view_of(array) for array in (*sources, *targets)}
        sources, targets = ([views[id(array)] for array in arrays] for arrays in (sources, targets))
        operation = Operation(kind, sources, targets, op and reduce_op(op), **fields)
        operation.channel = channel or ("message" if kind in ("send", "recv") else "ordered")
        operation.deadline = deadline
        operation.prepared = self.backend.prepare(operation)
        return operation

    def start(self, operation):
        operation.handle = self.loop.create_future()
        self.backend.start(operation)
        return operation.handle

    def issue(self, *arguments, **fields):
        return self.start(self.prepare(*arguments, **fields))

    def allreduce(self, x, op="sum", **fields):
        return self.issue("allreduce", [x], [x], op, **fields)


@contextlib.asynccontextmanager
async def world_of(gpus, link, size=2, **options):
    """`link` is "nccl" alone, "ipc" on one GPU, "mixed" on two, or each rank's device."""
    placements = {"nccl": range(1, size + 1), "ipc": [1] * size, "mixed": [1, *[2] * (size - 1)]}
    devices = link if isinstance(link, list) else placements[link]
    world = World(gpus, devices, CudaOptions(**{"allow_ipc": link != "nccl", **options}))
    try:
        yield world
    finally:
        await asyncio.wait_for(asyncio.gather(*(rank.backend.close() for rank in world)), 30)


def pipes_and_sockets():
    names = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(path))
    return sum(name.startswith(("pipe:", "socket:")) for name in names)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)
