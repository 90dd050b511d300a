"""Recovery through the public interface, with real processes and signals."""

import asyncio
import os
import signal
import time

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import local_groups, run_ranks, start_ranks
from tests.membership.support import free_address


async def checked_sum(pg):
    total = await pg.allreduce(np.arange(1000) * (pg.rank + 1))
    assert np.array_equal(total, np.arange(1000) * sum(range(1, pg.world_size + 1)))


async def survive_kills(pg, victims, **options):
    first_rank = pg.rank
    if pg.generation == 0:
        await pg.barrier()
        if first_rank in victims:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(aiocomm.PeerLostError):
            await checked_sum(pg)
        await pg.recover(progress=10 + first_rank % 2, **options)
    await checked_sum(pg)
    await pg.store.barrier("after", pg.world_size)
    origin = await pg.broadcast_object(first_rank, root=pg.membership.most_advanced)
    return pg.rank, pg.generation, pg.membership, pg.address, origin


async def test_the_survivors_go_on_without_rank_0_and_its_store():
    address = free_address()
    async with start_ranks(survive_kills, 5, (0, 1), init_method=address) as ranks:
        results = [await rank.result() for rank in ranks[2:]]
    membership = aiocomm.Membership(lost=(0, 1), joined=(), previous=(2, 3, 4), most_advanced=1)
    assert results == [(rank, 1, membership, address, 3) for rank in range(3)]


async def wait_for_replacement(pg):
    return await survive_kills(pg, (0,), min_size=3)


async def test_a_replacement_takes_the_vacated_rank():
    address = free_address()
    async with start_ranks(wait_for_replacement, 3, init_method=address) as ranks:
        await ranks[0].wait()
        replacement = await ranks.start(0, join=True)
        results = [await rank.result() for rank in (replacement, *ranks[1:3])]
    membership = aiocomm.Membership(lost=(0,), joined=(0,), previous=(None, 1, 2), most_advanced=1)
    assert results == [(rank, 1, membership, address, 1) for rank in range(3)]


async def die_while_the_others_recover(pg):
    await pg.barrier()
    first_rank = pg.rank
    if first_rank == 0:
        await pg.store.wait(["recovering1", "recovering2"])
        os.kill(os.getpid(), signal.SIGKILL)
    recovering = asyncio.ensure_future(pg.recover())
    await pg.store.set(f"recovering{first_rank}", b"")
    membership = await recovering
    await checked_sum(pg)
    return pg.generation, membership.lost


async def test_a_death_during_recovery_is_dropped_at_once():
    async with start_ranks(die_while_the_others_recover, 3) as ranks:
        assert [await rank.result() for rank in ranks[1:]] == [(1, (0,))] * 2


async def outlast_a_freeze(pg, victim, grace):
    await pg.barrier()
    if pg.rank == victim:
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        with pytest.raises(aiocomm.CommTimeoutError):
            await pg.allreduce(np.zeros(3), timeout=0.5)
    await pg.recover(grace=grace)
    await checked_sum(pg)
    return pg.generation, pg.membership.lost


@pytest.mark.parametrize(("victim", "grace"), [(0, None), (2, 0.5)])
async def test_a_frozen_rank_is_fenced_out_even_after_the_others_have_gone(victim, grace):
    async with start_ranks(
        outlast_a_freeze, 3, victim, grace, init_method=free_address(), timeout=600
    ) as ranks:
        for rank in set(range(3)) - {victim}:
            assert await ranks[rank].result() == (1, (victim,))
        ranks[victim].thaw()
        with pytest.raises(aiocomm.RendezvousError, match="left out"):
            await ranks[victim].result()


async def test_half_of_a_group_goes_on_only_with_the_lowest_rank():
    async with (
        start_ranks(outlast_a_freeze, 2, 0, 0.5) as without_lowest,
        start_ranks(outlast_a_freeze, 2, 1, 0.5) as with_lowest,
    ):
        assert await with_lowest[0].result() == (1, (1,))
        with pytest.raises(aiocomm.RendezvousError, match=r"majority.*rank 0"):
            await without_lowest[1].result()


async def be_late(pg):
    await pg.barrier()
    if pg.rank == 1:
        time.sleep(0.7)
    else:
        with pytest.raises(aiocomm.CommTimeoutError):
            await pg.allreduce(np.zeros(3), timeout=0.2)
    await pg.recover()
    await checked_sum(pg)
    return pg.world_size


