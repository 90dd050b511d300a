import asyncio
import contextlib
import random
import socket
import struct

import psutil
import pytest

from aiocomm import _net as net
from aiocomm._control import messages
from aiocomm._control.mesh import endpoint
from aiocomm._control.mesh.endpoint import MOST_UNPROVEN, GoneError, Hello, Purpose
from aiocomm._control.view import Configuration, Newcomer
from aiocomm._diagnostics import Cause, Snapshot, diagnose
from aiocomm._net.framing import ProtocolError
from tests.control.recovery.simulation import info
from tests.control.support import Events, group

CAUSE = Cause("abort", 1, (1,), "reason")
CONFIG = Configuration.first([info(0), info(1)])
SAMPLES = [
    messages.FailureNotice(CAUSE),
    messages.PeerStatuses((messages.PeerStatus(3, "left", collectives_done=7),)),
    messages.Goodbye(None),
    messages.SnapshotReply(0, -1, 1, Snapshot(rank=1)),
    messages.ReportNotice(diagnose("name", 0, 2, CAUSE, [Snapshot(rank=0)], [])),
    messages.GatherValues(b"topic", [b"", b"value"]),
    messages.Status(
        2,
        messages.Ready(4, 1, float("inf"), 3.0, frozenset({1})),
        messages.Propose(1, CONFIG),
        frozenset({0}),
        (Newcomer(info(2)),),
    ),
]


def read(pieces):
    buffer, received = bytearray(), []
    for piece in pieces:
        buffer += piece
        received += map(messages.decode, net.split_frames(buffer))
    return received


def test_messages_survive_whole_and_byte_by_byte():
    stream = b"".join(map(messages.encode, SAMPLES))
    assert read([stream]) == read(bytes([byte]) for byte in stream) == SAMPLES


def test_damaged_messages_give_a_message_or_a_protocol_error():
    draw, refused = random.Random(0), 0
    for _ in range(20_000):
        data = bytearray(messages.encode(draw.choice(SAMPLES)))
        for _ in range(draw.randint(1, 4)):
            start = draw.randrange(len(data))
            data[start : start + draw.choice([1, 1, 1, 5])] = draw.randbytes(draw.choice([1, 1, 1, 5]))
        try:
            assert all(isinstance(message, messages.Message) for message in read([data]))
        except ProtocolError:
            refused += 1
    assert 5000 < refused < 20_000


@pytest.mark.parametrize(
    "body",
    [
        b"\x82\xa4type\xa7Goodbye\xa1x" + b"\x91" * 500_000,
        b"\x83\xa4type\xa5Share\xa6values\xdd\xff\xff\xff\xff",
    ],
    ids=["deep nesting", "huge count"],
)
def test_a_message_built_to_exhaust_the_parser_is_refused(body):
    with pytest.raises(ProtocolError):
        messages.decode(body)


def test_a_huge_length_is_refused_before_its_body_comes():
    with pytest.raises(ProtocolError, match="limit"):
        read([struct.pack("<I", net.LARGEST_FRAME + 1)])


@pytest.mark.parametrize("local", [True, False])
async def test_a_link_without_the_secret_is_turned_away(local):
    async with group(2) as members:
        session = members[0].control
        events = Events(session)
        hello = Hello(Purpose.DATA, session.view.group_id, 0, 1)
        with pytest.raises(GoneError):
            await endpoint.dial(
                info := session.view.peers[0], b"not the secret", hello, None if local else info.addresses[0]
            )
        await session.diagnose()
        assert events.links.empty()
        assert session.cause is None


async def test_garbage_and_a_thousand_idle_connections_disturb_nothing():
    async with group(2) as members:
        target, draw = members[0].control.view.peers[0], random.Random(1)
        events, before = Events(members[0].control), psutil.Process().num_fds()
        with contextlib.ExitStack() as strangers:
            for number in range(1000):
                stranger = strangers.enter_context(socket.create_connection((target.ip, target.port)))
                if number % 10 == 0:
                    stranger.send(draw.randbytes(draw.choice([1, 40, 85, 4000])))
            with await asyncio.wrap_future(members[1].control.dial(0, 5, False)):
                peer, channel, sock = await events.links.get()
                sock.close()
            assert (peer, channel) == (1, 5)
            assert psutil.Process().num_fds() - before <= 1000 + MOST_UNPROVEN
        assert (await members[0].control.diagnose()).cause is None


async def test_by_default_a_member_listens_on_loopback_only():
    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    before = listening()
    async with group(2, token="secret"):
        assert [address.ip for address in listening() - before] == ["127.0.0.1"] * 3
