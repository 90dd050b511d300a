import asyncio
import contextlib

import pytest

from aiocomm._control import Membership, join
from aiocomm._diagnostics import Cause
from aiocomm._errors import CommTimeoutError, RendezvousError
from aiocomm._store import MemoryStore, TCPStore
from tests.control.support import Events, agent_of, crash, group, leave
from tests.helpers import until
from tests.store.helpers import running_etcd


async def recover(members, **options):
    await asyncio.gather(*(member.recover(0, **options) for member in members))


async def assert_works(members, generation):
    assert [(m.control.view.generation, m.control.view.rank) for m in members] == [
        (generation, rank) for rank in range(len(members))
    ]
    values = [b"%d" % rank for rank in range(len(members))]
    calls = (member.control.exchange("check", value) for member, value in zip(members, values, strict=True))
    assert await asyncio.gather(*map(asyncio.wrap_future, calls)) == [values] * len(members)


def is_ready(member):
    return agent_of(member)._recovery is not None and agent_of(member)._recovery._call is not None


async def until_waiting(members, count=1):
    while (
        len({new.info.id for member in members for new in list(agent_of(member).newcomers.values())}) < count
    ):
        await asyncio.sleep(0.005)
    assert any(member.newcomers_waiting for member in members)


@pytest.mark.parametrize(("size", "victims"), [(2, [0]), (4, [2]), (4, [0, 1, 3]), (16, [0, 1, 2, 4, 8, 15])])
async def test_the_survivors_close_up_and_have_a_store_at_the_same_address(size, victims):
    async with group(size) as members:
        address, kept = members[0].address, [rank for rank in range(size) if rank not in victims]
        for rank in victims:
            await crash(members[rank])
        survivors = [members[rank] for rank in kept]
        await asyncio.gather(*(member.recover(min(rank, 1)) for rank, member in enumerate(survivors)))
        await assert_works(survivors, 1)
        expected = Membership(tuple(victims), (), tuple(kept), min(len(kept) - 1, 1))
        assert {(member.membership, member.address) for member in survivors} == {(expected, address)}
        await survivors[-1].store.set("key", "value")
        assert await survivors[0].store.get("key") == b"value"


async def test_a_death_during_recovery_is_not_waited_for():
    async with group(4, timeout=60) as members:
        await crash(members[3])
        recovering = asyncio.ensure_future(recover(members[1:3]))
        await until(lambda: all(is_ready(member) for member in members[1:3]))
        assert not recovering.done()
        await crash(members[0])
        await recovering
        assert members[1].membership.lost == (0, 3)
        await assert_works(members[1:3], 1)


@pytest.mark.parametrize("late", [0, 2])
async def test_a_rank_that_misses_its_grace_is_left_out_and_can_join_again(late):
    async with group(3) as members:
        others = [member for rank, member in enumerate(members) if rank != late]
        others[0].control.fail(Cause("abort", 0))
        await recover(others, grace=0.1)
        for _ in range(2):
            with pytest.raises(RendezvousError, match="left out"):
                await members[late].recover(0)
        await assert_works(others, 1)
        await members[late].leave(0, 5)
        rejoining = asyncio.ensure_future(join(others[1].address, join=True, timeout=20))
        await until_waiting(others)
        await asyncio.gather(*(member.admit(5) for member in others))
        members.append(await rejoining)
        await assert_works([*others, members[-1]], 2)
        assert members[-1].membership == Membership((), (2,), (0, 1, None), 0)
        assert not any(member.newcomers_waiting for member in others)


async def test_min_size_waits_for_a_newcomer_who_finds_the_store_hosted_anew():
    async with group(3) as members:
        await crash(members[0])
        recovering = asyncio.ensure_future(recover(members[1:], min_size=3))
        members.append(await join(members[1].address, join=True, timeout=20))
        await recovering
        await assert_works([members[3], members[1], members[2]], 1)
        assert members[3].membership == Membership((0,), (0,), (None, 1, 2), 1)
        await members[3].store.set("key", "value")
        assert await members[2].store.get("key") == b"value"


