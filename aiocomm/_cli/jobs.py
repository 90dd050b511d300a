"""This user's running `aiocomm run` jobs, so that other commands find their address and token.

A job's record counts only while its launcher holds a lock on it, so a crash leaves nothing stale.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec


class Job(msgspec.Struct, frozen=True):
    """One launcher on this host."""

    pid: int
    address: str  # as an init_method: tcp://host:port
    token: str | None
    world_size: int
    program: str  # the script or module, without its arguments
    started: float  # seconds since the epoch

    def __repr__(self) -> str:
        return f"<job {self.pid}: {self.program!r} at {self.address}>"


def _directory() -> Path:
    # Not XDG_RUNTIME_DIR: a batch job and the shell that inspects it would not agree on that.
    path = Path(tempfile.gettempdir(), f"aiocomm-{os.geteuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(f"{path} is not a directory private to you; remove it, or set TMPDIR")
    return path


@contextlib.contextmanager
def registered(job: Job) -> Iterator[None]:
    """List `job` for as long as this block runs."""
    running()  # Clears what crashed launchers left.
    descriptor, draft = tempfile.mkstemp(dir=_directory())
    path = Path(draft).with_suffix(".json")
    with open(descriptor, "wb", buffering=0) as record:
        try:
            fcntl.flock(record, fcntl.LOCK_EX)
            record.write(msgspec.json.encode(job))
            os.rename(draft, path)
            yield
        finally:
            Path(draft).unlink(missing_ok=True)
            path.unlink(missing_ok=True)


def running() -> list[Job]:
    """This user's jobs on this host, oldest first."""
    jobs = []
    for path in _directory().glob("*.json"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as record:
            try:
                fcntl.flock(record, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                jobs.append(msgspec.json.decode(record.read(), type=Job))
            else:
                path.unlink()
    return sorted(jobs, key=lambda job: job.started)
