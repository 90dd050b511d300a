"""Links between hosts: frames in sealed records, over one connection or several.

On one connection a frame is one record. On several *flows* it is cut into stripes, and each record says on
which flow the next one comes. So the receiver reads them in order, and waits on one socket at a time.
"""

from __future__ import annotations

import contextlib
import select
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic, thread_time

import numpy as np

from aiocomm import _net as net
from aiocomm._engine.reactor import Callback, Timer
from aiocomm._engine.transport import compression
from aiocomm._engine.transport.link import (
    HEADER,
    NOTHING,
    PIECE,
    Array,
    LinkEnded,
    LinkUser,
    PayloadLayout,
    Receiver,
    Sender,
)
from aiocomm._engine.transport.tuning import LinkTuner, TcpSample, Uplink, unsent_bytes
from aiocomm._net.noise import Buffer
from aiocomm._net.records import MOST_TRAILERS, TrailerClock

# Match bits, header, whether the frame is compressed, whether it goes on, and the next record's flow.
# The padding keeps a body aligned.
_META = struct.Struct(f"<q{HEADER}s??8s10x")
_STRIPE = 64 << 10
#: Several flows together leave the kernel this much to send, so that our backlogs show which are slow.
_UNSENT = 1 << 20
_BYTE = np.dtype(np.uint8)
_NO_SIGPIPE = int(socket.MSG_NOSIGNAL)
_FIRST_WINDOW = 2 << 20
#: A shorter body may lie anywhere in a reader's buffer, so it is copied to where it is aligned.
_IN_PLACE = 32 << 10
_LEAST_SAVING = 0.04
#: Floats take half of this. Data with every plane to code would hold up the loop.
_PACKING_SECONDS = 0.0006


class LinkCorrupt(Exception):
    """What came from the peer is not what it sent."""

    def __init__(self, peer: int, detail: str) -> None:
        self.peer, self.detail = peer, detail


@dataclass(slots=True)
class Traffic:
    """Bytes of data links: on the wire, with their seals, and as payload, before compression."""

    sent: int = 0
    received: int = 0
    payload_sent: int = 0
    payload_received: int = 0


