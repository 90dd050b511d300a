"""broadcast, in groups too large or too far apart for the root to send to every rank."""

from __future__ import annotations

from collections.abc import Sequence

from aiocomm._engine.algorithms import butterfly
from aiocomm._engine.algorithms.transfer import NO_BYTES, merge
from aiocomm._engine.lane import Algorithm, Ends, Lane, Program
from aiocomm._engine.transport.link import PIECE


def doubling(nbytes: int, *, is_root: bool) -> Algorithm:
    """On the butterfly: log p steps and n log p bytes."""
    return merge(range(nbytes) if is_root else NO_BYTES, 0, nbytes, fills=not is_root)


def relay(nbytes: int, parent: int | None, children: Sequence[int]) -> Algorithm:
    """Pass each piece on as it arrives, after a barrier.

    Down a binomial tree that is log p steps and up to n log p bytes. Along a chain it is p-1 steps
    and n bytes.
    """

    def run(lane: Lane, ends: Ends) -> Program:
        yield from butterfly.barrier(lane)
        senders = [lane.sender(child) for child in children]
        receiver = None if parent is None else lane.receiver(parent)
        data = ends[0] if receiver is None else ends[1]
        passed = got = 0
        while got < nbytes:
            if receiver is None:
                got = nbytes
            else:
                while (taken := receiver.take()) is None:
                    yield (receiver,)
                data[got : got + len(taken)] = taken
                receiver.release()
                got += len(taken)
                yield None
            # Passing on our own copy, after the release, never spreads bytes that were revoked.
            while senders and passed < got:
                piece = data[passed : min(passed + PIECE, got)]
                for sender in senders:
                    while not sender.put_by_reference(piece, lane.match_bits):
                        yield (sender,)
                passed += len(piece)
                yield None

    return run
