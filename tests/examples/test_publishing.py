"""`Publisher` and `Subscriber`, which the weight-sync example is built on."""

import asyncio
import contextlib
import signal
import sys

import numpy as np
import psutil
import pytest

import aiocomm
from aiocomm import Publisher, Subscriber
from aiocomm._net import parse_address
from tests.helpers import sample, until

LARGE = 8 << 20

# Prints the length of each thing that it gets.
SUBSCRIBER = """
import asyncio, sys, aiocomm
async def main():
    async with aiocomm.Subscriber(sys.argv[1], name="process") as updates:
        async for update in updates:
            print(len(update), flush=True)
asyncio.run(main())
"""

# Its second push is long enough to be killed in.
DYING_PUBLISHER = """
import asyncio, numpy, aiocomm
async def main():
    async with aiocomm.Publisher() as publisher:
        print(publisher.address, flush=True)
        await publisher.wait_for_subscribers()
        await publisher.publish("whole")
        await publisher.publish(numpy.zeros(1 << 30, "u1"))
asyncio.run(main())
"""


@contextlib.asynccontextmanager
async def process(source, *args):
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", source, *args, stdout=-1)
    try:
        yield child
    finally:
        if child.returncode is None:
            child.kill()
        await child.communicate()


async def test_subscribers_that_have_gone_leave_no_keys():
    async def contents():
        keys = await store.list_keys()
        return len(keys), await store.get("aiocomm/groups")

    async with Publisher() as publisher, Subscriber(publisher.address, name="stays") as staying:
        async with await aiocomm.TCPStore.connect(*parse_address(publisher.address)) as store:
            await publisher.wait_for_subscribers(1)
            before = await contents()
            for number in range(5):
                async with Subscriber(publisher.address, name=f"goes/{number}"):
                    await until(lambda name=f"goes/{number}": name in publisher.subscribers)
            async with process(SUBSCRIBER, publisher.address):
                await until(lambda: "process" in publisher.subscribers)
            async with asyncio.timeout(30):
                while await contents() != before:
                    await asyncio.sleep(0.001)
        assert await asyncio.gather(publisher.publish("x"), staying.receive()) == [["stays"], "x"]


async def test_each_subscriber_gets_its_own_copy_of_each_object():
    async with (
        Publisher() as publisher,
        Subscriber(publisher.address, name="a#1") as a,
        Subscriber(publisher.address, name="b") as b,
    ):
        await publisher.wait_for_subscribers(2)
        assert publisher.subscribers == ["a#1", "b"]
        weights, kept = {"w": np.empty(100_000, "f4")}, []
        for step in range(3):
            weights["w"][:] = sample(step, 100_000)
            reached, *got = await asyncio.gather(publisher.publish((step, weights)), a.receive(), anext(b))
            assert reached == ["a#1", "b"]
            kept += got
    assert [step for step, _ in kept] == [0, 0, 1, 1, 2, 2]
    for step, copy in kept:
        np.testing.assert_array_equal(copy["w"], sample(step, 100_000))


async def test_subscribers_come_and_go(caplog):
    async with Publisher() as publisher:
        assert await publisher.publish("for nobody") == []
        async with Subscriber(publisher.address) as subscriber:
            await publisher.wait_for_subscribers()
            assert await asyncio.gather(publisher.publish(1), subscriber.receive()) == [[subscriber.name], 1]
        await until(lambda: not publisher.subscribers)
        assert await publisher.publish("for nobody") == []
    assert not caplog.records


async def test_a_stopped_subscriber_delays_no_other_and_comes_back():
    async with (
        Publisher(timeout=2) as publisher,
        Subscriber(publisher.address, name="here") as here,
        process(SUBSCRIBER, publisher.address) as stopped,
    ):
        await publisher.wait_for_subscribers(2)
        stopped.send_signal(signal.SIGSTOP)
        push = asyncio.create_task(publisher.publish(sample(0, 1 << 20)))
        np.testing.assert_array_equal(await here.receive(), sample(0, 1 << 20))
        assert not push.done()
        assert await push == ["here"]
        stopped.send_signal(signal.SIGCONT)
        await publisher.wait_for_subscribers(2)
        assert (await asyncio.gather(publisher.publish("abc"), here.receive()))[0] == ["here", "process"]
        assert await stopped.stdout.readline() == b"3\n"


