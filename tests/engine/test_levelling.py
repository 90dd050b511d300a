"""What ranks between hosts hold back: bytes for links that are ahead, and work for peers that are late."""

import asyncio
import contextlib
import select
import socket
import tracemalloc
from unittest import mock

import numpy as np
import pytest

from aiocomm import _net as net
from aiocomm._engine.pipeline import PipelinedLane
from aiocomm._engine.transport.link import PIECE
from aiocomm._engine.transport.tcp import TcpSender, TcpTransport
from tests.helpers import on_all, sample, total, until


@pytest.mark.parametrize(
    ("hosts", "method"),
    [("abc", "alltoall"), ("abc", "reduce_scatter"), ("abc", "allreduce"), ("abcabc", "allreduce")],
)
async def test_no_link_gets_far_ahead_of_one_that_is_slow(on_hosts, crossings, hosts, method, monkeypatch):
    size, count, slow = len(hosts), 1_800_000, {(0, 1)}
    monkeypatch.setattr(TcpSender, "holds", lambda link, _: (link.user.rank, link.peer) in slow)
    async with on_hosts(hosts) as groups:
        works = [getattr(pg, method)(np.tile(sample(pg.rank, 100, "f2"), count // 100)) for pg in groups]
        await until(lambda: crossings[0, 2])
        for _ in range(10):
            await on_all(groups, lambda pg: pg.barrier(tag="a while"))
        assert crossings[0, 2] <= PIECE
        slow.clear()
        result, *_ = await asyncio.gather(*works)
    assert crossings[0, 2] > PIECE
    assert np.array_equal(
        result[:100], sample(0, 100) if method == "alltoall" else total(size, 100).astype("f2")
    )


def test_a_link_wakes_its_user_once_the_kernel_has_sent_what_it_held():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        near = socket.create_connection(server.getsockname())
        far = server.accept()[0]
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 200_000)
    sender = TcpSender(1, mock.Mock(unflushed=set()), TcpTransport(mock.Mock()), mock.Mock())
    sender.connect(sock := net.SealedSocket(near, net.Session.from_keys(b"", b"", encrypted=False)))

    def is_writable():
        return bool(select.select([], [sock], [], 0)[1])

    with far, contextlib.closing(sender):
        assert sender.put(np.zeros(60_000, np.uint8), 0) and sender.flush()
        assert not sender.holds(16_000)
        sender._tuner.slow = True
        assert sender.holds(16_000) and is_writable()
        sender.arm_until_below(16_000)
        assert not is_writable()
        sender.disarm()
        assert is_writable()
        sender.arm_until_below(16_000)
        while sender.holds(16_000):
            far.recv(4096)
        assert is_writable()
        assert sender.put(np.zeros(60_000, np.uint8), 0) and sender.holds(16_000)
        sender.arm_until_below(16_000)
        far.close()  # with unread data, which resets the connection
        select.select([], [sock], [])
        assert not sender.holds(16_000)


async def test_a_broadcast_that_is_dealt_keeps_its_shares_level(on_hosts, crossings, monkeypatch):
    slow = {1}
    monkeypatch.setattr(TcpSender, "holds", lambda link, _: link.peer in slow)
    monkeypatch.setattr(PipelinedLane, "measure", lambda _: (1e12, 1.0))
    async with on_hosts("abcd") as groups:
        works = [pg.broadcast(sample(pg.rank, 900_000), 0) for pg in groups]
        await until(lambda: crossings[2, 3])
        for _ in range(10):
            await on_all(groups, lambda pg: pg.barrier(tag="a while"))
        assert crossings[0, 2] <= PIECE
        slow.clear()
        assert all(np.array_equal(x, sample(0, 900_000)) for x in await asyncio.gather(*works))


async def test_a_root_that_is_ahead_of_its_peers_widens_no_whole_array(on_hosts):
    arrays = [np.ones(1_000_000, "f2") for _ in range(10)]
    async with on_hosts("abb") as (root, *others):
        await on_all([root, *others], lambda pg: pg.barrier(tag="makes the links"))
        tracemalloc.start()
        try:
            works = [root.reduce(x, 0) for x in arrays]
            for _ in range(10):
                await on_all([root, *others], lambda pg: pg.barrier(tag="a while"))
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        await asyncio.gather(
            *works, *(pg.reduce(np.ones(1_000_000, "f2"), 0) for pg in others for _ in arrays)
        )
    assert held < 15e6  # A piece of each takes 5 MB, and all as float32 would take 40.
    assert all((x == 3).all() for x in arrays)
