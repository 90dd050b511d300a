"""How a rank describes its own exception to its peers."""

from __future__ import annotations

import asyncio
import sys
import traceback

from aiocomm._diagnostics.stacks import frame_at, is_users
from aiocomm._diagnostics.text import printable

INTERRUPT = "KeyboardInterrupt (Ctrl-C)"


def interrupted() -> bool:
    """Whether `asyncio.run` or `uvloop.run` is cancelling this thread's main task because of Ctrl-C."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is asyncio.Runner.run.__code__:
            runner, task = frame.f_locals.get("self"), frame.f_locals.get("task")
            return bool(getattr(runner, "_interrupt_count", 0) and task and task.cancelling())
    return False


def quote(error: BaseException) -> str:
    """An exception, and where in the user's code it was raised."""
    summary = traceback.TracebackException(type(error), error, None, compact=True)
    summary.__notes__ = None
    text = list(summary.format_exception_only())[-1].strip()
    if isinstance(error, asyncio.CancelledError) and interrupted():
        text = INTERRUPT
    places = list(traceback.walk_tb(error.__traceback__))
    if places := [place for place in places if is_users(place[0])] or places:
        frame, line = places[-1]
        return f"{printable(text, 800)} (at {frame_at(frame.f_code, line)})"
    return printable(text, 800)
