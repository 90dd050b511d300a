"""The launcher's own two processes, which make sure that no process outlives the job.

The command that the user started stays in front and only passes signals on. A forked supervisor
does the work. Each adopts the orphans below it, and whichever outlives the other kills them all.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import math
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Set
from typing import NoReturn

from aiocomm._cli import jobs
from aiocomm._cli.launch.job import LocalJob
from aiocomm._cli.launch.output import Output
from aiocomm._cli.launch.process import ORPHAN_SECONDS, describe, process_table, shell_status
from aiocomm._cli.launch.rendezvous import JobFailure, LaunchOptions, meet
from aiocomm._errors import Error

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT)
_PR_SET_CHILD_SUBREAPER = 36
# A process stuck in a driver can outlast even SIGKILL.
_SWEEP_SECONDS = 30.0


def relayed_signals() -> list[signal.Signals]:
    """The signals that the front passes on. They are blocked when the supervisor starts."""
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [each for each in ENDING_SIGNALS + _OTHER_SIGNALS if not (under_nohup and each is signal.SIGHUP)]


def guarded(supervise: Callable[[int], int]) -> int:
    """Call `supervise` in a child, with a descriptor that reaches its end if this process dies."""
    bystanders = set(_children())  # A shell that execs us leaves us its own, such as `>(tee log)`.
    signals = relayed_signals()
    # Were a standard stream closed, one of our pipes would take its number.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    watched, held = os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    _adopt_orphans()
    supervisor = os.fork()
    if supervisor == 0:
        os.close(held)
        _become_supervisor(supervise, watched)
    os.close(watched)

    def relay(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(supervisor, number)
        if number == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)

    for number in signals:
        signal.signal(number, relay)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    status = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    if status < 0:
        sweep(bystanders)
        print(f"aiocomm run: the supervising process {describe(status)}", file=sys.stderr)
    return shell_status(status)


def _become_supervisor(supervise: Callable[[int], int], front: int) -> NoReturn:
    status = 1
    try:
        # Out of the terminal's reach, Ctrl-C arrives once: through the front.
        os.setsid()
        _adopt_orphans()
        try:
            status = supervise(front)
        finally:
            sweep()
    except (Error, OSError) as error:
        print(f"aiocomm run: {error}", file=sys.stderr, flush=True)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def sweep(bystanders: Set[int] = frozenset(), patience: float = 0.0) -> None:
    """Reap every descendant, and kill those that outstay `patience` seconds.

    A dead child's children become ours, and go in the next round.
    """
    began = time.monotonic()
    while (children := set(_children()) - bystanders) and time.monotonic() < began + _SWEEP_SECONDS:
        for pid in children:
            if not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() >= began + patience:
                with contextlib.suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _children() -> Iterator[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return
    yield from (entry.pid for entry in process_table() if entry.parent == os.getpid())


#: Wrappers such as `timeout` and `uv run` deliver one signal twice, within this time.
_ECHO_SECONDS = 0.1
_NOTICE_SECONDS = 2.0


def supervise(options: LaunchOptions, front: int) -> int:
    """Run this host's part of the job. `front` becomes readable if the user's command is killed."""
    # Each rank costs a few descriptors here, and ranks that inherit the limit have use for it too.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # asyncio's own loop, because uvloop keeps SIGCHLD to itself.
    loop = asyncio.new_event_loop()
    return loop.run_until_complete(_Supervisor(options, front, loop).run())


class _Supervisor:
    def __init__(self, options: LaunchOptions, front: int, loop: asyncio.AbstractEventLoop) -> None:
        self._options, self._front, self._loop = options, front, loop
        self._output = Output(lambda error: loop.call_soon_threadsafe(self._on_broken_output, error))
        self._job: LocalJob | None = None
        self._last_signal = -math.inf
        #: What an interruption cancels when no ranks are running, and the status that it then gives.
        self._waiting: asyncio.Future[int] | asyncio.Future[None] | None = None
        self._status = 0

    async def run(self) -> int:
        signals = relayed_signals()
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
            sweep(patience=ORPHAN_SECONDS)
            self._waiting = copying = asyncio.wrap_future(self._output.finish())
            # A pager may be in no hurry, but a launcher that was told to end must.
            await asyncio.wait([copying], timeout=self._options.grace + 1 if self._status else None)
        return status or self._status

    async def _run_job(self) -> int:
        options = self._options
        wanted = f"at least {options.hosts.least}" if options.hosts.elastic else f"all {options.hosts}"
        waiting_for = f"waiting for {wanted} hosts to meet at {options.host} port {options.port}"
        notice = self._loop.call_later(
            _NOTICE_SECONDS if options.several_hosts else math.inf, self._output.say, waiting_for
        )
        async with meet(options) as context:
            notice.cancel()
            if context.assignment.late:
                self._output.say(f"joining the running job as host {context.hosts.node}")
            address, size = context.address.url, context.assignment.world_size
            record = jobs.JobRecord(
                os.getppid(), address, context.token or None, size, options.program, time.time()
            )
            with contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(jobs.registered(record))
                except OSError as error:
                    self._output.say(f"`aiocomm status` will not find this job: {error}")
                self._job, self._waiting = LocalJob(context, self._output), None
                try:
                    return await self._job.run()
                finally:
                    self._job = None

    def _on_signal(self, number: signal.Signals) -> None:
        if number in ENDING_SIGNALS:
            previous, self._last_signal = self._last_signal, time.monotonic()
            if self._last_signal - previous > _ECHO_SECONDS:
                self._interrupt(number, JobFailure(128 + number, f"the launcher received {number.name}"))
        elif self._job is not None:
            self._job.signal(number, children=number in (signal.SIGTSTP, signal.SIGCONT))

    def _on_front_killed(self) -> None:
        self._loop.remove_reader(self._front)
        self._interrupt(signal.SIGKILL, JobFailure(128 + signal.SIGKILL, "the launcher was killed"))

    def _on_broken_output(self, error: OSError) -> None:
        if not self._status:
            status = 128 + signal.SIGPIPE if isinstance(error, BrokenPipeError) else 1
            self._interrupt(signal.SIGTERM, JobFailure(status, f"cannot write the output: {error.strerror}"))

    def _interrupt(self, number: int, failure: JobFailure) -> None:
        self._status = self._status or failure.status
        if self._job is not None:
            self._job.interrupt(number, failure)
        elif self._waiting is not None:
            self._waiting.cancel()
