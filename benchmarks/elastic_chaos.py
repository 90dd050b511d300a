"""Trains with `Elastic` through random faults, and compares the weights with those of one process.

    python -m benchmarks.elastic_chaos [--faults 100] [--seed 0]

The model has tied, rarely used and unused parameters. It is trained with AdamW, a scheduler and clipping,
on uneven micro-batches that leave some ranks no rows. The ranks are forked, so that each starts at once.
"""

import argparse
import collections
import contextlib
import copy
import itertools
import logging
import multiprocessing
import os
import random
import signal
import tempfile
import time
import traceback
from pathlib import Path

import torch
from torch import nn

from aiocomm import blocking
from aiocomm.torch import Elastic

FORKING = multiprocessing.get_context("forkserver")
FORKING.set_forkserver_preload(["torch._dynamo", "aiocomm.torch"])

SYMBOLS, WIDTH = 11, 6
#: Where a rank can be told to kill itself.
MOMENTS = ("forward", "backward", "update", "sending state", "loading state")
FAULTS = ("kill", "kill rank 0", "kill two", "term", "term two", "freeze", "join", *MOMENTS)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS, WIDTH)
        self.hidden, self.rare, self.unused = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head = nn.Linear(WIDTH, SYMBOLS)
        self.head.weight = self.embedding.weight

    def forward(self, symbols):
        x = self.hidden(self.embedding(symbols)).tanh()
        if (rare := symbols == 0).any():
            x = torch.where(rare[:, None], self.rare(x), x)
        return self.head(x)


class Training:
    """One replica. With any `seed` but rank 0's, its first weights are ones that must not count."""

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        self.model = Model().double()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, weight_decay=0.1)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(self.optimizer, 7)
        self.objects = [self.model, self.optimizer, self.scheduler]

    def backward(self, job, step):
        generator = torch.Generator().manual_seed(step)
        self.optimizer.zero_grad()
        for rows, context in (1 + step % 3, job.no_sync()), (2 + step % 7, contextlib.nullcontext()):
            x, y = torch.randint(SYMBOLS, (2, rows), generator=generator)
            share = job.share(rows)
            with context:
                nn.functional.cross_entropy(self.model(x[share]), y[share]).backward()

    def update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.scheduler.step()


class OneProcess:
    """In place of an `Elastic`, for the result that it must match."""

    no_sync = staticmethod(contextlib.nullcontext)

    def share(self, rows):
        return slice(rows)


def undisturbed(training, steps):
    for step in range(steps):
        training.backward(OneProcess(), step)
        training.update()
    return training.model.state_dict()


class Process:
    """A rank that runs `function(process, options, *args)`, and what it shares with its parent."""

    def __init__(self, folder, function, options, args):
        self.rank, self.size, self.step, self.doom = (FORKING.RawValue("i", -1) for _ in range(4))
        self.finishing = FORKING.RawValue("b")
        self.outcome = Path(folder, f"{id(self)}-{time.monotonic_ns()}")
        # The child gets this object before it has the process, which cannot be pickled.
        process = FORKING.Process(target=copy.copy(self).run, args=(function, options, args), daemon=True)
        process.start()
        self.process = process

    def run(self, function, options, args):
        torch.set_num_threads(1)
        logging.disable(logging.WARNING)
        try:
            result = function(self, options, *args)
        except Exception as error:
            result = RuntimeError(f"{type(error).__name__}: {error}\n{traceback.format_exc()}")
        torch.save(result, self.outcome)

    def reach(self, moment):
        if self.doom.value == MOMENTS.index(moment):
            os.kill(os.getpid(), signal.SIGKILL)

    def signal(self, number):
        os.kill(self.process.pid, number)

    def result(self):
        """What its function returned, or None if it was killed."""
        self.process.join(60)
        if self.process.exitcode == -signal.SIGKILL:
            return None
        assert self.process.exitcode == 0, f"a rank ended with status {self.process.exitcode}"
        if isinstance(result := torch.load(self.outcome, weights_only=False), RuntimeError):
            raise result
        return result


