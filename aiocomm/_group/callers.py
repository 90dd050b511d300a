"""Who makes a call in this process: a task, a thread, or one job of a thread pool.

A caller is described in terms that mean the same on every rank: the function that it runs, and its age
among the others that run that function. A thread pool hands out its jobs by timing, and a named task
has no number, so those are described by labels instead.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, TypeAlias, TypeVar

import msgspec

from aiocomm import _compat
from aiocomm._diagnostics import printable
from aiocomm._diagnostics.stacks import (
    MAIN_THREAD,
    awaiting,
    frames_of,
    is_standard,
    is_users,
    package_of,
    stack_from,
    task_number,
)

T = TypeVar("T")

_Runner: TypeAlias = "asyncio.Task[Any] | threading.Thread | concurrent.futures.Future[Any]"

_CALLBACK_RUNNERS = {"_invoke_callbacks", "set_result"}  # of concurrent.futures and of torch.futures
_MOST_LABELS = 8
#: Reports name the line that called into these modules, and not a line inside them.
_GO_BETWEENS = ("aiocomm.", "torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")
_users_files: dict[str, bool] = {}


@dataclass(eq=False, slots=True, weakref_slot=True)
class Caller:
    function: str
    #: None if only the function is known, as in a library's own pool of threads.
    runner: weakref.ref[Any] | None = None
    thread: int | None = None
    #: Of a task.
    loop: weakref.ref[asyncio.AbstractEventLoop] | None = None
    #: Whether the program started it on `function` itself, and not by way of a framework.
    direct: bool = False
    age: int | None = None
    #: A task's given name, or a job's plain arguments.
    labels: tuple[str, ...] = ()
    #: Ages compare only among callers with equal keys.
    key: tuple[str | int, ...] = ()
    #: A task in a framework's wrapper shows its function only once it has begun, or only when it calls.
    begun: bool = True
    settled: bool = True
    #: The sequence of calls that it last took part in, on any group.
    sequence: object = None

    @property
    def alive(self) -> bool:
        runner = self._runner()
        if runner is None:
            return self.runner is None
        return runner.is_alive() if isinstance(runner, threading.Thread) else not runner.done()

    def functions(self) -> set[str]:
        """Those that it is inside now."""
        task, frames = self._runner(), []
        if isinstance(task, asyncio.Task):
            frames = awaiting(task)
        if not isinstance(task, asyncio.Task) or task is asyncio.current_task(task.get_loop()):
            frames += frames_of(self.thread or threading.get_ident())
        return {frame.f_code.co_qualname for frame in frames}

    def holds(self, kind: type) -> tuple[set[Any], set[Any]]:
        """The objects of this type in a task's own variables, and those in the variables' attributes."""
        task = self._runner()
        variables = _compat.variables_of(task.get_coro()) if isinstance(task, asyncio.Task) else []
        attributes: list[object] = []
        for each in variables:
            with contextlib.suppress(AttributeError):
                attributes += list(object.__getattribute__(each, "__dict__").values())
        own, near = ({each for each in found if type(each) is kind} for found in (variables, attributes))
        return own, near

    def waiter(self) -> tuple[Caller | None, bool]:
        """The task that awaits this one, and whether it does so in `wait_for`."""
        task = self._runner()
        if not isinstance(task, asyncio.Task) or (found := _compat.waiter_of(task)) is None:
            return None, False
        in_wait_for = any(frame.f_code is asyncio.wait_for.__code__ for frame in awaiting(found))
        waiter = of_task(found)
        return (waiter if waiter.function else None), in_wait_for

    def _runner(self) -> Any:
        return self.runner and self.runner()


class CallSite(msgspec.Struct, gc=False):
    """What the records keep of a frame, for a call that is issued after that frame has moved on."""

    f_code: CodeType
    f_lasti: int

    @classmethod
    def of(cls, frame: FrameType) -> CallSite:
        """The user's innermost line or, on a stack with none, that of the hook or library that called."""
        each: FrameType | None = frame
        while each is not None:
            code = each.f_code
            if (own := _users_files.get(code.co_filename)) is None:
                own = _users_files[code.co_filename] = _is_users_call(each)
            if own:
                return cls(code, each.f_lasti)
            each = each.f_back
        frame = next(itertools.filterfalse(_is_go_between, stack_from(frame)), frame)
        return cls(frame.f_code, frame.f_lasti)


def _is_users_call(frame: FrameType) -> bool:
    installed_command = os.path.dirname(frame.f_code.co_filename) == sysconfig.get_path("scripts")
    return is_users(frame) and package_of(frame) != "torch" and not installed_command


def _is_go_between(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_GO_BETWEENS) or is_standard(frame)


#: A future's callback. Timing alone decides where one runs.
ANONYMOUS = Caller("")

_callers: weakref.WeakKeyDictionary[_Runner, Caller] = weakref.WeakKeyDictionary()
_thread_ages: weakref.WeakKeyDictionary[threading.Thread, int] = weakref.WeakKeyDictionary()
_next_age = itertools.count()
_handlers: dict[threading.Thread, Caller] = {}
# Only a pool thread's first job is as old as the thread.
_used_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def current() -> Caller:
    loop = asyncio._get_running_loop()
    if loop is None or (_handlers and threading.current_thread() in _handlers):
        return _of_thread(threading.current_thread(), sys._getframe())
    caller = of_task(asyncio.current_task(loop))
    caller.thread = caller.thread or threading.get_ident()
    return caller


