"""Joining on awkward networks: late names, proxies, several interfaces, cloned hosts and NAT."""

import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import aiocomm
from aiocomm.testing import start_ranks
from tests.helpers import until
from tests.namespaces import INTERFACE, Namespace, hosts

PROXY = """
import asyncio, sys

async def pump(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
    writer.close()

async def forward(reader, writer):
    try:
        far = await asyncio.open_connection(sys.argv[2], 29500)
        await asyncio.gather(pump(reader, far[1]), pump(far[0], writer))
    except OSError:
        print("hung up", flush=True)
        writer.close()

async def main():
    async with await asyncio.start_server(forward, sys.argv[1], 29500) as server:
        print("ready", flush=True)
        await server.serve_forever()

asyncio.run(main())
"""
#: Without /proc there is no boot id and no namespace number, so all hosts look alike, as clones do.
CLONED = "mount -t tmpfs none /proc"


async def take_part(alone, function, args, options):
    await alone.close()
    print("joining")
    async with aiocomm.init_process_group(**options) as pg:
        return await function(pg, *args)


class Cluster:
    """Starts one process at a time on the hosts of `network`. Each has a hosts file, and no other names."""

    def __init__(self, network, folder, stack):
        self.network, self._folder, self._stack = list(network), folder, stack
        (folder / "nsswitch.conf").write_text("hosts: files\n")

    def publish(self, host, ip=None):
        (self._folder / f"hosts{host}").write_text("127.0.0.1 localhost\n" + (f"{ip} master\n" if ip else ""))

    async def start(self, host, address, function, *args, prepare="true", env=None, **options):
        names = self._folder / f"hosts{host}"
        if not names.exists():
            self.publish(host)
        script = (
            f"mount --bind {names} /etc/hosts && "
            f"mount --bind {self._folder}/nsswitch.conf /etc/nsswitch.conf && "
            f'{prepare} && exec "$@"'
        )

        def wrap(_, command):
            return self.network[host].command(["unshare", "--mount", "sh", "-c", script, "sh", *command])

        env = {"AIOCOMM_TOKEN": "secret", **(env or {})}
        options = {"rank": host, "world_size": 2, "timeout": 60, "init_method": address, **options}
        if options.get("join"):
            options |= {"rank": None, "world_size": None}
        starting = start_ranks(take_part, 1, function, args, options, wrap=wrap, env=env, init_method=None)
        return (await self._stack.enter_async_context(starting))[0]

    async def proxy(self, host, near, far):
        command = self.network[host].command([sys.executable, "-c", PROXY, near, far])
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        self._stack.push_async_callback(process.wait)
        self._stack.callback(process.kill)
        assert await process.stdout.readline() == b"ready\n"
        return process

    def add_docker0(self):
        """The same address on every host, and the default route."""
        for host in self.network:
            host.configure(
                "link add docker0 type bridge",
                "address add 172.17.0.1/16 dev docker0",
                "link set docker0 up",
                "route add default dev docker0",
            )

    def containerize(self, host, ports):
        """Put the host's ranks behind NAT at 172.17.0.2, with `ports` mapped from outside to inside."""
        machine = self.network[host]
        box = self.network[host] = Namespace(self._stack)
        machine.configure(
            f"link add docker0 type veth peer name {INTERFACE} netns {box.pid}",
            "address add 172.17.0.1/16 dev docker0",
            "link set docker0 up",
        )
        box.configure(
            "link set lo up",
            f"address add 172.17.0.2/16 dev {INTERFACE}",
            f"link set {INTERFACE} up",
            "route add default via 172.17.0.1",
        )
        subprocess.run(machine.command(["sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"]), check=True)
        published = "".join(
            f"ip daddr {machine.ip} tcp dport {outer} dnat to 172.17.0.2:{inner}; "
            for outer, inner in ports.items()
        )
        machine.filter(
            f"table ip nat {{ chain in {{ type nat hook prerouting priority -100; {published}}}; "
            f'chain out {{ type nat hook postrouting priority 100; oifname "{INTERFACE}" masquerade; }}; }}'
        )


@pytest.fixture
async def cluster(request, tmp_path):
    with hosts(getattr(request, "param", 2)) as network:
        async with contextlib.AsyncExitStack() as stack:
            yield Cluster(network, tmp_path, stack)


three_hosts = pytest.mark.parametrize("cluster", [3], indirect=True)
FIRST, NAME = "tcp://10.77.0.1:29500", "tcp://master:29500"


async def exchange(pg):
    """Uses a data link between every pair, in the group and in a subgroup."""
    async with await pg.split(0) as subgroup:
        for group in (pg, subgroup):
            size = group.world_size
            received = await group.alltoall(np.arange(size * 50_000).reshape(size, -1) + group.rank)
            expected = np.arange(size)[:, None] + np.arange(50_000) + 50_000 * group.rank
            assert np.array_equal(received, expected)
    return pg.world_size


