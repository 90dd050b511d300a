"""Streams of bytes over a non-blocking socket, sealed if it has a session, and frames within a stream."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import fcntl
import logging
import select
import socket
import struct
import termios
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from aiocomm._net.noise import Buffer
from aiocomm._net.records import (
    CorruptionError,
    ProtocolError,
    RecordReader,
    RecordWriter,
    SealedSocket,
    Session,
    TrailerClock,
)
from aiocomm._net.sockets import tcp_info

log = logging.getLogger("aiocomm.net")

LARGEST_FRAME = 16 << 20
_LENGTH = struct.Struct("<I")
_JOIN_BELOW = 32 << 10
_CHUNKS_IN_A_CALL = 1024  # IOV_MAX
_NO_SIGPIPE = int(socket.MSG_NOSIGNAL)
_READ_SIZE = 32 << 10
_LARGEST_RECORD = 64 << 10
_RECORDS_IN_A_CALL = 4
_LARGEST_BACKLOG = 4 * LARGEST_FRAME
_LINGER_SECONDS = 0.25
#: A kernel may hold an acknowledgement back for this many seconds, which counts in the smoothed round trip.
_DELAYED_ACK = 0.04


def frame(body: bytes) -> bytes:
    return _LENGTH.pack(len(body)) + body


def split_frames(buffer: bytearray) -> Iterator[bytearray]:
    """Take the bodies of whole messages off the front of `buffer`."""
    while len(buffer) >= _LENGTH.size:
        (length,) = _LENGTH.unpack_from(buffer)
        if length > LARGEST_FRAME:
            raise ProtocolError(f"a message of {length} bytes is over the limit of {LARGEST_FRAME}")
        end = _LENGTH.size + length
        if len(buffer) < end:
            return
        body = buffer[_LENGTH.size : end]
        del buffer[:end]
        yield body


class Outbox:
    """Holds chunks by reference, so a value that many peers are slow to read is in memory once."""

    __slots__ = ("_chunks", "size")

    def __init__(self) -> None:
        self._chunks: list[Buffer] = []
        self.size = 0

    def add(self, chunks: Sequence[Buffer]) -> None:
        self._chunks += chunks
        self.size += sum(map(len, chunks))

    def clear(self) -> None:
        self._chunks.clear()
        self.size = 0

    def send(self, sock: socket.socket) -> int:
        """Send what one system call takes, and say how much. Raises OSError if the connection has failed."""
        chunks = self._chunks
        try:
            if self.size < _JOIN_BELOW:
                sent = sock.send(b"".join(chunks), _NO_SIGPIPE)
            else:
                sent = sock.sendmsg(chunks[:_CHUNKS_IN_A_CALL], (), _NO_SIGPIPE)
        except BlockingIOError:
            return 0
        self.take(sent)
        return sent

    def take(self, size: int) -> list[Buffer]:
        """Remove up to `size` bytes from the front."""
        chunks = self._chunks
        if size >= self.size:
            self._chunks, self.size = [], 0
            return chunks
        self.size -= size
        done = 0
        while size >= len(chunks[done]):
            size -= len(chunks[done])
            done += 1
        split = memoryview(chunks[done])
        taken = [*chunks[:done], split[:size]]
        chunks[: done + 1] = [split[size:]]
        return taken


class SealedOutbox(Outbox):
    """Seals chunks only as the socket takes them. It calls `flush` when it has added a trailer."""

    __slots__ = ("_clock", "_flush", "_plain", "_sealed", "_writer")

    def __init__(self, session: Session, flush: Callable[[], object]) -> None:
        super().__init__()
        self._writer, self._flush = RecordWriter(session), flush
        self._plain, self._sealed = Outbox(), Outbox()
        self._clock = TrailerClock(asyncio.get_running_loop().call_later, self._trail)

    def add(self, chunks: Sequence[Buffer]) -> None:
        self._plain.add(chunks)
        self.size = self._plain.size + self._sealed.size

    def clear(self) -> None:
        self._plain.clear()
        self._sealed.clear()
        self.size = 0
        self._clock.stop()

    def send(self, sock: socket.socket) -> int:
        plain, sealed = self._plain, self._sealed
        while plain.size and sealed.size < _RECORDS_IN_A_CALL * _LARGEST_RECORD:
            sealed.add(self._writer.seal(b"".join(plain.take(_LARGEST_RECORD))))
            self._clock.sent()
        sent = sealed.send(sock)
        self.size = plain.size + sealed.size
        return sent

    def _trail(self) -> bool:
        if self.size:
            return False
        self._sealed.add([self._writer.trailer()])
        self.size = self._sealed.size
        self._flush()
        return True


def outbox_for(sock: socket.socket, flush: Callable[[], object]) -> Outbox:
    """Make it on the loop that sends, and `clear` it when the socket closes."""
    return SealedOutbox(sock.session, flush) if isinstance(sock, SealedSocket) else Outbox()


class Inbox:
    """Reads a socket's stream onto the end of `data`, whose owner takes it off the front."""

    __slots__ = ("_reader", "_sock", "data")

    def __init__(self, sock: socket.socket, data: bytearray) -> None:
        self.data, self._sock = data, sock
        self._reader = RecordReader(sock.session, _LARGEST_RECORD) if isinstance(sock, SealedSocket) else None

    @property
    def cut_short(self) -> bool:
        return bool(self.data) or (self._reader is not None and self._reader.cut_short)

    def receive(self) -> bool:
        """Read once. False at the end of the stream. Raises what `recv` does, and CorruptionError."""
        if self._reader is None:
            self.data += (more := self._sock.recv(_READ_SIZE))
            return bool(more)
        count = self._reader.fill(self._sock)
        while (body := self._reader.open()) is not None:
            self.data += body
        return bool(count)


