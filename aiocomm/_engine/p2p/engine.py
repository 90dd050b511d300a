"""Sends and dispatches the frames of the point-to-point protocols.

While anything here is under way, every incoming link is drained, so no frame waits behind another.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from time import monotonic
from typing import Protocol, TypeAlias, TypeVar

import msgspec

from aiocomm._arrays import Bytes
from aiocomm._engine.network import LinkSet, Placement
from aiocomm._engine.op import EngineListener
from aiocomm._engine.reactor import BATCH
from aiocomm._engine.runner import IDLE, Blocked, Runner
from aiocomm._engine.transport.link import NOTHING, Array, Link, LinkEnded, Receiver, Sender, piece_size

T = TypeVar("T")

#: A peer's last connection may arrive this long after the news that it has gone.
LAST_CONNECTION = 0.025
_KIND_BITS = 4
_KIND_MASK = (1 << _KIND_BITS) - 1


class Frame:
    """The low bits of a frame's match bits. The rest is a number that says what it is about.

    These are plain integers, which are several times faster to look up than an enum's members.
    """

    RTS = 1  # request to send: a message is ready. A small one's data comes with it
    CTS = 2  # clear to send: a receive wants it
    CANCEL = 3  # that receive was withdrawn
    DATA = 4
    ACK = 5  # the receiver has the message
    READY = 6  # a subtree has issued a tagged collective
    START = 7  # every rank has
    ENTER = 8  # a rank has entered a scope
    ANNOUNCE = 9  # it has come to a collective there
    COMMIT = 10  # it will run that, if all do
    LAUNCH = 11  # all will
    LEAVING = 12  # it will make no more calls there
    END = 13  # it has left the scope, or the scope has failed
    FAILED = 14  # the scope has failed, and END has to wait for many calls


#: Called with the peer, the frame's number, the link and the payload.
Reader: TypeAlias = Callable[[int, int, Receiver, Array], None]


class FrameHandler(Protocol):
    """A protocol that runs over these frames."""

    def peer_gone(self, peer: int) -> None:
        """Nothing more will come from `peer`."""

    def forget(self) -> None:
        """Drop every operation, and so every array."""


class _Bulk(msgspec.Struct):
    """A message's data, on its way out in pieces of up to `limit` bytes."""

    data: Bytes
    match_bits: int
    limit: int
    sent: int = 0
    piece: Array | None = None


class _QueuedFrame(msgspec.Struct):
    data: Array
    match_bits: int
    header: bytes
    #: Called once it has left, or never can.
    then: Callable[[], object] | None = None


class _Outbox:
    """What waits for room on one link. Frames go before bulk data."""

    __slots__ = ("frames", "sender", "streams")

    def __init__(self, sender: Sender) -> None:
        self.sender = sender
        self.frames: deque[_QueuedFrame] = deque()
        self.streams: dict[int, _Bulk] = {}

    def pump(self) -> bool:
        """Send one frame if possible."""
        if self.frames:
            frame = self.frames[0]
            if not self.sender.put(frame.data, frame.match_bits, frame.header):
                return False
            self.frames.popleft()
            if frame.then is not None:
                frame.then()
            return True
        bulk = self.streams[key := next(iter(self.streams))]
        sent, end, piece = bulk.sent, bulk.data.nbytes, bulk.piece
        if piece is None:
            piece = bulk.data[sent : sent + bulk.limit if sent + bulk.limit < end else end]
        if not self.sender.put_by_reference(piece, bulk.match_bits):
            bulk.piece = piece
            return False
        bulk.sent, bulk.piece = sent + len(piece), None
        if bulk.sent == end:
            del self.streams[key]
        return True


