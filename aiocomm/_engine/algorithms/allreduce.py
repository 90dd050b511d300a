"""allreduce, which also serves reduce: there the other ranks drop the result.

`doubling`, `all_pairs`, `halving` and `ring` each reduce one contiguous segment in place. The rest
cuts arrays of any size, type and layout into such segments.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from aiocomm._arrays import DType, Kernel, ReduceOp, Stream, by_dtype, kernel_for, stream_of
from aiocomm._engine.algorithms import butterfly
from aiocomm._engine.algorithms.reduce_scatter import store
from aiocomm._engine.lane import Algorithm, Lane, Program
from aiocomm._engine.topology import Topology
from aiocomm._engine.transport.link import NOTHING, PIECE, Array, Receiver, Sender, layout_of
from aiocomm.backends.protocol import Operation

#: The algorithm for a contiguous array of this shape.
Chooser: TypeAlias = Callable[[Kernel, tuple[int, ...]], Algorithm]
#: For each type in an operation, its sources and its targets.
Streams: TypeAlias = Iterable[tuple[DType, Stream, Stream | None]]


def doubling(kernel: Kernel, shape: tuple[int, ...]) -> Algorithm:
    """Every rank computes every element: log p steps and n log p bytes."""

    def combine_apart(a: Array, b: Array, out: Array) -> None:
        # For a single element, which of two NaNs NumPy keeps depends on the strides, and on which
        # operand it overwrites.
        result = a.copy()
        kernel.combine(result, b.copy(), result)
        out[...] = result

    single = math.prod(shape) == 1 and kernel.dtype.kind in "fc"
    combine = combine_apart if single else kernel.combine
    return butterfly.doubling(layout_of(kernel.dtype, shape), combine, kernel.finalize)


def all_pairs(rank: int, size: int, kernel: Kernel, count: int) -> Algorithm:
    """Each rank totals one block, of at most a piece, and sends it to all: 2 steps and 2n(p-1)/p bytes.

    What is sent by reference is next written with the receiver's own answer.
    """
    spans = [slice(count * owner // size, count * (owner + 1) // size) for owner in range(size)]
    peers = [(rank + distance) % size for distance in range(1, size)]
    dtype, combine, finalize = kernel.dtype, kernel.combine, kernel.finalize

    def run(lane: Lane, data: Array) -> Program:
        own = data[spans[rank]]
        for peer in peers:
            sender = lane.sender(peer)
            while not sender.put_by_reference(data[spans[peer]], lane.match_bits):
                yield (sender,)
        for peer in peers:
            receiver = lane.receiver(peer)
            while (payload := receiver.take()) is None:
                yield (receiver,)
            # With operands in rank order, the sign of a zero or a NaN does not depend on who computes it.
            if rank < peer:
                combine(own, payload.view(dtype), own)
            else:
                combine(payload.view(dtype), own, own)
            receiver.release()
        if finalize is not None:
            finalize(own)
        staged = lane.sender(peers[0]).stage(own) if size > 2 else None
        for peer in peers:
            sender = lane.sender(peer)
            while not sender.put_by_reference(own, lane.match_bits, staged):
                yield (sender,)
        for peer in peers:
            receiver = lane.receiver(peer)
            while (payload := receiver.take()) is None:
                yield (receiver,)
            data[spans[peer]] = payload.view(dtype)
            receiver.release()

    return run


def halving(kernel: Kernel) -> Algorithm:
    """Recursive halving and then doubling: 2 log p steps and 2n(p-1)/p bytes.

    What is sent by reference is next written with the receiver's own answer.
    """
    combine, finalize = kernel.combine, kernel.finalize

    def run(lane: Lane, data: Array) -> Program:
        way_back: list[tuple[Sender | None, Array, Receiver | None, Array]] = []
        for action, sender, receiver, first in lane.hops or lane.connect():
            if action == "swap":
                middle = len(data) // 2
                data, given = (data[:middle], data[middle:]) if first else (data[middle:], data[:middle])
                yield from _trade(lane, sender, given, receiver, data, combine)
                way_back.append((sender, data, receiver, given))
            elif action == "absorb":
                yield from _trade(lane, None, NOTHING, receiver, data, combine)
                way_back.append((sender, data, None, NOTHING))
            else:
                yield from _trade(lane, sender, data, None, NOTHING, None)
                way_back.append((None, NOTHING, receiver, data))
                break
        else:
            if finalize is not None:
                step = PIECE // data.itemsize
                for start in range(0, len(data), step):
                    finalize(data[start : start + step])
                    yield None
        while way_back:
            yield from _trade(lane, *way_back.pop(), None)

    return run


def ring(rank: int, topology: Topology, kernel: Kernel) -> Algorithm:
    """Total the blocks round a ring, then pass them round: 2(p-1) steps and 2n(p-1)/p bytes for any p."""
    along, size = topology.along_ring, topology.size

    def run(lane: Lane, data: Array) -> Program:
        yield from butterfly.barrier(lane)
        sender, receiver = lane.sender(along(rank, 1)), lane.receiver(along(rank, -1))

        def block(behind: int) -> Array:
            owner = along(rank, -behind)
            return data[len(data) * owner // size : len(data) * (owner + 1) // size]

        for step in range(2 * (size - 1)):
            combine = kernel.combine if step < size - 1 else None
            if step == size - 1 and kernel.finalize is not None:
                kernel.finalize(block(step))
            yield from _trade(lane, sender, block(step), receiver, block(step + 1), combine)

    return run


def _trade(
    lane: Lane,
    sender: Sender | None,
    given: Array,
    receiver: Receiver | None,
    kept: Array,
    combine: butterfly.Combine | None,
) -> Program:
    """Send `given` while receiving into `kept`. Each link that is named carries at least one frame."""
    sent = got = 0
    while sender or receiver:
        moved = False
        if sender:
            piece = given[sent : sent + PIECE // given.itemsize]
            if sender.put_by_reference(piece, lane.match_bits):
                moved = True
                sent += len(piece)
                if sent == len(given):
                    sender = None
        if receiver and (payload := receiver.take()) is not None:
            moved = True
            theirs = payload.view(kept.dtype)
            piece = kept[got : got + len(theirs)]
            if combine is None:
                piece[...] = theirs
            else:
                combine(piece, theirs, piece)
            receiver.release()
            got += len(piece)
            if got == len(kept):
                receiver = None
        yield None if moved else [link for link in (sender, receiver) if link]


def in_segments(step: int, each: Algorithm, last: Algorithm) -> Algorithm:
    """Reduce a contiguous array `step` elements at a time. The `last` segment may be shorter."""

    def run(lane: Lane, data: Array) -> Program:
        data, start = data.ravel(), 0
        while start + step < len(data):
            yield from each(lane, data[start : (start := start + step)])
            yield None
        yield from last(lane, data[start:])

    return run


def streams_of(operation: Operation) -> Streams:
    sources = by_dtype(operation.sources)
    targets = sources if operation.targets is operation.sources else by_dtype(operation.targets)
    for dtype, views in sources.items():
        source = stream_of(views)
        target = source if targets.get(dtype) == views else stream_of(targets[dtype]) if targets else None
        yield dtype, source, target


def of_any_arrays(segment: int, choose: Chooser, op: ReduceOp, lane: Lane, streams: Streams) -> Program:
    """Reduce trees, strided arrays and types that are widened, `segment` bytes at a time."""
    kernel = None
    for dtype, source, target in streams:
        kernel = kernel_for(dtype, op, lane.size)
        limit = segment * dtype.itemsize // kernel.dtype.itemsize
        lo = 0
        while True:
            hi = source.cut(lo, source.nbytes)
            # Both ways cut an array into the same segments, so the ranks' layouts may differ.
            if target is source and kernel.widen is None and (whole := source.window(lo, hi)) is not None:
                data = whole.view(kernel.dtype)
                yield from choose(kernel, data.shape)(lane, data)
            else:
                hi = source.cut(lo, limit)
                algorithm = choose(kernel, ((hi - lo) // dtype.itemsize,))
                yield from _through_copy(lane, algorithm, source, target, lo, hi, dtype.storage, kernel)
            if (lo := hi) == source.nbytes:
                break
            yield None
    if kernel is None:
        yield from butterfly.barrier(lane)


def _through_copy(
    lane: Lane,
    algorithm: Algorithm,
    source: Stream,
    target: Stream | None,
    lo: int,
    hi: int,
    storage: np.dtype[Any],
    kernel: Kernel,
) -> Program:
    """Reduce one segment in the target if it lies together there, and otherwise in scratch memory."""
    window = None if target is None or kernel.widen or lo == hi else target.window(lo, hi)
    size = storage.itemsize
    data = lane.scratch(0, (hi - lo) // size, kernel.dtype) if window is None else window.view(storage)
    if window is None or source is not target:
        for start in range(lo, hi, PIECE):
            if start > lo:
                yield None
            piece = source.read(start, min(start + PIECE, hi)).view(storage)
            part = data[(at := (start - lo) // size) : at + len(piece)]
            (kernel.widen or _copy)(piece, part)
    yield from algorithm(lane, data)
    if window is None and target is not None:
        for start in range(lo, hi, PIECE):
            if start > lo:
                yield None
            part = data[(start - lo) // size : (start - lo + PIECE) // size]
            store(lane, part, target, start, storage, kernel)


def _copy(source: Array, target: Array) -> None:
    target[...] = source
