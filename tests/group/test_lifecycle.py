"""Closing, aborting, leaving early, and subgroups."""

import asyncio
import logging
import math
import os
import signal

import numpy as np
import psutil
import pytest

from aiocomm import AbortedError, CommTimeoutError, PeerLostError, init_process_group
from aiocomm._group.process_group import lifecycle_of
from aiocomm.testing import local_groups, run_ranks, start_ranks
from tests.helpers import on_all, sample, total, until


async def test_a_group_of_one_needs_nothing():
    async with init_process_group() as pg:
        assert (pg.rank, pg.world_size, pg.generation, pg.error) == (0, 1, 0, None)
        np.testing.assert_array_equal(await pg.allreduce(sample(0), "avg"), sample(0))
    with pytest.raises(AbortedError, match="closed"):
        await pg.barrier()
    await pg.close()


async def test_close_finishes_work_in_flight():
    async with local_groups(3) as groups:
        works = [pg.allreduce(sample(pg.rank, 1 << 20)) for pg in groups]
    np.testing.assert_array_equal(works[0].result(), total(3, 1 << 20))


async def test_close_is_bounded_and_raises_an_unseen_failure_once():
    async with local_groups(2) as (first, _):
        first.barrier()
        with pytest.raises(CommTimeoutError) as caught:
            await first.close(timeout=0.05)
        assert caught.value.ranks == (1,)
        await first.close()


async def test_a_failure_that_nobody_looks_at_is_logged(caplog):
    async with local_groups(2) as (first, second):
        second.barrier()
        first.abort("lost interest")
        await until(lambda: any(record.levelno == logging.ERROR for record in caplog.records))
        assert "lost interest" in caplog.text
        with pytest.raises(AbortedError):
            await second.close()


async def test_abort_reaches_every_rank():
    async with local_groups(3) as groups:
        works = [groups[0].barrier(), groups[1].recv(sample(0)), groups[2].barrier(tag=1)]
        groups[1].abort("bad \x1b[31mbatch")
        assert works[1].done() and groups[1].barrier().done()
        for error in await asyncio.gather(*works, return_exceptions=True):
            assert isinstance(error, AbortedError) and error.ranks == (1,)
            assert "batch" in str(error) and "\x1b" not in str(error)


async def test_an_exception_is_quoted_to_the_peers():
    async with local_groups(2) as (first, second):
        work = first.barrier()
        with pytest.raises(ZeroDivisionError):
            async with second:
                raise ZeroDivisionError("no batches")
        with pytest.raises(AbortedError, match="ZeroDivisionError: no batches"):
            await work


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("tag", [None, "t"])
async def test_leaving_before_doing_ones_part(early, tag):
    async with local_groups(3) as (first, second, third):
        works = [pg.barrier(tag=tag) for pg in (first, second) if early]
        await third.close()
        for work in works or [pg.barrier(tag=tag) for pg in (first, second)]:
            with pytest.raises(PeerLostError) as caught:
                await work
            assert caught.value.ranks == (2,)


async def finish_and_go(pg, count):
    return float((await pg.broadcast(sample(pg.rank, count), pg.world_size - 1))[1])


@pytest.mark.parametrize("backend", ["auto", "tcp"])
async def test_a_rank_that_finishes_first_harms_nobody(backend):
    assert await run_ranks(finish_and_go, 3, 5_000_000, backend=backend) == [3.0] * 3


async def die_after_a_barrier(pg):
    await pg.barrier()
    await pg.barrier()
    if pg.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(PeerLostError) as caught:
        await pg.allreduce(sample(pg.rank, 1 << 20))
    return caught.value.ranks


async def test_a_death_fails_the_next_collective_and_not_the_last():
    async with start_ranks(die_after_a_barrier, 4) as ranks:
        assert [await ranks[rank].result() for rank in (0, 2, 3)] == [(1,)] * 3