async def results(*ranks):
    return list(await asyncio.gather(*(rank.result() for rank in ranks)))


async def failures(*ranks):
    errors = await asyncio.gather(*(rank.result() for rank in ranks), return_exceptions=True)
    assert all(isinstance(error, aiocomm.Error) for error in errors), errors
    return list(map(str, errors))


def listens(host, port=29500):
    with open(f"/proc/{host.pid}/net/tcp6") as v6, open(f"/proc/{host.pid}/net/tcp") as v4:
        return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in map(str.split, [*v4, *v6]))


def has_entered(host):
    with open(f"/proc/{host.pid}/net/unix") as table:
        return "/ballots" in table.read()


@three_hosts
@pytest.mark.parametrize("at_first", [None, "10.77.0.3"], ids=["unknown", "stale"])
async def test_a_name_may_come_only_once_rank_0_is_ready(cluster, at_first):
    for host in range(2):
        cluster.publish(host, at_first)
    ranks = [await cluster.start(host, NAME, exchange) for host in range(2)]
    await until(lambda: listens(cluster.network[0]))
    cluster.publish(1, "10.77.0.1")
    assert await results(*ranks) == [2, 2]


async def test_with_no_ranks_given_a_late_name_decides_who_hosts(cluster):
    ranks = [await cluster.start(host, NAME, exchange, rank=None) for host in range(2)]
    await until(lambda: all("joining" in rank.output for rank in ranks))
    for host in range(2):
        cluster.publish(host, "10.77.0.2")
    assert await results(*ranks) == [2, 2]


@three_hosts
async def test_ranks_leave_an_old_store_when_the_name_moves_on(cluster):
    await cluster.start(2, "tcp://10.77.0.3:29500", exchange, rank=0, name="an earlier job")
    await until(lambda: listens(cluster.network[2]))
    cluster.publish(1, "10.77.0.3")
    worker = await cluster.start(1, NAME, exchange)
    await until(lambda: "joining" in worker.output and has_entered(cluster.network[1]))
    for host in range(2):
        cluster.publish(host, "10.77.0.1")
    assert await results(worker, await cluster.start(0, NAME, exchange)) == [2, 2]


@three_hosts
async def test_every_rank_may_be_given_a_proxy_that_is_there_before_the_store(cluster):
    proxy = await cluster.proxy(2, "10.77.0.3", "10.77.0.1")
    worker = await cluster.start(1, "tcp://10.77.0.3:29500", exchange)
    assert await proxy.stdout.readline() == b"hung up\n"
    assert await results(worker, await cluster.start(0, "tcp://10.77.0.3:29500", exchange)) == [2, 2]


async def admit_one(pg, then=exchange):
    print("admitting")
    while pg.world_size < 3:
        await pg.admit()
        await asyncio.sleep(0.01)
    return await then(pg)


async def use_store(pg):
    await pg.store.barrier("all", pg.world_size)
    return await exchange(pg)


@three_hosts
async def test_rank_0_alone_may_say_localhost(cluster):
    ranks = [
        await cluster.start(0, "tcp://localhost:29500", admit_one, use_store),
        await cluster.start(1, FIRST, admit_one, use_store),
        await cluster.start(2, FIRST, use_store, join=True),
    ]
    assert await results(*ranks) == [3, 3, 3]


@pytest.mark.parametrize(
    ("address", "token", "words"),
    [
        ("tcp://10.77.0.99:29500", "", "not an address of this host.*AIOCOMM_TOKEN"),
        (NAME, "", "cannot resolve the host name 'master'.*AIOCOMM_TOKEN"),
        ("tcp://localhost:29500", "", "listens on 127.0.0.1 only"),
        (NAME, "secret", "every interface, since master does not resolve.*10.77.0.1"),
    ],
)
async def test_rank_0_says_why_nobody_can_come(cluster, address, token, words):
    rank = await cluster.start(0, address, exchange, env={"AIOCOMM_TOKEN": token}, timeout=0.5)
    with pytest.raises(aiocomm.Error, match=words):
        await rank.result()


async def test_docker0_may_come_first(cluster, tmp_path):
    cluster.add_docker0()
    address, env = f"file://{tmp_path}/meeting", {"AIOCOMM_TOKEN": ""}
    assert await results(*[await cluster.start(host, address, exchange, env=env) for host in range(2)]) == [
        2,
        2,
    ]


async def outlive_rank_0(pg):
    await exchange(pg)
    await pg.barrier()
    print("ready")
    with pytest.raises(aiocomm.CommError):
        await pg.recv(np.zeros(1), 0) if pg.rank else await asyncio.sleep(60)
    await pg.recover()
    return await use_store(pg)


