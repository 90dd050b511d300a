"""Groups over links that are sealed, striped and compressed, and over links that damage what they carry."""

import asyncio
import collections
import contextlib
import itertools
import random
import socket
import threading
from unittest import mock

import numpy as np
import pytest

import aiocomm
from aiocomm import _net as net
from aiocomm._engine.transport.link import PIECE
from aiocomm._engine.transport.tcp import _META, LinkCorrupt, TcpReceiver, TcpSender, TcpTransport
from aiocomm._net import records
from aiocomm._store import TCPStore
from aiocomm.testing import check_conformance, local_groups
from tests.engine.striping.forcing import FLOWS, force
from tests.helpers import on_all, pretend_hosts

TOKEN = "a token for the tests"
SECRET = b"the weights themselves"


class Wiretap:
    """Relays every TCP connection that this process dials, and passes one direction through `change`."""

    def __init__(self, dial, outward=True):
        self.seen, self.change, self._outward = bytearray(), None, outward
        self._dial, self._threads, self._socks = dial, [], []

    async def dial(self, ip, port, **options):
        far = await self._dial(ip, port, **options)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            sock = await self._dial(*listener.getsockname(), **options)
            near = listener.accept()[0]
        far.setblocking(True)
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socks += near, far
        for ends in (near, far, True), (far, near, False):
            self._threads.append(threading.Thread(target=self._relay, args=ends))
            self._threads[-1].start()
        return sock

    def change_once(self, change, least):
        """Change the next read of at least `least` bytes."""

        def once(data):
            if len(data) < least:
                return data
            self.change = None
            return change(data)

        self.change = once

    def close(self):
        for sock in self._socks:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for sock in self._socks:
            sock.close()

    def _relay(self, source, target, outward):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                self.seen += data
                change = self.change if outward == self._outward else None
                target.sendall(change(data) if change else data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)


@pytest.fixture
def wiretap(monkeypatch):
    with contextlib.closing(Wiretap(net.dial)) as tap:
        monkeypatch.setattr(net, "dial", tap.dial)
        yield tap


@pytest.fixture(params=["encrypted", "trusted"])
def mode(request, monkeypatch):
    monkeypatch.setenv("AIOCOMM_TRUSTED_NETWORK", str(request.param == "trusted"))
    return request.param


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 4]) + data[at:][1:]


DAMAGE = {
    "changed size": flip(1),
    "changed byte": flip(-30),
    "dropped": lambda data: b"",
    "dropped end": lambda data: data[:-500],
    "replayed": lambda data: data * 2,
    "reordered": lambda data: data[200:400] + data[:200] + data[400:],
}


@pytest.mark.parametrize("hosts", ["aa", "ab", "abc", "aabb"])
async def test_conformance_over_striped_and_compressed_links(hosts, mode, monkeypatch):
    widths = force(monkeypatch.setattr)
    pretend_hosts(monkeypatch, hosts)
    async with local_groups(len(hosts), backend="tcp" if hosts == "aa" else "auto", token=TOKEN) as groups:
        await on_all(groups, lambda pg: check_conformance(pg, seed=80 + len(hosts)))
        for wire in (pg.stats()["wire"] for pg in groups):
            assert 0 < wire["bytes_sent"] < 0.9 * wire["payload_bytes_sent"]
        assert FLOWS in widths


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("striped", [False, True], ids=["one flow", "striped"])
async def test_damaged_data_is_an_error_that_names_the_link(damage, striped, mode, wiretap, monkeypatch):
    monkeypatch.setattr(records, "TRAILER_SECONDS", 0.02)
    if striped:
        force(monkeypatch.setattr)
    values = np.random.default_rng(0).standard_normal(50_000 if striped else 300, "f4")

    async def transfer():
        got, _ = await asyncio.gather(b.recv(np.empty_like(values), 0), a.send(values, 1))
        assert np.array_equal(got, values)

    async with local_groups(2, backend="tcp", token=TOKEN, timeout=600) as (a, b):
        for _ in range(5):
            await transfer()
        wiretap.change_once(DAMAGE[damage], 1000)
        with pytest.raises(aiocomm.CommError, match="the link from rank 0 to rank 1 is corrupt") as caught:
            await transfer()
            await transfer()  # A copy comes behind the frame that it repeats.
        assert (caught.value.ranks, caught.value.report.finding) == ((0, 1), "corrupt")


