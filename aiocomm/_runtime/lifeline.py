"""Ties a process group's life to a pipe, so that it cannot outlive a parent that is killed."""

from __future__ import annotations

import fcntl
import os
import signal


def kill_on_hangup(reader: int, process_group: int) -> None:
    """Have the kernel kill `process_group` when the pipe's other end closes."""
    fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(reader, fcntl.F_SETOWN, -process_group)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
