"""One timer for all of a group's deadlines."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Collection
from time import monotonic
from typing import Any

from aiocomm._work import Work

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
        pending: Collection[Work[Any]],
        poll: Callable[[], None],
        is_moving: Callable[[], bool],
        expire: Callable[[Work[Any]], None],
    ) -> None:
        self.next = math.inf
        self._loop = asyncio.get_running_loop()
        self._pending = pending
        self._poll = poll
        self._is_moving = is_moving
        self._expire = expire
        self._timers: list[asyncio.TimerHandle] = []
        # When our loop last came back from being blocked, and how long what expired meanwhile may take.
        self._unblocked = self._catch_up_until = 0.0

    def wake_at(self, deadline: float) -> None:
        self.stop()
        self.next = deadline
        if deadline < math.inf:
            # uvloop's timers count whole milliseconds, and may fire early by one.
            delay = min(max(deadline - monotonic(), 0.0) + 0.001, _LONGEST_SLEEP)
            self._timers = [self._loop.call_later(each, self._check) for each in (delay, delay + _SPARE)]

    def stop(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def _first(self) -> tuple[float, Work[Any] | None]:
        work = min(self._pending, key=_deadline, default=None)
        return math.inf if work is None else _deadline(work), work

    def _check(self) -> None:
        now = monotonic()
        if self._first()[0] <= now:
            self._poll()
        deadline, work = self._first()
        if work is None or deadline > now:
            self.wake_at(deadline)
        elif deadline > self._unblocked and now - deadline > _LATE:
            self._unblocked, self._catch_up_until = now, 2 * now - deadline
            self._catch_up(now)
        elif deadline <= self._unblocked and now < self._catch_up_until and self._is_moving():
            self._catch_up(now)
        else:
            self._expire(work)

    def _catch_up(self, now: float) -> None:
        self.wake_at(min(now + _CATCH_UP, self._catch_up_until))


def _deadline(work: Work[Any]) -> float:
    return work._entry.started + work._entry.timeout
