import asyncio
import random
import select
import socket

import numpy as np
import pytest

from aiocomm._engine.transport.arena import Arena
from aiocomm._engine.transport.link import PIECE, LinkEnded
from aiocomm._engine.transport.shm import ShmReceiver, ShmSender, Spares
from aiocomm._engine.transport.tcp import TcpReceiver, TcpSender, TcpTransport


class User:
    match_bits = 1

    def __init__(self):
        self.loop, self.unflushed, self.woken = asyncio.get_running_loop(), set(), asyncio.Event()
        self.wake = self.woken.set

    def watch(self, sock, events, callback):
        assert events == select.EPOLLIN
        self.loop.add_reader(sock, callback)

    def unwatch(self, sock):
        self.loop.remove_reader(sock)

    def admits(self, peer, match_bits):
        self.arrived = match_bits
        return True


@pytest.fixture(params=["shm", "tcp"])
async def ends(request):
    """A sender and a connected receiver, and the socket that the sender has yet to get."""
    near, far = socket.socketpair()
    near.setblocking(False)
    far.setblocking(False)
    if request.param == "shm":
        sender, receiver = ShmSender(1, User(), Spares(), 0, Arena()), ShmReceiver(0, User(), Spares(), 0)
    else:
        transport = TcpTransport(asyncio.get_running_loop().call_later)
        sender, receiver = TcpSender(1, User(), transport, print), TcpReceiver(0, User(), transport)
    receiver.connect(far)
    yield sender, receiver, near
    for link in (sender, receiver):
        link.disarm()
        link.close()
    near.close()


async def test_frames_arrive_whole_and_in_order_under_any_interleaving(ends):
    sender, receiver, sock = ends
    sender.connect(sock)
    chooser = random.Random(1)
    sizes = [chooser.choice([0, 1, 47, 4096, 200_001, PIECE]) for _ in range(200)]
    frames = [np.frombuffer(chooser.randbytes(size), "u1") for size in sizes]
    sent = got = 0
    while got < len(frames):
        if chooser.random() < 0.6:
            sender.flush()
            if sent < len(frames) and sender.put(copy := frames[sent].copy(), 10 + sent, b"%4d" % sent):
                copy[:] = 0
                sent += 1
        elif (payload := receiver.take()) is not None:
            assert (receiver.user.arrived, int(bytes(receiver.extra()[:4]))) == (10 + got, got)
            assert np.array_equal(payload, frames[got])
            receiver.release()
            got += 1


async def test_a_receiver_that_slept_before_the_sender_came_is_woken(ends):
    sender, receiver, sock = ends
    receiver.arm()
    sender.connect(sock)
    assert receiver.take() is None
    assert sender.put(np.ones(1, "u1"), 1)
    await asyncio.wait_for(receiver.user.woken.wait(), 10)


async def test_what_was_sent_outlives_the_sender(ends):
    sender, receiver, sock = ends
    sender.connect(sock)
    assert sender.put(np.arange(3, dtype="u1"), 1)
    sender.close()
    assert receiver.take().tolist() == [0, 1, 2]
    receiver.release()
    receiver.arm()
    await asyncio.wait_for(receiver.user.woken.wait(), 10)
    with pytest.raises(LinkEnded):
        receiver.take()
