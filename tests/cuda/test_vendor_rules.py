"""CUDA's and NCCL's rules, with each rank on its own loop. The simulation punishes breaking them."""

import asyncio
import collections
import random
import threading

import ml_dtypes
import numpy as np
import pytest

import _cuda
import aiocomm
from aiocomm.testing import check_conformance, local_groups
from tests.cuda.machines import CuPy
from tests.cuda.ranks import on_own_loops, until, world_of
from tests.cuda.simulation import nccl
from tests.cuda.test_contract import exchange_all
from tests.group.requests import serve

EIGHT = range(1, 9)


def hardware(id, *values, **options):
    return pytest.param(*values, id=id, marks=pytest.mark.hardware(**options))


@pytest.mark.parametrize(
    "devices",
    [hardware("one", [4]), hardware("three hosts", [1, 2, 3], gpus_per_host=1), hardware("mixed", [1, 1, 2])],
)
def test_conformance(gpus, devices):
    class WithBfloat16(CuPy):
        dtypes = (*CuPy.dtypes, ml_dtypes.bfloat16)

    on_own_loops(gpus, devices, lambda pg, _: check_conformance(pg, WithBfloat16(), 50 + pg.world_size))
    assert not gpus.gpus[0].started


@pytest.mark.hardware(queues=1, resident=1)
@pytest.mark.parametrize(
    "most",
    [
        hardware("one host", 0, gpus_per_host=9),
        hardware("two hosts", 4, gpus_per_host=5),
        hardware("eight hosts", 7, gpus_per_host=1),
    ],
)
def test_all_pairs_exchange_on_eight_ranks(gpus, most):
    on_own_loops(gpus, EIGHT, exchange_all)
    assert max(collections.Counter(each.gpu for each in gpus.communicators).values(), default=0) == most


@pytest.mark.hardware(queues=1, resident=1, gpus_per_host=1)
def test_messages_and_collectives_in_any_order_with_one_hardware_queue(gpus):
    async def main(pg, gpu):
        shuffler, size = random.Random(pg.rank), pg.world_size
        for step in range(15):
            total, mine, got = (gpus.array([value], gpu) for value in (step, step + pg.rank, -1))
            calls = [(pg.allreduce, total), (pg.send, mine, (pg.rank + 1) % size), (pg.recv, got)]
            works = []
            for function, *arguments in shuffler.sample(calls, 3):
                works.append(function(*arguments))
                await asyncio.sleep(shuffler.choice([0, 0, 0.002, 0.005]))
            await asyncio.gather(*works)
            assert (total.host[0], got.host[0]) == (size * step, step + (pg.rank - 1) % size)

    on_own_loops(gpus, [1, 2, 3], main, timeout=20)


@pytest.mark.hardware(gpus_per_host=1)
@pytest.mark.parametrize(("count", "op"), [(900, "sum"), (600, "avg")])
def test_a_launch_that_connects_does_not_lock_out_the_message_that_its_peer_awaits(gpus, count, op):
    async def main(pg, gpu):
        x, message = gpus.array(np.ones(count), gpu), gpus.array([pg.rank], gpu)
        await pg.allreduce(gpus.array(np.ones(600), gpu))
        if pg.rank == 0:
            await asyncio.gather(pg.allreduce(x, op), pg.send(message, 1))
        else:
            await pg.recv(message, 0)
            await pg.allreduce(x, op)
        return x.host[0], message.host[0]

    assert on_own_loops(gpus, [1, 2], main, timeout=20) == [(1 + (op == "sum"), 0)] * 2


def test_an_empty_exchange_can_be_repeated(gpus):
    async def main(pg, gpu):
        return [(await pg.alltoall(gpus.array(np.ones((2, 0)), gpu))).shape for _ in range(9)][-1]

    assert on_own_loops(gpus, [1, 2], main) == [(2, 0)] * 2


