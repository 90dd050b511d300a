"""What a rank has done and how long it has waited: totals since joining, and its pace of late.

Operations are counted under the engine's lock. Any thread may read, without it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from aiocomm._diagnostics.evidence import Pace, direction_of
from aiocomm._diagnostics.recorder import LONG_PAUSE, Entry, Recorder

#: The waiting of an operation that is over within this many seconds is not worth the time to count it.
NOTICEABLE = 250e-6
#: How many seconds a pace looks back, if the recorder does.
_WINDOW = 30.0
#: A straggler shows in waits of at least this many seconds, leaving out the longest few as accidents.
_STEADY_WAIT, _ACCIDENTS = 1e-3, 2


@dataclass(slots=True)  # the interpreter sets slots faster than a Struct's fields
class OperationTotals:
    """Of one method. The communicator adds to the first three itself, as a call would double their cost."""

    count: int = 0
    bytes: int = 0
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    _waited_until: float = 0.0
    _waiting_shown: float = 0.0

    def add_waiting(self, entry: Entry) -> None:
        """`entry` has ended. Where several have waited at once, the time counts once."""
        entry.waited = self._new_waiting(entry, entry.ended)
        self.waiting_seconds += entry.waited
        self._waited_until = entry.ended

    def _new_waiting(self, entry: Entry, now: float) -> float:
        return max(0.0, min(_waiting_of(entry, now), now - self._waited_until))

    def to_dict(self, unfinished: Iterable[Entry], now: float) -> dict[str, Any]:
        waiting = self.waiting_seconds
        waiting += max((self._new_waiting(entry, now) for entry in unfinished), default=0.0)
        self._waiting_shown = waiting = max(waiting, self._waiting_shown)  # a counter may never fall
        return {"count": self.count, "bytes": self.bytes, "seconds": self.seconds, "waiting_seconds": waiting}


def _waiting_of(entry: Entry, now: float) -> float:
    """Seconds that it has waited for peers: in pauses of its transfer, and before that to be matched."""
    waited = entry.waited
    if (since := entry.paused_since) and now - since >= LONG_PAUSE:
        waited += now - since
    if entry.tag is not None or not _is_collective(entry):
        waited += (entry.matched or now) - entry.started
    return waited


class Stats:
    """One rank's totals in one group, over all generations."""

    def __init__(self) -> None:
        self.operations: defaultdict[str, OperationTotals] = defaultdict(OperationTotals)
        self.recoveries = self.ranks_lost = self.ranks_joined = 0
        self._joined = monotonic()

    def to_dict(self, recorder: Recorder) -> dict[str, Any]:
        """It includes what the operations under way in `recorder` have waited so far."""
        now, unfinished = monotonic(), defaultdict(list)
        for entry in recorder.pending.copy().values():
            if not entry.ended and now - entry.started >= LONG_PAUSE:
                unfinished[entry.signature.op].append(entry)
        operations = {
            name: self.operations[name].to_dict(unfinished[name], now)
            for name in sorted({*self.operations.copy(), *unfinished})
        }
        return {
            "operations": operations,
            "waiting_seconds": sum((each["waiting_seconds"] for each in operations.values()), 0.0),
            "uptime_seconds": now - self._joined,
            "recoveries": self.recoveries,
            "ranks_lost": self.ranks_lost,
            "ranks_joined": self.ranks_joined,
        }


def pace_of(entries: list[Entry], now: float) -> Pace | None:
    """From what a recorder still has. The waiting is that of the collectives, if there have been any."""
    if not entries:
        return None
    ended = [entry for entry in entries if entry.ended]
    start = max(now - _WINDOW, min(entry.started for entry in ended or entries))
    entries = [entry for entry in entries if (entry.ended or now) > start]
    collectives = [entry for entry in entries if _is_collective(entry)]
    chosen = collectives or entries
    waits = [min(entry.waited, entry.ended - start) for entry in chosen if entry.ended and entry.waited]
    waits.append(min(max((_waiting_of(e, now) for e in chosen if not e.ended), default=0.0), now - start))
    finished = [entry for entry in entries if entry.state == "succeeded"]
    seconds = max(now - start, 1e-9)
    steady = sorted(wait for wait in waits if wait >= _STEADY_WAIT)
    rest = seconds - sum(steady[-_ACCIDENTS:])
    return Pace(
        seconds=seconds,
        operations=len(finished),
        bytes=sum(entry.signature.nbytes for entry in finished),
        waiting=min(sum(waits) / seconds, 1.0),
        steady_waiting=min(sum(steady[:-_ACCIDENTS]) / rest, 1.0) if collectives and rest > 0 else None,
    )


def _is_collective(entry: Entry) -> bool:
    return direction_of(entry.signature.op) == "collective"
