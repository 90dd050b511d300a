"""Calls that only the group's loop may make, from whichever thread is driving the engine."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import monotonic

from aiocomm._compat import is_held
from aiocomm._engine.op import Op
from aiocomm._engine.reactor import SLICE
from aiocomm._group.work import settle
from aiocomm._runtime import monitor


class LoopCalls:
    """They keep their order, and run with the engine's lock. Make it on the loop."""

    def __init__(self, lock: threading.RLock, on_error: Callable[[BaseException], None]) -> None:
        self._loop, self._thread = asyncio.get_running_loop(), get_ident()
        self._lock, self._on_error = lock, on_error
        self._queue: deque[Callable[[], object]] = deque()

    def call(self, function: Callable[[], object]) -> None:
        """With the lock: call `function` on the loop, now if this is it."""
        if get_ident() == self._thread and not self._queue:
            function()
            return
        self._queue.append(function)
        if len(self._queue) == 1:
            for _ in range(2):  # a signal's exception can end a callback before it begins
                monitor.notify(self._loop, self._run_some)

    def settle(self, op: Op) -> None:
        """With the lock: give the outcome of `op` to its future."""
        if get_ident() == self._thread and not self._queue:
            settle(op, op.future)
        else:
            future = op.future
            self.call(lambda: settle(op, future))

    def catch_up(self, is_done: Callable[[], bool]) -> None:
        """If this is the loop, and it is not inside the engine: make the calls now, until `is_done()`."""
        if get_ident() == self._thread and not is_held(self._lock):
            self.run_until(is_done)

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """On the loop."""
        with self._lock:
            while self._queue and not is_done():
                self._queue[0]()
                self._queue.popleft()

    def _run_some(self) -> None:
        until = monotonic() + SLICE
        try:
            self.run_until(lambda: monotonic() > until)
        except BaseException as error:
            self._on_error(error)
            raise
        finally:
            if self._queue:
                self._loop.call_soon(self._run_some)
