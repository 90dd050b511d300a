"""Show what each rank of a job is doing, how fast, and who keeps the others waiting.

The ranks answer from a thread of their own, so this works while their event loops are blocked.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import sys
import time

import msgspec
from tabulate import tabulate

from aiocomm._cli import jobs
from aiocomm._diagnostics import PATIENCE, ReportBundle, printable
from aiocomm._diagnostics.diagnosis import FaultAnalysis
from aiocomm._diagnostics.evidence import Pace
from aiocomm._diagnostics.formatter import ReportFormatter
from aiocomm._diagnostics.text import duration
from aiocomm._errors import Error

FORMAT = "aiocomm-status"
VERSION = 1

_MOST_LISTED = 32
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs.add_argument(parser)
    parser.add_argument("--watch", action="store_true", help="keep showing it until the job ends, or Ctrl-C")
    parser.add_argument(
        "--interval", type=seconds, default=1.0, metavar="SECONDS", help="between updates (default: 1)"
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each update")
    parser.add_argument(
        "--all", action="store_true", help=f"list every rank, even of a group of more than {_MOST_LISTED}"
    )
    parser.epilog = """examples:
  aiocomm status --watch
  aiocomm status tcp://node1:29500 --json
  aiocomm status "$AIOCOMM_REPORT_DIR"      # the newest report saved there"""


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("must be a positive number of seconds")
    return value


def run(args: argparse.Namespace) -> int:
    source = jobs.find(args.subject)
    bundles = _look(source)
    while True:
        if args.json:
            print(msgspec.json.encode({"format": FORMAT, "version": VERSION, "groups": bundles}).decode())
        else:
            clear = _CLEAR_SCREEN if args.watch and sys.stdout.isatty() else ""
            shown = "\n\n".join(_show(each, args.all) for each in bundles)
            print(clear + (shown or "The job has no group now."))
        if not args.watch or isinstance(source, jobs.SavedReport):
            return 0
        sys.stdout.flush()
        time.sleep(args.interval)
        try:
            bundles = _look(source)
        except (Error, OSError) as error:
            print(f"aiocomm status: the job no longer answers: {error}", file=sys.stderr)
            return 0


def _look(source: jobs.SavedReport | jobs.RunningJob) -> list[ReportBundle]:
    """A wait that has only just begun may be a hang, or the ranks' usual jitter."""
    bundles = source.bundles(history=0)
    if any(bundle.report.cause is None and not bundle.report.conclusive for bundle in bundles):
        time.sleep(PATIENCE)
        with contextlib.suppress(Error, OSError):  # the job has just ended
            return source.bundles(history=0)
    return bundles


def _show(bundle: ReportBundle, every_rank: bool) -> str:
    report = bundle.report
    state = "broken" if report.cause else "running"
    ranks = f"{report.world_size} rank{'s' * (report.world_size != 1)}"
    title = printable(f'group "{report.group}": {ranks}, generation {report.generation}, {state}')
    if report.world_size > _MOST_LISTED and not every_rank:
        return f"{title}\n{report}"
    return f"{title}\n{printable(report.summary, 4000)}\n\n{_table(bundle)}"


def _table(bundle: ReportBundle) -> str:
    report = bundle.report
    analysis = FaultAnalysis(report.world_size, report.cause, bundle.snapshots, bundle.absences)
    formatter = ReportFormatter(analysis, analysis.diagnosis())
    blamed = {*report.culprits, *report.stragglers}
    rows = []
    for rank in range(report.world_size):
        figures = [""] * 7
        if snapshot := analysis.snapshots.get(rank):
            waited = duration(max(op.elapsed for op in snapshot.pending)) if snapshot.pending else ""
            figures = [
                printable(snapshot.host),
                str(snapshot.pid),
                *_pace(snapshot.pace),
                str(snapshot.issued),
                waited,
            ]
        state = "\n".join(map(printable, formatter.lines(rank)))
        rows.append([f"{'*' * (rank in blamed)}{rank}", *figures, state])
    headers = ["rank", "host", "pid", "waiting", "ops/s", "MB/s", "issued", "waited", "state"]
    alignment = ["right", "left", *["right"] * 6, "left"]
    return tabulate(rows, headers, tablefmt="plain", disable_numparse=True, colalign=alignment)


def _pace(pace: Pace | None) -> list[str]:
    if pace is None or pace.seconds <= 0:
        return [""] * 3
    rates = (pace.operations / pace.seconds, pace.bytes / pace.seconds / 1e6)
    return [f"{pace.waiting:.0%}", *(f"{rate:.0f}" if rate >= 100 else f"{rate:.1f}" for rate in rates)]
