"""Drives transfers on the user's loop, without holding it and without burning a core.

Waiting has three stages: spin, then poll once in each turn of the loop, then sleep on descriptors.
"""

from __future__ import annotations

import asyncio
import ctypes
import select
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import monotonic
from typing import TypeAlias

from aiocomm._engine.transport.link import Link, Sender
from aiocomm._work import SLICE

#: What a step reports: None after progress, or else the links that it is waiting for.
Blocked: TypeAlias = "Sequence[Link] | None"
IDLE: Sequence[Link] = []

_SPIN = 60e-6
_POLL = 250e-6
_POLITE_AFTER = 10e-6
_SWITCHED = 3e-6

# Unlike `os.sched_yield` before Python 3.13, this releases the GIL.
_yield_core = ctypes.CDLL(None).sched_yield


class Driver(ABC):
    """Calls `_step` whenever it may get further."""

    def __init__(self, loop: asyncio.AbstractEventLoop, *, may_spin: bool) -> None:
        self.loop = loop
        self.stamp = -1
        self.owing: set[Sender] = set()
        self.halted = False
        #: The links that we sleep on, if we do.
        self.armed: set[Link] = set()
        self._spin = _SPIN if may_spin else 0.0
        self._polite_after = 0.0
        self._waiting_since = 0.0
        self._scheduled = False
        self._until = 0.0
        self._resume = partial(next, self._turns(), None)
        self._resume()

    @abstractmethod
    def _step(self) -> Blocked:
        """Do a bounded amount of work. `IDLE` means that there is none."""

    @abstractmethod
    def _broke(self, error: BaseException) -> None:
        """A step raised `error`, and the driver has halted."""

    def _sleeping(self) -> None:  # noqa: B027
        """The driver is about to sleep on `armed`."""

    def wake(self, until: float | None = None) -> None:
        """Something has changed: go on now, by default for one slice of the loop's time."""
        try:
            self._waiting_since = 0.0
            if self.armed:
                self._disarm()
            self._run(monotonic() + SLICE if until is None else until)
        except BaseException as error:
            self._crash(error)

    def watch(self, sock: socket.socket, events: int, callback: Callable[[], None]) -> None:
        (self.loop.add_reader if events == select.EPOLLIN else self.loop.add_writer)(sock.fileno(), callback)

    def unwatch(self, sock: socket.socket) -> None:
        self.loop.remove_reader(sock.fileno())
        self.loop.remove_writer(sock.fileno())

    def give_way(self) -> None:
        """Return to the loop after this step, because a task there can now go on."""
        self._until = 0.0

    def wake_soon(self) -> None:
        self._waiting_since = 0.0
        if self.armed:
            self._disarm()
        self._schedule()

    def halt(self) -> None:
        """Stop for good."""
        self.halted = True
        if not self.loop.is_closed():
            self._disarm()

    def run(self, until: float) -> None:
        """Take at least one step, and more until the time `until`. What is left goes on by itself."""
        try:
            self._run(until)
        except BaseException as error:
            self._crash(error)

    def _run(self, until: float) -> None:
        """A step may raise, and so may a signal handler between steps, where we would forget to go on."""
        self._until = until
        while not self.halted:
            blocked = self._step()
            if blocked is IDLE or blocked is None:
                self._waiting_since = 0.0
                if self.armed:
                    self._disarm()
                if blocked is IDLE:
                    return None
                if monotonic() > self._until:
                    return self._schedule()
                continue
            now = monotonic()
            if not self._waiting_since:
                self._waiting_since = now
            waited = now - self._waiting_since
            if waited < _POLL:
                if waited >= self._polite_after and self._spin and self._until:
                    _yield_core()
                    # If something else ran, it may be the peer, and spinning only keeps it waiting.
                    self._polite_after = 0.0 if monotonic() - now > _SWITCHED else _POLITE_AFTER
                if waited >= self._spin or now > self._until:
                    return self._schedule()
            elif self.armed.issuperset(blocked):
                return self._sleeping()
            else:
                for link in blocked:
                    self.armed.add(link)
                    link.arm()
        return None

    def _crash(self, error: BaseException) -> None:
        self.halt()
        self._broke(error)
        if not isinstance(error, Exception):
            raise error

    def _flush(self) -> None:
        for sender in [*self.owing]:
            if sender.flush():
                self.owing.discard(sender)

    def _schedule(self) -> None:
        if not (self._scheduled or self.halted):
            self._scheduled = True
            self.loop.call_soon(self._resume)

    def _turns(self) -> Iterator[None]:
        """A generator resumes inside its `try`, where a function can get a signal before it reaches one."""
        try:
            while True:
                yield
                self._scheduled = False
                self._run(monotonic() + SLICE)
        except GeneratorExit:
            raise
        except BaseException as error:
            self._crash(error)

    def _disarm(self) -> None:
        while self.armed:
            self.armed.pop().disarm()
