"""How fast a job starts: on one host beside torchrun, and over thousands of simulated hosts.

python -m benchmarks.launch
"""

import argparse
import asyncio
import multiprocessing
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import uvloop
from tabulate import tabulate

from aiocomm._cli.launch.rendezvous import HostGroup, HostRange
from aiocomm._store import TCPStore
from benchmarks import harness
from tests.offline import offline

RANKS = 4
RANKS_PER_HOST = 8
TOKEN = "benchmark"

PROGRAMS = {
    "aiocomm": """
import asyncio, numpy, aiocomm
async def main():
    async with aiocomm.init_process_group() as pg:
        total = await pg.allreduce(numpy.array([pg.rank + 1.0]))
        print(f"result {total[0]}\\n", end="", flush=True)
asyncio.run(main())
""",
    "gloo": """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1.0])
dist.all_reduce(total)
print(f"result {total.item()}\\n", end="", flush=True)
dist.destroy_process_group()
""",
}
LAUNCHERS = {"aiocomm": "aiocomm run", "gloo": "torchrun"}


def time_to_first_result(library, script):
    command = offline([*harness.launcher(library, RANKS), script])
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        lines = [(time.perf_counter() - started, line) for line in job.stdout]
    times = [when for when, line in lines if line.endswith(f"result {sum(range(RANKS + 1))}.0\n")]
    if job.returncode or len(times) != RANKS:
        raise RuntimeError(f"{library} failed:\n{''.join(line for _, line in lines)}")
    return times[0]


def compare_starts(repeats):
    times = {name: [] for name in PROGRAMS}
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, "job.py")
        for _ in range(repeats):
            for name, program in PROGRAMS.items():
                script.write_text(program)
                times[name].append(time_to_first_result(name, script))
    medians = {name: statistics.median(values) for name, values in times.items()}
    rows = [
        (LAUNCHERS[name], medians[name], min(each), medians["gloo"] / medians[name])
        for name, each in times.items()
    ]
    print(f"From launch to the first allreduce result, {RANKS} ranks, {repeats} runs each")
    print(tabulate(rows, ["launcher", "median s", "best s", "x torchrun"], floatfmt=".2f"), end="\n\n")


async def launcher_life(store, node, count):
    """What a launcher asks of the store from start to end, with no ranks to run in between."""
    hosts = HostGroup(store, "", HostRange(count, count))
    share = await hosts.assign_ranks(node, RANKS_PER_HOST, 120, leads=node == 0)
    dealt = time.perf_counter()
    outcome, _ = await asyncio.gather(hosts.outcome(), hosts.finish())
    hosts.close()
    if (share.first_rank, share.world_size, outcome) != (node * RANKS_PER_HOST, count * RANKS_PER_HOST, None):
        raise RuntimeError(f"host {node} got {share} and {outcome}")
    return dealt, time.perf_counter()


def lead(count, port):
    async def serve():
        async with await TCPStore.serve(token=TOKEN) as store:
            port.send(store.port)
            await launcher_life(store, 0, count)
            await store.wait_until_alone()

    uvloop.run(serve())


async def follow(count, burst, port):
    dialling = asyncio.Semaphore(burst)

    async def host(node):
        async with dialling:
            store = await TCPStore.connect("127.0.0.1", port, token=TOKEN)
        async with store:
            return await launcher_life(store, node, count)

    started = time.perf_counter()
    dealt, finished = zip(*await asyncio.gather(*map(host, range(1, count))), strict=True)
    return max(dealt) - started, max(finished) - started


def simulate_hosts(counts, burst):
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    context, rows = multiprocessing.get_context("spawn"), []
    for count in sorted({min(count, limit - 100) for count in counts}):
        ours, theirs = context.Pipe()
        leader = context.Process(target=lead, args=(count, theirs), daemon=True)
        leader.start()
        dealt, finished = uvloop.run(follow(count, burst, ours.recv()))
        leader.join()
        rows.append((count, dealt, finished, finished / count * 1e6))
    print("Hosts that each connect over TCP, prove the token, get their ranks and pass the exit barrier")
    print(tabulate(rows, ["hosts", "all have ranks, s", "all have passed, s", "µs a host"], floatfmt=".2f"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["start", "hosts"], help="run one part")
    parser.add_argument("--repeats", type=int, default=5, help="launches of each launcher")
    parser.add_argument("--hosts", type=int, nargs="+", default=[1000, 2000, 4000, 8000, 16000])
    parser.add_argument("--burst", type=int, default=4000, help="most hosts that are connecting at once")
    args = parser.parse_args()
    print(harness.hardware(), end="\n\n")
    if args.only != "hosts":
        compare_starts(args.repeats)
    if args.only != "start":
        simulate_hosts(args.hosts, args.burst)


if __name__ == "__main__":
    main()
