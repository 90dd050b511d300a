"""allreduce, reduce and reduce_scatter between hosts: each piece is totalled by one rank, its owner.

1. A leader on each host adds up its neighbours' copies of the piece.
2. The leaders send these partial totals straight to the owner, which adds them up in a fixed order.
3. The owner sends the result to a leader on each host that needs it, which passes it on.

That is two steps on the network and the fewest bytes, and nothing is rounded more than once on either. The
three stages run side by side, on different pieces. Every rank goes through the pieces in one order, and a
result is always taken when it comes, so the earliest piece can always go on.

In a ring, which suits only types that are not rounded on the way, each leader instead adds its partial total
to the previous host's and passes that on until it reaches the owner. The result then goes round too.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Literal, TypeAlias

import msgspec
import numpy as np

from aiocomm._arrays import DType, Kernel, LossyCodec, Stream
from aiocomm._engine.algorithms.across import while_comparing
from aiocomm._engine.algorithms.transfer import share_of
from aiocomm._engine.lane import Program
from aiocomm._engine.pipeline import PipelinedLane
from aiocomm._engine.runner import Blocked
from aiocomm._engine.topology import Topology
from aiocomm._engine.transport.link import PIECE, Array, Link
from aiocomm._engine.transport.multiplex import WINDOW, MuxSender
from aiocomm.backends.routing import Blocks

# The stages.
_INPUT, _PARTIAL, _RESULT = 1, 2, 3
# The forms of a payload: as arrays store it, in the kernel's type, or compressed.
_STORED, _WIDE, _COMPRESSED = range(3)

#: About how many pieces each owner gets. The root of a reduce trails the other ranks by one of them.
_PIECES, _PIECES_TO_A_ROOT = 4, 48
_SHORTEST_PIECE, _SHORTEST_PIECE_TO_A_ROOT = 128 << 10, 32 << 10

Reduction: TypeAlias = Literal["allreduce", "reduce", "reduce_scatter"]


class Operand(msgspec.Struct, eq=False):
    """The arrays of one type. A piece is a range of their bytes."""

    dtype: DType
    kernel: Kernel
    codec: LossyCodec | None
    source: Stream
    target: Stream | None

    def decode(self, form: int, payload: Array, piece: _Piece) -> Array:
        """The values, ready to combine. They may be a view of the payload."""
        if form == _COMPRESSED:
            values = np.empty(piece.count, self.kernel.dtype)
            self._decompress(payload, piece, values)
            return values
        if form == _WIDE or self.kernel.widen is None:
            return payload.view(self.kernel.dtype)
        values = np.empty(piece.count, self.kernel.dtype)
        self.kernel.widen(payload.view(self.dtype.storage), values)
        return values

    def values(self, piece: _Piece) -> Array:
        """This rank's own, ready to combine."""
        return self.decode(_STORED, self.source.read(piece.lo, piece.hi), piece)

    def compress(self, values: Array, piece: _Piece, otherwise: int) -> Array | None:
        """The values in fewer than `otherwise` bytes, if the codec can do that."""
        if self.codec is None or not len(values):
            return None
        return self.codec.encode(values, self._starts(piece), otherwise)

    def window(self, piece: _Piece) -> Array | None:
        """The piece's place in the target, if values of the kernel's type can be written there."""
        if self.target is None or self.kernel.widen is not None or not piece.count:
            return None
        place = self.target.window(piece.home, piece.home + piece.hi - piece.lo)
        return None if place is None else place.view(self.kernel.dtype)

    def store(self, form: int, payload: Array, piece: _Piece) -> Array:
        """Write a result to the target, if there is one. Gives its bytes, which may be the payload."""
        if form == _COMPRESSED:
            if (values := self.window(piece)) is not None:
                self._decompress(payload, piece, values)
                return values.view(np.uint8)
            payload = self.narrow(self.decode(form, payload, piece))
        if self.target is not None and piece.count:
            self.target.write(piece.home, piece.home + len(payload), payload)
        return payload

    def narrow(self, values: Array) -> Array:
        if self.kernel.narrow is not None:
            wide, values = values, np.empty(len(values), self.dtype.storage)
            self.kernel.narrow(wide, values)
        return values.view(np.uint8)

    def _decompress(self, payload: Array, piece: _Piece, values: Array) -> None:
        assert self.codec is not None
        self.codec.decode(payload, self._starts(piece), values)

    def _starts(self, piece: _Piece) -> list[int]:
        return [(start - piece.lo) // self.dtype.itemsize for start in self.source.starts(piece.lo, piece.hi)]


class _Piece(msgspec.Struct, eq=False):
    operand: Operand
    #: Names it in the frame that carries its result.
    key: int
    lo: int
    hi: int
    #: Where it starts in the target.
    home: int
    count: int
    #: Which leader of each host handles it.
    column: int
    owner: int


class Schedule:
    """One rank's part in every reduction of one kind."""

    def __init__(self, rank: int, topology: Topology, kind: Reduction, root: int, ring: bool) -> None:
        self.rank, self.topology, self.kind, self.root = rank, topology, kind, root
        self.ring = ring
        #: Whether several connections share each host's link.
        self.competes = not ring and len(topology.hosts) > 2
        self.neighbours = neighbours = topology.neighbours(rank)
        self.others = [peer for peer in neighbours if peer != rank]
        #: Every host, from this one backwards: the order in which an owner adds.
        self.hosts = [neighbours, *reversed(topology.hosts_from(rank)[1:])]
        columns = range(topology.leaders)
        #: For each piece of a round, its column and its owner.
        if kind == "reduce_scatter":
            self.places = [(topology.column_index(owner), owner) for owner in range(topology.size)]
        elif kind == "reduce" and ring:
            self.places = [(column, topology.neighbours(root)[column]) for column in columns]
        elif kind == "reduce" and len(self.hosts) == 2:
            self.places = [(column, root) for column in columns]
        else:  # the root's link is busy enough with the results
            owning = [ranks for ranks in topology.hosts if kind == "allreduce" or root not in ranks]
            self.places = [(column, ranks[column]) for column in columns for ranks in owning]
        sends_to = {owner for column, owner in self.places if neighbours[column] == rank}
        #: The peers whose links are kept level.
        rivals = sends_to | {root} if kind == "reduce" and sends_to else sends_to
        self.rivals = sorted(rivals.difference(neighbours)) if self.competes else []
        hears_from = {ranks[column] for column, owner in self.places if owner == rank for ranks in self.hosts}
        self._side_by_side = while_comparing(rank, topology, *((), ()) if ring else (sends_to, hears_from))
        distances = [(owner - neighbours[-1] - 1) % topology.size for _, owner in self.places]
        #: Starting with the next host's piece spreads the hosts' first frames over all the links.
        self._order = sorted(range(len(self.places)), key=distances.__getitem__)

    def run(self, lane: PipelinedLane, operands: Iterable[Operand], blocks: Blocks | None = None) -> Program:
        """`blocks` are those of a reduce_scatter."""
        rounds = (each for at, operand in enumerate(operands) for each in self._rounds(at, operand, blocks))
        return self._side_by_side(lane, _Stages(lane, self).programs(rounds))

    def _rounds(self, index: int, operand: Operand, blocks: Blocks | None) -> Iterator[list[_Piece]]:
        """Each round has a piece for every place, which may be empty."""
        source, itemsize, places = operand.source, operand.dtype.itemsize, self.places
        longest = max(map(len, blocks.values())) if blocks else -(-source.nbytes // len(places))
        step = self._piece_size(operand, longest)
        lo = 0
        while True:
            if blocks is None:
                hi = source.cut(lo, step * len(places))
                elements = range(lo // itemsize, hi // itemsize)
                shares = [share_of(elements, at, len(places)) for at in range(len(places))]
                spans = [
                    (each.start * itemsize, each.stop * itemsize, each.start * itemsize) for each in shares
                ]
                last = hi == source.nbytes
            else:
                hi = lo + step
                spans = [(min(b.start + lo, b.stop), min(b.start + hi, b.stop), lo) for b in blocks.values()]
                last = hi >= longest
            yield [
                _Piece(
                    operand,
                    spans[at][0] << 8 | index,
                    *spans[at],
                    (spans[at][1] - spans[at][0]) // itemsize,
                    *places[at],
                )
                for at in self._order
            ]
            if last:
                return
            lo = hi

    def _piece_size(self, operand: Operand, share: int) -> int:
        itemsize = operand.dtype.itemsize
        if self.kind == "reduce" and len(self.hosts) > 2:
            steps = len(self.hosts) - 1 if self.ring else 1
            wanted = max(share // steps // _PIECES_TO_A_ROOT, _SHORTEST_PIECE_TO_A_ROOT)
        elif self.competes:
            wanted = _SHORTEST_PIECE if operand.codec is None else _SHORTEST_PIECE * itemsize
        else:
            wanted = max(share // _PIECES, _SHORTEST_PIECE)
        widest = PIECE * itemsize // operand.kernel.dtype.itemsize
        limit = min(wanted, widest, max(WINDOW // 4 // len(self.places), _SHORTEST_PIECE_TO_A_ROOT))
        # Pieces of one size leave no short last round, whose frames would cost as much as the others.
        even = -(-share // (-(-share // limit) or 1))
        return min(-(-even // itemsize) or 1, widest // itemsize) * itemsize


class _Stages:
    """The three stages of one reduction on one rank, and what they hand one another."""

    def __init__(self, lane: PipelinedLane, schedule: Schedule) -> None:
        self._lane, self._schedule = lane, schedule
        self._contributing = True
        #: The pieces that this rank is to total, with its host's partial total if it has added one up.
        self._owned: deque[tuple[_Piece, Array | None]] = deque()
        #: The pieces whose results are to come, by the peer that will send them and by their place.
        self._awaited: dict[int, dict[int, _Piece]] = {}
        #: The bytes of both, which the window bounds. A root does not count results: a neighbour's may be
        #: behind inputs that a full window would keep it from taking.
        self._open = 0
        #: In a ring, the pieces that have yet to pass this leader, and the frames that came too soon.
        self._passing: dict[int, tuple[_Piece, Array | None]] = {}
        self._too_soon: dict[int, Array] = {}

    def programs(self, rounds: Iterator[list[_Piece]]) -> list[Program]:
        passing = [self._pass_on()] if self._schedule.ring else []
        return [self._contribute(rounds), *passing, self._total(), self._collect()]

    def _contribute(self, rounds: Iterator[list[_Piece]]) -> Program:
        lane, schedule = self._lane, self._schedule
        rank, neighbours, others = schedule.rank, schedule.neighbours, schedule.others
        rivals: list[MuxSender] = []
        for pieces in rounds:
            if schedule.ring:
                pieces = [piece for piece in pieces if piece.count]
            while self._open > WINDOW:
                yield ()
            while rivals and (laggards := lane.stride.laggards(rivals)):
                yield laggards
            rivals = rivals or [lane.sender(peer) for peer in schedule.rivals]
            # Not for each piece: two leaders would wait for one another to start taking them.
            for leader in neighbours[: schedule.topology.leaders]:
                while leader != rank and not lane.sender(leader).has_room():
                    yield (lane.sender(leader),)
            led = []
            for piece in pieces:
                if (leader := neighbours[piece.column]) == rank:
                    led.append(piece)
                else:
                    lane.sender(leader).post(piece.operand.source.read(piece.lo, piece.hi), _INPUT)
                self._expect(piece, leader)
                if leader != rank:
                    yield None
            for piece in led:
                operand = piece.operand
                onward = schedule.hosts[-1][piece.column] if schedule.ring else piece.owner
                begins = piece.owner in schedule.hosts[1] if schedule.ring else piece.owner != rank
                if begins:
                    sender = lane.sender(onward)
                    while not sender.has_room():
                        yield (sender,)
                total = None
                if others:
                    total = yield from self._add_up(piece, operand.values(piece), others, _INPUT)
                if not begins:
                    self._open += piece.hi - piece.lo
                    if schedule.ring:
                        self._passing[piece.key] = piece, total
                    else:
                        self._owned.append((piece, total))
                    continue
                if total is None:
                    form, payload = _STORED, operand.source.read(piece.lo, piece.hi)
                else:
                    form, payload = _WIDE, total.view(np.uint8)
                if operand.codec is not None and piece.owner not in neighbours:
                    fewer = operand.compress(operand.decode(form, payload, piece), piece, len(payload))
                    form, payload = (form, payload) if fewer is None else (_COMPRESSED, fewer)
                sender.post(payload, _PARTIAL, piece.key, form)
                yield None
            for piece in pieces:
                if piece.owner == rank and neighbours[piece.column] != rank:
                    self._owned.append((piece, None))
                    self._open += piece.hi - piece.lo
            if schedule.kind == "reduce":  # the round may have sent nothing, and so not have paused
                yield None
        self._contributing = False

    def _pass_on(self) -> Program:
        lane, schedule = self._lane, self._schedule
        if (column := schedule.neighbours.index(schedule.rank)) >= schedule.topology.leaders:
            return
        receiver, onward = lane.receiver(schedule.hosts[1][column]), schedule.hosts[-1][column]
        while self._passing or self._contributing:
            if not (self._passing or receiver.peer in self._awaited):  # a result may be behind such a frame
                yield ()
                continue
            key = next((key for key in self._too_soon if key in self._passing), None)
            if key is not None:
                payload = self._too_soon.pop(key)
            elif schedule.kind == "reduce" and not lane.sender(onward).has_room():
                yield (lane.sender(onward),)
                continue
            elif (frame := receiver.receive(_PARTIAL)) is None:
                yield (receiver,)
                continue
            elif frame.key in self._passing:
                key, payload = frame.key, frame.payload
            else:
                self._too_soon[frame.key] = frame.payload.copy()
                yield None
                continue
            piece, partial = self._passing.pop(key)
            partial = piece.operand.values(piece) if partial is None else partial
            mine = piece.owner == schedule.rank
            total = piece.operand.window(piece) if mine or schedule.kind == "allreduce" else None
            total = np.empty_like(partial) if total is None else total
            piece.operand.kernel.combine(payload.view(total.dtype), partial, total)
            receiver.release()
            if mine:
                self._owned.append((piece, total))
            else:
                peer = piece.owner if piece.owner in schedule.neighbours else onward
                lane.sender(peer).post(total.view(np.uint8), _PARTIAL, key, _WIDE)
                self._open -= piece.hi - piece.lo
            yield None

    def _expect(self, piece: _Piece, leader: int) -> None:
        schedule = self._schedule
        if piece.owner == schedule.rank or not piece.count:
            return
        if schedule.kind == "allreduce":
            afar = schedule.hosts[1][piece.column] if schedule.ring else piece.owner
            origin = afar if leader == schedule.rank else leader
            self._open += piece.hi - piece.lo
        elif schedule.kind == "reduce" and schedule.rank == schedule.root:
            origin = piece.owner
        else:
            return
        self._awaited.setdefault(origin, {})[piece.key] = piece

    def _total(self) -> Program:
        lane, schedule = self._lane, self._schedule
        while self._owned or self._passing or self._contributing:
            if not self._owned:
                yield ()
                continue
            piece, partial = self._owned.popleft()
            operand = piece.operand
            leaders = [ranks[piece.column] for ranks in schedule.hosts[: 1 if schedule.ring else None]]
            window = operand.window(piece)
            if partial is None and not schedule.others:
                partial = operand.values(piece)
            peers = leaders if partial is None else leaders[1:]
            total = yield from self._add_up(piece, partial, peers, _PARTIAL, window)
            if operand.kernel.finalize is not None:
                operand.kernel.finalize(total)
            fewer = (
                operand.compress(total, piece, piece.hi - piece.lo) if schedule.kind == "allreduce" else None
            )
            if fewer is not None:  # this rank too must have the bits that the others get
                result = operand.store(_COMPRESSED, fewer, piece)
            elif window is None:
                result = operand.store(_STORED, operand.narrow(total), piece)
            else:
                result = total.view(np.uint8)
            if not piece.count:
                pass
            elif schedule.kind == "allreduce":
                form, payload = (_STORED, result) if fewer is None else (_COMPRESSED, fewer)
                for peer in [schedule.hosts[-1][piece.column]] if schedule.ring else reversed(leaders[1:]):
                    lane.sender(peer).post(payload, _RESULT, piece.key, form)
                for peer in schedule.others:
                    lane.sender(peer).post(result, _RESULT, piece.key)
            elif schedule.kind == "reduce" and schedule.rank != schedule.root:
                sender = lane.sender(schedule.root)
                while not sender.has_room():
                    yield (sender,)
                sender.post(result, _RESULT, piece.key)
            self._open -= piece.hi - piece.lo
            yield None

    def _collect(self) -> Program:
        lane, schedule = self._lane, self._schedule
        while self._awaited or self._contributing:
            waiting: list[Link] | None = []
            for peer in tuple(self._awaited):
                receiver = lane.receiver(peer)
                if (frame := receiver.receive(_RESULT)) is None:
                    if waiting is not None:
                        waiting.append(receiver)
                    continue
                piece = self._awaited[peer].pop(frame.key)
                if not self._awaited[peer]:
                    del self._awaited[peer]
                operand, waiting = piece.operand, None
                operand.store(frame.form, frame.payload, piece)
                receiver.release()
                onward = schedule.hosts[-1][piece.column]
                passed_to = [onward] * (schedule.ring and onward != piece.owner) + schedule.others
                if schedule.kind == "allreduce" and passed_to and peer not in schedule.neighbours:
                    assert operand.target is not None
                    result = operand.target.read(piece.lo, piece.hi)
                    for each in passed_to:
                        lane.sender(each).post(result, _RESULT, frame.key)
                if schedule.kind == "allreduce":
                    self._open -= piece.hi - piece.lo
                yield None
            if waiting is not None:
                yield waiting

    def _add_up(
        self, piece: _Piece, total: Array | None, peers: Sequence[int], stage: int, out: Array | None = None
    ) -> Generator[Blocked, None, Array]:
        """Combine `total`, which is left as it is, with a frame from each peer in turn."""
        operand = piece.operand
        for peer in peers:
            receiver = self._lane.receiver(peer)
            while (frame := receiver.receive(stage)) is None:
                links = [self._lane.receiver(each) for each in (peers if stage == _PARTIAL else [peer])]
                yield None if any(link.read_ahead() for link in links if link is not receiver) else links
            theirs = operand.decode(frame.form, frame.payload, piece)
            if out is None:
                out = np.empty_like(theirs)
            if total is None:
                out[...] = theirs
            else:
                operand.kernel.combine(total, theirs, out)
            total = out
            receiver.release()
            yield None
        assert total is not None
        return total
