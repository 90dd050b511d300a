"""Write all ranks' recent operations as one timeline. Open it at https://ui.perfetto.dev.

Ranks are lined up by their hosts' clocks. A rank that does not answer is left out.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import msgspec

from aiocomm._cli import subject
from aiocomm._diagnostics import name_ranks, printable
from aiocomm._diagnostics.recorder import CAPACITY
from aiocomm._diagnostics.timeline import timeline
from aiocomm._errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject.add_argument(parser)
    parser.add_argument(
        "-o",
        "--output",
        default="aiocomm-trace.json",
        metavar="FILE",
        help="where to write, or - for standard output (default: %(default)s)",
    )
    parser.add_argument(
        "--last",
        type=count,
        default=CAPACITY,
        metavar="N",
        help="how many operations to ask each rank of a running job for (default: %(default)s, all it keeps)",
    )
    parser.epilog = """examples:
  aiocomm trace -o step.json
  aiocomm trace "$AIOCOMM_REPORT_DIR"      # the newest report saved there"""


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return min(value, CAPACITY)


def run(args: argparse.Namespace) -> int:
    source, output = subject.find(args.subject), Path(args.output).expanduser()
    if isinstance(source, subject.SavedReport) and output.exists() and output.samefile(source.path):
        raise Error("the timeline would overwrite the report it is made from; give -o another file")
    surveys = source.surveys(history=args.last)
    if not surveys:
        raise Error("the job has no group now; try again once its ranks have joined")
    for survey in surveys:
        if absent := set(range(survey.report.world_size)) - {each.rank for each in survey.snapshots}:
            print(
                printable(f'no records of {name_ranks(absent)} of group "{survey.report.group}"'),
                file=sys.stderr,
            )
    data = msgspec.json.encode(timeline(surveys)) + b"\n"
    if args.output == "-":
        sys.stdout.buffer.write(data)
        return 0
    output.write_bytes(data)
    operations = sum(len(each.recent) + len(each.pending) for survey in surveys for each in survey.snapshots)
    print(f"wrote {operations} operations to {printable(str(output))}; open it at https://ui.perfetto.dev")
    return 0
