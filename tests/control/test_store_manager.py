"""`pg.store`, and finding a group after its store has moved. tests/store runs every method on it."""

import asyncio

import pytest

import aiocomm
from aiocomm._control import join
from aiocomm._control.store_manager import hosted
from aiocomm._diagnostics import Cause
from aiocomm._net import parse_address
from tests.control.support import crash, free_port, group, leave


async def test_it_has_the_port_of_the_tcp_store_that_it_stands_for():
    port = free_port()
    async with aiocomm.init_process_group(f"tcp://127.0.0.1:{port}", rank=0, world_size=1) as pg:
        assert (pg.store.host, pg.store.port) == ("127.0.0.1", port)
        async with await aiocomm.TCPStore.connect(pg.store.host, pg.store.port) as direct:
            await asyncio.gather(direct.barrier("both", 2), pg.store.barrier("both", 2))


async def test_the_address_of_a_file_store_leads_to_the_same_file(tmp_path):
    async with aiocomm.FileStore(tmp_path / "a%20b") as store:
        await store.set("key", "value")
        async with aiocomm.init_process_group(store.url, rank=0, world_size=1) as pg:
            assert await pg.store.get("key", timeout=0) == b"value"
            assert not hasattr(pg.store, "port")


async def let_in(members, address, **options):
    joining = asyncio.ensure_future(join(address, join=True, timeout=20, **options))
    await asyncio.gather(*(member.recover(0, min_size=len(members) + 1) for member in members))
    newcomer = await joining
    await newcomer.store.set("key", "value")
    assert await members[0].store.get("key") == b"value"
    await leave([newcomer])


async def test_a_host_that_was_left_out_comes_back_by_the_first_address():
    async with group(3) as (host, *others):
        address = host.address
        others[0].control.fail(Cause("abort", 1))
        # To the others, it is another process that holds the port.
        del hosted[parse_address(address)]
        await asyncio.gather(*(member.recover(0, grace=0.1) for member in others))
        assert others[0].address != address
        await host.leave(0, 0)
        await let_in(others, address)


async def test_a_group_is_found_at_the_first_address_when_another_has_taken_it():
    async with group(3) as (host, *others):
        address = host.address
        await crash(host)
        await host.leave(0, 0)
        async with await aiocomm.TCPStore.serve(*parse_address(address)):
            await asyncio.gather(*(member.recover(0) for member in others))
            assert others[0].address != address
            await let_in(others, address)


async def test_a_healthy_subgroup_finds_the_store_that_its_parent_hosts_anew():
    async with group(3) as (host, *others):
        subgroups = await asyncio.gather(*(member.subgroup([1, 2], "pair", 20) for member in others))
        await crash(host)
        await asyncio.gather(*(member.recover(0) for member in others))
        await subgroups[1].store.set("key", "value")
        assert await others[0].store.get("key") == b"value"
        await leave(subgroups)


async def test_the_token_of_a_given_store_guards_the_group_and_the_store_that_replaces_it():
    async with await aiocomm.TCPStore.serve(token="secret") as store, group(2, store=store) as members:
        await store.close()
        await asyncio.gather(*(member.recover(0) for member in members))
        with pytest.raises(aiocomm.RendezvousError, match="requires a token"):
            await join(members[0].address, join=True, timeout=1)
        await let_in(members, members[0].address, token="secret")
