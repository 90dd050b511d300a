"""Streams, lanes and the poller: what waits for what, and what does not."""

import asyncio
import gc
import weakref

import numpy as np
import pytest

import _cuda
from aiocomm.backends.cuda import poller
from tests.cuda.ranks import until, world_of
from tests.cuda.simulation.nccl import QUEUE_LENGTH

both_links = pytest.mark.parametrize("link", ["nccl", "ipc"])


def load_kernels(device):
    with _cuda.open_device(device).current():
        _cuda.open_device(device).kernels()


@both_links
@pytest.mark.parametrize("warm", [False, True])
async def test_it_follows_the_stream_that_was_current_at_the_call(gpus, link, warm):
    async with world_of(gpus, link) as world:
        if warm:
            await world.allreduce()
        else:
            await asyncio.to_thread(load_kernels, 1)  # which would wait for all that is on the GPU
        late, prompt = (rank.array(np.ones(4, "f4")) for rank in world)
        with gpus.stream(1) as stream:
            release = stream.hold()
            stream.launch(lambda: late.host.fill(10))
            operation = world[0].prepare("allreduce", [late], [late], "sum")
            never = stream.hold()
        futures = [world[0].start(operation), world[1].allreduce(prompt)]
        assert not (await asyncio.wait(futures, timeout=0.03))[0]
        release()
        await world.done(futures)
        assert list(prompt.host) == [11] * 4
        never()


async def test_a_second_prepare_adds_its_stream_to_the_first(gpus):
    async with world_of(gpus, "nccl", 1) as world:
        source, target = world[0].array(np.zeros(2)), world[0].array(np.zeros(2))
        with gpus.stream(1) as first:
            release = first.hold()
            first.launch(lambda: source.host.fill(7))
            earlier = world[0].prepare("allgather", [source], [])
        operation = world[0].prepare(
            "allgather", [source], [target], recv_bytes=[16], prepared=earlier.prepared
        )
        future = world[0].start(operation)
        assert not (await asyncio.wait([future], timeout=0.03))[0]
        release()
        await world.done([future])
        assert list(target.host) == [7, 7]


async def test_a_group_of_one_waits_for_the_callers_stream_and_the_poller_backs_off(gpus, monkeypatch):
    monkeypatch.setattr(poller, "EAGER_SECONDS", 0)
    async with world_of(gpus, "nccl", 1) as world:
        device = gpus.gpus[1]
        release = device.default_stream.hold()
        future = world[0].allreduce(world[0].array(np.ones(2)))
        started = world.loop.time()
        assert not (await asyncio.wait([future], timeout=0.1))[0]
        assert 2 < device.queries < 5 + (world.loop.time() - started) * 1000
        release()
        await world.done([future])
        queries = device.queries
        await asyncio.sleep(0.02)
        assert device.queries == queries


async def test_a_repeated_call_is_launched_inside_start(gpus):
    async with world_of(gpus, "nccl") as world:
        arrays = await world.allreduce()
        futures = [rank.allreduce(arrays[rank.rank]) for rank in world]
        assert [len(communicator.launches) for communicator in gpus.communicators] == [2, 2]
        await world.done(futures)
        assert list(arrays[0].host) == [2, 6, 10, 14]


@both_links
async def test_hundreds_in_flight_never_fill_the_queue(gpus, link):
    async with world_of(gpus, link) as world:
        await world.allreduce(1)
        arrays = [
            [rank.array(np.float32([index * (rank.rank + 1)])) for index in range(400)] for rank in world
        ]
        futures = [world[0].allreduce(x) for x in arrays[0]]
        await asyncio.sleep(0.05)
        assert all(communicator.queued < QUEUE_LENGTH for communicator in gpus.communicators)
        await world.done(futures + [world[1].allreduce(x) for x in arrays[1]])
        assert [x.host[0] for x in arrays[0]] == list(range(0, 1200, 3))


