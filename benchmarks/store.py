"""aiocomm's TCPStore beside torch's libuv one, in one run, over real loopback connections.

    python -m benchmarks.store [--clients 4000] [--repeats 5] [--loop uvloop]

Each server has a process of its own, and each library's clients share another. The libraries take
turns, every result is checked, and the medians are shown.
"""

import argparse
import asyncio
import contextlib
import resource
import statistics
import subprocess
import sys
import time
from datetime import timedelta

import uvloop
from tabulate import tabulate

from aiocomm._store import TCPStore
from benchmarks.harness import hardware, offline

HOST = "127.0.0.1"
VALUE = bytes(range(64))
CALLS = 5000
ITSELF = [sys.executable, "-m", "benchmarks.store", *sys.argv[1:]]


def torch_store(port, *, is_master=False):
    import torch.distributed as dist

    return dist.TCPStore(HOST, port, is_master=is_master, timeout=timedelta(seconds=120), use_libuv=True)


async def serve(library):
    if library == "torch":
        store = torch_store(0, is_master=True)
    else:
        store = await TCPStore.serve(HOST, token="")
    print(store.port, flush=True)
    sys.stdin.read()
    if library == "aiocomm":
        await store.close()


async def aiocomm_calls(port, name, call):
    async with await TCPStore.connect(HOST, port, token="") as store:
        await store.set(name, VALUE if call == "get" else "0")
        began = time.perf_counter()
        if call == "get":
            results = [await store.get(name) for _ in range(CALLS)]
        else:
            results = [await store.add(name, 1) for _ in range(CALLS)]
        return time.perf_counter() - began, results


def torch_calls(port, name, call):
    store = torch_store(port)
    store.set(name, VALUE if call == "get" else "0")
    began = time.perf_counter()
    if call == "get":
        results = [store.get(name) for _ in range(CALLS)]
    else:
        results = [store.add(name, 1) for _ in range(CALLS)]
    return time.perf_counter() - began, results


async def aiocomm_crowd(port, name, size):
    async def client(rank):
        store = await TCPStore.connect(HOST, port, token="")
        await store.set(f"{name}/{rank}", str(rank))
        await store.barrier(name, size)
        return store

    began = time.perf_counter()
    stores = await asyncio.gather(*map(client, range(size)))
    elapsed = time.perf_counter() - began
    values = await stores[0].multi_get([f"{name}/{rank}" for rank in range(size)])
    for store in stores:
        await store.close()
    return elapsed, values


def torch_crowd(port, name, size):
    """Its client blocks, so all arrive and then all wait, as in torchelastic's barrier."""
    began = time.perf_counter()
    stores = []
    for rank in range(size):
        stores.append(store := torch_store(port))
        store.set(f"{name}/{rank}", str(rank))
        if store.add(f"{name}/num_members", 1) == size:
            store.set(f"{name}/last_member", "1")
    for store in stores:
        store.wait([f"{name}/last_member"])
    elapsed = time.perf_counter() - began
    return elapsed, stores[0].multi_get([f"{name}/{rank}" for rank in range(size)])


async def measure(library, port, size):
    """Run each job named on standard input, and print its seconds."""
    if library == "torch":
        torch_store(port)  # Import it before any clock starts.
    print("ready", flush=True)
    expected = {
        "get": [VALUE] * CALLS,
        "add": list(range(1, CALLS + 1)),
        "crowd": [b"%d" % rank for rank in range(size)],
    }
    for number, job in enumerate(map(str.strip, sys.stdin)):
        arguments = port, f"job{number}", size if job == "crowd" else job
        if library == "torch":
            elapsed, results = (torch_crowd if job == "crowd" else torch_calls)(*arguments)
        else:
            elapsed, results = await (aiocomm_crowd if job == "crowd" else aiocomm_calls)(*arguments)
        if results != expected[job]:
            raise SystemExit(f"{library} gave a wrong result for {job}")
        print(elapsed, flush=True)


def compare(options):
    def start(*arguments):
        command = [*ITSELF, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(command, text=True, bufsize=1, **pipes))
        return process, process.stdout.readline().strip()

    def run(client, job):
        time.sleep(0.2)  # The last job's server may still be closing connections.
        print(job, file=client.stdin)
        return float(client.stdout.readline())

    rows = []
    with contextlib.ExitStack() as stack:
        clients = []
        for library in ("aiocomm", "torch"):
            _, port = start("--role=server", f"--library={library}")
            clients.append(start("--role=client", f"--library={library}", f"--port={port}")[0])
        for job, title, scale in [
            ("get", "get, µs", 1e6 / CALLS),
            ("add", "add, µs", 1e6 / CALLS),
            ("crowd", f"{options.clients:,} clients connect, set, barrier, ms", 1e3),
        ]:
            times = [[run(client, job) * scale for client in clients] for _ in range(options.repeats)]
            columns = list(zip(*times, strict=True))
            ours, theirs = map(statistics.median, columns)
            ranges = [f"{min(column):.1f} to {max(column):.1f}" for column in columns]
            rows.append([title, ours, ranges[0], theirs, ranges[1], f"{theirs / ours:.2f}x"])
    print(hardware())
    print(tabulate(rows, ["", "aiocomm", "range", "torch", "range", "speed-up"], "github", floatfmt=".1f"))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--clients", type=int, default=4000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--loop", choices=["uvloop", "asyncio"], default="uvloop")
    for internal in ("--role", "--library", "--port"):
        parser.add_argument(internal, help=argparse.SUPPRESS)
    options = parser.parse_args()
    run = uvloop.run if options.loop == "uvloop" else asyncio.run
    if options.role == "server":
        run(serve(options.library))
    elif options.role == "client":
        run(measure(options.library, int(options.port), options.clients))
    elif options.role == "compare":
        compare(options)
    else:
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        sys.exit(subprocess.call(offline([*ITSELF, "--role=compare"])))


if __name__ == "__main__":
    main()
