"""Background tasks with an owner, and waiting with a limit."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("aiocomm.net")


class TaskSet:
    """Keeps tasks alive until they end, and cancels them together."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.get_running_loop().create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def __iter__(self) -> Iterator[asyncio.Task[Any]]:
        return iter(self._running)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)


#: For work that outlives whatever started it.
detached = TaskSet()


async def finished(future: asyncio.Future[Any], seconds: float) -> bool:
    """Whether `future` is done within `seconds`. Cancelling leaves it alone."""
    if not future.done():
        await asyncio.wait([future], timeout=None if math.isinf(seconds) else seconds)
    return future.done()


def pauses(first: float, longest: float) -> Iterator[float]:
    """Ever longer times to sleep between attempts."""
    while True:
        yield first
        first = min(first * 1.5, longest)


def within(timeout: float) -> asyncio.Timeout:
    return asyncio.timeout(None if timeout == math.inf else timeout)