class TcpTransport:
    """What one rank's TCP links share. It is used under the reactor's lock."""

    def __init__(self, call_later: Callable[[float, Callback], Timer]) -> None:
        self.call_later = call_later
        self.traffic = Traffic()
        self._codec: compression.PlaneCodec | None = None
        self.uplink = Uplink()
        #: How many more flows its links may open, beyond the first of each.
        self.spare_flows = min(net.descriptor_limit() // 8, 512)

    @property
    def codec(self) -> compression.PlaneCodec:
        if self._codec is None:
            self._codec = compression.PlaneCodec(PIECE)
        return self._codec

    def free_buffers(self) -> None:
        self._codec = None


def _session(sock: socket.socket) -> net.Session:
    if isinstance(sock, net.SealedSocket):
        return sock.session
    assert sock.family == socket.AF_UNIX, "only a rank's link to itself has no handshake"
    return net.Session.from_keys(b"", b"", encrypted=False)


def _flow_name(marker: bytes) -> bytes:
    """Both ends know a connection's marker, and no other has the same."""
    return marker[:8]


class _OutgoingFlow:
    __slots__ = ("name", "sock", "trailers_due", "unsent", "writer")

    def __init__(self, sock: socket.socket, session: net.Session) -> None:
        self.name, self.sock = _flow_name(session.sending.marker), sock
        self.writer = net.RecordWriter(session, _META.size)
        self.unsent = net.Outbox()
        #: Nobody reads a flow that is out of use, so endless trailers would fill it.
        self.trailers_due = 0


class TcpSender(Sender):
    def __init__(self, peer: int, user: LinkUser, transport: TcpTransport, dial: Callback) -> None:
        """`dial` asks for one more flow, which may then come through `connect`."""
        super().__init__(peer, user)
        self._transport, self._traffic, self._dial = transport, transport.traffic, dial
        self._tuner = LinkTuner(transport.uplink)
        self._flows: list[_OutgoingFlow] = []
        self._dialled = self._width = 1
        # Which of the flows has the next record, and how many bytes it has had in this turn.
        self._turn = self._turn_bytes = 0
        self._backlogged: list[_OutgoingFlow] = []
        self._watched: list[_OutgoingFlow] | None = None
        self._sealed = np.empty(PIECE + net.TAG_SIZE, np.uint8).data
        self._by_reference = False
        self._trailers = TrailerClock(transport.call_later, self._trail)
        self._tuning_timer: Timer | None = None
        self._draining = False

    def connect(self, sock: socket.socket) -> None:
        session = _session(sock)
        self.sock = self.sock or sock
        self._by_reference |= not session.encrypted
        self._flows.append(_OutgoingFlow(sock, session))
        self._set_width()

    def put(self, data: Array, match_bits: int, header: bytes = b"") -> bool:
        if (self._backlogged or self.ended) and not self.flush():
            # One full flow must not keep the others idle.
            if len(self._backlogged) >= self._width:
                return False
        elif self.sock is None:
            return False
        body: Buffer
        packed = None
        if large := data.nbytes >= compression.SMALLEST:
            payload = data.reshape(-1).view(np.uint8)
            packed = self._compress(payload) if self._tuner.slow else None
            body = payload.data if packed is None else packed
        else:
            body = data.tobytes()
        self._traffic.payload_sent += data.nbytes
        if self._width > 1 or self._turn:
            self._queue_stripes(memoryview(body), match_bits, header, packed is not None)
            sent = self.flush()
        else:
            flow = self._flows[0]
            flow.trailers_due = MOST_TRAILERS
            meta = _META.pack(match_bits, header, packed is not None, False, flow.name)
            if large:
                sent = self._send(flow, flow.writer.seal(body, meta, self._sealed))
            else:
                sent = self._send_short(flow, b"".join(flow.writer.seal(body, meta)))
        if not sent:
            self.user.unflushed.add(self)
            if self._watched is not None:
                self.arm()
        self._trailers.sent()
        if large and self._tuning_timer is None and monotonic() > self._tuner.resting_until:
            self._tune()
        return True

    def flush(self) -> bool:
        if self.ended:
            raise LinkEnded(self.peer)
        backlogged = []
        for flow in self._backlogged:
            try:
                self._traffic.sent += flow.unsent.send(flow.sock)
            except OSError:
                self.ended = True
                raise LinkEnded(self.peer) from None
            if flow.unsent.size:
                backlogged.append(flow)
        self._backlogged = backlogged
        return not backlogged

    def holds(self, nbytes: int) -> bool:
        """Whether the kernel has yet to send so many bytes, on a link that is slow and has one flow."""
        if self.sock is None or not self._tuner.slow or self._width > 1:
            return False
        return unsent_bytes(self.sock) >= nbytes

    def arm_until_below(self, nbytes: int) -> None:
        """Like `arm`, to be woken once it no longer `holds` so many."""
        self.arm()
        self._draining = True
        self._limit_unsent(2 * nbytes)  # the kernel wakes a writer at half of its limit

    def arm(self) -> None:
        self.disarm()
        self._watched = self._backlogged or self._flows[:1]
        for flow in self._watched:
            self.user.watch(flow.sock, select.EPOLLOUT, self.user.wake)

    def disarm(self) -> None:
        watched, self._watched = self._watched, None
        for flow in watched or ():
            self.user.unwatch(flow.sock)
        if self._draining:
            self._draining = False
            self._limit_unsent(0)

    def close(self) -> None:
        self.disarm()
        self._trailers.stop()
        if self._tuning_timer is not None:
            self._tuning_timer.cancel()
        if not self._backlogged:  # or a lost last frame would pass for our leaving too early
            self._trail()
        for flow in self._flows:
            flow.sock.close()
        super().close()
        self._transport.free_buffers()
        self._flows, self._backlogged, self._sealed = [], [], NOTHING.data

    def _send(self, flow: _OutgoingFlow, record: list[Buffer]) -> bool:
        """Gives whether all of it has left."""
        self._backlogged = [flow]
        flow.unsent.add(record)
        if not (sent := self.flush()) and self._by_reference:  # a copy frees the caller's array
            flow.unsent.add([b"".join(flow.unsent.take(flow.unsent.size))])
        return sent

    def _send_short(self, flow: _OutgoingFlow, record: bytes) -> bool:
        """The same for a record that nearly always fits, and whose time a queue would add to."""
        try:
            count = flow.sock.send(record, _NO_SIGPIPE)
        except OSError:  # `_send` will meet it too
            count = 0
        self._traffic.sent += count
        return count == len(record) or self._send(flow, [record[count:]])

    def _compress(self, payload: Array) -> memoryview | None:
        uplink = self._transport.uplink
        if uplink.codec_seconds <= 0:
            return None
        began = thread_time()
        mask, saving = compression.survey(payload)
        if saving < _LEAST_SAVING:
            return None
        packed = self._transport.codec.pack(payload, mask, began + _PACKING_SECONDS)
        uplink.codec_seconds -= thread_time() - began
        return packed if len(packed) < len(payload) else None

    def _queue_stripes(self, body: memoryview, match_bits: int, header: bytes, compressed: bool) -> None:
        flows = self._flows
        for start in range(0, len(body) or 1, _STRIPE):
            flow, part = flows[self._turn], body[start : start + _STRIPE]
            self._turn_bytes += len(part)
            if self._turn_bytes >= _STRIPE:
                # The next in turn among those with the least waiting, so that a slow flow holds none back.
                turns = [(self._turn + step) % self._width for step in range(1, self._width + 1)]
                self._turn, self._turn_bytes = min(turns, key=lambda turn: flows[turn].unsent.size), 0
            meta = _META.pack(
                match_bits, header, compressed, start + _STRIPE < len(body), flows[self._turn].name
            )
            flow.unsent.add(flow.writer.seal(bytes(part) if self._by_reference else part, meta))
            flow.trailers_due = MOST_TRAILERS
        self._backlogged = [flow for flow in flows if flow.unsent.size]

    def _tune(self) -> None:
        tuner, transport = self._tuner, self._transport
        sample = TcpSample.of(flow.sock for flow in self._flows[: self._width])
        delay = None if self.ended else tuner.look(monotonic(), sample, self._width)
        self._tuning_timer = None if delay is None else transport.call_later(delay, self._tune)
        while self._dialled < tuner.flows and transport.spare_flows:
            transport.spare_flows -= 1
            self._dialled += 1
            self._dial()
        self._set_width()

    def _set_width(self) -> None:
        width = min(self._tuner.flows, len(self._flows))
        if width != self._width and len(self._flows) == self._dialled:
            self._width = width
            self._limit_unsent(0)

    def _limit_unsent(self, if_alone: int) -> None:
        """Set how much each flow's kernel takes before it has sent it. 0 means all that fits."""
        limit = _UNSENT // self._width if self._width > 1 else if_alone
        for flow in self._flows:
            with contextlib.suppress(OSError):  # a sandbox may lack it
                flow.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, limit)

    def _trail(self) -> bool:
        # Frames that are owed are left to the user, which waits to see them go.
        owed = self._backlogged if self in self.user.unflushed else []
        self._backlogged = [flow for flow in self._flows if flow not in owed]
        for flow in self._backlogged:
            if flow.trailers_due:
                flow.trailers_due -= 1
                flow.unsent.add([flow.writer.trailer()])
        with contextlib.suppress(LinkEnded):  # the next frame, if there is one, will find that out
            self.flush()
        self._backlogged += owed
        if self._watched is not None and any(flow not in self._watched for flow in self._backlogged):
            self.arm()
        return not owed


