"""NCCL's and CUDA's traps, each sprung in the simulation."""

import asyncio
import contextlib
import itertools
import threading
import time
import weakref

import numpy as np
import pytest

import _cuda
from aiocomm.backends.cuda import ipc, watchdog
from tests.cuda.ranks import pipes_and_sockets, until, world_of
from tests.cuda.simulation import nccl
from tests.cuda.simulation.machine import ILLEGAL_ADDRESS
from tests.signals import Alarm, Interruption, in_modules

both_links = pytest.mark.parametrize("link", ["nccl", "ipc"])


def backend_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("aiocomm-cuda")]


@pytest.fixture(autouse=True)
def brisk_watchdog(monkeypatch):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 0)


async def test_an_aborted_kernel_looks_successful_and_is_not_reported(gpus):
    async with world_of(gpus, "nccl", 3) as world:
        arrays = await world.allreduce()
        futures = [world[rank].allreduce(arrays[rank]) for rank in (0, 1)]
        world[0].fail(None, "abort")
        await until(lambda: all(communicator.closed for communicator in gpus.communicators))
        for rank in world:
            rank.backend.poll()
        assert set(arrays[1].host.view("u1")) == {nccl.GARBAGE}
        assert not any(future.done() for future in futures)


async def test_abort_orders_the_caller_after_the_failed_kernel_and_holds_its_arrays(gpus):
    async with world_of(gpus, "nccl") as world:
        x, _ = await world.allreduce()
        (communicator,) = (each for each in gpus.communicators if each.rank == 0)
        communicator.slow_to_stop = True
        memory, held = x.host, weakref.ref(x)
        with gpus.stream(1) as stream:
            world[0].allreduce(x)
        world[0].fail(None, "abort")
        world[0].backend.abort()
        stream.launch(lambda: memory.fill(5))
        del x
        closing = asyncio.create_task(world[0].backend.close())
        await until(lambda: communicator.stopped)
        assert held() is not None and stream.busy and not closing.done()
        communicator.slow_to_stop = False
        gpus.block_until(lambda: True)
        await closing
        assert list(memory) == [5] * 4 and held() is None


async def test_a_signals_exception_in_a_launch_leaves_the_gpu_to_other_groups(gpus):
    ours = in_modules("aiocomm.backends.cuda.lane", "_cuda.nccl", "_cuda.locks")
    for skip in itertools.count():
        async with world_of(gpus, "nccl") as world:
            x, _ = await world.allreduce()
            interruption = Interruption(skip, ours)
            with contextlib.suppress(Alarm), interruption.armed():
                world[0].allreduce(x)
            locked = _cuda.open_device(1).launching.locked()
            world[0].fail(None, "abort")
        assert not locked, interruption.fired
        if not interruption.fired:
            break
    assert skip > 10


async def test_a_first_launch_that_returns_after_the_abort_writes_only_scratch(gpus, monkeypatch):
    connecting, connected = threading.Barrier(3), threading.Event()

    def slow_connect(self, paths):
        connecting.wait()
        connected.wait()

    monkeypatch.setattr(nccl.Communicator, "connect", slow_connect)
    monkeypatch.setattr(_cuda.nccl, "LAUNCH_SECONDS", (30, 30))
    async with world_of(gpus, "nccl") as world:
        arrays = [rank.array(np.ones(4)) for rank in world]
        for rank in world:
            rank.allreduce(arrays[rank.rank])
        await asyncio.to_thread(connecting.wait)
        for rank in world:
            rank.backend.abort()
        connected.set()
    assert [len(communicator.launches) for communicator in gpus.communicators] == [1, 1]
    assert list(arrays[0].host) == [1] * 4


async def test_a_stuck_collective_is_aborted_while_a_synchronise_has_frozen_the_loop(gpus):
    async with world_of(gpus, "nccl") as world:
        x, _ = await world.allreduce()
        operation = world[0].prepare("allreduce", [x], [x], "sum", deadline=time.monotonic() + 0.02)
        future = world[0].start(operation)
        world[0].backend.block_current_stream(operation)
        x.get()
        assert world.failure.result(0) == (0, operation, "it had not ended on the GPU", True)
        world[0].backend.poll()
        assert not future.done()


@both_links
async def test_blocking_for_a_launch_that_never_comes_raises_at_the_deadline(gpus, link):
    async with world_of(gpus, link) as world:
        x = world[0].array(np.ones(2))
        operation = world[0].prepare("allreduce", [x], [x], "sum", deadline=time.monotonic() + 0.02)
        world[0].start(operation)
        with pytest.raises(RuntimeError, match="never launched"):
            world[0].backend.block_current_stream(operation)
    assert not list(gpus.directory.glob("nccl-*"))  # NCCL was never left waiting for the absent rank


async def test_work_that_nobody_polled_is_not_aborted(gpus):
    async with world_of(gpus, "nccl") as world:
        arrays = await world.allreduce()
        operations = [
            rank.prepare("allreduce", [x], [x], "sum") for rank, x in zip(world, arrays, strict=True)
        ]
        futures = [rank.start(operation) for rank, operation in zip(world, operations, strict=True)]
        for operation in operations:
            operation.deadline = 0
        while not (all(operation.prepared.cleared for operation in operations) or world.failure.done()):
            time.sleep(0.001)
        await world.done(futures)


async def test_a_query_that_never_returns_counts_as_stuck(gpus, monkeypatch):
    monkeypatch.setattr(watchdog, "ANSWER_SECONDS", 0.03)
    async with world_of(gpus, "nccl") as world:
        x, _ = await world.allreduce()
        gpus.gpus[1].answers.clear()
        world[0].allreduce(x, deadline=0)
        assert world.failure.result(30)[2:] == ("CUDA does not answer", True)
        gpus.gpus[1].answers.set()


