"""Allreduce between two ranks that share memory, where the cost is cache lines crossing between cores."""

from __future__ import annotations

from typing import cast

from aiocomm.arrays import Kernel
from aiocomm.backends.cpu.lane import Lane, Program
from aiocomm.backends.cpu.link import PIECE, Array, form_of
from aiocomm.backends.cpu.shm import ShmReceiver, ShmSender

#: Below this, the two extra steps of entrusting cost more than the copies that it saves.
WORTH_ENTRUSTING = 192 << 10


def halve(lane: Lane, data: Array, kernel: Kernel) -> Program:
    """Halving, where each step is one frame and needs none of `trade`'s bookkeeping.

    It lends nothing: overwriting what the peer has just read costs more than the copy.
    """
    ((_, sender, receiver, first),) = lane.hops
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


def in_each_others_memory(lane: Lane, data: Array, kernel: Kernel, otherwise: Program) -> Program:
    """Each rank reduces half of both arrays in place. If either cannot, both run `otherwise`.

    A rank that does not entrust its array starts `otherwise` at once, and its first frame says so.
    """
    sender, receiver, first = cast("tuple[ShmSender, ShmReceiver, bool]", lane.hops[0][1:])
    if data.nbytes < WORTH_ENTRUSTING or not sender.entrust(data, lane.stamp):
        yield from otherwise
        return
    while (entrusted := receiver.take_entrusted()) is None:
        yield (receiver,)
    if not len(entrusted):
        yield from otherwise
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
