"""One run of an operation, from the caller's stream to the end of its last kernel."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from aiocomm.backends.protocol import Operation

if TYPE_CHECKING:
    import _cuda
    from aiocomm.backends.cuda.lane import Lane


class Job:
    #: From `start` until the end. It holds the arrays.
    operation: Operation | None = None
    lane: Lane | None = None
    #: For a receive from this rank itself, the send.
    partner: Job | None = None
    #: Whether `event` now stands for the end.
    launched = False
    #: Set at the launch, if `block_current_stream` is waiting for that.
    waiter: threading.Event | None = None
    #: The caller has taken the arrays back.
    withdrawn = False
    #: The watchdog has seen that it ended.
    cleared = False
    #: Its share of the lane's limit on launches in flight.
    weight = 0

    def __init__(self, device: _cuda.Device, origins: list[str | int]) -> None:
        self._spare_events = device.spare_events
        #: Whose streams the arrays are ready on: a library's current one, or one that an array names.
        self.origins = origins
        #: Those streams at the call, each with what keeps it alive.
        self.callers: list[tuple[int, object]] = []
        #: The events recorded on them. The first is `event`, which is used again for the end.
        self.ready: list[int] = []
        self._events: list[int] = []  # first, as `__del__` runs even if the next line raises
        self.event = device.new_event()
        self._events.append(self.event)

    def follow_callers(self, device: _cuda.Device) -> None:
        """Note what the caller's streams have been given so far."""
        for origin in self.origins:
            caller = stream_of(origin, device)
            stream = caller[0]
            if stream and device.is_capturing(stream):
                raise ValueError(
                    "the current CUDA stream is capturing a graph, and a captured operation could not "
                    "be watched for completion or failure: communicate outside the capture"
                )
            if self.ready:
                self._events.append(device.new_event())
            event = self._events[-1]
            device.record(event, stream)
            self.ready.append(event)
            self.callers.append(caller)

    def take_over(self, earlier: Job) -> None:
        """Also follow what an earlier `prepare` of the operation noted."""
        self.ready += earlier.ready
        self.callers += earlier.callers
        self._events += earlier._events
        earlier._events = []

    def __del__(self) -> None:
        # Not at the end of the run: a job may never start, or still be looked at by another thread.
        self._spare_events += self._events


def stream_of(origin: str | int, device: _cuda.Device) -> tuple[int, object]:
    return device.current_stream(origin) if isinstance(origin, str) else (origin, None)
