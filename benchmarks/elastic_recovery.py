"""From the SIGKILL of one of four ranks to the next finished training step, beside torchft and torchrun.

    python -m benchmarks.elastic_recovery [--only REGEX]

The model is a small MLP with AdamW. A rank dies as it starts a step, and the clock stops when the last rank
has next stepped its optimizer. torchrun restarts every rank from a checkpoint that is one step old.
torchft is measured if it can be imported; version 0.2.0 needs opentelemetry-sdk 1.39.
"""

import argparse
import importlib.util
import itertools
import logging
import multiprocessing
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch import nn

from aiocomm.torch import Elastic
from tests.offline import offline

RANKS, FATAL_STEP = 4, 30
#: torchft's default waits 5 s for a dead replica's heartbeat. Its other waits are as its README sets them.
LIGHTHOUSE = {"join_timeout_ms": 10_000, "quorum_tick_ms": 100}
TUNED_LIGHTHOUSE = LIGHTHOUSE | {"quorum_tick_ms": 10, "heartbeat_timeout_ms": 200}


class Trial:
    """One run's ranks note times in `folder`. `time.monotonic` is one clock for all of them."""

    def __init__(self, folder, victim, port):
        self.folder, self.victim, self.port = Path(folder), victim, port
        self._stamps = []

    def build(self):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)
        )
        return model, torch.optim.AdamW(model.parameters())

    def loss(self, model, rank, step):
        if (rank, step) == (self.victim, FATAL_STEP) and not (killed := self.folder / "killed").exists():
            killed.write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        return model(torch.randn(16, 64)).square().mean()

    def stepped(self, rank, step):
        """Whether that was the step that the kill held up."""
        self._stamps.append(time.monotonic())
        if step == FATAL_STEP - 1:
            usual = statistics.median(b - a for a, b in itertools.pairwise(self._stamps))
            (self.folder / f"usual{rank}").write_text(str(usual))
        if step == FATAL_STEP:
            (self.folder / f"stepped{rank}").write_text(str(self._stamps[-1]))
        return step == FATAL_STEP

    def result(self):
        """The seconds of a usual step, and from the kill to the next step's end."""
        usual, stepped, killed = (
            [float(path.read_text()) for path in self.folder.glob(f"{name}*")]
            for name in ("usual", "stepped", "killed")
        )
        assert len(stepped) >= RANKS - 1
        return statistics.median(usual), max(stepped) - killed[0]


def with_elastic(trial, rank):
    model, optimizer = trial.build()
    address = f"tcp://127.0.0.1:{trial.port}"
    with Elastic(model, optimizer, init_method=address, rank=rank, world_size=RANKS) as job:
        for step in job.steps(FATAL_STEP + 1):
            optimizer.zero_grad()
            trial.loss(model, rank, step).backward()
            if job.sync():
                optimizer.step()
                trial.stepped(rank, step)


def with_torchft(trial, rank, settings):
    socket.gethostname = lambda: "127.0.0.1"  # It announces its servers by that name.
    import torchft
    from torchft.coordination import LighthouseServer

    if rank == RANKS:
        _lighthouse = LighthouseServer(f"127.0.0.1:{trial.port}", RANKS - 1, **settings)
        signal.pause()
    model, optimizer = trial.build()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        # A rank that is no neighbour of the dead one may wait for this long.
        pg=torchft.ProcessGroupGloo(timedelta(seconds=5 if settings is LIGHTHOUSE else 0.2)),
        load_state_dict=lambda state: (model.load_state_dict(state[0]), optimizer.load_state_dict(state[1])),
        state_dict=lambda: (model.state_dict(), optimizer.state_dict()),
        min_replica_size=RANKS - 1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://127.0.0.1:{trial.port}",
        replica_id=f"replica{rank}",
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=100 if settings is LIGHTHOUSE else 40),
    )
    (trial.folder / f"ready{rank}").touch()
    while len(list(trial.folder.glob("ready*"))) < RANKS:
        time.sleep(0.01)
    while (step := manager.current_step()) <= FATAL_STEP:
        manager.start_quorum()
        optimizer.zero_grad()
        trial.loss(model, rank, step).backward()
        # One bucket, by hand: the DDP wrapper of 0.2.0 fails an assertion when Gloo loses a peer.
        gradients = [each.grad for each in model.parameters()]
        manager.allreduce(flat := nn.utils.parameters_to_vector(gradients)).wait()
        if manager.should_commit():
            nn.utils.vector_to_parameters(flat, gradients)
            optimizer.step()
            trial.stepped(rank, manager.current_step() - 1)


