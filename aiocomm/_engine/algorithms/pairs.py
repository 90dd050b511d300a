"""Reductions of plain arrays between two ranks, where the cost is cache lines crossing between cores."""

from __future__ import annotations

from numpy import ndarray

from aiocomm._arrays import Kernel
from aiocomm._engine.lane import Algorithm, Ends, Lane, Program
from aiocomm._engine.transport.link import PIECE, Array, form_of
from aiocomm._engine.transport.shm import ShmReceiver, ShmSender

#: Below this, the two extra steps of entrusting cost more than the copies that it saves.
WORTH_ENTRUSTING = 160 << 10


def halving(count: int, kernel: Kernel) -> Algorithm:
    """Halving of up to two pieces, where each step is one frame and needs none of `trade`'s bookkeeping.

    It lends nothing: overwriting what the peer has just read costs more than the copy.
    """
    middle = count // 2
    low, high = form_of(kernel.dtype, (middle,)), form_of(kernel.dtype, (count - middle,))

    def halve(lane: Lane, data: Array) -> Program:
        ((_, sender, receiver, first),) = lane.hops or lane.connect()
        kept, given = (data[:middle], data[middle:]) if first else (data[middle:], data[:middle])
        while not sender.put(given, lane.stamp):
            yield (sender,)
        while (theirs := receiver.take(low if first else high)) is None:
            yield (receiver,)
        _reduce(kernel, kept, theirs, first)
        while not sender.put(kept, lane.stamp):
            yield (sender,)
        while (theirs := receiver.take(high if first else low)) is None:
            yield (receiver,)
        given[...] = theirs

    return halve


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


def in_each_others_memory(count: int, kernel: Kernel, otherwise: Algorithm) -> Algorithm:
    """Each rank reduces half of both `pg.empty` arrays in place. If either cannot, both run `otherwise`.

    A rank that does not entrust its array starts `otherwise` at once, and its first frame says so.
    """
    dtype, middle, step = kernel.dtype, count // 2, PIECE // 2 // kernel.dtype.itemsize

    def reduce_both(lane: Lane, data: Array) -> Program:
        sender: ShmSender
        receiver: ShmReceiver
        ((_, sender, receiver, first),) = lane.hops or lane.connect()  # type: ignore[assignment]
        if not sender.entrust(data, lane.stamp):
            return (yield from otherwise(lane, data))
        own = data.ravel()
        while (entrusted := receiver.take_entrusted()) is None:
            yield (receiver,)
        if not len(entrusted):
            return (yield from otherwise(lane, data))
        theirs = entrusted.view(dtype)
        lo, end = (0, middle) if first else (middle, count)
        while True:
            hi = lo + step if lo + step < end else end
            piece, twin = own[lo:hi], theirs[lo:hi]
            _reduce(kernel, piece, twin, first)
            receiver.write(twin, lo, piece)
            if (lo := hi) == end:
                return receiver.release()
            yield None

    def choose(lane: Lane, data: Array) -> Program:
        return reduce_both(lane, data) if lane.arena.blocks and lane.is_pair else otherwise(lane, data)

    return choose


def _reduce(kernel: Kernel, own: Array, theirs: Array, first: bool) -> None:
    # With operands in rank order, the sign of a zero or a NaN does not depend on who computes it.
    if first:
        kernel.combine(own, theirs, own)
    else:
        kernel.combine(theirs, own, own)
    if kernel.finalize is not None:
        kernel.finalize(own)
