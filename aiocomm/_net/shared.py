"""Objects that all the sockets of one loop share."""

from __future__ import annotations

import asyncio
import weakref
from typing import Any, Self

# Each holds its loop, so the id cannot be reused while the entry lasts.
_instances: weakref.WeakValueDictionary[tuple[type, int], Any] = weakref.WeakValueDictionary()


class OnePerLoop:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop) -> Self:
        key = cls, id(loop)
        instance: Self = _instances.get(key) or _instances.setdefault(key, cls(loop))
        return instance
