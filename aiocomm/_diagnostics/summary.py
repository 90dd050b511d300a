"""The first line of a report: which operation, which ranks, and why."""

from __future__ import annotations

from aiocomm._diagnostics.cause import Cause
from aiocomm._diagnostics.text import duration, name_ranks, printable
from aiocomm._diagnostics.verdict import Inquiry, Verdict

_LONGEST_CHAIN = 8

_FAILURES = {
    "died": "{who} died",
    "unreachable": "{who} became unreachable",
    "left": "{who} left the group too early",
    "abort": "{who} aborted the group",
    "exception": "{who} raised an exception",
    "backend": "the backend failed on rank {origin}",
}


def summarize(name: str, inquiry: Inquiry, verdict: Verdict) -> str:
    group, cause = f'group "{printable(name, 100)}"', inquiry.cause
    what = f"{verdict.wait.operation} in {group}" if verdict.wait else group
    if cause is None:
        return _progress(group, what, verdict)
    if cause.kind == "mismatch":
        return _mismatch(group, cause, verdict)
    if cause.kind in _FAILURES:
        who = name_ranks(verdict.culprits)
        why = _FAILURES[cause.kind].format(who=who, origin=cause.origin)
        return _with_detail(f"{what} failed because {why}", _best_detail(inquiry, cause, verdict))
    return _with_detail(_overdue(what, cause, verdict), cause.detail)


def _with_detail(sentence: str, detail: str) -> str:
    return f"{sentence}: {printable(detail)}" if detail else f"{sentence}."


def _best_detail(inquiry: Inquiry, cause: Cause, verdict: Verdict) -> str:
    """A peer sees a connection close before the launcher can say which signal it was."""
    absence = inquiry.absences.get(verdict.culprits[0])
    detail = absence.detail if absence and absence.kind == cause.kind and absence.detail else cause.detail
    return detail.removeprefix("was ") if cause.kind == "died" else detail


def _chain(ranks: tuple[int, ...]) -> str:
    names = list(map(str, ranks))
    if len(names) > _LONGEST_CHAIN:
        names[3:-2] = ["..."]
    return " -> ".join(names)


def _holdup(verdict: Verdict) -> str:
    who = name_ranks(verdict.culprits)
    if verdict.finding == "deadlock":
        return f"in a deadlock of {who} ({_chain(verdict.chain)}, each waiting for the next)"
    if len(verdict.chain) > 1:
        return f"for {who}, by way of ranks {_chain(verdict.chain)}"
    return f"for {who}" + (f", by way of {name_ranks(verdict.chain)}" if verdict.chain else "")


def _overdue(what: str, cause: Cause, verdict: Verdict) -> str:
    known = verdict.wait and verdict.wait.operation.site and verdict.wait.operation
    time = f" {duration(known.elapsed)}" if known else ""
    if verdict.finding == "cancelled":
        return f"{what} was cancelled by rank {cause.origin}" + (time and f" after{time}")
    if verdict.finding == "stuck":
        where = f" at {name_ranks(verdict.culprits)}" if verdict.culprits else ""
        return (
            f"{what} timed out{time and f' after{time}'}: nobody was late, but the transfer is stuck{where}"
        )
    ending = f", and rank {cause.origin} cancelled it" if cause.kind == "cancelled" else ""
    return f"{what} waited{time} {_holdup(verdict)}{ending}"


def _progress(group: str, what: str, verdict: Verdict) -> str:
    if verdict.wait is None:
        if verdict.culprits:
            return f"{group} gets no answer from {name_ranks(verdict.culprits)}."
        return f"{group} is healthy, and no rank keeps another waiting."
    time = duration(verdict.wait.operation.elapsed)
    if verdict.culprits:
        return f"{what} has waited {time} {_holdup(verdict)}."
    return f"{what} has been under way for {time}, and no rank keeps another waiting."


def _mismatch(group: str, cause: Cause, verdict: Verdict) -> str:
    calls, blamed = verdict.calls, set(verdict.culprits)
    kinds = {call.direction for call in calls.values()}
    if len({call.digest for call in calls.values()}) < 2 and len(kinds) < 2:
        what = f"{verdict.wait.operation} in {group}" if verdict.wait else f"a call in {group}"
        return _with_detail(f"{what} does not match on {name_ranks(blamed)}", cause.detail)
    camps: dict[object, list[int]] = {}
    for rank in sorted(calls, key=lambda rank: (rank not in blamed, rank)):
        camps.setdefault((calls[rank].direction, calls[rank].digest), []).append(rank)
    first, *_, last = camps.values()
    one, other = (f"{name_ranks(camp)} called {calls[camp[0]]}" for camp in (first, last))
    return _with_detail(f"calls in {group} do not match: {one}, but {other}", cause.detail)
