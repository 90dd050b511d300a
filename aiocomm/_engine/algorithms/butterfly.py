"""Recursive doubling over the butterfly. It is the barrier, and it carries the small collectives."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from aiocomm._engine.lane import Algorithm, Lane, Program
from aiocomm._engine.transport.link import NOTHING, Array, PayloadLayout

Combine: TypeAlias = Callable[[Array, Array, Array], object]
Finalize: TypeAlias = Callable[[Array], object]


def doubling(layout: PayloadLayout, combine: Combine | None, finalize: Finalize | None) -> Algorithm:
    """Combine every rank's piece of this layout, in place: log p steps and n log p bytes."""

    def double(lane: Lane, data: Array) -> Program:
        for action, sender, receiver, first in lane.hops or lane.connect():
            if action != "absorb":
                while not sender.put(data, lane.match_bits):
                    yield (sender,)
                if action == "leave":
                    break
            while (theirs := receiver.take(layout)) is None:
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
                while (theirs := receiver.take(layout)) is None:
                    yield (receiver,)
                data[...] = theirs
            else:
                while not sender.put(data, lane.match_bits):
                    yield (sender,)

    return double


_meet = doubling(PayloadLayout(NOTHING.dtype, NOTHING.shape), None, None)


def barrier(lane: Lane, _: None = None) -> Program:
    """Wait for every rank: log p steps and no bytes."""
    return _meet(lane, NOTHING)
