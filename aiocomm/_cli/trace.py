"""Write all ranks' recent operations as one timeline. Open it at https://ui.perfetto.dev.

Ranks are lined up by their hosts' clocks. A rank that does not answer is left out.
"""

from __future__ import annotations

import argparse
import heapq
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from aiocomm._cli import jobs
from aiocomm._cli.arguments import whole_number
from aiocomm._diagnostics import name_ranks, printable
from aiocomm._diagnostics.evidence import OperationRecord, Snapshot
from aiocomm._diagnostics.recorder import CAPACITY
from aiocomm._diagnostics.saved import ReportBundle
from aiocomm._errors import Error

FORMAT = "aiocomm-trace"
VERSION = 1


Event = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs.add_argument(parser)
    parser.add_argument(
        "-o",
        "--output",
        default="aiocomm-trace.json",
        metavar="FILE",
        help="where to write, or - for standard output (default: %(default)s)",
    )
    parser.add_argument(
        "--last",
        type=whole_number(1),
        default=CAPACITY,
        metavar="N",
        help="how many operations to ask each rank of a running job for (default: %(default)s, all it keeps)",
    )
    parser.epilog = """examples:
  aiocomm trace -o step.json
  aiocomm trace "$AIOCOMM_REPORT_DIR"      # the newest report saved there"""


def run(args: argparse.Namespace) -> int:
    source, output = jobs.find(args.subject), Path(args.output).expanduser()
    if isinstance(source, jobs.SavedReport) and output.exists() and output.samefile(source.path):
        raise Error("the timeline would overwrite the report it is made from; give -o another file")
    bundles = source.bundles(history=min(args.last, CAPACITY))
    if not bundles:
        raise Error("the job has no group now; try again once its ranks have joined")
    for bundle in bundles:
        if absent := set(range(bundle.report.world_size)) - {each.rank for each in bundle.snapshots}:
            print(
                printable(f'no records of {name_ranks(absent)} of group "{bundle.report.group}"'),
                file=sys.stderr,
            )
    data = msgspec.json.encode(timeline(bundles)) + b"\n"
    if args.output == "-":
        sys.stdout.buffer.write(data)
        return 0
    output.write_bytes(data)
    operations = sum(len(each.recent) + len(each.pending) for bundle in bundles for each in bundle.snapshots)
    print(f"wrote {operations} operations to {printable(str(output))}; open it at https://ui.perfetto.dev")
    return 0


def timeline(bundles: Sequence[ReportBundle]) -> dict[str, Any]:
    """A trace in the Trace Event Format, with a process for each rank of each group.

    Time starts at the oldest operation.
    """
    ranks = [
        (bundle.report, snapshot)
        for bundle in bundles
        for snapshot in sorted(bundle.snapshots, key=lambda snapshot: snapshot.rank)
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
            "reports": [str(bundle.report) for bundle in bundles],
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


def _name(op: OperationRecord) -> str:
    # Perfetto colours and totals slices by name, so the number is left to the details.
    return op.op if op.state == "succeeded" else f"{op.op} ({op.state})"


def _details(op: OperationRecord) -> dict[str, Any]:
    fields = "seq", "tag", "peer", "state", "dtype", "shapes", "elements_in", "elements_out", "timeout"
    details = {name: getattr(op, name) for name in fields}
    details |= {"task": op.task, "call": str(op), "site": op.site and str(op.site)}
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
