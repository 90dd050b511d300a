"""The collectives between hosts, on links with a real rate and delay, beside Gloo and MPICH over TCP.

    python benchmarks/links.py [SUITE ...] [--libraries aiocomm gloo] [--only "3 hosts"]

The bound is the time that the busiest host's bytes take at the link's rate. Packet headers take 4.4% of
that rate. Results are checked. An untimed call comes first, in which TCP finds the rate.
It needs root, to make the hosts of `shaped.py`.
"""

import argparse
import json
import re
from pathlib import Path
from statistics import median
from typing import NamedTuple

import harness
import shaped
from tabulate import tabulate

from aiocomm._cli.bench.sweep import BUS_FACTORS

LIBRARIES = ["aiocomm", "gloo", "mpich"]
COLLECTIVES = [
    "allreduce",
    "reduce",
    "reduce_scatter",
    "broadcast",
    "allgather",
    "gather",
    "scatter",
    "alltoall",
]


class Setting(NamedTuple):
    hosts: int
    mbit: int | None
    round_trip_ms: int = 0
    per_host: int = 1
    #: The most bytes that one TCP flow may have in flight.
    window: int | None = None
    #: Whether aiocomm may send in the clear.
    trusted: bool = False
    congestion: str | None = None

    def __str__(self):
        facts = [
            f"{self.hosts} hosts" + f" of {self.per_host} ranks" * (self.per_host > 1),
            f"{self.mbit} Mbit/s" if self.mbit else "no limit",
            self.round_trip_ms and f"{self.round_trip_ms} ms",
            self.window and f"window {harness.size_label(self.window)}",
            self.trusted and "trusted",
            self.congestion,
        ]
        return ", ".join(filter(None, facts))


class Case(NamedTuple):
    op: str
    #: Of the largest buffer on a rank.
    size: int
    #: int32 is random bits, and floats are normally distributed.
    dtype: str = "float32"
    #: How many allreduces, all in flight, share the bytes.
    parts: int = 1
    compress: str | None = None
    #: Whether to give the longest turn of the loop in any call, in place of the median call's time.
    stall: bool = False

    def __str__(self):
        op = f"{self.parts} {self.op}s" if self.parts > 1 else self.op
        op = "longest turn in " * self.stall + op
        data = "random bits" if self.dtype == "int32" else self.dtype
        return f"{op}, {self.size / 1e6:.3g} MB of {data}" + f", {self.compress}" * bool(self.compress)

    def bound(self, setting):
        if not setting.mbit or self.op == "ddp" or self.stall:
            return None
        return self.size * BUS_FACTORS[self.op](setting.hosts) / (setting.mbit * 1e6 / 8)

    def for_library(self, library):
        """The same work as the library can do it, if it can."""
        if library != "aiocomm" and self.stall:
            return None
        if library == "mpich" and (self.op == "ddp" or self.dtype == "bfloat16"):
            return None
        return self if library == "aiocomm" else self._replace(compress=None)


def every_collective(size, ops=COLLECTIVES):
    return [Case(op, size, "int32") for op in ops]


def every_width(size):
    lossy = [Case("allreduce", size, compress=compress) for compress in ("bfloat16", "int8")]
    return [Case("allreduce", size), Case("allreduce", size, "bfloat16"), *lossy]


UNLIMITED = [Case("allreduce", size) for size in (100, 20_004, 150_004, 3_000_004, 50_000_004)]
SUITES = {
    "full": {Setting(hosts, 300): every_collective(11_000_004) for hosts in (2, 3, 5, 8)},
    "far": {Setting(hosts, 100, 40): every_collective(7_000_004) for hosts in (2, 3, 4, 5, 8)},
    "far-fast": {Setting(2, 1000, 40): every_collective(51_000_004, ["allreduce"])},
    "queued": {Setting(hosts, 100, 20): [Case("allreduce", 6_000_004, parts=60)] for hosts in (3, 4, 7)},
    "packed": {
        Setting(3, 300, per_host=2): every_collective(11_000_004, COLLECTIVES[:5]) + every_width(11_000_004),
    },
    "widths": {
        Setting(2, 1000): every_width(30_000_004),
        Setting(3, 1000): every_width(30_000_004),
        Setting(5, 300): every_width(11_000_004),
    },
    "stalls": {
        Setting(hosts, 1000): [case._replace(stall=True) for case in every_width(30_000_004)]
        for hosts in (2, 3, 5)
    },
    "window": {Setting(2, 1000, 20, window=256 << 10): [Case("allreduce", 21_000_004, "int32")]},
    "unlimited": {Setting(2, None): UNLIMITED, Setting(2, None, trusted=True): UNLIMITED},
    "ddp": {Setting(hosts, 1000): [Case("ddp", 50_000_000, compress="int8")] for hosts in (2, 3)},
}


def measure(setting, cases, library, repeats):
    """Each call's seconds, by the cases that the library can run. Its hosts are new, with no TCP history."""
    theirs = list(dict.fromkeys(filter(None, (case.for_library(library) for case in cases))))
    if not theirs:
        return {}
    round_trip = setting.round_trip_ms / 1000
    lead = 0.01 + 3 * round_trip if setting.mbit else 0.003
    with shaped.hosts(setting.hosts, setting.mbit, round_trip, setting.window, setting.congestion) as network:
        times = shaped.run(
            network,
            library,
            Path(__file__).with_name("links_rank.py"),
            *(library, json.dumps(theirs), repeats if setting.mbit else 10 * repeats, lead),
            per_host=setting.per_host,
            environment={"AIOCOMM_TRUSTED_NETWORK": "1"} if setting.trusted else {},
        )
    return dict(zip(theirs, times, strict=True))


def compare(setting, cases, libraries, repeats):
    times = {library: measure(setting, cases, library, repeats) for library in libraries}
    rows = []
    for case in cases:
        calls = [times[library].get(case.for_library(library)) for library in libraries]
        (first, *others), bound = [each and median(each) for each in calls], case.bound(setting)
        share = None
        if first and bound:
            share = f"{bound / first:.0%} ({bound / max(calls[0]):.0%} to {bound / min(calls[0]):.0%})"
        if first and case.stall:
            first = max(calls[0])
        ratios = [first and other and f"{other / first:.2f}x" for other in others]
        rows.append([str(case), first and f"{1000 * first:.3f}", share, *ratios])
    headers = [str(setting), f"{libraries[0]} (ms)", "Share of the bound (range)"]
    print(tabulate(rows, [*headers, *(f"Against {name}" for name in libraries[1:])], "github"), end="\n\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", default=list(SUITES), help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--repeats", type=int, default=3, help="timed calls of each case; the median counts")
    parser.add_argument("--only", default="", help='a regular expression for rows, as "3 hosts.*: reduce,"')
    parser.add_argument("--congestion", default="cubic", help="TCP's congestion control, as cubic or bbr")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}: choose from {', '.join(SUITES)}")
    print(harness.hardware(), end="\n\n")
    for suite in args.suites:
        for setting, cases in SUITES[suite].items():
            if chosen := [case for case in cases if re.search(args.only, f"{setting}: {case}")]:
                compare(setting._replace(congestion=args.congestion), chosen, args.libraries, args.repeats)


if __name__ == "__main__":
    main()
