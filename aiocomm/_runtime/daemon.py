"""Event loops on daemon threads.

uvloop takes the GIL afresh for each event, which crashes the process once the interpreter has gone. So the
thread is put to sleep for good just before that.
"""

from __future__ import annotations

import asyncio
import functools
import os
import threading

from aiocomm._compat import Lock
from aiocomm._runtime import shutdown

_PARKING_SECONDS = 1.0


def _park(loop: asyncio.AbstractEventLoop, pid: int) -> None:
    def sleep() -> None:
        parked.set()
        threading.Event().wait()

    if pid == os.getpid():
        parked = threading.Event()
        loop.call_soon_threadsafe(sleep)
        parked.wait(_PARKING_SECONDS)


def start_loop(thread_name: str) -> asyncio.AbstractEventLoop:
    """A loop that runs until the last `atexit` function has returned."""
    import uvloop

    loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name=thread_name, daemon=True).start()
    shutdown.register(functools.partial(_park, loop, os.getpid()), last=True)
    return loop


class DaemonLoop:
    """One such loop for each process. It starts on first use, and sleeps when idle."""

    def __init__(self, thread_name: str) -> None:
        self._thread_name = thread_name
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = Lock()
        self._inherited: list[asyncio.AbstractEventLoop | None] = []
        os.register_at_fork(after_in_child=self._forget_parents_thread)

    def loop(self) -> asyncio.AbstractEventLoop:
        # Finalizers and signal handlers come here too, maybe on a thread that holds the lock.
        if self._loop is not None:
            return self._loop
        with self._starting:
            if self._loop is None:
                self._loop = start_loop(self._thread_name)
            return self._loop

    def _forget_parents_thread(self) -> None:
        # Finalizing the parent's loop here would unregister its sockets from the epoll set we share.
        self._inherited.append(self._loop)
        self._loop, self._starting = None, Lock()
