"""Noticing a vanished host while sent data is unacknowledged, which is when keepalive rests."""

from __future__ import annotations

import asyncio
import socket
import struct
from collections.abc import Callable

from aiocomm.net import sockets

_PERIOD = 2.0
# From struct tcp_info: probes, unacked, last_data_recv, last_ack_recv, notsent_bytes, snd_wnd.
_TCP_INFO = struct.Struct("3xB20xI24xII84xI80xI")


class Watchdog:
    """Calls `vanished(sock)` on `loop`. Unlike TCP_USER_TIMEOUT, it spares a peer whose window is full."""

    def __init__(self, loop: asyncio.AbstractEventLoop, vanished: Callable[[socket.socket], object]) -> None:
        self._loop = loop
        self._vanished = vanished
        self._watched: set[socket.socket] = set()
        self._timer: asyncio.TimerHandle | None = None

    def sent_on(self, sock: socket.socket) -> None:
        """Watch `sock` until all that it has sent is acknowledged, or it is closed."""
        self._watched.add(sock)
        if self._timer is None:
            self._timer = self._loop.call_later(_PERIOD, self._look)

    def close(self) -> None:
        self._watched.clear()
        if self._timer is not None:
            self._timer.cancel()

    def _look(self) -> None:
        watched, self._watched, self._timer = self._watched, set(), None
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
                self._vanished(sock)
            elif unacked or unsent:
                self.sent_on(sock)
