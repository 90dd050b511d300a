"""One suite for every backend and kind of array, with NumPy as the reference.

Each check is `await check(pg, kind, seed)`, run by all ranks with the same seed. It varies the dtype,
reduction, size and root alike on all of them, and the layout and the moment of arrival by rank.
"""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from aiocomm._arrays import view_of
from aiocomm._arrays.dtypes import Array
from aiocomm._errors import MismatchError
from aiocomm._group import ProcessGroup
from aiocomm.testing.samples import ArrayKind, ops_for, reduced, values_of

Check: TypeAlias = Callable[[ProcessGroup, ArrayKind, int], Awaitable[None]]

#: By name. The last one leaves the group broken.
CHECKS: dict[str, Check] = {}

# Sizes in bytes at which an algorithm or the number of pieces changes.
_BOUNDARIES = (16 << 10, 32 << 10, 64 << 10, 192 << 10, 512 << 10, 1 << 20, 2 << 20)
_CASES = 10


def _check(function: Check) -> Check:
    CHECKS[function.__name__] = function
    return function


async def check_conformance(pg: ProcessGroup, kind: ArrayKind | None = None, seed: int = 0) -> None:
    """Run every check on this rank, raising AssertionError at the first wrong result.

    Every rank of `pg` calls it with the same `seed`. `kind` makes the arrays, by default NumPy's.
    It ends by provoking a mismatch, so the group is broken afterwards, as it is after cancelling.
    """
    for check in CHECKS.values():
        await check(pg, kind or ArrayKind(), seed)


