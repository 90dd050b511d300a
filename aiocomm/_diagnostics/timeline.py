"""The ranks' recent operations in the Trace Event Format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from typing import Any

from aiocomm._diagnostics.evidence import Operation, Snapshot
from aiocomm._diagnostics.saved import Survey

FORMAT = "aiocomm-trace"
VERSION = 1

Event = dict[str, Any]


def timeline(surveys: Sequence[Survey]) -> dict[str, Any]:
    """One trace, with a process for each rank of each group. Time starts at the oldest operation."""
    ranks = [
        (survey.report, snapshot)
        for survey in surveys
        for snapshot in sorted(survey.snapshots, key=lambda snapshot: snapshot.rank)
    ]
    epoch = min((each.taken - _reach(each) for _, each in ranks), default=0.0)
    events: list[Event] = []
    for pid, (report, snapshot) in enumerate(ranks, 1):
        name = f"{report.group} rank {snapshot.rank} ({snapshot.host}, pid {snapshot.pid})"
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        events.append({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}})
        events += (
            {**event, "pid": pid} for event in _in_lanes(_slices(snapshot, snapshot.taken - epoch), pid)
        )
    return {
        "traceEvents": events,
        "displayTimeUnit": "ms",
        "otherData": {
            "format": FORMAT,
            "version": VERSION,
            "epoch": epoch,
            "reports": [str(survey.report) for survey in surveys],
        },
    }


def _reach(snapshot: Snapshot) -> float:
    """How many seconds back the snapshot goes."""
    return max([snapshot.loop.blocked_for, *(op.age for op in (*snapshot.recent, *snapshot.pending))])


def _slices(snapshot: Snapshot, now: float) -> list[Event]:
    slices = [
        _slice(_name(op), op.state, now - op.age, op.elapsed, _details(op))
        for op in (*snapshot.recent, *snapshot.pending)
    ]
    if (loop := snapshot.loop).state == "blocked":
        stack = {"stack": [str(frame) for frame in loop.stack]}
        slices.append(_slice("event loop blocked", "loop", now - loop.blocked_for, loop.blocked_for, stack))
    return slices


def _slice(name: str, category: str, start: float, length: float, details: dict[str, Any]) -> Event:
    microseconds = {"ts": round(max(start, 0.0) * 1e6, 3), "dur": round(length * 1e6, 3)}
    return {"ph": "X", "name": name, "cat": category, **microseconds, "args": details}


def _name(op: Operation) -> str:
    # Perfetto colours and totals slices by name, so the number is left to the details.
    return op.op if op.state == "succeeded" else f"{op.op} ({op.state})"


def _details(op: Operation) -> dict[str, Any]:
    fields = (
        "seq",
        "tag",
        "peer",
        "state",
        "dtype",
        "shapes",
        "elements_in",
        "elements_out",
        "timeout",
        "task",
    )
    details = {name: getattr(op, name) for name in fields} | {
        "call": str(op),
        "site": op.site and str(op.site),
    }
    return {name: value for name, value in details.items() if value not in (None, "", ())}


def _in_lanes(slices: list[Event], pid: int) -> Iterator[Event]:
    """Slices of one thread must nest, so operations in flight together go in lanes of their own."""
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for event in sorted(slices, key=lambda event: event["ts"]):
        while busy and busy[0][0] < event["ts"]:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (event["ts"] + event["dur"], lane))
        yield {**event, "tid": pid + (lane << 20)}
