"""What must hold on the simulated GPUs and on real ones alike. Every rank is a process.

The first tests are of CUDA and NCCL themselves: where they fail on a real GPU, the simulation is wrong.
"""

import asyncio
import contextlib
import ctypes
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import _cuda
import aiocomm
from _cuda import driver
from aiocomm.testing import check_conformance
from tests.cuda.machines import CuPy, placements, use_own_gpu
from tests.cuda.ranks import pipes_and_sockets, until
from tests.test_train_example import assert_same, weights


async def test_the_driver_is_as_simulated(machine):
    await machine.run(driver_facts, 1, "own")


async def driver_facts(pg):
    assert driver.libcuda().cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) == 3  # not initialised
    gpu = await asyncio.to_thread(_cuda.open_device, int(os.environ["OWN_GPU"]))
    assert _cuda.current_device() is None
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_CONTEXT"):
        gpu.new_stream()

    def share():
        gpu.adopt_thread()
        pointer, handle = gpu.share(1 << 21)
        assert _cuda.device_of(pointer + 5) == _cuda.current_device() == gpu.index
        with pytest.raises(RuntimeError):
            driver.fetch(
                ctypes.c_void_p, "cuIpcOpenMemHandle_v2", driver.IpcHandle.from_buffer_copy(handle), 1
            )
        gpu.unshare(handle)

    await asyncio.to_thread(share)


async def test_nccl_is_as_simulated(machine):
    await machine.run(nccl_facts, 2, "hosts")


async def nccl_facts(pg):
    import cupy

    gpu = _cuda.open_device(use_own_gpu())
    stream, event = gpu.new_stream(), gpu.new_event()
    identifier = await pg.broadcast_object(await asyncio.to_thread(_cuda.unique_id))
    x = cupy.array([math.nan if pg.rank else 1.0])
    x.get()

    def launch():
        gpu.adopt_thread()
        communicator.bind("allreduce", 1, "float64", "max", 0, stream)(x.data.ptr, x.data.ptr)
        gpu.record(event, stream)

    communicator = await asyncio.to_thread(
        lambda: gpu.adopt_thread() or _cuda.connect(identifier, pg.rank, 2)
    )
    await asyncio.to_thread(launch)
    assert gpu.synchronize(event, 30) and x.item() == 1  # NaN loses
    if pg.rank == 0:
        await asyncio.to_thread(launch)
        assert not gpu.synchronize(event, 0.1)
    await pg.barrier()
    await asyncio.to_thread(communicator.close, abort=True)
    assert gpu.query(event) == 0  # an aborted kernel looks successful


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("placement", "size"), [("own", None), ("hosts", 2), ("shared", 2)])
async def test_conformance(machine, placement, size):
    await machine.run(conform, size or min(max(machine.gpus, 3), 8), placement)


async def conform(pg):
    use_own_gpu()
    await check_conformance(pg, CuPy(), 80 + pg.world_size)


@pytest.mark.parametrize("placement", ["own", "hosts"])
async def test_all_pairs_exchange_with_one_hardware_queue(machine, placement):
    await machine.run(exchange_all, 4, placement, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})


async def exchange_all(pg, device=None):
    import cupy

    if device is None:
        use_own_gpu()
    peers = [peer for peer in range(pg.world_size) if peer != pg.rank]
    for count in (3, 70_000):
        given = {peer: cupy.array(np.arange(count) + 100 * pg.rank + peer) for peer in peers}
        got = {peer: cupy.zeros(count, int) for peer in peers}
        receives = [pg.recv(got[peer], peer) for peer in peers]
        await asyncio.gather(*receives, *(pg.send(given[peer], peer) for peer in peers))
        for peer in peers:
            np.testing.assert_array_equal(got[peer].get(), np.arange(count) + 100 * peer + pg.rank)


async def test_ranks_that_share_a_gpu_mix_with_ranks_that_do_not(machine):
    assert await machine.run(mix, 3, "own", machine.gpus) == [[6, 6]] * 3


