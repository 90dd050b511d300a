"""The cases of a benchmark sweep and how they are timed, whichever library runs them."""

from __future__ import annotations

import statistics
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from aiocomm._arrays.dtypes import Array
from aiocomm._group import ProcessGroup

#: For each operation, what share of its size crosses a rank's link at best, as in nccl-tests.
BUS_FACTORS: dict[str, Callable[[int], float]] = {
    "allreduce": lambda ranks: 2 * (ranks - 1) / ranks,
    "reduce": lambda ranks: 1,
    "broadcast": lambda ranks: 1,
    "sendrecv": lambda ranks: 1,
    **dict.fromkeys(
        ["allgather", "gather", "scatter", "reduce_scatter", "alltoall", "allgatherv", "alltoallv"],
        lambda ranks: (ranks - 1) / ranks,
    ),
    "broadcast_object": lambda ranks: 1,
    "barrier": lambda ranks: 0,
}
_BATCHES = 7


@dataclass
class BenchCase:
    """One rank's arrays. Rank 0 is the root, and "sendrecv" passes the array round the ring."""

    op: str
    #: The largest buffer on a rank, in bytes.
    size: int
    x: Array
    out: Array
    #: What this rank's result must be, if it gets one.
    expected: Array | None


def make_case(op: str, size: int, dtype: np.dtype[Any], rank: int, ranks: int) -> BenchCase:
    count = max(size // dtype.itemsize, 1)
    if op not in ("allreduce", "reduce", "broadcast", "sendrecv", "broadcast_object"):
        count = -(-count // ranks) * ranks
    block = count // ranks

    # Small integers, so that sums are exact in half precision too, that vary by rank and by index.
    def values(of: int, start: int = 0, length: int = count) -> Array:
        return np.resize((np.arange(start, start + 251) * (of + 1) % 251 % 5).astype(dtype), length)

    def total(start: int, length: int) -> Array:
        return np.resize(sum(values(of, start, 251).astype("f8") for of in range(ranks)), length).astype(
            dtype
        )

    x, out_count, expected = values(rank), count, None
    match op:
        case "allreduce" | "reduce":
            out_count, expected = 0, total(0, count) if op == "allreduce" or rank == 0 else x.copy()
        case "broadcast" | "broadcast_object":
            out_count, expected = 0, values(0)
        case "sendrecv":
            expected = values((rank - 1) % ranks)
        case "allgather" | "gather" | "allgatherv":
            x = values(rank, 0, block)
            if op != "gather" or rank == 0:
                expected = np.concatenate([values(of, 0, block) for of in range(ranks)])
        case "scatter":
            out_count, expected = block, values(0, rank * block, block)
        case "reduce_scatter":
            out_count, expected = block, total(rank * block, block)
        case "alltoall" | "alltoallv":
            expected = np.concatenate([values(of, rank * block, block) for of in range(ranks)])
    return BenchCase(
        op, 0 if op == "barrier" else count * dtype.itemsize, x, np.zeros(out_count, dtype), expected
    )


def bind(pg: ProcessGroup, op: str, x: Any, out: Any) -> Callable[[], Awaitable[Any]]:
    """A call that runs `op` once and gives its result."""
    after, before = (pg.rank + 1) % pg.world_size, (pg.rank - 1) % pg.world_size

    async def sendrecv() -> Any:
        sending = pg.send(x, after)
        await pg.recv(out, before)
        await sending
        return out

    def stacked(array: Any) -> Any:
        return array.reshape(pg.world_size, -1)

    match op:
        case "allreduce":
            return lambda: pg.allreduce(x)
        case "reduce" | "broadcast" | "allgatherv" | "broadcast_object":
            method = getattr(pg, op)
            return lambda: method(x)
        case "allgather" | "gather" | "reduce_scatter" | "alltoall":
            method, target = getattr(pg, op), stacked(out) if "gather" in op else out
            return lambda: method(x, out=target)
        case "scatter":
            source = stacked(x)
            return lambda: pg.scatter(out, source)
        case "alltoallv":
            blocks = list(stacked(x))
            return lambda: pg.alltoallv(blocks)
        case "sendrecv":
            return sendrecv
    return pg.barrier


async def rehearse(
    pg: ProcessGroup, case: BenchCase, place: Callable[[Array], Any]
) -> tuple[Callable[[], Awaitable[Any]], Any]:
    """The call to time, and a result to check: not the first of its shape, as repeats take a short cut."""
    await bind(pg, case.op, place(case.x.copy()), place(case.out.copy()))()
    call = bind(pg, case.op, place(case.x), place(case.out))
    return call, await call()


def count_wrong(case: BenchCase, result: Any, read: Callable[[Any], Array]) -> int:
    if case.expected is None:
        return 0
    parts = result if isinstance(result, list) else [result]
    return int(np.count_nonzero(np.concatenate([read(part).ravel() for part in parts]) != case.expected))


async def time_calls(
    repeat: Callable[[int], Awaitable[None]], slowest: Callable[[float], Awaitable[float]], seconds: float
) -> float:
    """Seconds for one call on the slowest rank: the median of batches that take about `seconds` in all.

    `repeat(n)` makes n calls back to back. `slowest` gives the highest of the ranks' values.
    """

    async def batch(calls: int) -> float:
        await slowest(0.0)
        start = perf_counter()
        await repeat(calls)
        return await slowest((perf_counter() - start) / calls)

    await batch(2)
    calls = 1
    while (each := await batch(calls)) * calls < seconds / _BATCHES / 4:
        calls *= 4
    calls = max(round(seconds / _BATCHES / each), 1)
    return statistics.median([await batch(calls) for _ in range(_BATCHES)])


def repeating(call: Callable[[], Awaitable[Any]]) -> Callable[[int], Awaitable[None]]:
    async def repeat(calls: int) -> None:
        for _ in range(calls):
            await call()

    return repeat


async def slowest_of(pg: ProcessGroup, seconds: float) -> float:
    return float(await pg.allreduce(np.array(seconds), "max"))
