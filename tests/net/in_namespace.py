"""Tests that change the network or listen widely. test_sockets.py gives them a namespace of their own."""

import asyncio
import contextlib
import os
import resource
import signal
import socket
import subprocess

import psutil
import pytest

from aiocomm import _net as net
from aiocomm._errors import RendezvousError
from aiocomm._net import sockets
from aiocomm._store import StoreConnectionError, TCPStore
from tests.store.helpers import server_process, started


def ip(command):
    subprocess.run(
        ["ip", *command.split()], env={"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}, check=True
    )


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    if any(net_if != "lo" and stats.isup for net_if, stats in psutil.net_if_stats().items()):
        pytest.skip("needs a network namespace with loopback only")
    monkeypatch.delenv("AIOCOMM_TOKEN", raising=False)


@pytest.fixture
def quick_keepalive(monkeypatch):
    for name, value in [("_IDLE_SECONDS", 1), ("_PROBE_SECONDS", 1), ("_PROBES", 1), ("SILENCE_SECONDS", 1)]:
        monkeypatch.setattr(sockets, name, value)
    monkeypatch.setattr(sockets, "_WATCHDOG_PERIOD", 0.05)


@pytest.mark.parametrize(
    ("bound", "reachable"),
    [
        ("127.0.0.2", {"127.0.0.2"}),
        ("::1", {"::1"}),
        ("0.0.0.0", {"127.0.0.1", "127.0.0.2"}),
        ("::", {"127.0.0.1", "127.0.0.2", "::1"}),
    ],
)
async def test_a_store_listens_only_where_it_was_asked_to(bound, reachable):
    reached = set()
    async with await TCPStore.serve(bound, token="secret") as host:
        for address in ("127.0.0.1", "127.0.0.2", "::1"):
            with contextlib.suppress(StoreConnectionError):
                await (await TCPStore.connect(address, host.port, token="secret", retry=False)).close()
                reached.add(address)
    assert reached == reachable


@pytest.mark.parametrize(
    ("host", "token", "one_host", "bound"),
    [
        ("localhost", "secret", False, "::"),
        ("localhost", "secret", True, "127.0.0.1"),
        ("localhost", "", False, "127.0.0.1"),
        ("127.0.1.1", "secret", False, "127.0.1.1"),
        ("192.0.2.1", "secret", False, "::"),
    ],
)
async def test_only_a_token_widens_a_listener(host, token, one_host, bound):
    with await net.listen_at(net.Address(host, 0), token, one_host=one_host) as listener:
        assert listener.getsockname()[0] == bound


async def test_a_port_range_is_used_up_and_published(monkeypatch):
    monkeypatch.setenv("AIOCOMM_PORT_RANGE", " 40000 - 40001 ")
    monkeypatch.setenv("AIOCOMM_ADVERTISE_ADDR", "[fd00::1]:50000")
    address = net.Address("0.0.0.0", 0)
    with await net.listen_at(address, "secret"), await net.listen_at(address, "secret") as second:
        assert (second.getsockname()[1], net.public_address(address, second)) == (40001, ("fd00::1", 50001))
        with pytest.raises(RendezvousError, match="AIOCOMM_PORT_RANGE=40000-40001 is in use"):
            await net.listen_at(address, "secret")


def test_another_hosts_address():
    with pytest.raises(net.AddressNotLocalError):
        net.listen("192.0.2.1")


def test_an_interface_with_only_ipv6(monkeypatch):
    monkeypatch.setenv("AIOCOMM_SOCKET_IFNAME", "near")
    ip("link add near type veth peer name far")
    try:
        with pytest.raises(RendezvousError, match="has no IP address"):
            net.chosen_interface_address()
        ip("address add fe80::5/64 dev near")
        ip("address add fd00::5/64 dev near")
        assert net.chosen_interface_address() == "fd00::5"
    finally:
        ip("link delete near")


async def test_dialling_a_free_port_never_reaches_itself(monkeypatch):
    def bound_to_the_target(family):
        sock = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        sock.bind(("127.0.0.1", 4000))
        return sock

    monkeypatch.setattr(sockets, "new_socket", bound_to_the_target)
    with pytest.raises(ConnectionRefusedError):
        await net.dial("127.0.0.1", 4000)


async def test_a_vanished_host_is_noticed_whether_idle_or_sending(quick_keepalive):
    async with (
        await TCPStore.serve() as host,
        await TCPStore.connect("127.0.0.1", host.port) as idle,
        await idle.clone() as sending,
    ):
        reading = await started(idle, idle.get("a"))
        control = await net.dial("127.0.0.1", host.port, bulk=False)
        ip("link set lo down")
        try:
            async with asyncio.timeout(30):
                control.send(b"x")
                await host.set("a", "a reply that is never acknowledged")
                calls = [reading, sending.set("b", bytes(1 << 20))]
                outcomes = await asyncio.gather(*calls, return_exceptions=True)
                assert await host.wait_until_alone()
                assert await net.ready(control)
                assert control.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        finally:
            control.close()
            ip("link set lo up")
    assert [type(outcome) for outcome in outcomes] == [StoreConnectionError] * 2


async def test_a_stopped_process_is_not_a_vanished_host(quick_keepalive):
    with server_process() as (process, port):
        async with await TCPStore.connect("127.0.0.1", port) as idle, await idle.clone() as sending:
            process.send_signal(signal.SIGSTOP)
            calls = asyncio.gather(idle.get("a"), sending.set("a", bytes(8 << 20)))
            await asyncio.wait([calls], timeout=2.5)
            process.send_signal(signal.SIGCONT)
            assert len((await calls)[0]) == 8 << 20


def test_descriptors_are_found_up_to_the_hard_limit():
    """Last, because a lowered hard limit cannot be raised again."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 256))
    with contextlib.ExitStack() as stack, pytest.raises(RendezvousError, match=r"`ulimit -n`, now 256"):
        for _ in range(256):
            stack.enter_context(net.new_socket(socket.AF_INET))