class TcpReceiver(Receiver):
    def __init__(self, peer: int, user: LinkUser, transport: TcpTransport) -> None:
        super().__init__(peer, user)
        self._transport, self._traffic = transport, transport.traffic
        self._flows: dict[bytes, tuple[socket.socket, net.RecordReader]] = {}
        self._turn = b""  # the flow of the next record
        self._armed = False
        self._watched: socket.socket | None = None
        # Pages that are never written take no memory.
        self._buffer = np.empty(PIECE, np.uint8).data
        self._unpacked: Array = np.empty(PIECE, np.uint8)
        self._room = self._buffer  # what the frame's stripes so far have left of the buffer
        self._payload: memoryview | None = None  # of a frame that is whole, and not yet taken
        self._match_bits, self._header = 0, b""

    def connect(self, sock: socket.socket) -> None:
        session = _session(sock)
        name = _flow_name(session.receiving.marker)
        if not self._flows:
            self.sock, self._turn = sock, name
        # The kernel grows a window only as it is read, but a flow lies unread until its turn. Raising this
        # mark grows the buffer now and, unlike SO_RCVBUF, lets it grow further by itself.
        with contextlib.suppress(OSError):
            for mark in (_FIRST_WINDOW, 1):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, mark)
        self._flows[name] = sock, net.RecordReader(session, PIECE, _META.size)

    def take(self, layout: PayloadLayout | None = None) -> Array | None:
        if self._payload is None:
            if self.ended:
                raise LinkEnded(self.peer)
            try:
                self._payload = self._read()
            except OSError:
                raise LinkEnded(self.peer) from None
            except net.ProtocolError as error:
                raise LinkCorrupt(self.peer, str(error)) from None
            if self._payload is None:
                if self._armed:
                    self.arm()
                return None
        if self._match_bits != self.user.match_bits and not self.user.admits(self.peer, self._match_bits):
            return None
        payload, self._payload = self._payload, None
        return (
            np.frombuffer(payload, _BYTE)
            if layout is None
            else np.ndarray(layout.shape, layout.dtype, payload)
        )

    def extra(self) -> memoryview:
        return memoryview(self._header)

    def arm(self) -> None:
        sock = self._flows[self._turn][0] if self._turn in self._flows else None
        if sock is not self._watched:
            self.disarm()
            self._watched = sock
            if sock is not None:
                self.user.watch(sock, select.EPOLLIN, self.user.wake)
        self._armed = True

    def disarm(self) -> None:
        watched, self._watched, self._armed = self._watched, None, False
        if watched is not None:
            self.user.unwatch(watched)

    def close(self) -> None:
        self.disarm()
        for sock, _ in self._flows.values():
            sock.close()
        super().close()
        # A closed link is part of a cycle, and the collector does not weigh what a cycle holds.
        self._flows.clear()
        self._transport.free_buffers()
        self._buffer = self._room = NOTHING.data
        self._unpacked, self._payload = NOTHING, None

    def _read(self) -> memoryview | None:
        while (flow := self._flows.get(self._turn)) is not None:
            (sock, reader), room = flow, self._room
            while (body := reader.open(room)) is None:
                try:
                    count = reader.fill(sock)
                except BlockingIOError:
                    return None
                if not count:
                    raise LinkEnded(self.peer)
                self._traffic.received += count
            match_bits, header, compressed, goes_on, self._turn = _META.unpack(reader.meta)
            size = PIECE - len(room) + len(body)
            if reader.encrypted:
                payload = self._buffer[:size]
            elif size == len(body) >= _IN_PLACE and not goes_on:
                payload = memoryview(body)
            else:
                room[: len(body)] = body
                payload = self._buffer[:size]
            if goes_on:
                self._room = room[len(body) :]
                continue
            if compressed:
                payload = self._transport.codec.unpack(payload, self._unpacked).data
            self._match_bits, self._header, self._room = match_bits, header, self._buffer
            self._traffic.payload_received += len(payload)
            return payload
        return None
