"""alltoall, which sends each block straight to its rank. Any routes can be carried out so.

gather and scatter are the cases in which only the root receives, or only the root sends.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from aiocomm._engine.algorithms.transfer import NO_BYTES, copy, in_turn, transfer
from aiocomm._engine.lane import Algorithm, Crossed, Ends, Lane, Program
from aiocomm._engine.transport.link import NOTHING, piece_size
from aiocomm.backends.routing import Routes


def all_pairs(rank: int, size: int, routes: Routes) -> Algorithm:
    """With every peer at once, a piece to each and a piece from each: 1 step, and each byte moves once.

    A peer that is owed nothing gets an empty frame, so no barrier is needed to compare the calls.
    Each round waits for the peers, which costs little only within a host.
    """
    readers: dict[range, list[int]] = {}
    for distance in range(1, size):
        peer = (rank + distance) % size
        readers.setdefault(routes.sends.get(peer, NO_BYTES), []).append(peer)
    all_sends = tuple((peers, block.start, block.stop) for block, peers in readers.items())
    incoming = {peer: routes.receives.get(peer, NO_BYTES) for peers in readers.values() for peer in peers}
    all_receives = tuple((peer, block.start, block.stop) for peer, block in incoming.items())
    kept, home = _own_block(rank, routes)
    first_kept, kept_end, shift = kept.start, kept.stop, home - kept.start
    shares_pieces = any(block and len(peers) > 1 for block, peers in readers.items())
    limit = piece_size(max(map(len, [kept, *readers])), busy=size > 2 or any(incoming.values()))

    def run(lane: Lane, ends: Ends) -> Program:
        source, target = ends
        sends, receives, copied = all_sends, all_receives, first_kept
        while True:
            due_out, sends = sends, ()
            for peers, lo, end in due_out:
                piece = source[lo : lo + limit if lo + limit < end else end] if lo < end else NOTHING
                staged = lane.sender(peers[0]).stage(piece) if shares_pieces else None
                for peer in peers:
                    while not lane.sender(peer).put_by_reference(piece, lane.match_bits, staged):
                        yield (lane.sender(peer),)
                if (lo := lo + len(piece)) < end:
                    sends += ((peers, lo, end),)
            # This fills the wait for the peers, and finds the piece in cache where it is the same one.
            if (lo := copied) < kept_end:
                piece = source[lo : lo + limit if lo + limit < kept_end else kept_end]
                copied += len(piece)
                target[lo + shift : copied + shift] = piece
            due_in, receives = receives, ()
            for peer, lo, end in due_in:
                receiver = lane.receiver(peer)
                while (payload := receiver.take()) is None:
                    yield (receiver,)
                if lo < (hi := lo + len(payload)):
                    target[lo:hi] = payload
                receiver.release()
                if hi < end:
                    receives += ((peer, hi, end),)
            if not (sends or receives or copied < kept_end):
                return
            yield None

    return run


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
