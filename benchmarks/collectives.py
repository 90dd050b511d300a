"""The collectives beside Gloo, MPICH and Open MPI, in one run, with every result checked.

    python benchmarks/collectives.py [SUITE ...] [--rounds 3] [--plot docs/speed.svg] [--times]

Each peer runs in the same processes as aiocomm, and the two take turns at every case. In jobs of their own
they would meet different machines: a virtual machine's cores may share a cache or not, from one minute to
the next, and that changes times twofold.

The suite "workloads" is `workloads.py`, and "gpu" is `gpu.py` where there is a GPU.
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
import numpy as np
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

    def cases(self, library, variant):
        return [(self.op, size, self.dtype, library, variant) for size in self.sizes]

    def installed_peers(self):
        return [peer for peer in self.peers if harness.installed(peer[0])]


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
    """Each round's seconds per call, by the number of ranks, the peer whose job it ran in, and the case."""
    jobs = defaultdict(set)
    for row in rows:
        for peer in row.installed_peers():
            jobs[row.ranks, peer[0]].update(row.cases(*peer), row.cases(row.library, row.variant))
    times = defaultdict(list)
    for _ in range(rounds):
        for (ranks, peer), cases in jobs.items():
            arguments = json.dumps(sorted(cases)), seconds
            for *case, each in harness.run(peer, ranks, HERE / "sweep_rank.py", *arguments):
                times[ranks, peer, *case].append(each)
    return dict(times)


def samples(row, times, peer, contender):
    """For each size, the times of `contender` in the rounds of that peer's job."""
    return np.array([times[row.ranks, peer[0], *case] for case in row.cases(*contender)])


def series(row, times):
    peers, ours = row.installed_peers(), (row.library, row.variant)
    found = {ours: np.hstack([samples(row, times, peer, ours) for peer in peers])}
    found |= {peer: samples(row, times, peer, peer) for peer in peers}
    return {contender: np.median(each, axis=1) for contender, each in found.items()}


def speedups(row, times):
    """For each size, the median ratio against the peer that does best."""
    ratios = [
        samples(row, times, peer, peer) / samples(row, times, peer, (row.library, row.variant))
        for peer in row.installed_peers()
    ]
    return np.median(ratios, axis=2).min(axis=0).tolist()


def print_times(row, times):
    lines = [[" ".join(who), *(1e6 * each for each in own)] for who, own in series(row, times).items()]
    headers = [f"{row.label} (us)", *map(harness.size_label, row.sizes)]
    print(tabulate([*lines, ["speed-up", *speedups(row, times)]], headers, floatfmt=".1f"), end="\n\n")


def plot(times, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    lines = defaultdict(dict)
    for row in SUITES["allreduce"]:
        for (library, variant), each in series(row, times).items():
            if variant != "polled":
                label = f"{library} {variant}".replace("shared", "pg.empty").strip()
                lines[label].update(zip(row.sizes, each * 1e6, strict=True))
    for label, points in lines.items():
        style = "-" if "aiocomm" in label else "--"
        left.loglog(*zip(*sorted(points.items()), strict=True), style, marker=".", label=label)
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
    rows = [row for row in rows if row.installed_peers()]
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
