"""From the ranks' answers to the report."""

from __future__ import annotations

from collections.abc import Iterable

from aiocomm.diagnostics.cause import Cause
from aiocomm.diagnostics.evidence import Absence, Snapshot
from aiocomm.diagnostics.report import Report
from aiocomm.diagnostics.rows import Narrator
from aiocomm.diagnostics.summary import summarize
from aiocomm.diagnostics.verdict import Inquiry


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
