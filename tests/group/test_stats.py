"""`pg.stats()`, and the lines that failures and changes of members log."""

import asyncio
import json
import logging
import re
import time

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import kill, local_groups
from tests.helpers import on_all, pretend_hosts, sample, until

LATE = 0.08


def counts(pg):
    return {name: (each["count"], each["bytes"]) for name, each in pg.stats()["operations"].items()}


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize("backend", ["auto", "tcp"])
async def test_every_operation_is_counted_with_its_bytes(backend):
    async def program(pg):
        other = 1 - pg.rank
        for _ in range(3):
            await pg.allreduce(sample(pg.rank, 10))
        await pg.allreduce({"a": sample(pg.rank, 3, "f8"), "b": [sample(pg.rank, 5, "i2")]}, tag="tree")
        await pg.reduce(sample(pg.rank, 4), 1)
        await pg.broadcast(sample(pg.rank, 100_000), 1)
        await pg.allgather(sample(pg.rank, 6))
        await pg.allgatherv(sample(pg.rank, 2 + pg.rank))
        await pg.scatter(sample(0, 3), [sample(0, 3)] * 2 if pg.rank == 0 else None)
        await pg.reduce_scatter(sample(pg.rank, 6))
        await asyncio.gather(pg.send(sample(0, 7), other), pg.recv(sample(0, 7), other))
        await pg.barrier()
        assert counts(pg) == {
            "allreduce": (4, 154),
            "reduce": (1, 16),
            "broadcast": (1, 400_000),
            "allgather": (1, 24),
            "allgatherv": (1, 8 + 4 * pg.rank),
            "scatter": (1, 12),
            "reduce_scatter": (1, 24),
            "send": (1, 28),
            "recv": (1, 28),
            "barrier": (1, 0),
        }
        await pg.broadcast_object(bytes(5000) if pg.rank == 0 else None)
        await pg.allgather_object(bytes(5000))
        await asyncio.gather(pg.send_object(bytes(5000), other), pg.recv_object(other))
        objects = [each for name, each in counts(pg).items() if name.endswith("_object")]
        assert len(objects) == 4 and all(count == 1 and 5000 <= size < 5500 for count, size in objects)

    async with local_groups(2, backend=backend) as groups:
        assert groups[0].stats()["operations"] == {}
        await on_all(groups, program)
    stats = groups[0].stats()
    assert json.loads(json.dumps(stats)) == stats and not stats["healthy"]
    assert all(0 < each["seconds"] < stats["uptime_seconds"] for each in stats["operations"].values())
    if backend == "tcp":  # the broadcast repeats itself, and may have been compressed
        assert stats["wire"]["payload_bytes_received"] > 400_000 and stats["wire"]["bytes_received"] > 5000
    else:
        assert not any(stats["wire"].values())


def exchange(pg, size):
    if pg.rank == 1:
        return asyncio.gather(pg.send(sample(0, size), 0), pg.recv(sample(0, size), 2))
    return pg.recv(sample(0, size), 1) if pg.rank == 0 else pg.send(sample(0, size), 1)


async def in_a_scope(pg):
    async with pg.scope("request") as scope:
        await scope.allreduce(sample(pg.rank))


