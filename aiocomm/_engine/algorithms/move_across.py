"""The collectives that only move bytes, between hosts. Each byte enters a host once.

A rank sends its own bytes straight to their peers, all at the same time, and passes on what it gets from some
of them. It takes whatever arrives, so a peer that has the same collective under way always reads.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from aiocomm._arrays import Bytes, Stream
from aiocomm._engine.algorithms.across import while_comparing
from aiocomm._engine.algorithms.transfer import NO_BYTES, copy, share_of
from aiocomm._engine.lane import Algorithm, Program
from aiocomm._engine.pipeline import PipelinedLane
from aiocomm._engine.topology import Topology
from aiocomm._engine.transport.link import NOTHING, PIECE, piece_size
from aiocomm.backends.routing import Blocks, Routes

_DATA, _CHOICE = 1, 2
#: A broadcast has about this many pieces for each host, since each trails the one before it by a piece.
_RELAYED_PIECES = 48
_SHORTEST_PIECE = 32 << 10
#: About this share of a link is lost when several connections compete for it.
_DEALING_LOSES = 0.05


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
    #: These bytes have been round the ring, and do not go to the first of those.
    ending: Sequence[range] = ()


class _Part(NamedTuple):
    """One rank's part."""

    sends: Mapping[int, _Outflow]
    receives: Mapping[int, _Inflow]
    #: Whether to keep its links level. A scatter needs no help: its last connection has both ends to itself.
    level: bool = False


def direct(rank: int, topology: Topology, routes: Routes) -> Algorithm:
    """alltoall, gather and scatter: 1 step, and each byte moves once."""
    sends = {
        peer: _Outflow(block, -block.start, piece_size(len(block), busy=False))
        for peer, block in routes.sends.items()
    }
    receives = {peer: _Inflow(len(block), block.start) for peer, block in routes.receives.items()}
    kept, home = routes.sends.get(rank, NO_BYTES), routes.receives.get(rank, NO_BYTES).start
    return _algorithm(rank, topology, _Part(sends, receives, len(receives) > 1), kept, home)


def allgather(rank: int, topology: Topology, blocks: Blocks, *, ring: bool) -> Algorithm:
    """Each block goes to a leader on every host, who passes it on: straight in 1 step, or round a ring."""
    own, column, hosts = blocks[rank], topology.column_index(rank), topology.hosts_from(rank)
    neighbours, leads = hosts[0], hosts[0][column] == rank
    onward = [hosts[1][column]] if ring and leads else []
    outflow = _Outflow(range(len(own)), own.start, piece_size(len(own), busy=False))
    first_stops = [*onward, neighbours[column]] if ring else [ranks[column] for ranks in hosts]
    sends = dict.fromkeys(first_stops + neighbours * leads, outflow)
    sizes: Counter[int] = Counter()
    for origin, block in blocks.items():
        leader = neighbours[topology.column_index(origin)]
        from_afar = hosts[-1][column] if ring and origin not in neighbours else origin
        sizes[from_afar if leader == rank else leader] += len(block) * (origin != rank)
    receives = {}
    for peer, nbytes in sizes.items():
        if peer in neighbours[: topology.leaders]:
            receives[peer] = _Inflow(nbytes)
        else:
            passed_to = onward + [each for each in neighbours if each not in (rank, peer)]
            ending = [blocks[origin] for origin in hosts[1]] if onward else []
            receives[peer] = _Inflow(nbytes, 0, passed_to, ending)
    return _algorithm(rank, topology, _Part(sends, receives), range(len(own)), own.start, prompt=not ring)


def broadcast(rank: int, topology: Topology, root: int, nbytes: int) -> Algorithm:
    """n bytes into each host: along a chain, or in 2 steps if the root measures that as quicker."""
    far, leaders = topology.hosts_from(root)[1:], topology.leaders
    told = [leader for ranks in far for leader in ranks[:leaders]] if len(far) > 2 else []
    ways = [
        _mover(rank, topology, _broadcast_part(rank, topology, root, nbytes, deal)) for deal in (False, True)
    ]
    side_by_side = while_comparing(rank, topology, (), ())

    def choose_and_move(lane: Any, source: Bytes, target: Bytes) -> Program:
        deal = 0
        if rank == root and told:
            rate, round_trip = lane.measure()
            deal = (len(far) - 2) * (round_trip / 2 * rate + _SHORTEST_PIECE) > _DEALING_LOSES * nbytes
            for leader in told:
                lane.sender(leader).post(NOTHING, _CHOICE, 0, deal)
        elif rank in told:
            while (frame := lane.receiver(root).receive(_CHOICE)) is None:
                yield (lane.receiver(root),)
            deal = frame.form
        yield from ways[deal](lane, source, target)

    return lambda lane, ends: side_by_side(lane, [choose_and_move(lane, *ends)])


