"""The lane of a group that spans hosts. It starts a collective while earlier ones wait for the network.

They still end in order, and so do their errors. One that uses an earlier one's memory waits for it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from aiocomm._arrays import Stream
from aiocomm._engine.lane import Crossed, Lane, Mismatch, Program
from aiocomm._engine.network import Links, Placement
from aiocomm._engine.op import CollectiveOp, EngineListener
from aiocomm._engine.reactor import Timer
from aiocomm._engine.runner import IDLE, Blocked
from aiocomm._engine.transport.link import PIECE, Array, Link, LinkEnded
from aiocomm._engine.transport.multiplex import Multiplexer, MuxReceiver, MuxSender, Usage
from aiocomm._engine.transport.tcp import TcpSender, Traffic
from aiocomm._engine.transport.tuning import TcpSample
from aiocomm.backends.protocol import Operation

#: The most collectives in flight.
_FLIGHTS = 256
#: These bound the time to compare memory: the arrays of one collective, and of all in flight.
_ARRAYS, _ALL_ARRAYS = 64, 1024
#: A wait for a frame that is shorter than this is worth polling for.
_BRISK = 250e-6
#: A nap is as long as these bytes take, if that is within these seconds and this share of the work so far.
_NAP_BYTES, _SHORTEST_NAP, _LONGEST_NAP, _NAP_SHARE = 128 << 10, 200e-6, 1e-3, 1 / 16
#: A stride doubles if a turn takes less than these seconds, or no waiting, and halves if it takes twice that.
_TURN, _SHORTEST_STRIDE, _LONGEST_STRIDE = 0.002, 32 << 10, PIECE

#: An array's first address, its end, and whether it is written.
_Extent: TypeAlias = tuple[int, int, bool]


class _Flight(Usage):
    """A collective under way."""

    __slots__ = ("blocked", "disputed", "error", "extents", "match_bits", "op", "program", "scratch")

    def __init__(self, number: int, program: Program, match_bits: int, op: CollectiveOp) -> None:
        super().__init__(number)
        self.program, self.match_bits, self.op = program, match_bits, op
        #: What its last step reported. `IDLE` means that its program has ended.
        self.blocked: Blocked = None
        self.disputed = False
        self.error: Exception | None = None
        self.scratch: dict[int, Array] = {}
        self.extents: list[_Extent] | None = None


class _Pace(Link):
    """How a lane waits. On a slow link a frame comes as many packets, and waking for each would take a core.

    So the lane polls only while frames follow one another closely, and naps while one is trickling in.
    """

    def __init__(self, lane: Lane, traffic: Traffic) -> None:
        super().__init__(lane.rank, lane)
        self.brisk = True
        self._reactor, self._traffic = lane.reactor, traffic
        self._stalled_at = self._nap_ends = 0.0
        self._bytes = 0
        #: The time and the count of bytes when the lane first had to wait, since it was last idle.
        self._began: tuple[float, int] | None = None
        self._timer: Timer | None = None

    def after(self, blocked: Blocked) -> Blocked:
        """What to wait for, after a step that reported `blocked`."""
        if blocked is None or blocked is IDLE:
            if self._stalled_at:
                self.brisk = monotonic() - self._stalled_at < _BRISK
                self._stalled_at = self._nap_ends = 0.0
            if blocked is IDLE:
                self._began = None
            return blocked
        now, before, self._bytes = monotonic(), self._bytes, self._traffic.sent + self._traffic.received
        began, first_bytes = self._began = self._began or (now, self._bytes)
        if not self._stalled_at:
            self._stalled_at = now
        elif now - self._stalled_at > _BRISK:
            self.brisk = False
        if self._bytes > max(before, first_bytes) and now > max(self._stalled_at, self._nap_ends):
            nap = min((now - began) * min(_NAP_SHARE, _NAP_BYTES / (self._bytes - first_bytes)), _LONGEST_NAP)
            if nap > _SHORTEST_NAP and not self.brisk and blocked:
                self._nap_ends, self.peer = now + nap, blocked[0].peer
        return (self,) if now < self._nap_ends else blocked

    def arm(self) -> None:
        self.disarm()
        self._timer = self._reactor.call_later(self._nap_ends - monotonic(), self.user.wake)

    def disarm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()


class Stride:
    """Keeps a rank's links level where each of them competes with others at both ends.

    TCP shares a link unevenly, and the connections that end last cannot fill it. So they all get a stride's
    bytes in turn, and more only once the slowest has nearly sent its own.
    """

    def __init__(self) -> None:
        self.nbytes = _SHORTEST_STRIDE
        self._began, self._waited = 0.0, False

    def laggards(self, senders: Iterable[MuxSender]) -> list[Link]:
        """A link to wait for. If there is none, the next turn begins."""
        for sender in senders:
            if sender.lags(self.nbytes // 2):
                self._waited = True
                return [sender]
        began, self._began = self._began, monotonic()
        if not self._waited or self._began - began < _TURN:
            self.nbytes = min(2 * self.nbytes, _LONGEST_STRIDE)
        elif self._began - began > 2 * _TURN:
            self.nbytes = max(self.nbytes // 2, _SHORTEST_STRIDE)
        self._waited = False
        return []


class PipelinedLane(Lane):
    """Goes through its collectives in rounds, oldest first. A round ends early if one has more to do."""

    sender: Callable[[int], MuxSender]
    receiver: Callable[[int], MuxReceiver]

    def __init__(self, number: int, placement: Placement, listener: EngineListener) -> None:
        super().__init__(number, placement, listener)
        self._mux = mux = Multiplexer(super().admits)
        self._senders = Links(lambda peer: MuxSender(self.channel.sender(peer), mux))
        self._receivers = Links(lambda peer: MuxReceiver(self.channel.receiver(peer), mux))
        self.sender, self.receiver = self._senders.__getitem__, self._receivers.__getitem__
        self._flights: list[_Flight] = []
        #: How many of them have had their turn in this round, or -1 between rounds.
        self._turn = -1
        self._waiting: set[Link] = set()
        #: The next in the queue cannot start until another has ended.
        self._held_back = False
        self._pace = _Pace(self, placement.tcp.traffic)
        self.stride = Stride()

    def run(self, until: float) -> None:
        reactor = self.reactor
        may_spin, reactor.may_spin = reactor.may_spin, reactor.may_spin and self._pace.brisk
        try:
            super().run(until)
        finally:
            reactor.may_spin = may_spin

    def start(self, program: Program, match_bits: int, op: CollectiveOp, until: float) -> None:
        self._queue.append((program, match_bits, op))
        if not (self._flights or len(self._queue) > 1):
            self.run(until)
        elif not (self._held_back or self.halted):
            self.wake_soon()

    def current(self) -> CollectiveOp | None:
        with contextlib.suppress(IndexError):  # any thread may ask
            return self._flights[0].op
        return super().current()

    def measure(self) -> tuple[float, float]:
        """Bytes a second on the fastest link, and the longest round trip: the kernel's figures, or 0."""
        links = [link for link in self.channel.senders.values() if isinstance(link, TcpSender)]
        samples = [TcpSample.of([link.sock]) for link in links if link.sock is not None]
        round_trips = [each.round_trip for each in samples if each.acked]
        return max((each.delivery_rate for each in samples), default=0), max(round_trips, default=0.0)

    def admits(self, peer: int, match_bits: int) -> bool:
        return True  # a frame is compared once its own collective has come to it

    def halt(self) -> None:
        self.op = self.current()
        super().halt()
        self._flights.clear()
        for link in (*self._senders.values(), *self._receivers.values()):
            link.close()

    def _step(self) -> Blocked:
        return self._pace.after(self._take_turns())

    def _take_turns(self) -> Blocked:
        mux, flights = self._mux, self._flights
        if self._turn < 0:
            if not (flights or self._queue):
                return IDLE
            mux.begin_round()
            self._turn = 0
            self._waiting.clear()
        if mux.sending and mux.send_some():
            return None
        while self._turn < len(flights) or self._launch():
            flight = flights[self._turn]
            self._turn += 1
            blocked, moved = flight.blocked, mux.moved
            if blocked is not IDLE and (
                blocked is None or flight.number in mux.mail or not mux.exhausted.issuperset(blocked)
            ):
                mux.moved, mux.read = False, 0
                blocked = self._advance(flight)
                worked, mux.moved = mux.moved, mux.moved or moved
            else:
                worked = False
            if blocked is None:
                self._turn = -1
                return None
            if blocked is IDLE and self._turn == 1 and self._land(flight):
                self._turn = -1
                return None if flights or self._queue else IDLE
            self._waiting.update(blocked)
            if worked:
                return None
        self._turn = -1
        return None if mux.moved else [*self._waiting, *mux.full]

    def _advance(self, flight: _Flight) -> Blocked:
        self._mux.current, self.match_bits, self._scratch = flight, flight.match_bits, flight.scratch
        self._mux.mail.discard(flight.number)
        self._disputed = flight.disputed
        try:
            flight.blocked = self._quiet.run(next, flight.program, IDLE)
        except (Mismatch, Crossed, LinkEnded) as error:
            flight.blocked, flight.error = IDLE, error
        flight.match_bits, flight.disputed = self.match_bits, self._disputed
        return flight.blocked

    def _land(self, flight: _Flight) -> bool:
        """The oldest collective's program has ended. Gives False while its frames have yet to leave."""
        if flight.error is not None:
            raise flight.error
        for sender, count in flight.last_frames.items():
            if not sender.has_sent(count):
                return False
        if flight.disputed:
            flight.disputed, flight.blocked = False, None
            flight.program = self._listener.disputed(flight.op)
            return True
        self._finish(flight.op)
        mux, self._held_back, self._scratch = self._mux, False, {}
        del self._flights[:1]
        mux.mail.discard(flight.number)
        mux.current, mux.oldest = _NO_USAGE, flight.number + 1
        if self._flights:
            mux.ahead -= self._flights[0].ahead
        return True

    def _launch(self) -> bool:
        """Start the next collective in the queue, if it may overlap those in flight."""
        flights = self._flights
        if self._held_back or not self._queue:
            return False
        flight = _Flight(self._mux.oldest + len(flights), *self._queue[0])
        if flights and not self._may_overlap(flight):
            self._held_back = True
            return False
        flights.append(flight)
        self._queue.popleft()
        return True

    def _may_overlap(self, new: _Flight) -> bool:
        first = self._flights[0]
        if first.extents is None:
            first.extents = _extents_of(first.op)
        if len(self._flights) == _FLIGHTS or first.extents is None or (own := _extents_of(new.op)) is None:
            return False
        new.extents = own
        others = [extent for flight in self._flights for extent in flight.extents or ()]
        return len(others) <= _ALL_ARRAYS and not any(
            lo < other_hi and other_lo < hi and (written or other_written)
            for lo, hi, written in own
            for other_lo, other_hi, other_written in others
        )


_NO_USAGE = Usage(-1)


def _extents_of(op: CollectiveOp) -> list[_Extent] | None:
    """The memory that `op` uses, unless that is not known yet or is in too many arrays."""
    data = op.data
    if op.variable_size:
        return None
    if data is None:
        return []
    sides: list[tuple[Iterator[Array], bool]]
    if isinstance(data, np.ndarray):
        sides = [(iter([data]), True)]
    elif isinstance(data, Operation):
        sides = [((view.host for view in data.targets if view.host is not None), True)]
        if data.sources is not data.targets:
            sides.append(((view.host for view in data.sources if view.host is not None), False))
    elif isinstance(data, tuple) and [isinstance(each, (np.ndarray, Stream)) for each in data] == [
        True,
        True,
    ]:
        sides = [
            (each.arrays() if isinstance(each, Stream) else iter([each]), written)
            for each, written in zip(data, (False, True), strict=True)
        ]
    else:
        return None
    extents: list[_Extent] = []
    for arrays, written in sides:
        for array in arrays:
            if len(extents) == _ARRAYS:
                return None
            extents.append((*byte_bounds(array), written))
    return extents
