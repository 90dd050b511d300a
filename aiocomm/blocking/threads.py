"""Threads for the user's callbacks and handlers, which may block and so must stay off the loop.

They are daemons, unlike a `ThreadPoolExecutor`'s, so one that is stuck cannot keep the process alive.
"""

from __future__ import annotations

import concurrent.futures
import logging
import os
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from aiocomm._compat import Lock
from aiocomm._runtime import shutdown

T = TypeVar("T")

_log = logging.getLogger("aiocomm")

_IDLE_SECONDS = 10.0
_EXIT_SECONDS = 1.0

Job = Callable[[], object]


class _Pool:
    """Starts a thread whenever none is idle."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._threads = self._unfinished = 0

    def run(self, job: Job) -> None:
        with self._changed:
            self._unfinished += 1
            if self._unfinished > self._threads:
                threading.Thread(target=self._serve, name="aiocomm-callbacks", daemon=True).start()
                self._threads += 1
            self._jobs.put(job)

    def wait(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unfinished, timeout)

    def _serve(self) -> None:
        while True:
            try:
                _run(self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._changed:
                    if self._unfinished < self._threads:
                        self._threads -= 1
                        return
            else:
                with self._changed:
                    self._unfinished -= 1
                    self._changed.notify_all()


class Line:
    """Runs jobs one at a time and in order, so that the collectives they issue keep their order."""

    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._lock = Lock()
        self.busy = False

    def add(self, job: Job) -> None:
        with self._lock:
            self._jobs.append(job)
            served, self.busy = self.busy, True
        if not served:
            _pool.run(self._serve)

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self.busy = False
                    return
            _run(self._jobs.popleft())


_pool = _Pool()
_local = threading.local()


def submit(function: Callable[..., T], *args: object) -> concurrent.futures.Future[T]:
    """Call `function` now, on a thread of its own."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    _pool.run(lambda: capture(outcome, function, *args))
    return outcome


def capture(outcome: concurrent.futures.Future[T], function: Callable[..., T], *args: object) -> None:
    """Give `outcome` what `function` returns or raises."""
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(function(*args))
        except Exception as error:
            outcome.set_exception(error)


def own_line() -> Line:
    """The calling thread's line. Each job has a new one, so it can wait for callbacks that it adds."""
    line: Line | None = getattr(_local, "line", None)
    if line is None:
        line = _local.line = Line()
    return line


def _run(job: Job) -> None:
    _local.line = None
    try:
        job()
    except BaseException:
        _log.exception("a future's callback failed")


def _forget_parents_threads() -> None:
    global _pool
    _pool, _local.line = _Pool(), None


os.register_at_fork(after_in_child=_forget_parents_threads)
# A daemon thread that returns into C++ while the interpreter shuts down aborts the process.
shutdown.register(lambda: _pool.wait(_EXIT_SECONDS))
