"""Who drives an engine: its group's event loop, a caller who blocks, or else the progress thread.

The first two are the foreground. While they drive they keep pushing a timer back, so the progress
thread sleeps. If they leave work alone for a millisecond, the timer fires and it takes over.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import select
from collections.abc import Callable
from threading import get_ident
from time import monotonic

from aiocomm._compat import RLock, uninterrupted
from aiocomm._engine.reactor import SLICE, Reactor
from aiocomm._runtime.daemon import DaemonLoop
from aiocomm._runtime.descriptors import with_room
from aiocomm._runtime.wakeups import EventFd, TimerFd

#: The progress thread's timer is set this far ahead, and it takes over after this long without a driver.
STANDBY_SECONDS, _ABSENCE = 0.0011, 0.0008
#: It holds the GIL for most of a slice, and the caller's compute needs that between its kernels.
_BACKGROUND_SLICE = 100e-6
_LONGEST_POLL = 86400.0

_progress_thread = DaemonLoop("aiocomm-progress")


class Progress:
    def __init__(self, reactor: Reactor, loop: asyncio.AbstractEventLoop | None) -> None:
        """Make it on `loop`'s thread. With no loop, the foreground is whoever calls `wait`."""
        self._reactor, self._loop, self._loop_thread = reactor, loop, get_ident()
        self._scheduled = False
        self._next_turn: asyncio.Handle | None = None
        self._sleepers: set[EventFd] = set()
        self._spare_wakeups: list[EventFd] = []
        self._driven_at = self._taken_over_at = monotonic()
        self._standby_due = 0.0
        self._standby, self._closing = TimerFd(), RLock()
        # The progress thread's own copy, which stays valid until that thread has stopped watching it.
        self._events = select.epoll.fromfd(with_room(os.dup, reactor.fileno()))
        self._background = _progress_thread.loop()
        self._background.call_soon_threadsafe(self._start_background)
        reactor.on_demand = self._demand
        if loop is not None:
            loop.add_reader(reactor.fileno(), self._on_readable)

    def close(self) -> None:
        """On the loop's thread, with the lock, before the reactor closes."""
        self._reactor.on_demand = lambda: None
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._reactor.fileno())
        while self._spare_wakeups:
            self._spare_wakeups.pop().close()
        self._background.call_soon_threadsafe(self._stop_background)

    def _demand(self) -> None:
        if self._loop is not None and not self._scheduled and get_ident() == self._loop_thread:
            self._scheduled = True
            if self._next_turn is not None:  # or each would go on scheduling another, and hold up the loop
                self._next_turn.cancel()
            self._next_turn = self._loop.call_soon(self._turn)
        if (left := self._standby_due - monotonic()) < _ABSENCE:
            # In a virtual machine that takes 12 µs, so a foreground that keeps at it does so less often.
            self._set_standby(STANDBY_SECONDS if left < 0 else 2 * STANDBY_SECONDS)

    def _set_standby(self, delay: float) -> None:
        self._standby_due = monotonic() + delay
        self._standby.set(delay)

    def _drive(self) -> None:
        reactor = self._reactor
        self._driven_at = now = monotonic()
        reactor.run(now + SLICE, may_spin=True)
        if reactor.ready:
            reactor.on_demand()

    # The loop

    def _on_readable(self) -> None:
        self._driven_at = monotonic()
        if not self._scheduled:
            with self._reactor.lock:
                self._drive()

    def _turn(self) -> None:
        self._driven_at = monotonic()  # before the lock, which the progress thread would keep taking again
        with self._reactor.lock:
            self._scheduled, self._next_turn = False, None
            self._drive()

    # A caller who blocks

    def wait(self, is_done: Callable[[], bool], timeout: float | None) -> None:
        """Drive until `is_done()` or the timeout. Whoever makes that true calls `wake_sleepers`."""
        deadline = math.inf if timeout is None else monotonic() + timeout
        while not is_done():
            wakeups: list[EventFd] = []  # filled in, since a signal's exception may take a result's place
            try:
                uninterrupted(self._drive_for, is_done, wakeups)
                if (left := deadline - monotonic()) <= 0:
                    return
                if wakeups:
                    self._sleep(wakeups[0], min(left, _LONGEST_POLL))
            finally:
                if wakeups:
                    uninterrupted(self._stop_sleeping, wakeups[0])

    def hand_over(self) -> None:
        """Nobody is going to drive, so have the progress thread start now. Any thread, with any lock."""
        with self._closing:
            if not self._reactor.closed:
                self._driven_at = -1.0
                self._standby_due = monotonic() + STANDBY_SECONDS  # so that no demand pushes it back
                self._standby.set(0)

    def wake_sleepers(self) -> None:
        """With the lock."""
        for wakeup in self._sleepers:
            wakeup.set()

    def _drive_for(self, is_done: Callable[[], bool], wakeups: list[EventFd]) -> None:
        with self._reactor.lock:
            if not is_done():
                self._drive()
            if not (is_done() or self._reactor.ready):
                wakeups.append(self._spare_wakeups.pop() if self._spare_wakeups else EventFd())
                self._sleepers.add(wakeups[0])

    def _sleep(self, wakeup: EventFd, seconds: float) -> None:
        poll = select.poll()
        poll.register(wakeup, select.POLLIN)
        with contextlib.suppress(ValueError):  # it has closed
            poll.register(self._reactor, select.POLLIN)
        poll.poll(seconds * 1000)

    def _stop_sleeping(self, wakeup: EventFd) -> None:
        with self._reactor.lock:
            self._sleepers.discard(wakeup)
            if self._reactor.closed:
                wakeup.close()
            else:
                wakeup.clear()
                self._spare_wakeups.append(wakeup)
                self._set_standby(STANDBY_SECONDS)  # the progress thread may have left the watch to us

    # The progress thread

    def _start_background(self) -> None:
        self._background.add_reader(self._standby.fileno(), self._on_standby)
        self._background.add_reader(self._events.fileno(), self._go_on)

    def _stop_background(self) -> None:
        for descriptor in (self._standby, self._events):
            self._background.remove_reader(descriptor.fileno())
        with self._reactor.lock, self._closing:
            self._standby.close()
        self._events.close()

    def _on_standby(self) -> None:
        self._standby.clear()
        self._standby_due = 0.0  # the timer is spent, so the next demand must set it
        if monotonic() - self._driven_at < _ABSENCE:
            self._stand_by()
        else:
            self._work()

    def _go_on(self) -> None:
        """The foreground gets the first chance at new work, unless it has been absent since our last."""
        if self._taken_over_at > self._driven_at:
            self._work()
        else:
            self._stand_by()

    def _stand_by(self) -> None:
        if not self._events.closed:
            self._background.remove_reader(self._events.fileno())
            self._standby.set(STANDBY_SECONDS)

    def _work(self) -> None:
        reactor = self._reactor
        # Its holder may be in a signal handler that waits for another group, which needs this thread.
        if not reactor.lock.acquire(timeout=STANDBY_SECONDS):
            return self._stand_by()
        try:
            if reactor.closed:
                return None
            self._scheduled = False  # in case a signal's exception ended that callback before it began
            # Blocking callers with callbacks, such as DDP, leave all their work to this thread.
            eager = self._driven_at < 0
            now = monotonic()
            if reactor.run(now + (SLICE if eager else _BACKGROUND_SLICE), may_spin=eager):
                self._taken_over_at = now
            if reactor.ready:
                self._background.call_soon(self._go_on)
            else:
                self._background.add_reader(self._events.fileno(), self._go_on)
        finally:
            reactor.lock.release()
        return None
