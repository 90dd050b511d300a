"""What `pg.store` holds as the group changes."""

import asyncio
import contextlib
import os
import signal

import pytest

import aiocomm
from aiocomm._control.outside import observe
from aiocomm.testing import local_groups
from tests.helpers import on_all
from tests.store.helpers import python, server_process

HOST = """
import asyncio, sys, aiocomm

async def main():
    pg = await aiocomm.init_process_group(sys.argv[1], rank=0, world_size=3)
    await pg.store.add("next", 1)
    await pg.store.queue_push("work", "item")
    await pg.store.set("ready", "yes")
    await asyncio.Future()

asyncio.run(main())
"""


@contextlib.asynccontextmanager
async def survivors_of_rank_0(port):
    """Rank 0 was the only one to write."""
    address = f"tcp://127.0.0.1:{port}"
    with python(HOST, address) as host:
        groups = await on_all((1, 2), lambda r: aiocomm.init_process_group(address, rank=r, world_size=3))
        await groups[0].store.wait(["ready"])
        os.kill(host.pid, signal.SIGKILL)
    async with groups[0], groups[1]:
        await on_all(groups, lambda pg: pg.barrier().outcome())
        await on_all(groups, lambda pg: pg.recover())
        yield groups


async def test_no_answer_rests_on_data_that_was_lost(unused_port):
    async with survivors_of_rank_0(unused_port) as groups:
        for store in (groups[0].store, aiocomm.PrefixStore("", groups[1].store), groups[1].store):
            for call in (
                store.add("next", 1),
                store.append("ready", "!"),
                store.compare_set("ready", "", "mine"),
                store.check(["ready"]),
                store.delete_key("ready"),
                store.get("ready", timeout=0),
                store.queue_len("work"),
                store.queue_pop("work"),
                store.list_keys(),
                store.num_keys(),
            ):
                with pytest.raises(aiocomm.RendezvousError, match="lost with its host"):
                    await call


async def test_keys_can_be_started_afresh_and_a_newcomer_knows_of_the_loss(unused_port):
    async with survivors_of_rank_0(unused_port) as groups:
        await groups[0].store.multi_set(["next", "work"], ["10", ""])
        assert sorted(await on_all(groups, lambda pg: pg.store.add("next", 1))) == [11, 12]
        await groups[0].store.queue_push("work", "new")
        assert await groups[1].store.queue_pop("work") == b"new"
        await on_all(groups, lambda pg: pg.store.barrier("after", 2))
        async with local_groups(2, store=groups[0].store, name="inner") as inner:
            assert await on_all(inner, lambda pg: pg.allgather_object(pg.rank)) == [[0, 1]] * 2

        joining = asyncio.ensure_future(aiocomm.init_process_group(groups[0].address, join=True))
        while groups[0].world_size == 2:
            await on_all(groups, lambda pg: pg.admit())
        async with await joining as newcomer:
            assert await newcomer.store.add("next", 1) == 13
            with pytest.raises(aiocomm.RendezvousError, match="lost with its host"):
                await newcomer.store.check(["ready"])


async def test_a_store_outside_the_ranks_keeps_its_data():
    with server_process() as (_, port):
        async with survivors_of_rank_0(port) as groups:
            assert sorted(await on_all(groups, lambda pg: pg.store.add("next", 1))) == [2, 3]
            assert not await groups[0].store.check(["never set"])


async def test_a_subgroup_is_listed_until_its_last_rank_closes_and_then_leaves_nothing(host):
    async def contents():
        return {key: await host.get(key) for key in await host.list_keys()}

    async def listed():
        return len(await observe(host.url, None))

    async with local_groups(4, init_method=host.url) as groups:
        before = await contents()
        for _ in range(5):
            halves = await on_all(groups, lambda pg: pg.split(pg.rank % 2))
            await on_all(halves, lambda pg: pg.close())
        assert (await contents()).keys() == before.keys()
        halves = await on_all(groups, lambda pg: pg.split(pg.rank % 2))
        await on_all(halves[:3], lambda pg: pg.close())
        assert await listed() == 2
        await halves[3].close()
        assert await contents() == before
