"""Reductions of one contiguous buffer over the butterfly.

Every collective of more than two ranks begins with one of these, and both visit the same peers in
the same order. So ranks that disagree about a call always exchange a frame and find out, and a rank
that gets through has heard, directly or not, that every other rank made the same call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from aiocomm._arrays import Kernel
from aiocomm._engine.lane import Algorithm, Lane, Program
from aiocomm._engine.transport.link import NOTHING, PIECE, Array, Form, Receiver, Sender

Combine: TypeAlias = Callable[[Array, Array, Array], object]
Finalize: TypeAlias = Callable[[Array], object]


def doubling(form: Form, combine: Combine | None, finalize: Finalize | None) -> Algorithm:
    """Recursive doubling, in place, for one piece of this form: log p steps of n bytes each."""

    def double(lane: Lane, data: Array) -> Program:
        for action, sender, receiver, first in lane.hops or lane.connect():
            if action != "absorb":
                while not sender.put(data, lane.stamp):
                    yield (sender,)
                if action == "leave":
                    break
            while (theirs := receiver.take(form)) is None:
                yield (receiver,)
            if combine is None:
                continue
            if first:
                combine(data, theirs, data)
            else:
                combine(theirs, data, data)
        else:
            if finalize is not None:
                finalize(data)
        for action, sender, receiver, _ in lane.hops_back:
            if action == "leave":
                while (theirs := receiver.take(form)) is None:
                    yield (receiver,)
                data[...] = theirs
            else:
                while not sender.put(data, lane.stamp):
                    yield (sender,)

    return double


_meet = doubling(Form(NOTHING.dtype, NOTHING.shape), None, None)


def barrier(lane: Lane, _: None = None) -> Program:
    return _meet(lane, NOTHING)


def halve(lane: Lane, data: Array, kernel: Kernel) -> Program:
    """Recursive halving and then doubling, in place: 2 log p steps and 2n(p-1)/p bytes.

    One rank computes each element. What we lend is next written with the borrower's own answer.
    """
    combine, finalize = kernel.combine, kernel.finalize
    way_back: list[tuple[Sender | None, Array, Receiver | None, Array]] = []
    for action, sender, receiver, first in lane.hops or lane.connect():
        if action == "swap":
            middle = len(data) // 2
            data, given = (data[:middle], data[middle:]) if first else (data[middle:], data[:middle])
            yield from trade(lane, sender, given, receiver, data, combine)
            way_back.append((sender, data, receiver, given))
        elif action == "absorb":
            yield from trade(lane, None, NOTHING, receiver, data, combine)
            way_back.append((sender, data, None, NOTHING))
        else:
            yield from trade(lane, sender, data, None, NOTHING, None)
            way_back.append((None, NOTHING, receiver, data))
            break
    else:
        if finalize is not None:
            step = PIECE // data.itemsize
            for start in range(0, len(data), step):
                finalize(data[start : start + step])
                yield None
    while way_back:
        yield from trade(lane, *way_back.pop(), None)


def trade(
    lane: Lane,
    sender: Sender | None,
    given: Array,
    receiver: Receiver | None,
    kept: Array,
    combine: Combine | None,
) -> Program:
    """Send `given` while receiving into `kept`. Each link that is named carries at least one frame."""
    sent = got = 0
    while sender or receiver:
        moved = False
        if sender:
            piece = given[sent : sent + PIECE // given.itemsize]
            if sender.lend(piece, lane.stamp):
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
