"""Waiting for something that goes on when the wait is cancelled."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

T = TypeVar("T")


async def shielded(awaitable: Awaitable[T]) -> T:
    """`asyncio.shield`, except that a failure which comes after the cancellation is not logged.

    Python 3.14's logs it, even where another caller is waiting for it and handles it.
    """
    inner = asyncio.ensure_future(awaitable)
    if not inner.done():
        try:
            await asyncio.wait([inner])
        except BaseException:
            inner.remove_done_callback(_retrieve)
            inner.add_done_callback(_retrieve)
            raise
    return inner.result()


def _retrieve(future: asyncio.Future[Any]) -> None:
    if not future.cancelled():
        future.exception()
