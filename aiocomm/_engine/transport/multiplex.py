"""Lets several collectives, and the stages of each, use one link at the same time.

A frame's header says which collective and stage it belongs to. A collective reads its own frames in order.
It sets aside copies of later collectives' frames to get at them, and waits for earlier collectives to take
theirs. So the oldest one can always go on, and `WINDOW` bounds what is ever set aside.

A link that is ahead of the others is not held back, at either end, until much is queued. TCP would take the
wait for a slow network, and every link would sink to the rate of the slowest.
"""

from __future__ import annotations

import contextlib
import struct
from collections import deque
from collections.abc import Callable

import msgspec

from aiocomm._engine.transport.link import Array, Link, LinkEnded, PayloadLayout, Receiver, Sender
from aiocomm._engine.transport.tcp import TcpSender

#: How many bytes a rank sends ahead: for later collectives, and in a reduction. It is the product of rate
#: and delay up to which links stay full, as for 6 Gbit/s and 40 ms.
WINDOW = 32 << 20
#: How many bytes may wait for full links: if the oldest collective is to add to them, and if a later one is.
_QUEUED, _QUEUED_FOR_LATER = WINDOW // 2, WINDOW // 16
#: A step sends or reads no further frame after so many bytes, since each may pass through a codec.
_STEP = 128 << 10

_HEADER = struct.Struct("<qqqBB")  # number, match_bits, key, stage, form


class MuxFrame(msgspec.Struct, eq=False, gc=False):
    payload: Array
    #: The collective's place in its lane.
    number: int
    match_bits: int
    #: These three mean what the algorithm says.
    key: int
    stage: int
    form: int


class Usage:
    """What one collective has sent."""

    __slots__ = ("ahead", "last_frames", "number")

    def __init__(self, number: int) -> None:
        self.number = number
        #: Bytes that it sent while an earlier collective was under way.
        self.ahead = 0
        #: On each link, how many frames must have left for all of its own to have.
        self.last_frames: dict[MuxSender, int] = {}


class Multiplexer:
    """What a lane's links share. The lane says whose turn it is, oldest first in each round."""

    def __init__(self, check: Callable[[int, int], object]) -> None:
        #: Called with the peer and the match bits of each frame that is not for the current collective.
        self.check = check
        self.current = Usage(0)
        self.oldest = 0
        #: The sum of every `Usage.ahead`.
        self.ahead = 0
        #: The bytes that senders have queued, and those that receivers have set aside.
        self.queued = self.set_aside = 0
        #: Whether any frame has moved in this round.
        self.moved = False
        #: The bytes read from links in this step.
        self.read = 0
        #: The links that have nothing for later collectives in this round.
        self.exhausted: set[Link] = set()
        #: The collectives for which frames have been set aside since their last turn.
        self.mail: set[int] = set()
        #: The senders that hold bytes: those worth trying in this round, and those that were full.
        self.sending: dict[MuxSender, None] = {}
        self.full: dict[MuxSender, None] = {}

    def begin_round(self) -> None:
        self.moved = False
        self.exhausted.clear()
        if self.full:
            self.sending.update(self.full)
            self.full.clear()

    def send_some(self) -> bool:
        """Give the links their frames, each in turn. Gives whether that has used up the step."""
        nbytes = _STEP
        while self.sending and nbytes > 0:
            del self.sending[sender := next(iter(self.sending))]
            nbytes -= sender.push()
        return nbytes <= 0


