"""Frames, each a body behind its length, and the buffers that carry bytes over a non-blocking socket."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import fcntl
import logging
import socket
import struct
import termios
from collections.abc import Iterator
from typing import Literal, NamedTuple

log = logging.getLogger("aiocomm.net")

LARGEST_FRAME = 16 << 20
_LENGTH = struct.Struct("<I")
_JOIN_BELOW = 32 << 10
_CHUNKS_IN_A_CALL = 1024  # IOV_MAX
_NO_SIGPIPE = int(socket.MSG_NOSIGNAL)
_READ_SIZE = 1 << 16
_LARGEST_BACKLOG = 4 * LARGEST_FRAME
_LINGER_SECONDS = 0.25
# From struct tcp_info: rtt, total_retrans, min_rtt.
_TCP_INFO = struct.Struct("68xI28xI44xI")
#: A kernel may hold an acknowledgement back for this many seconds, which counts in the smoothed round trip.
_DELAYED_ACK = 0.04


class ProtocolError(Exception):
    """The bytes are not the protocol. The connection cannot go on."""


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
        self._chunks: list[bytes | memoryview] = []
        self.size = 0

    def add(self, chunks: list[bytes]) -> None:
        self._chunks += chunks
        self.size += sum(map(len, chunks))

    def send(self, sock: socket.socket) -> None:
        """Send what one system call takes. Raises OSError if the connection has failed."""
        chunks = self._chunks
        try:
            if self.size < _JOIN_BELOW:
                sent = sock.send(b"".join(chunks), _NO_SIGPIPE)
            else:
                sent = sock.sendmsg(chunks[:_CHUNKS_IN_A_CALL], (), _NO_SIGPIPE)
        except BlockingIOError:
            return
        self.size -= sent
        if not self.size:
            chunks.clear()
            return
        done = 0
        while sent >= len(chunks[done]):
            sent -= len(chunks[done])
            done += 1
        chunks[: done + 1] = [memoryview(chunks[done])[sent:]]


class Health(NamedTuple):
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
        #: or silent, because that host stopped answering.
        self.ending: Literal["closed", "reset", "silent"] | None = None
        self.heard = False
        self.written = 0
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._sock = sock
        self._received, self._unsent = bytearray(), Outbox()
        self._linger: asyncio.TimerHandle | None = None
        self._closing = False
        self._loop.add_reader(sock.fileno(), self._read)

    @abc.abstractmethod
    def on_frame(self, body: bytearray) -> None:
        """Raising ProtocolError ends the connection."""

    @abc.abstractmethod
    def on_end(self) -> None: ...

    @property
    def cut_short(self) -> bool:
        """Whether part of a message has come, and not the rest."""
        return bool(self._received)

    def write(self, data: bytes) -> None:
        """Queue whole frames. A failure shows as the connection's end."""
        if self._closing or self._unsent.size >= _LARGEST_BACKLOG:
            return
        idle = not self._unsent.size
        self._unsent.add([data])
        if idle and not self._send():
            self._loop.add_writer(self._sock.fileno(), self._flush)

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

    def health(self) -> Health:
        if self._sock.family == socket.AF_UNIX or self.closed.done():
            return Health(0.0, self.written, False)
        info = self._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        smoothed, retransmissions, least = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
        round_trip = max(min(least, smoothed) / 1e6, smoothed / 1e6 - _DELAYED_ACK)
        return Health(round_trip, self.written - self._queued(), retransmissions > 0)

    def _queued(self) -> int:
        return int(struct.unpack("i", fcntl.ioctl(self._sock, termios.TIOCOUTQ, bytes(4)))[0])

    def _send(self) -> bool:
        """Whether nothing is left to send."""
        size = self._unsent.size
        try:
            self._unsent.send(self._sock)
        except OSError as error:
            # The kernel reports an error once, so the read that follows may see a plain end.
            self._note(error)
            self._unsent = Outbox()
        else:
            self.written += size - self._unsent.size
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
            data = self._sock.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError as error:
            self._note(error)
            data = b""
        if not data:
            self.ending = self.ending or "closed"
            return self._end()
        if self._closing:
            return
        self.heard = True
        self._received += data
        try:
            for body in split_frames(self._received):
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
        self._loop.remove_reader(self._sock.fileno())
        self._loop.remove_writer(self._sock.fileno())
        self._sock.close()
        self.closed.set_result(None)
