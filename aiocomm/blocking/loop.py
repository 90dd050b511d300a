"""The thread that runs the event loop of all of a process's blocking groups, and the ways onto it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

from aiocomm._compat import Lock
from aiocomm._group.callers import as_handler
from aiocomm._group.handlers import name_of
from aiocomm._group.joining import BLOCKING_LOOPS
from aiocomm._runtime import forking, shutdown
from aiocomm._runtime.daemon import start_loop
from aiocomm.blocking import threads

T = TypeVar("T")
Args = TypeVarTuple("Args")

_EXIT_SECONDS = 1.0


def closed_gate() -> threading.Lock:
    """For the loop to open. Ctrl-C in a wait on an event or condition can leave the loop locked out of it."""
    gate = threading.Lock()
    gate.acquire()
    return gate


class LoopThread:
    """It sleeps when idle, and lasts as long as the process."""

    def __init__(self) -> None:
        self.loop = start_loop("aiocomm-blocking")
        BLOCKING_LOOPS.add(self.loop)
        #: For futures that cannot be ended with an engine's lock held.
        self.endings = threads.Line()
        self._pid = forking.pid
        shutdown.register(self._let_groups_leave)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, where the thread does not exist."""
        return self._pid != forking.pid

    def check_process(self) -> None:
        if self._pid != forking.pid:
            raise RuntimeError("a group cannot be used in a forked child: join another one there")

    def post(self, function: Callable[[*Args], object], *args: *Args) -> None:
        """Call `function` on the loop. One thread's calls keep their order."""
        self.check_process()
        self.loop.call_soon_threadsafe(function, *args)

    def call(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """The same, and wait for its result."""
        if asyncio._get_running_loop() is self.loop:  # from a finalizer
            return function(*args)
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        ended = closed_gate()
        outcome.add_done_callback(lambda _: ended.release())
        self.post(threads.capture, outcome, function, *args)
        ended.acquire()
        return outcome.result()

    def _let_groups_leave(self) -> None:
        """At exit, unclosed groups have just asked the loop to drop their arrays."""
        if not self.inherited:
            passed = threading.Event()
            self.post(passed.set)
            passed.wait(_EXIT_SECONDS)


def off_loop(handler: Callable[[Any], Any]) -> Callable[[Any], Coroutine[Any, Any, Any]]:
    """A coroutine function that runs `handler` on a thread of its own, where it may block."""
    if not callable(handler):
        raise TypeError(f"expected a function, not {handler!r}: pass it without calling it")

    async def run(argument: object) -> Any:
        name = getattr(handler, "__qualname__", type(handler).__qualname__)
        # A closing group knows its handlers' calls by their context.
        call = partial(contextvars.copy_context().run, _call_handler, handler, argument)
        return await asyncio.wrap_future(threads.submit(as_handler(name, call)))

    run.__qualname__ = name_of(handler)
    return run


def _call_handler(handler: Callable[[Any], Any], argument: object) -> Any:
    try:
        result = handler(argument)
        return asyncio.run(_awaited(result)) if inspect.isawaitable(result) else result
    except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
        raise RuntimeError(
            f'a handler raised {error!r}, which ends only its thread: error_mode="exit" ends the process'
        ) from error


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable


# The last is this process's. Finalizing a parent's would unregister sockets from the epoll set we share.
_threads: list[LoopThread] = []
_starting = Lock()


def loop_thread() -> LoopThread:
    with _starting:
        if not _threads or _threads[-1].inherited:
            _threads.append(LoopThread())
        return _threads[-1]


def _renew_lock() -> None:
    global _starting
    _starting = Lock()


os.register_at_fork(after_in_child=_renew_lock)
