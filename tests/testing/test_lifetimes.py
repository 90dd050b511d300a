"""What a user holds stays valid, and what a user drops unclosed says so."""

import asyncio
import gc
import weakref

import numpy as np
import psutil
import pytest

import aiocomm
from aiocomm.testing import local_groups
from tests.helpers import on_all, sample, total, until


async def pair(store):
    joining = (aiocomm.init_process_group(store=store, rank=rank, world_size=2) for rank in range(2))
    return await asyncio.gather(*joining)


async def test_work_and_results_outlive_their_closed_group():
    async with local_groups(2) as groups:
        arrays = [pg.empty(1 << 16, "f4") for pg in groups]
        for rank, array in enumerate(arrays):
            array[:] = sample(rank, 1 << 16)
        works = [pg.allreduce(array, tag="t") for pg, array in zip(groups, arrays, strict=True)]
        objects = [pg.broadcast_object({"x": sample(0)}) for pg in groups]
    group = weakref.ref(groups[0])
    del groups, arrays, array
    gc.collect()
    assert group() is None
    np.testing.assert_array_equal(await works[0], total(2, 1 << 16))
    np.testing.assert_array_equal((await objects[1])["x"], sample(0))
    assert (works[0].op, works[0].tag) == ("allreduce", "t")
    assert await works[0].then(len) == 1 << 16


async def test_an_error_outlives_its_group():
    async with local_groups(2) as groups:
        work = groups[0].barrier()
        groups[1].abort("enough")
        await work.outcome()
    del groups
    gc.collect()
    assert work.exception().work is work
    assert work.exception().report.to_dict()["culprits"] == [1]


async def test_work_under_way_keeps_its_dropped_group_open_until_it_is_done():
    first, second = await pair(aiocomm.MemoryStore())
    work, group = first.allreduce(sample(0)), weakref.ref(first)
    del first
    gc.collect()
    assert group() is not None
    with pytest.warns(ResourceWarning, match="unclosed group 'default'"):
        await asyncio.gather(second.allreduce(sample(1)), work)
        gc.collect()
    np.testing.assert_array_equal(work.result(), total(2))
    with pytest.raises(aiocomm.PeerLostError, match="left"):
        await second.barrier()
    await second.close()


async def test_a_subgroup_outlives_its_parent():
    async with local_groups(2) as groups:
        subgroups = await on_all(groups, lambda pg: pg.split(0))
    del groups
    gc.collect()
    for result in await on_all(subgroups, lambda pg: pg.allreduce(sample(pg.rank))):
        np.testing.assert_array_equal(result, total(2))
    await on_all(subgroups, lambda pg: pg.close())


async def test_a_group_keeps_its_store_and_leaves_it_open():
    groups = await pair(await aiocomm.TCPStore.serve())
    gc.collect()
    await groups[0].store.set("key", "value")
    store = groups[1].store
    await on_all(groups, lambda pg: pg.close())
    del groups
    gc.collect()
    async with store:
        assert await store.get("key") == b"value"


async def test_a_prefix_store_keeps_the_store_beneath():
    store = aiocomm.PrefixStore("job", await aiocomm.TCPStore.serve())
    gc.collect()
    assert await store.add("count", 2) == 2
    await store.store.close()


async def test_an_unclosed_store_warns_and_frees_its_port():
    server = await aiocomm.TCPStore.serve()
    port = server.port
    client = await aiocomm.TCPStore.connect("127.0.0.1", port)
    with pytest.warns(ResourceWarning, match="unclosed") as caught:
        del client, server
        gc.collect()
    assert len(caught) == 2
    await until(lambda: all(each.laddr.port != port for each in psutil.Process().net_connections("tcp")))


async def test_a_received_object_is_freed_without_the_garbage_collector():
    async with local_groups(2) as (sender, receiver):
        gc.disable()
        try:
            _, array = await asyncio.gather(
                sender.send_object(sample(0, 1 << 18), 1), receiver.recv_object(0)
            )
            memory = weakref.ref(array.base)
            del array
            await asyncio.sleep(0)
            assert memory() is None
        finally:
            gc.enable()
