"""Ranks that leave on purpose, while the others go on."""

import asyncio

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import kill, local_groups
from tests.cli.command import AIOCOMM, Launch, environment, script
from tests.helpers import on_all, pretend_hosts, sample, total, until


@pytest.mark.parametrize("hosts", ["aaaaa", "abbcc"])
@pytest.mark.parametrize("leavers", [(4,), (0,), (1, 2), (0, 1, 2, 3), (0, 1, 2, 3, 4)])
async def test_any_number_of_ranks_leave_and_nothing_fails(monkeypatch, hosts, leavers):
    pretend_hosts(monkeypatch, hosts)
    errors = []

    async def note(error):
        errors.append(error)

    async def step(pg):
        pg.on_error(note)
        await pg.allreduce(sample(pg.rank))
        return await (pg.leave() if pg.rank in leavers else pg.admit(progress=pg.rank))

    async with local_groups(5, timeout=60) as groups:
        kept = tuple(rank for rank in range(5) if rank not in leavers)
        results = await on_all(groups, step)
        expected = aiocomm.Membership(leavers, (), kept, len(kept) - 1)
        assert results == [None if rank in leavers else expected for rank in range(5)]
        for result in await on_all([groups[rank] for rank in kept], lambda pg: pg.allreduce(sample(pg.rank))):
            np.testing.assert_array_equal(result, total(len(kept)))
        for rank in leavers:
            with pytest.raises(aiocomm.AbortedError, match="closed"):
                await groups[rank].barrier()
        assert errors == [] and [pg.error for pg in groups] == [None] * 5


async def test_a_newcomer_takes_the_place_of_the_stores_host(unused_tcp_port):
    address = f"tcp://127.0.0.1:{unused_tcp_port}"
    first, second = await asyncio.gather(
        *(aiocomm.init_process_group(address, rank=rank, world_size=2) for rank in range(2))
    )
    async with first, second:
        await asyncio.gather(first.leave(), second.admit())
        joining = asyncio.ensure_future(aiocomm.init_process_group(address, join=True))
        await until(lambda: second.newcomers_waiting)
        assert (await second.admit()).joined == (1,)
        async with await joining as third:
            await asyncio.gather(second.barrier(), third.barrier())


async def test_a_death_meanwhile_is_no_error_for_the_leaver():
    async with local_groups(3) as (stayer, leaver, victim):
        leaving, admitting = asyncio.ensure_future(leaver.leave()), asyncio.ensure_future(stayer.admit())
        kill(victim)
        await leaving
        with pytest.raises(aiocomm.PeerLostError):
            await admitting
        assert (await stayer.recover()).lost == (1, 2)


async def test_leaving_in_the_middle_of_a_step_is_a_mismatch():
    async with local_groups(2) as (stayer, leaver):
        errors = await asyncio.gather(stayer.barrier(), leaver.leave(), return_exceptions=True)
        assert [type(error) for error in errors] == [aiocomm.MismatchError] * 2
        assert (await stayer.recover()).lost == (1,)


async def test_the_slower_of_two_ranks_that_close_gets_no_error():
    async with local_groups(3) as (stayer, quick, slow):
        await on_all([stayer, quick, slow], lambda pg: pg.barrier())
        await quick.close()
        with pytest.raises(aiocomm.PeerLostError):
            await stayer.barrier()
        await until(lambda: slow.error is not None)
        await slow.close()
        assert (await stayer.recover()).lost == (1, 2)


def test_a_leaver_that_goes_on_to_save_is_neither_killed_nor_restarted(tmp_path):
    body = """
        from aiocomm import blocking
        with blocking.init_process_group() as pg:
            if rank < 2:
                pg.leave().result()
                while not os.path.exists(sys.argv[1]):
                    time.sleep(0.01)
                print("saved")
            else:
                print(pg.admit().result().lost)
                pg.barrier().result()
                open(sys.argv[1], "w").close()
    """
    command = [*AIOCOMM, "run", "-n", 3, "--on-failure", "respawn", script(tmp_path, body), tmp_path / "done"]
    with Launch(command, env=environment(tmp_path)) as job:
        assert job.finish().returncode == 0
    assert job.err.count("\n") == 1 and "lost ranks 0-1 (left); rank 2 is now rank 0 of 1" in job.err
    assert sorted(job.out.splitlines()) == ["[0] (0, 1)", "[0] saved", "[1] saved"]
