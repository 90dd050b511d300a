"""The engine's callbacks, timers and descriptors. It has no thread or loop: a driver calls `run`."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import select
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

from aiocomm._compat import RLock
from aiocomm._runtime.descriptors import with_room
from aiocomm._runtime.wakeups import EventFd, TimerFd

Callback: TypeAlias = Callable[[], object]

#: How long a driver works at a time. The step under way when that ends adds to it.
SLICE = 400e-6
#: Where one event concerns many operations, so many are dealt with in one turn.
BATCH = 100


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None

    def fire(self) -> None:
        if self.callback is not None:
            self.callback()


class Reactor:
    """Everything but `post` needs `lock`. Once `ready` is empty, `fileno()` signals more."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        #: Guards the whole engine, and the operations in it.
        self.lock = RLock()
        self.ready: deque[Callback] = deque()
        #: Called when `ready` gains a callback, so that some driver will come.
        self.on_demand: Callback = lambda: None
        #: When the driver at work wants to be back, and whether it may spin until then.
        self.until, self.may_spin = 0.0, True
        self.closed = False
        self._on_error = on_error
        self._epoll, self._posted, self._clock = with_room(select.epoll), EventFd(), TimerFd()
        self._posting = RLock()
        self._watchers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._serials = itertools.count()
        self._clock_due = math.inf
        self.watch(self._posted.fileno(), select.EPOLLIN, self._posted.clear)
        self.watch(self._clock.fileno(), select.EPOLLIN, self._run_timers)

    def fileno(self) -> int:
        return self._epoll.fileno()

    def call_soon(self, callback: Callback) -> None:
        self.ready.append(callback)
        self.on_demand()

    def post(self, callback: Callback) -> bool:
        """`call_soon` from any thread, without waiting for the lock. False if it is too late."""
        with self._posting:
            if not self.closed:
                self.ready.append(callback)
                self._posted.set()
            return not self.closed

    def release(self, items: list[Any]) -> None:
        """Empty `items` over several turns, since even freeing thousands of operations takes milliseconds."""
        del items[-5 * BATCH :]
        if items:
            self.post(partial(self.release, items))

    def call_later(self, delay: float, callback: Callback) -> Timer:
        timer, due = Timer(callback), monotonic() + delay
        if len(self._timers) % 256 == 255:
            self._timers = sorted(each for each in self._timers if each[2].callback is not None)
        heapq.heappush(self._timers, (due, next(self._serials), timer))
        if due < self._clock_due:
            self._set_clock()
        return timer

    def watch(self, descriptor: int, events: int, callback: Callback) -> None:
        if descriptor not in self._watchers:
            self._watchers[descriptor] = callback
            self._epoll.register(descriptor, events)

    def unwatch(self, descriptor: int) -> None:
        if self._watchers.pop(descriptor, None) is not None:
            with contextlib.suppress(FileNotFoundError):  # a signal's exception cut `watch` short
                self._epoll.unregister(descriptor)

    def run(self, until: float, *, may_spin: bool) -> bool:
        """Do what is due, once over or until the time `until`. Says whether there was anything."""
        if self.closed:
            return False
        ready, self.until, self.may_spin = self.ready, until, may_spin
        try:
            events = self._epoll.poll(0, len(self._watchers))
            for descriptor, _ in events:
                if (watcher := self._watchers.get(descriptor)) is not None:
                    watcher()
            due = len(ready)
            for _ in range(due):
                ready.popleft()()
                if monotonic() > until:
                    break
            return bool(events or due)
        except BaseException as error:  # perhaps a signal handler's, and then a callback may be lost
            self._on_error(error)
            if not isinstance(error, Exception):
                raise
            return True
        finally:
            self.may_spin = True

    def close(self) -> None:
        """What was posted still runs, so that no socket is left open in it."""
        with self._posting:
            if self.closed:
                return
            self.closed = True
        while self.ready:
            self.ready.popleft()()
        self._timers.clear()
        self._watchers.clear()
        self._epoll.close()
        self._posted.close()
        self._clock.close()

    def _run_timers(self) -> None:
        now = monotonic()
        while self._timers and self._timers[0][0] <= now:
            self.ready.append(heapq.heappop(self._timers)[2].fire)
        self._set_clock()

    def _set_clock(self) -> None:
        if not self.closed:
            self._clock_due = self._timers[0][0] if self._timers else math.inf
            self._clock.set(self._clock_due - monotonic())
