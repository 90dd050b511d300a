"""Turns the ranks' answers into a report: a summary, and a row for each set of ranks in the same state."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable

import msgspec

from aiocomm._diagnostics.cause import Cause, CauseKind
from aiocomm._diagnostics.diagnosis import Diagnosis, FaultAnalysis
from aiocomm._diagnostics.evidence import Absence, OperationRecord, Snapshot, StackFrame
from aiocomm._diagnostics.report import Report, Row
from aiocomm._diagnostics.text import duration, name_ranks, printable
from aiocomm._diagnostics.waits import HERE, Wait
from aiocomm._errors import AbortedError, CommError, CommTimeoutError, MismatchError, PeerLostError

_ERRORS: dict[CauseKind, type[CommError]] = {
    "timeout": CommTimeoutError,
    "cancelled": CommTimeoutError,
    "died": PeerLostError,
    "unreachable": PeerLostError,
    "left": PeerLostError,
    "mismatch": MismatchError,
    "abort": AbortedError,
    "exception": AbortedError,
    "corrupt": CommError,
    "backend": CommError,
}


def diagnose(
    name: str,
    generation: int,
    world_size: int,
    cause: Cause | None,
    snapshots: Iterable[Snapshot],
    absences: Iterable[Absence],
) -> Report:
    """The report on a group. It is pure, and takes about linear time."""
    analysis = FaultAnalysis(world_size, cause, snapshots, absences)
    diagnosis = analysis.diagnosis()
    return Report(
        group=name,
        generation=generation,
        world_size=world_size,
        finding=diagnosis.finding,
        culprits=diagnosis.culprits,
        summary=summarize(name, analysis, diagnosis),
        rows=ReportFormatter(analysis, diagnosis).rows(),
        cause=cause,
        operation=diagnosis.wait.operation if diagnosis.wait else None,
        conclusive=diagnosis.conclusive,
        stragglers=analysis.stragglers(),
    )


def error_for(report: Report) -> CommError:
    """A new error of the class that the report's cause calls for."""
    kind = _ERRORS[report.cause.kind] if report.cause else CommError
    return kind(str(report), ranks=report.culprits, report=report)


_LONGEST_CHAIN = 8

_FAILURES = {
    "died": "{who} died",
    "unreachable": "{who} became unreachable",
    "left": "{who} left the group too early",
    "abort": "{who} aborted the group",
    "exception": "{who} raised an exception",
    "corrupt": "the link from rank {sender} to rank {origin} is corrupt",
    "backend": "the backend failed on rank {origin}",
}


def summarize(name: str, analysis: FaultAnalysis, diagnosis: Diagnosis) -> str:
    group, cause = f'group "{printable(name, 100)}"', analysis.cause
    what = f"{diagnosis.wait.operation} in {group}" if diagnosis.wait else group
    if cause is None:
        return _progress(group, what, diagnosis, _straggling(analysis))
    if cause.kind == "mismatch":
        return _mismatch(group, cause, diagnosis)
    if cause.kind in _FAILURES:
        who = name_ranks(diagnosis.culprits)
        why = _FAILURES[cause.kind].format(who=who, origin=cause.origin, sender=next(iter(cause.ranks), None))
        return _with_detail(f"{what} failed because {why}", _best_detail(analysis, cause, diagnosis))
    return _with_detail(_overdue(what, cause, diagnosis), cause.detail)


def _with_detail(sentence: str, detail: str) -> str:
    return f"{sentence}: {printable(detail)}" if detail else f"{sentence}."


def _best_detail(analysis: FaultAnalysis, cause: Cause, diagnosis: Diagnosis) -> str:
    """A peer sees a connection close before the launcher can say which signal it was."""
    absence = analysis.absences.get(diagnosis.culprits[0])
    detail = absence.detail if absence and absence.kind == cause.kind and absence.detail else cause.detail
    return detail.removeprefix("was ") if cause.kind == "died" else detail


