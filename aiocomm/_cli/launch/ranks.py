"""One rank's process, and what it starts."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from aiocomm._cli.launch.output import Output
from aiocomm._runtime.lifeline import kill_on_hangup

#: Time for a rank's children to tidy up after it, as multiprocessing's resource tracker does.
ORPHAN_SECONDS = 1.0


class RankProcess:
    """A running rank. It leads a process group, so signals reach its children too."""

    def __init__(
        self, rank: int, worker: str, command: Sequence[str], variables: Mapping[str, str], output: Output
    ) -> None:
        self.rank = rank
        #: How the ranks and launchers of the job refer to this process.
        self.worker = worker
        with contextlib.ExitStack() as ours:
            stdout, stderr = (output.pipe_to(target, f"[{rank}] ") for target in (1, 2))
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
            self.pid = self._process.pid
            kill_on_hangup(lifeline, self.pid)

    def signal_group(self, number: int) -> None:
        """Signal the rank and its children, as a terminal would."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def reaped(self, status: int) -> None:
        """Note the end of the process. A failed rank's children go now; others, when the job ends."""
        self._process.returncode = status
        if status != 0:
            self.signal_group(signal.SIGTERM)
            asyncio.get_running_loop().call_later(ORPHAN_SECONDS, os.close, self._lifeline)
