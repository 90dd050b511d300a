"""An operation's routes as windows on its arrays, cut into rounds. Nothing here touches a GPU.

Ranks must cut an operation in the same places, so cuts depend on sizes and dtypes, never on layout.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from aiocomm._arrays import DType, ReduceOp, View
from aiocomm.backends.protocol import Operation, Primitive
from aiocomm.backends.routing import Blocks, route

#: The most that is packed or staged at once.
BUCKET_BYTES = 64 << 20
#: Cuts fall on multiples of this, which keeps elements whole and copies wide.
ALIGNMENT = 16

_ON_BOOLS = {"sum": "max", "bor": "max", "prod": "min", "band": "min"}
_PARTS = {"complex64": "float32", "complex128": "float64"}


class Flat:
    """Arrays' bytes in logical order, end to end."""

    def __init__(self, views: Sequence[View]) -> None:
        self.views = views
        self.starts = list(itertools.accumulate((view.nbytes for view in views), initial=0))

    def whole(self) -> Window:
        return Window(self, 0, self.starts[-1])

    def windows(self, blocks: Blocks) -> dict[int, Window]:
        return {rank: Window(self, block.start, len(block)) for rank, block in blocks.items()}


class Window(NamedTuple):
    """Consecutive bytes of a `Flat`."""

    flat: Flat
    start: int
    nbytes: int

    def piece(self, offset: int, limit: int) -> Window:
        return Window(self.flat, self.start + offset, max(0, min(limit, self.nbytes - offset)))

    def parts(self) -> Iterator[tuple[View, int, int, int]]:
        """Each array that it covers: (view, offset in the array, offset in the window, nbytes)."""
        starts, at, end = self.flat.starts, self.start, self.start + self.nbytes
        index = bisect.bisect_right(starts, at) - 1
        while at < end:
            if nbytes := min(starts[index + 1], end) - at:
                yield self.flat.views[index], at - starts[index], at - self.start, nbytes
            at += nbytes
            index += 1

    def pointer(self) -> int:
        """Its address if it lies within one plain array, else 0. It must not be empty."""
        view, offset, _, nbytes = next(self.parts())
        return view.pointer + offset if view.plain and nbytes == self.nbytes else 0


class Reduction(NamedTuple):
    """A reduction in the terms that kernels know: no bools, complex sums or averages."""

    dtype: str
    itemsize: int
    op: str
    divisor: int = 1


def reduction_of(dtype: DType, op: ReduceOp, size: int) -> Reduction:
    if dtype.category == "bool":
        return Reduction("uint8", 1, _ON_BOOLS.get(op, op.value))
    name, divisor = ("sum", size) if op is ReduceOp.AVG else (op.value, 1)
    if dtype.category == "complex" and name == "sum":
        return Reduction(_PARTS[dtype.name], dtype.itemsize // 2, name, divisor)
    return Reduction(dtype.name, dtype.itemsize, name, divisor)


class Transfer(msgspec.Struct):
    """This rank's part, by the ranks of its lane. With a reduction, all receives have one window."""

    kind: Primitive
    root: int
    source: Window
    target: Window
    sends: dict[int, Window]
    receives: dict[int, Window]
    reduction: Reduction | None
    #: Whether the operation has one array, and not a tree.
    single: bool

    @property
    def scatters(self) -> bool:
        """Whether a rank sends different bytes to each peer."""
        return self.kind in ("scatter", "reduce_scatter", "alltoall")

    def rounds(self, limit: int) -> Iterator[tuple[dict[int, Window], dict[int, Window]]]:
        """(sends, receives) of at most `limit` bytes each. Both ends of a piece meet it in one round."""

        def pieces(windows: dict[int, Window], offset: int) -> dict[int, Window]:
            return {peer: each.piece(offset, limit) for peer, each in windows.items() if each.nbytes > offset}

        longest = max((each.nbytes for each in (*self.sends.values(), *self.receives.values())), default=0)
        for offset in range(0, longest, limit):
            yield pieces(self.sends, offset), pieces(self.receives, offset)


def share_of_bucket(parts: int) -> int:
    return max(BUCKET_BYTES // parts // ALIGNMENT, 1) * ALIGNMENT


def transfers_of(operation: Operation, rank: int, size: int) -> Iterator[Transfer]:
    """One transfer, or one for each dtype that is reduced. On a lane for messages, rank 0 sends."""
    if operation.reduction is None:
        yield _transfer(operation, operation.sources, operation.targets, None, rank, size)
        return
    by_dtype: dict[DType, list[int]] = {}
    for index, view in enumerate(operation.sources):
        by_dtype.setdefault(view.dtype, []).append(index)
    for dtype, indices in by_dtype.items():
        sources = [operation.sources[index] for index in indices]
        targets = [operation.targets[index] for index in indices] if operation.targets else []
        reduction = reduction_of(dtype, operation.reduction, size)
        yield _transfer(operation, sources, targets, reduction, rank, size)


def _transfer(
    operation: Operation,
    sources: Sequence[View],
    targets: Sequence[View],
    reduction: Reduction | None,
    rank: int,
    size: int,
) -> Transfer:
    kind, root = operation.kind, operation.peer
    source, target = Flat(sources).whole(), Flat(targets).whole()
    sizes = source.nbytes, target.nbytes, operation.send_bytes, operation.recv_bytes
    routes = route(kind, rank, size, {"send": 1, "recv": 0}.get(kind, root), *sizes)
    sends, receives = source.flat.windows(routes.sends), target.flat.windows(routes.receives)
    return Transfer(kind, root, source, target, sends, receives, reduction, len(operation.sources) == 1)