def _chain(ranks: tuple[int, ...]) -> str:
    names = list(map(str, ranks))
    if len(names) > _LONGEST_CHAIN:
        names[3:-2] = ["..."]
    return " -> ".join(names)


def _holdup(diagnosis: Diagnosis) -> str:
    who = name_ranks(diagnosis.culprits) if diagnosis.culprits else "ranks that could not be asked"
    if diagnosis.finding == "deadlock":
        return f"in a deadlock of {who} ({_chain(diagnosis.chain)}, each waiting for the next)"
    if len(diagnosis.chain) > 1:
        return f"for {who}, by way of ranks {_chain(diagnosis.chain)}"
    return f"for {who}" + (f", by way of {name_ranks(diagnosis.chain)}" if diagnosis.chain else "")


def _overdue(what: str, cause: Cause, diagnosis: Diagnosis) -> str:
    known = diagnosis.wait and diagnosis.wait.operation.site and diagnosis.wait.operation
    time = f" {duration(known.elapsed)}" if known else ""
    if diagnosis.finding == "cancelled":
        return f"{what} was cancelled by rank {cause.origin}" + (time and f" after{time}")
    if diagnosis.finding == "stuck":
        where = f" at {name_ranks(diagnosis.culprits)}" if diagnosis.culprits else ""
        return (
            f"{what} timed out{time and f' after{time}'}: nobody was late, but the transfer is stuck{where}"
        )
    ending = f", and rank {cause.origin} cancelled it" if cause.kind == "cancelled" else ""
    return f"{what} waited{time} {_holdup(diagnosis)}{ending}"


def _progress(group: str, what: str, diagnosis: Diagnosis, straggling: str) -> str:
    time = diagnosis.wait and duration(diagnosis.wait.operation.elapsed)
    if not diagnosis.culprits:
        state = f"{what} has been under way for {time}" if time else f"{group} is healthy"
        return f"{state}, but {straggling}." if straggling else f"{state}, and no rank keeps another waiting."
    state = (
        f"{what} has waited {time} {_holdup(diagnosis)}"
        if time
        else f"{group} gets no answer from {name_ranks(diagnosis.culprits)}"
    )
    return f"{state}; {straggling}." if straggling else f"{state}."


def _straggling(analysis: FaultAnalysis) -> str:
    if not (stragglers := set(analysis.stragglers())):
        return ""
    paces = {rank: snapshot.pace for rank, snapshot in analysis.snapshots.items() if snapshot.pace}
    own = statistics.median(paces[rank].waiting for rank in stragglers)
    others = statistics.median(pace.waiting for rank, pace in paces.items() if rank not in stragglers)
    are = "is a straggler: it waits" if len(stragglers) == 1 else "are stragglers: they wait"
    return f"{name_ranks(stragglers)} {are} {own:.0%} of the time, and the others {others:.0%}"


def _mismatch(group: str, cause: Cause, diagnosis: Diagnosis) -> str:
    calls, blamed = diagnosis.calls, set(diagnosis.culprits)
    detail = cause.detail or ("" if blamed else "too few ranks answered to show which are in the minority")
    kinds = {call.direction for call in calls.values()}
    if len({call.digest for call in calls.values()}) < 2 and len(kinds) < 2:
        what = f"{diagnosis.wait.operation} in {group}" if diagnosis.wait else f"a call in {group}"
        return _with_detail(
            f"{what} does not match on {name_ranks(blamed) if blamed else 'all ranks'}", detail
        )
    camps: dict[object, list[int]] = {}
    for rank in sorted(calls, key=lambda rank: (rank not in blamed, rank)):
        camps.setdefault((calls[rank].direction, calls[rank].digest), []).append(rank)
    first, *_, last = camps.values()
    one, other = (f"{name_ranks(camp)} called {calls[camp[0]]}" for camp in (first, last))
    return _with_detail(f"calls in {group} do not match: {one}, but {other}", detail)


_MOST_ROWS = 10
_MOST_EXTRA_LINES = 3
_EXAMPLE_OPERATIONS = 8

