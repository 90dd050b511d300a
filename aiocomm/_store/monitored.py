"""What stores share whose calls are tasks on the monitor thread."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any, Self

from aiocomm._store.arguments import Timeout
from aiocomm._store.base import Store


class MonitoredStore(Store):
    """Closing it cancels its calls, and their callers hear that it is closed."""

    def __init__(self, timeout: Timeout, prefix: bytes = b"") -> None:
        super().__init__(timeout, prefix)
        self._calls: set[asyncio.Task[Any]] = set()

    def _twin(self) -> Self:
        twin = super()._twin()
        twin._calls = set()
        return twin

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        """Have the current task, which must be one call's own, ended by `_end_calls`."""
        if self._closed:
            raise self._closed_error()
        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        try:
            yield
        except asyncio.CancelledError:
            if self._closed:
                raise self._closed_error() from None
            raise
        finally:
            self._calls.discard(task)

    def _end_calls(self) -> None:
        for call in self._calls:
            call.cancel()
