import asyncio
import contextlib
import random
import tracemalloc
import weakref

import numpy as np
import pytest

from aiocomm import AbortedError, CommTimeoutError, MismatchError, PeerLostError
from aiocomm._group.process_group import lifecycle_of
from aiocomm.testing import local_groups, run_ranks
from tests.helpers import on_all, sample, until

BIG = 3_000_000


@pytest.mark.parametrize("count", [0, 8, BIG])
async def test_a_send_is_done_only_once_it_is_received(count):
    async with local_groups(2) as (first, second):
        other = second.recv(sample(0), tag="other")  # so that the message is drained, but not matched
        send = first.send(sample(0, count), 1)
        # These travel behind the message, and behind any receipt for it.
        await asyncio.gather(first.send_object("there", 1, tag=1), second.recv_object(tag=1))
        await asyncio.gather(second.send_object("back", 0, tag=1), first.recv_object(tag=1))
        assert not send.done()
        np.testing.assert_array_equal(await second.recv(sample(1, count), 0), sample(0, count))
        assert await send is None
        other.cancel()


async def test_order_within_a_tag_and_freedom_across_tags():
    async with local_groups(3) as (hub, *others):
        sends = [pg.send_object((tag, n), 0, tag=tag) for n in range(20) for tag in "ab" for pg in others]
        assert [send.seq for send in sends[:4]] == [0, 0, 1, 1]
        for tag in "ba":
            heard = {1: [], 2: []}
            for _ in range(40):
                work = hub.recv_object(tag=tag)
                message = await work
                heard[work.source].append(message)
            assert heard == {rank: [(tag, n) for n in range(20)] for rank in (1, 2)}


async def test_the_earlier_receive_gets_the_earlier_message():
    async with local_groups(2) as (first, second):
        receives = [second.recv_object(src) for src in (None, 0, 0, None)]
        await asyncio.gather(*(first.send_object(n, 1) for n in range(4)))
        assert await asyncio.gather(*receives) == [0, 1, 2, 3]


@pytest.mark.parametrize("backend", ["auto", "tcp"])
@pytest.mark.usefixtures("only_the_loop_drives")
async def test_a_receive_cancelled_midway_loses_nothing_and_keeps_the_order(backend):
    async with local_groups(2, backend=backend) as (first, second):
        sends = [first.send(sample(n, 4 * BIG), 1) for n in range(2)]
        abandoned, kept = np.zeros(4 * BIG, "f4"), np.zeros(4 * BIG, "f4")
        interrupted, following = second.recv(abandoned, 0), second.recv(kept, 0)
        while not abandoned[1]:
            await asyncio.sleep(0)
        assert interrupted.cancel()
        abandoned[:] = -1
        np.testing.assert_array_equal(await following, sample(0, 4 * BIG))
        np.testing.assert_array_equal(await second.recv(kept), sample(1, 4 * BIG))
        await asyncio.gather(*sends)
        assert (abandoned == -1).all() and second.error is None


async def poll_for_messages(pg, count, messages):
    delays = random.Random(pg.rank)
    got = []
    for number in range(messages):
        if pg.rank == 0:
            await asyncio.sleep(delays.random() * 0.002)
            await pg.send(sample(number, count), 1)
            continue
        x = np.zeros(count, "f4")
        while True:
            try:
                if number % 2:
                    await asyncio.wait_for(pg.recv(x), 0.001)
                else:
                    async with asyncio.timeout(0.001):
                        await pg.recv(x)
                break
            except TimeoutError:
                pass
        got.append(np.array_equal(x, sample(number, count)))
    return got


@pytest.mark.parametrize(("count", "messages"), [(8, 300), (20_000_000, 4)])
async def test_polling_loses_no_message_however_long_it_takes_to_arrive(count, messages):
    assert (await run_ranks(poll_for_messages, 2, count, messages))[1] == [True] * messages


async def test_unreceived_messages_take_bounded_memory():
    async with local_groups(2) as (first, second):
        data = sample(0, 50_000)
        tracemalloc.start()
        sends = [first.send(data, 1) for _ in range(500)]
        await asyncio.gather(first.send_object("last", 1, tag="end"), second.recv_object(tag="end"))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 500 * data.nbytes / 20
        await asyncio.gather(*sends, *(second.recv(np.empty_like(data)) for _ in sends))


async def test_a_receive_that_times_out_breaks_the_group():
    async with local_groups(2) as (first, second):
        with pytest.raises(CommTimeoutError) as caught:
            await second.recv(sample(0), 0, timeout=0.02)
        assert caught.value.ranks == (0,)
        await until(lambda: isinstance(first.error, CommTimeoutError))


