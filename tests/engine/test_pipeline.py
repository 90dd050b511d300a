"""Collectives between hosts: several in flight, in many pieces, and with the fewest bytes."""

import asyncio
import collections
import random

import ml_dtypes
import numpy as np
import pytest

import aiocomm
from aiocomm._engine.algorithms import reduce_across, select
from aiocomm._engine.pipeline import PipelinedLane
from aiocomm._engine.transport import multiplex
from aiocomm._engine.transport.tcp import TcpSender
from aiocomm._group.process_group import lifecycle_of
from tests.helpers import on_all, until


def values(rank, step, count):
    return ((np.arange(count) * (rank + 1) + step) % 251).astype("f4")


def issue(pg, kind, step, count, root):
    """The work, and what it must give."""
    rank, size = pg.rank, pg.world_size
    every = [values(each, step, count * size) for each in range(size)]
    x, total = every[rank].copy(), sum(every)
    own = slice(rank * count, (rank + 1) * count)
    match kind:
        case "allreduce":
            return pg.allreduce(x), total
        case "reduce":
            return pg.reduce(x, root), total if rank == root else every[rank]
        case "reduce_scatter":
            return pg.reduce_scatter(x), total[own]
        case "broadcast":
            return pg.broadcast(x, root), every[root]
        case "allgather":
            return pg.allgather(x[:count]), [each[:count] for each in every]
        case "allgatherv":
            return pg.allgatherv(x[:count]), [each[:count] for each in every]
        case "gather":
            return pg.gather(x[:count], root), [each[:count] for each in every] if rank == root else None
        case "scatter":
            return pg.scatter(np.empty(count, "f4"), x.reshape(size, count), root), every[root][own]
        case "alltoall":
            return pg.alltoall(x), np.concatenate([each[own] for each in every])
    return pg.barrier(), None


KINDS = ["allreduce", "reduce", "reduce_scatter", "broadcast", "allgather", "gather", "scatter", "alltoall"]


async def random_program(pg, seed, length):
    """Every rank issues the same calls, but runs ahead of its own results by a different amount."""
    shared, own, pending = random.Random(seed), random.Random(seed * 100 + pg.rank), collections.deque()

    async def check_oldest():
        work, expected = pending.popleft()
        assert np.array_equal(await work, expected), work

    for step in range(length):
        kind = shared.choice([*KINDS, "allreduce", "allgatherv", "barrier"])
        count = shared.choice([0, 1, 700, 9_001, 9_001, 40_003, 150_001])
        pending.append(issue(pg, kind, step, count, shared.randrange(pg.world_size)))
        while pending and own.random() < (0.05, 0.3, 0.7)[pg.rank % 3]:
            await check_oldest()
    while pending:
        await check_oldest()