async def test_a_lent_array_that_changes_after_an_abort_is_never_a_result():
    async with local_groups(2) as (owner, reader):
        await on_all([owner, reader], lambda pg: pg.barrier())
        x = owner.empty(20_000, "f4")
        x[:] = 1
        lending = owner.broadcast(x)
        lifecycle_of(owner).communicator.halt()  # what a failure does first, before any notice can arrive
        x[:] = -1
        reading = reader.broadcast(np.zeros_like(x))
        owner.abort()
        results = await asyncio.gather(lending, reading, return_exceptions=True)
        assert [type(result) for result in results] == [AbortedError] * 2


async def test_shared_arrays_give_their_memory_back_and_outlive_the_group():
    process = psutil.Process()
    async with local_groups(1) as [pg]:
        kept, descriptors = pg.empty(1 << 20, "u1"), process.num_fds()
        kept[:] = 5
        arrays = [pg.empty((256, 1024), "f4") for _ in range(100)]
        for array in arrays:
            array.fill(1)
        assert process.num_fds() == descriptors
        full = process.memory_info().shared
        del arrays, array
        assert full - process.memory_info().shared > 90 << 20
    assert (kept == 5).all()


async def test_closing_frees_every_descriptor():
    async def use():
        async with local_groups(3) as groups:
            await on_all(groups, lambda pg: pg.alltoall(sample(0, 3 << 16), tag=1))
            await on_all(groups, lambda pg: pg.allreduce(sample(0)))

    await use()
    before = psutil.Process().num_fds()
    await use()
    await until(lambda: psutil.Process().num_fds() <= before)


async def test_split():
    async def run(pg):
        sub = await pg.split(None if pg.rank == 4 else "odd" if pg.rank % 2 else "even", key=-pg.rank)
        if sub is None:
            return None
        async with sub:
            return await sub.allgather_object(pg.rank)

    async with local_groups(5) as groups:
        assert await on_all(groups, run) == [[2, 0], [3, 1], [2, 0], [3, 1], None]


async def test_subgroups_fail_and_recover_on_their_own():
    async with local_groups(3) as groups:
        pair = await on_all([groups[2], groups[0]], lambda pg: pg.new_group([2, 0]))
        assert [sub.rank for sub in pair] == [0, 1]
        pair[0].abort()
        await on_all(groups, lambda pg: pg.barrier())
        await on_all(pair, lambda sub: sub.recover())
        groups[0].abort()
        assert await on_all(pair, lambda sub: sub.allgather_object(sub.generation)) == [[1, 1]] * 2
        await on_all(pair, lambda sub: sub.close())
        with pytest.raises(ValueError, match="only those ranks"):
            await groups[1].new_group([0, 2])


async def test_leaving_does_not_wait_for_a_recovery_that_nobody_awaits():
    with pytest.raises(TimeoutError):
        async with init_process_group(timeout=math.inf) as pg:
            await asyncio.wait_for(pg.recover(min_size=2), 0.05)


async def test_an_abort_during_recovery_breaks_the_next_generation():
    async with local_groups(2) as (first, second):
        recovering = asyncio.create_task(first.recover())
        await until(lambda: second.error)
        first.abort("stop everything")
        await asyncio.gather(recovering, second.recover())
        with pytest.raises(AbortedError, match="stop everything"):
            await second.barrier()


async def test_close_finishes_what_a_handler_issues_meanwhile():
    async with local_groups(2) as (first, second):
        issued = asyncio.Event()
        chain = first.barrier().then(lambda _: issued.set() or first.allgather_object("first"))
        closing = asyncio.create_task(first.close())
        await second.barrier()
        await issued.wait()
        assert (await second.diagnose()).culprits == (1,) and not closing.done()
        assert await second.allgather_object("second") == await chain == ["first", "second"]
        await closing


async def test_a_rank_that_announces_a_tag_and_vanishes_unclosed():
    async with local_groups(2) as (first, second):
        abandoned = second.barrier(tag="t")
        await asyncio.gather(second.send_object("after the tag", 0), first.recv_object(1))
        lifecycle_of(second).communicator.halt()
        work = first.barrier(tag="t")
        await until(lambda: lifecycle_of(first).communicator.engine.tagged.current())
        lifecycle_of(second).leave_now()
        with pytest.raises(PeerLostError):
            await work
        abandoned.cancel()
