"""Dealing ranks and the exit barrier, among launchers that share a store."""

import asyncio
import random
from collections import Counter

import pytest

from aiocomm._cli.launch import rendezvous
from aiocomm._cli.launch.job import FailureLog
from aiocomm._cli.launch.rendezvous import HostGroup, JobFailure
from aiocomm._errors import RendezvousError
from aiocomm._store import MemoryStore


class Counted:
    def __init__(self, store):
        self._store, self.calls = store, Counter()

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self._store, name)


@pytest.fixture
async def store():
    async with MemoryStore() as store:
        yield store


@pytest.mark.parametrize("count", [1, 2, 300])
async def test_ranks_follow_node_order_at_a_constant_cost_for_each_host(store, count, monkeypatch):
    monkeypatch.setattr(rendezvous, "_LOOK_SECONDS", 60)
    rng = random.Random(count)
    sizes = [rng.randint(1, 8) for _ in range(count)]
    stores = [Counted(store) for _ in sizes]
    launchers = [HostGroup(stores[node], node, count) for node in range(count)]
    dealing = {
        n: asyncio.create_task(launchers[n].assign_ranks(sizes[n], 30))
        for n in rng.sample(range(count), count)
    }
    shares = [await dealing[node] for node in range(count)]
    assert [share.first_rank for share in shares] == [sum(sizes[:node]) for node in range(count)]
    assert {(share.world_size, share.run_id) for share in shares} == {(sum(sizes), shares[0].run_id)}
    assert stores[0].calls == {"multi_get": 1, "multi_set": 1}
    assert all(each.calls == {"compare_set": 1, "get": 1} for each in stores[1:])

    for each in stores:
        each.calls.clear()
    outcomes = [asyncio.create_task(launcher.outcome()) for launcher in launchers]
    for launcher in launchers[1:]:
        await launcher.finish()
    assert not any(outcome.done() for outcome in outcomes)
    await launchers[0].finish()
    assert await asyncio.gather(*outcomes) == [None] * count
    assert stores[0].calls == {"add": 1, "compare_set": 1, "get": 1}
    assert all(each.calls == {"add": 1, "get": 1} for each in stores[1:])


async def test_the_first_failure_is_the_outcome(store):
    first, second = HostGroup(store, 0, 2), HostGroup(store, 1, 2)
    await second.fail(JobFailure(7, "first"))
    await first.fail(JobFailure(1, "second"))
    assert await first.outcome() == await second.outcome() == JobFailure(7, "first")


@pytest.mark.parametrize(
    ("arrivals", "timeout", "message"),
    [
        ([(0, 6), (2, 6)], 0.2, "node ranks 1, 3-5"),
        ([(0, 3), (1, 2)], 60, "host 0 has --nnodes 3 but host 1 has 2"),
        ([(0, 2), (1, 3), (2, 3)], 60, "host 0 has --nnodes 2 but host . has 3"),
    ],
)
async def test_every_host_is_told_why_the_job_cannot_start(store, monkeypatch, arrivals, timeout, message):
    monkeypatch.setattr(rendezvous, "_LOOK_SECONDS", 0.01)
    for dealing in [
        asyncio.create_task(HostGroup(store, *place).assign_ranks(1, timeout)) for place in arrivals
    ]:
        with pytest.raises(RendezvousError, match=message):
            await dealing


async def test_a_node_rank_is_taken_once(store):
    await asyncio.gather(
        HostGroup(store, 0, 2).assign_ranks(1, 30), HostGroup(store, 1, 2).assign_ranks(1, 30)
    )
    with pytest.raises(RendezvousError, match="--node-rank 1 already"):
        await HostGroup(store, 1, 2).assign_ranks(1, 30)


@pytest.mark.parametrize(
    ("forgiving", "news", "status"),
    [
        (False, {}, 1),
        (False, {"blamed": ["b"]}, 2),
        (False, {"left_out": ["a", "b"]}, 1),
        (True, {}, 2),  # The replacement of `a` did its work.
        (True, {"left_out": ["b"]}, None),
        (True, {"left_out": ["b"], "turned_away": ["a2"]}, 1),
        (True, {"left_out": ["a", "b"], "turned_away": ["a2"]}, None),
    ],
)
def test_which_failure_counts(forgiving, news, status):
    log = FailureLog(forgiving=forgiving)
    log.failed("a", JobFailure(1, ""))
    log.failed("b", JobFailure(2, ""))
    log.replaced("a", "a2")
    for kind, workers in news.items():
        log.heard(kind, workers)
    assert log.first_failure() == (status and JobFailure(status, ""))
