"""Polling briefly before sleeping, since waking a thread takes longer than a whole request."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

#: How long requests may follow each other before the loop gets a turn.
SLICE = 500e-6
_PATIENCE = 60e-6
_LONGEST_REST = 1024

Events = list[tuple[int, int]]


class Spinner:
    """Rests for ever more calls while spinning does not pay, as across a network or on a busy host."""

    __slots__ = ("_next_rest", "_poll", "_rest")

    def __init__(self, poll: Callable[[], Events]) -> None:
        self._poll = poll
        self._rest = self._next_rest = 0

    def spin(self) -> Events:
        if self._rest:
            self._rest -= 1
            return []
        deadline = time.monotonic() + _PATIENCE
        events = self._poll()
        while not events:
            os.sched_yield()  # The other end may be waiting for this very core.
            # On a busy host the reply is there by now, but sleeping would have brought it sooner.
            if time.monotonic() > deadline:
                self._rest = self._next_rest
                self._next_rest = min(2 * self._next_rest + 1, _LONGEST_REST)
                return events
            events = self._poll()
        self._next_rest = self._next_rest * 7 // 8
        return events
