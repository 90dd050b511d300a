"""Whatever the network does, at most one group goes on, and it works."""

import asyncio
import contextlib
import os
import re
import signal

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import kill, local_groups, start_ranks
from tests.helpers import until
from tests.namespaces import hosts


@contextlib.asynccontextmanager
async def job(function, placement, cues, *args):
    """Ranks on the hosts numbered in `placement`, once they have all said "ready"."""
    with hosts(max(placement) + 1) as network:
        async with start_ranks(
            function,
            len(placement),
            cues,
            *args,
            wrap=lambda rank, command: network[placement[rank]].command(command),
            init_method=f"tcp://{network[0].ip}:29500",
            timeout=600,
        ) as ranks:
            await hear(ranks, "ready")
            yield network, ranks


async def hear(ranks, text):
    await until(lambda: all(text in rank.output for rank in ranks))


def cue(cues, step, ranks):
    for rank in ranks:
        (cues / f"{step}.{rank}").touch()


async def recover_on_cue(pg, cues, steps, grace):
    """Gives the first ranks of those who are left."""
    first_rank = pg.rank
    await pg.barrier()
    print("ready")
    for step in range(steps):
        await until((cues / f"{step}.{first_rank}").exists)
        recovering = asyncio.ensure_future(pg.recover(grace=grace))
        await until(lambda: pg.error or recovering.done())  # noqa: B023
        print("recovering")
        await recovering
        members = await pg.allgather_object(first_rank)
        print("went on")
    return members


async def fail_and_recover(pg, cues):
    first_rank = pg.rank
    await pg.barrier()
    print("ready")
    await until((cues / "cut").exists)
    await pg.barrier(timeout=1).outcome()
    print(pg.error)
    await pg.recover(grace=1)
    return await pg.allgather_object(first_rank)


@pytest.mark.parametrize("how", ["reject with tcp reset", "reject"])
async def test_a_firewall_that_rejects_kills_nobody(how, tmp_path):
    async with job(fail_and_recover, [0, 0, 1, 1], tmp_path) as (network, ranks):
        network.cut([0], [1], how)
        (tmp_path / "cut").touch()
        assert [await rank.result() for rank in ranks[:2]] == [[0, 1]] * 2
        for rank in ranks[2:]:
            with pytest.raises(aiocomm.RendezvousError, match="majority"):
                await rank.result()
        for rank in ranks:
            assert not re.search(r"\d +died", rank.output)
        if how != "reject":
            assert any("was reset" in rank.output for rank in ranks)


@pytest.mark.parametrize("then", ["finish", "die"])
async def test_a_rank_that_was_cut_off_does_not_go_on_once_the_majority_has_gone(then, tmp_path):
    steps = 1 if then == "finish" else 2
    async with job(recover_on_cue, [0, 1, 2], tmp_path, steps, 0.5) as (network, ranks):
        network.cut([0])
        cue(tmp_path, 0, [1, 2])
        await hear(ranks[1:], "went on")
        if then == "die":
            ranks[1].kill()
            cue(tmp_path, 1, [2])
        assert await ranks[2].result() == ([1, 2] if then == "finish" else [2])
        await ranks[1].wait()
        network.heal()
        cue(tmp_path, 0, [0])
        cue(tmp_path, 1, [0])
        with pytest.raises(aiocomm.RendezvousError, match="left out"):
            await ranks[0].result()


async def test_a_stopped_rank_that_outlives_its_neighbours_and_the_group_does_not_go_on(tmp_path):
    async with start_ranks(recover_on_cue, 8, tmp_path, 1, 0.5) as ranks:
        await hear(ranks, "ready")
        ranks[0].freeze()
        for neighbour in (1, 2, 4, 6, 7):
            ranks[neighbour].kill()
        cue(tmp_path, 0, [3, 5])
        assert [await ranks[rank].result() for rank in (3, 5)] == [[3, 5]] * 2
        cue(tmp_path, 0, [0])
        ranks[0].thaw()
        with pytest.raises(aiocomm.RendezvousError, match="left out"):
            await ranks[0].result()


async def test_the_last_rank_goes_on_alone_when_those_of_other_hosts_are_killed(tmp_path):
    async with job(recover_on_cue, [0, 0, 1, 1, 2, 2, 3, 3], tmp_path, 1, None) as (_, ranks):
        # Being stopped leaves them unread messages, so that their deaths reset their connections.
        victims = [*ranks[:5], *ranks[6:]]
        for rank in victims:
            rank.freeze()
        cue(tmp_path, 0, [5])
        await hear([ranks[5]], "recovering")
        for rank in victims:
            rank.kill()
        assert await ranks[5].result() == [5]


async def test_the_last_rank_of_a_large_group_on_one_host_goes_on_alone():
    async with local_groups(70, timeout=60) as groups:
        for pg in groups[:-1]:
            kill(pg)
        assert (await groups[-1].recover()).previous == (69,)


async def die_with_unread_messages(pg, cues):
    await pg.barrier()
    print("ready")
    if pg.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    while (await pg.diagnose()).culprits != (1,):
        pass
    print("unanswered")
    await pg.barrier()


async def test_a_death_that_resets_a_connection_is_still_a_death(tmp_path):
    async with job(die_with_unread_messages, [0, 1], tmp_path) as (_, ranks):
        await hear(ranks[:1], "unanswered")
        ranks[1].kill()
        with pytest.raises(aiocomm.PeerLostError, match=r"rank 1 died\."):
            await ranks[0].result()


async def exchange_until_it_works(pg, cues):
    first_rank = pg.rank
    await pg.barrier()
    print("ready")
    await until((cues / "cut").exists)
    while await pg.alltoall(np.ones(pg.world_size), timeout=0.5).outcome() == aiocomm.WorkResult.SUCCESS:
        pass  # a rank whose own links are whole may finish one
    await pg.recover(progress=0)
    return (await pg.alltoall(np.full(pg.world_size, first_rank), timeout=10)).tolist()


async def test_one_broken_link_costs_the_fewest_ranks_even_if_that_is_the_leader(tmp_path):
    async with job(exchange_until_it_works, [0, 1, 1, 2, 3], tmp_path) as (network, ranks):
        network.cut([0], [1])
        (tmp_path / "cut").touch()
        assert [await rank.result() for rank in ranks[1:]] == [[1, 2, 3, 4]] * 4
        with pytest.raises(aiocomm.RendezvousError, match="cannot connect to ranks 1-2"):
            await ranks[0].result()


async def wait_for_rank_2(pg, cues):
    await pg.barrier()
    print("ready")
    await until((cues / "slow").exists)
    if pg.rank == 2:
        await until(lambda: pg.error)
    await pg.barrier(timeout=0.5 if pg.rank == 0 else 60).outcome()
    return pg.error.ranks


async def test_only_the_late_rank_is_blamed_on_a_slow_network(tmp_path):
    async with job(wait_for_rank_2, [0, 1, 2], tmp_path) as (network, ranks):
        with network.delaying(0.25):
            (tmp_path / "slow").touch()
            assert await ranks.results() == [(2,)] * 3
