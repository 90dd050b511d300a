"""One run of an operation, from the caller's stream to the end of its last kernel."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from aiocomm.backends.protocol import Operation

if TYPE_CHECKING:
    import _cuda


class CudaJob(msgspec.Struct, eq=False):
    device: _cuda.Device
    #: Stands for the end once `launched`. Until then it may be the event of the first mark.
    event: int
    #: Whose streams the arrays are ready on: a library's current one, or one that an array names.
    origins: list[_cuda.Origin]
    #: How far those streams had come at the call.
    marks: list[_cuda.Mark]
    #: From `start` until the end. It holds the arrays.
    operation: Operation | None = None
    #: Takes the arrays back from its lane. None until it has been started on one.
    withdraw: Callable[[CudaJob], None] | None = None
    #: For a receive from this rank itself, the send.
    partner: CudaJob | None = None
    #: For a send that starts again. It has the caller's streams.
    first_run: CudaJob | None = None
    launched: bool = False
    #: Set at the launch, if `block_current_stream` is waiting for that.
    waiter: threading.Event | None = None
    #: The caller has taken the arrays back.
    withdrawn: bool = False
    #: The watchdog has seen that it ended.
    cleared: bool = False
    #: Its share of the lane's limit on launches in flight.
    weight: int = 0

    def set_launched(self) -> None:
        self.launched = True
        if self.waiter is not None:
            self.waiter.set()

    def __del__(self) -> None:
        # Not at the end of the run: a job may never start, or still be looked at by another thread.
        spare = self.device.spare_events
        spare.append(self.event)
        for event, _, _ in self.marks:
            if event != self.event:
                spare.append(event)
