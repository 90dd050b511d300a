"""What `status` and `trace` look at: a running job, or a saved report."""

from __future__ import annotations

import argparse
import asyncio
from pathlib import Path

from aiocomm._cli import jobs
from aiocomm._diagnostics import Survey, judge, load_report, printable
from aiocomm._errors import Error
from aiocomm._net import parse_address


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

    def surveys(self, history: int) -> list[Survey]:
        try:
            return [load_report(self.path)]
        except ValueError as error:
            raise Error(printable(str(error))) from None


class RunningJob:
    def __init__(self, address: str, token: str | None) -> None:
        self._address = address
        self._token = token

    def surveys(self, history: int) -> list[Survey]:
        """One for each of the job's groups, with each rank's last `history` operations."""
        from aiocomm._control.outside import observe

        try:
            groups = asyncio.run(observe(self._address, self._token, history=history))
        except ValueError as error:
            raise Error(printable(str(error))) from None
        return [
            Survey(
                report=judge(g.name, g.generation, g.world_size, g.cause, g.snapshots, g.absences),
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
    return RunningJob(
        address.url, next((job.token for job in jobs.running() if job.address in spellings), None)
    )


def _newest_in(directory: Path) -> Path:
    reports = list(directory.glob("*.json"))
    if not reports:
        raise Error(f"there is no saved report in {printable(str(directory))}")
    return max(reports, key=lambda path: path.stat().st_mtime)


def _own_job() -> RunningJob:
    found = {job.address: job for job in jobs.running()}
    if not found:
        raise Error("you have no `aiocomm run` job on this host; give a job's address, or a saved report")
    if len(found) > 1:
        listing = "".join(
            f"\n  {job.address}   {printable(job.program)} (pid {job.pid})" for job in found.values()
        )
        raise Error(f"you have {len(found)} jobs on this host; give the address of one:{listing}")
    (job,) = found.values()
    return RunningJob(job.address, job.token)