def _broadcast_part(rank: int, topology: Topology, root: int, nbytes: int, deal: bool) -> _Part:
    """To `deal` is to give each other host a share, which it sends to the rest."""
    near, *far = topology.hosts_from(root)
    neighbours = topology.neighbours(rank)
    columns = [share_of(range(nbytes), column, topology.leaders) for column in range(topology.leaders)]
    firsts = far if deal else far[:1]
    shares = {
        ranks[column]: share_of(block, index, len(firsts))
        for column, block in enumerate(columns)
        for index, ranks in enumerate(firsts)
    }
    if rank == root:
        whole = _Outflow(range(nbytes), 0, piece_size(nbytes, busy=False))
        piece = min(max(len(columns[0]) // len(far) // _RELAYED_PIECES >> 12 << 12, _SHORTEST_PIECE), PIECE)
        dealt = {
            peer: _Outflow(share, 0, piece if far[1:] else whole.piece) for peer, share in shares.items()
        }
        return _Part(dict.fromkeys(near, whole) | dealt, {}, deal)
    if neighbours is near:
        return _Part({}, {root: _Inflow(nbytes)})
    receives = {leader: _Inflow(len(block)) for leader, block in zip(neighbours, columns, strict=False)}
    if (column := neighbours.index(rank)) < topology.leaders:
        others, line = [peer for peer in neighbours if peer != rank], [ranks[column] for ranks in far]
        if deal:
            line.remove(rank)
            receives |= {peer: _Inflow(len(shares[peer]), 0, others) for peer in line}
            receives[root] = _Inflow(len(shares[rank]), 0, line + others)
        else:
            place = line.index(rank)
            receives[[root, *line][place]] = _Inflow(
                len(columns[column]), 0, line[place + 1 : place + 2] + others
            )
    return _Part({}, receives)


def _algorithm(
    rank: int, topology: Topology, part: _Part, kept: range, home: int, *, prompt: bool = True
) -> Algorithm:
    """It also copies `kept` to `home`. If it is `prompt`, no bytes pass through a third host."""
    sends_to = [peer for peer, outflow in part.sends.items() if prompt and outflow.block]
    hears_from = [peer for peer, inflow in part.receives.items() if prompt and inflow.nbytes]
    side_by_side = while_comparing(rank, topology, set(sends_to), set(hears_from))
    move, keep = _mover(rank, topology, part), copy(kept, home)
    return lambda lane, ends: side_by_side(lane, [move(lane, *ends), keep(lane, ends)])


def _mover(rank: int, topology: Topology, part: _Part) -> Callable[[Any, Bytes, Bytes], Program]:
    # Starting with the next rank spreads the ranks' first frames over all the links.
    in_turn = sorted(part.sends, key=lambda peer: (peer - rank) % topology.size)
    sends = {peer: part.sends[peer] for peer in in_turn if peer != rank and part.sends[peer].block}
    receives = {peer: inflow for peer, inflow in part.receives.items() if peer != rank and inflow.nbytes}

    afar = sends.keys() - topology.neighbours(rank)
    level = part.level and len(topology.hosts) > 2 and len(afar) > 1
    longest = max((len(sends[peer].block) for peer in afar), default=0)

    def move(lane: PipelinedLane, source: Bytes, target: Bytes) -> Program:
        #: For each peer: where the bytes are, their range, the shift of their offsets, and the longest piece.
        due = {
            peer: deque([(source, block.start, block.stop, shift, piece)])
            for peer, (block, shift, piece) in sends.items()
        }
        missing = {peer: inflow.nbytes for peer, inflow in receives.items()}
        begun = False
        while due or missing:
            waiting = lane.stride.laggards(map(lane.sender, due)) if level and begun and due else []
            moved, begun = False, True
            for peer, ranges in () if waiting else tuple(due.items()):
                if not (sender := lane.sender(peer)).has_room():
                    waiting.append(sender)
                    continue
                data, lo, end, shift, limit = ranges.popleft()
                if level and peer in afar:
                    limit = max(lane.stride.nbytes * len(sends[peer].block) // longest, _SHORTEST_PIECE)
                piece, moved = data[lo : min(lo + limit, end)], True
                sender.post(piece, _DATA, lo + shift)
                if lo + len(piece) < end:
                    ranges.appendleft((data, lo + len(piece), end, shift, limit))
                elif not ranges:
                    del due[peer]
                if isinstance(data, Stream):  # packing takes time
                    yield None
            for peer in tuple(missing):
                if (frame := (receiver := lane.receiver(peer)).receive(_DATA)) is None:
                    waiting.append(receiver)
                    continue
                _, shift, passed_to, ending = receives[peer]
                lo, nbytes, moved = frame.key + shift, len(frame.payload), True
                target[lo : lo + nbytes] = frame.payload
                receiver.release()
                for each in passed_to[any(lo in block for block in ending) :]:
                    due.setdefault(each, deque()).append((target, lo, lo + nbytes, 0, PIECE))
                missing[peer] -= nbytes
                if not missing[peer]:
                    del missing[peer]
                yield None
            if due or missing:
                yield None if moved else waiting

    return move
