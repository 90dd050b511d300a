"""Dealing ranks and the exit barrier, among launchers that share a store."""

import asyncio
import contextlib
import random

import pytest

from aiocomm._cli.launch import rendezvous
from aiocomm._cli.launch.job import FailureLog
from aiocomm._cli.launch.rendezvous import HostGroup, HostRange, JobFailure
from aiocomm._errors import RendezvousError
from aiocomm._store import MemoryStore


class CountingStore(MemoryStore):
    requests = 0

    def _execute(self, *request):
        self.requests += 1
        return super()._execute(*request)


@pytest.fixture
async def store():
    async with CountingStore() as store:
        yield store


@pytest.fixture
async def host(store, monkeypatch):
    """host(node, least, most) is a launcher, with the task that gives its ranks as `.assigned`."""
    monkeypatch.setattr(rendezvous, "_LAST_CALL_SECONDS", 0.01)
    monkeypatch.setattr(rendezvous, "_PING_SECONDS", 0.2)
    started = []

    def start(node, least, most=None, *, size=1, timeout=30, store=store, leads=None):
        started.append(hosts := HostGroup(store, "", HostRange(least, most or least)))
        leads = node == 0 if leads is None else leads
        hosts.assigned = asyncio.create_task(hosts.assign_ranks(node, size, timeout, leads=leads))
        return hosts

    yield start
    for hosts in started:
        hosts.close()


async def running(*hosts):
    await asyncio.gather(*(each.assigned for each in hosts))
    return hosts


@pytest.mark.parametrize("count", [1, 2, 300])
async def test_ranks_follow_node_order_at_a_constant_cost_for_each_host(store, host, count):
    rng = random.Random(count)
    sizes = [rng.randint(1, 8) for _ in range(count)]
    launchers = {node: host(node, count, size=sizes[node]) for node in rng.sample(range(count), count)}
    shares = [await launchers[node].assigned for node in range(count)]
    assert [share.first_rank for share in shares] == [sum(sizes[:node]) for node in range(count)]
    assert {(s.world_size, s.run_id, s.late) for s in shares} == {(sum(sizes), shares[0].run_id, False)}

    outcomes = [asyncio.create_task(launcher.outcome()) for launcher in launchers.values()]
    for node in range(1, count):
        await launchers[node].finish()
    assert not any(outcome.done() for outcome in outcomes)
    await launchers[0].finish()
    assert await asyncio.gather(*outcomes) == [None] * count
    assert count < store.requests <= 15 * count


async def test_the_first_failure_is_the_outcome(host):
    first, second = await running(host(0, 2), host(1, 2))
    await second.fail(JobFailure(7, "first"))
    await first.fail(JobFailure(1, "second"))
    assert await first.outcome() == await second.outcome() == JobFailure(7, "first")


@pytest.mark.parametrize(
    ("arrivals", "timeout", "message"),
    [
        ([(0, 6), (2, 6)], 0.2, "node ranks 1, 3-5"),
        ([(0, 3, 8), (None, 3, 8)], 0.2, "3 hosts, and 2 came"),
        ([(0, 3), (1, 2)], 60, "host 0 has --nnodes 3 but host 1 has 2"),
        ([(0, 2), (1, 3), (2, 3)], 60, "host 0 has --nnodes 2 but host . has 3"),
        ([(0, 2, 4), (1, 2)], 60, "host 0 has --nnodes 2:4 but host 1 has 2"),
    ],
)
async def test_every_host_is_told_why_the_job_cannot_start(host, arrivals, timeout, message):
    for launcher in [host(*place, timeout=timeout) for place in arrivals]:
        with pytest.raises(RendezvousError, match=message):
            await launcher.assigned


async def test_a_node_rank_is_taken_for_as_long_as_its_host_answers(host):
    first, second = await running(host(0, 2), host(1, 2))
    with pytest.raises(RendezvousError, match="--node-rank 1 already"):
        await host(1, 2).assigned
    with pytest.raises(RendezvousError, match="already has its 2 hosts"):
        await host(None, 2).assigned
    second.close()
    (replacement,) = await running(host(None, 2))
    assert replacement.node == 1 and replacement.assigned.result().late
    await first.finish()
    await replacement.finish()
    assert await first.outcome() is None


async def test_an_elastic_job_starts_with_the_least_and_grows_to_the_most(host):
    founders = await running(host(0, 2, 4, size=2), host(3, 2, 4))
    assert [each.assigned.result().first_rank for each in founders] == [0, 2]
    with pytest.raises(RendezvousError, match="the running job has --nnodes 2:4 but this host has 2:5"):
        await host(None, 2, 5).assigned
    late = [*await running(host(3, 2, 4, size=2)), *await running(host(None, 2, 4))]
    shares = [each.assigned.result() for each in late]
    assert [each.node for each in late] == [1, 2]
    assert [(share.first_rank, share.world_size, share.late) for share in shares] == [
        (3, 5, True),
        (5, 6, True),
    ]
    with pytest.raises(RendezvousError, match="already has its 4 hosts"):
        await host(None, 2, 4).assigned
    await founders[0].vacate()
    assert (await running(host(None, 2, 4)))[0].node == 0


async def test_a_new_host_0_joins_the_job_that_outlived_the_old_one(host):
    _, survivor = await running(host(0, 2, 3), host(1, 2, 3))
    async with MemoryStore() as new_store, MemoryStore() as other_jobs:
        replacement = host(0, 2, 3, store=new_store)
        with contextlib.closing(survivor.in_store(new_store)) as again:
            assert await again.enrol()
            share = await replacement.assigned
        assert share.late and share.run_id == survivor.assigned.result().run_id
        await host(0, 1, 3, store=other_jobs).assigned
        assert not await survivor.in_store(other_jobs).enrol()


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
