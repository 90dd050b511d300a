"""The body of a report: what each rank is doing, with ranks in the same state folded together."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import msgspec

from aiocomm._diagnostics.evidence import Frame, Operation, Snapshot
from aiocomm._diagnostics.report import Row
from aiocomm._diagnostics.text import duration, printable
from aiocomm._diagnostics.verdict import Inquiry, Verdict
from aiocomm._diagnostics.waits import HERE, Wait

_MOST_ROWS = 10
_MOST_EXTRA_LINES = 3
_EXAMPLE_OPERATIONS = 8

_ABSENCES = {
    "died": "died",
    "left": "left the group",
    "silent": "does not answer: frozen, cut off, or holding the GIL",
    "unreachable": "unreachable",
}
_DEEDS = {"abort": "aborted the group", "exception": "raised the exception"}


class Narrator:
    """Says what ranks are doing, as far as it bears on the verdict."""

    def __init__(self, inquiry: Inquiry, verdict: Verdict) -> None:
        self._inquiry = inquiry
        self._verdict = verdict
        self._blamed = set(verdict.culprits)

    def rows(self) -> tuple[Row, ...]:
        ranks = range(self._inquiry.world_size)
        folds = _fold(ranks, lambda rank: (rank in self._blamed, *self.lines(rank, lambda _: "")))
        exact = {tuple(fold) for fold in folds}
        if len(folds) > _MOST_ROWS:
            folds = _fold(ranks, self._outline)
        folds.sort(key=lambda fold: (fold[0] not in self._blamed, -len(fold)))
        shown, rest = (
            (folds, []) if len(folds) <= _MOST_ROWS else (folds[: _MOST_ROWS - 1], folds[_MOST_ROWS - 1 :])
        )
        rows = [self._row(fold, tuple(fold) in exact) for fold in sorted(shown)]
        if rest:
            others = tuple(sorted(rank for fold in rest for rank in fold))
            rows.append(Row(others, (f"in {len(rest)} other states",)))
        return tuple(rows)

    def _row(self, ranks: list[int], exact: bool) -> Row:
        first, *more = self.lines(ranks[0])
        example = self._inquiry.snapshots.get(ranks[0])
        if example is not None:
            example = msgspec.structs.replace(
                example,
                pending=example.pending[:_EXAMPLE_OPERATIONS],
                recent=example.recent[-_EXAMPLE_OPERATIONS:],
                elsewhere=(),
            )
        return Row(tuple(ranks), (first if exact else f"like rank {ranks[0]}: {first}", *more), example)

    def _outline(self, rank: int) -> object:
        """A rank's state without its peers, numbers and tags, for when there are too many to list."""
        snapshot, absence = self._inquiry.snapshots.get(rank), self._inquiry.absences.get(rank)
        if snapshot is None:
            return rank in self._blamed, absence and absence.kind
        wait = self._wait_of(rank)
        call = wait and (wait.operation.op, wait.operation.site)
        return rank in self._blamed, snapshot.loop.state, snapshot.loop.stack[:1], call

    def lines(self, rank: int, clock: Callable[[float], str] = duration) -> list[str]:
        """The rank's state in one line, and for a culprit some more about where it is."""
        snapshot = self._inquiry.snapshots.get(rank)
        if snapshot is None:
            return [self._absence(rank)]
        if call := self._verdict.calls.get(rank):
            task = (
                f" in task {call.task}"
                if call.task and self._inquiry.cause and self._inquiry.cause.detail
                else ""
            )
            return [f"called {call}{_at(call.site)}{task}"]
        wait = self._wait_of(rank)
        doing = self._waiting(snapshot, wait) if wait else _last_finished(snapshot.recent)
        if rank in self._blamed and self._verdict.finding in _DEEDS:
            return [f"{doing}; {_DEEDS[self._verdict.finding]}"]
        # A culprit that waits for nobody is held up by its own code, so that is what to show.
        at_fault = (
            rank in self._blamed
            and self._verdict.finding != "cancelled"
            and not self._inquiry.graph.edges(rank)
        )
        if not at_fault and (self._blamed or wait) and snapshot.loop.state == "running":
            return [doing]
        first, *more = _whereabouts(snapshot, clock) or [""]
        return [f"{doing}; {first}" if first else doing, *(more[:_MOST_EXTRA_LINES] if at_fault else [])]

    def _absence(self, rank: int) -> str:
        absence, cause = self._inquiry.absences.get(rank), self._inquiry.cause
        if absence is not None:
            detail = printable(absence.detail.removeprefix("was "), 200)
            return _ABSENCES[absence.kind] + (f" ({detail})" if detail else "")
        if cause is not None and rank in cause.ranks and cause.kind in _ABSENCES:
            return _ABSENCES[cause.kind]
        return "not heard from"

    def _wait_of(self, rank: int) -> Wait | None:
        """The wait that matters most: its part in the failure, else one that somebody holds up."""
        graph, subject = self._inquiry.graph, self._verdict.wait
        if subject is not None and subject.rank == rank:
            return subject
        waits = graph.waits_of(rank)
        return min(waits, key=lambda wait: (not self._is_subject(wait), not graph.edges(wait)), default=None)

    def _is_subject(self, wait: Wait) -> bool:
        if self._verdict.wait is None or wait.group != HERE or wait.operation.direction != "collective":
            return False
        ours, theirs = wait.operation, self._verdict.wait.operation
        return (ours.op, ours.seq, ours.tag) == (theirs.op, theirs.seq, theirs.tag)

    def _waiting(self, snapshot: Snapshot, wait: Wait) -> str:
        operation = wait.operation
        label = f"#{operation.seq}" if self._is_subject(wait) and operation.tag is None else operation.label
        group = "".join(
            f' of group "{other.name}"' for other in snapshot.elsewhere if other.key == wait.group
        )
        verb = "cancelled" if operation.state == "cancelled" else "waiting in"
        return f"{verb} {label}{group}" + (f", issued{_at(operation.site)}" if operation.site else "")


def _fold(ranks: Iterable[int], state: Callable[[int], object]) -> list[list[int]]:
    folds: dict[object, list[int]] = {}
    for rank in ranks:
        folds.setdefault(state(rank), []).append(rank)
    return list(folds.values())


def _at(site: Frame | None) -> str:
    return f" at {site.location}" if site else ""


def _last_finished(recent: tuple[Operation, ...]) -> str:
    last = next((op for op in reversed(recent) if op.state == "succeeded"), None)
    if last is None:
        return "nothing under way"
    return (
        f"finished #{last.seq}"
        if last.direction == "collective" and last.tag is None
        else f"finished {last.label}"
    )


def _whereabouts(snapshot: Snapshot, clock: Callable[[float], str]) -> list[str]:
    loop = snapshot.loop
    if loop.state == "blocked":
        return _trace(f"its event loop has been blocked for {clock(loop.blocked_for)}", loop.stack)
    if loop.state == "stopped":
        return _trace(
            "its event loop is not running" + (", and its thread is" if loop.stack else ""), loop.stack
        )
    traces = [_trace("its thread is" if task.thread else "a task waits", task.stack) for task in loop.tasks]
    return traces[0] if len(traces) == 1 else [trace[0] for trace in traces]


def _trace(sentence: str, stack: tuple[Frame, ...]) -> list[str]:
    return (
        [f"{sentence} at {stack[0]}", *(f"called from {frame}" for frame in stack[1:])]
        if stack
        else [sentence]
    )
