"""Pushing distilgpt2 to two HTTP servers: `Publisher` beside Gloo's broadcast in an executor.

python -m benchmarks.weight_sync

The servers are those of docs/examples/weight_sync. A push lasts until both have all the weights.
Gloo fills two sets of tensors in turn, made beforehand, so that it too never serves a half-written one.
A `Subscriber` gets its two sets during the first two pushes, which are therefore shown apart.
"""

import argparse
import asyncio
import contextlib
import itertools
from time import monotonic

import aiohttp
import numpy as np
import uvloop
from tabulate import tabulate

import aiocomm
from benchmarks import harness

TRAINER, SERVERS, CLIENT = 0, (1, 2), 3
PUBLISHER, GLOO, FIRST_HTTP_PORT = "tcp://127.0.0.1:29600", "tcp://127.0.0.1:29601", 8000
METHODS = ("aiocomm", "gloo", "no push")
#: What each server is asked, again and again, and the pause between requests.
LOADS = {"none": None, "/version": 0.005, "/score?text=Collectives+are+just+futures.": 0.05}
FILES = ["model.safetensors", "config.json", "tokenizer*.json", "vocab.json", "merges.txt"]
WARM_UP = 2
IDLE_SECONDS = 0.2


def join_gloo(pg, model):
    """The model's state dict."""
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM

    dist.init_process_group("gloo", GLOO, rank=pg.rank, world_size=1 + len(SERVERS))
    return copy_of(AutoModelForCausalLM.from_pretrained(model).state_dict())


def copy_of(weights):
    copies = {tensor.data_ptr(): tensor.clone() for tensor in weights.values()}
    return {name: copies[tensor.data_ptr()] for name, tensor in weights.items()}


def gloo_broadcast(weights):
    import torch.distributed as dist

    untied = {tensor.data_ptr(): tensor for tensor in weights.values()}
    for work in [dist.broadcast(tensor, TRAINER, async_op=True) for tensor in untied.values()]:
        work.wait()
    return weights


@contextlib.asynccontextmanager
async def trainer(pg, model):
    weights = join_gloo(pg, model)

    async def push(method, version):
        weights["transformer.ln_f.bias"][0] = version
        started = monotonic()
        if method == "aiocomm":
            await publisher.publish(weights)
        elif method == "gloo":
            await asyncio.to_thread(gloo_broadcast, weights)
        else:
            await asyncio.sleep(IDLE_SECONDS)
        return started, monotonic()

    async with aiocomm.Publisher(PUBLISHER) as publisher:
        await publisher.wait_for_subscribers(len(SERVERS))
        yield push


@contextlib.asynccontextmanager
async def server(pg, model):
    from docs.examples.weight_sync.server import Model, listen

    first = join_gloo(pg, model)
    spares = itertools.cycle([first, copy_of(first)])
    served = Model(model)
    await listen(served, FIRST_HTTP_PORT + pg.rank)

    async def take(method, version):
        if method == "no push":
            return None
        weights = await (
            updates.receive() if method == "aiocomm" else asyncio.to_thread(gloo_broadcast, next(spares))
        )
        arrived = monotonic()
        assert weights["transformer.ln_f.bias"][0] == version
        await served.run(served.swap, version, weights)
        return arrived

    async with aiocomm.Subscriber(PUBLISHER) as updates:
        yield take


@contextlib.asynccontextmanager
async def requests(load):
    """Gives a list that grows by the start and end of each request."""
    spans, asking = [], LOADS[load] is not None

    async def ask(rank):
        while asking:
            started = monotonic()
            async with http.get(f"http://127.0.0.1:{FIRST_HTTP_PORT + rank}{load}") as response:
                await response.read()
            spans.append((started, monotonic()))
            await asyncio.sleep(LOADS[load])

    async with aiohttp.ClientSession(raise_for_status=True) as http, asyncio.TaskGroup() as tasks:
        for rank in SERVERS:
            tasks.create_task(ask(rank))
        yield spans
        asking = False


async def rounds(pg, pushes, act):
    """For each method, when each of its pushes started and ended. The methods take turns."""
    spans = {method: [] for method in METHODS}
    for version, method in enumerate(METHODS * pushes):
        await pg.barrier()
        (started, ended), *arrivals, _ = await pg.allgather_object(act and await act(method, version))
        spans[method].append((started, ended if method == "no push" else max(arrivals)))
    return spans


def row(load, method, pushes, answers):
    during = [end - start for start, end in answers if any(start < hi and end > lo for lo, hi in pushes)]
    latencies = np.percentile(during, [50, 99]) * 1e3 if during else [None, None]
    seconds = None if method == "no push" else np.median([end - start for start, end in pushes]) * 1e3
    return [load.partition("?")[0], method, seconds, len(during), *latencies]


async def rank_main(args):
    async with aiocomm.init_process_group() as pg:
        if pg.rank != CLIENT:
            async with (trainer if pg.rank == TRAINER else server)(pg, args.model) as act:
                for pushes in [WARM_UP] + [args.pushes] * len(LOADS):
                    await rounds(pg, pushes, act)
                await pg.barrier()
            return
        spans = await rounds(pg, WARM_UP, None)
        for method in METHODS[:2]:
            harness.report(row(f"none, first {WARM_UP} pushes", method, spans[method], []))
        for load in LOADS:
            async with requests(load) as answers:
                spans = await rounds(pg, args.pushes, None)
            for method in METHODS[: 3 if answers else 2]:
                harness.report(row(load, method, spans[method], answers))
        await pg.barrier()


def main(args):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(args.model, allow_patterns=FILES)
    rows = harness.run(
        "aiocomm", 4, "-m", __spec__.name, "--as-rank", "--model", folder, "--pushes", args.pushes
    )
    headers = ["requests", "method", "push, ms", "answers", "median answer, ms", "99th percentile, ms"]
    print(harness.hardware(), tabulate(rows, headers, "github", floatfmt=".1f"), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 model on the hub")
    parser.add_argument("--pushes", type=int, default=9, help="for each method and load")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    uvloop.run(rank_main(args)) if args.as_rank else main(args)