def test_first_launches_of_several_communicators_take_turns(gpus):
    async def main(pg, gpu):
        groups = [pg, await pg.split(0), await pg.split(0)]
        for count in (1, 10, 100):
            arrays = {group: gpus.array(np.ones(count), gpu) for group in groups}
            await asyncio.gather(*(group.allreduce(arrays[group]) for group in np.roll(groups, pg.rank)))
            assert all(array.host[-1] == 3 for array in arrays.values())
        await asyncio.gather(*(group.close() for group in groups[1:]))

    on_own_loops(gpus, [1, 2, 3], main, timeout=20)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("op", "expected"), [("sum", 12), ("avg", 4), ("prod", 48)])
async def test_half_precision_is_one_launch_of_nccls_own_inside_the_call(gpus, dtype, op, expected):
    async with world_of(gpus, "nccl", 3) as world:
        for launches in (1, 2):
            arrays = [rank.array(np.full(3 << 19, 2 * rank.rank + 2, dtype)) for rank in world]
            futures = [rank.allreduce(arrays[rank.rank], op) for rank in world]
            assert launches == 1 or all(len(each.launches) == 2 for each in gpus.communicators)
            await world.done(futures)
            await world.idle()
            assert arrays[0].host[-1] == expected
    assert gpus.communicators[0].launches == [nccl.Call("allreduce", 3 << 19, dtype, op, 0)] * 2


def test_float32_accumulation_is_an_option_that_all_ranks_must_share(gpus):
    async def main(pg, gpu):
        x = gpus.array(np.array([1 if pg.rank else 256], ml_dtypes.bfloat16), gpu)
        return float((await pg.allreduce(x)).host[0])

    assert on_own_loops(gpus, [1, 2, 3], main) == [256] * 3
    assert on_own_loops(gpus, [1, 2, 3], main, accumulate=" Float32") == [258] * 3
    with pytest.raises(ValueError, match='accumulate must be "native" or "float32"'):
        aiocomm.init_process_group(accumulate="float64")

    async def differ():
        options = {"store": aiocomm.MemoryStore(), "world_size": 2}
        kinds = enumerate(["native", "float32"])
        groups = await asyncio.gather(
            *(aiocomm.init_process_group(rank=r, accumulate=a, **options) for r, a in kinds)
        )
        errors = await asyncio.gather(*(main(pg, pg.rank + 1) for pg in groups), return_exceptions=True)
        await asyncio.gather(*(pg.close() for pg in groups))
        return errors

    assert all('rank 1 joined with accumulate="float32"' in str(error) for error in asyncio.run(differ()))


async def test_polling_does_not_spoil_a_graph_that_another_thread_captures(gpus):
    async with world_of(gpus, "nccl") as world:
        gpus.stream(1).capturing = True
        x, _ = await world.allreduce()
        world[0].allreduce(x, deadline=0)
        assert (await world.failed())[2] == "it had not ended on the GPU"  # the watchdog asked too
    assert getattr(gpus.thread, "capture_mode", 0) == 0


async def test_a_gather_to_a_new_root_meets_the_peers_before_nccl_can_wait_for_them(gpus):
    async with world_of(gpus, "nccl", 3) as world:

        def gather(rank, root):
            targets = [rank.array(np.zeros(3))] if rank.rank == root else []
            return rank.issue("gather", [rank.array([1.0])], targets, peer=root, recv_bytes=[8] * 3)

        await world.done(gather(rank, 0) for rank in world)
        meetings = len(world.meetings)
        gather(world[1], 1)
        await until(lambda: len(world.meetings) > meetings or any(each.inside for each in gpus.communicators))
        assert not any(each.inside for each in gpus.communicators)
        world[0].fail(None, "timeout")


