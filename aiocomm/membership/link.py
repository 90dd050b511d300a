"""A connection that carries control messages.

It uses the socket directly: a transport would drop what it has not read yet when a write fails, and
the last words of a rank that has just exited are the ones that matter most.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Self

from aiocomm.membership import messages
from aiocomm.membership.messages import Message, ProtocolError
from aiocomm.membership.tasks import log

_READ_SIZE = 1 << 16
_LARGEST_BACKLOG = 4 * messages.LARGEST_MESSAGE
_LINGER_SECONDS = 0.25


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
        #: Whether the link ended because the peer's host stopped answering.
        self.fell_silent = False
        self.heard = False
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._sock, self._on_message, self._on_end = sock, on_message, on_end
        self._received, self._unsent = bytearray(), bytearray()
        self._linger: asyncio.TimerHandle | None = None
        self._closing = False
        self._loop.add_reader(sock.fileno(), self._read)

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

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return self._sock.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError as error:
            # The kernel reports an error once, so the read that follows may see a plain end.
            self._note(error)
            return len(data)

    def _note(self, error: OSError) -> None:
        self.fell_silent |= not isinstance(error, ConnectionError)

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
