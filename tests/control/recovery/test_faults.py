"""Recovery through the public interface, with real processes and signals."""

import asyncio
import gc
import os
import signal
import threading
import tracemalloc

import numpy as np
import pytest

import aiocomm
from aiocomm._group.process_group import lifecycle_of
from aiocomm.testing import local_groups, run_ranks, start_ranks
from tests.control.support import free_address
from tests.helpers import on_all, until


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


async def be_late(pg, blamed):
    await pg.barrier()
    if pg.rank == 1:
        blamed.read_text()  # It blocks the loop.
    else:
        with pytest.raises(aiocomm.CommTimeoutError) as caught:
            await pg.allreduce(np.zeros(3), timeout=0.2)
        assert caught.value.ranks == (1,)
        blamed.write_text("")
    await pg.recover()
    await checked_sum(pg)
    return pg.world_size


async def test_a_rank_blamed_for_a_timeout_stays_if_it_comes_in_time(tmp_path):
    os.mkfifo(blamed := tmp_path / "blamed")
    async with start_ranks(be_late, 2, blamed) as ranks:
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


@pytest.mark.parametrize("progress", [(-1, -1), (-7, -3), (2**60, 2**60 + 1)])
async def test_the_most_advanced_rank_is_a_survivor_whatever_the_progress(progress):
    async with local_groups(3, init_method=free_address()) as groups:
        await groups[0].close(timeout=0.01)
        recoveries = (pg.recover(progress=progress[pg.rank - 1], min_size=3) for pg in groups[1:])
        joining = aiocomm.init_process_group(groups[1].address, join=True)
        newcomer, *memberships = await asyncio.gather(joining, *recoveries)
        async with newcomer:
            expected = aiocomm.Membership((0,), (0,), (None, 1, 2), 1 + progress.index(max(progress)))
            assert {newcomer.membership, *memberships} == {expected}


async def give_up_on_admit(pg, then):
    while not any(await pg.allgather_object(lifecycle_of(pg).member.newcomers_waiting)):
        pass
    if pg.rank == 1:
        # It stops between the two phases of admit(), which no public call can arrange.
        lifecycle_of(pg).member.admit = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
        await pg.admit()
    admitting = asyncio.ensure_future(pg.admit())
    await until(lambda: lifecycle_of(pg).communicator.state == "changing")
    admitting.cancel()
    await asyncio.wait([admitting])
    assert isinstance(pg.error, aiocomm.CommTimeoutError)
    with pytest.raises(aiocomm.CommTimeoutError, match="admit"):
        await pg.barrier()
    if then == "recover":
        membership = await pg.recover(grace=0)
        return membership.previous, await pg.allgather_object(pg.rank)


@pytest.mark.parametrize("then", ["recover", "close"])
async def test_a_cancelled_admit_breaks_the_group(then):
    async with start_ranks(give_up_on_admit, 2, then, token="secret", timeout=600) as ranks:
        joining = asyncio.ensure_future(
            aiocomm.init_process_group(ranks.store.url, join=True, token="secret")
        )
        if then == "recover":
            async with await joining as newcomer:
                await newcomer.allgather_object(newcomer.rank)
        assert await ranks[0].result() == (((0, None), [0, 1]) if then == "recover" else None)
        joining.cancel()
        await asyncio.wait([joining])


async def test_recoveries_keep_no_buffers_although_the_collector_rests():
    data = np.ones(300_000)

    async def use_and_recover(pg):
        await pg.allreduce(data.copy())
        await pg.allreduce(data.copy(), tag=1)
        await asyncio.gather(pg.send(data, 1 - pg.rank), pg.recv(data.copy()))
        await pg.barrier().outcome()
        await pg.recover()

    async with local_groups(2, backend="tcp") as groups:
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(10):
                await on_all(groups, use_and_recover)
            arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/aiocomm/*")])
        finally:
            tracemalloc.stop()
            gc.enable()
    assert sum(trace.size for trace in arrays.traces) < 4 << 20


async def close_first(pg):
    if pg.rank == 0:
        await pg.close()
        threading._register_atexit(print, "exiting")  # It runs before threads are waited for.
        return None
    await asyncio.get_running_loop().run_in_executor(None, os.read, os.open(os.environ["GO"], os.O_RDONLY), 1)
    await pg.store.set("key", "value")
    return await pg.store.get("key")


async def test_the_stores_host_outlives_its_program_until_the_others_have_left(tmp_path):
    os.mkfifo(go := tmp_path / "go")
    async with start_ranks(close_first, 2, init_method=free_address(), env={"GO": str(go)}) as ranks:
        await until(lambda: "exiting" in ranks[0].output)
        await asyncio.to_thread(go.write_text, "x")
        assert await ranks.results() == [None, b"value"]


async def rejoin_in_turn(pg, address):
    """Rank 0 is always the last to come, and the last to be done."""
    for turn in range(6):
        rank = (pg.rank + turn) % 3
        await pg.store.set(f"joining/{turn}/{rank}", "")
        if rank == 0:
            await pg.store.wait([f"joining/{turn}/{other}" for other in (1, 2)])
        async with aiocomm.init_process_group(address, rank=rank, world_size=3) as again:
            await checked_sum(again)
            await pg.store.set(f"done/{turn}/{rank}", "")
            if rank == 0:
                await pg.store.wait([f"done/{turn}/{other}" for other in (1, 2)])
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


async def use_the_store_after_a_failure(pg, closed):
    await pg.barrier()
    if pg.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    await pg.barrier().outcome()
    if pg.rank == 0:
        await pg.close()
        closed.touch()
    else:
        await until(closed.exists)
        await pg.store.set("key", "value")


async def test_the_host_of_a_broken_group_leaves_the_others_a_moment_with_the_store(tmp_path):
    closed = tmp_path / "closed"
    async with start_ranks(use_the_store_after_a_failure, 3, closed, init_method=free_address()) as ranks:
        assert [await rank.result() for rank in ranks[:2]] == [None, None]