@both_links
@pytest.mark.usefixtures("small_buckets")
async def test_lanes_do_not_wait_for_each_other(gpus, link):
    async with world_of(gpus, link, 3) as world:
        sums = await world.allreduce()
        waiting = world[0].allreduce(sums[0])
        for count in (3, 3, 200):  # ranks 0 and 1 each send first, and rank 2 takes no part
            outgoing = [rank.array(np.arange(count) + rank.rank) for rank in world]
            incoming = [rank.array(np.zeros(count, int)) for rank in world]
            futures = [world[r].issue("send", [outgoing[r]], [], peer=1 - r) for r in (0, 1)]
            await world.done(
                futures + [world[r].issue("recv", [], [incoming[r]], peer=1 - r) for r in (0, 1)]
            )
            if link == "nccl":
                await world.idle()
            assert (incoming[0].host == outgoing[1].host).all() and (
                incoming[1].host == outgoing[0].host
            ).all()
        await world.done(rank.allreduce(outgoing[rank.rank], channel="tagged") for rank in world)
        assert outgoing[2].host[1] == 6 and not waiting.done()
        await world.done([waiting, world[1].allreduce(sums[1]), world[2].allreduce(sums[2])])


@pytest.mark.parametrize("first", ["send", "recv"])
async def test_a_message_to_oneself(gpus, first):
    async with world_of(gpus, "nccl") as world:
        source, target = world[1].array(np.arange(6))[::-1], world[1].array(np.zeros(12, int))[::2]
        calls = [("send", [source], []), ("recv", [], [target])][:: 1 if first == "send" else -1]
        await world.done([world[1].issue(*call, peer=1) for call in calls])
        assert list(target.host) == [5, 4, 3, 2, 1, 0]


@both_links
@pytest.mark.parametrize("warm", [False, True])
async def test_a_withdrawn_receive_never_overwrites_what_its_caller_does_next(gpus, link, warm):
    async with world_of(gpus, link) as world:
        message, first, second = (
            world[0].array(np.arange(5)),
            *(world[1].array(np.zeros(5, int)) for _ in "12"),
        )
        send = world[0].prepare("send", [message], [], peer=1)
        if warm:
            await world.done([world[0].start(send), world[1].issue("recv", [], [first], peer=0)])
            await world.idle()
        with gpus.stream(world[1].device) as stream:
            receive = world[1].prepare("recv", [], [first], peer=0)
            futures = [world[1].start(receive)]
            world[1].backend.withdraw(receive)
            stream.launch(lambda: first.host.fill(-1))
        await world.done([*futures, world[0].start(send)])
        await world.done([world[0].start(send), world[1].issue("recv", [], [second], peer=0)])
        assert list(first.host) == [-1] * 5 and list(second.host) == [0, 1, 2, 3, 4]


@both_links
async def test_block_current_stream_gives_order_without_the_loop(gpus, link):
    async with world_of(gpus, link) as world:
        arrays = [rank.array(np.ones(3)) for rank in world]
        operation = world[0].prepare("allreduce", arrays[:1], arrays[:1], "sum")
        with pytest.raises(RuntimeError, match="has not started"):
            world[0].backend.block_current_stream(operation)
        futures = [world[0].start(operation), world[1].allreduce(arrays[1])]
        seen = []
        with gpus.stream(1) as stream:
            world[0].backend.block_current_stream(operation)
            stream.launch(lambda: seen.extend(arrays[0].host))
            stream.synchronize()
        assert seen == [2, 2, 2]
        await world.done(futures)


async def test_block_current_stream_from_another_thread_waits_for_the_start(gpus):
    async with world_of(gpus, "nccl") as world:
        x, y = await world.allreduce()
        operation = world[0].prepare("allreduce", [x], [x], "sum")
        blocked = asyncio.create_task(asyncio.to_thread(world[0].backend.block_current_stream, operation))
        await until(lambda: operation.prepared.waiter)
        future = world[0].start(operation)
        await blocked
        assert gpus.gpus[1].default_stream.busy
        await world.done([future, world[1].allreduce(y)])


@both_links
async def test_arrays_and_events_are_let_go_without_the_garbage_collector(gpus, link):
    gc.disable()
    try:
        async with world_of(gpus, link) as world:
            for _ in range(20):
                references = [weakref.ref(array) for array in await world.allreduce()]
                assert not any(reference() for reference in references)
            assert gpus.gpus[1].events < 16
    finally:
        gc.enable()