@pytest.mark.parametrize("hosts", ["aaa", "abc"])
@pytest.mark.parametrize(
    "call",
    [
        lambda pg: pg.barrier(),
        lambda pg: pg.allreduce(sample(pg.rank, 300_000)),
        lambda pg: pg.allreduce(sample(pg.rank), tag="t"),
        lambda pg: asyncio.gather(*(pg.allreduce(sample(pg.rank)) for _ in range(20))),
        lambda pg: asyncio.gather(*(pg.barrier(tag=n) for n in range(20))),
        lambda pg: exchange(pg, 8),
        lambda pg: exchange(pg, 300_000),
        in_a_scope,
    ],
    ids=["small", "large", "tagged", "queued", "many tags", "message", "large message", "scope"],
)
async def test_the_others_wait_for_a_late_rank(call, hosts, monkeypatch):
    pretend_hosts(monkeypatch, hosts)
    async with local_groups(3) as groups:
        began = time.monotonic()
        punctual = [asyncio.ensure_future(call(groups[rank])) for rank in (0, 2)]
        await until(lambda: all(groups[rank].stats()["waiting_seconds"] > LATE for rank in (0, 2)))
        arrived = time.monotonic()
        await asyncio.gather(call(groups[1]), *punctual)
        ended = time.monotonic()
        first, late, last = (pg.stats() for pg in groups)
    assert all(LATE < each["waiting_seconds"] < ended - began for each in (first, last))
    assert all(each["waiting_seconds"] <= ended - arrived for each in late["operations"].values())


async def test_totals_outlast_a_recovery_which_is_logged(caplog):
    async with local_groups(3, backend="tcp") as groups:
        await on_all(groups, lambda pg: pg.allreduce(sample(pg.rank)))
        survivors, sent = [groups[0], groups[2]], groups[2].stats()["wire"]["bytes_sent"]
        kill(groups[1])
        for pg in survivors:
            with pytest.raises(aiocomm.PeerLostError):
                await pg.allreduce(sample(pg.rank))
            assert (pg.stats()["failures"], pg.stats()["healthy"]) == (1, False)
        await on_all(survivors, lambda pg: pg.recover())
        await on_all(survivors, lambda pg: pg.allreduce(sample(pg.rank)))
        assert counts(groups[2])["allreduce"] == (2, 64)
        await on_all(survivors, lambda pg: pg.admit())  # which finds nobody, and so logs nothing
        stats = groups[2].stats()
    expected = {"failures": 1, "recoveries": 1, "ranks_lost": 1, "rank": 1, "generation": 1, "healthy": True}
    assert stats.items() >= expected.items() and stats["wire"]["bytes_sent"] > sent > 0
    lines = warnings_in(caplog)
    assert len(lines) == 4 and not any("\n" in line for line in lines)
    for pattern in (
        r'PeerLostError on rank 2 after [\d.]+ m?s: .*group "\w+" failed because rank 1 died',
        r"from PeerLostError in [\d.]+ m?s and lost rank 1 \(died\); rank 2 is now rank 1 of 2",
    ):
        assert sum(bool(re.search(pattern, line)) for line in lines) == 1, lines


async def test_a_recovery_that_fails_is_logged_and_not_counted(caplog):
    async with local_groups(2, timeout=1) as (pg, other):
        kill(other)
        with pytest.raises(aiocomm.PeerLostError):
            await pg.barrier()
        with pytest.raises(aiocomm.CommError):
            await pg.recover(min_size=2, grace=0)
        assert (pg.stats()["failures"], pg.stats()["recoveries"]) == (1, 0)
    assert "could not recover" in warnings_in(caplog)[-1]


async def test_joining_and_leaving_are_logged_but_are_no_failures(caplog):
    async with aiocomm.init_process_group("tcp://127.0.0.1:0", rank=0, world_size=1) as pg:

        async def visit():
            async with aiocomm.init_process_group(pg.address, join=True) as newcomer:
                await newcomer.leave()

        visiting = asyncio.ensure_future(visit())
        while not (await pg.admit()).lost:
            await asyncio.sleep(0.001)
        await visiting
        expected = {"failures": 0, "recoveries": 0, "ranks_joined": 1, "ranks_lost": 1}
        assert pg.stats().items() >= expected.items()
    lines = "\n".join(warnings_in(caplog))
    assert "and gained rank 1 (at 127.0.0.1)" in lines and "and lost rank 1 (left)" in lines


def test_a_blocking_group_has_them_too():
    with aiocomm.blocking.init_process_group(world_size=1) as pg:
        pg.allreduce(np.ones(5)).result()
        assert counts(pg) == {"allreduce": (1, 40)}