async def mix(pg, gpus):
    import cupy

    cupy.cuda.Device((pg.rank // 2 + 1) % gpus).use()
    return (await pg.allreduce(cupy.full(2, pg.rank + 1))).tolist()


@pytest.mark.parametrize("placement", ["own", "hosts"])
async def test_a_process_that_has_not_started_cuda_receives(machine, placement):
    await machine.run(receive_first, 2, placement)


async def receive_first(pg):
    import cupy

    gpu = use_own_gpu() if pg.rank == 0 else int(os.environ["OWN_GPU"])
    place = {"store": pg.store, "rank": pg.rank, "world_size": 2, "name": "on the GPU"}
    async with aiocomm.init_process_group(**place, device=gpu) as group:
        got = await group.broadcast_object(None if pg.rank else {"w": cupy.array([1, 2, 3])})
    assert got["w"].device.id == gpu and got["w"].tolist() == [1, 2, 3]


@placements
async def test_a_message_passes_a_waiting_collective(machine, placement):
    await machine.run(message_first, 2, placement)


async def message_first(pg):
    import cupy

    use_own_gpu()
    # Made now, and each path used once: loading a kernel or connecting can wait for the collective.
    x, y, bits = cupy.ones(4), cupy.arange(4) + pg.rank, cupy.array([1 + pg.rank])
    await pg.allreduce(x)
    await pg.allreduce(bits, "band", tag="t", out=cupy.array([0]))
    await (pg.recv(cupy.zeros(1), 0) if pg.rank else pg.send(cupy.zeros(1), 1))
    if pg.rank == 0:
        await asyncio.gather(pg.allreduce(x), pg.send(y[::-1], 1), pg.allreduce(bits, "bor", tag="t"))
    else:
        await asyncio.gather(pg.recv(y, 0), pg.allreduce(bits, "bor", tag="t"))
        await pg.allreduce(x)
        assert y.tolist() == [3, 2, 1, 0]
    assert x.tolist() == [4] * 4 and bits.tolist() == [3]


@pytest.mark.parametrize("placement", ["own", "shared"])
async def test_a_kill_and_recovery(machine, placement):
    async with machine.start(survive, 3, placement) as ranks:
        assert [await rank.result() for rank in ranks[:2]] == [(2,), (2,)]


async def survive(pg):
    import cupy

    use_own_gpu()
    x = cupy.zeros(1 << 20, "f4")
    with pytest.raises(aiocomm.PeerLostError) as caught:
        for step in range(9):
            x.fill(step + pg.rank)
            work = pg.allreduce(x)
            if pg.rank == 2 and step == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            await work
            assert (x.get() == 3 * step + 3).all()
    await pg.recover()
    x.fill(pg.rank + 1)
    assert ((await pg.allreduce(x)).get() == 3).all()
    return caught.value.ranks


@pytest.mark.parametrize("placement", ["hosts", "shared"])
async def test_timeouts_free_a_frozen_loop_and_recovery_leaks_nothing(machine, placement):
    await machine.run(time_out, 2, placement)


async def time_out(pg):
    import cupy

    use_own_gpu()
    x, pipes = cupy.zeros(1 << 18, "f4"), []
    for frozen in (False, True, False):
        x.fill(1)
        assert (await pg.allreduce(x[::2])).get()[-1] == 2
        await pg.allreduce(x)
        if pg.rank == 0:
            started, work = time.monotonic(), pg.allreduce(x, timeout=0.3)
            if frozen:
                with contextlib.suppress(RuntimeError):  # IPC launches nothing until the peer has come
                    work.block_current_stream()
                x.get()
            with pytest.raises(aiocomm.CommTimeoutError) as caught:
                await work
            assert caught.value.ranks == (1,) and time.monotonic() - started < 20
        else:
            await until(lambda: pg.error)
        await pg.recover()
        await until(
            lambda: not any(thread.name.startswith("aiocomm-cuda") for thread in threading.enumerate())
        )
        await pg.barrier()
        pipes.append(pipes_and_sockets())
    assert pipes[2] <= pipes[0] + 2


async def test_nccl_on_one_gpu_is_refused_with_the_remedy(machine):
    with pytest.raises(aiocomm.CommError, match="which NCCL refuses"):
        await machine.run(message_first, 2, "shared", backend="nccl")


async def test_nonblocking_communicators_are_refused_with_the_remedy(machine):
    with pytest.raises(aiocomm.CommError, match="remove NCCL_COMM_BLOCKING=0"):
        await machine.run(message_first, 2, "hosts", env={"NCCL_COMM_BLOCKING": "0"})


async def test_the_interpreter_exits_with_a_stuck_kernel(machine):
    async with machine.start(walk_away, 2, "hosts") as ranks:
        assert await asyncio.wait_for(ranks[0].wait(), 60) == 0
        assert "Traceback" not in ranks[0].output


async def walk_away(pg):
    import cupy

    use_own_gpu()
    x, never_closed = cupy.ones(4), await pg.new_group([0, 1])
    await never_closed.allreduce(x)
    if pg.rank == 1:
        await asyncio.Future()
    never_closed.allreduce(x)


def test_the_example_trains_to_the_weights_of_the_cpu(machine, tmp_path):
    alone = weights(tmp_path, None)
    for ranks in sorted({2, max(machine.gpus, 2)}):
        assert_same(weights(tmp_path, ranks, "--device", "cuda", **machine.variables), alone)


def test_the_doctor_finds_nothing_wrong(machine):
    command = [sys.executable, "-m", "aiocomm", "doctor"]
    report = subprocess.run(command, env={**os.environ, **machine.variables}, capture_output=True, text=True)
    assert re.search(r"ok +self-test +GPU", report.stdout), report.stdout + report.stderr
    assert report.returncode == 0, report.stdout
