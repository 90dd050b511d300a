"""The real kernels' source and argument layouts, built for the CPU, against NumPy."""

import numpy as np
import pytest

import _cuda
from aiocomm.testing.samples import UFUNCS
from tests.cuda import reference_kernels
from tests.cuda.reference_kernels import numpy_dtype
from tests.cuda.simulation import libraries


@pytest.fixture
def real():
    built = libraries.kernels()
    return _cuda.Kernels(lambda name, blocks, rows, argument, _: built[f"run_{name}"](blocks, rows, argument))


@pytest.fixture
def both(real):
    """Runs `launch(kernels, base)` on two copies of some bytes, and gives what each became."""

    def run(initial, launch):
        ours, expected = initial.copy(), initial.copy()
        launch(real, ours.ctypes.data)
        launch(reference_kernels.Kernels(expected), expected.ctypes.data)
        return ours, expected

    return run


def test_segments_at_every_alignment(both):
    random = np.random.default_rng(0)
    offsets = random.choice([0, 1, 4, 16], (_cuda.MAX_SEGMENTS, 2)).tolist()
    spans = [(200 * i + a, 30_000 + 200 * i + b, i + 1) for i, (a, b) in enumerate(offsets)]

    def launch(kernels, base):
        kernels.copy_segments([(base + target, base + source, nbytes) for target, source, nbytes in spans], 0)

    np.testing.assert_array_equal(*both(random.integers(0, 256, 60_000, "u1"), launch))


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8, 16, 3])
def test_strided_windows(both, itemsize):
    random = np.random.default_rng(itemsize)
    for _ in range(40):
        whole = np.empty((4, 1, 6, 5), f"V{itemsize}")
        steps = tuple(slice(None, None, step) for step in random.choice([1, 1, 2, -1], 4))
        view = whole[steps].transpose(random.permutation(4) if random.integers(2) else range(4))
        offset = view.ctypes.data - whole.ctypes.data
        start, stop = sorted(random.choice(range(0, view.nbytes + 1, random.choice([1, itemsize])), 2, False))
        flip = int(random.integers(2)) * (1 << 8 * itemsize - 1 | 1 << 4 * itemsize - 1) * (itemsize != 3)
        window = (int(start), int(stop - start))

        def launch(kernels, base, case=(view, offset, flip, window, bool(random.integers(2)))):  # noqa: B008
            view, offset, flip, window, unpack = case
            array = _cuda.Strided(base + offset, view.shape, view.strides, itemsize, flip)
            kernels.copy_strided(array, *window, base + 2048, unpack, 0)

        np.testing.assert_array_equal(*both(random.integers(0, 256, 4096, "u1"), launch))


EXACT = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REALS = ["float16", "bfloat16", "float32", "float64"]
CASES = [
    *((name, op, 1) for name in EXACT for op in UFUNCS),
    *((name, op, 1) for name in REALS for op in ("sum", "prod", "min", "max")),
    *((name, "sum", 3) for name in REALS),
    *((name, "prod", 1) for name in ("complex64", "complex128")),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_reductions_of_any_bits(both):
    random = np.random.default_rng(0)
    for number, (name, op, divisor) in enumerate(CASES):
        dtype = numpy_dtype(name)
        data = random.integers(0, 256, (4, 3000 * dtype.itemsize), "u1").view(dtype)
        if dtype.kind == "c":  # NumPy may fuse multiplies and adds, so keep products exact
            data = (random.integers(-9, 9, data.shape) + 1j * random.integers(-9, 9, data.shape)).astype(
                dtype
            )

        def launch(kernels, base, case=(data.strides[0], number % 2, name, op, divisor)):
            row, listed, *reduction = case
            sources = range(base + row, base + 4 * row, row)
            kernels.combine(base, list(sources) if listed else sources, 3000, *reduction, 0)

        results = (each.astype("f8") if name in REALS else each for each in both(data, launch))
        np.testing.assert_array_equal(*results, f"{op} of {name}")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_every_half_widens_exactly_and_comes_back(real, name):
    halves = np.arange(1 << 16, dtype="u2").view(numpy_dtype(name))
    wide, back = np.empty(halves.size, "f4"), np.empty_like(halves)
    real.convert(wide.ctypes.data, halves.ctypes.data, halves.size, name, True, 1, 0)
    real.convert(back.ctypes.data, wide.ctypes.data, halves.size, name, False, 1, 0)
    np.testing.assert_array_equal(wide, halves.astype("f4"))
    np.testing.assert_array_equal(back.astype("f4"), wide)