@pytest.mark.parametrize("receive", [lambda pg: pg.recv(sample(0, dtype="i4")), lambda pg: pg.recv_object()])
async def test_a_receive_of_another_kind_is_a_mismatch(receive):
    async with local_groups(2) as (first, second):
        results = await asyncio.gather(first.send(sample(0), 1), receive(second), return_exceptions=True)
        assert [type(result) for result in results] == [MismatchError] * 2


async def test_closing_withdraws_waiting_receives():
    async with local_groups(2) as (first, second):
        work = first.recv(sample(0))
        await first.close()
        assert isinstance(work.exception(), AbortedError) and first.error is second.error is None


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize(
    "call",
    [lambda pg: pg.recv(sample(0), 1), lambda pg: pg.recv(sample(0)), lambda pg: pg.send(sample(0), 1)],
)
async def test_waiting_for_a_rank_that_has_left(call, early):
    async with local_groups(2) as (first, second):
        work = call(first) if early else None
        await second.close()
        with pytest.raises(PeerLostError) as caught:
            await (work or call(first))
        assert caught.value.ranks == (1,)


async def test_two_ranks_go_on_after_a_third_has_left():
    async with local_groups(3) as (first, second, third):
        work = second.recv_object()
        await third.close()
        await until(lambda: third.rank in lifecycle_of(second).communicator.engine.p2p.gone)
        await first.send_object("still here", 1)
        assert await work == "still here"


async def test_a_receiver_that_closes_at_once_still_tells_the_sender():
    async with local_groups(2) as (first, second):
        send, receive = first.send(sample(0), 1), second.recv(x := sample(1))
        while receive.source is None:  # then it has the data, but no link back yet
            await asyncio.sleep(0)
        await second.close()
        assert await send is None and await receive is x
        np.testing.assert_array_equal(x, sample(0))


async def test_closing_finishes_the_receives_whose_messages_have_come():
    async with local_groups(2) as (first, second):
        sends = [first.send(sample(n, BIG), 1) for n in range(3)]
        await asyncio.gather(first.send_object("offered", 1, tag=1), second.recv_object(tag=1))
        receives = [second.recv(np.zeros(BIG, "f4")) for _ in range(4)]
        await second.close()
        outcomes = [(await work.outcome()).name for work in sends + receives]
        assert outcomes == ["SUCCESS"] * 6 + ["ABORTED"]


async def test_listeners_do_not_fail_because_ranks_close_at_different_moments():
    async with local_groups(2) as (first, second):
        listeners = [first.recv(sample(0), 1), second.recv(sample(0))]
        await first.close()
        await until(lambda: lifecycle_of(second).communicator.engine.p2p.gone)
        await second.close()
        assert [type(work.exception()) for work in listeners] == [AbortedError] * 2


@pytest.mark.usefixtures("only_the_loop_drives")
async def test_a_receive_that_nobody_awaits_can_always_be_cancelled():
    async with local_groups(2) as (first, second):
        send = first.send(sample(0, 4 * BIG), 1)
        for _ in range(5):
            x = np.zeros(4 * BIG, "f4")
            (work := second.recv(x)).add_done_callback(id)
            while not x[1]:
                await asyncio.sleep(0)
            assert work.cancel()
        await asyncio.gather(send, second.recv(x))


async def test_a_received_object_is_freed_without_the_collector():
    async with local_groups(1) as [pg]:
        send, receive = pg.send_object(sample(0, BIG), 0), pg.recv_object()
        await asyncio.wait([send, receive])
        blob = receive.result()
        while isinstance(blob.base, np.ndarray):
            blob = blob.base
        gone = weakref.ref(blob)
        del blob, receive
        await asyncio.sleep(0)
        assert gone() is None


@pytest.mark.parametrize("patience", [1e-4, 0.05])
async def test_polling_learns_that_the_sender_has_left(patience):
    async with local_groups(2) as (first, second):
        await asyncio.gather(second.send_object("hello", 0), first.recv_object())
        await second.close()
        with pytest.raises(PeerLostError):
            while True:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(first.recv_object(1), patience)


async def test_a_deadline_blames_the_sender_that_has_left():
    async with local_groups(2) as (first, second):
        await second.close()
        await until(lambda: lifecycle_of(first).communicator.engine.p2p.gone)
        with pytest.raises(PeerLostError):
            await first.recv_object(1, timeout=0.01)


async def test_a_wait_in_a_finished_collective_is_no_evidence_about_a_stuck_message():
    async with local_groups(2) as (first, second):
        await on_all([first, second], lambda pg: pg.barrier())
        recorders = [lifecycle_of(pg).communicator.control.recorder for pg in (first, second)]
        waiting = second.barrier()
        await until(lambda: lifecycle_of(second).communicator.engine.ordered.armed)
        await asyncio.gather(waiting, first.barrier())
        assert [recorder.waiting_for for recorder in recorders] == [(), ()]