_ABSENCES = {
    "died": "died",
    "left": "left the group",
    "silent": "does not answer: frozen, cut off, or holding the GIL",
    "unreachable": "unreachable",
}
_ACTIONS = {"abort": "aborted the group", "exception": "raised the exception"}


class ReportFormatter:
    """Says what ranks are doing, as far as it bears on the diagnosis."""

    def __init__(self, analysis: FaultAnalysis, diagnosis: Diagnosis) -> None:
        self._analysis = analysis
        self._diagnosis = diagnosis
        self._blamed = set(diagnosis.culprits)

    def rows(self) -> tuple[Row, ...]:
        ranks = range(self._analysis.world_size)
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
        example = self._analysis.snapshots.get(ranks[0])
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
        snapshot, absence = self._analysis.snapshots.get(rank), self._analysis.absences.get(rank)
        if snapshot is None:
            return rank in self._blamed, absence and absence.kind
        wait = self._wait_of(rank)
        call = wait and (wait.operation.op, wait.operation.site)
        return rank in self._blamed, snapshot.loop.state, snapshot.loop.stack[:1], call

    def lines(self, rank: int, clock: Callable[[float], str] = duration) -> list[str]:
        """The rank's state in one line, and for a culprit some more about where it is."""
        snapshot = self._analysis.snapshots.get(rank)
        if snapshot is None:
            return [self._absence(rank)]
        if call := self._diagnosis.calls.get(rank):
            task = (
                f" in task {call.task}"
                if call.task and self._analysis.cause and self._analysis.cause.detail
                else ""
            )
            return [f"called {call}{_at(call.site)}{task}"]
        wait = self._wait_of(rank)
        doing = self._waiting(snapshot, wait) if wait else _last_finished(snapshot.recent)
        if rank in self._blamed and self._diagnosis.finding in _ACTIONS:
            return [f"{doing}; {_ACTIONS[self._diagnosis.finding]}"]
        # A culprit that waits for nobody is held up by its own code, so that is what to show.
        at_fault = (
            rank in self._blamed
            and self._diagnosis.finding != "cancelled"
            and not self._analysis.graph.edges(rank)
        )
        if not at_fault and (self._blamed or wait) and snapshot.loop.state == "running":
            return [doing]
        first, *more = _whereabouts(snapshot, clock) or [""]
        return [f"{doing}; {first}" if first else doing, *(more[:_MOST_EXTRA_LINES] if at_fault else [])]

    def _absence(self, rank: int) -> str:
        absence, cause = self._analysis.absences.get(rank), self._analysis.cause
        if absence is not None:
            detail = printable(absence.detail.removeprefix("was "), 200)
            return _ABSENCES[absence.kind] + (f" ({detail})" if detail else "")
        if cause is not None and rank in cause.ranks and cause.kind in _ABSENCES:
            return _ABSENCES[cause.kind]
        return "not heard from"

    def _wait_of(self, rank: int) -> Wait | None:
        """The wait that matters most: its part in the failure, else one that somebody holds up."""
        graph, subject = self._analysis.graph, self._diagnosis.wait
        if subject is not None and subject.rank == rank:
            return subject
        waits = graph.waits_of(rank)
        return min(waits, key=lambda wait: (not self._is_subject(wait), not graph.edges(wait)), default=None)

    def _is_subject(self, wait: Wait) -> bool:
        if self._diagnosis.wait is None or wait.group != HERE or wait.operation.direction != "collective":
            return False
        ours, theirs = wait.operation, self._diagnosis.wait.operation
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


def _at(site: StackFrame | None) -> str:
    return f" at {site.location}" if site else ""


def _last_finished(recent: tuple[OperationRecord, ...]) -> str:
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


def _trace(sentence: str, stack: tuple[StackFrame, ...]) -> list[str]:
    return (
        [f"{sentence} at {stack[0]}", *(f"called from {frame}" for frame in stack[1:])]
        if stack
        else [sentence]
    )
