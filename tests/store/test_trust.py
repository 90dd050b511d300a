"""Bad clients disturb nobody and hold little."""

import asyncio
import contextlib
import logging
import random
import socket
import struct

import psutil
import pytest

from aiocomm import _net as net
from aiocomm._control.store_manager import StoreManager
from aiocomm._errors import RendezvousError
from aiocomm._net import handshake
from aiocomm._net.framing import ProtocolError
from aiocomm._store import TCPStore, wire
from aiocomm._store.memory import StoreTable
from aiocomm._store.server import ClientConnection
from aiocomm._store.wire import StoreOp
from tests.store.helpers import hung_up_on, raw_client, server_process

HELLO = wire.VALIDATE + wire.PING + wire.HELLO


def request(op, *fields, number=0):
    return b"".join(wire.encode_request(op, list(fields), number))


async def test_token_mistakes_fail_at_once_and_show_no_secret(host, caplog):
    caplog.set_level(logging.DEBUG)
    async with await TCPStore.serve(token="hunter-right") as guarded:
        for port, token, message in [
            (guarded.port, "hunter-wrong", "wrong token"),
            (guarded.port, None, "requires a token"),
            (host.port, "hunter-right", "has no token"),
        ]:
            with pytest.raises(RendezvousError, match=message) as caught:
                await TCPStore.connect("127.0.0.1", port, token=token)
            assert "hunter" not in str(caught.value) + caplog.text + repr(guarded)
        assert guarded.num_clients == 0


async def test_the_token_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("AIOCOMM_TOKEN", "secret\r\n")
    async with (
        await TCPStore.serve() as host,
        await TCPStore.connect("127.0.0.1", host.port, token="secret") as client,
    ):
        assert client.authenticated


async def test_a_server_that_cannot_prove_the_token_is_refused():
    async def bluff(reader, writer):
        await reader.readexactly(len(HELLO))
        writer.write(wire.CHALLENGE + bytes(handshake.CHALLENGE_SIZE))
        answer = await reader.readexactly(handshake.ANSWER_SIZE)
        writer.write(wire.NUMBERED + answer[-handshake.CONFIRMATION_SIZE :])
        writer.close()

    async with await asyncio.start_server(bluff, "127.0.0.1", 0) as server:
        with pytest.raises(RendezvousError, match="wrong token"):
            await TCPStore.connect(*server.sockets[0].getsockname(), token="secret")


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "[::]"])
async def test_a_wide_address_needs_a_token(address):
    with pytest.raises(RendezvousError, match=r"AIOCOMM_TOKEN.*AIOCOMM_TRUSTED_NETWORK=1"):
        await TCPStore.serve(address)


async def test_nothing_is_served_before_the_token_is_proved():
    write = request(StoreOp.SET, b"/a", bytes(100))
    async with await TCPStore.serve(token="secret") as host:
        for opening in (b"", wire.VALIDATE, wire.VALIDATE + request(StoreOp.PING, number=7), HELLO):
            async with raw_client(host.port) as (reader, writer):
                writer.write(opening + write)
                await hung_up_on(reader)
        async with raw_client(host.port) as (reader, writer):
            writer.write(HELLO[:-1] + b"\x63")
            assert await hung_up_on(reader) == wire.WRONG_VERSION
        assert await host.num_keys() == 0


async def test_garbage_and_huge_lengths_cost_only_their_own_connection(host):
    await host.set("text", "abc")
    for data in [
        b"GET / HTTP/1.1\r\n\r\n",
        random.Random(0).randbytes(100_000),
        wire.VALIDATE + struct.pack("<BQ", StoreOp.SET, 1 << 62),
        wire.VALIDATE + struct.pack("<BQ", StoreOp.MULTI_GET, 1 << 62),
        wire.VALIDATE + request(StoreOp.ADD, b"/text", number=1),
        wire.VALIDATE + request(StoreOp.QUEUE_WAIT, b"only with numbered replies"),
        wire.VALIDATE + request(StoreOp.WITHDRAW),
    ]:
        async with raw_client(host.port) as (reader, writer):
            writer.write(data)
            assert await hung_up_on(reader) == b""
        assert await host.get("text") == b"abc"


