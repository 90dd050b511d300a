"""The collectives that compute: allreduce, reduce and reduce_scatter, on any arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from aiocomm._arrays import Bytes, DType, Kernel, Stream, by_dtype, kernel_for, stream_of
from aiocomm._engine.algorithms import butterfly, pairs
from aiocomm._engine.lane import Algorithm, Ends, Lane, Program
from aiocomm._engine.topology import Topology
from aiocomm._engine.transport.link import PIECE, Array, form_of
from aiocomm.backends.protocol import Operation


def doubles(size: int, kernel: Kernel, nbytes: int) -> bool:
    """Whether doubling, with half the steps and more bytes, beats halving among `size` ranks."""
    # Doubling has every rank compute every element, which only a bare ufunc does cheaply.
    cheap = size <= 2 and isinstance(kernel.combine, np.ufunc)
    return kernel.reproducible and nbytes <= (PIECE if cheap else 32 << 10)


def rings(topology: Topology, nbytes: int) -> bool:
    """Whether a ring beats halving, which moves up to twice the bytes where p is no power of two.

    Its many steps must each be large, and it cannot reduce within a host first.
    """
    size = topology.size
    return bool(size & size - 1) and nbytes >= size * (64 << 10) and len(topology.hosts) in (1, size)


def doubling(kernel: Kernel, shape: tuple[int, ...]) -> Algorithm:
    def combine_apart(a: Array, b: Array, out: Array) -> None:
        # For a single element, which of two NaNs NumPy keeps depends on the strides, and on which
        # operand it overwrites.
        result = a.copy()
        kernel.combine(result, b.copy(), result)
        out[...] = result

    single = math.prod(shape) == 1 and kernel.dtype.kind in "fc"
    combine = combine_apart if single else kernel.combine
    return butterfly.doubling(form_of(kernel.dtype, shape), combine, kernel.finalize)


def segment_size(lane: Lane) -> int:
    """How much is reduced at a time. A pair stays in cache; others spread each step's latency."""
    return 2 * PIECE if lane.is_pair else 2 << 20


@lru_cache(maxsize=1024)
def allreduce_of(size: int, kernel: Kernel, shape: tuple[int, ...]) -> Algorithm:
    """How `size` ranks reduce a whole contiguous array of this shape in place, with no widening."""
    count = math.prod(shape)
    nbytes = count * kernel.dtype.itemsize
    copying = doubling(kernel, shape) if doubles(size, kernel, nbytes) else partial(allreduce_plain, kernel)
    if size == 2 and nbytes >= pairs.WORTH_ENTRUSTING:
        return pairs.in_each_others_memory(count, kernel, copying)
    return copying


def allreduce_plain(kernel: Kernel, lane: Lane, data: Array) -> Program:
    """Reduce a contiguous array that needs no packing or widening, in place, a segment at a time."""
    data = data.ravel()
    step = segment_size(lane) // data.itemsize
    whole, rest = divmod(len(data), step)
    if whole:
        algorithm = _segment_of(lane.size, lane.is_pair, kernel, step)
        for start in range(0, whole * step, step):
            yield from algorithm(lane, data[start : start + step])
            yield None
    if rest or not whole:
        yield from _segment_of(lane.size, lane.is_pair, kernel, rest)(lane, data[whole * step :])


@lru_cache(maxsize=256)
def _segment_of(size: int, is_pair: bool, kernel: Kernel, count: int) -> Algorithm:
    nbytes = count * kernel.dtype.itemsize
    if doubles(size, kernel, nbytes):
        return doubling(kernel, (count,))
    if is_pair:
        return pairs.halving(count, kernel)
    return lambda lane, data: (_ring if rings(lane.topology, nbytes) else butterfly.halve)(lane, data, kernel)


