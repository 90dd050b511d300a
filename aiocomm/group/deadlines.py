"""One timer for all of a group's deadlines."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Collection
from time import monotonic
from typing import Any

from aiocomm.work import Work

_LONGEST_SLEEP = 86400.0
#: A timer that is later than this shows that our own loop was blocked.
_LATE = 0.02
#: The most time that an operation then gets to catch up.
_CATCH_UP = 0.1


class Deadlines:
    def __init__(
        self, pending: Collection[Work[Any]], poll: Callable[[], None], expire: Callable[[Work[Any]], None]
    ) -> None:
        self.next = math.inf
        self._loop = asyncio.get_running_loop()
        self._pending = pending
        self._poll = poll
        self._expire = expire
        self._timer: asyncio.TimerHandle | None = None

    def wake_at(self, deadline: float, catching_up: bool = False) -> None:
        self.stop()
        self.next = deadline
        if deadline < math.inf:
            # uvloop's timers count whole milliseconds, and may fire early by one.
            delay = min(max(deadline - monotonic(), 0.0) + 0.001, _LONGEST_SLEEP)
            self._timer = self._loop.call_later(delay, self._check, catching_up)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _first(self) -> tuple[float, Work[Any] | None]:
        work = min(self._pending, key=_deadline, default=None)
        return math.inf if work is None else _deadline(work), work

    def _check(self, caught_up: bool) -> None:
        now = monotonic()
        if self._first()[0] <= now:
            self._poll()
        deadline, work = self._first()
        if work is None or deadline > now:
            self.wake_at(deadline)
        elif now - deadline > _LATE and not caught_up:
            self.wake_at(now + min(now - deadline, _CATCH_UP), True)
            self.next = -math.inf  # nothing may cut the catching up short, or renew it
        else:
            self._expire(work)


def _deadline(work: Work[Any]) -> float:
    return work._entry.started + work._entry.timeout