def joiner() -> Caller:
    """The caller, who is joining a group."""
    caller = current()
    _used_threads.update(threading.enumerate())
    return caller


def act_for(caller: Caller) -> None:
    """The current task is ours, and does what `caller` asked."""
    task = asyncio.current_task()
    assert task is not None
    _callers[task] = caller


def as_handler(name: str, function: Callable[[], T]) -> Callable[[], T]:
    """`function`, as a caller of its own on whichever of our threads runs it. Its age counts from now."""
    age = next(_next_age)

    def run() -> T:
        thread = threading.current_thread()
        ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        _handlers[thread] = _remember(ended, name, thread, False, age)
        try:
            return function()
        finally:
            del _handlers[thread]
            ended.set_result(None)

    return run


def of_task(task: asyncio.Task[Any] | None) -> Caller:
    if task is None:
        return ANONYMOUS
    known = _callers.get(task)
    if known is not None and known.settled:
        return known
    loop, coroutine = task.get_loop(), task.get_coro()
    calling = loop is asyncio._get_running_loop() and task is asyncio.current_task(loop)
    if known is not None and known.begun and not calling:
        return known
    frames = awaiting(task)
    if calling and frames and not is_users(frames[0]):  # a running coroutine does not show what it awaits
        inner = itertools.takewhile(lambda frame: frame is not frames[0], stack_from(sys._getframe()))
        frames += reversed(list(inner))
    frame, direct = _outermost(frames)
    function = "" if frame is None else frame.f_code.co_qualname
    if frames and frame is frames[0]:  # a decorator may have given it the name of what it wraps
        function = getattr(coroutine, "__qualname__", function)
    age = task_number(task)
    caller = _callers[task] = Caller(
        function,
        weakref.ref(task),
        loop=weakref.ref(loop),
        direct=direct,
        age=age,
        labels=(printable(task.get_name(), 100),) if age is None else (),
        begun=getattr(coroutine, "cr_suspended", True),
        settled=calling or (frame is not None and is_users(frame)),
    )
    return caller


def of_loop(loop: asyncio.AbstractEventLoop) -> Iterator[Caller]:
    return map(of_task, asyncio.all_tasks(loop))


def of_threads() -> Iterator[Caller]:
    frames = sys._current_frames()
    for thread in threading.enumerate():
        if thread.ident in frames:
            yield _of_thread(thread, frames[thread.ident])


def _outermost(frames: Iterable[FrameType]) -> tuple[FrameType | None, bool]:
    """The user's first frame, or else a library's, and whether only the standard library leads to it."""
    first = None
    for frame in frames:
        if is_users(frame):
            return frame, first is None
        if first is None and not is_standard(frame):
            first = frame
    return first, first is not None and package_of(first) != "aiocomm"


def _of_thread(thread: threading.Thread, innermost: FrameType) -> Caller:
    if (handler := _handlers.get(thread)) is not None:
        return handler
    if thread is threading.main_thread():
        return _callers.get(thread) or _remember(thread, MAIN_THREAD, thread, False, None)
    frames = stack_from(innermost)[::-1]
    frame, direct = _outermost(frames)
    if frame is None or any(each.f_code.co_name in _CALLBACK_RUNNERS for each in frames):
        return ANONYMOUS
    outer = frames[: frames.index(frame)]
    if any(package_of(each) == "aiocomm" for each in (*outer, frame)):
        return ANONYMOUS
    function = frame.f_code.co_qualname
    job = next((each.f_locals.get("self") for each in outer if each.f_code is _compat.POOL_JOB), None)
    if job is not None:
        return _callers.get(job.future) or _of_job(job, thread, frame, direct)
    if outer and all(package_of(each) == "threading" for each in outer):
        return _callers.get(thread) or _remember(thread, function, thread, direct, _age_of(thread))
    return _of_function(function)


def _of_job(job: Any, thread: threading.Thread, frame: FrameType, direct: bool) -> Caller:
    function, args, keywords = getattr(job, "task", None) or (job.fn, job.args, job.kwargs)  # `task` in 3.14
    if isinstance(function, functools.partial):  # as `asyncio.to_thread` makes
        args, keywords = (*function.args, *args), function.keywords | keywords
    values = [frame.f_code.co_firstlineno, *args, *keywords.values()]
    plain = [each for each in values if _is_plain(each)][:_MOST_LABELS]
    age = None if thread in _used_threads else _age_of(thread)
    _used_threads.add(thread)
    labels = tuple(printable(str(each), 100) for each in plain)
    key = tuple(each for each in plain if not isinstance(each, float))
    return _remember(job.future, frame.f_code.co_qualname, thread, direct, age, labels=labels, key=key)


def _is_plain(value: Any) -> bool:
    return type(value) in (str, float) or (type(value) is int and value.bit_length() <= 64)


def _remember(
    runner: _Runner, function: str, thread: threading.Thread, direct: bool, age: int | None, **more: Any
) -> Caller:
    caller = Caller(function, weakref.ref(runner), thread.ident, None, direct, age, **more)
    return _callers.setdefault(runner, caller)


@functools.lru_cache(maxsize=1024)
def _of_function(function: str) -> Caller:
    return Caller(function)


def _age_of(thread: threading.Thread) -> int:
    if thread not in _thread_ages:
        for each in (*threading.enumerate(), thread):  # in the order that they were started
            _thread_ages.setdefault(each, next(_next_age))
    return _thread_ages[thread]
