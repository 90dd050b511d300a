"""A training step with DDP on our backend, with DDP on Gloo and with `Elastic`, and one allreduce.

    python benchmarks/ddp.py [--ranks 2] [--seconds 3]

All run in the same processes and take turns, so they meet the same noise. "Alone" is the same step
in groups of one rank: what it would cost if moving data were free.
"""

import argparse
import contextlib
import functools
import itertools
import os
import statistics
import time

import harness
from tabulate import tabulate

ROUNDS = 6


def workloads(stack):
    """For each name, a function from a process group, or None for `Elastic`, to a step."""
    import torch
    import torch.distributed as dist
    from torch import nn

    from aiocomm.torch import Elastic

    def training(make_model, batch_shape, group):
        torch.manual_seed(0)
        model, batch = make_model(), torch.randn(batch_shape)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        if group is None:
            job = stack.enter_context(Elastic(model, optimizer))
            return functools.partial(elastic_step, job, job.steps(10**9), model, optimizer, batch)
        model = nn.parallel.DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)

        def step():
            optimizer.zero_grad(set_to_none=False)
            model(batch).square().mean().backward()
            optimizer.step()

        return step

    def elastic_step(job, steps, model, optimizer, batch):
        next(steps)
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        if job.sync():
            optimizer.step()

    def mlp(width, depth):
        return nn.Sequential(*itertools.chain(*((nn.Linear(width, width), nn.Tanh()) for _ in range(depth))))

    def transformer():
        layer = functools.partial(nn.TransformerEncoderLayer, 256, 4, 1024, dropout=0, batch_first=True)
        return nn.Sequential(layer(), layer())

    def allreduce(group):
        return functools.partial(dist.all_reduce, torch.zeros(2), group=group)

    def blocking(group):
        if dist.get_backend(group) == "gloo":
            return allreduce(group)
        array = torch.zeros(2).numpy()
        return lambda: group.group.allreduce(array).result()

    return {
        "pg.allreduce(x).result(), 8 B": blocking,
        "dist.all_reduce, 8 B": allreduce,
        "MLP, 33 KiB of gradients, batch 1": functools.partial(training, lambda: mlp(64, 2), (1, 64)),
        "MLP, 4 MiB of gradients, batch 1": functools.partial(training, lambda: mlp(512, 4), (1, 512)),
        "MLP, 64 MiB of gradients, batch 1": functools.partial(training, lambda: mlp(1024, 16), (1, 1024)),
        "transformer, 6 MiB, 512 tokens": functools.partial(training, transformer, (4, 128, 256)),
    }


def times_of(step, count):
    times = []
    for _ in range(count):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times


def measure(seconds):
    import torch
    import torch.distributed as dist

    import aiocomm.torch  # noqa: F401

    dist.init_process_group("aiocomm")
    groups = [dist.group.WORLD, dist.new_group(backend="gloo"), dist.new_subgroups(1)[0]]
    for name, make in workloads(stack := contextlib.ExitStack()).items():
        steps = [make(group) for group in groups] + ([] if "8 B" in name else [make(None)])
        # DDP sorts its buckets after the first step, so the warm-up takes three.
        cost = torch.tensor(sum(times_of(step, 3)[-1] for step in steps))
        dist.broadcast(cost, 0)
        count = max(2, int(seconds / ROUNDS / cost.item()))
        times = [[] for _ in steps]
        for _, side in itertools.product(range(ROUNDS), range(len(steps))):
            dist.barrier()
            times[side] += times_of(steps[side], count)
        stack.close()
        if dist.get_rank() == 0:
            harness.report([name, *map(statistics.median, times)])
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each workload")
    options = parser.parse_args()
    if "AIOCOMM_RUN_ID" in os.environ:
        return measure(options.seconds)
    results = harness.run("aiocomm", options.ranks, __file__, "--seconds", options.seconds)
    rows = [
        (name, ours * 1e3, gloo * 1e3, f"{gloo / ours:.2f}x", alone * 1e3, *(each * 1e3 for each in elastic))
        for name, ours, gloo, alone, *elastic in results
    ]
    print(f"{harness.hardware()}, {options.ranks} ranks; medians")
    headers = ["", "aiocomm (ms)", "Gloo (ms)", "speed-up", "alone (ms)", "Elastic (ms)"]
    print(tabulate(rows, headers, "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
