"""`Work` as an asyncio future: deadlines, cancelling, outcomes and handlers."""

import asyncio
import gc
import logging
import time
import weakref

import numpy as np
import pytest

from aiocomm import AbortedError, CommTimeoutError, MismatchError, WorkResult
from aiocomm.testing import local_groups
from tests.helpers import on_all, sample, total, until


async def test_it_is_a_future():
    async with local_groups(2) as (first, second):
        work, called = first.allreduce(sample(0), tag="t"), asyncio.Event()
        work.add_done_callback(lambda _: called.set())
        assert isinstance(work, asyncio.Future) and asyncio.ensure_future(work) is work
        assert await asyncio.wait([work], timeout=0.01) == (set(), {work})
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(work), 0.01)
        await asyncio.wait_for(second.allreduce(sample(1), tag="t"), 30)
        await called.wait()
        np.testing.assert_array_equal(work.result(), total(2))
        assert (work.op, work.seq, work.tag, work.source) == ("allreduce", 0, "t", None)
        assert work.elapsed == work.elapsed > 0.015
        with pytest.raises(RuntimeError, match="GPU"):
            work.block_current_stream()


async def test_a_timeout_names_the_late_rank_everywhere():
    async with local_groups(3) as groups:
        works = [groups[0].barrier(timeout=0.05), groups[2].barrier()]
        for work in works:
            with pytest.raises(CommTimeoutError) as caught:
                await work
            assert (caught.value.ranks, caught.value.work) == ((1,), work)
        await until(lambda: groups[1].error)
        later = groups[1].barrier()
        assert later.done() and later.exception().ranks == (1,)
        assert await later.outcome() is WorkResult.TIMEOUT


async def test_our_own_blocked_loop_is_no_timeout():
    async with local_groups(2) as groups:
        works = [pg.allreduce(sample(pg.rank), timeout=0.01) for pg in groups]
        time.sleep(0.2)
        np.testing.assert_array_equal((await asyncio.gather(*works))[0], total(2))


