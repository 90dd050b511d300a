"""Steps transfers without holding up the driver, and without burning a core.

Waiting has three stages: spin, then poll once in each of the driver's turns, then sleep on descriptors.
"""

from __future__ import annotations

import ctypes
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TypeAlias

from aiocomm._diagnostics import Entry
from aiocomm._engine.network import Placement
from aiocomm._engine.op import Op
from aiocomm._engine.transport.link import Link, Sender

#: What a step reports: None after progress, or else the links that it is waiting for.
Blocked: TypeAlias = "Sequence[Link] | None"
IDLE: Sequence[Link] = []

_SPIN = 60e-6
_POLL = 250e-6
_YIELD_AFTER = 10e-6
#: A yield that takes longer than the first let something else run: perhaps the peer, which spinning
#: would keep waiting. One that takes longer than the second gave a busy process a whole time slice.
_SWITCHED, _TIME_SLICE = 3e-6, 1e-3
#: We then do without yielding, for longer each time and up to this many times as long. It may only have been
#: a peer that was still computing, so each quick yield undoes a little of that.
_ABSTINENCE, _FORGIVEN = 30, 0.98

# Unlike `os.sched_yield` before Python 3.13, this releases the GIL.
_yield_core = ctypes.CDLL(None).sched_yield


class Runner(ABC):
    """Calls `_step` whenever it may get further."""

    #: For the whole process, since it is about the cores.
    _no_yield_until = _abstinence = 0.0

    def __init__(self, placement: Placement) -> None:
        self.reactor = placement.reactor
        self.match_bits = -1
        self.unflushed: set[Sender] = set()
        self.halted = False
        #: When to return to the driver. A step that lets a caller go on sets it to 0.
        self.until = 0.0
        #: The links that we sleep on, if we do.
        self.armed: set[Link] = set()
        self._may_spin, self._crowded = placement.may_spin, placement.crowded
        self._yield_after = 0.0
        self._waiting_since = 0.0
        self._scheduled = False
        self._paused: Entry | None = None

    @abstractmethod
    def _step(self) -> Blocked:
        """Do a bounded amount of work. `IDLE` means that there is none."""

    @abstractmethod
    def _broke(self, error: BaseException) -> None:
        """A step raised `error`, and we have halted."""

    def current(self) -> Op | None:
        """The operation that all else here waits for, if there is such a one."""
        return None

    def _sleeping(self) -> None:  # noqa: B027
        """We are about to sleep on `armed`."""

    def wake(self) -> None:
        """Something has changed: go on now."""
        self._waiting_since = 0.0
        if self.armed:
            self._disarm()
        self.run(self.reactor.until)

    def wake_soon(self) -> None:
        self._waiting_since = 0.0
        if self.armed:
            self._disarm()
        if not self._scheduled:
            self._schedule()

    def watch(self, sock: socket.socket, events: int, callback: Callable[[], None]) -> None:
        self.reactor.watch(sock.fileno(), events, callback)

    def unwatch(self, sock: socket.socket) -> None:
        self.reactor.unwatch(sock.fileno())

    def halt(self) -> None:
        """Stop for good."""
        self.halted = True
        self._disarm()

    def run(self, until: float) -> None:
        """Take at least one step, and more until the time `until`. What is left goes on by itself."""
        self.until = until
        try:
            while not self.halted:
                blocked = self._step()
                if blocked is IDLE or blocked is None:
                    self._waiting_since = 0.0
                    if self.armed:
                        self._disarm()
                    if blocked is IDLE:
                        return None
                    if not self.until or monotonic() > self.until:
                        return None if self._scheduled else self._schedule()
                    continue
                now = monotonic()
                if not self._waiting_since:
                    self._waiting_since = now
                waited, may_yield = now - self._waiting_since, now > Runner._no_yield_until
                if waited < _POLL and self.reactor.may_spin and (may_yield or not self._crowded):
                    if not (self._may_spin and self.until):
                        return self._schedule()
                    if may_yield and waited >= self._yield_after:
                        self._yield(now)
                    # A spin may outlast the slice: going on in the driver's next turn costs about as much.
                    if waited >= _SPIN or now > self.until + _SPIN:
                        return self._schedule()
                elif self.armed.issuperset(blocked):
                    if self._paused is None and (op := self.current()) is not None:
                        self._paused, op.entry.paused_since = op.entry, self._waiting_since
                    return self._sleeping()
                else:
                    for link in blocked:
                        self.armed.add(link)
                        link.arm()
        except BaseException as error:  # a step's, or a signal handler's between steps
            self._crash(error)
        return None

    def _yield(self, now: float) -> None:
        _yield_core()
        lost = monotonic() - now
        self._yield_after = 0.0 if lost > _SWITCHED else _YIELD_AFTER
        if lost > _TIME_SLICE:
            Runner._no_yield_until = now + lost + min(Runner._abstinence * lost, 1.0)
            Runner._abstinence = min(1.5 * Runner._abstinence + 0.25, _ABSTINENCE)
        else:
            Runner._abstinence *= _FORGIVEN

    def _crash(self, error: BaseException) -> None:
        self.halt()
        self._broke(error)
        if not isinstance(error, Exception):
            raise error

    def _flush(self) -> None:
        for sender in [*self.unflushed]:
            if sender.flush():
                self.unflushed.discard(sender)

    def _schedule(self) -> None:
        if not (self._scheduled or self.halted):
            self._scheduled = True
            self.reactor.call_soon(self._resume)

    def _resume(self) -> None:
        self._scheduled = False
        self.run(self.reactor.until)

    def _disarm(self) -> None:
        paused, self._paused = self._paused, None
        if paused is not None and paused.paused_since and not paused.ended:
            paused.resume(monotonic())
        while self.armed:
            self.armed.pop().disarm()
