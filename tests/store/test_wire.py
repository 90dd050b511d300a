import random
import struct
from collections import deque

import pytest

from aiocomm import _net as net
from aiocomm._net.framing import ProtocolError
from aiocomm._store import server, wire
from aiocomm._store.memory import StoreTable
from aiocomm._store.server import ClientConnection
from aiocomm._store.wire import StoreOp


def random_request(rng):
    op = rng.choice(list(StoreOp))
    limits, repeats, tail = wire._SHAPES[op]
    count = len(limits) * (rng.randrange(4) if repeats else 1)
    fields = [rng.choice([b"", b"a", b"7", rng.randbytes(rng.choice([3, 5000]))]) for _ in range(count)]
    return op, fields, rng.randrange(5) if tail else 0


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randrange(4)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
    return bytes(data)


def read_in_pieces(reader, data, rng, *arguments):
    buffer, found, at = bytearray(), [], 0
    items = reader(buffer, *arguments)
    while at < len(data):
        size = rng.choice([1, 1, 7, 3000])
        buffer += data[at : at + size]
        at += size
        found += iter(items.__next__, None)
    return found


def test_the_bytes_are_torchs():
    assert b"".join(wire.encode_request(StoreOp.SET, [b"/a", b"hi"], 0)) == bytes.fromhex(
        "01 0200000000000000 2f61 0200000000000000 6869"
    )
    assert b"".join(wire.encode_request(StoreOp.WAIT, [b"/a"], 0)) == bytes.fromhex(
        "06 0100000000000000 0200000000000000 2f61"
    )


def test_requests_survive_any_split():
    rng = random.Random(1)
    requests = [random_request(rng) for _ in range(1000)]
    data = b"".join(chunk for request in requests for chunk in wire.encode_request(*request))
    assert read_in_pieces(wire.read_requests, data, rng) == requests


def test_replies_survive_any_split():
    rng = random.Random(2)
    replies = [(i, rng.choice([-i, [], [b"", rng.randbytes(i * 20)]])) for i in range(300)]
    data = b"".join(chunk for reply in replies for chunk in wire.encode_numbered_reply(*reply))
    assert read_in_pieces(wire.read_numbered_replies, data, rng) == replies


@pytest.mark.parametrize(
    "start",
    [
        bytes([19]),
        wire.VALIDATE,
        struct.pack("<BQ", StoreOp.GET, wire.MAX_KEY + 1),
        struct.pack("<BQQ", StoreOp.SET, 0, wire.MAX_VALUE + 1),
        struct.pack("<BQ", StoreOp.SET, 2**64 - 1),
        struct.pack("<BQ", StoreOp.WAIT, wire.MAX_KEYS + 1),
    ],
)
def test_a_bad_header_is_refused_before_its_body(start):
    with pytest.raises(ProtocolError):
        next(wire.read_requests(bytearray(start)))


def test_a_request_has_a_limit_in_all():
    buffer = bytearray(struct.pack("<BQ", StoreOp.MULTI_SET, 100))
    requests = wire.read_requests(buffer)
    for _ in range(wire.MAX_REQUEST // wire.MAX_VALUE):
        buffer += struct.pack("<QQ", 0, wire.MAX_VALUE) + bytes(wire.MAX_VALUE)
        assert next(requests) is None
    buffer += struct.pack("<QQ", 0, 1)
    with pytest.raises(ProtocolError):
        next(requests)


def passes(handshake, data):
    """Whether `handshake` ends with the bytes that it takes from `data`."""
    try:
        _, size = next(handshake)
        while size <= len(data):
            taken, data[:size] = bytes(data[:size]), b""
            _, size = handshake.send(taken)
    except StopIteration:
        return True
    return False


def test_fuzzed_requests_are_served_or_refused_and_leave_no_waiter():
    rng, table, outcomes = random.Random(3), StoreTable(), set()
    for _ in range(3000):
        secret = rng.choice([b"", b"", b"token"])
        greeting = wire.VALIDATE + rng.choice([b"", wire.PING + wire.HELLO])
        requests = (chunk for _ in range(6) for chunk in wire.encode_request(*random_request(rng)))
        client, admitted = ClientConnection(table, lambda: None, numbered=False), False
        client.inbox += mutated(rng, greeting + b"".join(requests))
        try:
            if admitted := passes(server.greeting(secret), client.inbox):
                client.serve()
            outcomes.add("served")
        except (ProtocolError, net.AuthenticationError):
            outcomes.add("refused")
        assert not (secret and admitted)
        client.leave()
        assert not table._waiting and not table._barriers
    assert outcomes == {"served", "refused"}


def test_fuzzed_replies_are_read_or_refused():
    rng, outcomes = random.Random(4), set()
    for _ in range(3000):
        result = rng.choice([5, [b"abc", b""], ValueError("no")])
        data = mutated(rng, b"".join(wire.encode_numbered_reply(1, result)) * 2)
        asked = deque((i, rng.choice(list(StoreOp)), 2) for i in range(3))
        for reader, arguments in [(wire.read_numbered_replies, ()), (wire.read_torch_replies, (asked,))]:
            try:
                read_in_pieces(reader, data, rng, *arguments)
                outcomes.add((reader, "read"))
            except ProtocolError:
                outcomes.add((reader, "refused"))
    assert len(outcomes) == 4
