"""Ends ranks gently: a signal that they can handle first, and SIGKILL only if they stay."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Callable, Collection

from aiocomm._cli.launch.ranks import RankProcess
from aiocomm._diagnostics import name_ranks


class Shutdown:
    """Ends whatever is in `live`, which its owner keeps up to date."""

    def __init__(self, live: Collection[RankProcess], timeout: float, say: Callable[[str], None]) -> None:
        self._live, self._timeout, self._say = live, timeout, say
        self._timer: asyncio.TimerHandle | None = None
        #: The ranks have been told to end, so how they end is no longer their own doing.
        self.signalled = False

    @property
    def begun(self) -> bool:
        return self._timer is not None

    def after(self, grace: float) -> None:
        """Send SIGTERM to the ranks that have not ended by themselves in `grace` seconds."""
        if not self.begun:
            self._schedule(grace, self._terminate)

    def now(self, number: int) -> None:
        """Send the signal `number`, or SIGKILL if the ranks have had a signal already."""
        if self.signalled:
            self._kill()
            return
        self.signalled = True
        for process in self._live:
            process.signal_group(number)
            process.signal_group(signal.SIGCONT)  # A stopped process handles nothing.
        self._schedule(self._timeout, self._kill)

    def _terminate(self) -> None:
        self._announce("SIGTERM")
        self.now(signal.SIGTERM)

    def _kill(self) -> None:
        self._announce("SIGKILL")
        for process in self._live:
            process.signal_group(signal.SIGKILL)

    def _announce(self, name: str) -> None:
        if ranks := sorted(process.rank for process in self._live):
            self._say(f"sending {name} to {name_ranks(ranks)}")

    def _schedule(self, delay: float, step: Callable[[], None]) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay, step)
