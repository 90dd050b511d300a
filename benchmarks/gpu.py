"""GPU costs beside torch's NCCL backend, in one run. It needs a GPU, CuPy and a CUDA build of torch.

    python -m benchmarks.gpu [latency] [collectives] [recovery]

`collectives` has a rank on every GPU. With fewer GPUs than ranks, each rank poses to NCCL as a host of
its own. NCCL then runs over loopback sockets, and the processes take turns on the GPU.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
from time import monotonic, perf_counter

import numpy as np
import uvloop
from tabulate import tabulate

import _cuda
import aiocomm
from tests.offline import offline

MIB = 1 << 20
BURST = 30  # few enough that aiocomm launches them all in the call, and hands none to its thread


def report(pg, title, headers, rows):
    if pg.rank == 0:
        print(f"\n{title}\n{tabulate(rows, headers, floatfmt='.2f')}", flush=True)


def target(pg, what, measured, limit, unit):
    """A line for `benchmarks.check_gpus` to read."""
    if pg.rank == 0:
        print("target", json.dumps([what, measured, limit, unit]), flush=True)


async def medians(contenders, rounds, repeats=1):
    """Each contender's median seconds. They take turns, so that drift hits them all alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, once in contenders.items():
            for _ in range(repeats):
                started = perf_counter()
                await once()
                times[name].append(perf_counter() - started)
    return {name: statistics.median(seconds[repeats:]) for name, seconds in times.items()}


async def longest_stall(operation):
    """In ms: the most that a 1 ms timer was late while `operation()` ran."""
    lateness = [0.0]

    async def tick():
        while True:
            started = perf_counter()
            await asyncio.sleep(0.001)
            lateness.append(perf_counter() - started - 0.001)

    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0.002)
    await operation()
    await asyncio.sleep(0.002)
    ticker.cancel()
    return max(lateness) * 1e3


def start_torch(pg, port, device):
    import torch
    import torch.distributed as dist

    place = {"rank": pg.rank, "world_size": pg.world_size, "device_id": torch.device(device)}
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{port + 1}", **place)
    return dist


async def polled(dist, x):
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        await asyncio.sleep(0)


async def latency(join, port, device):
    """One rank, so no kernel: pure overhead."""
    import cupy
    import torch

    tensor, array = torch.ones(2, device=device), cupy.ones(2, "f4")
    async with join() as pg:
        dist, loop = start_torch(pg, port, device), asyncio.get_running_loop()

        async def called_back():
            done = loop.create_future()
            result = dist.all_reduce(tensor, async_op=True).get_future_result()
            result.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set_result, None))
            await done

        ours = {"torch tensor": lambda: pg.allreduce(tensor), "CuPy array": lambda: pg.allreduce(array)}
        times = await medians({**ours, "polled": lambda: polled(dist, tensor)}, 10, 300)
        times |= await medians({"future": called_back}, 8)
        assert tensor.tolist() == array.tolist() == [1, 1]
        rows = [
            (
                name,
                times[name] * 1e6,
                *(times[peer] * unit for peer, unit in (("polled", 1e6), ("future", 1e3))),
            )
            for name in ours
        ]
        rows = [(*row, row[2] / row[1], row[3] * 1e3 / row[1]) for row in rows]
        headers = ("", "aiocomm µs", "torch polled µs", "get_future_result ms", "x polled", "x future")
        report(pg, "Issue to completion seen, 1 rank", headers, rows)
        target(pg, "issue to completion seen", times["torch tensor"] / times["polled"], 0.5, "x torch's time")
        dist.destroy_process_group()