async def test_abort_gets_a_thread_out_of_a_launch_before_it_frees_the_communicator(gpus, monkeypatch):
    connect = nccl.Communicator.connect
    async with world_of(gpus, "nccl") as world:
        x, _ = await world.allreduce()
        await world.allreduce(x.size + 2)
        # NCCL picks another algorithm, and waits for a peer that never comes.
        monkeypatch.setattr(nccl.Communicator, "connect", lambda self, _: connect(self, [("tree", (0, 1))]))
        world[0].allreduce(world[0].array(np.ones(x.size + 1, "f4")))
        await until(lambda: any(each.inside for each in gpus.communicators))
        world[0].fail(None, "timeout")
        await until(lambda: all(each.closed for each in gpus.communicators))


@pytest.mark.parametrize("devices", [(1, 2), (1, 1)], ids=["nccl", "ipc"])
async def test_recovery_does_not_wait_for_other_kernels_on_the_gpu(gpus, devices):
    async with local_groups(2) as groups:
        await asyncio.gather(
            *(pg.allreduce(gpus.array([1], gpu)) for pg, gpu in zip(groups, devices, strict=True))
        )
        release = gpus.stream(1).hold()
        try:
            await asyncio.wait_for(asyncio.gather(*(pg.recover() for pg in groups)), 30)
            assert gpus.held  # the freeing is still waiting
        finally:
            release()


async def test_an_ipc_buffer_outlasts_its_peers_mappings(gpus):
    async with world_of(gpus, "ipc") as world:
        await world.allreduce()
        await world[0].backend.close()
        await until(lambda: list(gpus.held.values()).count("a peer's memory") == 1)
        assert sum(each.endswith("bytes") for each in gpus.held.values()) == 2


async def test_a_failed_send_that_had_restarted_still_orders_its_callers_stream(gpus):
    async with world_of(gpus, "nccl") as world:
        x, y = (rank.array(np.arange(3)) for rank in world)
        with gpus.stream(1) as stream:
            send = world[0].prepare("send", [x], [], peer=1)
        await world.done([world[0].start(send), world[1].issue("recv", [], [y], peer=0)])
        (communicator,) = (each for each in gpus.communicators if each.rank == 0)
        communicator.error, communicator.slow_to_stop = nccl.REMOTE_ERROR, True
        world[0].start(send)
        world[1].issue("recv", [], [y], peer=0)
        await until(lambda: communicator.queued)
        world[0].fail(None, "abort")
        world[0].backend.abort()
        gpus.run()
        ordered, communicator.slow_to_stop = stream.busy, False
    assert ordered


async def test_a_launch_after_the_close_is_refused(gpus):
    def use():
        _cuda.open_device(1).adopt_thread()
        communicator = _cuda.connect(_cuda.unique_id(), 0, 1)
        launch = communicator.bind("allreduce", 1, "int8", "sum", 0, 0)
        communicator.close(abort=False)
        communicator.check()
        for late in (lambda: launch(0, 0), lambda: communicator.exchange([], [], 0)):
            with pytest.raises(_cuda.ClosedError):
                late()

    await asyncio.to_thread(use)


@pytest.mark.parametrize("devices", [hardware("one host", [1, 2]), hardware("two", [1, 2], gpus_per_host=1)])
def test_scopes_fail_alone(gpus, devices):
    assert min(on_own_loops(gpus, devices, lambda pg, _: serve(pg, range(60), CuPy(), (8, 7001)))) > 3


def test_ranks_may_run_ahead_of_one_that_awaits(gpus):
    issued, waiting = threading.Barrier(4, timeout=10), []

    async def main(pg, gpu):
        a, b = gpus.array([1], gpu), gpus.array([1], gpu)
        await pg.allreduce(a)
        await pg.barrier()
        if pg.rank == 0:
            issued.wait()
            await until(lambda: len(waiting) == 3)
            await pg.allreduce(a, timeout=2)
            return await pg.allreduce(b)
        works = [pg.allreduce(a), pg.allreduce(b)]
        works[1].block_current_stream()
        issued.wait()
        waiting.append(pg.rank)
        b.item()
        return await asyncio.gather(*works)

    on_own_loops(gpus, [1, 2, 3, 4], main)