async def test_an_asynchronous_nccl_error_reaches_the_oldest_pending_operation(gpus):
    async with world_of(gpus, "nccl") as world:
        _, x = await world.allreduce()
        (communicator,) = (each for each in gpus.communicators if each.rank == 1)
        communicator.error = nccl.REMOTE_ERROR
        operations = [world[1].prepare("allreduce", [x], [x], "sum") for _ in range(2)]
        for operation in operations:
            world[1].start(operation)
        assert await world.failed() == (1, operations[0], "NCCL_ERROR_REMOTE_ERROR: simulated", False)


@both_links
async def test_a_cuda_error_is_not_taken_for_pending(gpus, link):
    async with world_of(gpus, link) as world:
        x, _ = await world.allreduce()
        release = gpus.gpus[1].default_stream.hold()
        operation = world[0].prepare("allreduce", [x], [x], "sum")
        world[0].start(operation)
        gpus.gpus[1].error = ILLEGAL_ADDRESS
        release()
        _, failed, reason, timed_out = await world.failed()
        assert failed is operation and "illegal memory access" in reason and not timed_out
    await until(lambda: not backend_threads())
    gpus.held.clear()  # such a GPU frees nothing until the process ends


async def test_communicators_are_aborted_at_once_as_one_can_block_another(gpus, monkeypatch):
    together, close = threading.Barrier(4, timeout=30), nccl.Communicator.free
    monkeypatch.setattr(nccl.Communicator, "free", lambda *a, **k: (together.wait(), close(*a, **k)))
    async with world_of(gpus, "nccl") as world:
        arrays = await world.allreduce()
        await world.done(rank.allreduce(arrays[rank.rank], channel="tagged") for rank in world)
        world[0].fail(None, "abort")


async def test_close_does_not_wait_for_ever_for_a_rank_that_died_while_connecting(gpus, monkeypatch):
    entered, peer_came, connect = threading.Barrier(3), threading.Event(), _cuda.connect
    monkeypatch.setattr(_cuda, "connect", lambda *a: (entered.wait(), peer_came.wait(), connect(*a))[2])
    async with world_of(gpus, "nccl") as world:
        for rank in [*world, *world]:
            rank.allreduce(rank.array(np.ones(2)))
        await asyncio.to_thread(entered.wait)
        world[0].fail(None, "died")
    peer_came.set()
    await until(lambda: len(gpus.communicators) == 2 and not backend_threads())
    assert not any(communicator.launches for communicator in gpus.communicators)


@both_links
async def test_nothing_leaks_across_generations(gpus, link):
    descriptors = []
    for _ in range(3):
        async with world_of(gpus, link) as world:
            x, _ = await world.allreduce()
            world[0].allreduce(x[::2])
            world[0].issue("send", [x], [], peer=1)
            await until(lambda: any("0>1" in key for key, _ in list(world.meetings)))
            world[1].fail(None, "abort")
        assert not gpus.leaks()
        await until(lambda: not backend_threads())
        descriptors.append(pipes_and_sockets())
    assert descriptors[2] <= descriptors[0]


@pytest.mark.hardware(gpus_per_host=2)
@pytest.mark.parametrize(
    ("devices", "allow_ipc", "remedy"),
    [([1, 1], False, "give each rank its own GPU"), ([1, 1, 2], True, "CUDA IPC needs all the ranks")],
)
async def test_placements_that_nccl_refuses_say_why(gpus, devices, allow_ipc, remedy):
    async with world_of(gpus, devices, allow_ipc=allow_ipc) as world:
        for rank in world:
            rank.allreduce(rank.array(np.ones(2)))
        assert f"ranks 0 and 1 share GPU-{1:032x}, which NCCL refuses: {remedy}" in (await world.failed())[2]


@pytest.mark.parametrize(
    "communicators",
    [
        pytest.param(0, id="one host"),
        pytest.param(0, id="one process", marks=pytest.mark.hardware(one_process=True)),
        pytest.param(2, id="two hosts", marks=pytest.mark.hardware(gpus_per_host=2)),
        pytest.param(2, id="no peer access", marks=pytest.mark.hardware(peer_access=False)),
        pytest.param(2, id="neither", marks=pytest.mark.hardware(peer_access=False, one_process=True)),
    ],
)
async def test_messages_use_nccl_only_where_ipc_cannot_reach(gpus, communicators):
    async with world_of(gpus, [1, 1, 2]) as world:
        arrays = [rank.array([rank.rank + 7]) for rank in world]
        for origin, to in ((0, 1), (1, 2), (2, 1), (0, 1)):
            send = world[origin].issue("send", [arrays[origin]], [], peer=to)
            await world.done([send, world[to].issue("recv", [], [arrays[to]], peer=origin)])
        assert [array.host[0] for array in arrays] == [7, 7, 7] and len(gpus.communicators) == communicators


async def test_a_peer_in_another_pid_namespace_is_explained(gpus, monkeypatch):
    monkeypatch.setattr(ipc.os, "readlink", lambda path: "/somebody/else")
    async with world_of(gpus, "ipc") as world:
        for rank in world:
            rank.allreduce(rank.array(np.ones(2)))
        assert "--pid=host" in (await world.failed())[2]


async def test_a_new_size_meets_the_peers_before_nccl_can_wait_for_them(gpus):
    async with world_of(gpus, "nccl") as world:
        await world.allreduce()
        meetings = len(world.meetings)
        world[0].allreduce(world[0].array(np.ones(999, "f4")))
        await until(lambda: len(world.meetings) > meetings)
        assert [len(communicator.connected) for communicator in gpus.communicators] == [1, 1]
        world[0].fail(None, "timeout")
