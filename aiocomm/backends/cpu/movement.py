"""The collectives that only move bytes.

Two ranks need no barrier to compare signatures, because each sends the other at least one frame.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from aiocomm.arrays import Stream, View, stream_of, view_of
from aiocomm.backends.cpu import butterfly
from aiocomm.backends.cpu.lane import Lane, Program
from aiocomm.backends.cpu.link import NOTHING, PIECE, Array, form_of
from aiocomm.backends.protocol import Operation

#: A stream, and the start and end of a range of its bytes.
Span: TypeAlias = tuple[Stream, int, int]

#: Up to this many bytes in all ride on the butterfly that compares signatures.
RIDES_BUTTERFLY = 16 << 10


def piece_size(nbytes: int) -> int:
    """Several pieces even for a medium array, so that the receiver copies while the sender does."""
    return min(max(nbytes // 4 >> 16 << 16, 64 << 10), PIECE)


def broadcast(lane: Lane, operation: Operation) -> Program:
    """Pipelined down a binomial tree (log p steps), or along a chain (n bytes) once that pays."""
    root = operation.peer
    data = stream_of(operation.sources if lane.rank == root else operation.targets)
    whole, nothing = (data, 0, data.nbytes), (data, 0, 0)
    if lane.size == 2:
        peer = 1 - lane.rank
        given, wanted = (whole, nothing) if lane.rank == root else (nothing, whole)
        return _transfer(lane, peer, given, peer, wanted)
    if data.nbytes <= RIDES_BUTTERFLY:
        return _merge(
            lane, whole if lane.rank == root else nothing, 0, data if operation.targets else None, data.nbytes
        )
    return _relay(lane, data, root)


def _relay(lane: Lane, data: Stream, root: int) -> Program:
    yield from butterfly.barrier(lane)
    shape = lane.topology.chain if data.nbytes >= lane.size * PIECE else lane.topology.tree
    parent, children = shape(lane.rank, root)
    senders = [lane.channel.sender(child) for child in children]
    receiver = None if parent is None else lane.channel.receiver(parent)
    lo = 0
    while lo < data.nbytes and lane.size > 1:
        if receiver is None:
            piece = data.read(lo, data.cut(lo, PIECE))
        else:
            while (taken := receiver.take()) is None:
                yield (receiver,)
            data.write(lo, lo + len(taken), taken)
            receiver.release()
            # Passing on our own copy, after the release, never spreads a revoked loan.
            piece = data.read(lo, lo + len(taken)) if senders else taken
        for sender in senders:
            while not sender.lend(piece, lane.stamp):
                yield (sender,)
        lo += len(piece)
        yield None


def allgather(lane: Lane, operation: Operation) -> Program:
    """A ring: p-1 steps and n(p-1)/p bytes, where n is the size of the result."""
    source, target = stream_of(operation.sources), stream_of(operation.targets)
    blocks = _blocks(target, operation.recv_bytes)
    given, own = (source, 0, source.nbytes), blocks[lane.rank]
    if lane.size == 2:
        peer = 1 - lane.rank
        return _transfer(lane, peer, given, peer, blocks[peer], own)
    if target.nbytes <= RIDES_BUTTERFLY:
        return _merge(lane, given, own[1], target, target.nbytes)
    return _circulate(lane, given, blocks)


def _circulate(lane: Lane, given: Span, blocks: list[Span]) -> Program:
    yield from butterfly.barrier(lane)
    yield from _copy(given, blocks[lane.rank])
    along, rank = lane.topology.along_ring, lane.rank
    for step in range(lane.size - 1):
        passed, wanted = blocks[along(rank, -step)], blocks[along(rank, -step - 1)]
        yield from _transfer(lane, along(rank, 1), passed, along(rank, -1), wanted)


def alltoall(lane: Lane, operation: Operation) -> Program:
    """Pairwise: p-1 steps and n(p-1)/p bytes."""
    given = _blocks(stream_of(operation.sources), operation.send_bytes)
    wanted = _blocks(stream_of(operation.targets), operation.recv_bytes)
    rank, size = lane.rank, lane.size
    if size > 2:
        yield from butterfly.barrier(lane)
    for distance in range(1, size):
        to, origin = (rank + distance) % size, (rank - distance) % size
        yield from _transfer(lane, to, given[to], origin, wanted[origin])
    yield from _copy(given[rank], wanted[rank])


def gather(lane: Lane, operation: Operation) -> Program:
    """Straight to the root: p-1 steps there, and each byte moves once."""
    return _star(lane, operation.peer, operation.sources, operation.targets, operation.recv_bytes, True)


def scatter(lane: Lane, operation: Operation) -> Program:
    """Straight from the root: p-1 steps there, and each byte moves once."""
    return _star(lane, operation.peer, operation.targets, operation.sources, operation.send_bytes, False)


def _star(
    lane: Lane, root: int, own: Sequence[View], whole: Sequence[View], sizes: Sequence[int], inwards: bool
) -> Program:
    """Move each rank's `own` to its block of the root's `whole`, or back."""

    def move(span: Span, peer: int, sending: bool) -> Program:
        return _transfer(lane, peer, span, None, span) if sending else _transfer(lane, None, span, peer, span)

    stream = stream_of(own)
    mine = (stream, 0, stream.nbytes)
    yield from butterfly.barrier(lane)
    if lane.rank != root:
        yield from move(mine, root, inwards)
        return
    for peer, block in enumerate(_blocks(stream_of(whole), sizes)):
        if peer != root:
            yield from move(block, peer, not inwards)
        else:
            yield from _copy(mine, block) if inwards else _copy(block, mine)


def _blocks(stream: Stream, sizes: Sequence[int]) -> list[Span]:
    return [(stream, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _merge(lane: Lane, given: Span, offset: int, target: Stream | None, nbytes: int) -> Program:
    """Every rank writes its bytes into zeros, and the butterfly ORs them together."""
    merged = np.zeros(nbytes, np.uint8)
    yield from _copy(given, (stream_of([view_of(merged)]), offset, nbytes))
    yield from butterfly.double(lane, merged, form_of(merged.dtype, merged.shape), np.bitwise_or, None)
    if target is not None and nbytes:
        target.write(0, nbytes, merged)


def _copy(given: Span, wanted: Span) -> Program:
    (source, lo, end), (target, at, _) = given, wanted
    while lo < end:
        hi = min(source.cut(lo, PIECE), end)
        target.write(at, at + hi - lo, source.read(lo, hi))
        at += hi - lo
        lo = hi
        yield None


def _transfer(
    lane: Lane, to: int | None, given: Span, origin: int | None, wanted: Span, mirror: Span | None = None
) -> Program:
    """Send `given` while receiving `wanted`: at least one frame to `to`, and one from `origin`.

    What is sent is also copied to `mirror`, while it is still in cache.
    """
    (source, sent, send_end), (target, got, receive_end) = given, wanted
    sender = None if to is None else lane.channel.sender(to)
    receiver = None if origin is None else lane.channel.receiver(origin)
    # A rank that also receives is busy anyway, and is better off with fewer frames.
    limit = PIECE if receiver and got < receive_end else piece_size(send_end - sent)
    piece: Array | None = None
    while sender or receiver:
        moved = False
        if sender:
            if piece is None:
                piece = (
                    source.read(sent, min(source.cut(sent, limit), send_end)) if sent < send_end else NOTHING
                )
            if sender.lend(piece, lane.stamp):
                if mirror and len(piece):
                    mirror[0].write(mirror[1] + sent, mirror[1] + sent + len(piece), piece)
                moved, sent, piece = True, sent + len(piece), None
                if sent == send_end:
                    sender = None
        if receiver and (payload := receiver.take()) is not None:
            if len(payload):
                target.write(got, got + len(payload), payload)
            receiver.release()
            moved, got = True, got + len(payload)
            if got == receive_end:
                receiver = None
        yield None if moved else [link for link in (sender, receiver) if link]
