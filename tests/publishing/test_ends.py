"""Who gets which version, and what `publish` waits for."""

import asyncio
import contextlib
import itertools
import logging
import signal

import numpy as np
import psutil
import pytest

import aiocomm
from aiocomm import Publisher, Subscriber
from tests.helpers import sample, until
from tests.publishing.helpers import LARGE, Proxy, assert_equal, connected, process, sync, weights

# Prints the length of each thing that it gets.
SUBSCRIBER = """
import asyncio, sys, aiocomm
async def main():
    async with aiocomm.Subscriber(sys.argv[1], name="process") as updates:
        async for update in updates:
            print(len(update), flush=True)
asyncio.run(main())
"""

DYING_PUBLISHER = """
import asyncio, numpy, aiocomm
async def main():
    async with aiocomm.Publisher() as publisher:
        print(publisher.address, flush=True)
        await publisher.wait_for_subscribers()
        await publisher.publish("whole")
        await publisher.publish(numpy.arange(1 << 20))
asyncio.run(main())
"""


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
        Publisher(timeout=1.5) as publisher,
        Subscriber(publisher.address, name="here") as here,
        process(SUBSCRIBER, publisher.address) as stopped,
    ):
        await publisher.wait_for_subscribers(2)
        stopped.send_signal(signal.SIGSTOP)
        push = asyncio.create_task(publisher.publish(sample(0, 1 << 20)))
        np.testing.assert_array_equal(await here.receive(), sample(0, 1 << 20))
        assert not push.done()
        assert await push == ["here"]
        assert publisher.subscribers == ["here"]
        stopped.send_signal(signal.SIGCONT)
        assert await stopped.stdout.readline() == b"1048576\n"
        await until(lambda: publisher.versions == {"here": 1, "process": 1})
        assert (await asyncio.gather(publisher.publish("abc"), here.receive()))[0] == ["here", "process"]
        assert await stopped.stdout.readline() == b"3\n"


async def test_a_push_cut_short_is_never_seen_and_the_next_publisher_is_found():
    async with process(DYING_PUBLISHER) as dying:
        address = (await dying.stdout.readline()).decode()
        async with Proxy(address) as proxy, Subscriber(proxy.address) as subscriber:
            assert await subscriber.receive() == "whole"
            proxy.limit = 1 << 20
            receiving = asyncio.create_task(subscriber.receive())
            await proxy.held.wait()
            dying.kill()
            assert await dying.wait() == -signal.SIGKILL
            async with Publisher(address) as publisher:
                await publisher.publish("next")
                proxy.resume()
                assert await receiving == "next"
                assert subscriber.version == 1


async def test_cancelling_a_receive_loses_nothing_and_the_next_version_replaces_a_cancelled_one():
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
        Subscriber(publisher.address, name="wary") as wary,
        Subscriber(publisher.address, allow_pickle=True) as trusting,
    ):
        await publisher.wait_for_subscribers(2)
        with pytest.raises(TypeError, match="allow_pickle"):
            await publisher.publish(range(3))
        push = asyncio.create_task(publisher.publish(range(3), allow_pickle=True))
        assert await trusting.receive() == range(3)
        with pytest.raises(TypeError, match="allow_pickle"):
            await wary.receive()
        assert await push == [trusting.name]


@pytest.mark.parametrize(("theirs", "ours"), [("right", "wrong"), ("right", ""), ("", "unasked")])
async def test_a_wrong_token_is_an_error_and_not_a_retry(theirs, ours):
    async with Publisher(token=theirs) as publisher, Subscriber(publisher.address, token=ours) as stranger:
        with pytest.raises(aiocomm.RendezvousError, match="token"):
            await stranger.receive()
        assert publisher.subscribers == []


async def test_a_token_hides_the_weights_and_changed_bytes_are_fetched_again():
    async with connected(token="secret") as (publisher, subscriber, proxy):
        seen = []

        def spoil_once(data):
            seen.append(data)
            return data[:-1] + bytes([data[-1] ^ 1]) if len(seen) == 10 else data

        proxy.change, sent = spoil_once, weights()
        assert_equal(await sync(publisher, subscriber, sent), sent)
        assert len(seen) > 10
        assert sent["embedding"][:8].tobytes() not in b"".join(seen)


async def test_other_hosts_are_kept_out_without_a_token():
    with pytest.raises(aiocomm.RendezvousError, match="AIOCOMM_TOKEN"):
        await Publisher("tcp://0.0.0.0:0", token="").__aenter__()


async def test_misuse_is_refused():
    with pytest.raises(RuntimeError, match="async with"):
        await Publisher().publish(1)
    with pytest.raises(ValueError, match="not an address"):
        Subscriber("tcp://127.0.0.1")
    with pytest.raises(ValueError, match="no backend"):
        Publisher(backend="none")
    async with Publisher() as publisher:
        for obj, wait, error, text in [
            (range(3), None, TypeError, "allow_pickle"),
            (1, -1, ValueError, "0 or more"),
            (1, True, TypeError, "number of subscribers"),
            (iter([np.ones(2)]), None, TypeError, "pairs"),
            (iter([("a", np.ones(2))] * 2), None, ValueError, "'a' twice"),
        ]:
            with pytest.raises(error, match=text):
                await publisher.publish(obj, wait=wait)
        assert publisher.version is None
    async with Publisher(retain=False) as publisher:
        with pytest.raises(ValueError, match="retain=False"):
            await publisher.publish(1, wait=0)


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


