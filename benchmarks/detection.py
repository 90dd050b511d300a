"""How soon the other ranks learn of a fault, beside Gloo, and what the flight recorder costs.

    python -m benchmarks.detection

Four ranks run allreduces until one of them commits a fault. Times run from the fault to each
survivor's exception; for a fault that only a timeout can reveal, from that survivor's deadline.
Survivors stay alive afterwards, as they would to save a checkpoint.
"""

import argparse
import asyncio
import contextlib
import datetime
import logging
import multiprocessing
import os
import re
import signal
import statistics
import subprocess
import sys
import time

import numpy as np
import uvloop
from tabulate import tabulate

import aiocomm
from aiocomm._diagnostics import Entry, Recorder, Signature
from tests.offline import offline

RANKS, CULPRIT, WARM_UP = 4, 2, 20
FAULTS = ["killed", "exception", "frozen", "late"]
NEEDS_TIMEOUT = {"frozen", "late"}


class Trial:
    """What the ranks of one run share. `time.monotonic` is one clock for all of them."""

    def __init__(self, fault, port, timeout):
        self.fault, self.address, self.timeout = fault, f"tcp://127.0.0.1:{port}", timeout
        self.committed = multiprocessing.RawValue("d")
        self.errors = multiprocessing.SimpleQueue()

    def commit_fault(self):
        time.sleep(0.1)  # for the others to be waiting
        self.committed.value = time.monotonic()
        if self.fault == "exception":
            raise ValueError("the fault")
        if self.fault != "late":
            os.kill(os.getpid(), signal.SIGKILL if self.fault == "killed" else signal.SIGSTOP)
        signal.pause()

    def noticed(self, called, blamed):
        since = called + self.timeout if self.fault in NEEDS_TIMEOUT else self.committed.value
        self.errors.put((time.monotonic() - since, blamed == {CULPRIT}))


async def on_aiocomm(trial, rank):
    async with aiocomm.init_process_group(trial.address, rank=rank, world_size=RANKS) as pg:
        for _ in range(WARM_UP):
            assert (await pg.allreduce(np.full(256, rank, np.float32)))[0] == sum(range(RANKS))
        if rank == CULPRIT:
            trial.commit_fault()
        called = time.monotonic()
        try:
            await pg.allreduce(np.ones(256, np.float32), timeout=trial.timeout)
        except aiocomm.CommError as error:
            trial.noticed(called, set(error.ranks))
        await asyncio.Event().wait()


def on_gloo(trial, rank):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", trial.address, rank=rank, world_size=RANKS)
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=trial.timeout))
    for _ in range(WARM_UP):
        dist.all_reduce(total := torch.full([256], float(rank)), group=group)
        assert total[0] == sum(range(RANKS))
    if rank == CULPRIT:
        trial.commit_fault()
    called = time.monotonic()
    try:
        dist.all_reduce(torch.ones(256), group=group)
    except RuntimeError as error:
        trial.noticed(called, set(map(int, re.findall(r"\brank (\d+)", str(error), re.IGNORECASE))))
    signal.pause()


def run_rank(library, trial, rank):
    logging.basicConfig(filename=os.devnull)  # each failure's line is still written, and timed
    with contextlib.suppress(ValueError):
        if library == "aiocomm":
            uvloop.run(on_aiocomm(trial, rank))
        else:
            on_gloo(trial, rank)


def detect(library, trial):
    """Each survivor's delay, and whether its error named the culprit."""
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=(library, trial, rank)) for rank in range(RANKS)]
    try:
        for rank in ranks:
            rank.start()
        signal.alarm(round(60 + trial.timeout))
        return [trial.errors.get() for _ in range(RANKS - 1)]
    finally:
        signal.alarm(0)
        for rank in ranks:
            rank.kill()
            rank.join()


def compare_detection(faults, repeats, timeout):
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # it warns of each name that it cannot look up
    import torch.distributed  # noqa: F401  (once, rather than in every rank)

    signal.signal(signal.SIGALRM, lambda *_: sys.exit("a survivor never got an error"))
    ports, rows = iter(range(20000, 30000)), []
    for fault in faults:
        for library in ("aiocomm", "Gloo"):
            runs = [detect(library, Trial(fault, next(ports), timeout)) for _ in range(repeats)]
            first, last = ([pick(delay for delay, _ in run) * 1e3 for run in runs] for pick in (min, max))
            named = sum(right for run in runs for _, right in run)
            medians = map(statistics.median, (first, last))
            rows.append([fault, library, *medians, max(last), f"{named}/{repeats * (RANKS - 1)}"])
    headers = ["fault", "library", "first survivor", "last survivor", "worst", "named the rank"]
    print(f"Milliseconds, medians of {repeats} runs, with a timeout of {timeout:g} s")
    print(tabulate(rows, headers, floatfmt=".1f"))


async def recording_cost(count=200_000):
    """The group inlines its recording, so this times a copy of those steps, for work that has to wait."""
    recorder, monotonic = Recorder(), time.monotonic
    signature = Signature("allreduce", "float32[256], sum", 1, "float32", ((256,),), 256, 256)

    def record():
        caller = sys._getframe(1)
        entry = Entry(
            signature, recorder.issued, None, None, 600.0, caller.f_code, caller.f_lasti, "main", monotonic()
        )
        recorder.issued += 1
        recorder.recent.append(entry)
        recorder.pending[id(entry)] = entry
        entry.ended, entry.state = monotonic(), "succeeded"
        recorder.pending.pop(id(entry), None)

    def microseconds(function):
        started = time.perf_counter()
        for _ in range(count):
            function()
        return (time.perf_counter() - started) / count * 1e6

    async with aiocomm.init_process_group(rank=0, world_size=1) as pg:
        for name, function in ("recording", record), ("a whole barrier of one rank, recorded", pg.barrier):
            print(f"{name}: {statistics.median(microseconds(function) for _ in range(5)):.2f} us")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=FAULTS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=2.0)
    parser.add_argument("--confined", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.confined:
        sys.exit(subprocess.call(offline([sys.executable, "-m", __spec__.name, "--confined", *sys.argv[1:]])))
    if args.faults:
        compare_detection(args.faults, args.repeats, args.timeout)
    uvloop.run(recording_cost())


if __name__ == "__main__":
    main()
