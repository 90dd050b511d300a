"""From the ranks' answers to the report."""

from __future__ import annotations

from collections.abc import Iterable

from aiocomm._diagnostics.cause import Cause
from aiocomm._diagnostics.evidence import Absence, Snapshot
from aiocomm._diagnostics.report import Report
from aiocomm._diagnostics.rows import Narrator
from aiocomm._diagnostics.summary import summarize
from aiocomm._diagnostics.verdict import Inquiry


def judge(
    name: str,
    generation: int,
    world_size: int,
    cause: Cause | None,
    snapshots: Iterable[Snapshot],
    absences: Iterable[Absence],
) -> Report:
    """The report on a group. It is pure, and takes about linear time."""
    inquiry = Inquiry(world_size, cause, snapshots, absences)
    verdict = inquiry.verdict()
    return Report(
        group=name,
        generation=generation,
        world_size=world_size,
        finding=verdict.finding,
        culprits=verdict.culprits,
        summary=summarize(name, inquiry, verdict),
        rows=Narrator(inquiry, verdict).rows(),
        cause=cause,
        operation=verdict.wait.operation if verdict.wait else None,
        conclusive=verdict.conclusive,
    )
