"""From a rank's SIGKILL to the survivors' next correct allreduce, beside torch's two routes.

    python -m benchmarks.recovery

The others are waiting in an allreduce when the rank is killed, and the clock stops when the last of
them has a checked result. torch's in-process route is told who is left and where to meet, which it
could not find out by itself. torchrun restarts every process.
"""

import argparse
import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import uvloop
from tabulate import tabulate

import aiocomm
from tests.offline import offline

WARM_UP = 20

UNDER_TORCHRUN = """
import os, pathlib, signal, sys, time, torch, torch.distributed as dist
folder = pathlib.Path(sys.argv[1])
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
dist.all_reduce(total := torch.full([256], float(rank)))
assert total[0] == sum(range(size))
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    (folder / f"result{rank}").write_text(str(time.monotonic()))
elif rank == size - 1:
    time.sleep(0.1)
    (folder / "killed").write_text(str(time.monotonic()))
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
dist.destroy_process_group()
"""


class Trial:
    """What the ranks of one run share. `time.monotonic` is one clock for all of them."""

    def __init__(self, size, victim, port):
        self.size, self.victim, self.port = size, victim, port
        self.killed = multiprocessing.RawValue("d")
        self.finished = multiprocessing.SimpleQueue()

    def die(self):
        time.sleep(0.05 + 0.005 * self.size)  # for the others to be waiting
        self.killed.value = time.monotonic()
        os.kill(os.getpid(), signal.SIGKILL)

    def finish(self, total, noticed):
        now = time.monotonic()
        assert total == sum(range(self.size - 1))
        self.finished.put((noticed - self.killed.value, now - self.killed.value))


async def on_aiocomm(trial, rank):
    address = f"tcp://127.0.0.1:{trial.port}"
    async with aiocomm.init_process_group(address, rank=rank, world_size=trial.size) as pg:
        for _ in range(WARM_UP):
            await pg.allreduce(np.ones(256, np.float32))
        if rank == trial.victim:
            trial.die()
        with contextlib.suppress(aiocomm.PeerLostError):
            await pg.allreduce(np.ones(256, np.float32))
        noticed = time.monotonic()
        await pg.recover()
        trial.finish((await pg.allreduce(np.full(256, pg.rank, np.float32)))[0], noticed)
        await asyncio.Event().wait()


def on_gloo(trial, rank):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", f"tcp://127.0.0.1:{trial.port}", rank=rank, world_size=trial.size)
    for _ in range(WARM_UP):
        dist.all_reduce(torch.ones(256))
    if rank == trial.victim:
        trial.die()
    with contextlib.suppress(RuntimeError):
        dist.all_reduce(torch.ones(256))
    noticed = time.monotonic()
    dist.destroy_process_group()
    rank -= rank > trial.victim
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{trial.port + 1}", rank=rank, world_size=trial.size - 1)
    dist.all_reduce(total := torch.full([256], float(rank)))
    trial.finish(total[0], noticed)
    signal.pause()


def run_rank(library, trial, rank):
    logging.basicConfig(filename=os.devnull)  # each failure's line is still written, and timed
    if library == "aiocomm":
        uvloop.run(on_aiocomm(trial, rank))
    else:
        on_gloo(trial, rank)


def in_process(library, trial):
    """Seconds until the last survivor had its error, and its result."""
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(library, trial, rank)) for rank in range(trial.size)]
    try:
        for rank in ranks:
            rank.start()
        signal.alarm(120)
        return [max(times) for times in zip(*(trial.finished.get() for _ in ranks[1:]), strict=True)]
    finally:
        signal.alarm(0)
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.join()


def under_torchrun(size):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rank.py").write_text(UNDER_TORCHRUN)
        options = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {size} --max-restarts 1"
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *options.split(),
            folder / "rank.py",
            folder,
        ]
        # With the agent's own store, Gloo trips over the first attempt's keys.
        variables = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        subprocess.run(command, env=variables, check=True, capture_output=True, timeout=120)
        last = max(float(path.read_text()) for path in folder.glob("result*"))
        return None, last - float((folder / "killed").read_text())


def row(route, size, victim, runs):
    noticed, done = zip(*runs, strict=True)
    error = None if None in noticed else statistics.median(noticed) * 1e3
    return [
        route,
        size,
        victim,
        len(runs),
        error,
        *(pick(done) * 1e3 for pick in (statistics.median, min, max)),
    ]


def compare(args):
    ports, rows = iter(range(20000, 30000, 2)), []

    def measure(route, library, size, victim, repeats):
        runs = [in_process(library, Trial(size, victim, next(ports))) for _ in range(repeats)]
        rows.append(row(route, size, victim, runs))

    signal.signal(signal.SIGALRM, lambda *_: sys.exit("a survivor never recovered"))
    for size in args.sizes:
        for victim in (size - 1, 0) if size == 4 else (size - 1,):
            measure("aiocomm", "aiocomm", size, victim, max(args.repeats * 4 // size, 3))
    if not args.without_torch:
        os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
        import torch.distributed  # noqa: F401  (once, rather than in every rank)

        measure("torch, in process", "gloo", 4, 3, args.repeats)
        rows.append(row("torchrun", 4, 3, [under_torchrun(4)]))
    headers = ["route", "ranks", "victim", "runs", "error (ms)", "next result (ms)", "best", "worst"]
    print(f"Medians, on {len(os.sched_getaffinity(0))} cores. Rank 0 hosts the store.")
    print(tabulate(rows, headers, floatfmt=".1f", missingval="-"))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sizes", type=int, nargs="*", default=[4, 8, 16, 32, 64])
    parser.add_argument("--repeats", type=int, default=9, help="at 4 ranks; fewer for more")
    parser.add_argument("--without-torch", action="store_true")
    parser.add_argument("--confined", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.confined:
        sys.exit(subprocess.call(offline([sys.executable, "-m", __spec__.name, "--confined", *sys.argv[1:]])))
    compare(args)


if __name__ == "__main__":
    main()
