"""Noticing a vanished host while sent data is unacknowledged, which is when keepalive rests."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct

from aiocomm._net import sockets
from aiocomm._net.shared import OnePerLoop

_PERIOD = 2.0
# From struct tcp_info: probes, unacked, last_data_recv, last_ack_recv, notsent_bytes, snd_wnd.
_TCP_INFO = struct.Struct("3xB20xI24xII84xI80xI")


class Watchdog(OnePerLoop):
    """Shuts a socket down when its peer's host is gone, so its owner reads the end of the stream.

    Unlike TCP_USER_TIMEOUT, it spares a live peer whose window is full.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self._watched: set[socket.socket] = set()

    def sent_on(self, sock: socket.socket) -> None:
        """Watch `sock` until all that it has sent is acknowledged, or it is closed."""
        if not self._watched:
            self._loop.call_later(_PERIOD, self._look)
        self._watched.add(sock)

    def _look(self) -> None:
        watched, self._watched = self._watched, set()
        for sock in watched:
            try:
                info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            except OSError:  # It has been closed, or is a Unix socket.
                continue
            probes, unacked, no_data, no_ack, unsent, window = _TCP_INFO.unpack(
                info.ljust(_TCP_INFO.size, b"\0")
            )
            # A live peer acknowledges what it has room for, and answers each probe when it has none.
            ignored = (unacked and window) or probes >= 3
            if ignored and min(no_data, no_ack) >= sockets.SILENCE_SECONDS * 1000:
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
            elif unacked or unsent:
                self.sent_on(sock)