async def test_cancelling_a_collective_breaks_the_group_and_frees_the_array():
    async with local_groups(2) as (first, second):
        await on_all([first, second], lambda pg: pg.barrier())
        x = sample(0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(work := first.allreduce(x), 0.01)
        assert isinstance(first.error, CommTimeoutError) and await work.outcome() is WorkResult.ABORTED
        await until(lambda: second.error)
        with pytest.raises(CommTimeoutError) as caught:
            await second.allreduce(sample(1))
        assert caught.value.ranks == (1,)
        await until(lambda: first.error.ranks == (1,))
        np.testing.assert_array_equal(x, sample(0))


async def test_which_succeeded_which_failed_first_and_which_fell():
    async with local_groups(3) as groups:
        works = [
            [pg.allreduce(sample(0, 9 if (n, pg.rank) == (5, 1) else 8)) for n in range(9)] for pg in groups
        ]
        for own in works:
            outcomes = [await work.outcome() for work in own]
            assert outcomes == [WorkResult.SUCCESS] * 5 + [WorkResult.MISMATCH] * 4
            assert {(work.exception().work, work.exception().ranks) for work in own[5:]} == {(own[5], (1,))}


async def test_a_tight_loop_lets_other_tasks_run_and_can_be_cancelled():
    async def spin(pg):
        while True:
            await pg.allreduce(sample(0))
            spinning.set()

    async with local_groups(1) as [pg]:
        spinning, task = asyncio.Event(), asyncio.create_task(spin(pg))
        await spinning.wait()
        task.cancel()
        await asyncio.wait([task], timeout=10)
        assert task.cancelled() and pg.error is None


async def receive_as_the_deadline_fires(pg, interrupt):
    work = pg.recv(np.zeros(8, "f4"))
    work.add_done_callback(lambda _: interrupt())  # runs just before the task wakes
    asyncio.get_running_loop().call_soon(pg.send, sample(1), 0)
    return await work


async def test_success_in_the_turn_of_the_deadline_gives_the_result():
    async with local_groups(1) as [pg]:
        async with asyncio.timeout(None) as deadline:
            got = await receive_as_the_deadline_fires(pg, deadline._on_timeout)
        await pg.diagnose()  # the cancellation is not renewed
        np.testing.assert_array_equal(got, sample(1))


async def test_a_cancellation_that_is_still_wanted_is_renewed():
    got = []

    async def listen(pg):
        task, work = asyncio.current_task(), pg.send(sample(0), 0)
        work.add_done_callback(lambda _: task.cancel())  # runs just before the task wakes
        asyncio.get_running_loop().call_soon(pg.recv, sample(1))
        got.append(await work)
        await asyncio.sleep(30)

    async with local_groups(1) as [pg]:
        task = asyncio.create_task(listen(pg))
        await asyncio.wait([task], timeout=10)
        assert task.cancelled() and len(got) == 1


async def test_chains_run_unawaited_and_failures_pass_through():
    steps = []

    async def double(x):
        steps.append("then")
        return 2 * x

    async def rescue(error):
        steps.append(type(error))
        return "rescued"

    async with local_groups(2) as groups:
        chains = [pg.allreduce(sample(pg.rank)).then(double).on_error(rescue) for pg in groups]
        await until(lambda: len(steps) == 2)
        np.testing.assert_array_equal(await chains[0], 2 * total(2))
        chains = [
            pg.allreduce(sample(0, 1 + pg.rank)).then(double).then(double).on_error(rescue) for pg in groups
        ]
        assert await asyncio.gather(*chains) == ["rescued"] * 2
    assert steps == ["then", "then", MismatchError, MismatchError]


async def test_cancelling_a_chain_cancels_the_work_but_no_running_handler():
    seen, release = [], asyncio.Event()

    async def handler(error):
        seen.append(error)
        await release.wait()
        seen.append("finished")

    async with local_groups(2) as (pg, _):
        work = pg.barrier()
        chain = work.on_error(handler)
        assert work.outcome().cancel() and not work.done()
        assert chain.cancel() and work.cancelled()
        await until(lambda: seen)
        closing = asyncio.create_task(pg.close())
        await until(lambda: pg.error.ranks == (0,) and isinstance(pg.barrier().exception(), AbortedError))
        assert not closing.done()
        release.set()
    assert isinstance(seen[0], AbortedError) and seen[0].work is work and seen[1] == "finished"


async def test_a_handler_that_raises_or_hangs_stops_no_other(caplog):
    ran = []
    async with local_groups(1) as [pg]:

        @pg.on_error
        async def hangs(error):
            await asyncio.Event().wait()

        @pg.on_error
        async def raises(error):
            raise KeyError("oops")

        pg.on_error(ran.append)
        pg.abort("first")
        pg.abort("second")
        await until(lambda: ran)
        await pg.close(timeout=0.05)
    assert ran == [pg.error] and "first" in str(pg.error)
    logged = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert ["raises failed" in logged[0], "hangs has not returned" in logged[1]] == [True, True]


async def test_handlers_may_close_or_recover():
    async with local_groups(2) as (closer, recoverer):
        closer.on_error(lambda _: closer.close())
        recoverer.on_error(lambda _: recoverer.recover())
        closer.abort("enough")
        await until(lambda: recoverer.generation == 1)
        assert await recoverer.allgather_object("alone") == ["alone"]


async def test_finished_work_holds_no_input():
    async with local_groups(1) as [pg]:
        x = sample(0)
        gone = weakref.ref(x)
        work = pg.allgather(x)
        await work
        del x
        gc.collect()
        assert gone() is None and work.result().shape == (1, 8)


async def test_an_outer_deadline_survives_an_inner_one_that_fired_with_it():
    async with local_groups(1) as [pg]:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as outer:
                async with asyncio.timeout(None) as inner:
                    await receive_as_the_deadline_fires(
                        pg, lambda: (inner._on_timeout(), outer._on_timeout())
                    )
                await asyncio.sleep(10)


async def test_a_backlog_of_messages_does_not_make_a_listener_uncancellable():
    got = []

    async def listen(pg):
        while True:
            got.append(await pg.recv_object())
            time.sleep(0.001)

    async with local_groups(1) as [pg]:
        sends = [pg.send_object(number, 0) for number in range(200)]
        task = asyncio.create_task(listen(pg))
        await until(lambda: got)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and len(got) < 50
        assert got + [await pg.recv_object() for _ in sends[len(got) :]] == list(range(200))


async def test_leaving_waits_for_a_handler_that_closes_in_a_subtask_and_goes_on():
    steps = []
    async with local_groups(1) as [pg]:

        @pg.on_error
        async def handler(error):
            await asyncio.gather(pg.close())
            await asyncio.sleep(0.05)
            steps.append("saved")

        pg.abort()
    assert steps == ["saved"]


async def test_leaving_waits_for_the_handler_at_the_end_of_a_long_chain():
    errors = []
    async with local_groups(2) as (pg, _):
        chain = pg.barrier()
        for _ in range(50):
            chain = chain.then(print)
        chain.on_error(errors.append)
        pg.abort()
        await pg.close()
        assert errors == [pg.error]