async def test_a_rank_blamed_for_a_timeout_stays_if_it_comes_in_time():
    async with start_ranks(be_late, 2) as ranks:
        assert await ranks.results() == [2, 2]


@pytest.mark.parametrize("backend", ["auto", "tcp"])
async def test_nothing_of_an_old_generation_arrives_in_the_new(backend):
    async with local_groups(3, backend=backend) as groups:
        for generation in range(1, 6):
            stale = groups[0].send(np.array([-1]), 1)
            clashing = [pg.allreduce(np.zeros(3 + (pg.rank == 2))) for pg in groups]
            outcomes = await asyncio.gather(*(work.outcome() for work in [stale, *clashing]))
            assert set(outcomes) == {aiocomm.WorkResult.MISMATCH}
            await asyncio.gather(*(pg.recover() for pg in groups for _ in range(2)))
            assert {(pg.generation, pg.error) for pg in groups} == {(generation, None)}
            _, received = await asyncio.gather(
                groups[0].send(np.array([generation]), 1), groups[1].recv(np.zeros(1, int), 0)
            )
            assert received == generation
            await asyncio.gather(*map(checked_sum, groups))


async def test_admit_changes_nothing_until_somebody_waits():
    async with local_groups(2, init_method=free_address()) as groups:

        async def admit():
            return set(await asyncio.gather(*(pg.admit(progress=7 + pg.rank) for pg in groups)))

        assert await admit() == {aiocomm.Membership((), (), (0, 1), 1)}
        joining = asyncio.ensure_future(aiocomm.init_process_group(groups[0].address, join=True))
        while groups[0].generation == 0:
            memberships = await admit()
        async with await joining as newcomer:
            assert memberships == {newcomer.membership} == {aiocomm.Membership((), (2,), (0, 1, None), 1)}
            await asyncio.gather(*map(checked_sum, [*groups, newcomer]))


async def close_first(pg):
    if pg.rank == 0:
        await pg.close()
        print("closed")
        return None
    await asyncio.get_running_loop().run_in_executor(None, os.read, os.open(os.environ["GO"], os.O_RDONLY), 1)
    await pg.store.set("key", "value")
    return await pg.store.get("key")


async def test_the_stores_host_outlives_its_program_until_the_others_have_left(tmp_path):
    os.mkfifo(go := tmp_path / "go")
    async with start_ranks(close_first, 2, init_method=free_address(), env={"GO": str(go)}) as ranks:
        while "closed" not in ranks[0].output:
            await asyncio.sleep(0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ranks[0].wait(), 0.3)
        await asyncio.to_thread(go.write_text, "x")
        assert await ranks.results() == [None, b"value"]


async def rejoin_in_turn(pg, address):
    first_rank = pg.rank
    for turn in range(6):
        await asyncio.sleep(0.03 * ((first_rank + turn) % 3 == 0))
        async with aiocomm.init_process_group(address, rank=(first_rank + turn) % 3, world_size=3) as again:
            await checked_sum(again)
            await asyncio.sleep(0.03 * (again.rank == 0))
            await again.store.add("turns", 1)


async def test_the_same_address_serves_again_when_rank_0_moves_to_another_process():
    await run_ranks(rejoin_in_turn, 3, free_address())


async def abort_and_vanish(pg):
    if pg.rank == 1:
        pg.abort("out of data")
        os._exit(0)
    await pg.barrier()


async def test_an_abort_is_heard_although_its_process_ends_on_the_next_line():
    async with start_ranks(abort_and_vanish, 2) as ranks:
        with pytest.raises(aiocomm.AbortedError, match="out of data"):
            await ranks[0].result()


async def use_the_store_after_a_failure(pg):
    await pg.barrier()
    if pg.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    await pg.barrier().outcome()
    if pg.rank == 1:
        await asyncio.sleep(0.5)
        await pg.store.set("key", "value")


async def test_the_host_of_a_broken_group_leaves_the_others_a_moment_with_the_store():
    async with start_ranks(use_the_store_after_a_failure, 3, init_method=free_address()) as ranks:
        assert [await rank.result() for rank in ranks[:2]] == [None, None]