async def test_lost_bytes_show_while_small_frames_keep_coming(wiretap):
    async with local_groups(2, backend="tcp", token=TOKEN, timeout=10) as (a, b):
        await asyncio.gather(a.send(np.ones(9), 1), b.recv(np.ones(9), 0))
        wiretap.change_once(lambda data: data[:200], 20_000)
        receiving, sends = asyncio.ensure_future(b.recv(np.ones(6000), 0)), [a.send(np.ones(6000), 1)]
        with contextlib.suppress(aiocomm.CommError):
            while not (await asyncio.wait([receiving], timeout=0.1))[0]:
                sends.append(a.send(np.ones(1), 1, tag=5))
        await asyncio.gather(*sends, return_exceptions=True)
        with pytest.raises(aiocomm.CommError, match="the link from rank 0 to rank 1 is corrupt"):
            await receiving


def test_a_drained_flow_gets_a_few_trailers_while_another_is_backlogged():
    timers = []

    def call_later(_, callback):
        timers.append(callback)
        return mock.Mock()

    sender = TcpSender(1, mock.Mock(unflushed=set()), TcpTransport(call_later), mock.Mock())
    (drained, far), (full, unread) = socket.socketpair(), socket.socketpair()
    with far, unread, contextlib.closing(sender):
        for sock in drained, full:
            sock.setblocking(False)
            sender.connect(sock)
        far.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                full.send(bytes(4096))
        sender._width = 2
        assert sender.put(np.zeros(70_000, np.uint8), 0) and not sender.flush()
        far.recv(1 << 20)
        for _ in range(10):
            timers[0]()
        marker = net.Session.from_keys(b"", b"", encrypted=False).sending.marker
        assert far.recv(1 << 20).count(marker) == records.MOST_TRAILERS
        assert not sender.flush()


@pytest.mark.parametrize("encrypted", [True, False])
def test_random_frames_with_good_seals_give_their_stripes_or_a_corrupt_link(encrypted):
    draw, outcomes = random.Random(4), collections.Counter()
    for _ in range(60):
        near, far = socket.socketpair()
        session = net.Session.from_keys(bytes(32), bytes(32), encrypted=encrypted)
        writer, name, stripes = net.RecordWriter(session, _META.size), session.sending.marker[:8], b""
        receiver = TcpReceiver(1, mock.Mock(match_bits=0), TcpTransport(mock.Mock()))
        receiver.connect(
            net.SealedSocket(far, net.Session.from_keys(bytes(32), bytes(32), encrypted=encrypted))
        )
        with near, contextlib.closing(receiver):
            while True:
                body = draw.randbytes(draw.choice([0, 1, 100, 40_000, 100_000, 100_000]))
                compressed, goes_on = draw.random() < 0.3, draw.random() < 0.85
                near.sendall(b"".join(writer.seal(body, _META.pack(0, b"", compressed, goes_on, name))))
                stripes += body
                if len(stripes) > PIECE or (compressed and not goes_on):
                    with pytest.raises(LinkCorrupt):
                        receiver.take()
                    outcomes["too long" if len(stripes) > PIECE else "malformed"] += 1
                    break
                if goes_on:
                    assert receiver.take() is None
                else:
                    assert receiver.take().tobytes() == stripes
                    outcomes["taken"], stripes = outcomes["taken"] + 1, b""
    assert len(outcomes) == 3


#: For each message of a handshake: whether the dialler sends it, and its bytes in that side's stream.
HANDSHAKE = {"challenge": (False, 0, 32), "answer": (True, 0, 70), "confirmation": (False, 32, 81)}


@pytest.fixture(params=HANDSHAKE)
def damage_handshakes(request, monkeypatch):
    """Call it to have one byte of a message changed, in each of the next connections that `wanted` picks."""
    (outward, start, end), real_dial, pending = HANDSHAKE[request.param], net.dial, []

    async def dial(ip, port, **options):
        if not pending or not pending[0][0](options.get("bulk")):
            return await real_dial(ip, port, **options)
        at, passed = range(start, end)[pending.pop(0)[1]], 0

        def change(data):
            nonlocal passed
            passed += len(data)
            return flip(at - passed)(data) if passed - len(data) <= at < passed else data

        taps.callback((tap := Wiretap(real_dial, outward)).close)
        tap.change = change
        return await tap.dial(ip, port, **options)

    def damage(wanted, *places):
        pending.extend((wanted, place) for place in places)
        return pending

    monkeypatch.setattr(net, "dial", dial)
    with contextlib.ExitStack() as taps:
        yield damage