class _Case:
    def __init__(self, pg: ProcessGroup, kind: ArrayKind, seed: int, number: int) -> None:
        self.shared, self.own = random.Random(f"{seed} {number}"), random.Random(f"{seed} {number} {pg.rank}")
        self.kind, self.ranks, self.seed = kind, range(pg.world_size), (seed, number)
        self.dtype = np.dtype(self.shared.choice(kind.dtypes))
        self.op: Any = self.shared.choice(ops_for(self.dtype))
        self.root = self.shared.choice(self.ranks)
        self.tag = self.shared.choice([None, None, "tag", ("layer", number)])
        small: list[tuple[int, ...]] = [(), (0,), (1,), (3, 0, 2), (7,), (5, 3), (2, 3, 4)]
        size = self.shared.choice(_BOUNDARIES) // self.dtype.itemsize + self.shared.choice([-1, 0, 1, 37])
        self.shape = self.shared.choice(small if number % 3 else [(size,), (size // 7, 7)])

    def values(self, rank: int, shape: tuple[int, ...] | None = None, salt: int = 0) -> Array:
        return values_of(
            (*self.seed, rank, salt), self.shape if shape is None else shape, self.dtype, self.op
        )

    def array(self, values: Array) -> Any:
        return self.kind.laid_out(values, self.own.choice(self.kind.layouts))

    def out(self, like: Array) -> Any:
        """Sometimes an array to fill, and sometimes None."""
        return self.array(np.zeros_like(like)) if self.own.random() < 0.5 else None

    async def arrive(self) -> None:
        for _ in range(self.own.choice([0, 0, 1, 20])):
            await asyncio.sleep(0)

    def expect(self, array: Any, wanted: Array, what: str = "result") -> None:
        got = self.kind.read(array)
        label = f"{what} of case {self.seed}: {self.dtype}{list(self.shape)}, {self.op}, root {self.root}"
        if (got.shape, got.dtype.newbyteorder("=")) != (wanted.shape, wanted.dtype):
            raise AssertionError(
                f"{label} is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
            )
        if self.op == "avg":  # dividing and multiplying by the reciprocal differ in the last bit
            half = self.dtype.itemsize == 2
            # NCCL rounds each operand and each partial sum of halves, and operands go up to 16.
            absolute = 16 * 2**-7 if half and view_of(array).device is not None else 1e-6
            np.testing.assert_allclose(
                got.astype("c16"), wanted.astype("c16"), 1e-2 if half else 1e-6, absolute, err_msg=label
            )
        elif not np.array_equal(got, wanted):
            raise AssertionError(f"{label} differs at {np.argwhere(got != wanted)[:3].tolist()}")


def _cases(pg: ProcessGroup, kind: ArrayKind, seed: int) -> Iterator[_Case]:
    return (_Case(pg, kind, seed, number) for number in range(_CASES))


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise AssertionError(what)


@_check
async def allreduce(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    for case in _cases(pg, kind, seed):
        inputs = [case.values(rank) for rank in case.ranks]
        x, out = case.array(inputs[pg.rank]), case.out(inputs[0])
        await case.arrive()
        result = await pg.allreduce(x, case.op, out=out, tag=case.tag)
        _require(result is (x if out is None else out), "allreduce must give back its output")
        case.expect(result, reduced(inputs, case.op))
        if out is not None:
            case.expect(x, inputs[pg.rank], "input")


@_check
async def reduce(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    for case in _cases(pg, kind, seed):
        inputs = [case.values(rank) for rank in case.ranks]
        await case.arrive()
        result = await pg.reduce(case.array(inputs[pg.rank]), case.root, case.op, tag=case.tag)
        case.expect(result, reduced(inputs, case.op) if pg.rank == case.root else inputs[pg.rank])


@_check
async def broadcast(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    for case in _cases(pg, kind, seed):
        await case.arrive()
        result = await pg.broadcast(case.array(case.values(pg.rank)), case.root, tag=case.tag)
        case.expect(result, case.values(case.root))


@_check
async def gathers(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    for case in _cases(pg, kind, seed):
        wanted = np.stack([case.values(rank) for rank in case.ranks])
        x = case.array(case.values(pg.rank))
        await case.arrive()
        case.expect(await pg.allgather(x, out=case.out(wanted), tag=case.tag), wanted)
        result = await pg.gather(x, case.root, out=case.out(wanted), tag=case.tag)
        if pg.rank == case.root:
            case.expect(result, wanted)
        else:
            _require(result is None, "gather must give None off the root")
        case.expect(x, case.values(pg.rank), "input")


@_check
async def scatter(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    for case in _cases(pg, kind, seed):
        blocks = [case.values(rank) for rank in case.ranks]
        src = None
        if pg.rank == case.root:
            src = case.array(np.stack(blocks)) if case.own.random() < 0.5 else list(map(case.array, blocks))
        await case.arrive()
        out = case.array(np.zeros_like(blocks[0]))
        case.expect(await pg.scatter(out, src, case.root, tag=case.tag), blocks[pg.rank])


@_check
async def reduce_scatter(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    for case in _cases(pg, kind, seed):
        length, *row = case.shape or (1,)
        uneven = (
            [case.shared.choice([0, 1, length]) for _ in case.ranks] if case.shared.random() < 0.5 else None
        )
        rows = uneven or [length] * pg.world_size
        inputs = [case.values(rank, (sum(rows), *row)) for rank in case.ranks]
        wanted = reduced([values[sum(rows[: pg.rank]) :][: rows[pg.rank]] for values in inputs], case.op)
        x = case.array(inputs[pg.rank])
        await case.arrive()
        case.expect(
            await pg.reduce_scatter(x, case.op, splits=uneven, out=case.out(wanted), tag=case.tag), wanted
        )
        case.expect(x, inputs[pg.rank], "input")


@_check
async def alltoall(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    for case in _cases(pg, kind, seed):
        shape = case.shape or (1,)
        given = np.concatenate([case.values(pg.rank, shape, to) for to in case.ranks])
        wanted = np.concatenate([case.values(origin, shape, pg.rank) for origin in case.ranks])
        x = case.array(given)
        await case.arrive()
        case.expect(await pg.alltoall(x, out=case.out(wanted), tag=case.tag), wanted)
        case.expect(x, given, "input")


@_check
async def uneven(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    for case in _cases(pg, kind, seed):
        length, *row = case.shape or (1,)
        shapes = [[(case.shared.choice([0, 2, length]), *row) for _ in case.ranks] for _ in case.ranks]
        xs = [case.array(case.values(pg.rank, shapes[pg.rank][to], to)) for to in case.ranks]
        await case.arrive()
        gathered, exchanged = await asyncio.gather(pg.allgatherv(xs[0], tag=case.tag), pg.alltoallv(xs))
        _require(len(gathered) == len(exchanged) == pg.world_size, "there must be one array for each rank")
        for origin in case.ranks:
            case.expect(gathered[origin], case.values(origin, shapes[origin][0], 0))
            case.expect(exchanged[origin], case.values(origin, shapes[origin][pg.rank], pg.rank))


@_check
async def messages(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    for case in _cases(pg, kind, seed):
        distance = case.shared.choice([0, 1, 1, 2])
        to, origin = (pg.rank + distance) % pg.world_size, (pg.rank - distance) % pg.world_size
        x, tag = case.array(np.zeros(case.shape, case.dtype)), case.seed[1]
        sent = case.array(case.values(pg.rank))
        send = pg.send(sent, to, tag=tag) if case.own.random() < 0.5 else None
        await case.arrive()
        receive = pg.recv(x, case.own.choice([origin, None]), tag=tag)
        await asyncio.gather(send or pg.send(sent, to, tag=tag), receive)
        _require(receive.source == origin, f"the source must be {origin}, not {receive.source}")
        case.expect(x, case.values(origin))


@_check
async def trees(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    leaves = list(_cases(pg, kind, seed))
    for leaf in leaves:
        leaf.op = "sum"

    def tree() -> dict[str, Any]:
        arrays = [leaf.array(leaf.values(pg.rank)) for leaf in leaves]
        items = [("all", arrays), ("tied", (arrays[0], {}))]
        return dict(items[:: -1 if pg.rank % 2 else 1])

    last, after, before = pg.world_size - 1, (pg.rank + 1) % pg.world_size, (pg.rank - 1) % pg.world_size
    sums, copies, _, received = await asyncio.gather(
        pg.allreduce(tree()), pg.broadcast(tree(), last), pg.send(tree(), after), pg.recv(tree(), before)
    )
    for index, leaf in enumerate(leaves):
        leaf.expect(sums["all"][index], reduced([leaf.values(rank) for rank in leaf.ranks], "sum"))
        leaf.expect(copies["all"][index], leaf.values(last))
        leaf.expect(received["all"][index], leaf.values(before))
    _require(await pg.allreduce([]) == [], "an empty tree must come back empty")


@_check
async def objects(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    for case in list(_cases(pg, kind, seed))[:4]:
        own = {"rank": pg.rank, 7: ("text", None, b"x" * pg.rank), "array": case.array(case.values(pg.rank))}
        after, before = (pg.rank + 1) % pg.world_size, (pg.rank - 1) % pg.world_size
        await case.arrive()
        one, every, _, received = await asyncio.gather(
            pg.broadcast_object(own, case.root, tag=case.tag),
            pg.allgather_object(own),
            pg.send_object(own, after),
            pg.recv_object(before),
        )
        for origin, got in [(case.root, one), (before, received), *zip(case.ranks, every, strict=True)]:
            _require(
                (got["rank"], got[7]) == (origin, ("text", None, b"x" * origin)), "plain data must be equal"
            )
            case.expect(got["array"], case.values(origin))


@_check
async def concurrency(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    """Tagged calls in a different order on each rank, among untagged ones and a waiting receive."""
    case = _Case(pg, kind, seed, 0)
    case.dtype, case.op, case.shape = np.dtype("f4"), "sum", (33,)
    listener = pg.recv(case.array(case.values(0)), tag="never sent")
    tags = case.own.sample(range(12), 12)
    works = {}
    for index, tag in enumerate(tags):
        works[tag] = pg.allreduce(case.array(case.values(pg.rank, salt=tag)), tag=tag)
        works[100 + index] = pg.allreduce(case.array(case.values(pg.rank, salt=100 + index)))
        await case.arrive()
    for salt, work in works.items():
        case.expect(await work, reduced([case.values(rank, salt=salt) for rank in case.ranks], "sum"))
    _require(listener.cancel() and pg.error is None, "a waiting receive must be free to cancel")
    await pg.barrier()


@_check
async def nan_wins(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    wanted = np.append(np.ones(pg.world_size, bool), False)
    for dtype in [dtype for dtype in kind.dtypes if np.dtype(dtype).kind in "fV"]:
        for op in ("min", "max"):
            values = np.arange(pg.world_size + 1.0)
            values[pg.rank] = np.nan
            got = kind.read(await pg.allreduce(kind.array(values.astype(dtype)), op)).astype("f8")
            _require(
                np.array_equal(np.isnan(got), wanted), f"NaN must win {op} of {dtype}, but it gave {got}"
            )


@_check
async def mismatch(pg: ProcessGroup, kind: ArrayKind, seed: int) -> None:
    await pg.barrier()
    try:
        await pg.allreduce(kind.array(np.ones(8, "i4" if pg.rank else "f4")))
    except MismatchError:
        return
    _require(pg.world_size == 1, "adding float32 to int32 must raise MismatchError")
