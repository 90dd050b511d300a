"""One timer for all of a group's deadlines."""

from __future__ import annotations

import asyncio
import itertools
import math
import threading
from collections.abc import Callable, Collection
from time import monotonic

from aiocomm._engine.op import Op
from aiocomm._engine.reactor import BATCH
from aiocomm._runtime import monitor

_LONGEST_SLEEP = 86400.0
#: A timer that is later than this shows that our own loop was blocked.
_LATE = 0.02
#: An operation then gets as long again to catch up, but more than this only while its data moves.
_CATCH_UP = 0.1
#: A signal handler's exception can end a timer's callback before it begins, so a second timer follows.
_SPARE = 0.5


class Deadlines:
    def __init__(
        self,
        lock: threading.RLock,
        pending: Collection[Op],
        poll: Callable[[], None],
        is_moving: Callable[[], bool],
        expire: Callable[[Op], bool],
    ) -> None:
        self.next = math.inf
        self._loop = asyncio.get_running_loop()
        self._lock = lock
        self._pending = pending
        self._poll = poll
        self._is_moving = is_moving
        self._expire = expire
        self._stopped = False
        self._timers: list[asyncio.TimerHandle] = []
        # When our loop last came back from being blocked, and how long what expired meanwhile may take.
        self._unblocked = self._catch_up_until = 0.0

    def wake_at(self, deadline: float) -> None:
        """Any thread."""
        self.next = deadline
        if asyncio._get_running_loop() is self._loop:
            self._set_timers()
        else:
            monitor.notify(self._loop, self._set_timers)

    def _set_timers(self) -> None:
        while self._timers:
            self._timers.pop().cancel()
        if (deadline := self.next) < math.inf and not self._stopped:
            # uvloop's timers count whole milliseconds, and may fire early by one.
            delay = min(max(deadline - monotonic(), 0.0) + 0.001, _LONGEST_SLEEP)
            self._timers = [self._loop.call_later(each, self._check) for each in (delay, delay + _SPARE)]

    def stop(self) -> None:
        self._stopped = True
        self._set_timers()

    def _first(self) -> tuple[float, Op | None]:
        ops = list(self._pending)
        deadlines = [op.entry.started + op.entry.timeout for op in ops]
        first = min(deadlines, default=math.inf)
        return first, ops[deadlines.index(first)] if ops else None

    def _check(self) -> None:
        with self._lock:
            self._expire_first(monotonic())

    def _expire_first(self, now: float) -> None:
        deadline, op = self._first()
        if op is not None and deadline <= now:
            self._poll()
            if op not in self._pending or _deadline(op) > deadline:
                deadline, op = self._first()
        if op is None or deadline > now:
            self.wake_at(deadline)
        elif deadline > self._unblocked and now - deadline > _LATE:
            self._unblocked, self._catch_up_until = now, 2 * now - deadline
            self._catch_up(now)
        elif deadline <= self._unblocked and now < self._catch_up_until and self._is_moving():
            self._catch_up(now)
        else:
            # A failed scope leaves the rest to go on, so all that are due get their turn.
            due = (each for each in self._pending if each is not op and _deadline(each) <= deadline + _LATE)
            for each in (op, *itertools.islice(due, BATCH)):
                if _deadline(each) <= now and not self._expire(each):
                    return
            self.wake_at(now)

    def _catch_up(self, now: float) -> None:
        self.wake_at(min(now + _CATCH_UP, self._catch_up_until))


def _deadline(op: Op) -> float:
    return op.entry.started + op.entry.timeout