@pytest.fixture(params=["straight", "ring"])
def each_way(request, monkeypatch):
    """At any size. A broadcast's root otherwise chooses by what it measures."""
    ring = request.param == "ring"
    monkeypatch.setattr(select, "RING_ACROSS_BLOCK", 0 if ring else 1 << 60)
    monkeypatch.setattr(PipelinedLane, "measure", lambda _: (1.0, 0.0) if ring else (1e12, 1.0))


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("hosts", ["ab", "abc", "aabb", "abcabca", "abcdeaa", "abcdeabcde"])
async def test_any_mix_in_flight(on_hosts, hosts):
    async with on_hosts(hosts) as groups:
        await on_all(groups, lambda pg: random_program(pg, len(hosts), 120 // len(hosts)))


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("hosts", ["abcd", "aabbb", "aaaabbbbcccc"])
async def test_with_the_smallest_window(on_hosts, hosts, monkeypatch):
    monkeypatch.setattr(multiplex, "WINDOW", 1)
    monkeypatch.setattr(multiplex, "_QUEUED", 1)
    monkeypatch.setattr(reduce_across, "WINDOW", 1)
    async with on_hosts(hosts) as groups:
        await on_all(groups, lambda pg: random_program(pg, 7, 120 // len(hosts)))


async def test_a_chain_ends_at_any_rank_of_a_host_with_several_leaders(on_hosts, crossings, monkeypatch):
    monkeypatch.setattr(select, "RING_ACROSS_BLOCK", 0)
    monkeypatch.setattr(reduce_across, "WINDOW", 70_000)  # over one leader's piece, and under a round's
    async with on_hosts("aaaaabbbbcccc") as groups:
        for root in (0, 2, 4):
            crossings.clear()
            works, expected = zip(*(issue(pg, "reduce", root, 30_001, root) for pg in groups), strict=True)
            assert all(map(np.array_equal, await asyncio.gather(*works), expected))
            assert not any(nbytes for (sender, _), nbytes in crossings.items() if sender < 5)


@pytest.mark.parametrize("hosts", ["abc", "abcabc"])
async def test_ranks_may_be_held_back_by_their_links_at_any_time(on_hosts, hosts, monkeypatch):
    draw = random.Random(0)
    monkeypatch.setattr(TcpSender, "holds", lambda link, _: draw.random() < (0.9, 0.5, 0)[link.user.rank % 3])
    monkeypatch.setattr(reduce_across, "_SHORTEST_PIECE", 32 << 10)
    monkeypatch.setattr(reduce_across, "WINDOW", 300_000)
    monkeypatch.setattr(select, "RING_ACROSS_BLOCK", 1 << 60)
    async with on_hosts(hosts) as groups:
        await on_all(groups, lambda pg: random_program(pg, 9, 48 // len(hosts)))


async def test_more_hosts_than_talk_straight_to_one_another(on_hosts, monkeypatch):
    monkeypatch.setattr(select, "ACROSS_HOSTS", 2)
    monkeypatch.setattr(select, "ACROSS_HOSTS_IF_LARGE", 2)
    async with on_hosts("abcde") as groups:
        await on_all(groups, lambda pg: random_program(pg, 8, 30))


async def test_later_collectives_start_before_the_first_has_ended(on_hosts, crossings):
    async with on_hosts("abc") as (first, *others):
        works = [first.allreduce(np.ones(30_000, "f4")) for _ in range(10)]
        await until(lambda: crossings[0, 1] == 10 * 40_000)
        assert not works[0].done()
        works += [pg.allreduce(np.ones(30_000, "f4")) for pg in others for _ in range(10)]
        assert all((x == 3).all() for x in await asyncio.gather(*works))


async def test_a_rank_runs_only_a_window_ahead(on_hosts, crossings, monkeypatch):
    monkeypatch.setattr(multiplex, "WINDOW", 100_000)
    async with on_hosts("abc") as groups:
        works = [groups[0].allreduce(np.ones(30_000, "f4")) for _ in range(20)]
        await until(lambda: crossings[0, 1] >= 80_000)
        await on_all(groups, lambda pg: pg.barrier(tag="a while"))
        assert crossings[0, 1] + crossings[0, 2] <= 80_000 + 100_000 + 40_000
        works += [pg.allreduce(np.ones(30_000, "f4")) for pg in groups[1:] for _ in range(20)]
        await asyncio.gather(*works)


async def test_a_collective_waits_for_an_earlier_one_on_the_same_memory(on_hosts):
    async def chain(pg):
        x, block, out = values(pg.rank, 0, 90_000), np.empty(30_000, "f4"), np.empty((3, 30_000), "f4")
        await asyncio.gather(
            pg.allreduce(x),
            pg.allreduce({"odd": x[1::2], "even": x[::2]}),
            pg.reduce_scatter(x, out=block),
            pg.allgather(block, out=out),
            pg.broadcast(out[1], 2),
        )
        assert np.array_equal(out.ravel(), 9 * sum(values(rank, 0, 90_000) for rank in range(3)))

    async with on_hosts("abc") as groups:
        await on_all(groups, chain)


async def test_a_collective_ends_while_a_peer_has_yet_to_issue_the_next(on_hosts):
    async def program(pg):
        first, second = pg.allreduce(np.ones(200_000, "f4")), None
        if pg.rank == 0:
            second = pg.allreduce(np.ones(8_000_000, "f4"))
        await first
        await pg.barrier(tag="between")
        assert (await (second or pg.allreduce(np.ones(8_000_000, "f4"))) == 2).all()

    async with on_hosts("ab") as groups:
        await on_all(groups, program)


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("hosts", ["abc", "aaabbb"])
@pytest.mark.parametrize(("kind", "count"), [("allreduce", 1), ("allreduce", 9_000), ("broadcast", 9_001)])
async def test_a_mismatch_fails_its_own_collective_and_no_earlier_one(on_hosts, hosts, kind, count):
    async def program(pg):
        earlier = [issue(pg, "allreduce", step, 9_001, 0) for step in range(3)]
        odd_one = (kind, 0, count) if pg.rank == len(hosts) - 1 else ("allreduce", 0, 9_001)
        later = [issue(pg, *odd_one, 0)[0], pg.barrier()]
        for work, expected in earlier:
            assert np.array_equal(await work, expected)
        for outcome in await asyncio.gather(*later, return_exceptions=True):
            assert isinstance(outcome, aiocomm.MismatchError)
            assert list(outcome.ranks) == [len(hosts) - 1]

    async with on_hosts(hosts) as groups:
        await on_all(groups, program)


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("hosts", ["ab", "abcde", "abcabc", "aaabbcc"])
async def test_the_busiest_host_moves_the_fewest_bytes(on_hosts, crossings, hosts):
    count, share = 25_200 * len(hosts), 1 - 1 / len(set(hosts))
    calls = [
        (2 * share * 4, lambda pg: pg.allreduce(np.ones(count * 3, "f4")), 3),
        (4, lambda pg: pg.reduce(np.ones(count, "f4"), 1), 1),
        (4, lambda pg: pg.broadcast(np.ones(count, "f4"), 1), 1),
    ]
    if len(hosts) % len(set(hosts)) == 0:
        calls.append((share * 4, lambda pg: pg.reduce_scatter(np.ones(count, "f4")), 1))
        calls.append((share * 4, lambda pg: pg.allgather(np.ones(count // len(hosts), "f4")), 1))
    if len(hosts) == len(set(hosts)):
        calls.append((2 * share * 2, lambda pg: pg.allreduce(np.ones(count, ml_dtypes.bfloat16)), 1))
    async with on_hosts(hosts) as groups:
        peers = lifecycle_of(groups[0]).communicator.engine.ordered.topology.neighbours
        for per_element, call, times in calls:
            crossings.clear()
            await on_all(groups, call)
            loads = collections.Counter()
            for (sender, receiver), nbytes in crossings.items():
                loads["out of", peers(sender)[0]] += nbytes
                loads["into", peers(receiver)[0]] += nbytes
            assert max(loads.values()) == pytest.approx(per_element * count * times, rel=0.001)


@pytest.mark.parametrize("hosts", ["abcd", "aabbc"])
async def test_halves_are_rounded_once(on_hosts, hosts):
    arrays = [np.random.default_rng(rank).integers(-2048, 2048, 50_001) for rank in range(len(hosts))]
    async with on_hosts(hosts) as groups:
        for result in await on_all(groups, lambda pg: pg.allreduce(arrays[pg.rank].astype("f2"))):
            assert np.array_equal(result, sum(arrays).astype("f2"))


@pytest.mark.usefixtures("each_way")
async def test_the_bits_do_not_depend_on_who_is_late(on_hosts):
    async def total(pg, late):
        x = np.random.default_rng(pg.rank).standard_normal(300_001, "f4")
        if pg.rank == late:
            await asyncio.sleep(0.02)
        return (await pg.allreduce(x)).tobytes()

    async with on_hosts("abcaa") as groups:
        runs = [await asyncio.gather(*(total(pg, late) for pg in groups)) for late in range(5)]
    assert len({result for run in runs for result in run}) == 1
