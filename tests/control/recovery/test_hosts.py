"""Joining and recovering across network namespaces."""

import asyncio

import numpy as np
import psutil
import pytest

import aiocomm
from aiocomm._net import parse_address
from aiocomm.testing import local_groups, run_ranks, start_ranks
from tests.helpers import until
from tests.namespaces import INTERFACE, hosts


async def outlast_a_partition(pg, cut):
    await pg.barrier()
    print("ready")
    await until(cut.exists)
    with pytest.raises(aiocomm.CommTimeoutError):
        await pg.allreduce(np.zeros(10), timeout=0.5)
    await pg.recover(grace=1.5)
    await pg.store.barrier("after", pg.world_size)
    return pg.generation, pg.membership.previous, int(await pg.allreduce(np.array(pg.rank + 1))), pg.address


@pytest.mark.parametrize(
    ("cut_off", "going_on"), [([0, 1], (2, 3, 4)), ([1, 2], (0, 3))], ids=["majority", "tie"]
)
async def test_a_partition_leaves_one_working_group(cut_off, going_on, tmp_path):
    size = len(cut_off) + len(going_on)
    with hosts(size) as network:
        address = f"tcp://{network[0].ip}:29500"
        wrap = lambda rank, command: network[rank].command(command)  # noqa: E731
        async with start_ranks(
            outlast_a_partition, size, tmp_path / "cut", wrap=wrap, init_method=address
        ) as ranks:
            await until(lambda: all("ready" in rank.output for rank in ranks))
            network.cut(cut_off)
            (tmp_path / "cut").touch()
            expected = (1, going_on, sum(range(len(going_on) + 1)), f"tcp://{network[going_on[0]].ip}:29500")
            assert [await ranks[rank].result() for rank in going_on] == [expected] * len(going_on)
            for rank in cut_off:
                with pytest.raises(aiocomm.RendezvousError, match="majority"):
                    await ranks[rank].result()


async def list_addresses(pg):
    assert await pg.allreduce(np.array(pg.rank + 1)) == 3
    await pg.store.barrier("both", 2)
    connections = psutil.Process().net_connections()
    return pg.address, {each.laddr.ip for each in connections if each.status == "LISTEN"}


@pytest.mark.parametrize("way", ["ipv6", "wildcard", "file", "interface"])
async def test_each_rank_listens_only_where_the_other_host_can_reach_it(way, tmp_path):
    with hosts(2) as network:
        address = {
            "ipv6": f"tcp://[{network[0].ip6}]:29500",
            "wildcard": f"tcp://{network[0].ip}:29500",
            "file": f"file://{tmp_path}/meeting",
            "interface": f"tcp://[{network[0].ip6}]:29500",
        }[way]
        first = "tcp://0.0.0.0:29500" if way == "wildcard" else address
        async with start_ranks(
            list_addresses,
            1,
            wrap=lambda rank, command: network[rank].command(command),
            env={"AIOCOMM_SOCKET_IFNAME": INTERFACE} if way == "interface" else {},
            init_method=first,
            world_size=2,
        ) as ranks:
            await ranks.start(1, init_method=address)
            addresses, listening = zip(*await ranks.results(), strict=True)
    assert addresses == (address, address)
    own = [host.ip6 if way == "ipv6" else host.ip for host in network]
    store = {"wildcard": {"0.0.0.0"}, "interface": {network[0].ip6}}.get(way, set())
    assert listening == ({own[0], *store}, {own[1]})


async def meet_at(pg, address):
    if pg.rank == 1:
        store = await aiocomm.TCPStore.serve(*parse_address(address))
    await pg.barrier()
    async with aiocomm.init_process_group(address, rank=pg.rank, world_size=2, timeout=20) as second:
        assert await second.allreduce(np.array(pg.rank + 1)) == 3
    await pg.barrier()
    if pg.rank == 1:
        await store.close()


async def test_rank_0_uses_a_store_that_answers_on_another_host():
    with hosts(2) as network:
        await run_ranks(
            meet_at,
            2,
            f"tcp://{network[1].ip}:29501",
            wrap=lambda rank, command: network[rank].command(command),
            init_method=f"tcp://{network[0].ip}:29500",
        )


async def test_sockets_for_each_rank_grow_as_the_logarithm_of_the_group():
    sockets = {}
    for size in (8, 64):
        before = psutil.Process().num_fds()
        async with local_groups(size, backend="tcp", timeout=60) as groups:
            for length in (3, 100_000):
                totals = await asyncio.gather(*(pg.allreduce(np.arange(length) * pg.rank) for pg in groups))
                assert all(np.array_equal(total, np.arange(length) * sum(range(size))) for total in totals)
            sockets[size] = (psutil.Process().num_fds() - before) / size
    assert sockets[64] <= 2.2 * sockets[8]
