"""Real processes, signals and hosts."""

import asyncio
import contextlib
import sys
from pathlib import Path

from benchmarks import weight_sync_chaos
from tests import namespaces

TRAINER = """
import aiocomm.blocking, numpy
with aiocomm.blocking.Publisher("tcp://0.0.0.0:0", token="secret") as publisher:
    print(publisher.address, flush=True)
    publisher.wait_for_subscribers(4).result()
    print(len(publisher.publish(numpy.arange(1 << 23)).result()), flush=True)
"""
SERVER = """
import aiocomm.blocking, numpy, sys
with aiocomm.blocking.Subscriber(sys.argv[1], token="secret") as subscriber:
    print((subscriber.receive().result() == numpy.arange(1 << 23)).all(), flush=True)
    input()
"""
#: Much more than the sockets hold, which is lost at a change of source.
COPY = 64 << 20


async def test_every_bit_is_right_whoever_is_killed_stopped_added_or_restarted():
    counts = await weight_sync_chaos.run(faults=4, seed=1, servers=3, size=1_000_000)
    assert counts["updates"] > 10
    assert not counts["wrong"]


async def copies_received(network):
    """Publish to two servers on host 1 and one each on 2 and 3. Gives the copies that each host got."""

    async def start(host, *args):
        command = host.command([sys.executable, "-c", *args])
        child = await asyncio.create_subprocess_exec(*command, stdin=-1, stdout=-1)
        stack.push_async_callback(child.communicate, b"\n")
        return child

    async with contextlib.AsyncExitStack() as stack:
        trainer = await start(network[0], TRAINER)
        address = (await trainer.stdout.readline()).decode().strip()
        assert address.startswith(f"tcp://{network[0].ip}:")
        servers = [await start(network[index], SERVER, address) for index in (1, 2, 3, 1)]
        assert await trainer.stdout.readline() == b"4\n"
        assert [await server.stdout.readline() for server in servers] == [b"True\n"] * 4
        rows = [Path(f"/proc/{host.pid}/net/dev").read_text().split("eth0:")[1].split() for host in network]
    return [round(int(row[0]) / COPY) for row in rows], round(int(rows[0][8]) / COPY)


async def test_each_host_fetches_once_and_the_publisher_sends_less_than_that():
    with namespaces.hosts(4) as network:
        received, sent = await copies_received(network)
    assert received == [0, 1, 1, 1]
    assert sent < 3


async def test_servers_that_cannot_reach_each_other_fetch_from_the_publisher():
    with namespaces.hosts(4) as network:
        network.cut([1], [2, 3])
        network.cut([2], [3], how="reject")
        assert await copies_received(network) == ([0, 1, 1, 1], 3)
