"""A rank may be paused, as by a garbage collection, while a failure's report is being made."""

import asyncio
import functools
import os
import signal
import time

import numpy as np
import pytest

from aiocomm import CommError, _diagnostics
from aiocomm._control import timeouts
from aiocomm._group.process_group import lifecycle_of
from aiocomm.testing import local_groups, run_ranks, start_ranks


def when_broken(pg, callback):
    """It runs on the monitor thread, before this rank has asked or answered anything."""
    lifecycle_of(pg).member.control.when_broken(callback)


def pause():
    time.sleep(timeouts.REPORT + timeouts.SNAPSHOTS + 0.1)


async def blamed_when_the_last_rank(pg, conduct):
    last = pg.rank == pg.world_size - 1
    if last and conduct == "is late":
        failed = asyncio.Event()
        pg.on_error(lambda _: failed.set())
        await failed.wait()
        return pg.error.ranks
    if pg.rank == 0:
        await pg.store.wait([f"issued {rank}" for rank in range(1, pg.world_size - 1)])
    timeout = 0.05 if pg.rank == 0 and conduct == "is late" else None
    work = pg.allreduce(np.ones(3 + last), timeout=timeout)
    await pg.store.set(f"issued {pg.rank}", b"")
    with pytest.raises(CommError) as caught:
        await work
    return caught.value.ranks


@pytest.mark.parametrize("conduct", ["is late", "disagrees"])
async def test_a_paused_process_does_not_take_the_others_for_silent(conduct, monkeypatch):
    take_snapshot, pause_once = _diagnostics.take_snapshot, functools.cache(pause)

    async def take_slowly(*args, **options):
        pause_once()
        await asyncio.sleep(0.02)  # so that the answers do not all come at once after the pause
        return await take_snapshot(*args, **options)

    monkeypatch.setattr(_diagnostics, "take_snapshot", take_slowly)
    async with local_groups(4) as groups:
        assert await asyncio.gather(*(blamed_when_the_last_rank(pg, conduct) for pg in groups)) == [(3,)] * 4


async def the_collector_stops(pg):
    if pg.rank == 0:
        when_broken(pg, lambda: os.kill(os.getpid(), signal.SIGSTOP))
    return await blamed_when_the_last_rank(pg, "is late")


async def test_the_others_take_over_from_a_collector_that_has_stopped():
    async with start_ranks(the_collector_stops, 4) as ranks:
        assert [await rank.result() for rank in ranks[1:]] == [(3,)] * 3


async def the_deciding_rank_is_slow(pg):
    if pg.rank == 1:
        when_broken(pg, pause)
    return await blamed_when_the_last_rank(pg, "disagrees")


async def test_a_mismatch_waits_for_the_answer_that_decides_it():
    assert await run_ranks(the_deciding_rank_is_slow, 3) == [(2,)] * 3
