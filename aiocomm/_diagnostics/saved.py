"""Reports on disk: versioned JSON, with the snapshots that `aiocomm status` and `aiocomm trace` need."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from aiocomm._diagnostics.evidence import Absence, Snapshot
from aiocomm._diagnostics.report import Report

logger = logging.getLogger("aiocomm")

FORMAT = "aiocomm-report"
VERSION = 1
LARGEST_FILE = 256 << 20
MOST_RANKS = 1 << 20

#: Operations of all ranks together that a failure may gather and still be reported in time.
_HISTORY_BUDGET = 8192


class _Header(msgspec.Struct, frozen=True):
    format: str
    version: int


class ReportBundle(msgspec.Struct, frozen=True, kw_only=True):
    """A report with the evidence for it."""

    format: str = FORMAT
    version: int = VERSION
    report: Report
    snapshots: tuple[Snapshot, ...] = ()
    absences: tuple[Absence, ...] = ()


def _directory() -> str:
    return os.environ.get("AIOCOMM_REPORT_DIR", "").strip()


def history_to_save(world_size: int) -> int:
    """How many operations each rank's snapshot of a failure should hold."""
    return min(256, _HISTORY_BUDGET // world_size) if _directory() else 0


def save_report(
    report: Report, snapshots: Iterable[Snapshot] = (), absences: Iterable[Absence] = ()
) -> Path | None:
    """Write a new file in AIOCOMM_REPORT_DIR, if that is set. Failing to is logged, not raised."""
    if not _directory():
        return None
    in_order = tuple(sorted(snapshots, key=lambda snapshot: snapshot.rank))
    bundle = ReportBundle(report=report, snapshots=in_order, absences=tuple(absences))
    name = re.sub(r"[^A-Za-z0-9_-]", "_", report.group)[:60]
    stem = f"{name}-{report.generation}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    path = Path(os.path.expanduser(_directory()), f"{stem}.json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(msgspec.json.encode(bundle))
        partial.replace(path)
    except OSError as error:
        logger.warning("could not save the report in AIOCOMM_REPORT_DIR: %s", error)
        return None
    logger.info("saved the report as %s", path)
    return path


def load_report(path: Path) -> ReportBundle:
    """Read what `save_report` wrote. Raises `OSError`, or a `ValueError` that says what is wrong."""
    with path.open("rb") as file:
        data = file.read(LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise ValueError(f"{path} is over {LARGEST_FILE >> 20} MiB, the limit for a saved report")
    try:
        text = data.decode("utf-8-sig")
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise ValueError(f"its format is {header.format[:60]!r}")
        if header.version <= VERSION:
            return _checked(msgspec.json.decode(text, type=ReportBundle))
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is not a report as aiocomm saves them ({error}); give a file from AIOCOMM_REPORT_DIR"
        ) from None
    raise ValueError(
        f"{path} has format version {header.version}, and this aiocomm reads up to {VERSION}; upgrade aiocomm"
    )


def _checked(bundle: ReportBundle) -> ReportBundle:
    size = bundle.report.world_size
    if not 0 < size <= MOST_RANKS:
        raise ValueError(f"its world size is {size}")
    for rank in _ranks_named(bundle):
        if rank is not None and not 0 <= rank < size:
            raise ValueError(f"it names rank {rank} in a group of {size}")
    return bundle


def _ranks_named(bundle: ReportBundle) -> Iterator[int | None]:
    yield from bundle.report.culprits
    if cause := bundle.report.cause:
        yield from (cause.origin, *cause.ranks, cause.subject.peer if cause.subject else None)
    yield from (absence.rank for absence in bundle.absences)
    for snapshot in bundle.snapshots:
        yield from (snapshot.rank, *(op.peer for op in snapshot.pending))
        for other in snapshot.elsewhere:
            yield from other.peers.values()
            for span in other.members:
                yield from (span[0], *range(*span)[-1:])