class MuxSender(Sender):
    """Queues the frames that its link has no room for."""

    def __init__(self, link: Sender, mux: Multiplexer) -> None:
        super().__init__(link.peer, link.user)
        self._link, self._mux = link, mux
        self._queue: deque[tuple[int, Array, bytes]] = deque()
        # Counts of frames: all, those that the link has taken, and those that have left this process.
        self._posted = self._taken = self._flushed = 0
        #: Whose bytes the link may still hold.
        self._last_number = -1
        #: If not 0, the oldest collective waits until the kernel holds fewer bytes than this.
        self._awaited_backlog = 0

    def has_room(self) -> bool:
        """Whether the current collective should send more. The oldest never waits for a later one's turn."""
        mux = self._mux
        if mux.current.number == mux.oldest:
            room = mux.queued < _QUEUED or self.ended or mux.current.last_frames.get(self, 0) <= self._taken
        else:
            room = (mux.queued < _QUEUED_FOR_LATER or not self._queue) and mux.ahead < WINDOW
        if not room:
            mux.exhausted.add(self)
        return room

    def lags(self, nbytes: int) -> bool:
        """Whether the current collective is the oldest, and `nbytes` of its own have yet to be sent."""
        usage, link = self._mux.current, self._link
        if usage.number != self._mux.oldest or not isinstance(link, TcpSender):
            return False
        self._awaited_backlog = 0
        if self.ended:
            return False
        if usage.last_frames.get(self, 0) > self._taken:
            return True
        if self._last_number == usage.number and link.holds(nbytes):
            self._awaited_backlog = nbytes
        return bool(self._awaited_backlog)

    def post(self, data: Array, stage: int = 0, key: int = 0, form: int = 0) -> None:
        """Send `data`, which must not change before the peer has answered it or the collective has ended."""
        if self.ended:
            raise LinkEnded(self.peer)
        mux = self._mux
        usage, mux.moved = mux.current, True
        mux.queued += data.nbytes
        if usage.number != mux.oldest:
            usage.ahead += data.nbytes
            mux.ahead += data.nbytes
        usage.last_frames[self] = self._posted = self._posted + 1
        self._queue.append(
            (usage.number, data, _HEADER.pack(usage.number, self.user.match_bits, key, stage, form))
        )
        if self not in mux.full:
            mux.sending[self] = None

    def put(self, data: Array, match_bits: int, header: bytes = b"") -> bool:
        if not self.has_room():
            return False
        self.post(data)
        if len(self._queue) == 1:
            self._mux.sending.pop(self, None)
            self.push()
        if self._queue:
            number, _, header = self._queue.pop()
            self._queue.append((number, data.copy(), header))
        return True

    def push(self) -> int:
        """Give the link one more frame if it has room, and return its size."""
        link, mux, queue, nbytes = self._link, self._mux, self._queue, 0
        unflushed, took = self.user.unflushed, False
        try:
            if link in unflushed and link.flush():
                unflushed.discard(link)
                self._flushed, mux.moved = self._taken, True
            # With one collective's bytes in the link at a time, none has to wait for a later one's to leave.
            if queue and (queue[0][0] == self._last_number or link not in unflushed):
                number, data, header = queue[0]
                if took := link.put(data, 0, header):
                    queue.popleft()
                    mux.queued -= data.nbytes
                    self._last_number, self._taken, nbytes, mux.moved = (
                        number,
                        self._taken + 1,
                        data.nbytes,
                        True,
                    )
                    if link not in unflushed:
                        self._flushed = self._taken
        except LinkEnded:  # raised for each collective that needs the link, so earlier ones can finish
            self.ended = mux.moved = True
            mux.queued -= sum(data.nbytes for _, data, _ in queue)
            queue.clear()
            return 0
        if queue and took:
            mux.sending[self] = None
        elif self._flushed < self._posted:
            mux.full[self] = None
        return nbytes

    def has_sent(self, count: int) -> bool:
        """Whether the first `count` frames have left this process."""
        if self.ended and self._flushed < count:
            raise LinkEnded(self.peer)
        return self._flushed >= count

    def flush(self) -> bool:
        return self.has_sent(self._posted)

    def arm(self) -> None:
        if self._flushed < self._posted and not self.ended:
            self._link.arm()
        elif self._awaited_backlog and isinstance(self._link, TcpSender):
            self._link.arm_until_below(self._awaited_backlog)
            self._awaited_backlog = 0

    def disarm(self) -> None:
        self._link.disarm()

    def close(self) -> None:
        self.ended = True
        self._queue.clear()


class MuxReceiver(Receiver):
    """A payload is valid until its collective's turn ends."""

    def __init__(self, link: Receiver, mux: Multiplexer) -> None:
        super().__init__(link.peer, link.user)
        self._link, self._mux = link, mux
        #: The link's next frame, which its collective is not ready for.
        self._next: MuxFrame | None = None
        self._set_aside: dict[int, deque[MuxFrame]] = {}
        self._in_use = False

    def receive(self, stage: int) -> MuxFrame | None:
        """The current collective's next frame, if it is here and of this stage."""
        mux = self._mux
        number = mux.current.number
        earlier = self._set_aside.get(number)
        if (frame := earlier[0] if earlier else self._peek(number)) is None:
            return None
        if frame.match_bits != self.user.match_bits:
            mux.check(self.peer, frame.match_bits)
        if frame.stage != stage:
            return None
        if earlier is None:
            self._next, self._in_use = None, True
        else:
            mux.set_aside -= earlier.popleft().payload.nbytes
            if not earlier:
                del self._set_aside[number]
        mux.moved = True
        return frame

    def read_ahead(self) -> bool:
        """Set aside a frame that the current collective is not ready for. Gives whether there was one."""
        mux = self._mux
        with contextlib.suppress(LinkEnded):  # it may have had nothing more to send
            if mux.set_aside < WINDOW // 2 and (frame := self._peek(mux.current.number)) is not None:
                self._keep(frame)
                return True
        return False

    def take(self, layout: PayloadLayout | None = None) -> Array | None:
        if (frame := self.receive(0)) is None:
            return None
        return frame.payload if layout is None else frame.payload.view(layout.dtype).reshape(layout.shape)

    def extra(self) -> memoryview:
        return memoryview(b"")  # the header is ours

    def release(self) -> None:
        if self._in_use:
            self._in_use = False
            self._link.release()

    def arm(self) -> None:
        if self._next is None and self in self._mux.exhausted:  # or it waits for another stage's turn
            self._link.arm()

    def disarm(self) -> None:
        self._link.disarm()

    def close(self) -> None:
        self._next = None
        self._set_aside.clear()

    def _peek(self, number: int) -> MuxFrame | None:
        mux, frame = self._mux, self._next
        if frame is None:
            if self in mux.exhausted or mux.read >= _STEP:
                return None
            self.release()
            if (payload := self._link.take()) is None:
                mux.exhausted.add(self)
                return None
            frame = self._next = MuxFrame(payload, *_HEADER.unpack_from(self._link.extra()))
            mux.read += len(payload)
            mux.moved = True
        if frame.number == number:
            return frame
        if frame.number < number:
            mux.exhausted.add(self)
        else:
            self._keep(frame)
            mux.mail.add(frame.number)
        return None

    def _keep(self, frame: MuxFrame) -> None:
        frame.payload, self._next = frame.payload.copy(), None
        self._link.release()
        self._set_aside.setdefault(frame.number, deque()).append(frame)
        self._mux.set_aside += frame.payload.nbytes
        self._mux.moved = True
