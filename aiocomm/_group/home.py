"""The loop, thread and process that a group belongs to."""

from __future__ import annotations

import asyncio
import threading

from aiocomm._runtime import forking


class Home:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self.pid = forking.pid

    @property
    def in_this_process(self) -> bool:
        return forking.pid == self.pid

    def check(self) -> None:
        """Raise RuntimeError unless the caller is at home. The loop need not be running at the moment."""
        if not self.in_this_process:
            raise RuntimeError("a group cannot be used in a forked child: join another one there")
        running = asyncio._get_running_loop()
        if threading.get_ident() != self.thread or running not in (None, self.loop) or self.loop.is_closed():
            raise RuntimeError(
                "a group belongs to the event loop that joined it: from another thread, use "
                "asyncio.run_coroutine_threadsafe or aiocomm.blocking"
            )