class Job:
    """`size` ranks that run `function`, and the store that newcomers find them through."""

    def __init__(self, size, function, *args, **options):
        self._stack = contextlib.ExitStack()
        self._folder = self._stack.enter_context(tempfile.TemporaryDirectory())
        store = self._stack.enter_context(blocking.Store.serve("127.0.0.1", 0))
        self._function, self._args = function, args
        self._options = {"init_method": store.wrapped.url, "timeout": 40, **options}
        self.processes = []
        for rank in range(size):
            self.start(rank=rank, world_size=size)

    def start(self, *args, **options):
        """By default a newcomer, with the others' arguments."""
        options = {**self._options, "join": "rank" not in options, **options}
        self.processes.append(Process(self._folder, self._function, options, args or self._args))
        return self.processes[-1]

    def results(self):
        return [process.result() for process in self.processes]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self.processes:
            each.process.kill()
            each.process.join()
            each.process.close()
        self._stack.close()


class Tripwire:
    def __init__(self, process):
        self._process = process

    def state_dict(self):
        self._process.reach("sending state")
        return {}

    def load_state_dict(self, _):
        self._process.reach("loading state")


def train(process, options, doom=None):
    if doom is not None:
        process.doom.value = MOMENTS.index(doom)
    training = Training(options.get("rank", os.getpid()))
    training.model.hidden.register_forward_hook(lambda *_: process.reach("forward"))
    # By then the first buckets are on their way.
    training.model.embedding.weight.register_hook(lambda _: process.reach("backward"))
    with Elastic(*training.objects, Tripwire(process), bucket_cap_mb=1e-4, **options) as job:
        for step in job.steps(10**9):
            time.sleep(0.002)
            training.backward(job, step)
            if job.sync(finishing := torch.tensor(float(process.finishing.value))):
                process.reach("update")
                training.update()
                process.rank.value, process.size.value, process.step.value = job.rank, job.world_size, step
                if finishing:
                    break
    return job.step, training.model.state_dict()


def until(condition, job):
    deadline = time.monotonic() + 60
    while not condition():
        for each in job.processes:
            if each.process.exitcode is not None:
                each.result()
        assert time.monotonic() < deadline, "the job is stuck"
        time.sleep(0.002)


def settle(job, members):
    """Wait until `members`, and no others, have finished another step."""
    step = max(each.step.value for each in job.processes) + 1
    until(lambda: all(each.step.value > step and each.size.value == len(members) for each in members), job)
    members.sort(key=lambda each: each.rank.value)


def inflict(fault, job, members, rng):
    victims = rng.sample(members, 2 if fault.endswith(" two") else 1)
    if fault in ("kill rank 0", "sending state"):
        victims = members[:1]
    if fault == "join":
        members.append(job.start())
    elif fault == "freeze":
        victims[0].signal(signal.SIGSTOP)
        settle(job, [each for each in members if each is not victims[0]])
        victims[0].signal(signal.SIGCONT)
    elif fault == "loading state":
        assert job.start(fault).result() is None
    else:
        for victim in victims:
            members.remove(victim)
            if fault in MOMENTS:
                victim.doom.value = MOMENTS.index(fault)
            else:
                victim.signal(signal.SIGTERM if fault.startswith("term") else signal.SIGKILL)
        if fault == "sending state":
            members.append(job.start())
        for victim in victims:
            assert (victim.result() is not None) == fault.startswith("term")


def run(faults, seed, timeout=40):
    """The number of steps, and the largest difference from one process's weights."""
    rng = random.Random(seed)
    with Job(3, train, timeout=timeout) as job:
        members = list(job.processes)
        for fault in faults:
            size = rng.randint(3, 5)
            members += [job.start() for _ in range(size - len(members))]
            settle(job, members)
            time.sleep(rng.random() * 0.005)
            inflict(fault, job, members, rng)
            settle(job, members)
        for each in members:
            each.finishing.value = True
        results = [each.result() for each in members]
    for one, other in itertools.pairwise(results):
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    steps, weights = results[0]
    expected = undisturbed(Training(), steps)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-9)
    return steps, max((weights[name] - expected[name]).abs().max().item() for name in expected)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=2, help="how long a frozen rank holds up the rest")
    args = parser.parse_args()
    faults = random.Random(args.seed).choices(FAULTS, k=args.faults)
    steps, difference = run(faults, args.seed, args.timeout)
    print(", ".join(f"{count} {fault}" for fault, count in collections.Counter(faults).most_common()))
    print(f"After {steps} steps the replicas are identical, and within {difference:.1e} of one process.")


if __name__ == "__main__":
    main()