async def test_a_newcomer_gets_the_newest_snapshot_at_once_and_only_once():
    async with Publisher() as publisher:
        array = np.zeros(3)
        for _ in range(3):
            array += 1
            assert await publisher.publish(array) == []
        array += 100
        async with Subscriber(publisher.address, name="late") as subscriber:
            await subscriber.ready()
            assert (publisher.version, subscriber.version, publisher.versions) == (3, None, {"late": None})
            assert (await subscriber.receive()).tolist() == [3, 3, 3]
            assert subscriber.version == 3
            await until(lambda: publisher.versions == {"late": 3})
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(subscriber.ready(), 0.05)
            for step in range(5):
                assert await publisher.publish(step, wait=0) == []
            assert (await subscriber.receive(), subscriber.version) == (4, 8)


async def test_one_that_does_not_receive_costs_one_timeout(caplog):
    async with (
        Publisher(timeout=1) as publisher,
        Subscriber(publisher.address, name="idle\x1b") as idle,
        Subscriber(publisher.address, name="busy") as busy,
    ):
        await publisher.wait_for_subscribers(2)
        for step in range(3):
            assert await sync(publisher, busy, step) == step
        assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == [
            r"subscriber idle\x1b has not called receive() for 1.0 s: going on without it"
        ]
        assert await idle.receive() == 2
        await until(lambda: publisher.versions == {"busy": 3, "idle\x1b": 3})
        assert await asyncio.gather(publisher.publish(3), idle.receive(), busy.receive()) == [
            ["busy", "idle\x1b"],
            3,
            3,
        ]


async def test_wait_counts_subscribers_and_delivery_goes_on_behind():
    async with Publisher() as publisher, Subscriber(publisher.address, name="a") as a:
        async with Subscriber(publisher.address, name="b") as b:
            await publisher.wait_for_subscribers(2)
            assert await asyncio.gather(publisher.publish("x", wait=1), a.receive()) == [["a"], "x"]
            assert await asyncio.gather(publisher.publish("y"), a.receive()) == [["a"], "y"]
            assert await b.receive() == "y"
        push = asyncio.create_task(publisher.publish("z", wait=2))
        assert await a.receive() == "z"
        async with Subscriber(publisher.address, name="newcomer") as newcomer:
            assert await newcomer.receive() == "z"
        assert await push == ["a", "newcomer"]


async def test_waiting_for_more_than_there_are_ends_with_the_timeout(caplog):
    async with Publisher(timeout=0.1) as publisher:
        assert await publisher.publish(1, wait=1) == []
    assert "reached only 0" in caplog.text


async def test_one_that_got_it_and_left_is_in_the_result():
    async with Publisher() as publisher, Subscriber(publisher.address, name="stays") as stays:
        async with Subscriber(publisher.address, name="leaves") as leaves:
            await publisher.wait_for_subscribers(2)
            push = asyncio.create_task(publisher.publish("x"))
            await leaves.receive()
        await until(lambda: publisher.subscribers == ["stays"])
        await stays.receive()
        assert await push == ["leaves", "stays"]


async def test_a_transfer_that_moves_may_outlast_the_timeout():
    async with connected(timeout=1) as (publisher, subscriber, proxy):
        proxy.pause, sent = 0.04, weights()  # 40 pieces at least
        assert_equal(await sync(publisher, subscriber, sent), sent)
        assert proxy.sent < 1.05 * sum(array.nbytes for array in sent.values())


async def test_polling_with_a_short_deadline_sees_every_version():
    async def publish():
        for step in range(30):
            assert await publisher.publish((step, np.full(100_000, step))) == ["server"]

    async with connected() as (publisher, subscriber, _):
        publishing, seen = asyncio.create_task(publish()), []
        for attempt in itertools.count():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(attempt % 5 * 0.001):
                    seen.append((await subscriber.receive())[0])
            if len(seen) == 30:
                break
        await publishing
    assert seen == list(range(30))


@pytest.mark.parametrize("retain", [True, False])
@pytest.mark.parametrize("asynchronous", [False, True])
async def test_pairs_arrive_as_a_dict_though_they_share_a_buffer(retain, asynchronous):
    def pairs():
        buffer = np.empty(300_000, "i8")
        for index in range(12):
            buffer[:] = np.arange(300_000) * index
            yield f"layer{index}", buffer[: 300_000 if index % 4 else 5]

    async def awaited_pairs():
        for pair in pairs():
            yield pair

    async with connected(retain=retain) as (publisher, subscriber, _):
        received = await sync(publisher, subscriber, awaited_pairs() if asynchronous else pairs())
        assert list(received) == [f"layer{index}" for index in range(12)]
        assert_equal(received, {name: array.copy() for name, array in pairs()})
        assert await sync(publisher, subscriber, iter(())) == {}


@pytest.mark.parametrize("retain", [True, False])
async def test_an_iterator_that_raises_publishes_nothing(retain):
    def pairs():
        yield from weights(1).items()
        raise KeyError("ours")

    async with connected(retain=retain) as (publisher, subscriber, _):
        await sync(publisher, subscriber, weights(0).items())
        receiving = asyncio.create_task(subscriber.receive())
        with pytest.raises(KeyError, match="ours"):
            await publisher.publish(pairs())
        assert publisher.version == 1
        if retain:
            async with Subscriber(publisher.address) as newcomer:
                assert_equal(await newcomer.receive(), weights(0))
        assert await publisher.publish("next", wait=1) == ["server"]
        assert await receiving == "next"


async def test_with_no_snapshot_there_is_nothing_for_newcomers():
    async with Publisher(retain=False) as publisher:
        assert await publisher.publish(weights(0)) == []
        async with Subscriber(publisher.address) as subscriber:
            await publisher.wait_for_subscribers()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(subscriber.ready(), 0.05)
            assert_equal(await sync(publisher, subscriber, weights(1)), weights(1))
            assert subscriber.version == publisher.version == 2