def forked(function, trial, services=0):
    """Run the ranks, and after them any services, which never end by themselves."""
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=function, args=(trial, rank)) for rank in range(RANKS + services)]
    try:
        for process in reversed(processes):
            process.start()
        for process in processes[:RANKS]:
            process.join(15)
    finally:
        for process in processes:
            process.kill()
            process.join()


def under_torchrun(trial):
    options = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {RANKS} --max-restarts 1"
    worker = ["-m", __spec__.name, "--worker", trial.folder]
    # With the agent's own store, Gloo trips over the first attempt's keys.
    variables = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), *worker]
    subprocess.run(command, env=variables, check=True, capture_output=True, timeout=120)


def torchrun_worker(trial):
    dist.init_process_group("gloo")
    (model, optimizer), rank, first = trial.build(), dist.get_rank(), 0
    if (checkpoint := trial.folder / "checkpoint").exists():
        first, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    wrapped = nn.parallel.DistributedDataParallel(model)
    for step in range(first, FATAL_STEP + 1):
        optimizer.zero_grad()
        trial.loss(wrapped, rank, step).backward()
        optimizer.step()
        trial.stepped(rank, step)
        if step == FATAL_STEP - 1:
            if rank == 0:
                torch.save((step + 1, model.state_dict(), optimizer.state_dict()), checkpoint)
            dist.barrier()
    dist.destroy_process_group()


def compare(only, repeats):
    routes = [("Elastic", partial(forked, with_elastic), victim, repeats) for victim in (RANKS - 1, 0)]
    if importlib.util.find_spec("torchft"):
        for name, settings, runs in ("torchft", LIGHTHOUSE, 1), ("torchft, tuned", TUNED_LIGHTHOUSE, 3):
            route = partial(forked, partial(with_torchft, settings=settings), services=1)
            routes.append((name, route, RANKS - 1, runs))
    routes.append(("torchrun", under_torchrun, RANKS - 1, 1))
    logging.disable()
    Trial("", 0, 0).build()  # The first optimizer imports much of torch: once, rather than in every rank.
    ports, rows = itertools.count(20000), []
    for name, route, victim, runs in routes:
        if re.search(only, name):
            results = []
            for _ in range(runs):
                with tempfile.TemporaryDirectory() as folder:
                    route(trial := Trial(folder, victim, next(ports)))
                    results.append([1e3 * seconds for seconds in trial.result()])
            usual, recovery = zip(*results, strict=True)
            rows.append(
                [name, victim, runs, statistics.median(usual), statistics.median(recovery), max(recovery)]
            )
    print(f"Medians, with {RANKS} ranks on {len(os.sched_getaffinity(0))} cores")
    headers = ["route", "victim", "runs", "usual step (ms)", "kill to next step (ms)", "worst"]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="the routes to measure")
    parser.add_argument("--repeats", type=int, default=9, help="for Elastic")
    parser.add_argument("--confined", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.worker:
        torchrun_worker(Trial(args.worker, RANKS - 1, 0))
    elif args.confined:
        compare(args.only, args.repeats)
    else:
        quiet = {**os.environ, "TORCH_CPP_LOG_LEVEL": "ERROR"}
        command = offline([sys.executable, "-m", __spec__.name, "--confined", *sys.argv[1:]])
        sys.exit(subprocess.call(command, env=quiet))


if __name__ == "__main__":
    main()
