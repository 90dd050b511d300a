"""Event loops on daemon threads.

uvloop takes the GIL afresh for each event, which crashes the process once the interpreter has gone. So the
thread is put to sleep for good just before that.
"""

from __future__ import annotations

import asyncio
import atexit
import os
import threading

_PARKING_SECONDS = 1.0


class _Parker:
    """Acts when it is dropped."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._pid = os.getpid()

    def __del__(self) -> None:
        if self._pid == os.getpid():
            parked = threading.Event()
            self._loop.call_soon_threadsafe(_park, parked)
            parked.wait(_PARKING_SECONDS)


def _park(parked: threading.Event) -> None:
    parked.set()
    threading.Event().wait()


def start_loop(thread_name: str) -> asyncio.AbstractEventLoop:
    """A loop that runs until the last `atexit` function has returned."""
    import uvloop

    loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name=thread_name, daemon=True).start()
    # Functions registered earlier run later, and may need the loop. Arguments are dropped after them all.
    atexit.register(id, _Parker(loop))
    return loop
