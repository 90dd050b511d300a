"""Runs the `aiocomm` command for real, and watches what it prints and starts."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap

import psutil

AIOCOMM = [sys.executable, "-m", "aiocomm"]
PRELUDE = """\
import os, signal, subprocess, sys, time
rank = int(os.environ.get("RANK", -1))
def ready(*pids):
    print("ready", rank, os.getpid(), *pids, flush=True)
def forever():
    while True:
        time.sleep(0.01)
"""


def script(directory, body):
    """A file that holds `body`, after a few names that most tests want."""
    path = directory / "script.py"
    path.write_text(PRELUDE + textwrap.dedent(body))
    return path


def environment(directory, **variables):
    """Ours, without any launcher's settings, and with the record of jobs in `directory`."""
    kept = {k: v for k, v in os.environ.items() if not re.match("AIOCOMM_|OMP_|PYTHONUNBUFFERED", k)}
    return {**kept, "TMPDIR": str(directory), **variables}


class Launch(subprocess.Popen):
    """A command under way. Leaving its block kills it, so a failed test leaves nothing."""

    def __init__(self, command, **options):
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        super().__init__(list(map(str, command)), bufsize=0, start_new_session=True, **defaults | options)
        self.started = []

    def __exit__(self, *details):
        self.kill()
        super().__exit__(*details)

    def line_with(self, text):
        for line in self.stdout:
            if text.encode() in line:
                return line.decode()
        raise AssertionError(f"no {text!r} in the output; stderr: {self.finish().err}")

    def ranks(self, count):
        """Wait for `count` calls of `ready`, and give those processes by rank."""
        found = {}
        for _ in range(count):
            rank, *pids = map(int, self.line_with("ready ").split("ready ")[1].split())
            found[rank] = psutil.Process(pids[0])
            self.started += map(psutil.Process, pids)
        return found

    def finish(self, stdin=None):
        out, err = self.communicate(stdin, timeout=60)
        self.out, self.err = ((data or b"").decode(errors="replace") for data in (out, err))
        return self

    def survivors(self):
        """The processes named to `ready` that are still running."""
        alive = []
        for process in self.started:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive
