"""The real kernels' source and argument layouts, built for the CPU, against the simulated kernels."""

import ctypes
import inspect
import shutil
import subprocess
import types

import numpy as np
import pytest

import _cuda
from _cuda.compiler import SOURCE, compile_apart
from aiocomm.testing.samples import UFUNCS
from tests.cuda import simulation
from tests.cuda.simulation.kernels import numpy_dtype

AS_PLAIN_CPP = """
#include <bit>
#define __device__
#define __global__
#define __uint_as_float std::bit_cast<float>
#define __float_as_uint std::bit_cast<unsigned>
#define __clzll(x) std::countl_zero((unsigned long long)(x))
struct { unsigned x, y; } blockIdx, threadIdx, gridDim, blockDim{2, 1};
float from_half(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
unsigned short to_half(float value) { return std::bit_cast<unsigned short>((_Float16)value); }
#include "kernels.cu"
#define RUN(name, Argument) \\
extern "C" void run_##name(unsigned blocks, unsigned rows, Argument* argument) { \\
  gridDim = {blocks, rows}; \\
  for (blockIdx.y = 0; blockIdx.y < rows; blockIdx.y++) \\
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) \\
      for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) name(*argument); }
RUN(copy_segments, Segments) RUN(copy_strided, Strided) RUN(combine, Reduction)
"""


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    built = tmp_path_factory.mktemp("kernels") / "kernels.so"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{SOURCE.parent}", "-xc++", "-", "-o", built]
    subprocess.run(command, input=AS_PLAIN_CPP, text=True, check=True)
    library = ctypes.CDLL(built)
    return _cuda.Kernels(
        lambda name, blocks, rows, argument, _: library[f"run_{name}"](blocks, rows, argument)
    )


@pytest.fixture
def both(real):
    """Runs `launch(kernels, base)` on two copies of some bytes, and gives what each became."""

    def run(initial, launch):
        results = []
        machine = simulation.Machine(0)
        at_once = types.SimpleNamespace(launch=lambda kernel: kernel())
        device = types.SimpleNamespace(stream_at=lambda _: at_once)
        for kernels in (real, simulation.kernels.Kernels(machine, device)):
            memory = machine.array(initial)
            launch(kernels, memory.data.ptr)
            results.append(memory.host)
        return results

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


@pytest.mark.parametrize(
    ("original", "simulated"),
    [
        (_cuda.Device, simulation.machine.Device),
        (_cuda.Kernels, simulation.kernels.Kernels),
        (_cuda.Communicator, simulation.nccl.Communicator),
    ],
)
def test_the_simulation_has_the_real_methods(original, simulated):
    for name, method in inspect.getmembers(original, inspect.isfunction):
        if not name.startswith("_"):
            expected = list(inspect.signature(method).parameters)
            assert list(inspect.signature(getattr(simulated, name)).parameters) == expected


def test_a_compiler_that_cannot_run_says_why():
    with pytest.raises(RuntimeError, match=r"did not compile: .*(pip install|too new for a GPU)"):
        compile_apart(10)
