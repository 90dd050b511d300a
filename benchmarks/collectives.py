"""The collectives beside Gloo, MPICH and Open MPI, in one run, with every result checked.

    python benchmarks/collectives.py [SUITE ...] [--rounds 3] [--plot docs/speed.svg] [--times]

The libraries take turns, and each case keeps its best round, which removes most of the noise of a
shared machine. The suite "workloads" is `workloads.py`, and "gpu" is `gpu.py` where there is a GPU.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import harness
from tabulate import tabulate

from aiocomm._cli.bench.sweep import BUS_FACTORS

HERE = Path(__file__).parent
SMALL = [8, 100, 1000, 4096]
LARGE = [64 << 10, 150_004, 256 << 10, 1 << 20, 3_000_004, 4 << 20, 16 << 20, 50_000_004, 128 << 20]
EVERY = [*SMALL, 20_004, *LARGE]
FEW = [8, 4096, 64 << 10, 150_004, 1 << 20, 3_000_004, 16 << 20, 128 << 20]
MOVES = ["broadcast", "allgather", "reduce_scatter", "alltoall", "sendrecv"]
BESIDE_MPI = ["allreduce", "broadcast", "allgather", "alltoall"]
ODD = [70_004, 150_004, 700_004, 3_000_004, 11_000_004, 50_000_004]
EVEN = [64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20]
PAGES = ["small pages", "huge pages"]


def mpi_with(variant):
    return ("mpich", variant), ("openmpi", variant)


GLOO, MPI = (("gloo", ""),), mpi_with("")
REWRITING, POLLED = mpi_with("rewritten"), mpi_with("polled")


class Row(NamedTuple):
    """One comparison: our variant against the fastest of `peers`, size by size."""

    label: str
    op: str
    sizes: list
    peers: tuple
    variant: str = ""
    dtype: str = "float32"
    ranks: int = 2
    library: str = "aiocomm"

    def keys(self, library, variant):
        return [(self.ranks, library, self.op, size, self.dtype, variant) for size in self.sizes]

    def contenders(self):
        return [(self.library, self.variant), *(peer for peer in self.peers if harness.installed(peer[0]))]


SUITES = {
    "allreduce": [
        Row("allreduce from 64 KiB, blocking MPI", "allreduce", LARGE, MPI),
        Row("the same on pg.empty arrays", "allreduce", LARGE, MPI, "shared"),
        Row("allreduce to 4 KiB, polled MPI", "allreduce", SMALL, POLLED),
        Row("allreduce to 4 KiB, blocking MPI", "allreduce", SMALL, MPI),
        Row("allreduce to 4 KiB, Gloo", "allreduce", SMALL, GLOO),
        Row("allreduce, Gloo", "allreduce", EVERY, GLOO),
        Row("allreduce over TCP, Gloo", "allreduce", EVERY, GLOO, "tcp"),
    ],
    "mpi": [
        Row(f"{op}, {kind}, {parity} sizes", op, sizes, MPI, variant)
        for op in BESIDE_MPI
        for variant, kind in (("", "NumPy"), ("torch", "torch"))
        for parity, sizes in (("odd", ODD), ("even", EVEN))
    ],
    # NumPy asks for huge pages from 4 MiB, and smaller arrays inherit them by chance. torch never asks.
    "pages": [
        Row(f"{op}, {pages}", op, sorted(ODD + EVEN), mpi_with(pages), pages)
        for pages in PAGES
        for op in [*BESIDE_MPI, "sendrecv"]
    ],
    "four": [
        Row(f"{op}, 4 ranks, {parity} sizes, Open MPI", op, sizes, (("openmpi", ""),), ranks=4)
        for op in BESIDE_MPI
        for parity, sizes in (("odd", ODD), ("even", EVEN))
    ],
    "moves": [
        *(Row(f"{op} from 64 KiB, blocking MPI", op, LARGE, MPI) for op in MOVES),
        *(Row(f"{op} on pg.empty arrays", op, LARGE, MPI, "shared") for op in MOVES),
        *(Row(f"{op}, input rewritten each time", op, LARGE, REWRITING, "rewritten") for op in MOVES),
    ],
    # What a library that copies through shared memory would reach if its calls, and waiting, cost nothing.
    "floors": [
        Row(f"{op} as bare copies, {pages}", op, sorted(ODD + EVEN), mpi_with(pages), pages, library="copy")
        for pages in PAGES
        for op in MOVES
        if op != "reduce_scatter"
    ],
    "operations": [
        Row(f"{op}, {kind}, Gloo", op, FEW[: 1 if op == "barrier" else None], GLOO, variant)
        for op in BUS_FACTORS
        for variant, kind in (("", "NumPy"), ("torch", "torch"))
    ],
    "half": [
        Row(f"{op}, {kind} {dtype}, Gloo", op, FEW, GLOO, variant, dtype)
        for op in ("allreduce", "reduce", "reduce_scatter")
        for dtype in ("float16", "bfloat16")
        for variant, kind in (("", "NumPy"), ("torch", "torch"))
    ],
    "crowded": [Row(f"allreduce, {n} ranks, Gloo", "allreduce", FEW, GLOO, ranks=n) for n in (3, 4, 8)],
}


def measure(rows, rounds, seconds):
    jobs = defaultdict(dict)
    for row in rows:
        for library, variant in row.contenders():
            # NumPy's cases get processes without torch, whose kernels they would otherwise borrow.
            job = jobs[row.ranks, library, variant == "torch"]
            job.update(dict.fromkeys(key[2:] for key in row.keys(library, variant)))
    best = defaultdict(lambda: float("inf"))
    for _ in range(rounds):
        for (ranks, library, _), cases in jobs.items():
            arguments = (library, json.dumps(list(cases)), seconds)
            for *case, each in harness.run(library, ranks, HERE / "sweep_rank.py", *arguments):
                best[ranks, library, *case] = min(best[ranks, library, *case], each)
    return dict(best)


def series(row, times):
    return {contender: [times[key] for key in row.keys(*contender)] for contender in row.contenders()}


def speedups(row, times):
    ours, *peers = series(row, times).values()
    return [min(theirs) / own for own, *theirs in zip(ours, *peers, strict=True)]


def print_times(row, times):
    lines = [[" ".join(who), *(1e6 * each for each in own)] for who, own in series(row, times).items()]
    headers = [f"{row.label} (us)", *map(harness.size_label, row.sizes)]
    print(tabulate([*lines, ["speed-up", *speedups(row, times)]], headers, floatfmt=".1f"), end="\n\n")


def plot(times, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    lines = defaultdict(list)
    for (ranks, library, op, size, dtype, variant), each in sorted(times.items()):
        if (ranks, op, dtype) == (2, "allreduce", "float32") and variant not in ("torch", "polled"):
            lines[f"{library} {variant}".replace("shared", "pg.empty").strip()].append((size, each * 1e6))
    for label, points in lines.items():
        left.loglog(*zip(*points, strict=True), "-" if "aiocomm" in label else "--", marker=".", label=label)
    for row in (SUITES["allreduce"][0], *SUITES["moves"][: len(MOVES)]):
        right.loglog(row.sizes, speedups(row, times), marker=".", label=row.op)
    right.axhline(1, color="black", linewidth=0.8)
    right.set_yticks([0.25, 0.5, 1, 2, 4], ["0.25", "0.5", "1", "2", "4"])
    right.minorticks_off()
    left.set(title="allreduce of float32, 2 ranks", xlabel="bytes", ylabel="microseconds")
    right.set(title="Speed-up over the faster blocking MPI", xlabel="bytes")
    left.legend()
    right.set_ylim(bottom=0.14)
    right.legend(loc="lower right", ncols=3)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    everything = [*SUITES, "workloads", *(["gpu"] if shutil.which("nvidia-smi") else [])]
    parser.add_argument("suites", nargs="*", default=everything, help=f"any of {', '.join(everything)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.08, help="for each case in each round")
    parser.add_argument("--plot", type=Path, help="needs the suites allreduce and moves")
    parser.add_argument("--times", action="store_true", help="print every time, not only the summary")
    parser.add_argument(
        "--only", default="", help="keep the rows whose label matches this regular expression"
    )
    args = parser.parse_args()
    if unknown := set(args.suites) - set(everything):
        parser.error(f"no suite {', '.join(unknown)}: choose from {', '.join(everything)}")
    print(harness.hardware(), end="\n\n")
    rows = [row for suite in args.suites for row in SUITES.get(suite, []) if re.search(args.only, row.label)]
    times = measure(rows, args.rounds, args.seconds)
    summary = []
    for row in rows:
        if args.times:
            print_times(row, times)
        ratios = speedups(row, times)
        worst = harness.size_label(row.sizes[ratios.index(min(ratios))])
        summary.append([row.label, statistics.geometric_mean(ratios), min(ratios), worst])
    if summary:
        headers = ["Work, and the peer", "Speed-up (geometric mean)", "Worst", "At"]
        print(tabulate(summary, headers, "github", floatfmt=".2f"), end="\n\n", flush=True)
    if args.plot:
        plot(times, args.plot)
    for script in (suite for suite in args.suites if suite not in SUITES):
        subprocess.run([sys.executable, HERE / f"{script}.py"], check=True)


if __name__ == "__main__":
    main()