async def test_a_damaged_data_handshake_is_an_error_that_names_the_link(damage_handshakes, mode):
    async with local_groups(2, backend="tcp", token=TOKEN, timeout=600) as groups:
        for place in 0, 31, -17, -1:  # in a key, a payload and a tag
            damage_handshakes(bool, place)
            works = groups[0].send(np.ones(3), 1), groups[1].recv(np.ones(3), 0)
            for error in await asyncio.gather(*works, return_exceptions=True):
                assert (type(error), error.ranks) == (aiocomm.CommError, (0, 1))
                assert "the link from rank 0 to rank 1 is corrupt: its handshake" in str(error)
            await on_all(groups, lambda pg: pg.recover())
        for total in await on_all(groups, lambda pg: pg.allreduce(np.ones(3))):
            assert total.tolist() == [2, 2, 2]


@pytest.mark.parametrize("spared", range(4))
async def test_a_damaged_control_handshake_is_made_again(damage_handshakes, spared, monkeypatch):
    """Each of two hosts dials a control link and a witness."""
    pretend_hosts(monkeypatch, "ab")
    dials = itertools.count()
    pending = damage_handshakes(lambda bulk: not bulk and next(dials) == spared, -1)
    async with local_groups(2, token=TOKEN) as groups:
        for total in await on_all(groups, lambda pg: pg.allreduce(np.ones(3))):
            assert total.tolist() == [2, 2, 2]
        assert not pending
        assert [report.cause for report in await on_all(groups, lambda pg: pg.diagnose())] == [None, None]


@pytest.mark.parametrize("damage", ["changed size", "dropped", "replayed"])
async def test_a_damaged_control_message_breaks_the_group_and_passes_for_no_death(
    damage, mode, wiretap, monkeypatch
):
    pretend_hosts(monkeypatch, "ab")
    async with local_groups(2, token=TOKEN, timeout=600) as groups:
        wiretap.change_once(DAMAGE[damage], 1)
        await on_all(groups, lambda pg: pg.diagnose())
        for pg in groups:
            with pytest.raises(aiocomm.CommError, match=r"the link from rank \d to rank \d is corrupt"):
                await pg.recv(np.empty(1), 1 - pg.rank)
        await on_all(groups, lambda pg: pg.recover())
        assert [pg.world_size for pg in groups] == [2, 2]


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_request_ends_the_stores_connection_and_writes_nothing_wrong(damage, mode, wiretap):
    value = SECRET * 50
    async with (
        await TCPStore.serve(token=TOKEN) as host,
        await TCPStore.connect(host.host, host.port, token=TOKEN) as client,
    ):
        wiretap.change_once(DAMAGE[damage], 1000)
        with pytest.raises(aiocomm.CommError, match=f"the store at {host.host}:{host.port} is corrupt"):
            await client.append("key", value)
            await client.get("key")
        assert not await host.check(["key"]) or await host.get("key") == value


async def test_nothing_can_be_read_on_the_way_unless_the_network_is_trusted(mode, wiretap, monkeypatch):
    pretend_hosts(monkeypatch, "ab")
    async with (
        await TCPStore.serve(token=TOKEN) as host,
        await TCPStore.connect(host.host, host.port, token=TOKEN) as client,
    ):
        await client.set("key", b"stored " + SECRET)
    async with local_groups(2, token=TOKEN) as (a, b):
        await asyncio.gather(a.send_object(b"sent " + SECRET, 1), b.recv_object(0))
        a.abort(f"told {SECRET.decode()}")
        with pytest.raises(aiocomm.AbortedError):
            await b.barrier()
    assert [how + SECRET in wiretap.seen for how in (b"stored ", b"sent ", b"told ")] == [
        mode == "trusted"
    ] * 3
