import random
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from aiocomm._engine.transport.compression import SMALLEST, PlaneCodec, survey
from aiocomm._net import ProtocolError
from aiocomm._runtime import zstd

NORMAL = np.random.default_rng(0).standard_normal(50_000)


def unpacked(packed):
    return PlaneCodec(1 << 20).unpack(memoryview(packed), np.empty(1 << 20, "u1"))


@pytest.mark.parametrize("offset", [0, 1, 6])
@pytest.mark.parametrize(
    ("dtype", "share"), [("f8", 0.89), ("f4", 0.85), ("f2", 0.86), (ml_dtypes.bfloat16, 0.68)]
)
def test_the_exponents_of_any_float_are_found_wherever_they_lie(dtype, share, offset):
    data = NORMAL.astype(dtype).view("u1")[offset:]
    mask, saving = survey(data)
    packed = PlaneCodec(1 << 20).pack(data, mask)
    assert np.array_equal(unpacked(packed), data)
    assert len(packed) / len(data) < share
    assert 1 - len(packed) / len(data) == pytest.approx(saving, abs=0.02)


def test_random_bytes_are_left_alone():
    assert survey(np.frombuffer(random.Random(0).randbytes(SMALLEST), "u1")) == (0, 0)


def test_any_bytes_come_back_under_any_mask():
    draw = random.Random(1)
    for mask in range(256):
        data = np.frombuffer(draw.randbytes(draw.choice([0, 1, 7, 8, 1001])), "u1")
        assert np.array_equal(unpacked(PlaneCodec(1 << 20).pack(data, mask)), data)


def test_blocks_stay_as_they_are_once_time_is_up():
    data, codec = np.tile(NORMAL, 2).view("u1"), PlaneCodec(1 << 20)
    sizes = []
    for deadline in (0, float("inf")):
        packed = codec.pack(data, 0xFF, deadline)
        assert np.array_equal(unpacked(packed), data)
        sizes.append(len(packed))
    assert sizes[0] > len(data) > sizes[1]


def test_damaged_frames_give_bytes_that_fit_or_a_protocol_error():
    draw, codec, room, refused = random.Random(2), PlaneCodec(1 << 20), np.empty(1000, "u1"), 0
    data = NORMAL.astype("f4").view("u1")[:999]
    frames = [bytes(codec.pack(data, mask)) for mask in (0, 0x88, 0xAA, 0xC0, 0xFF)]
    for _ in range(20_000):
        packed = bytearray(draw.choice(frames))
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(draw.choice([24, len(packed)]))
            packed[at : at + draw.choice([1, 1, 1, 4, 500])] = draw.randbytes(draw.choice([1, 1, 4]))
        try:
            assert len(codec.unpack(memoryview(packed), room)) <= len(room)
        except ProtocolError:
            refused += 1
    assert 5000 < refused < 20_000


def test_a_frame_cannot_expand_beyond_its_room():
    bomb = zstd.Compressor(1).compress(bytes(64 << 20))
    codec, room = PlaneCodec(1000), np.empty(1000, "u1")
    tracemalloc.start()
    try:
        for size in (1000, 64 << 20):
            with pytest.raises(ProtocolError):
                codec.unpack(
                    memoryview(size.to_bytes(4, "little") + b"\1\1" + len(bomb).to_bytes(4, "little") + bomb),
                    room,
                )
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
