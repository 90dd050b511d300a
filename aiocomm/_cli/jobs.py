"""Finds what `status` and `trace` look at: a running job, or a saved report.

Each `aiocomm run` leaves a record of its job's address and token. It counts only while the launcher holds a
lock on it, so a crash leaves nothing stale.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from aiocomm._diagnostics import ReportBundle, diagnose, load_report, printable
from aiocomm._errors import Error
from aiocomm._net import parse_address


class JobRecord(msgspec.Struct, frozen=True):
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
def registered(job: JobRecord) -> Iterator[None]:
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


def running() -> list[JobRecord]:
    """This user's jobs on this host, oldest first."""
    jobs = []
    for path in _directory().glob("*.json"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as record:
            try:
                fcntl.flock(record, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                jobs.append(msgspec.json.decode(record.read(), type=JobRecord))
            else:
                path.unlink()
    return sorted(jobs, key=lambda job: job.started)


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "subject",
        nargs="?",
        metavar="ADDRESS|FILE",
        help="a job's address (pg.address, such as tcp://host:port; its token is read from AIOCOMM_TOKEN),"
        " or a report saved in AIOCOMM_REPORT_DIR (default: your own `aiocomm run` job on this host)",
    )


class SavedReport:
    def __init__(self, path: Path) -> None:
        self.path = path

    def bundles(self, history: int) -> list[ReportBundle]:
        try:
            return [load_report(self.path)]
        except ValueError as error:
            raise Error(printable(str(error))) from None


class RunningJob:
    def __init__(self, address: str, token: str | None) -> None:
        self._address = address
        self._token = token

    def bundles(self, history: int) -> list[ReportBundle]:
        """One for each of the job's groups, with each rank's last `history` operations."""
        from aiocomm._control.outside import observe

        try:
            groups = asyncio.run(observe(self._address, self._token, history=history))
        except ValueError as error:
            raise Error(printable(str(error))) from None
        return [
            ReportBundle(
                report=diagnose(g.name, g.generation, g.world_size, g.cause, g.snapshots, g.absences),
                snapshots=tuple(g.snapshots),
                absences=tuple(g.absences),
            )
            for g in groups
        ]


def find(text: str | None) -> SavedReport | RunningJob:
    if text is None:
        return _own_job()
    text = text.strip()
    path = Path(text).expanduser()
    if "://" not in text and (":" not in text or path.exists()):
        return SavedReport(_newest_in(path) if path.is_dir() else path)
    if "://" in text and not text.lower().startswith("tcp://"):
        return RunningJob(text, None)
    try:
        address = parse_address(text)
    except ValueError as error:
        raise Error(str(error)) from None
    # A job's token goes only to the address that it was drawn for.
    spellings = {address.url, address._replace(host="127.0.0.1").url if address.host == "localhost" else ""}
    return RunningJob(address.url, next((job.token for job in running() if job.address in spellings), None))


def _newest_in(directory: Path) -> Path:
    reports = list(directory.glob("*.json"))
    if not reports:
        raise Error(f"there is no saved report in {printable(str(directory))}")
    return max(reports, key=lambda path: path.stat().st_mtime)


def _own_job() -> RunningJob:
    found = {job.address: job for job in running()}
    if not found:
        raise Error("you have no `aiocomm run` job on this host; give a job's address, or a saved report")
    if len(found) > 1:
        listing = "".join(
            f"\n  {job.address}   {printable(job.program)} (pid {job.pid})" for job in found.values()
        )
        raise Error(f"you have {len(found)} jobs on this host; give the address of one:{listing}")
    (job,) = found.values()
    return RunningJob(job.address, job.token)
