"""The collectives that only move bytes, between hosts. Each byte enters a host once.

A rank sends its own bytes straight to their peers, all at the same time, and passes on what it gets from some
of them. It takes whatever arrives, so no link ever waits for another.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aiocomm._arrays import Bytes, Stream
from aiocomm._engine.algorithms.across import while_comparing
from aiocomm._engine.algorithms.transfer import NO_BYTES, copy, share_of
from aiocomm._engine.lane import Algorithm, Ends, Program
from aiocomm._engine.pipeline import PipelinedLane
from aiocomm._engine.topology import Topology
from aiocomm._engine.transport.link import PIECE, Link, piece_size
from aiocomm.backends.routing import Blocks, Routes

_DATA = 1
#: What is passed on goes in about this many pieces, since the last host trails the first by one of them.
_RELAYED_PIECES = 48
_SHORTEST_PIECE = 32 << 10


class _Outflow(NamedTuple):
    """Bytes of the source. Each frame carries its offset in the source plus `shift`."""

    block: range
    shift: int
    piece: int


class _Inflow(NamedTuple):
    """All that comes from one peer. A frame belongs in the target at its offset plus `shift`."""

    nbytes: int
    shift: int = 0
    passed_to: Sequence[int] = ()
    #: Whether the peer sends some of it without having heard from another host.
    prompt: bool = True


def direct(rank: int, topology: Topology, routes: Routes) -> Algorithm:
    """alltoall, gather and scatter: 1 step, and each byte moves once."""
    sends = {
        peer: _Outflow(block, -block.start, piece_size(len(block), busy=False))
        for peer, block in routes.sends.items()
    }
    receives = {peer: _Inflow(len(block), block.start) for peer, block in routes.receives.items()}
    kept, home = routes.sends.get(rank, NO_BYTES), routes.receives.get(rank, NO_BYTES).start
    return _relay(rank, topology, sends, receives, kept, home)


def allgather(rank: int, topology: Topology, blocks: Blocks) -> Algorithm:
    """Each block goes to one leader on every host, and from there to its neighbours: 1 step."""
    own, column, neighbours = blocks[rank], topology.column_index(rank), topology.neighbours(rank)
    outflow = _Outflow(range(len(own)), own.start, piece_size(len(own), busy=False))
    sends = {ranks[column]: outflow for ranks in topology.hosts}
    receives: dict[int, _Inflow] = {}
    if neighbours[column] == rank:
        sends |= dict.fromkeys(neighbours, outflow)
    for origin, block in blocks.items():
        leader = neighbours[topology.column_index(origin)]
        if origin != rank and leader == rank:
            receives[origin] = _Inflow(
                len(block), 0, [peer for peer in neighbours if peer not in (rank, origin)]
            )
        elif origin != rank:
            receives[leader] = _Inflow(len(block) + receives.get(leader, _Inflow(0)).nbytes)
    return _relay(rank, topology, sends, receives, range(len(own)), own.start)


def broadcast(rank: int, topology: Topology, root: int, nbytes: int) -> Algorithm:
    """The root deals the array out to the other hosts, which swap their shares: 2 steps and n bytes."""
    near, neighbours = topology.neighbours(root), topology.neighbours(rank)
    far = [ranks for ranks in topology.hosts if ranks is not near]
    columns = [share_of(range(nbytes), column, topology.leaders) for column in range(topology.leaders)]
    shares = {
        ranks[column]: share_of(block, index, len(far))
        for column, block in enumerate(columns)
        for index, ranks in enumerate(far)
    }
    sends: dict[int, _Outflow] = {}
    receives: dict[int, _Inflow] = {}
    if rank == root:
        sends = dict.fromkeys(near, _Outflow(range(nbytes), 0, piece_size(nbytes, busy=False)))
        for peer, share in shares.items():
            piece = min(max(len(share) // _RELAYED_PIECES >> 12 << 12, _SHORTEST_PIECE), PIECE)
            sends[peer] = _Outflow(share, 0, piece if len(far) > 1 else piece_size(len(share), busy=False))
    elif neighbours is near:
        receives[root] = _Inflow(nbytes)
    else:
        receives = {leader: _Inflow(len(block)) for leader, block in zip(neighbours, columns, strict=False)}
        if rank in shares:
            locals_ = [peer for peer in neighbours if peer != rank]
            others = [ranks[neighbours.index(rank)] for ranks in far if ranks is not neighbours]
            receives |= {peer: _Inflow(len(shares[peer]), 0, locals_, prompt=False) for peer in others}
            receives[root] = _Inflow(len(shares[rank]), 0, others + locals_)
    return _relay(rank, topology, sends, receives, NO_BYTES, 0)


def _relay(
    rank: int,
    topology: Topology,
    all_sends: Mapping[int, _Outflow],
    all_receives: Mapping[int, _Inflow],
    kept: range,
    home: int,
) -> Algorithm:
    # Starting with the next rank spreads the ranks' first frames over all the links.
    in_turn = sorted(all_sends, key=lambda peer: (peer - rank) % topology.size)
    sends = {peer: all_sends[peer] for peer in in_turn if peer != rank and all_sends[peer].block}
    receives = {peer: inflow for peer, inflow in all_receives.items() if peer != rank and inflow.nbytes}
    prompt = {peer for peer, inflow in receives.items() if inflow.prompt}
    side_by_side, keep = while_comparing(rank, topology, sends, prompt), copy(kept, home)

    def move(lane: PipelinedLane, source: Bytes, target: Bytes) -> Program:
        #: For each peer: where the bytes are, their range, the shift of their offsets, and the longest piece.
        due = {
            peer: deque([(source, block.start, block.stop, shift, piece)])
            for peer, (block, shift, piece) in sends.items()
        }
        missing = {peer: inflow.nbytes for peer, inflow in receives.items()}
        while due or missing:
            waiting: list[Link] = []
            moved = False
            for peer, ranges in tuple(due.items()):
                if not (sender := lane.sender(peer)).has_room():
                    waiting.append(sender)
                    continue
                data, lo, end, shift, limit = ranges.popleft()
                piece, moved = data[lo : min(lo + limit, end)], True
                sender.post(piece, _DATA, lo + shift)
                if lo + len(piece) < end:
                    ranges.append((data, lo + len(piece), end, shift, limit))
                elif not ranges:
                    del due[peer]
                if isinstance(data, Stream):  # packing takes time
                    yield None
            for peer in tuple(missing):
                if (frame := (receiver := lane.receiver(peer)).receive(_DATA)) is None:
                    waiting.append(receiver)
                    continue
                _, shift, passed_to, _ = receives[peer]
                lo, nbytes, moved = frame.key + shift, len(frame.payload), True
                target[lo : lo + nbytes] = frame.payload
                receiver.release()
                for each in passed_to:
                    due.setdefault(each, deque()).append((target, lo, lo + nbytes, 0, PIECE))
                missing[peer] -= nbytes
                if not missing[peer]:
                    del missing[peer]
                yield None
            if due or missing:
                yield None if moved else waiting

    def run(lane: PipelinedLane, ends: Ends) -> Program:
        return side_by_side(lane, [move(lane, *ends), keep(lane, ends)] if kept else [move(lane, *ends)])

    return run  # type: ignore[return-value]
