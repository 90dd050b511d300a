"""The steps from which the collectives that only move bytes are built."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from aiocomm._engine.algorithms import butterfly
from aiocomm._engine.lane import Algorithm, Ends, Lane, Program
from aiocomm._engine.transport.link import PIECE, Array, layout_of, piece_size

NO_BYTES = range(0)


def share_of(whole: range, index: int, count: int) -> range:
    """One of `count` nearly equal parts."""
    return whole[len(whole) * index // count : len(whole) * (index + 1) // count]


def transfer(
    to: int | None, given: range, origin: int | None, wanted: range, kept: range = NO_BYTES, home: int = 0
) -> Algorithm:
    """Send `given` while receiving `wanted`: at least one frame to `to`, and one from `origin`.

    Meanwhile `kept` is copied to the target from `home` on, a piece after each that is sent. That fills
    the wait for the peer, and finds the piece in cache where it is the same one.
    """
    first_sent, send_end, first_got, receive_end = given.start, given.stop, wanted.start, wanted.stop
    first_copied, copy_end, shift = kept.start, kept.stop, home - kept.start
    limit = piece_size(len(given), busy=bool(wanted))

    def run(lane: Lane, ends: Ends) -> Program:
        source, target = ends
        sender = None if to is None else lane.sender(to)
        receiver = None if origin is None else lane.receiver(origin)
        sent, got, copied = first_sent, first_got, first_copied
        piece: Array | None = None
        while True:
            moved = False
            if sender is not None:
                if piece is None:
                    piece = source[sent : sent + limit if sent + limit < send_end else send_end]
                if sender.put_by_reference(piece, lane.match_bits):
                    moved, sent, piece = True, sent + len(piece), None
                    if sent == send_end:
                        sender = None
            if copied < copy_end and piece is None:
                part = source[copied : copied + PIECE if copied + PIECE < copy_end else copy_end]
                moved, at, copied = True, copied + shift, copied + len(part)
                target[at : copied + shift] = part
            if receiver is not None and (payload := receiver.take()) is not None:
                moved, at, got = True, got, got + len(payload)
                if at < got:
                    target[at:got] = payload
                receiver.release()
                if got == receive_end:
                    receiver = None
            if sender is None and receiver is None and copied == copy_end:
                return
            yield None if moved else [link for link in (sender, receiver) if link]

    return run


def copy(kept: range, home: int) -> Algorithm:
    """Copy `kept` from the source to the target, from `home` on."""
    return transfer(None, NO_BYTES, None, NO_BYTES, kept, home)


def in_turn(steps: Sequence[Algorithm]) -> Algorithm:
    """Run the steps one after another, once a barrier has compared the ranks' calls."""

    def run(lane: Lane, ends: Ends) -> Program:
        yield from butterfly.barrier(lane)
        for step in steps:
            yield None
            yield from step(lane, ends)

    return run


def merge(given: range, home: int, nbytes: int, *, fills: bool) -> Algorithm:
    """Every rank writes its bytes into zeros, and recursive doubling ORs them together."""
    place = copy(given, home)
    double = butterfly.doubling(layout_of(np.dtype(np.uint8), (nbytes,)), np.bitwise_or, None)

    def run(lane: Lane, ends: Ends) -> Program:
        merged = np.zeros(nbytes, np.uint8)
        yield from place(lane, (ends[0], merged))
        yield from double(lane, merged)
        if fills:
            ends[1][0:nbytes] = merged

    return run
