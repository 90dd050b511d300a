"""Finds where the user's code is: in an event loop that may be blocked, a task, or an exception."""

from __future__ import annotations

import asyncio
import concurrent.futures
import itertools
import math
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, TypeVar

import msgspec

from aiocomm._compat import awaited_functions, has_gil, turn_age
from aiocomm._diagnostics.evidence import LoopState, StackFrame, TaskState
from aiocomm._diagnostics.recorder import Recorder
from aiocomm._diagnostics.text import printable
from aiocomm._runtime import monitor

T = TypeVar("T")

#: A turn of the loop that has lasted this many seconds counts as blocked.
_LONG_TURN = 0.05
_PING_TIMEOUT = 0.02
_MOST_FRAMES = 8
_MOST_TASKS = 8
_MOST_TASKS_INSPECTED = 256

MAIN_THREAD = "MainThread"

_NUMBERED = re.compile(r"Task-(\d+)")
_LOOP_PACKAGES = {"asyncio", "uvloop", "selectors"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OCCUPATIONS = ("sleep", "to_thread", "StreamReader.", "StreamWriter.", "Process.")


def frame_at(code: CodeType, line: int | None) -> StackFrame:
    return StackFrame(printable(code.co_filename[-200:]), line or 0, printable(code.co_name, 100))


async def inspect_loop(recorder: Recorder, issuers: Collection[str], *, shared: bool) -> LoopState:
    """The state of the recorder's loop, which other ranks use too if it is `shared`.

    Tasks named in `issuers` come first. Cancelling is harmless.
    """
    loop, thread = recorder.loop, recorder.thread_id
    if not loop.is_running():
        return LoopState("stopped", stack=_users_stack(frames_of(thread)))
    tasks = _tasks(loop, issuers) if _can_read_frames(loop) else None
    # Without the GIL, a loop's frames are read only once it has stood still for a while.
    blocked = has_gil() and asyncio.current_task(loop) is not None and turn_age(loop, thread) > _LONG_TURN
    answer = None if blocked else await _ask(loop, lambda: _tasks(loop, issuers) if tasks is None else tasks)
    if answer is None:
        age, frames = turn_age(loop, thread), frames_of(thread)
        # A loop that is merely short of a core is still in its own code, with a stale clock.
        if age > _LONG_TURN and frames and package_of(frames[0]) not in _LOOP_PACKAGES:
            return LoopState("blocked", age, _users_stack(frames))
        answer = _tasks(loop, issuers) if tasks is None else tasks
    tasks = answer or _calling_thread(recorder)
    if shared:  # an occupied task could be any rank's
        tasks = tuple(msgspec.structs.replace(task, occupied=False) for task in tasks)
    return LoopState(tasks=tasks, main=_main_task(loop) if recorder.caller is None else MAIN_THREAD)


def task_number(task: asyncio.Task[Any]) -> int | None:
    """asyncio numbers tasks as they are made, but a name replaces the number."""
    numbered = _NUMBERED.fullmatch(task.get_name())
    return int(numbered[1]) if numbered else None


def _main_task(loop: asyncio.AbstractEventLoop) -> str:
    oldest = min(asyncio.all_tasks(loop), key=lambda task: task_number(task) or math.inf, default=None)
    return printable(getattr(oldest and oldest.get_coro(), "__qualname__", ""), 100)


async def _ask(loop: asyncio.AbstractEventLoop, question: Callable[[], T]) -> T | None:
    """What `question` gives on `loop`, or None if that does not come to it at once."""
    here = asyncio.get_running_loop()
    answer: asyncio.Future[T] = here.create_future()
    monitor.notify(loop, lambda: monitor.notify(here, answer.set_result, question()))
    await asyncio.wait([answer], timeout=_PING_TIMEOUT)
    return answer.result() if answer.done() else None


def frames_of(thread: int | None) -> list[FrameType]:
    return stack_from(sys._current_frames().get(thread or 0))


def stack_from(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def package_of(frame: FrameType) -> str:
    names = frame.f_globals
    return str(names.get("__package__") or names.get("__name__")).partition(".")[0]


def _is_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith((_STANDARD_LIBRARY, "<frozen")) or "-packages" + os.sep in file


def is_standard(frame: FrameType) -> bool:
    return package_of(frame) in sys.stdlib_module_names and _is_library(frame)


def is_users(frame: FrameType) -> bool:
    return package_of(frame) != "aiocomm" and not _is_library(frame)


def _users_stack(frames: list[FrameType]) -> tuple[StackFrame, ...]:
    """The user's own frames inside the loop, innermost first; failing those, the libraries'."""
    inside = itertools.takewhile(lambda frame: frame.f_code is not asyncio.Runner.run.__code__, frames)
    foreign = [frame for frame in inside if package_of(frame) not in {"aiocomm", *_LOOP_PACKAGES}]
    chosen = list(filter(is_users, foreign)) or foreign
    return tuple(frame_at(frame.f_code, frame.f_lineno) for frame in chosen[:_MOST_FRAMES])


def awaiting(task: asyncio.Task[Any]) -> list[FrameType]:
    """The frames of a suspended task's coroutine and of all that it awaits, outermost first.

    Where those cannot be read from this thread, stand-ins give each function and its first line.
    """
    coroutine: Any = task.get_coro()
    frames: list[Any] = []
    if not _can_read_frames(task.get_loop()):
        for function in awaited_functions(coroutine):
            code, names = function.__code__, function.__globals__
            frames.append(SimpleNamespace(f_code=code, f_globals=names, f_lineno=code.co_firstlineno))
        return frames
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        frames.append(frame)
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)
    return frames


def _can_read_frames(loop: asyncio.AbstractEventLoop) -> bool:
    return has_gil() or loop is asyncio._get_running_loop()


def _tasks(loop: asyncio.AbstractEventLoop, issuers: Collection[str]) -> tuple[TaskState, ...]:
    named = [(getattr(task.get_coro(), "__qualname__", ""), task) for task in asyncio.all_tasks(loop)]
    named.sort(key=lambda pair: (pair[0] not in issuers, pair[0]))
    tasks: dict[TaskState, None] = {}
    for name, task in named[:_MOST_TASKS_INSPECTED]:
        frames = awaiting(task)[::-1]
        if stack := _users_stack(frames):
            callee = frames[0].f_code.co_qualname
            occupied = package_of(frames[0]) == "asyncio" and callee.startswith(_OCCUPATIONS)
            tasks[TaskState(printable(name, 100), stack, occupied)] = None
    return tuple(tasks)[:_MOST_TASKS]


def _calling_thread(recorder: Recorder) -> tuple[TaskState, ...]:
    threads = (recorder.caller, threading.main_thread().ident)
    frames = next(filter(None, (frames_of(each) for each in threads if each != recorder.thread_id)), [])
    if not (stack := _users_stack(frames)):
        return ()
    on_future = any(
        package_of(frame) == "aiocomm" or frame.f_code is concurrent.futures.Future.result.__code__
        for frame in frames[:4]
    )
    return (TaskState("thread", stack, occupied=not on_future, thread=True),)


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
