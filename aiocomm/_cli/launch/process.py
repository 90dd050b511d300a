"""The processes of a host's ranks: starting, signalling and ending them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from aiocomm._cli.launch.output import Output
from aiocomm._diagnostics import name_ranks
from aiocomm._runtime.lifeline import kill_on_hangup

#: Time for a rank's children to tidy up after it, as multiprocessing's resource tracker does.
ORPHAN_SECONDS = 1.0


class RankProcess:
    """A running rank. It leads a process group, so signals reach its children too."""

    def __init__(
        self, rank: int, worker: str, command: Sequence[str], variables: Mapping[str, str], output: Output
    ) -> None:
        #: The rank that it was started as, and the one that it has now.
        self.first_rank = self.rank = rank
        #: How the ranks and launchers of the job refer to this process.
        self.worker = worker
        self._output = output
        self._terminated: list[int] = []
        with contextlib.ExitStack() as ours:
            stdout, stderr = (output.pipe_to(target, worker, _prefix(rank)) for target in (1, 2))
            lifeline, self._lifeline = os.pipe()
            for descriptor in (stdout, stderr, lifeline):
                ours.callback(os.close, descriptor)
            self._process = subprocess.Popen(
                command,
                env=variables,
                stdin=None if rank == 0 else subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[lifeline],
                process_group=0,
            )
            self.pid = self._process_group = self._process.pid
            kill_on_hangup(lifeline, self.pid)

    async def renumber(self, rank: int) -> None:
        """Return once all that it prints from now on will have `rank` in front."""
        if rank != self.rank:
            self.rank = rank
            await asyncio.wrap_future(self._output.set_prefix(self.worker, _prefix(rank)))

    def signal_group(self, number: int) -> None:
        """Signal the rank and its children, as a terminal would."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process_group, number)

    def terminate(self) -> None:
        """Send SIGTERM to the rank, and through any wrappers to its Python program.

        That program needs its own children, such as a DataLoader's workers, to finish its step.
        """
        group = [entry for entry in process_table() if entry.process_group == self._process_group]
        self._terminated = [self.pid]
        for pid in self._terminated:
            if not _is_python(pid):
                self._terminated += (entry.pid for entry in group if entry.parent == pid)
        for pid in self._terminated:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGTERM)

    def reaped(self, status: int) -> bool:
        """Note the end of `pid`. False if it was a wrapper, whose program is still ending and is `pid` now.

        The children of a rank that failed or was terminated go now; others, when the job ends.
        """
        self._process.returncode = status
        for pid in self._terminated:
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                self.pid = pid
                return False
        if status != 0 or self._terminated:
            self.signal_group(signal.SIGTERM)
            asyncio.get_running_loop().call_later(ORPHAN_SECONDS, os.close, self._lifeline)
        return True


def _prefix(rank: int) -> str:
    return f"[{rank}] "


def _is_python(pid: int) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")
    except OSError:
        return False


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

    def call_off(self) -> None:
        """Undo `after`, unless its time has come."""
        if self._timer is not None and not self.signalled:
            self._timer.cancel()
            self._timer = None

    def now(self, number: int) -> None:
        """Send the signal `number`, or SIGKILL if the ranks have had a signal already."""
        if self.signalled:
            self._kill()
            return
        self.signalled = True
        for process in self._live:
            if number == signal.SIGTERM:
                process.terminate()
            else:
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


class ProcessEntry(NamedTuple):
    pid: int
    parent: int
    process_group: int


def process_table() -> Iterator[ProcessEntry]:
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            # The name comes before the last bracket, and may itself hold spaces and brackets.
            _state, parent, group, *_ = (path / "stat").read_bytes().rpartition(b")")[2].split()
            yield ProcessEntry(int(path.name), int(parent), int(group))


def ended_children() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def shell_status(status: int) -> int:
    """A return code as a shell reports it: 128 plus the number of a fatal signal."""
    return status if status >= 0 else 128 - status


def describe(status: int) -> str:
    """What a return code says of a process, as the end of a sentence."""
    if status >= 0:
        return f"exited with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
