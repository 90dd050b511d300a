"""The collectives that only move bytes. Each function makes one rank's algorithm for given sizes.

Two ranks need no barrier to compare signatures, because each sends the other at least one frame.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from aiocomm._engine.algorithms import butterfly
from aiocomm._engine.lane import Algorithm, Crossed, Ends, Lane, Program
from aiocomm._engine.transport.link import PIECE, Array, form_of

#: The start and end of a range of bytes.
Span: TypeAlias = tuple[int, int]

#: Up to this many bytes in all ride on the butterfly that compares signatures.
RIDES_BUTTERFLY = 16 << 10

_EMPTY: Span = (0, 0)
_SHORTEST_PIECE = 128 << 10


def piece_size(nbytes: int, *, busy: bool) -> int:
    """Several pieces even for a medium array, so that the receiver copies while the sender does.

    A sender that is `busy` with other transfers is better off with fewer frames.
    """
    return PIECE if busy else min(max(nbytes // 4 >> 16 << 16, _SHORTEST_PIECE), PIECE)


def broadcast(rank: int, size: int, root: int, nbytes: int) -> Algorithm:
    """Pipelined down a binomial tree (log p steps), or along a chain (n bytes) once that pays."""
    given, wanted = ((0, nbytes), _EMPTY) if rank == root else (_EMPTY, (0, nbytes))
    if size == 2:
        return _transfer(1 - rank, given, 1 - rank, wanted)
    if nbytes <= RIDES_BUTTERFLY:
        return _merge(given, 0, nbytes, fills=rank != root)
    return partial(_relay, root, nbytes)


def _relay(root: int, nbytes: int, lane: Lane, ends: Ends) -> Program:
    yield from butterfly.barrier(lane)
    shape = lane.topology.chain if nbytes >= lane.size * PIECE else lane.topology.tree
    parent, children = shape(lane.rank, root)
    senders = [lane.channel.sender(child) for child in children]
    receiver = None if parent is None else lane.channel.receiver(parent)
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
        # Passing on our own copy, after the release, never spreads a revoked loan.
        while senders and passed < got:
            piece = data[passed : min(passed + PIECE, got)]
            for sender in senders:
                while not sender.lend(piece, lane.stamp):
                    yield (sender,)
            passed += len(piece)
            yield None


def allgather(rank: int, sizes: Sequence[int]) -> Algorithm:
    """A ring: p-1 steps and n(p-1)/p bytes, where n is the size of the result."""
    blocks, given = _blocks(sizes), (0, sizes[rank])
    home, nbytes = blocks[rank][0], blocks[-1][1]
    if len(sizes) == 2:
        return _transfer(1 - rank, given, 1 - rank, blocks[1 - rank], given, home)
    if nbytes <= RIDES_BUTTERFLY:
        return _merge(given, home, nbytes, fills=True)

    def circulate(lane: Lane, ends: Ends) -> Program:
        yield from butterfly.barrier(lane)
        yield from _copy(given, home)(lane, ends)
        along, target = lane.topology.along_ring, ends[1]
        for step in range(lane.size - 1):
            yield None
            passed, wanted = blocks[along(rank, -step)], blocks[along(rank, -step - 1)]
            yield from _transfer(along(rank, 1), passed, along(rank, -1), wanted)(lane, (target, target))

    return circulate


def alltoall(rank: int, send_bytes: Sequence[int], recv_bytes: Sequence[int]) -> Algorithm:
    """Pairwise: p-1 steps and n(p-1)/p bytes."""
    given, wanted, size = _blocks(send_bytes), _blocks(recv_bytes), len(send_bytes)
    kept, home = given[rank], wanted[rank][0]
    if size == 2:
        return _transfer(1 - rank, given[1 - rank], 1 - rank, wanted[1 - rank], kept, home)

    def steps() -> Iterator[Algorithm]:
        for distance in range(1, size):
            to, origin = (rank + distance) % size, (rank - distance) % size
            yield _transfer(to, given[to], origin, wanted[origin])
        yield _copy(kept, home)

    return partial(_in_turn, steps)


def after_comparing(given: Sequence[int], wanted: Sequence[int], algorithm: Algorithm | None) -> Algorithm:
    """`algorithm`, once every rank has found that its peers give it as many rows as it wants."""

    def compare(lane: Lane, data: object) -> Program:
        assert algorithm is not None
        offered, sizes = np.empty(lane.size, np.int64), [8] * lane.size
        ends = np.array(given, np.int64).view(np.uint8), offered.view(np.uint8)
        yield from alltoall(lane.rank, sizes, sizes)(lane, ends)
        for peer in np.flatnonzero(offered != wanted).tolist():
            raise Crossed(
                tuple(sorted((peer, lane.rank))),
                f"rank {peer}'s splits give rank {lane.rank} {offered[peer]} rows, and its out_splits expect "
                f"{wanted[peer]}",
            )
        yield from algorithm(lane, data)

    return compare


def gather(rank: int, root: int, sizes: Sequence[int]) -> Algorithm:
    """Straight to the root: p-1 steps there, and each byte moves once."""
    own = (0, sizes[rank])

    def steps() -> Iterator[Algorithm]:
        if rank != root:
            yield _transfer(root, own, None, _EMPTY)
            return
        for peer, block in enumerate(_blocks(sizes)):
            yield _copy(own, block[0]) if peer == root else _transfer(None, _EMPTY, peer, block)

    return partial(_in_turn, steps)


def scatter(rank: int, root: int, sizes: Sequence[int]) -> Algorithm:
    """Straight from the root: p-1 steps there, and each byte moves once."""

    def steps() -> Iterator[Algorithm]:
        if rank != root:
            yield _transfer(None, _EMPTY, root, (0, sizes[rank]))
            return
        blocks = _blocks(sizes)
        for peer, block in enumerate(blocks):
            if peer != root:
                yield _transfer(peer, block, None, _EMPTY)
        yield _copy(blocks[root], 0)

    return partial(_in_turn, steps)


def _in_turn(steps: Callable[[], Iterator[Algorithm]], lane: Lane, ends: Ends) -> Program:
    yield from butterfly.barrier(lane)
    for step in steps():
        yield None
        yield from step(lane, ends)


def _blocks(sizes: Sequence[int]) -> list[Span]:
    return list(pairwise(accumulate(sizes, initial=0)))


@lru_cache(maxsize=256)
def _merge(given: Span, home: int, nbytes: int, *, fills: bool) -> Algorithm:
    """Every rank writes its bytes into zeros, and the butterfly ORs them together."""
    copy = _copy(given, home)
    double = butterfly.doubling(form_of(np.dtype(np.uint8), (nbytes,)), np.bitwise_or, None)

    def merge(lane: Lane, ends: Ends) -> Program:
        merged = np.zeros(nbytes, np.uint8)
        yield from copy(lane, (ends[0], merged))
        yield from double(lane, merged)
        if fills:
            ends[1][0:nbytes] = merged

    return merge


def _copy(kept: Span, home: int) -> Algorithm:
    return _transfer(None, _EMPTY, None, _EMPTY, kept, home)


@lru_cache(maxsize=1024)
def _transfer(
    to: int | None, given: Span, origin: int | None, wanted: Span, kept: Span = _EMPTY, home: int = 0
) -> Algorithm:
    """Send `given` while receiving `wanted`: at least one frame to `to`, and one from `origin`.

    Meanwhile `kept` is copied to the target from `home` on, a piece after each that is sent. That fills
    the wait for the peer, and finds the piece in cache where it is the same one.
    """
    (first_sent, send_end), (first_got, receive_end), (first_copied, copy_end) = given, wanted, kept
    limit = piece_size(send_end - first_sent, busy=first_got < receive_end)
    shift = home - first_copied

    def transfer(lane: Lane, ends: Ends) -> Program:
        source, target = ends
        sender = None if to is None else lane.channel.sender(to)
        receiver = None if origin is None else lane.channel.receiver(origin)
        sent, got, copied = first_sent, first_got, first_copied
        piece: Array | None = None
        while True:
            moved = False
            if sender is not None:
                if piece is None:
                    piece = source[sent : sent + limit if sent + limit < send_end else send_end]
                if sender.lend(piece, lane.stamp):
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

    return transfer
