"""alltoall, which sends each block straight to its rank. Any routes can be carried out so.

gather and scatter are the cases in which only the root receives, or only the root sends.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from aiocomm._engine.algorithms.transfer import NO_BYTES, at_once, copy, in_turn, transfer
from aiocomm._engine.lane import Algorithm, Crossed, Lane, Program
from aiocomm.backends.routing import Routes


def all_pairs(rank: int, size: int, routes: Routes) -> Algorithm:
    """With every peer at once: 1 step, and each byte moves once.

    A peer that is owed nothing gets an empty frame, so no barrier is needed to compare the calls.
    """
    sends, receives = routes
    peers = [(rank + distance) % size for distance in range(1, size)]
    steps = [(peer, sends.get(peer, NO_BYTES), peer, receives.get(peer, NO_BYTES)) for peer in peers]
    last = steps.pop() if steps else (None, NO_BYTES, None, NO_BYTES)
    return at_once([*(transfer(*step) for step in steps), transfer(*last, *_own_block(rank, routes))])


def pairwise(rank: int, size: int, routes: Routes) -> Algorithm:
    """With one peer after another: up to p-1 steps after a barrier, and each byte moves once."""
    sends, receives = routes
    distances = {(peer - rank) % size for peer in sends} | {(rank - peer) % size for peer in receives}
    steps = []
    for distance in sorted(distances - {0}):
        to, origin = (rank + distance) % size, (rank - distance) % size
        outgoing = (to, sends[to]) if to in sends else (None, NO_BYTES)
        incoming = (origin, receives[origin]) if origin in receives else (None, NO_BYTES)
        steps.append(transfer(*outgoing, *incoming))
    return in_turn([*steps, copy(*_own_block(rank, routes))])


def _own_block(rank: int, routes: Routes) -> tuple[range, int]:
    return routes.sends.get(rank, NO_BYTES), routes.receives.get(rank, NO_BYTES).start


def after_comparing(
    given: Sequence[int], wanted: Sequence[int], swap_counts: Algorithm, algorithm: Algorithm
) -> Algorithm:
    """`algorithm`, once every rank has found that its peers give it as many rows as it wants."""

    def compare(lane: Lane, data: object) -> Program:
        offered = np.empty(lane.size, np.int64)
        yield from swap_counts(lane, (np.array(given, np.int64).view(np.uint8), offered.view(np.uint8)))
        for peer in np.flatnonzero(offered != wanted).tolist():
            raise Crossed(
                tuple(sorted((peer, lane.rank))),
                f"rank {peer}'s splits give rank {lane.rank} {offered[peer]} rows, and its out_splits expect "
                f"{wanted[peer]}",
            )
        yield from algorithm(lane, data)

    return compare
