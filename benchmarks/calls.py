"""What a small call costs through each interface, also beside busy processes, and how long the loop stalls.

python benchmarks/calls.py [latency busy objects trees pending requests]
"""

import asyncio
import collections
import contextlib
import dataclasses
import gc
import os
import subprocess
import sys
import time

import harness
import numpy as np
import psutil
import uvloop
from tabulate import tabulate

import aiocomm

ELEMENTS = 30
BATCH, BATCHES = 300, 15
PENDING = 10_000


async def microseconds(pg, call):
    """The median batch's mean."""
    times = []
    for _ in range(BATCHES):
        await pg.barrier()
        start = time.perf_counter()
        for _ in range(BATCH):
            await call()
        times.append(time.perf_counter() - start)
    return np.median(times) / BATCH * 1e6


def blocking_microseconds(call):
    times = []
    for _ in range(BATCHES):
        start = time.perf_counter()
        for _ in range(BATCH):
            call()
        times.append(time.perf_counter() - start)
    return np.median(times) / BATCH * 1e6


def operations(pg, zeros):
    x, y, both = zeros(ELEMENTS), zeros(ELEMENTS), zeros((2, ELEMENTS))
    half, peer = zeros(ELEMENTS // 2), 1 - pg.rank

    async def exchange():
        sending = pg.send(x, peer)
        await pg.recv(y, peer)
        await sending

    return {
        "allreduce": lambda: pg.allreduce(x),
        "allreduce with out": lambda: pg.allreduce(x, out=y),
        "reduce": lambda: pg.reduce(x),
        "broadcast": lambda: pg.broadcast(x),
        "allgather": lambda: pg.allgather(x, out=both),
        "allgather to a new array": lambda: pg.allgather(x),
        "gather": lambda: pg.gather(x, out=None if pg.rank else both),
        "scatter": lambda: pg.scatter(x, None if pg.rank else both),
        "reduce_scatter": lambda: pg.reduce_scatter(x, out=half),
        "alltoall": lambda: pg.alltoall(x, out=y),
        "allgatherv": lambda: pg.allgatherv(x),
        "a send with a receive": exchange,
        "allreduce with a tag": lambda: pg.allreduce(x, tag="t"),
    }


async def latency(pg):
    import torch
    import torch.distributed as dist

    import aiocomm.torch  # noqa: F401
    from aiocomm import blocking

    kinds = [lambda shape: np.zeros(shape, np.float32), torch.zeros]
    rows = {name: [] for name in operations(pg, kinds[0])}
    for name, row in rows.items():
        for zeros in kinds:
            row.append(await microseconds(pg, operations(pg, zeros)[name]))
    arrays = [zeros(ELEMENTS) for zeros in kinds]
    small = {"step": 1, "loss": 0.5}
    rows["broadcast_object of a small dict"] = [await microseconds(pg, lambda: pg.broadcast_object(small))]
    rows["allgather_object of a small dict"] = [await microseconds(pg, lambda: pg.allgather_object(small))]
    async with pg.scope("latency") as scope:
        rows["allreduce in a scope"] = [
            await microseconds(pg, lambda x=x: scope.allreduce(x)) for x in arrays
        ]

    async def request(x):
        async with pg.scope("request") as scope:
            await scope.allreduce(x)

    rows["a scope with one allreduce"] = [await microseconds(pg, lambda x=x: request(x)) for x in arrays]
    with blocking.init_process_group(name="blocking") as group:
        rows["blocking allreduce"] = [
            blocking_microseconds(lambda x=x: group.allreduce(x).result()) for x in arrays
        ]
    dist.init_process_group("aiocomm")
    rows["dist.all_reduce"] = [None, blocking_microseconds(lambda: dist.all_reduce(arrays[1]))]
    dist.destroy_process_group()
    return ["µs", "NumPy", "torch"], [[name, *row] for name, row in rows.items()]


async def busy(pg):
    """Each rank shares its core with a process that never sleeps."""
    from aiocomm._engine import runner

    everywhere, shipped, rows = os.sched_getaffinity(0), runner._yield_core, []
    os.sched_setaffinity(0, [sorted(everywhere)[pg.rank]])
    hog = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        for tag in (None, "t"):
            rows.append(["untagged" if tag is None else "tagged"])
            for runner._yield_core in (shipped, lambda: None):
                count, end = 0, time.monotonic() + 2
                while not (await pg.allreduce(np.array([time.monotonic() > end]), "max", tag=tag))[0]:
                    count += 1
                rows[-1].append(count / 2)
    finally:
        runner._yield_core = shipped
        hog.kill()
        hog.wait()
        os.sched_setaffinity(0, everywhere)
    return ["allreduces a second beside busy processes", "as shipped", "never yielding"], rows


async def longest_turn(awaitable):
    """In milliseconds of the loop's own processor time, with the collector off."""
    gc.disable()
    waiting, longest = asyncio.ensure_future(awaitable), 0.0
    while not waiting.done():
        start = time.thread_time()
        await asyncio.sleep(0)
        longest = max(longest, time.thread_time() - start)
    gc.enable()
    await waiting
    return longest * 1e3


@dataclasses.dataclass
class Record:
    step: int
    loss: float


def large_objects():
    import torch

    items, dtypes = range(PENDING), (torch.float32, torch.bfloat16, torch.int64)
    yield "numbers", list(items)
    yield "strings in a dict", {f"key {n}": f"value {n}" for n in items}
    yield "bytes", [b"item %d" % n for n in items]
    yield "mixed scalars", [(n, n / 2, "é", None, b"x", True)[n % 6] for n in items]
    yield "NumPy scalars", [np.float32(n) for n in items]
    yield "small dicts", [{"step": n, "loss": 0.5} for n in items]
    yield "nested tuples", [(n, ("a", 0.5)) for n in items]
    yield "pickled dataclasses", [Record(n, 0.5) for n in items]
    yield "small arrays", [np.full(4, n) for n in items]
    yield "rows of an array", list(np.ones((PENDING, 4)))
    yield "small tensors", [torch.full((4,), n) for n in items]
    yield "tensors of 1 KB", [torch.full((250,), 0.5) for n in items]
    yield (
        "tensors in a state dict",
        collections.OrderedDict(
            (f"layers.{n}.weight", torch.ones((2, 1 + n % 5)[n % 2 :], dtype=dtypes[n % 3])) for n in items
        ),
    )


async def objects(pg):
    async def broadcast(obj, root):
        return await pg.broadcast_object(obj, root, allow_pickle=pickled)

    rows = []
    for name, obj in large_objects():
        pickled = name.startswith("pickled")
        turns = [[await longest_turn(broadcast(obj, root)) for root in (0, 1)] for _ in range(7)]
        rows.append([name, *np.median(turns, axis=0)])
    return ["longest turn of the loop, in ms, for an object of 10,000", "sender", "receiver"], rows


async def trees(pg):
    async def allreduce(tree):
        await pg.allreduce(tree)

    rows = [
        [name, np.median([await longest_turn(allreduce(tree)) for _ in range(7)])]
        for name, tree in large_objects()
        if name in ("small arrays", "small tensors", "tensors in a state dict")
    ]
    return ["longest turn of the loop, for an allreduce of 10,000", "ms"], rows


CALLS = {
    "receives": lambda on, n, **options: on.recv(np.empty(1), 1, tag=n, **options),
    "sends": lambda on, n, **options: on.send(np.ones(1), 1, tag=n, **options),
    "untagged sends": lambda on, n, **options: on.send(np.ones(1), 1, **options),
    "collectives": lambda on, n, **options: on.allreduce(np.ones(1), **options),
    "tagged": lambda on, n, **options: on.allreduce(np.ones(1), tag=n, **options),
}
EVENTS = ["a peer's abort", "a peer's close()", "close()", "recover()", "admit()"]
EVENTS += ["a scope fails on a peer", "a scope is cancelled", "a scope times out", "a scope is left"]


async def end_pending(pg, call, event):
    """Rank 0 makes calls that rank 1 never matches. Gives each rank's longest turn as `event` ends them."""
    group = await aiocomm.init_process_group(name=f"{event} {call}")
    scope = await group.scope("pending").__aenter__() if "scope" in event else None
    await pg.barrier()
    timeout = 0.4 if event == "a scope times out" else None
    works = [CALLS[call](scope or group, n, timeout=timeout) for n in range(PENDING if pg.rank == 0 else 0)]
    await pg.barrier()

    async def cause_it():
        match event, pg.rank:
            case "a peer's abort", 1:
                group.abort("a drill")
            case ("a peer's close()", 1) | ("close()", 0):
                await group.close(timeout=0.2)
            case "recover()", _:
                await group.recover()
            case "admit()", _:
                await (group.admit() if pg.rank == 0 else group.leave())
            case ("a scope fails on a peer", 1) | ("a scope is cancelled", 0):
                await scope.__aexit__(asyncio.CancelledError, asyncio.CancelledError(), None)
            case "a scope is left", _:
                await scope.__aexit__(None, None, None)

    async def see_it_out():
        await asyncio.sleep(0.1)
        with contextlib.suppress(aiocomm.CommError):
            await cause_it()
        for start in range(0, len(works), 100):
            await asyncio.wait(works[start : start + 100])
        await pg.barrier()
        with contextlib.suppress(aiocomm.CommError):
            await group.close()

    return await pg.allgather_object(await longest_turn(see_it_out()))


async def pending(pg):
    async def cell(call, event):
        if (call, event) == ("collectives", "admit()"):  # which is one of them
            return None
        return "{:.1f} / {:.1f}".format(*await end_pending(pg, call, event))

    rows = [[event, *[await cell(call, event) for call in CALLS]] for event in EVENTS]
    return ["longest turn in ms, with 10,000 pending / on the peer", *CALLS], rows


async def requests(pg):
    """100,000 requests in scopes, 50 at a time, each of four checked operations."""
    from tests.group.requests import serve

    rows, given_up, start = [], 0, time.monotonic()
    for first in range(0, 100_000, 50):
        given_up += int(await serve(pg, range(first, first + 50), sizes=(1, 8, 999)))
        if (first + 50) % 20_000 == 0:
            rows.append(
                [first + 50, given_up, psutil.Process().memory_info().rss / 2**20, time.monotonic() - start]
            )
    return ["requests", "cancelled or raised", "resident MiB", "seconds"], rows


SUITES = {suite.__name__: suite for suite in (latency, busy, objects, trees, pending, requests)}


async def run_rank(name):
    async with aiocomm.init_process_group() as pg:
        table = await SUITES[name](pg)
        if pg.rank == 0:
            harness.report(table)


if __name__ == "__main__":
    if "RANK" in os.environ:
        uvloop.run(run_rank(sys.argv[1]))
    else:
        print(harness.hardware())
        for name in sys.argv[1:] or SUITES:
            [(headers, rows)] = harness.run("aiocomm", 2, __file__, name)
            print(tabulate(rows, headers, floatfmt=".1f"), end="\n\n")