def _ring(lane: Lane, data: Array, kernel: Kernel) -> Program:
    """Reduce the blocks round a ring, then pass them round: 2(p-1) steps and 2n(p-1)/p bytes for any p."""
    yield from butterfly.barrier(lane)
    along, size = lane.topology.along_ring, lane.size
    sender, receiver = lane.channel.sender(along(lane.rank, 1)), lane.channel.receiver(along(lane.rank, -1))

    def block(behind: int) -> Array:
        owner = along(lane.rank, -behind)
        return data[len(data) * owner // size : len(data) * (owner + 1) // size]

    for step in range(2 * (size - 1)):
        combine = kernel.combine if step < size - 1 else None
        if step == size - 1 and kernel.finalize is not None:
            kernel.finalize(block(step))
        yield from butterfly.trade(lane, sender, block(step), receiver, block(step + 1), combine)


def allreduce(lane: Lane, operation: Operation) -> Program:
    """Also serves `reduce`, where ranks with no targets drop the result."""
    assert operation.reduction is not None
    sources = by_dtype(operation.sources)
    targets = sources if operation.targets is operation.sources else by_dtype(operation.targets)
    if not sources:
        yield from butterfly.barrier(lane)
    for dtype, views in sources.items():
        source = stream_of(views)
        target = source if targets.get(dtype) == views else stream_of(targets[dtype]) if targets else None
        kernel = kernel_for(dtype, operation.reduction, lane.size)
        limit = segment_size(lane) * dtype.itemsize // kernel.dtype.itemsize
        lo = 0
        while True:
            hi = source.cut(lo, source.nbytes)
            # Both ways cut an array into the same segments, so the ranks' layouts may differ.
            if target is source and kernel.widen is None and (whole := source.window(lo, hi)) is not None:
                data = whole.view(kernel.dtype)
                yield from allreduce_of(lane.size, kernel, data.shape)(lane, data)
            else:
                hi = source.cut(lo, limit)
                yield from _reduce_segment(lane, source, target, lo, hi, dtype.storage, kernel)
            if (lo := hi) == source.nbytes:
                break
            yield None


def _reduce_segment(
    lane: Lane,
    source: Stream,
    target: Stream | None,
    lo: int,
    hi: int,
    storage: np.dtype[Any],
    kernel: Kernel,
) -> Program:
    window = None if target is None or kernel.widen or lo == hi else target.window(lo, hi)
    size = storage.itemsize
    data = lane.scratch(0, (hi - lo) // size, kernel.dtype) if window is None else window.view(storage)
    pieces = [(start, min(start + PIECE, hi)) for start in range(lo, hi, PIECE)]
    if window is None or source is not target:
        for start, stop in pieces:
            part = data[(start - lo) // size : (stop - lo) // size]
            (kernel.widen or _copy)(source.read(start, stop).view(storage), part)
            yield None
    yield from allreduce_plain(kernel, lane, data)
    if window is None and target is not None:
        for start, stop in pieces:
            _store(lane, data[(start - lo) // size : (stop - lo) // size], target, start, storage, kernel)
            yield None


@lru_cache(maxsize=256)
def reduce_scatter(rank: int, sizes: tuple[int, ...], dtype: DType, kernel: Kernel) -> Algorithm:
    ring = partial(_scatter_round_ring, sizes, dtype, kernel)
    if len(sizes) == 2 and sizes[0] == sizes[1]:
        return pairs.reduce_scatter(rank, sizes[0], kernel, ring)
    return ring


def _scatter_round_ring(
    sizes: Sequence[int], dtype: DType, kernel: Kernel, lane: Lane, ends: Ends
) -> Program:
    """Piece by piece, in p-1 steps and n(p-1)/p bytes. Each rank adds its part and passes it on."""
    source, target = ends
    starts = [0, *accumulate(sizes)]
    step = PIECE * dtype.itemsize // kernel.dtype.itemsize

    def own_part(distance: int, offset: int) -> Array:
        block = lane.topology.along_ring(lane.rank, -distance)
        lo = starts[block] + offset
        hi = min(lo + step, starts[block + 1])
        part = source[lo:hi].view(dtype.storage)
        if kernel.widen is None:
            return part
        wide = lane.scratch(1, len(part), kernel.dtype)
        kernel.widen(part, wide)
        return wide

    if lane.size > 2:
        yield from butterfly.barrier(lane)
    if lane.size > 1:
        sender = lane.channel.sender(lane.topology.along_ring(lane.rank, 1))
        receiver = lane.channel.receiver(lane.topology.along_ring(lane.rank, -1))
    for offset in range(0, max(sizes) or 1, step):
        total, window = own_part(1, offset), None
        for distance in range(2, lane.size + 1):
            while not sender.lend(total, lane.stamp):
                yield (sender,)
            while (payload := receiver.take()) is None:
                yield (receiver,)
            mine = own_part(distance, offset)
            if distance == lane.size and kernel.widen is None and isinstance(target, np.ndarray):
                window = target[offset : offset + mine.nbytes]
            total = lane.scratch(0, len(mine), mine.dtype) if window is None else window.view(mine.dtype)
            kernel.combine(payload.view(mine.dtype), mine, total)
            receiver.release()
            yield None
        if kernel.finalize is not None and lane.size > 1:
            kernel.finalize(total)
        if window is None and len(total):
            _store(lane, total, target, offset, dtype.storage, kernel)
            yield None


def _store(lane: Lane, result: Array, target: Bytes, lo: int, storage: np.dtype[Any], kernel: Kernel) -> None:
    if kernel.narrow is not None:
        narrow = lane.scratch(1, len(result), storage)
        kernel.narrow(result, narrow)
        result = narrow
    target[lo : lo + result.nbytes] = result.view(np.uint8)


def _copy(source: Array, target: Array) -> None:
    target[...] = source
