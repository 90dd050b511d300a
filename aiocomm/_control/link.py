"""A connection that carries control messages.

It uses the socket directly: a transport would drop what it has not read yet when a write fails, and
the last words of a rank that has just exited are the ones that matter most.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import socket
import struct
import termios
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

from aiocomm._control import messages
from aiocomm._control.messages import Message, ProtocolError
from aiocomm._control.tasks import log

_READ_SIZE = 1 << 16
_LARGEST_BACKLOG = 4 * messages.LARGEST_MESSAGE
_LINGER_SECONDS = 0.25
# From struct tcp_info: rtt, total_retrans, min_rtt.
_TCP_INFO = struct.Struct("68xI28xI44xI")
#: A kernel may hold an acknowledgement back for this many seconds, which counts in the smoothed round trip.
_DELAYED_ACK = 0.04


class Health(NamedTuple):
    round_trip: float
    #: How many of the bytes written the peer's host has taken.
    delivered: int
    retransmitted: bool


class Link:
    """Calls `on_message` for each message, then `on_end` once, unless this end closes first."""

    def __init__(
        self,
        sock: socket.socket,
        on_message: Callable[[Link, Message], None],
        on_end: Callable[[Link], None],
        peer: int = -1,
    ) -> None:
        self.peer = peer
        #: How the link ended: closed in good order; reset, by the peer's host or by anything on the way;
        #: or silent, because that host stopped answering.
        self.ending: Literal["closed", "reset", "silent"] | None = None
        self.heard = False
        self.written = 0
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._sock, self._on_message, self._on_end = sock, on_message, on_end
        self._received, self._unsent = bytearray(), bytearray()
        self._linger: asyncio.TimerHandle | None = None
        self._closing = False
        self._loop.add_reader(sock.fileno(), self._read)

    @property
    def cut_short(self) -> bool:
        """Whether part of a message has come, and not the rest."""
        return bool(self._received)

    def send(self, message: Message | bytes) -> None:
        """Queue a message, or one already encoded. A failure shows as the link's end."""
        if self._closing:
            return
        data = message if isinstance(message, bytes) else messages.encode(message)
        if self._unsent:
            if len(self._unsent) < _LARGEST_BACKLOG:
                self._unsent += data
        elif (sent := self._write(data)) < len(data):
            self._unsent += data[sent:]
            self._loop.add_writer(self._sock.fileno(), self._flush)

    def close(self) -> None:
        """Close once the peer has what was sent, or after a moment."""
        if not self._closing:
            self._closing = True
            self._linger = self._loop.call_later(_LINGER_SECONDS, self._drop)
            if not self._unsent:
                self._half_close()

    def has_room(self, size: int) -> bool:
        """Whether the kernel would take `size` bytes at once, and a last word after them."""
        buffer = self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        return not self._unsent and self._queued() + size <= buffer // 4

    def health(self) -> Health:
        if self._sock.family == socket.AF_UNIX or self.closed.done():
            return Health(0.0, self.written, False)
        info = self._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        smoothed, retransmissions, least = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
        round_trip = max(min(least, smoothed) / 1e6, smoothed / 1e6 - _DELAYED_ACK)
        return Health(round_trip, self.written - self._queued(), retransmissions > 0)

    def _queued(self) -> int:
        return int(struct.unpack("i", fcntl.ioctl(self._sock, termios.TIOCOUTQ, bytes(4)))[0])

    def _write(self, data: bytes | bytearray) -> int:
        try:
            sent = self._sock.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError as error:
            # The kernel reports an error once, so the read that follows may see a plain end.
            self._note(error)
            return len(data)
        self.written += sent
        return sent

    def _note(self, error: OSError) -> None:
        if (
            self.ending is None and self._sock.family != socket.AF_UNIX
        ):  # Only its owner can end one of those.
            self.ending = "reset" if isinstance(error, ConnectionError) else "silent"

    def _flush(self) -> None:
        del self._unsent[: self._write(self._unsent)]
        if not self._unsent:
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
            for body in messages.split(self._received):
                self._on_message(self, messages.decode(body))
                if self._closing:
                    return
        except ProtocolError as error:
            log.warning("dropping a control link: %s", error)
            self._end()

    def _end(self) -> None:
        expected = self._closing
        self._drop()
        if not expected:
            self._on_end(self)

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


class Conversation(Link):
    """A link read by awaiting. `with` closes it."""

    def __init__(self, sock: socket.socket) -> None:
        self._inbox: asyncio.Queue[Message | None] = asyncio.Queue()
        put = self._inbox.put_nowait
        super().__init__(sock, lambda _, message: put(message), lambda _: put(None))

    async def receive(self) -> Message | None:
        """The next message, or None at the end. Cancelling loses nothing."""
        return await self._inbox.get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