async def test_a_half_sent_request_holds_up_nobody_and_does_nothing(host):
    data = (
        wire.VALIDATE + request(StoreOp.PING, number=7) + request(StoreOp.MULTI_SET, b"/a", b"1", b"/b", b"2")
    )
    async with raw_client(host.port) as (reader, writer):
        writer.write(data[:-1])
        assert await reader.readexactly(4) == struct.pack("<I", 7)
        assert await host.num_keys() == 0
        writer.write(data[-1:])
        assert await host.multi_get(["a", "b"]) == [b"1", b"2"]


async def test_a_client_that_never_reads_holds_little_memory():
    with server_process() as (process, port), contextlib.ExitStack() as stack:
        async with await TCPStore.connect("127.0.0.1", port) as store:
            await store.multi_set(["large", "small"], [bytes(8 << 20), bytes(1000)])
            before = psutil.Process(process.pid).memory_info().rss
            for flood in (
                wire.VALIDATE + request(StoreOp.GET, b"/small") * 100_000,
                wire.VALIDATE + request(StoreOp.MULTI_GET, *[b"/large"] * 1000),
                HELLO + request(StoreOp.GET, b"/later") * 1000,
            ):
                sock = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                sock.send(flood, socket.MSG_DONTWAIT)
            for turn in range(200):
                assert await store.add("n", 1) == turn + 1
            await store.set("later", bytes(8 << 20))
            assert psutil.Process(process.pid).memory_info().rss - before < 48 << 20


async def test_a_slow_reader_gets_every_reply(host):
    value = random.Random(0).randbytes(50_000)
    await host.set("a", value)
    async with raw_client(host.port) as (reader, writer):
        writer.write(wire.VALIDATE + request(StoreOp.GET, b"/a") * 400)
        for _ in range(400):
            assert await reader.readexactly(8 + len(value)) == struct.pack("<Q", len(value)) + value


def test_one_clients_waits_are_bounded(monkeypatch):
    monkeypatch.setattr("aiocomm._store.server._MAX_WAITING", 100_000)
    client = ClientConnection(StoreTable(), lambda: None, numbered=False)
    client.inbox += (request(StoreOp.WAIT, b"a") + request(StoreOp.CANCEL_WAIT)) * 1000
    client.serve()
    client.inbox += request(StoreOp.WAIT, b"a") * 1000
    with pytest.raises(ProtocolError, match="waits may hold"):
        client.serve()


async def test_a_thousand_idle_connections_do_not_use_up_the_descriptors():
    if net.descriptor_limit() < 2000:
        net.raise_descriptor_limit()
    with server_process(descriptors=256, token="secret") as (process, port), contextlib.ExitStack() as stack:
        async with await TCPStore.connect("127.0.0.1", port, token="secret") as early:
            for _ in range(1000):
                stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            async with await early.clone() as late:
                await late.set("a", "1")
            assert await early.get("a") == b"1"
            assert psutil.Process(process.pid).num_fds() < 128


async def test_a_burst_of_slow_greeters_is_not_turned_away():
    with server_process(descriptors=1024, token="secret") as (_, port), contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(400)]
        for sock in reversed(crowd):
            sock.sendall(HELLO)
            assert sock.recv(4) == wire.CHALLENGE


async def test_a_full_server_says_so_and_recovers():
    with server_process(descriptors=48) as (_, port):
        async with contextlib.AsyncExitStack() as stack:
            first = await stack.enter_async_context(await TCPStore.connect("127.0.0.1", port))
            with pytest.raises(RendezvousError, match="too few file descriptors"):
                for _ in range(48):
                    last = await stack.enter_async_context(await first.clone())
            await last.close()
            await first.check(["the server has seen it leave"])
            async with await first.clone() as again:
                assert await again.add("n", 1) == 1


async def test_a_client_that_has_seen_the_token_proved_never_does_without_it():
    async with await TCPStore.serve(token="secret") as host:
        client = await TCPStore.connect(host.host, host.port, token="secret", allow_tokenless=True)
        manager = StoreManager(host.url, "secret", 10, tokenless=True)
        await manager.connected()
        manager.disconnect()
    async with client, await TCPStore.serve(host.host, host.port, token=""):
        for connect in client.clone, manager.connected:
            with pytest.raises(RendezvousError, match="has no token"):
                await connect()
