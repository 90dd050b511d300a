"""What a `Work` needs of asyncio that only its private names can give.

Some of asyncio's helpers take the result of a future that finishes in spite of being cancelled, and
some drop it. A receive must know which, and asyncio tells a future nothing about its caller.
"""

from __future__ import annotations

import asyncio
import enum
import sys
import traceback
from collections.abc import Callable, Iterable
from contextvars import Context
from types import FrameType
from typing import Any


class Canceller(enum.Enum):
    #: `asyncio.timeout` or `wait_for`, which pass on a result that comes after all.
    DEADLINE = enum.auto()
    #: It drops the results of all its futures, even of those that had finished.
    GATHER = enum.auto()
    #: A signal handler, which may have come between any two bytecodes of ours.
    SIGNAL = enum.auto()
    OTHER = enum.auto()


def _is(frame: FrameType | None, name: str) -> bool:
    return (
        frame is not None
        and frame.f_code.co_qualname == name
        and frame.f_globals.get("__package__") == "asyncio"
    )


def _shows_a_signal(frame: FrameType) -> bool:
    """It is the Ctrl-C handler of `asyncio.run`, or else code of ours that never cancels a work."""
    return frame.f_code.co_qualname in ("Runner._on_sigint", "Generation.issue") or str(
        frame.f_globals.get("__name__")
    ).startswith("aiocomm._engine.")


def canceller_at(frame: FrameType | None) -> Canceller:
    """Who is calling `cancel` from `frame`, perhaps by way of a task."""
    if frame is not None and any(_shows_a_signal(each) for each, _ in traceback.walk_stack(frame)):
        return Canceller.SIGNAL
    if _is(frame, "_GatheringFuture.cancel"):
        return Canceller.GATHER
    if _is(frame, "Timeout._on_timeout"):
        return Canceller.DEADLINE
    if frame is not None and _is(frame, "_cancel_and_wait") and not is_cancelled_wait_for(frame.f_back):
        return Canceller.DEADLINE
    return Canceller.OTHER


def is_cancelled_wait_for(frame: FrameType | None) -> bool:
    """Whether `frame` is Python 3.11's `wait_for`, which has caught the cancellation of its own task."""
    if not _is(frame, "wait_for"):
        return False
    caught = sys.exception()
    return caught is not None and caught.__traceback__ is not None and caught.__traceback__.tb_frame is frame


def if_deadline_gives_up(frame: FrameType | None, callback: Callable[[], object]) -> None:
    """A `wait_for` whose deadline has passed does not cancel again if its task is cancelled too."""
    if frame is not None and _is(frame, "_cancel_and_wait"):
        task = asyncio.current_task()
        frame.f_locals["waiter"].add_done_callback(
            lambda waiter: (waiter.cancelled() or wakes_cancelled(task)) and callback()
        )


def task_awaiting_gather(frame: FrameType) -> asyncio.Task[Any] | None:
    """If `frame` is `gather` collecting its results, the task that will wake to get them."""
    if not _is(frame, "gather.<locals>._done_callback"):
        return None
    waiters = [
        getattr(callback, "__self__", None) for callback, _ in frame.f_locals["outer"]._callbacks or ()
    ]
    return waiters[0] if len(waiters) == 1 and isinstance(waiters[0], asyncio.Task) else None


def wakes_cancelled(task: Any) -> bool:
    """Whether `task` was cancelled after what it awaits had finished, and so will drop the result."""
    return bool(task._must_cancel)


def cancel_finished(future: asyncio.Future[Any], message: object) -> None:
    """Make a future that has a result a cancelled one. Callbacks that are due will see only that."""
    asyncio.Future.__init__(future, loop=future.get_loop())
    asyncio.Future.cancel(future, message)


def wake_the_rest(future: asyncio.Future[Any], callbacks: Iterable[tuple[Any, Context]]) -> None:
    """Schedule those of a finished future's `callbacks` that an exception in `call_soon` made it forget."""
    loop = future.get_loop()
    if isinstance(loop, asyncio.BaseEventLoop):  # uvloop's runs no Python, and so no signal handler
        ready = loop._ready  # type: ignore[attr-defined]
        due = [handle._callback for handle in list(ready) if handle._args and handle._args[0] is future]
        for callback, context in callbacks:
            if callback not in due:
                loop.call_soon(callback, future, context=context)