async def test_a_push_cut_short_is_never_seen_and_the_next_publisher_is_found():
    async with process(DYING_PUBLISHER) as dying:
        address = (await dying.stdout.readline()).decode()
        async with Subscriber(address) as subscriber:
            assert await subscriber.receive() == "whole"
            memory = psutil.Process().memory_info
            before, receiving = memory().rss, asyncio.create_task(subscriber.receive())
            await until(lambda: memory().rss > before + LARGE)
            dying.kill()
            assert await dying.wait() == -signal.SIGKILL
            async with Publisher(address) as publisher:
                await publisher.wait_for_subscribers()
                await publisher.publish("next")
            assert await receiving == "next"


async def test_cancelling_a_receive_loses_nothing_and_a_cancelled_push_is_never_seen():
    async with Publisher() as publisher, Subscriber(publisher.address) as subscriber:
        await publisher.wait_for_subscribers()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(subscriber.receive(), 0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(publisher.publish(sample(0, LARGE)), 0.01)
        await publisher.wait_for_subscribers()
        assert (await asyncio.gather(publisher.publish("next"), subscriber.receive()))[1] == "next"


async def test_pickle_needs_both_ends():
    async with (
        Publisher() as publisher,
        Subscriber(publisher.address) as wary,
        Subscriber(publisher.address, allow_pickle=True) as trusting,
    ):
        await publisher.wait_for_subscribers(2)
        with pytest.raises(TypeError, match="allow_pickle"):
            await publisher.publish(range(3))
        push = asyncio.create_task(publisher.publish(range(3), allow_pickle=True))
        assert await trusting.receive() == range(3)
        with pytest.raises(TypeError, match="allow_pickle"):
            await wary.receive()
        await push


async def test_a_wrong_token_is_an_error_and_not_a_retry():
    async with (
        Publisher(token="right") as publisher,
        Subscriber(publisher.address, token="wrong") as stranger,
    ):
        with pytest.raises(aiocomm.RendezvousError, match="token"):
            await stranger.receive()
        assert publisher.subscribers == []


async def test_misuse_is_refused():
    with pytest.raises(RuntimeError, match="async with"):
        await Publisher().publish(1)
    with pytest.raises(ValueError, match="not an address"):
        Subscriber("tcp://127.0.0.1")
    with pytest.raises(ValueError, match="no backend"):
        Publisher(backend="none")


async def test_closing_wakes_waiters_and_leaves_nothing():
    async def once():
        async with Publisher() as publisher, Subscriber(publisher.address) as subscriber:
            await publisher.wait_for_subscribers()
            waiters = [*map(asyncio.create_task, [subscriber.receive(), publisher.wait_for_subscribers(2)])]
        for waiter in waiters:
            with pytest.raises(aiocomm.AbortedError, match="is closed"):
                await waiter

    await once()
    descriptors, tasks = psutil.Process().num_fds(), asyncio.all_tasks()
    await once()
    await until(lambda: psutil.Process().num_fds() <= descriptors and asyncio.all_tasks() <= tasks)


@pytest.mark.parametrize("library", ["numpy", "torch"])
async def test_memory_is_used_again_only_when_nothing_refers_to_it(library):
    convert = __import__(library).asarray

    async def update(step):
        pushed = {"first": convert(sample(step, 1 << 20)), "second": convert(sample(step, 5))}
        return (await asyncio.gather(publisher.publish(pushed), subscriber.receive()))[1]

    async with Publisher() as publisher, Subscriber(publisher.address) as subscriber:
        await publisher.wait_for_subscribers()
        corner = (await update(0))["second"][1:]
        places, decoys = set(), []
        for step in range(1, 8):
            received = np.asarray((await update(step))["first"])
            np.testing.assert_array_equal(received, sample(step, 1 << 20))
            places.add(received.ctypes.data)
            decoys.append(np.empty_like(received))  # would take any memory that was really freed
        assert len(places) <= 3
    np.testing.assert_array_equal(corner, sample(0, 5)[1:])


async def test_other_tasks_run_while_an_update_is_on_its_way():
    async with Publisher() as publisher, Subscriber(publisher.address) as subscriber:
        await publisher.wait_for_subscribers()
        await asyncio.gather(publisher.publish("links are up"), subscriber.receive())
        transfer, turns = (
            asyncio.gather(publisher.publish(np.zeros(256 << 20, "u1")), subscriber.receive()),
            0,
        )
        while not transfer.done():
            await asyncio.sleep(0)
            turns += 1
    assert turns > 20