@three_hosts
async def test_the_way_to_the_store_need_not_be_the_way_between_ranks(cluster):
    cluster.network[1].filter(
        "table ip t { chain in { type filter hook input priority 0; "
        "ip saddr 10.77.0.3 tcp flags & rst == 0 reject with tcp reset; }; }"
    )
    cluster.network[2].filter(
        "table ip t { chain in { type filter hook input priority 0; "
        "ip saddr 10.77.0.2 tcp flags & rst == 0 reject with tcp reset; }; }"
    )
    ranks = [await cluster.start(host, FIRST, outlive_rank_0, world_size=3) for host in range(3)]
    await until(lambda: all("ready" in rank.output for rank in ranks))
    ranks[0].kill()
    assert await results(*ranks[1:]) == [2, 2]


@three_hosts
async def test_cloned_hosts_are_told_apart_at_the_start_and_later(cluster):
    ranks = [await cluster.start(host, FIRST, admit_one, prepare=CLONED) for host in range(2)]
    ranks.append(await cluster.start(2, FIRST, exchange, prepare=CLONED, join=True))
    assert await results(*ranks) == [3, 3, 3]


async def test_cloned_hosts_may_take_turns_among_the_ranks(cluster, tmp_path):
    address = f"file://{tmp_path}/meeting"
    ranks = [
        await cluster.start(rank % 2, address, exchange, prepare=CLONED, rank=rank, world_size=4)
        for rank in range(4)
    ]
    assert await results(*ranks) == [4] * 4


async def test_behind_nat_the_error_gives_the_addresses_and_the_setting(cluster):
    cluster.containerize(0, {29500: 29500})
    cluster.containerize(1, {})
    for message in await failures(*[await cluster.start(host, FIRST, exchange) for host in range(2)]):
        assert "at 172.17.0.2:" in message and "AIOCOMM_ADVERTISE_ADDR" in message
        assert "started" not in message and "died" not in message


async def outlive_rank_0_in_range(pg):
    listening = {each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    assert listening - {29500} == {40000}
    return await outlive_rank_0(pg)


@three_hosts
async def test_published_ports_cure_nat_also_for_a_survivors_store(cluster):
    ranks = []
    for host, first in enumerate([40000, 50000, 50000]):
        cluster.containerize(host, {29500: 29500} | {first + step: 40000 + step for step in range(4)})
        outside = f"10.77.0.{host + 1}" + (f":{first}" if host else "")
        env = {"AIOCOMM_PORT_RANGE": "40000-40003", "AIOCOMM_ADVERTISE_ADDR": outside}
        ranks.append(await cluster.start(host, FIRST, outlive_rank_0_in_range, world_size=3, env=env))
    await until(lambda: all("ready" in rank.output for rank in ranks))
    ranks[0].kill()
    assert await results(*ranks[1:]) == [2, 2]


async def test_a_launchers_ranks_need_no_way_back_through_the_virtual_ip(cluster, tmp_path):
    cluster.network[1].configure("route add default via 10.77.0.1")
    cluster.network[0].filter(
        "table ip nat { chain in { type nat hook prerouting priority -100; "
        "ip daddr 10.96.0.5 dnat to 10.77.0.1; }; }"
    )
    command = [sys.executable, "-m", "aiocomm", "run", "--nnodes", "2", "--master-addr", "10.96.0.5"]
    launchers = [
        subprocess.Popen(
            host.command([*command, "--node-rank", node, Path(__file__).with_name("program.py")]),
            env={**os.environ, "AIOCOMM_TOKEN": "secret"},
        )
        for node, host in enumerate(cluster.network)
    ]
    try:
        assert [launcher.wait(60) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.kill()
            launcher.wait()


@three_hosts
@pytest.mark.parametrize("hidden", [[2], [0, 1]], ids=["newcomer", "members"])
async def test_a_newcomer_out_of_reach_is_told_so_and_breaks_nothing(cluster, hidden):
    if hidden == [2]:
        cluster.containerize(2, {})
    else:
        for host in hidden:
            cluster.network[host].filter(
                "table inet t { chain in { type filter hook input priority 0; "
                "tcp dport != 29500 tcp flags == syn ip saddr 10.77.0.3 reject with tcp reset; }; }"
            )
    members = [await cluster.start(host, FIRST, admit_one) for host in range(2)]
    (message,) = await failures(await cluster.start(2, FIRST, exchange, join=True))
    assert ("at 172.17.0.2:" if hidden == [2] else "rank 1 at 10.77.0.2:") in message
    assert "AIOCOMM_ADVERTISE_ADDR" in message
    assert await results(*members, await cluster.start(1, FIRST, exchange, join=True)) == [3, 3, 3]
