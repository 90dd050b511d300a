"""The user's handlers of one group. Each runs in a task of its own, so none can stop another."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import logging
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

from aiocomm._errors import CommError

_log = logging.getLogger("aiocomm")

#: A handler that has run for this long, or for the group's timeout if that is less, is reported.
_SLOW = 60.0


class _Run:
    """One call of a handler."""

    def __init__(self, name: str) -> None:
        self.name = name
        #: It is closing the group, which therefore cannot wait for it.
        self.closing = False


# Tasks that a handler starts, as `wait_for` and `gather` do, count as that handler.
_current: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("aiocomm handler", default=None)
# A loop holds its tasks weakly, and a handler must run to its end even if its group is gone.
_tasks: set[asyncio.Task[None]] = set()


class Handlers:
    def __init__(self, timeout: float) -> None:
        #: Those of `pg.on_error`.
        self.registered: list[Callable[[CommError], Any]] = []
        #: Futures that have an `on_error` handler.
        self.guarded: weakref.WeakSet[asyncio.Future[Any]] = weakref.WeakSet()
        #: Counts the links of chains that results have passed.
        self.links_passed = 0
        self._patience = min(timeout, _SLOW)
        self._runs: set[_Run] = set()
        self._changed = asyncio.Event()

    def notify(self, error: CommError, handlers: list[Callable[[CommError], Any]]) -> None:
        for handler in handlers:
            self.run(_report_failure_of(handler, error), name_of(handler))

    def run(self, handler: Coroutine[Any, Any, None], name: str) -> None:
        loop, run, context = asyncio.get_running_loop(), _Run(name), contextvars.copy_context()
        context.run(_current.set, run)
        self._runs.add(run)
        task = loop.create_task(handler, name=f"aiocomm handler {name}", context=context)
        _tasks.add(task)
        alarm = loop.call_later(
            self._patience, _log.warning, "handler %s has run for %g s", name, self._patience
        )

        def ended(_: object) -> None:
            alarm.cancel()
            _tasks.discard(task)
            self._runs.discard(run)
            self._changed.set()

        task.add_done_callback(ended)

    def is_caller(self) -> bool:
        """Whether the caller is a running handler."""
        return _current.get() in self._runs

    def note_closing(self) -> None:
        """The caller, which may be a handler, is closing the group."""
        if (run := _current.get()) in self._runs and run is not None:
            run.closing = True
            self._changed.set()

    async def wait(self, timeout: float, *, closing_too: bool) -> None:
        """Return once no handler runs or is about to. Any that outlasts `timeout` is reported and left."""

        def awaited() -> list[_Run]:
            return [run for run in self._runs if closing_too or not run.closing]

        try:
            async with asyncio.timeout(max(timeout, 0.01)):
                while True:
                    await self._let_chains_settle()
                    if not awaited():
                        return
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            for run in awaited():
                _log.error("handler %s has not returned, and the group has stopped waiting for it", run.name)
                self._runs.discard(run)

    async def _let_chains_settle(self) -> None:
        """A failure takes a turn of the loop to pass each link on its way to a handler."""
        passed = -1
        while passed != self.links_passed:
            passed = self.links_passed
            await asyncio.sleep(0)


async def call_handler(handler: Callable[[Any], Any], argument: object) -> Any:
    result = handler(argument)
    return await result if inspect.isawaitable(result) else result


def name_of(handler: object) -> str:
    return getattr(handler, "__qualname__", None) or repr(handler)


async def _report_failure_of(handler: Callable[[CommError], Any], error: CommError) -> None:
    try:
        await call_handler(handler, error)
    except Exception:
        _log.exception("handler %s failed", name_of(handler))
