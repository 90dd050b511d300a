import asyncio

import numpy as np
import psutil
import pytest

import aiocomm
from aiocomm.testing import check_conformance, freeze, kill, local_groups
from tests.helpers import on_all, sample, total, until


async def test_the_ranks_are_connected_in_order_and_closed_afterwards():
    async with local_groups(3, name="mine", timeout=7) as groups:
        assert [(pg.rank, pg.name, pg.timeout) for pg in groups] == [(rank, "mine", 7) for rank in range(3)]
        for result in await on_all(groups, lambda pg: pg.allreduce(sample(pg.rank))):
            np.testing.assert_array_equal(result, total(3))
    with pytest.raises(aiocomm.AbortedError, match="closed"):
        await groups[0].barrier()


async def test_the_tests_own_exception_comes_out_without_waiting_for_work():
    with pytest.raises(KeyError):
        async with local_groups(2) as groups:
            work = groups[0].barrier()
            raise KeyError
    assert await work.outcome() is aiocomm.WorkResult.ABORTED


async def test_a_failure_that_no_rank_saw_fails_the_test():
    with pytest.raises(aiocomm.MismatchError):
        async with local_groups(2) as groups:
            await asyncio.wait([pg.allreduce(np.ones(pg.rank + 1)) for pg in groups])


async def test_bad_arguments_raise():
    for n, options in [(0, {}), (2, {"timeout": -1})]:
        with pytest.raises(ValueError):
            async with local_groups(n, **options):
                pass


async def test_conformance_catches_a_wrong_result():
    async with local_groups(2) as groups:
        for pg in groups:
            pg.allreduce = lambda x, op, allreduce=pg.allreduce, **rest: allreduce(x, "sum", **rest)
        for outcome in await asyncio.gather(*map(check_conformance, groups), return_exceptions=True):
            assert isinstance(outcome, AssertionError)


@pytest.mark.parametrize("backend", ["auto", "tcp"])
@pytest.mark.parametrize("victim", [0, 2])
async def test_a_killed_rank_is_lost_and_the_others_recover(victim, backend):
    async with local_groups(4, backend=backend) as groups:
        handled = []
        for pg in groups:
            pg.on_error(lambda error, rank=pg.rank: handled.append((rank, type(error), error.ranks)))
        await on_all(groups, lambda pg: pg.barrier())
        dead = groups.pop(victim)
        own = dead.recv(np.empty(1))
        works = [pg.allreduce(sample(pg.rank)) for pg in groups]
        kill(dead)
        for work in works:
            with pytest.raises(aiocomm.PeerLostError, match="died"):
                await work
        with pytest.raises(aiocomm.AbortedError, match=f"rank {victim} was killed"):
            await own
        with pytest.raises(aiocomm.AbortedError):
            await dead.recover()
        expected = [(pg.rank, aiocomm.PeerLostError, (victim,)) for pg in groups]
        for membership in await on_all(groups, lambda pg: pg.recover()):
            assert tuple(membership.lost) == (victim,)
        assert sorted(handled) == expected
        for result in await on_all(groups, lambda pg: pg.allreduce(sample(pg.rank))):
            np.testing.assert_array_equal(result, total(3))


async def test_a_killed_rank_can_be_replaced():
    async with local_groups(2) as (survivor, victim):
        kill(victim)
        await until(lambda: survivor.error)
        joining = aiocomm.init_process_group(store=survivor.store, join=True)
        _, newcomer = await asyncio.gather(survivor.recover(min_size=2), joining)
        async with newcomer:
            assert await on_all([survivor, newcomer], lambda pg: pg.allgather_object(pg.rank)) == [[0, 1]] * 2


async def test_a_frozen_rank_raises_no_alarm_until_a_deadline_and_is_then_left_out():
    async with local_groups(3) as (*groups, frozen):
        freeze(frozen)
        assert "not answer" in str(await groups[0].diagnose())
        assert groups[0].error is None
        for work in [pg.barrier(timeout=0.05) for pg in groups]:
            with pytest.raises(aiocomm.CommTimeoutError) as caught:
                await work
            assert caught.value.ranks == (2,)
        for membership in await on_all(groups, lambda pg: pg.recover(grace=0.1)):
            assert tuple(membership.lost) == (2,)
        await on_all(groups, lambda pg: pg.barrier())


async def test_a_frozen_rank_can_be_killed():
    async with local_groups(2) as (survivor, victim):
        freeze(victim)
        work = survivor.barrier()
        kill(victim)
        with pytest.raises(aiocomm.PeerLostError):
            await work


@pytest.mark.parametrize("fault", [None, kill, freeze])
async def test_nothing_is_left_behind(fault):
    async def once():
        async with local_groups(3) as groups:
            await on_all(groups, lambda pg: pg.allreduce(sample(pg.rank)))
            if fault:
                fault(groups[1])

    await once()
    descriptors, tasks = psutil.Process().num_fds(), asyncio.all_tasks()
    await once()
    await until(lambda: psutil.Process().num_fds() <= descriptors and asyncio.all_tasks() <= tasks)
