"""Watches pending jobs from the monitor thread, since the user's loop may be frozen behind one.

A `.item()` on the result of a stuck collective blocks the loop, so no timer of its own can fire.
"""

from __future__ import annotations

import threading
import time

import _cuda
from aiocomm._runtime import monitor
from aiocomm.backends.cuda.job import CudaJob
from aiocomm.backends.cuda.lane import CudaLane
from aiocomm.backends.cuda.poller import error_text
from aiocomm.backends.protocol import BackendContext

TICK_SECONDS = 0.1
#: A loop that is running gets this long to notice a deadline first.
GRACE_SECONDS = 0.05
#: CUDA counts as stuck if it takes longer than this to say whether a job has ended.
ANSWER_SECONDS = 1.0


class Watchdog:
    def __init__(self, context: BackendContext, device: _cuda.Device, busy: dict[CudaLane, None]) -> None:
        #: While false, whoever adds a job calls `arm`.
        self.armed = False
        self._context, self._device, self._busy = context, device, busy
        self._ticking = False
        self._erring: set[CudaLane] = set()
        self._asking: tuple[CudaJob, float] | None = None

    def arm(self) -> None:
        self.armed = True
        monitor.call(self._keep_ticking)

    def _keep_ticking(self) -> None:
        if not self._ticking:
            self._ticking = True
            monitor.loop().call_later(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._ticking = self.armed = False  # before looking, so that no job slips in between
        lanes = list(self._busy)
        if not lanes or self._context.broken:
            return
        self.armed = True
        self._keep_ticking()
        now = time.monotonic()
        overdue = []
        for lane in lanes:
            jobs = list(lane.jobs)
            self._check_link(lane, jobs)
            overdue += [job for job in jobs if _is_overdue(job, now)]
        if (asking := self._asking) is not None:
            if now - asking[1] > ANSWER_SECONDS:
                self._fail(asking[0], "CUDA does not answer", timed_out=True)
        elif overdue:
            self._asking = overdue[0], now
            threading.Thread(
                target=self._ask, args=(overdue,), name="aiocomm-cuda-query", daemon=True
            ).start()

    def _check_link(self, lane: CudaLane, jobs: list[CudaJob]) -> None:
        try:
            if lane.link is not None:
                lane.link.check()
        except RuntimeError as error:
            # Only the second time: if a peer's death is behind it, that is known by then.
            if lane in self._erring and jobs:
                self._fail(jobs[0], str(error), timed_out=False)
            self._erring.add(lane)

    def _ask(self, overdue: list[CudaJob]) -> None:
        """Work that ended while nobody polled it is healthy. The query may never return."""
        for job in overdue:
            self._asking = job, time.monotonic()
            status = self._device.query(job.event) if job.launched else _cuda.PENDING
            if status == _cuda.PENDING:
                self._fail(job, "it had not ended on the GPU", timed_out=True)
            elif status:
                self._fail(job, error_text(self._device, status), timed_out=False)
            job.cleared = True
        self._asking = None

    def _fail(self, job: CudaJob, reason: str, *, timed_out: bool) -> None:
        if (operation := job.operation) is not None and not self._context.broken:
            self._context.fail(operation, reason, timed_out=timed_out)


def _is_overdue(job: CudaJob, now: float) -> bool:
    operation = job.operation
    if operation is None or job.cleared or job.withdrawn:
        return False
    return now > operation.deadline + GRACE_SECONDS
