"""Sees jobs end, on the event loop. It runs only while a launched job is pending."""

from __future__ import annotations

import asyncio
import time

import _cuda
from aiocomm.backends.cuda.lane import Lane
from aiocomm.backends.protocol import BackendContext
from aiocomm.runtime import monitor

#: It looks at every turn of the loop for this long after a launch or an end. Then it sleeps for
#: a hundredth of the wait so far, within these bounds: the loops' timers are no finer than 1 ms.
EAGER_SECONDS = 0.01
SLEEP_SECONDS = (0.001, 0.01)

_ENDS_IN_ONE_TURN = 64


class Poller:
    """A chain of callbacks rather than a task, which would cost more to start than a launch does."""

    def __init__(self, context: BackendContext, device: _cuda.Device) -> None:
        #: The lanes that have jobs.
        self.busy: dict[Lane, None] = {}
        self._context, self._device, self._loop = context, device, context.loop
        self._due = False
        self._timer: asyncio.TimerHandle | None = None
        self._news = False
        self._since = 0.0

    def wake(self) -> None:
        self._news = True
        if not self._due:
            self._due = True
            self._loop.call_soon(self._turn)

    def wake_from_thread(self) -> None:
        monitor.notify(self._loop, self._woken)

    def poll(self, limit: float) -> bool:
        """Report up to `limit` jobs that have ended. Says whether a launched one is left."""
        context, query, waiting = self._context, self._device.query, False
        for lane in list(self.busy):
            jobs = lane.jobs
            while jobs and (job := jobs[0]).launched:
                status = query(job.event)
                if status == _cuda.PENDING or limit <= 0:
                    waiting = True
                    break
                # After the query, because the event of an aborted kernel looks like success.
                if context.broken or lane.mover.halted:
                    return False
                operation = job.operation
                assert operation is not None
                if status:
                    context.fail(operation, error_text(self._device, status))
                    return False
                jobs.popleft()
                lane.load -= job.weight
                job.operation = job.partner = None
                self._news = True
                limit -= 1
                context.succeed(operation)
            if not jobs:
                self.busy.pop(lane, None)
        return waiting

    def stop(self) -> None:
        self.busy.clear()
        self._cancel_timer()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _woken(self) -> None:
        self._news = True
        if not self._due:
            self._turn()

    def _turn(self) -> None:
        self._due = False
        self._cancel_timer()
        if not self.poll(_ENDS_IN_ONE_TURN) or self._due:
            return
        now = time.monotonic()
        if self._news:
            self._news, self._since = False, now
        waited = now - self._since
        if waited < EAGER_SECONDS:
            self._due = True
            self._loop.call_soon(self._turn)
        else:
            shortest, longest = SLEEP_SECONDS
            self._timer = self._loop.call_later(min(max(waited / 100, shortest), longest), self._turn)


def error_text(device: _cuda.Device, status: int) -> str:
    try:
        device.check(status)
    except RuntimeError as error:
        return f"{error} (any earlier kernel on GPU {device.index} may be the cause)"
    return f"CUDA error {status}"
