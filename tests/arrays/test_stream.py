import tracemalloc

import numpy as np
import pytest

from aiocomm._arrays import stream_of, view_of
from aiocomm._arrays.stream import LARGE, MAX_ARRAYS
from tests.arrays.samples import scrambled, varied


def stream(arrays):
    return stream_of([view_of(array) for array in arrays])


def pieces(source, limit):
    lo = 0
    while lo < source.nbytes:
        hi = source.cut(lo, limit)
        assert lo < hi <= lo + limit
        yield lo, hi
        lo = hi


def transfer(sources, targets, ranges):
    expected = b"".join(np.asarray(x, x.dtype.newbyteorder("=")).tobytes() for x in sources)
    reader, writer = stream(sources), stream(targets)
    assert reader.nbytes == writer.nbytes == len(expected)
    for lo, hi in ranges:
        data = reader.read(lo, hi)
        assert data.dtype == np.uint8 and data.tobytes() == expected[lo:hi]
        window = writer.window(lo, hi)
        if window is not None and lo % 2:
            window[:] = data
        else:
            writer.write(lo, hi, np.frombuffer(data.tobytes(), np.uint8))
    for source, target in zip(sources, targets, strict=True):
        np.testing.assert_array_equal(source, target)


@pytest.mark.parametrize("count", [0, 1, 2, 6])
def test_any_layouts_cut_anywhere(count):
    rng = np.random.default_rng(count)
    for seed in range(100):
        shapes = [tuple(rng.integers(seed % 5 > 0, 6, rng.integers(0, 5))) for _ in range(count)]
        plain = [varied(shape, rng.choice(["u1", "i2", "f4", "c16"]), seed) for shape in shapes]
        sources = [scrambled(x, rng) if rng.random() < 0.7 else x for x in plain]
        targets = [scrambled(x * 0, rng) if rng.random() < 0.7 else np.zeros_like(x) for x in plain]
        total = sum(x.nbytes for x in plain)
        edges = sorted([0, total, *rng.integers(0, total + 1, 5).tolist()])
        transfer(sources, targets, [(edges[i], edges[i + 1]) for i in rng.permutation(6)])

        cuts = list(pieces(stream(sources), 50))
        assert cuts == list(pieces(stream(targets), 50))
        boundaries = np.cumsum([x.itemsize for x in plain for _ in range(x.size)])
        assert {hi for _, hi in cuts} <= set(boundaries.tolist())


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.T,
        lambda x: x.reshape(-1, 4)[:, :3],
        lambda x: x.reshape(4, 4, 64, 256).transpose(0, 2, 3, 1),
        lambda x: x.reshape(16, 32, 512).transpose(2, 0, 1)[::-1],
    ],
)
def test_layouts_with_a_path_of_their_own(layout):
    source, target = layout(varied((512, 512))), layout(np.zeros((512, 512), "f4"))
    transfer([source], [target], pieces(stream([source]), 100_000))


@pytest.mark.parametrize("longest", [1, 70, 8192, 9000])
def test_thousands_of_small_arrays(longest):
    rng = np.random.default_rng(longest)
    lengths = rng.integers(1, longest + 1, 2500 if longest < 100 else 300).tolist()
    sources = [rng.integers(1, 256, length, "u1") for length in lengths]
    guarded = [np.zeros(length + 2, "u1") for length in lengths]
    cuts = list(pieces(stream(sources), 1 << 20))
    transfer(sources, [x[1:-1] for x in guarded], cuts)
    assert not any(x[0] or x[-1] for x in guarded)
    assert len(cuts) >= len(sources) / MAX_ARRAYS


def test_large_arrays_are_never_copied():
    arrays = [np.zeros(size, "u1") for size in (10, 20, LARGE, 5, 3 * LARGE + 7, LARGE, 1)]
    joined = stream(arrays)
    cuts = list(pieces(joined, 2 * LARGE))
    assert [hi - lo for lo, hi in cuts] == [30, LARGE, 5, 2 * LARGE, LARGE + 7, LARGE, 1]
    for (lo, hi), index in zip(cuts[1:], (2, 3, 4, 4, 5, 6), strict=True):
        assert np.shares_memory(joined.read(lo, hi), arrays[index])
        assert np.shares_memory(joined.window(lo, hi), arrays[index])


def test_elements_longer_than_a_piece():
    source = np.array(["abcdefghij", "klmnopqrst", "uvwxyz"])[::-1]
    transfer([source], [np.zeros(6, ">U10")[::2]], pieces(stream([source]), 7))


def test_offsets_past_4_gib_need_little_scratch():
    row = varied((1000,), "f8")
    huge = stream([np.broadcast_to(row, (10**6, 1000))])
    tracemalloc.start()
    data = huge.read(7_000_000_008, 7_000_000_008 + 80_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert huge.nbytes == 8 * 10**9 and peak < 200_000
    np.testing.assert_array_equal(data.view("f8"), np.tile(np.roll(row, -1), 10))


def test_a_plain_array_over_2_gib():
    untouched = np.zeros(2**31 + 16, "u1")
    stream([untouched, np.zeros(1)]).write(2**31 + 4, 2**31 + 7, np.array([1, 2, 3], "u1"))
    assert untouched[2**31 + 3 : 2**31 + 8].tolist() == [0, 1, 2, 3, 0]