async def test_min_size_times_out_and_can_be_lowered():
    async with group(3, store=MemoryStore(), timeout=1.0) as members:
        await crash(members[1])
        calls = (member.recover(0, min_size=3) for member in members[::2])
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, CommTimeoutError)
            assert "min_size" in str(error)
        await recover(members[::2])
        await assert_works(members[::2], 1)


async def test_a_cancelled_recovery_goes_on_and_is_taken_up_again():
    async with group(2) as members:
        members[0].control.fail(Cause("abort", 0))
        recovering = asyncio.ensure_future(members[0].recover(0))
        await until(lambda: is_ready(members[0]))
        assert recovering.cancel()
        await members[1].recover(0)
        await members[0].recover(0)
        await assert_works(members, 1)


async def test_a_newcomer_that_gave_up_is_not_let_in():
    async with group(2) as members:
        with pytest.raises(CommTimeoutError, match="admit"):
            await join(members[0].address, join=True, timeout=0.3)
        while any(member.newcomers_waiting for member in members):
            await asyncio.sleep(0.005)
        await asyncio.gather(*(member.admit(0) for member in members))
        await assert_works(members, 1)


async def test_newcomers_may_come_before_the_group_and_outlast_its_founder():
    async with await TCPStore.serve() as store:
        early = asyncio.gather(*(join(store.url, join=True, timeout=20) for _ in range(2)))
        async with group(1, store.url) as members:
            await until_waiting(members, 2)
            await members[0].admit(0)
            members += sorted(await early, key=lambda member: member.control.view.rank)
            await crash(members[0])
            await recover(members[1:])
            await assert_works(members[1:], 2)
            assert members[1].address == store.url


async def test_a_subgroup_recovers_by_itself():
    async with group(3) as members:
        pair = await asyncio.gather(*(member.subgroup([1, 2], "pair", 10) for member in members[1:]))
        pair[0].control.fail(Cause("abort", 0))
        await recover(pair)
        await assert_works(pair, 1)
        await assert_works(members, 0)
        assert pair[0].address == members[0].address
        await leave(pair)


async def test_one_recovery_can_follow_another_at_once():
    async with group(3) as members:
        for generation in range(1, 30):
            members[generation % 3].control.fail(Cause("abort", generation % 3))
            first = asyncio.ensure_future(recover(members[:2]))
            await asyncio.sleep(0)
            await asyncio.gather(first, recover(members[2:]))
            await assert_works(members, generation)


@pytest.mark.parametrize("kind", ["file", "etcd"])
async def test_a_newcomer_finds_the_group_in_a_store_that_no_rank_hosts(kind, tmp_path):
    with running_etcd(tmp_path) if kind == "etcd" else contextlib.nullcontext((None, None)) as (_, port):
        address = f"etcd://127.0.0.1:{port}/job" if port else f"file://{tmp_path}/meeting place"
        async with group(2, address) as members:
            await crash(members[0])
            newcomer, _ = await asyncio.gather(join(address, join=True), members[1].recover(0, min_size=2))
            members.append(newcomer)
            await assert_works([newcomer, members[1]], 1)
            assert newcomer.address == members[1].address == address
            await newcomer.store.set("key", "value")
            assert await members[1].store.get("key") == b"value"


async def test_a_store_from_outside_is_replaced_once_it_is_gone():
    async with await TCPStore.serve() as outside, group(3, outside.url) as members:
        await outside.close()
        await crash(members[2])
        await recover(members[:2])
        await members[1].store.set("key", "value")
        assert (await members[0].store.get("key"), members[1].address) == (b"value", outside.url)


async def test_a_generation_that_a_rank_never_took_up_has_none_of_its_collectives():
    async with group(1, timeout=0.5) as (member,):
        with pytest.raises(CommTimeoutError):
            await member.recover(0, min_size=2)
        newcomer = await join(member.address, join=True, timeout=20)
        events = Events(newcomer.control)
        await member.leave(7, 0)
        assert await events.departures.get() == (0, 0)
        await leave([newcomer])