async def collectives(join, port, device):
    import torch

    async def checked(pg, x):
        pattern = (torch.arange(x.numel(), device=x.device) % 3).to(x.dtype)
        x.copy_(pattern * (pg.rank + 1))
        await pg.allreduce(x)
        assert torch.equal(x, pattern * sum(range(pg.world_size + 1)))
        x.zero_()

    def ring(pg, x, y):
        size = pg.world_size
        return asyncio.gather(pg.send(x, (pg.rank + 1) % size), pg.recv(y, (pg.rank - 1) % size))

    async def torchs_ring(pg, x, y):
        size = pg.world_size
        calls = [
            dist.P2POp(dist.isend, x, (pg.rank + 1) % size),
            dist.P2POp(dist.irecv, y, (pg.rank - 1) % size),
        ]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        torch.cuda.synchronize()

    small = torch.zeros(2, device=device)
    tree = [torch.zeros(4, device=device) for _ in range(1000)]
    large, spare = torch.zeros((2, 256 * MIB // 4), device=device)
    async with join(name="nccl", backend="nccl") as nccl, join(name="auto") as auto:
        stalls = {
            "the first allreduce": await longest_stall(lambda: nccl.allreduce(small)),
            "the first message": await longest_stall(lambda: ring(auto, small, spare[:2])),
            "256 MiB": await longest_stall(lambda: nccl.allreduce(large)),
            "128 MiB, strided": await longest_stall(lambda: nccl.allreduce(large[::2])),
            "1,000 tiny tensors": await longest_stall(lambda: nccl.allreduce(tree)),
        }
        for name, stall in stalls.items():
            target(nccl, f"longest loop stall: {name}", stall, 2, "ms")

        dist = start_torch(nccl, port, device)
        await issuing(nccl, dist, small)
        rows = []
        for dtype in (torch.float32, torch.bfloat16):
            for size, rounds in ((MIB, 10), (64 * MIB, 6), (256 * MIB, 2)):
                x = large[: size // 4].view(dtype)
                await checked(nccl, x)
                await checked(auto, x)
                contenders = {
                    "torch": lambda x=x: polled(dist, x),
                    "nccl": lambda x=x: nccl.allreduce(x),
                    "auto": lambda x=x: auto.allreduce(x),
                }
                times = await medians(contenders, rounds, 3)
                rows.append(
                    (f"allreduce, {dtype}, {size // MIB} MiB", *(each * 1e3 for each in times.values()))
                )
                if size >= 64 * MIB:
                    target(nccl, rows[-1][0], times["nccl"] / times["torch"], 1.03, "x torch's time")
        for size in (MIB, 64 * MIB):
            x, y = large[: size // 4], spare[: size // 4]
            contenders = {
                "torch": lambda x=x, y=y: torchs_ring(nccl, x, y),
                "nccl": lambda x=x, y=y: ring(nccl, x, y),
                "auto": lambda x=x, y=y: ring(auto, x, y),
            }
            times = await medians(contenders, 4, 3)
            rows.append((f"a ring of messages, {size // MIB} MiB", *(each * 1e3 for each in times.values())))
        report(
            nccl, f"Milliseconds on {nccl.world_size} ranks", ("", "torch", 'backend="nccl"', '"auto"'), rows
        )
        dist.destroy_process_group()


async def issuing(pg, dist, tensor):
    import cupy
    import torch

    array = cupy.zeros(2, "f4")  # on the GPU that torch made current
    await pg.allreduce(array)
    contenders = {
        "aiocomm, torch tensor": lambda: pg.allreduce(tensor),
        "aiocomm, CuPy array": lambda: pg.allreduce(array),
        "torch, async_op": lambda: dist.all_reduce(tensor, async_op=True),
        "torch, on the current stream": lambda: dist.all_reduce(tensor),
    }
    times = {name: [] for name in contenders}
    for _ in range(8):
        for name, issue in contenders.items():
            await pg.barrier()
            started = perf_counter()
            works = [issue() for _ in range(BURST)]
            times[name].append((perf_counter() - started) / BURST * 1e6)
            await asyncio.gather(*filter(asyncio.isfuture, works))
            torch.cuda.synchronize()
    costs = {name: statistics.median(each[1:]) for name, each in times.items()}
    rows = [(name, cost, cost / costs["torch, async_op"]) for name, cost in costs.items()]
    report(pg, f"Host time to issue, in bursts of {BURST}", ("", "µs", "of async_op"), rows)
    target(pg, "time to issue", rows[0][2], 0.5, "x torch's time")


async def bare_recovery(pg, x, device):
    """Seconds for NCCL alone to abort a stuck allreduce, connect two ranks and give their first result."""
    gpu = _cuda.open_device(device)
    stream, event = gpu.new_stream(), gpu.new_event()

    async def connect(size):
        identifier = await pg.broadcast_object(_cuda.unique_id() if pg.rank == 0 else None)
        return _cuda.connect(identifier, pg.rank, size) if pg.rank < size else None

    def allreduce(communicator, wait=True):
        communicator.bind("allreduce", x.size, "float32", "sum", 0, stream)(x.data.ptr, x.data.ptr)
        if wait:
            gpu.record(event, stream)
            gpu.synchronize(event)

    communicator = await connect(3)
    allreduce(communicator)
    if pg.rank < 2:
        allreduce(communicator, wait=False)
    await pg.barrier()
    started = monotonic()
    communicator.close(abort=True)
    if communicator := await connect(2):
        allreduce(communicator)
    seconds = monotonic() - started
    if communicator:
        communicator.close(abort=False)
    return seconds


async def recovery(join, port, device):
    import cupy

    cupy.cuda.Device(device).use()
    x = cupy.zeros(1024, "f4")
    async with join(backend="nccl") as pg:
        bare = await bare_recovery(pg, x, device)
        await pg.allreduce(x)
        killed = await pg.broadcast_object(monotonic(), root=2)
        if pg.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with contextlib.suppress(aiocomm.PeerLostError):
            await pg.allreduce(x)
        await pg.recover()
        x = cupy.asarray(np.arange(x.size, dtype="f4") * (pg.rank + 1))
        await pg.allreduce(x)
        ours = monotonic() - killed
        assert (x.get() == np.arange(x.size) * 3).all()
        headers = ("aiocomm s", "NCCL's abort, init and first result s", "ours / NCCL")
        report(pg, "From a kill to the survivors' next result, 3 ranks", headers, [(ours, bare, ours / bare)])


SECTIONS = {"latency": latency, "collectives": collectives, "recovery": recovery}


def size_of(section, gpus):
    return {"latency": 1, "collectives": max(gpus, 2), "recovery": 3}[section]


def run_rank(section, rank, port, gpus):
    function, size = SECTIONS[section], size_of(section, gpus)
    if gpus < size:
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")

    def join(**options):
        return aiocomm.init_process_group(
            f"tcp://127.0.0.1:{port}", rank=rank, world_size=size, timeout=60, **options
        )

    if section != "recovery":
        import torch

        torch.cuda.set_device(rank % gpus)
    uvloop.run(function(join, port, rank % gpus))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", default=[*SECTIONS, "recovery", "recovery"])
    parser.add_argument("--no-namespace", action="store_true", help="stay in this network namespace")
    arguments = parser.parse_args()
    if not arguments.no_namespace:
        sys.exit(
            subprocess.call(
                offline([sys.executable, "-m", "benchmarks.gpu", "--no-namespace", *sys.argv[1:]])
            )
        )
    machine = _cuda.describe()
    if machine.problems or not machine.devices:
        sys.exit("; ".join(map(": ".join, machine.problems)) or "this benchmark needs a GPU")
    print(f"{'; '.join(machine.devices)}; NCCL {machine.nccl}, CuPy {machine.cupy}", flush=True)
    spawn = multiprocessing.get_context("spawn")
    for number, section in enumerate(arguments.sections):
        place = (29500 + 2 * number, len(machine.devices))
        ranks = [
            spawn.Process(target=run_rank, args=(section, r, *place))
            for r in range(size_of(section, place[1]))
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks[:2]):
            sys.exit(f"{section} failed")


if __name__ == "__main__":
    main()