class P2PEngine(Runner):
    def __init__(self, number: int, placement: Placement, listener: EngineListener) -> None:
        super().__init__(placement)
        # With a single peer, spinning keeps no other waiting. It is brief, since no frame need be due.
        self.channel = LinkSet(number, placement, self, spins=60 if placement.topology.size == 2 else 0)
        self._senders, self._receivers = self.channel.senders, self.channel.receivers
        self._readers: dict[int, Reader] = {}
        self._handlers: list[FrameHandler] = []
        #: The handlers' operations under way.
        self.pending = 0
        #: Whether to read frames even when there are none.
        self.listening = False
        #: Peers from which nothing more will come, and since when.
        self.gone: dict[int, float] = {}
        self._listener = listener
        self._outboxes: dict[int, _Outbox] = {}
        self._arrived = 0
        #: How many batches wait for their turn.
        self._batches = 0

    def add_handler(self, handler: FrameHandler, readers: dict[int, Reader]) -> None:
        self._handlers.append(handler)
        self._readers |= readers

    def look(self, until: float = 0.0) -> None:
        """Take one step now, more until the time `until`, and the rest later."""
        self._waiting_since = 0.0
        if self.armed:
            self._disarm()
        self.run(until)

    def drain(self, until: float) -> None:
        """Read what has arrived, without waiting for more."""
        try:
            while self._step() is None and not self.halted and monotonic() < until:
                pass
        except BaseException as error:
            self._crash(error)

    def for_each(self, items: list[T], step: Callable[[T], object], start: int = 0) -> None:
        """Call `step` on a batch of `items` now, and on the rest in later turns, unless we halt."""
        for item in items[start : start + BATCH]:
            if self.halted:
                return
            step(item)
        if start + BATCH < len(items):
            self.schedule_batch(partial(self.for_each, items, step, start + BATCH))

    def schedule_batch(self, batch: Callable[[], object]) -> None:
        """Call `batch` in a later turn, but before the handlers hear that a peer has gone."""
        self._batches += 1
        self.reactor.call_soon(partial(self._run_batch, batch))

    def _run_batch(self, batch: Callable[[], object]) -> None:
        self._batches -= 1
        batch()

    @property
    def owes_receipts(self) -> bool:
        """Whether a peer has yet to be told that its message arrived, or how a scope ended here."""
        waiting = (frame.match_bits for outbox in self._outboxes.values() for frame in outbox.frames)
        return any(match_bits & _KIND_MASK in (Frame.ACK, Frame.END) for match_bits in waiting)

    def post(self, peer: int, kind: int, number: int, header: bytes = b"", data: Array = NOTHING) -> bool:
        """Send a frame. Gives False if it has to wait for room, and then the caller wakes us."""
        match_bits = number << _KIND_BITS | kind
        try:
            must_queue = peer in self._outboxes and self._outboxes[peer].frames
            if not must_queue and self._senders[peer].put(data, match_bits, header):
                return True
        except LinkEnded:
            self._cannot_send(peer)
            return True
        self._outbox(peer).frames.append(_QueuedFrame(data, match_bits, header))
        return False

    def once_sent(self, peer: int, callback: Callable[[], object]) -> None:
        """Call `callback` when the frame that `post` has just queued has left, or never can."""
        self._outboxes[peer].frames[-1].then = callback

    def unsent(self, peer: int, kind: int, numbers: Collection[int]) -> set[int]:
        """Those of `numbers` that have a frame of this kind yet to leave."""
        frames = self._outboxes[peer].frames if peer in self._outboxes else ()
        return {
            frame.match_bits >> _KIND_BITS for frame in frames if frame.match_bits & _KIND_MASK == kind
        }.intersection(numbers)

    def retract(self, peer: int, kinds: Collection[int], numbers: Collection[int]) -> None:
        """Drop such frames if they have yet to leave."""
        if numbers and (outbox := self._outboxes.get(peer)):
            all_match_bits = {number << _KIND_BITS | kind for number in numbers for kind in kinds}
            outbox.frames = deque(frame for frame in outbox.frames if frame.match_bits not in all_match_bits)
            self._drop_if_empty(peer)

    def stream(self, peer: int, key: int, number: int, data: Bytes) -> None:
        limit = piece_size(data.nbytes, busy=self.pending > 1)
        self._outbox(peer).streams[key] = _Bulk(data, number << _KIND_BITS | Frame.DATA, limit)

    def stop_stream(self, peer: int, key: int) -> None:
        if (outbox := self._outboxes.get(peer)) and key in outbox.streams:
            del outbox.streams[key]
            self._drop_if_empty(peer)

    def peer_going(self, peer: int) -> None:
        """`peer` has left or died. It counts as gone once all that it sent has been read."""
        self.reactor.call_later(LAST_CONNECTION, partial(self._look_for_end, peer))

    def admits(self, peer: int, match_bits: int) -> bool:
        self._arrived = match_bits
        return True

    def halt(self) -> None:
        super().halt()
        self.channel.revoke()
        self._outboxes.clear()
        for handler in self._handlers:
            handler.forget()

    def _step(self) -> Blocked:
        if not (self.pending or self._outboxes or self.unflushed or self.listening):
            return IDLE
        moved = False
        waiting: list[Link] = []
        for peer, receiver in [*self._receivers.items()]:
            if peer in self.gone:
                continue
            try:
                if (payload := receiver.take()) is None:
                    waiting.append(receiver)
                    continue
                match_bits = self._arrived
                self._readers[match_bits & _KIND_MASK](peer, match_bits >> _KIND_BITS, receiver, payload)
            except LinkEnded:
                self._declare_gone(peer)
            if self.halted:
                return IDLE
            moved = True
        if self._outboxes or self.unflushed:
            moved |= self._send(waiting)
        if not (self.pending or self._outboxes or self.unflushed):
            if not self.listening:
                return IDLE
            if not moved:
                self.until = 0.0  # nobody is waiting, so spinning would hurry nobody
        return None if moved else waiting

    def _send(self, waiting: list[Link]) -> bool:
        moved = False
        try:
            for peer, outbox in list(self._outboxes.items()):
                if self.halted:
                    break
                if not outbox.pump():
                    waiting.append(outbox.sender)
                    continue
                moved = True
                if not (outbox.frames or outbox.streams):
                    self._outboxes.pop(peer, None)
            if self.unflushed:
                self._flush()
        except LinkEnded as ended:
            self._cannot_send(ended.peer)
            return True
        waiting += self.unflushed
        return moved

    def _outbox(self, peer: int) -> _Outbox:
        if peer not in self._outboxes:
            self._outboxes[peer] = _Outbox(self.channel.sender(peer))
        return self._outboxes[peer]

    def _drop_if_empty(self, peer: int) -> None:
        if not (self._outboxes[peer].frames or self._outboxes[peer].streams):
            del self._outboxes[peer]

    def _cannot_send(self, peer: int) -> None:
        if self.channel.trouble is not None:
            return self._crash(self.channel.trouble)
        self.unflushed.discard(self.channel.senders[peer])
        self.peer_going(peer)
        if outbox := self._outboxes.pop(peer, None):
            for frame in outbox.frames:
                if frame.then is not None:
                    frame.then()
        return None

    def _look_for_end(self, peer: int) -> None:
        if self.halted:
            return
        if peer in self.channel.receivers:
            self.channel.receivers[peer].notice_end()
            self.wake()
        else:
            self._declare_gone(peer)

    def _declare_gone(self, peer: int) -> None:
        self.gone.setdefault(peer, monotonic())
        if self._batches and not self.halted:
            # A call that its scope is about to end would count as lost, which breaks the group.
            self.reactor.call_soon(partial(self._declare_gone, peer))
            return
        for handler in self._handlers:
            if not self.halted:
                handler.peer_gone(peer)

    def _broke(self, error: BaseException) -> None:
        self._listener.crashed(None, error)
