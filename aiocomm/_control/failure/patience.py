"""Waiting for other ranks, when their silence will count against them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from aiocomm._net.tasks import finished

#: Seconds between looks at the clock, and the most that are counted from one look to the next.
_STEP, _LONGEST_STEP = 0.02, 0.04
#: For the loop to read the answers that came in the last step.
_LAST_STEP = 0.002


class Patience:
    """A time limit that runs only while this thread does.

    A garbage collection, a signal or a busy host can pause a process for longer than the whole limit. Its
    question may not even have left by then, and it would take all the other ranks for the silent ones.
    """

    def __init__(self, seconds: float, extension: Callable[[], float] = lambda: 0.0) -> None:
        self._left, self._extension, self._looked = seconds, extension, monotonic()

    def left(self) -> float:
        before, self._looked = self._looked, monotonic()
        self._left -= min(self._looked - before, _LONGEST_STEP)
        return self._left + self._extension()

    def steps(self) -> Iterator[float]:
        """The seconds to wait next, until time is up."""
        while (left := self.left()) > 0:
            yield min(left, _STEP)
        yield _LAST_STEP

    async def finished(self, future: asyncio.Future[Any]) -> bool:
        """Whether `future` is done in time. Cancelling leaves it alone."""
        for seconds in self.steps():
            if await finished(future, seconds):
                return True
        return False
