"""The report that users see."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import msgspec

from aiocomm._diagnostics.cause import Cause
from aiocomm._diagnostics.evidence import OperationRecord, Snapshot
from aiocomm._diagnostics.text import name_ranks, printable

Finding: TypeAlias = Literal[
    "healthy",
    "late",
    "unresponsive",
    "deadlock",
    "stuck",
    "cancelled",
    "died",
    "left",
    "mismatch",
    "abort",
    "exception",
    "corrupt",
    "backend",
]


class Row(msgspec.Struct, frozen=True):
    """Ranks in the same state."""

    ranks: tuple[int, ...]
    lines: tuple[str, ...]
    example: Snapshot | None = None  # of one of them, cut short


class Report(msgspec.Struct, frozen=True):
    """What a group's ranks were doing, and whose fault it is. `str()` gives it for people."""

    group: str
    generation: int
    world_size: int
    finding: Finding
    culprits: tuple[int, ...]
    summary: str
    rows: tuple[Row, ...] = ()
    cause: Cause | None = None  # None while the group works
    operation: OperationRecord | None = None  # the one that failed, or has waited longest
    #: False when asking again shortly could name the culprit better.
    conclusive: bool = True
    #: The ranks of a working group that have steadily kept the others waiting.
    stragglers: tuple[int, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for `json.dumps`."""
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])

    def __str__(self) -> str:
        labels = [name_ranks(row.ranks) for row in self.rows]
        width = max(map(len, labels), default=0)
        lines = [self.summary]
        for label, row in zip(labels, self.rows, strict=True):
            lines += [f"  {'' if index else label:{width}}   {line}" for index, line in enumerate(row.lines)]
        return "\n".join(printable(line, 4000) for line in lines)

    def __repr__(self) -> str:
        return f"<Report {self.finding}: {printable(self.summary)}>"
