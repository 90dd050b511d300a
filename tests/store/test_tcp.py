import asyncio
import contextlib
import gc
import logging
import random
import socket
import time

import pytest

from aiocomm import _net as net
from aiocomm._errors import CommTimeoutError, RendezvousError
from aiocomm._store import NoStoreError, StoreConnectionError, TCPStore, wire
from tests.store.helpers import python, server_process, started, stopped, until


async def test_a_client_may_start_before_the_server(unused_port, caplog):
    caplog.set_level(logging.DEBUG, "aiocomm.store")
    connecting = asyncio.create_task(TCPStore.connect("localhost", unused_port))
    await until(lambda: caplog.text.count("did not answer") >= 3)
    async with await TCPStore.serve(port=unused_port) as host, await connecting as client:
        await host.set("a", "1")
        assert await client.get("a") == b"1"
        assert (client.local_address, client.url) == ("127.0.0.1", f"tcp://localhost:{unused_port}")


async def test_no_server(unused_port):
    with pytest.raises(NoStoreError):
        await TCPStore.connect("127.0.0.1", unused_port, retry=False)
    with pytest.raises(CommTimeoutError, match=rf"127.0.0.1:{unused_port}.*refused"):
        await TCPStore.connect("127.0.0.1", unused_port, timeout=0.05)


async def test_a_port_is_in_use_until_its_store_is_closed(unused_port):
    for _ in range(2):
        async with await TCPStore.serve(port=unused_port) as host:
            client = await TCPStore.connect("127.0.0.1", unused_port)
            assert await client.add("n", 1) == 1
            with pytest.raises(net.AddressInUseError, match="in use"):
                await TCPStore.serve(port=host.port)
        await client.close()


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", "something else.*HTTP"),
        (b"", "something else.*hangs up, as a proxy"),
        (None, "something else.*silent"),
        (wire.WRONG_VERSION, "another protocol version"),
    ],
)
async def test_something_else_is_listening(answer, message):
    class Other(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport
            transports.append(transport)

        def data_received(self, data):
            if answer is not None and b"\n" in data:
                self.transport.write(answer)
                self.transport.close()

    transports = []
    async with await asyncio.get_running_loop().create_server(Other, "127.0.0.1", 0) as server:
        with pytest.raises(RendezvousError, match=message):
            await TCPStore.connect(*server.sockets[0].getsockname(), timeout=30 if answer else 0.2)
        for transport in transports:
            transport.abort()
    await asyncio.sleep(0)


async def test_bad_addresses():
    for call, error in [
        (TCPStore.serve(""), ValueError),
        (TCPStore.serve(port=70000), ValueError),
        (TCPStore.connect("127.0.0.1", 0), ValueError),
        (TCPStore.connect("127.0.0.1", "80"), TypeError),
        (TCPStore.serve(token=b"bytes"), TypeError),
    ]:
        with pytest.raises(error):
            await call


async def test_the_host_can_serve_until_the_others_have_left(host):
    async with await host.clone() as own:
        assert await host.wait_until_alone()
        client = await TCPStore.connect("127.0.0.1", host.port)
        await until(lambda: own.num_clients == 1)
        assert not await host.wait_until_alone(timeout=0.01)
        waiting = await started(host, own.wait_until_alone())
        await client.close()
        assert await waiting
    assert await host.add("still serving", 1) == 1


async def test_the_largest_request_and_a_larger_value(host):
    values = [random.Random(i).randbytes(1 << 20) * 8 for i in range(7)]
    async with await TCPStore.connect("127.0.0.1", host.port) as client:
        await client.multi_set(list("abcdefg"), values)
        await client.append("a", values[1])
        assert await client.multi_get(["g", "a"]) == [values[6], values[0] + values[1]]


async def test_a_cancelled_wait_is_forgotten_by_the_server(host):
    reading = await started(host, host.get("a"))
    assert host._server._table._waiting
    reading.cancel()
    await until(lambda: not host._server._table._waiting)


async def test_a_run_of_requests_lets_other_tasks_in():
    with server_process() as (_, port):
        async with await TCPStore.connect("127.0.0.1", port) as store:
            turns = 0

            async def count_turns():
                nonlocal turns
                while True:
                    turns += 1
                    await asyncio.sleep(0)

            counting = asyncio.create_task(count_turns())
            for total in range(1, 2001):
                assert await store.add("n", 1) == total
            counting.cancel()
            assert turns >= 10


async def test_a_late_loop_is_not_a_timeout(host):
    with socket.create_connection(("127.0.0.1", host.port)) as sock:
        reading = asyncio.create_task(host.get("a", timeout=0.01))
        await asyncio.sleep(0)  # Its request goes out in its first step.
        sock.sendall(wire.VALIDATE + b"".join(wire.encode_torch_request(wire.StoreOp.SET, [b"/a", b"1"], 0)))
        assert sock.recv(4) == wire.HELLO  # The write has landed.
    time.sleep(0.01)  # The loop stays blocked until the deadline has passed.
    assert await reading == b"1"


async def test_a_stopped_server_times_out_and_a_dead_one_is_lost():
    with server_process() as (process, port):
        async with await TCPStore.connect("127.0.0.1", port, timeout=30) as store:
            async with stopped(process):
                store.timeout = 0.01
                outcomes = await asyncio.gather(store.add("n", 1), store.get("a"), return_exceptions=True)
                assert [type(outcome) for outcome in outcomes] == [CommTimeoutError] * 2
            store.timeout = 30
            assert await store.add("n", 1) == 2
            reading = await started(store, store.get("a"))
            process.kill()
            for call in (reading, store.set("a", "1")):
                with pytest.raises(StoreConnectionError, match="lost the connection"):
                    await call


async def test_a_client_keeps_to_its_loop_but_any_may_close_it(host):
    client = await TCPStore.connect("127.0.0.1", host.port)
    with pytest.raises(RuntimeError, match="clone"):
        await asyncio.to_thread(asyncio.run, client.get("a"))
    reading = await started(client, client.get("a"))
    await asyncio.to_thread(asyncio.run, client.close())
    with pytest.raises(StoreConnectionError, match="closed"):
        await reading


async def test_an_unclosed_store_warns_and_stops():
    host = await TCPStore.serve()
    async with await TCPStore.connect("127.0.0.1", host.port) as client:
        with pytest.warns(ResourceWarning, match="unclosed TCPStore"):
            del host
            gc.collect(1)
        with pytest.raises(StoreConnectionError):
            await client.get("a")


FORKER = """
import asyncio, gc, os, signal, sys
from aiocomm._store import TCPStore

async def main():
    store = await TCPStore.serve()
    client = await TCPStore.connect("127.0.0.1", store.port)
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    if not (child := os.fork()):
        try:
            await store.set("a", "from the child")
        except RuntimeError:
            await store.close()
            del client
            gc.collect()
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    for _ in range(500):
        await client.add("n", 1)
    if os.fork():
        print(store.port, flush=True)
    sys.stdin.read()
    os._exit(0)

asyncio.run(main())
"""


async def test_a_forked_child_neither_disturbs_the_store_nor_keeps_its_port():
    with python(FORKER) as process:
        port = int(process.stdout.readline())
        async with await TCPStore.connect("127.0.0.1", port) as store:
            assert await store.get("n") == b"500"
        process.kill()
        process.wait()
        async with asyncio.timeout(30):
            while True:  # The child may not have run yet.
                with contextlib.suppress(net.AddressInUseError), net.listen("127.0.0.1", port):
                    break
                await asyncio.sleep(0.01)