class LinkHealth(NamedTuple):
    round_trip: float
    #: How many of the bytes written the peer's host has taken.
    delivered: int
    retransmitted: bool


class FramedConnection(abc.ABC):
    """Calls `on_frame` for each frame, then `on_end` once, unless this end closes first.

    It uses the socket directly: a transport would drop what it has not read yet when a write fails, and
    the last words of a process that has just exited are the ones that matter most.
    """

    def __init__(self, sock: socket.socket) -> None:
        #: How the link ended: closed in good order; reset, by the peer's host or by anything on the way;
        #: silent, because that host stopped answering; or corrupt, for the reason in `corruption`.
        self.ending: Literal["closed", "reset", "silent", "corrupt"] | None = None
        self.corruption = ""
        self.heard = False
        self.written = 0
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._sock = sock
        self._received, self._unsent = Inbox(sock, bytearray()), outbox_for(sock, self._start_sending)
        self._linger: asyncio.TimerHandle | None = None
        self._closing = False
        self._loop.add_reader(sock.fileno(), self._read)

    @abc.abstractmethod
    def on_frame(self, body: bytearray) -> None:
        """Raising ProtocolError ends the connection."""

    @abc.abstractmethod
    def on_end(self) -> None:
        """If what arrived was corrupt, this may still write, and the peer gets it."""

    @property
    def cut_short(self) -> bool:
        """Whether part of a message has come, and not the rest."""
        return self._received.cut_short

    def write(self, data: bytes) -> None:
        """Queue whole frames. A failure shows as the connection's end."""
        if self._closing or self._unsent.size >= _LARGEST_BACKLOG:
            return
        idle = not self._unsent.size
        self._unsent.add([data])
        if idle:
            self._start_sending()

    def stop_reading(self) -> None:
        """Leave what arrives unread, as a stopped process would."""
        self._loop.remove_reader(self._sock.fileno())

    def close(self) -> None:
        """Close once the peer has what was sent, or after a moment."""
        if not self._closing:
            self._closing = True
            self._linger = self._loop.call_later(_LINGER_SECONDS, self._drop)
            if not self._unsent.size:
                self._half_close()

    def has_room(self, size: int) -> bool:
        """Whether the kernel would take `size` bytes at once, and a last word after them."""
        buffer = self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        return not self._unsent.size and self._queued() + size <= buffer // 4

    def health(self) -> LinkHealth:
        if self._sock.family == socket.AF_UNIX or self.closed.done():
            return LinkHealth(0.0, self.written, False)
        info = tcp_info(self._sock)
        round_trip = max(min(info.min_rtt_us, info.rtt_us) / 1e6, info.rtt_us / 1e6 - _DELAYED_ACK)
        return LinkHealth(round_trip, self.written - self._queued(), info.total_retrans > 0)

    def _queued(self) -> int:
        try:
            return int(struct.unpack("i", fcntl.ioctl(self._sock, termios.TIOCOUTQ, bytes(4)))[0])
        except OSError:  # gVisor says only whether the buffer is full.
            poller = select.poll()
            poller.register(self._sock, select.POLLOUT)
            return 0 if poller.poll(0) else self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)

    def _start_sending(self) -> None:
        if not (self._closing or self._send()):
            self._loop.add_writer(self._sock.fileno(), self._flush)

    def _send(self) -> bool:
        """Whether nothing is left to send."""
        try:
            self.written += self._unsent.send(self._sock)
        except OSError as error:
            # The kernel reports an error once, so the read that follows may see a plain end.
            self._note(error)
            self._unsent.clear()
        return not self._unsent.size

    def _note(self, error: OSError) -> None:
        # Only its owner can end a Unix socket.
        if self.ending is None and self._sock.family != socket.AF_UNIX:
            self.ending = "reset" if isinstance(error, ConnectionError) else "silent"

    def _flush(self) -> None:
        if self._send():
            self._loop.remove_writer(self._sock.fileno())
            if self._closing:
                self._half_close()

    def _half_close(self) -> None:
        # Closing TCP with unread data resets it, and that can overtake what we sent last.
        if self._sock.family != socket.AF_UNIX:
            with contextlib.suppress(OSError):
                return self._sock.shutdown(socket.SHUT_WR)
        self._drop()

    def _read(self) -> None:
        try:
            more = bool(self._sock.recv(_READ_SIZE)) if self._closing else self._received.receive()
        except BlockingIOError:
            return
        except OSError as error:
            self._note(error)
            more = False
        except CorruptionError as error:
            self.ending, self.corruption = "corrupt", str(error)
            self.on_end()
            return self.close()
        if not more:
            self.ending = self.ending or "closed"
            return self._end()
        if self._closing:
            return
        self.heard = True
        try:
            for body in split_frames(self._received.data):
                self.on_frame(body)
                if self._closing:
                    return
        except ProtocolError as error:
            log.warning("dropping a connection: %s", error)
            self._end()

    def _end(self) -> None:
        expected = self._closing
        self._drop()
        if not expected:
            self.on_end()

    def _drop(self) -> None:
        if self.closed.done():
            return
        self._closing = True
        if self._linger:
            self._linger.cancel()
        self._unsent.clear()
        self._loop.remove_reader(self._sock.fileno())
        self._loop.remove_writer(self._sock.fileno())
        self._sock.close()
        self.closed.set_result(None)
