"""A store within one process."""

from __future__ import annotations

import asyncio
import threading
from typing import Any, Self

from aiocomm._runtime import monitor
from aiocomm._store.arguments import Timeout
from aiocomm._store.base import DEFAULT_TIMEOUT, Store, within
from aiocomm._store.table import Table
from aiocomm._store.wire import Op


def settle(future: asyncio.Future[Any], outcome: object) -> None:
    """Give `future` a result or an exception, from any thread, unless it is done by then."""

    def deliver() -> None:
        if future.done():
            return
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

    monitor.notify(future.get_loop(), deliver)


class MemoryStore(Store):
    """A store in this process's memory. Any loop or thread may use it."""

    def __init__(self, *, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
        super().__init__(timeout)
        self._table = Table()
        # Reentrant, because a finalizer that closes the store can run while its thread holds this.
        self._lock = threading.RLock()
        self._waits: set[asyncio.Future[Any]] = set()

    async def _execute(self, op: Op, fields: list[bytes], number: int, timeout: float) -> Any:
        await asyncio.sleep(0)  # A task that polls must not starve the one it is waiting for.
        with self._lock:
            if self._closed:
                raise self._closed_error()
            if (result := self._table.execute(op, fields, number)) is not None:
                return result
            future = asyncio.get_running_loop().create_future()
            waiter = self._table.park(op, fields, number, lambda result: settle(future, result))
            self._waits.add(future)
        try:
            async with within(timeout):
                return await future
        finally:
            with self._lock:
                self._waits.discard(future)
                self._table.withdraw(waiter)

    async def clone(self) -> Self:
        """Another handle on the same contents, which outlives this one. It does not wait."""
        twin = self._twin()
        twin._waits = set()
        return twin

    def close_now(self) -> None:
        with self._lock:
            super().close_now()
            for future in list(self._waits):
                settle(future, self._closed_error())
