"""A store for code with no event loop."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from aiocomm import _store as store
from aiocomm.blocking.future import Future, Task
from aiocomm.blocking.loop import loop_thread


class Store:
    """Wraps an `aiocomm.Store`: each of its coroutines is a method here that returns a future."""

    def __init__(self, wrapped: store.Store) -> None:
        self.wrapped = wrapped
        self._thread = loop_thread()

    @classmethod
    def serve(cls, *args: Any, **options: Any) -> Store:
        """Host a store. `args` and `options` are those of `TCPStore.serve`."""
        return cls(Task(loop_thread(), lambda: store.TCPStore.serve(*args, **options)).result_or_cancel())

    @classmethod
    def connect(cls, *args: Any, **options: Any) -> Store:
        """Reach a store. `args` and `options` are those of `TCPStore.connect`."""
        return cls(Task(loop_thread(), lambda: store.TCPStore.connect(*args, **options)).result_or_cancel())

    def clone(self) -> Future[Store]:
        """Another client of the same store, to be closed on its own."""

        async def clone() -> Store:
            return Store(await self.wrapped.clone())

        return Task(self._thread, clone)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self.wrapped, name)
        if not inspect.iscoroutinefunction(attribute):
            return attribute
        return lambda *args, **options: Task(self._thread, functools.partial(attribute, *args, **options))

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close().result()

    def __repr__(self) -> str:
        return f"<blocking {self.wrapped!r}>"
