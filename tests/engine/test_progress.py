"""Work advances while the loop is blocked, and an idle group wakes nobody."""

import asyncio
import threading
import time

import numpy as np
import psutil
import pytest

from aiocomm.testing import local_groups, run_ranks
from tests.helpers import on_all, sample, total

SIZE = 1_000_001


def block_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("backend", ["auto", "tcp"])
async def test_every_kind_of_work_finishes_while_the_loop_is_blocked(backend):
    threads = []

    def issue(pg, scope):
        x, after = [sample(pg.rank, SIZE) for _ in range(4)], (pg.rank + 1) % 3
        works = [pg.allreduce(x[0]), pg.allreduce(x[1], tag="t"), scope.allreduce(x[2])]
        works += [pg.allgather_object(pg.rank), pg.send(x[3], after), pg.recv(np.empty(SIZE, "f4"))]
        works[0].add_done_callback(lambda _: threads.append(threading.current_thread()))
        return works

    async with local_groups(3, backend=backend) as groups:
        async with groups[0].scope(1) as a, groups[1].scope(1) as b, groups[2].scope(1) as c:
            everyones = list(map(issue, groups, (a, b, c)))  # the links do not even exist yet
            block_until(lambda: all(work.done() for works in everyones for work in works))
            assert not threads
        for rank, (*sums, gathered, _, received) in enumerate(everyones):
            assert all((work.result() == total(3, SIZE)).all() for work in sums)
            assert gathered.result() == [0, 1, 2]
            assert (received.result() == sample((rank - 1) % 3, SIZE)).all()
        await asyncio.sleep(0)
    assert threads == [threading.main_thread()] * 3


async def test_a_peer_that_comes_late_finds_the_blocked_rank_ready():
    async with local_groups(2) as groups:
        await on_all(groups, lambda pg: pg.barrier())
        early = groups[0].allreduce(sample(0, SIZE))
        await asyncio.sleep(0.05)
        late = groups[1].allreduce(sample(1, SIZE))
        block_until(lambda: early.done() and late.done())
        assert (early.result() == total(2, SIZE)).all()


async def has_a_quiet_spell(pg):
    async with pg.scope(1) as scope:
        await asyncio.gather(scope.barrier(), pg.allreduce(sample(0, SIZE)), pg.barrier(tag=1))
    pg.recv_object()
    await asyncio.sleep(0.05)
    [progress] = [each for each in threading.enumerate() if each.name == "aiocomm-progress"]
    threads = [psutil.Process(progress.native_id)]
    for _ in range(40):
        before = [thread.num_ctx_switches() for thread in threads]
        await asyncio.sleep(0.25)
        if all(await pg.allgather_object([thread.num_ctx_switches() for thread in threads] == before)):
            return True
        await asyncio.sleep(0.05)
    return False


async def test_an_idle_group_does_not_wake_the_progress_thread():
    assert await run_ranks(has_a_quiet_spell, 2) == [True, True]
