"""The user's handlers of one group. Each runs in a task of its own, so none can stop another."""

from __future__ import annotations

import asyncio
import logging
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

from aiocomm.errors import CommError
from aiocomm.work import call_handler, name_of

_log = logging.getLogger("aiocomm")

#: A handler that has run for this long, or for the group's timeout if that is less, is reported.
_SLOW = 60.0

# A loop holds its tasks weakly, and a handler must run to its end even if its group is gone.
_running: set[asyncio.Task[None]] = set()


class Handlers:
    def __init__(self, timeout: float) -> None:
        #: Those of `pg.on_error`.
        self.registered: list[Callable[[CommError], Any]] = []
        #: Futures that have an `on_error` handler.
        self.guarded: weakref.WeakSet[asyncio.Future[Any]] = weakref.WeakSet()
        self._patience = min(timeout, _SLOW)
        self._tasks: set[asyncio.Task[None]] = set()
        # Those that `wait` waits for, by name. A handler that is itself closing the group is not.
        self._awaited: dict[asyncio.Task[Any], str] = {}
        self._changed = asyncio.Event()

    def notify(self, error: CommError, handlers: list[Callable[[CommError], Any]]) -> None:
        for handler in handlers:
            self.run(_report_failure_of(handler, error), name_of(handler))

    def run(self, handler: Coroutine[Any, Any, None], name: str) -> None:
        loop = asyncio.get_running_loop()
        task = loop.create_task(handler, name=f"aiocomm handler {name}")
        self._tasks.add(task)
        _running.add(task)
        self._awaited[task] = name
        alarm = loop.call_later(
            self._patience, _log.warning, "handler %s has run for %g s", name, self._patience
        )

        def ended(_: object) -> None:
            alarm.cancel()
            self._tasks.discard(task)
            _running.discard(task)
            self.excuse(task)

        task.add_done_callback(ended)

    def is_running(self, task: asyncio.Task[Any] | None) -> bool:
        return task in self._tasks

    def excuse(self, task: asyncio.Task[Any] | None) -> None:
        """Stop waiting for `task`."""
        if task in self._awaited:
            del self._awaited[task]
            self._changed.set()

    async def wait(self, timeout: float) -> None:
        """Return once no handler runs or is about to. Any that outlasts `timeout` is reported and left."""
        try:
            async with asyncio.timeout(timeout):
                while True:
                    # A failure takes a turn of the loop to pass each link of a chain.
                    for _ in range(2 + 4 * bool(self.guarded)):
                        await asyncio.sleep(0)
                    if not self._awaited:
                        return
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            for name in self._awaited.values():
                _log.error("handler %s has not returned, and the group has stopped waiting for it", name)
            self._awaited.clear()


async def _report_failure_of(handler: Callable[[CommError], Any], error: CommError) -> None:
    try:
        await call_handler(handler, error)
    except Exception:
        _log.exception("handler %s failed", name_of(handler))
