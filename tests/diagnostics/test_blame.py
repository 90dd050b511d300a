"""Waits that look like a deadlock and are none, and finished work that looks like a wait."""

import asyncio
import contextlib
import fractions

import numpy as np
import pytest

from aiocomm import CommTimeoutError
from aiocomm.testing import local_groups, run_ranks


async def listen(pg, issued):
    work = pg.recv_object(0, tag="stop")
    issued.set()
    await work


async def push(pg, give_up):
    await pg.store.wait(["waiting"])
    if give_up == "timeout":
        await pg.send(np.ones(3), 1, timeout=0.2)
    else:
        await asyncio.wait_for(pg.send(np.ones(3), 1), 0.2)


async def diagnosis_of(pg, *awaitables):
    await asyncio.gather(*awaitables, return_exceptions=True)
    failed = asyncio.Event()
    pg.on_error(lambda _: failed.set())
    await failed.wait()
    return pg.error.report.finding, pg.error.ranks


async def the_peer_only_listens(pg, give_up):
    async def prepare():
        await issued.wait()
        await pg.store.set("waiting", b"")
        await asyncio.sleep(600)

    if pg.rank == 0:
        return await diagnosis_of(pg, push(pg, give_up))
    issued = asyncio.Event()
    preparing = asyncio.create_task(prepare())
    try:
        return await diagnosis_of(pg, listen(pg, issued))
    finally:
        preparing.cancel()


async def the_peer_waits_for_the_cancellers_main_task(pg):
    if pg.rank == 0:
        return await diagnosis_of(pg, push(pg, "cancel"))
    work = pg.barrier()
    await pg.store.set("waiting", b"")
    return await diagnosis_of(pg, work)


async def both_send_first(pg):
    with contextlib.suppress(TimeoutError):
        await (push(pg, "cancel") if pg.rank == 0 else send_back(pg))
    return await diagnosis_of(pg)


async def send_back(pg):
    work = pg.send(np.ones(3), 0)
    await pg.store.set("waiting", b"")
    await work


@pytest.mark.parametrize("give_up", ["cancel", "timeout"])
async def test_a_peer_whose_other_task_waits_is_late(give_up):
    assert await run_ranks(the_peer_only_listens, 2, give_up) == [("late", (1,))] * 2


async def test_a_peer_whose_other_task_waits_is_late_in_a_local_group():
    async with local_groups(2) as (first, second):
        listening = asyncio.create_task(listen(second, issued := asyncio.Event()))
        await issued.wait()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(first.send(np.ones(3), 1), 0.05)
        assert await diagnosis_of(second, listening) == ("late", (1,))


async def test_a_side_task_that_cancels_is_no_deadlock_either():
    assert await run_ranks(the_peer_waits_for_the_cancellers_main_task, 2) == [("cancelled", (0,))] * 2


async def test_main_tasks_that_wait_for_each_other_are_still_a_deadlock():
    assert await run_ranks(both_send_first, 2) == [("deadlock", (0, 1))] * 2


@pytest.mark.parametrize("tag", [None, "t"])
@pytest.mark.parametrize("op", ["broadcast_object", "allgather_object"])
async def test_a_refused_pickle_hides_no_later_wait(op, tag):
    async with local_groups(2) as (late, wary):
        sent = getattr(late, op)(fractions.Fraction(1, 2), allow_pickle=True, tag=tag)
        with pytest.raises(TypeError, match="allow_pickle"):
            await getattr(wary, op)(None, tag=tag)
        await sent
        assert "waiting" not in (await wary.diagnose()).to_dict()["rows"][-1]["lines"][0]
        work = wary.barrier(tag=tag)
        report = await late.diagnose()
        assert (report.finding, report.culprits) == ("late", (0,)) and "barrier #1" in report.summary
        await late.barrier(tag=tag)
        await work
        with pytest.raises(CommTimeoutError) as caught:
            await late.barrier(tag=tag, timeout=0.05)
        assert caught.value.ranks == (1,)
