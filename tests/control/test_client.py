import asyncio
import math
import socket

import pytest

from aiocomm._control.mesh.endpoint import Hello, Purpose
from aiocomm._control.mesh.links import children, neighbours, parent
from aiocomm._diagnostics import Cause
from aiocomm._errors import AbortedError, CommTimeoutError, PeerLostError
from aiocomm._runtime import monitor
from tests.control.support import Events, agent_of, crash, group, leave

wait = asyncio.wrap_future


@pytest.mark.parametrize("size", [*range(1, 20), 64, 100, 4096])
def test_the_tree_lists_every_rank_in_order_over_neighbours(size):
    def subtree(index):
        assert all(
            parent(child) == index and child in neighbours(index, size) for child in children(index, size)
        )
        return [index, *(rank for child in children(index, size) for rank in subtree(child))]

    assert subtree(0) == list(range(size))
    assert len(neighbours(0, size)) <= 2 * math.ceil(math.log2(size))


@pytest.mark.parametrize("local", [True, False])
async def test_a_data_link_arrives_with_nothing_read(local):
    async with group(3) as members:
        with await wait(members[0].control.dial(2, 7, local)) as ours:
            ours.send(b"first bytes")
            peer, channel, theirs = await Events(members[2].control).links.get()
            with theirs:
                assert (peer, channel, theirs.family == socket.AF_UNIX) == (0, 7, local)
                assert await asyncio.get_running_loop().sock_recv(theirs, 99) == b"first bytes"


@pytest.mark.parametrize("size", [1, 2, 3, 7, 12])
async def test_exchange_gives_every_value_in_order(size):
    async with group(size) as members:
        for ranks in (list(range(size)), list(range(size))[::-2]):
            calls = [
                wait(members[rank].control.exchange("key", b"%d.%d" % (rank, turn), ranks))
                for turn in range(2)
                for rank in ranks
            ]
            expected = [[b"%d.%d" % (rank, turn) for rank in ranks] for turn in range(2) for _ in ranks]
            assert await asyncio.gather(*calls) == expected


async def test_exchange_fails_with_the_group():
    async with group(2) as members:
        waiting = wait(members[0].control.exchange("key", b""))
        members[1].control.fail(Cause("abort", 1, (1,), "enough"))
        with pytest.raises(AbortedError, match="enough"):
            await waiting


async def test_exchange_names_a_rank_that_left_first():
    async with group(3) as members:
        await members[2].leave(0, 5)
        with pytest.raises(PeerLostError) as caught:
            await wait(members[0].control.exchange("key", b""))
        assert caught.value.ranks == (2,)


def absent_from(member, *args):
    return monitor.run(agent_of(member).current.absent_from(*args))


async def test_a_roll_call_reaches_a_rank_that_is_no_neighbour():
    async with group(8) as members:
        inside = members[3].control.exchange("key", b"", [0, 3])
        assert await absent_from(members[0], "key", [0, 3], 30) == [0]
        await wait(members[0].control.exchange("key", b"", [0, 3]))
        await wait(inside)


@pytest.mark.parametrize(("size", "victim"), [(2, 0), (4, 3), (13, 0), (13, 6)])
async def test_every_survivor_hears_of_a_death_once(size, victim):
    async with group(size) as members:
        survivors = [Events(member.control) for rank, member in enumerate(members) if rank != victim]
        await crash(members[victim])
        for events in survivors:
            cause, report = await events.causes.get(), await events.reports.get()
            assert (cause.kind, cause.ranks, report.culprits) == ("died", (victim,), (victim,))
        await leave(members)
        assert all(events.causes.empty() and events.reports.empty() for events in survivors)


async def test_a_rank_that_aborts_and_leaves_at_once_is_quoted_and_relays_are_not_blamed():
    async with group(9) as members:
        events = Events(members[8].control)
        members[5].control.fail(Cause("abort", 5, (5,), "bad batch"))
        await leave(members[:8])
        members[8].control.lost(3, None, 4)
        report = await events.reports.get()
        assert report.culprits == (5,)
        assert "bad batch" in str(report)


async def test_a_later_notice_only_lowers_doomed_from():
    async with group(4) as members:
        events = Events(members[3].control)
        members[0].control.fail(Cause("cancelled", 0, doomed_from=9))
        assert await events.causes.get() == Cause("cancelled", 0, doomed_from=9)
        members[1].control.fail(Cause("timeout", 1, doomed_from=12))
        members[2].control.fail(Cause("timeout", 2, doomed_from=5))
        assert await events.causes.get() == Cause("cancelled", 0, doomed_from=5)


async def test_leaving_breaks_nothing_and_is_seen_by_a_late_watcher():
    async with group(8) as members:
        neighbour, stranger = Events(members[2].control), Events(members[0].control)
        await members[3].leave(41, 5)
        assert await neighbour.departures.get() == (3, 41)
        members[0].control.watch(3)
        assert await stranger.departures.get() == (3, 41)
        assert [member.control.cause for member in members] == [None] * 8
        members[0].control.lost(3, None, 41)
        assert await stranger.causes.get() == Cause("left", 0, (3,), doomed_from=41)


async def test_a_death_is_noticed_after_all_neighbours_have_left():
    async with group(8) as members:
        events = Events(members[0].control)
        await leave([member for rank, member in enumerate(members) if rank not in (0, 3)])
        members[0].control.watch(3)
        assert await absent_from(members[0], "key", [3], 30) == [3]
        await crash(members[3])
        assert (await events.reports.get()).culprits == (3,)


async def test_diagnose_hears_every_rank_and_breaks_nothing():
    async with group(6) as members:
        report = await members[4].control.diagnose()
        assert (report.cause, report.culprits) == (None, ())
        assert sorted(rank for row in report.rows for rank in row.ranks) == list(range(6))


async def test_a_subgroup_outlives_its_parent():
    async with group(4) as members:
        pair = await asyncio.gather(*(members[rank].subgroup([3, 1], "pair", 10) for rank in (1, 3)))
        members[0].control.fail(Cause("abort", 0, (0,)))
    try:
        assert [member.control.view.rank for member in pair] == [1, 0]
        shared = await asyncio.gather(*(wait(member.control.exchange("k", b"v")) for member in pair))
        assert shared == [[b"v", b"v"]] * 2
        await pair[0].store.set("still", "here")
        assert await pair[1].store.get("still") == b"here"
    finally:
        await leave(pair)


async def test_a_subgroup_that_times_out_lists_the_absent():
    async with group(4) as members:
        calls = (members[rank].subgroup([0, 1, 3], "trio", 0.1) for rank in (0, 3))
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, CommTimeoutError)
            assert error.ranks == (1,)


async def test_a_rank_that_leaves_while_dialling_is_not_taken_for_dead():
    async with group(8) as members:
        events, leaver = Events(members[0].control), members[3].control
        hello = Hello(Purpose.CONTROL, leaver.view.group_id, 0, 3)
        (await monitor.run(agent_of(members[3]).endpoint.dial(leaver.view.peers[0], hello))).close()
        members[0].control.watch(3)
        await members[0].control.diagnose()
        await members[3].leave(2, 5)
        assert await events.departures.get() == (3, 2)
        assert members[0].control.cause is None
