"""Background tasks with an owner."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("aiocomm.control")


class Tasks:
    """Keeps tasks alive until they end, and cancels them together."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.get_running_loop().create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a task on the monitor thread failed", exc_info=error)


#: For work that outlives whatever started it.
detached = Tasks()


async def finished(future: asyncio.Future[Any], seconds: float) -> bool:
    """Whether `future` is done within `seconds`. Cancelling leaves it alone."""
    if not future.done():
        await asyncio.wait([future], timeout=None if math.isinf(seconds) else seconds)
    return future.done()
