"""The task that polls CUDA events, and so sees jobs end."""

from __future__ import annotations

import asyncio
import contextvars
import time

import _cuda
from aiocomm._runtime import monitor
from aiocomm.backends.cuda.lane import CudaLane
from aiocomm.backends.protocol import BackendContext

TASK_NAME = "aiocomm-cuda-poller"
#: It looks at every turn of the loop for this long after a launch or an end. Then it sleeps for
#: a hundredth of the wait so far, within these bounds: the loops' timers are no finer than 1 ms.
EAGER_SECONDS = 0.01
SLEEP_SECONDS = (0.001, 0.01)
#: Starting a task costs more than a launch does, so it parks when idle. It ends after one or two of
#: these, so that a program that waits for all its tasks is not kept waiting.
PARKED_SECONDS = 0.25

_ENDS_IN_ONE_TURN = 64


class Poller:
    def __init__(self, context: BackendContext, device: _cuda.Device) -> None:
        #: The lanes that have jobs.
        self.busy: dict[CudaLane, None] = {}
        self._context, self._device, self._loop = context, device, context.loop
        self._task: asyncio.Task[None] | None = None
        self._parked: asyncio.Future[None] | None = None
        self._timer: asyncio.Handle | None = None
        #: Whether callbacks are polling in place of a task that was cancelled.
        self._orphaned = False
        self._stopped = self._news = self._used = self._woken = False
        self._since = 0.0

    def wake(self) -> None:
        """A job has been added or launched."""
        self._news = self._used = self._woken = True
        if not self.busy or self._stopped:
            return
        if self._task is not None:
            self._unpark()
        elif self._orphaned:
            self._loop.call_soon(self._poll_orphans)
        else:
            # Not through the loop's task factory, which may start it inside the caller's call.
            self._task = asyncio.Task(
                self._run(), loop=self._loop, name=TASK_NAME, context=contextvars.Context()
            )
            self._task.add_done_callback(self._task_ended)
            self._loop.call_later(PARKED_SECONDS, self._retire_if_idle, self._task)

    def wake_from_any_thread(self) -> None:
        if asyncio._get_running_loop() is self._loop:
            self.wake()
        else:
            monitor.notify(self._loop, self.wake)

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
                if context.broken or lane.stager.halted:
                    return False
                operation = job.operation
                assert operation is not None
                if status:
                    context.fail(operation, error_text(self._device, status))
                    return False
                jobs.popleft()
                lane.weight_ended += job.weight
                job.operation = job.partner = None
                self._news = True
                limit -= 1
                context.succeed(operation)
            if not jobs:
                self.busy.pop(lane, None)
                if jobs:  # another thread has just started one
                    self.busy[lane] = None
        return waiting

    def stop(self) -> None:
        self.busy.clear()
        self._stopped = True
        if self._task is not None and not self._loop.is_closed():
            self._task.cancel()

    async def stopped(self) -> None:
        if self._task is not None:
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        while True:
            if (pause := self._turn()) == 0:
                await asyncio.sleep(0)
                continue
            self._parked = self._loop.create_future()
            if pause is not None:
                self._timer = self._loop.call_later(pause, self._unpark)
            await self._parked
            if not self.busy:
                return

    def _turn(self) -> float | None:
        """Poll, and give the seconds until the next look, or None if only `wake` calls for one."""
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._woken = False
        if not self.poll(_ENDS_IN_ONE_TURN):
            return 0 if self._woken else None  # reporting one job's end can start another
        now = time.monotonic()
        if self._news:
            self._news, self._since = False, now
        shortest, longest = SLEEP_SECONDS
        waited = now - self._since
        return 0 if waited < EAGER_SECONDS else min(max(waited / 100, shortest), longest)

    def _unpark(self) -> None:
        if self._parked is not None and not self._parked.done():
            self._parked.set_result(None)

    def _retire_if_idle(self, task: asyncio.Task[None]) -> None:
        if task is self._task:
            if not (self._used or self.busy):
                self._unpark()
            self._used = False
            self._loop.call_later(PARKED_SECONDS, self._retire_if_idle, task)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._task = None
        if task.cancelled():
            # A program that cancels every task may go on until none is left, so callbacks see to the rest.
            self._orphaned = True
            self._poll_orphans()
        elif (error := task.exception()) is not None:
            self._context.fail(None, f"polling the GPU failed: {error!r}")
        else:
            self.wake()  # a job may have come as it ended

    def _poll_orphans(self) -> None:
        if (pause := self._turn()) is not None:
            self._timer = self._loop.call_later(pause, self._poll_orphans)
        self._orphaned = bool(self.busy)


def error_text(device: _cuda.Device, status: int) -> str:
    return f"{_cuda.error_text(status)} (any earlier kernel on GPU {device.index} may be the cause)"
