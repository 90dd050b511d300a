"""Reductions of plain arrays between two ranks, where the cost is cache lines crossing between cores."""

from __future__ import annotations

from typing import cast

from numpy import ndarray

from aiocomm.arrays import Kernel
from aiocomm.backends.cpu.lane import Algorithm, Ends, Lane, Program
from aiocomm.backends.cpu.link import PIECE, Array, form_of
from aiocomm.backends.cpu.shm import ShmReceiver, ShmSender

#: Below this, the two extra steps of entrusting cost more than the copies that it saves.
WORTH_ENTRUSTING = 192 << 10


def halve(lane: Lane, data: Array, kernel: Kernel) -> Program:
    """Halving, where each step is one frame and needs none of `trade`'s bookkeeping.

    It lends nothing: overwriting what the peer has just read costs more than the copy.
    """
    ((_, sender, receiver, first),) = lane.hops or lane.connect()
    middle = len(data) // 2
    kept, given = (data[:middle], data[middle:]) if first else (data[middle:], data[:middle])
    while not sender.put(given, lane.stamp):
        yield (sender,)
    form = form_of(data.dtype, kept.shape)
    while (theirs := receiver.take(form)) is None:
        yield (receiver,)
    _reduce(kernel, kept, theirs, first)
    while not sender.put(kept, lane.stamp):
        yield (sender,)
    form = form_of(data.dtype, given.shape)
    while (theirs := receiver.take(form)) is None:
        yield (receiver,)
    given[...] = theirs
    yield None


def reduce_scatter(rank: int, block: int, kernel: Kernel, ring: Algorithm) -> Algorithm:
    """The frames of `ring` for two blocks of `block` bytes, with less bookkeeping for plain arrays."""
    dtype, combine, finalize = kernel.dtype, kernel.combine, kernel.finalize
    count, step = block // dtype.itemsize, PIECE // dtype.itemsize
    kept, given = rank * count, (1 - rank) * count

    def swap_and_add(lane: Lane, source: Array, target: Array) -> Program:
        ((_, sender, receiver, _),) = lane.hops or lane.connect()
        lo = 0
        while True:
            hi = lo + step if lo + step < count else count
            while not sender.lend(source[given + lo : given + hi], lane.stamp):
                yield (sender,)
            mine, total = source[kept + lo : kept + hi], target[lo:hi]
            while (payload := receiver.take()) is None:
                yield (receiver,)
            combine(payload.view(dtype), mine, total)
            receiver.release()
            if finalize is not None:
                finalize(total)
            if (lo := hi) == count:
                return
            yield None

    def choose(lane: Lane, ends: Ends) -> Program:
        source, target = ends
        if type(source) is ndarray and type(target) is ndarray:
            return swap_and_add(lane, source.view(dtype), target.view(dtype))
        return ring(lane, ends)

    return choose


def in_each_others_memory(lane: Lane, data: Array, kernel: Kernel, otherwise: Algorithm) -> Program:
    """Each rank reduces half of both arrays in place. If either cannot, both run `otherwise`.

    A rank that does not entrust its array starts `otherwise` at once, and its first frame says so.
    """
    sender, receiver, first = cast(
        "tuple[ShmSender, ShmReceiver, bool]", (lane.hops or lane.connect())[0][1:]
    )
    if not sender.entrust(data, lane.stamp):
        yield from otherwise(lane, data)
        return
    while (entrusted := receiver.take_entrusted()) is None:
        yield (receiver,)
    if not len(entrusted):
        yield from otherwise(lane, data)
        return
    data, theirs = data.reshape(-1), entrusted.view(data.dtype)
    middle, step = len(data) // 2, PIECE // 2 // data.itemsize
    lo, hi = (0, middle) if first else (middle, len(data))
    for start in range(lo, hi, step):
        piece = data[start : min(start + step, hi)]
        _reduce(kernel, piece, theirs[start : start + len(piece)], first)
        receiver.write(theirs, start, piece)
        if start + step < hi:
            yield None
    receiver.release()


def _reduce(kernel: Kernel, own: Array, theirs: Array, first: bool) -> None:
    # With operands in rank order, the sign of a zero or a NaN does not depend on who computes it.
    if first:
        kernel.combine(own, theirs, own)
    else:
        kernel.combine(theirs, own, own)
    if kernel.finalize is not None:
        kernel.finalize(own)
