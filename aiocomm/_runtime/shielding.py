"""Waiting for something that goes on when the wait is cancelled."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")

#: The loop holds tasks weakly.
_abandoned: set[asyncio.Future[Any]] = set()


async def shielded(awaitable: Awaitable[T]) -> T:
    """`asyncio.shield`, except that a failure which comes after the cancellation is not logged.

    Python 3.14's logs it, even where another caller is waiting for it and handles it.
    """
    inner = asyncio.ensure_future(awaitable)
    if not inner.done():
        try:
            await asyncio.wait([inner])
        except BaseException:
            if inner not in _abandoned:
                _abandoned.add(inner)
                inner.add_done_callback(_forget)
            raise
    return inner.result()


def _forget(future: asyncio.Future[Any]) -> None:
    _abandoned.discard(future)
    if not future.cancelled():
        future.exception()
