"""A group's states, and the loop, thread and process that it belongs to."""

from __future__ import annotations

import asyncio
import enum
import threading

from aiocomm._runtime import forking
from aiocomm._runtime.states import Machine


class GroupState(Machine):
    """Which calls a generation takes."""

    OPEN = enum.auto()
    #: `admit()` is replacing it, so none.
    CHANGING = enum.auto()
    #: Only those of running handlers.
    CLOSING = enum.auto()
    CLOSED = enum.auto()


GroupState.allow(OPEN="CHANGING CLOSING CLOSED", CHANGING="CLOSING CLOSED", CLOSING="CHANGING CLOSED")


class Health(Machine):
    """How far a generation has come on the way from a failure to its handlers."""

    #: Also once the cause is known, while a collective may still finish.
    RUNNING = enum.auto()
    #: No array is touched any more, and the report is awaited.
    STOPPED = enum.auto()
    #: The error is final, and pending work is being failed with it.
    FAILING = enum.auto()
    SETTLED = enum.auto()


Health.allow(RUNNING="STOPPED", STOPPED="FAILING", FAILING="SETTLED")


class LoopAffinity:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self.pid = forking.pid

    @property
    def in_this_process(self) -> bool:
        return forking.pid == self.pid

    def check(self) -> None:
        """Raise RuntimeError unless the caller is on that thread. The loop need not be running."""
        if not self.in_this_process:
            raise RuntimeError("a group cannot be used in a forked child: join another one there")
        running = asyncio._get_running_loop()
        if threading.get_ident() != self.thread or running not in (None, self.loop) or self.loop.is_closed():
            raise RuntimeError(
                "a group belongs to the event loop that joined it: from another thread, use "
                "asyncio.run_coroutine_threadsafe or aiocomm.blocking"
            )
