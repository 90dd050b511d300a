"""The monitor thread: one event loop for each process that user code cannot block.

Liveness, failure notices and hosted stores run here. It starts on first use and sleeps when idle.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple

from aiocomm._runtime.daemon import DaemonLoop

T = TypeVar("T")
Args = TypeVarTuple("Args")

#: Gives the monitor thread's event loop.
loop = DaemonLoop("aiocomm-monitor").loop


def call(function: Callable[[*Args], object], *args: *Args) -> None:
    """Call `function` on the monitor thread, from any thread. Calls keep their order."""
    loop().call_soon_threadsafe(function, *args)


def submit(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Start `coroutine` on the monitor thread, from any thread."""
    return asyncio.run_coroutine_threadsafe(coroutine, loop())


async def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine` on the monitor thread. Cancelling this cancels it."""
    return await asyncio.wrap_future(submit(coroutine))


def notify(target: asyncio.AbstractEventLoop, function: Callable[[*Args], object], *args: *Args) -> None:
    """Call `function` on a user's loop, unless that loop has closed and nobody is left to tell."""
    with contextlib.suppress(RuntimeError):
        target.call_soon_threadsafe(function, *args)
