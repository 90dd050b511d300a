"""The supervising process from start to end: its signals, its output and its record of the job."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import resource
import signal
import time

from aiocomm._cli import jobs
from aiocomm._cli.launch import guard
from aiocomm._cli.launch.hosts import Failure
from aiocomm._cli.launch.job import LocalJob
from aiocomm._cli.launch.meeting import meet
from aiocomm._cli.launch.output import Output
from aiocomm._cli.launch.plan import Plan
from aiocomm._cli.launch.ranks import ORPHAN_SECONDS

#: Wrappers such as `timeout` and `uv run` deliver one signal twice, within this time.
_ECHO_SECONDS = 0.1
_NOTICE_SECONDS = 2.0


def supervise(plan: Plan, front: int) -> int:
    """Run this host's part of the job. `front` becomes readable if the user's command is killed."""
    # Each rank costs a few descriptors here, and ranks that inherit the limit have use for it too.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # asyncio's own loop, because uvloop keeps SIGCHLD to itself.
    loop = asyncio.new_event_loop()
    return loop.run_until_complete(_Supervisor(plan, front, loop).run())


class _Supervisor:
    def __init__(self, plan: Plan, front: int, loop: asyncio.AbstractEventLoop) -> None:
        self._plan, self._front, self._loop = plan, front, loop
        self._output = Output(lambda error: loop.call_soon_threadsafe(self._on_broken_output, error))
        self._job: LocalJob | None = None
        self._last_signal = -math.inf
        #: What an interruption cancels when no ranks are running, and the status that it then gives.
        self._waiting: asyncio.Future[int] | asyncio.Future[None] | None = None
        self._status = 0

    async def run(self) -> int:
        signals = guard.relayed_signals()
        for number in signals:
            self._loop.add_signal_handler(number, self._on_signal, number)
        self._loop.add_reader(self._front, self._on_front_killed)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
        status = None
        try:
            with contextlib.suppress(asyncio.CancelledError):
                self._waiting = running = asyncio.ensure_future(self._run_job())
                status = await running
        finally:
            self._loop.remove_signal_handler(signal.SIGCHLD)
            guard.sweep(patience=ORPHAN_SECONDS)
            self._waiting = copying = asyncio.wrap_future(self._output.finish())
            # A pager may be in no hurry, but a launcher that was told to end must.
            await asyncio.wait([copying], timeout=self._plan.grace + 1 if self._status else None)
        return status or self._status

    async def _run_job(self) -> int:
        plan = self._plan
        waiting_for = f"waiting for all {plan.hosts} hosts to meet at {plan.host} port {plan.port}"
        notice = self._loop.call_later(
            _NOTICE_SECONDS if plan.hosts > 1 else math.inf, self._output.say, waiting_for
        )
        async with meet(plan) as meeting:
            notice.cancel()
            address, size = meeting.address.url, meeting.share.world_size
            record = jobs.Job(os.getppid(), address, meeting.token or None, size, plan.program, time.time())
            with contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(jobs.registered(record))
                except OSError as error:
                    self._output.say(f"`aiocomm status` will not find this job: {error}")
                self._job, self._waiting = LocalJob(meeting, self._output), None
                try:
                    return await self._job.run()
                finally:
                    self._job = None

    def _on_signal(self, number: signal.Signals) -> None:
        if number in guard.ENDING_SIGNALS:
            previous, self._last_signal = self._last_signal, time.monotonic()
            if self._last_signal - previous > _ECHO_SECONDS:
                self._interrupt(number, Failure(128 + number, f"the launcher received {number.name}"))
        elif self._job is None:
            pass
        elif number in (signal.SIGTSTP, signal.SIGCONT):
            self._job.signal(number, children=True)
        else:
            self._job.signal(number, children=False)

    def _on_front_killed(self) -> None:
        self._loop.remove_reader(self._front)
        self._interrupt(signal.SIGKILL, Failure(128 + signal.SIGKILL, "the launcher was killed"))

    def _on_broken_output(self, error: OSError) -> None:
        if not self._status:
            status = 128 + signal.SIGPIPE if isinstance(error, BrokenPipeError) else 1
            self._interrupt(signal.SIGTERM, Failure(status, f"cannot write the output: {error.strerror}"))

    def _interrupt(self, number: int, failure: Failure) -> None:
        self._status = self._status or failure.status
        if self._job is not None:
            self._job.interrupt(number, failure)
        elif self._waiting is not None:
            self._waiting.cancel()
