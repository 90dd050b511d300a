"""Carries a generation's events to its group, on the monitor thread."""

from __future__ import annotations

import socket
from collections import deque
from typing import Literal, Protocol

from aiocomm._compat import RLock
from aiocomm._diagnostics import Cause, Report
from aiocomm._runtime import monitor


class Events(Protocol):
    def on_link(self, peer: int, channel: int, sock: socket.socket) -> None:
        """A peer dialled us. The socket is authenticated, non-blocking, and the callee's to close."""

    def on_cause(self, cause: Cause) -> None:
        """The group is broken. It comes again if `doomed_from` is lowered."""

    def on_report(self, report: Report) -> None:
        """Comes once, within 500 ms of `on_cause` unless the network is slow or cut."""

    def on_left(self, peer: int, collectives_done: int) -> None:
        """A control neighbour or a watched peer has closed the group."""


class EventQueue:
    """Keeps events in order until somebody is attached to take them."""

    def __init__(self) -> None:
        self._events: Events | None = None
        self._waiting: deque[tuple[str, tuple[object, ...]]] = deque()
        self._lock = RLock()

    def attach(self, events: Events) -> None:
        self._events = events
        monitor.call(self._deliver)

    def post(self, event: Literal["on_link", "on_cause", "on_report", "on_left"], *args: object) -> None:
        with self._lock:
            self._waiting.append((event, args))
        if self._events is not None:
            monitor.call(self._deliver)

    def close(self) -> None:
        """Close the links that nobody has taken. Other events are still delivered."""
        with self._lock:
            links = [item for item in self._waiting if item[0] == "on_link"]
            self._waiting = deque(item for item in self._waiting if item[0] != "on_link")
        for _, (*_, sock) in links:
            assert isinstance(sock, socket.socket)
            sock.close()

    def _deliver(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    return
                event, args = self._waiting.popleft()
            getattr(self._events, event)(*args)
