import random

import pytest

from aiocomm import _net as net
from aiocomm._net import noise

LIMIT = 40_000


class Source:
    """A socket that gives `data` in pieces of random sizes."""

    def __init__(self, data, draw):
        self.data, self._draw = memoryview(data), draw

    def recv_into(self, buffer):
        count = min(len(buffer), len(self.data), self._draw.choice([1, 7, 100, 5000, 1 << 20]))
        buffer[:count], self.data = self.data[:count], self.data[count:]
        return count


@pytest.fixture(params=[True, False], ids=["encrypted", "checksummed"])
def ends(request, monkeypatch):
    monkeypatch.setattr(noise, "REKEY_EVERY", 5)

    def make(limit=LIMIT):
        keys = b"a" * 32, b"b" * 32
        ours, theirs = (net.Session.from_keys(*each, encrypted=request.param) for each in (keys, keys[::-1]))
        return net.RecordWriter(ours, 2), net.RecordReader(theirs, limit, 2)

    return make


def messages(draw, count):
    return [
        (draw.randbytes(draw.choice([0, 1, 16, 300, 17_000, LIMIT])), draw.randbytes(2)) for _ in range(count)
    ]


def read(reader, data, draw, got):
    source, scratch = Source(data, draw), draw.choice([None, memoryview(bytearray(LIMIT))])
    while reader.fill(source):
        while (body := reader.open(scratch)) is not None:
            got.append((bytes(body), reader.meta))


def test_records_survive_any_division_into_reads(ends):
    draw, (writer, reader), got, stream = random.Random(0), ends(), [], bytearray()
    for body, meta in (sent := messages(draw, 300)):
        stream += b"".join(writer.seal(body, meta, draw.choice([None, memoryview(bytearray(LIMIT + 16))])))
        stream += writer.trailer() if draw.random() < 0.2 else b""
    read(reader, stream, draw, got)
    assert got == sent and not reader.cut_short


def damage(records, draw):
    """The stream of `records`, with one fault in it."""
    first, second = sorted(draw.sample(range(len(records)), 2))
    stream = bytearray(b"".join(records))
    # Heads are a small part of the stream, and hold the sizes.
    at = draw.choice([draw.randrange(len(stream)), sum(map(len, records[:second])) + draw.randrange(22)])
    span = slice(at, at + draw.choice([1, 16, 22, 1448, 1 << 20]))
    match draw.randrange(7):
        case 0:
            stream[at] ^= 1 << draw.randrange(8)
        case 1:
            del stream[span]
        case 2:
            stream[at:at] = stream[span]
        case 3:
            stream[at:at] = draw.randbytes(draw.randint(1, 50))
        case 4:
            stream = b"".join(records[:second] + records[second + 1 :])
        case 5:
            stream = b"".join([*records[: second + 1], records[first], *records[second + 1 :]])
        case 6:
            records[first], records[second] = records[second], records[first]
            stream = b"".join(records)
    return bytes(stream)


def test_any_damage_is_an_error_by_the_time_that_the_trailer_has_come(ends):
    draw = random.Random(1)
    for _ in range(1500):
        (writer, reader), sent, got = ends(), messages(draw, 4), []
        stream = damage([b"".join(writer.seal(*message)) for message in sent], draw) + writer.trailer()
        with pytest.raises(net.CorruptionError):
            read(reader, stream, draw, got)
        assert got == sent[: len(got)]
        with pytest.raises(net.CorruptionError):
            reader.open()


def test_a_changed_size_is_found_with_no_wait_for_more_bytes(ends):
    writer, reader = ends()
    stream = bytearray(b"".join(writer.seal(b"x")))
    stream[1] ^= 0x10
    with pytest.raises(net.CorruptionError):
        read(reader, stream, random.Random(0), [])


def test_a_size_over_the_limit_is_refused_before_its_body_comes(ends):
    writer, reader = ends(limit=10)
    with pytest.raises(net.ProtocolError, match="over the limit"):
        read(reader, b"".join(writer.seal(bytes(11)))[:22], random.Random(0), [])
