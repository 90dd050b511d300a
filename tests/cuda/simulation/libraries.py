"""Stand-in C libraries: a libcuda and a libnccl that call Python, and the real kernels built for the CPU."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
import traceback
from pathlib import Path

import _cuda
from _cuda.compiler import SOURCE
from tests.cuda.simulation.driver import Driver
from tests.cuda.simulation.machine import CudaError
from tests.cuda.simulation.nccl import Nccl

_NO_DEVICE, _UNKNOWN = 100, 999

_FORWARDING = """
#include <dlfcn.h>
typedef unsigned long long u64;
static int (*hook)(const char*, u64*);
extern "C" void set_hook(int (*given)(const char*, u64*)) { hook = given; }
#define FORWARD(name) \\
extern "C" int name(u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h, u64 i, u64 j) \\
  { u64 all[] = {a, b, c, d, e, f, g, h, i, j}; return hook(#name, all); }
"""
# These take a structure by value, or return no status.
_BY_HAND = {
    Driver: """
struct Handle { char bytes[64]; };
extern "C" int cuIpcOpenMemHandle_v2(u64 pointer, Handle handle, u64 flags)
  { u64 all[10] = {pointer, (u64)&handle, flags}; return hook("cuIpcOpenMemHandle_v2", all); }
extern "C" int cuGetProcAddress_v2(const char* name, void** function, int, u64, int* missing) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  if (missing) *missing = !*function;
  return 0;
}
""",
    Nccl: """
struct Id { char bytes[128]; };
extern "C" int ncclCommInitRankConfig(u64 comm, u64 size, Id id, u64 rank, u64)
  { u64 all[10] = {comm, size, (u64)&id, rank}; return hook("ncclCommInitRankConfig", all); }
extern "C" const char* ncclGetErrorString(int) { return "simulated"; }
FORWARD(ncclBcast) FORWARD(ncclCommCount) FORWARD(ncclCommCuDevice) FORWARD(ncclCommInitAll)
FORWARD(ncclCommInitRank) FORWARD(ncclCommSplit) FORWARD(ncclCommUserRank)
""",
}
_KERNELS = """
#include <bit>
#define __device__
#define __global__
#define __uint_as_float std::bit_cast<float>
#define __float_as_uint std::bit_cast<unsigned>
#define __clzll(x) std::countl_zero((unsigned long long)(x))
struct { unsigned x, y; } blockIdx, threadIdx, gridDim, blockDim{2, 1};
float from_half(unsigned short bits) { return std::bit_cast<_Float16>(bits); }
unsigned short to_half(float value) { return std::bit_cast<unsigned short>((_Float16)value); }
%s
#define RUN(name, Argument) \\
extern "C" void run_##name(unsigned blocks, unsigned rows, Argument* argument) { \\
  gridDim = {blocks, rows}; \\
  for (blockIdx.y = 0; blockIdx.y < rows; blockIdx.y++) \\
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) \\
      for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) name(*argument); }
RUN(copy_segments, Segments) RUN(copy_strided, Strided) RUN(combine, Reduction) RUN(convert, Conversion)
"""

_serving = {}


def _source_of(api, prefix):
    names = [name for name in vars(api) if name.startswith(prefix) and name not in _BY_HAND[api]]
    return _FORWARDING + _BY_HAND[api] + "".join(f"FORWARD({name})\n" for name in names)


@functools.cache
def built():
    """The directory of the libraries, which all test runs of this source share."""
    sources = {
        "libcuda.so.1": _source_of(Driver, "cu"),
        "libnccl.so.2": _source_of(Nccl, "nccl"),
        "kernels.so": _KERNELS % SOURCE.read_text(),
    }
    digest = hashlib.sha256(repr(sources).encode()).hexdigest()[:16]
    directory = Path(__file__).with_name("__pycache__") / digest
    if not directory.exists():
        _skip_if(shutil.which("g++") is None, "the simulated GPU needs g++")
        directory.parent.mkdir(exist_ok=True)
        building = tempfile.mkdtemp(dir=directory.parent)
        for name, source in sources.items():
            options = ["-std=c++20", "-O1", "-ffp-contract=off", "-shared", "-fPIC", f"-Wl,-soname,{name}"]
            command = ["g++", *options, "-xc++", "-", "-o", f"{building}/{name}"]
            subprocess.run(command, input=source, text=True, check=True)
        with contextlib.suppress(OSError):  # another worker was quicker
            os.rename(building, directory)
    return directory


@functools.cache
def kernels():
    return ctypes.CDLL(built() / "kernels.so")


def _skip_if(condition, reason):
    if condition:
        import pytest

        pytest.skip(reason)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
def _hook(name, arguments):
    if (api := _serving.get(name[:2])) is None:
        return _NO_DEVICE
    try:
        function = api.entry_point(name.decode())
        return function(*arguments[: function.__code__.co_argcount - 1]) or 0
    except CudaError as error:
        return error.status
    except Exception:
        api.machine.fault(traceback.format_exc())
        return _UNKNOWN


@functools.cache
def _load():
    # A library that is loaded answers to its name, so nothing finds the real one afterwards.
    for name in ("libcuda.so.1", "libnccl.so.2"):
        ctypes.CDLL(built() / name).set_hook(_hook)
        _skip_if(not hasattr(ctypes.CDLL(name), "set_hook"), f"this process has loaded the real {name}")


@contextlib.contextmanager
def serving(machine):
    _load()
    _cuda.driver.installed.cache_clear()
    _serving.update({b"cu": Driver(machine, kernels()), b"nc": Nccl(machine)})
    try:
        yield
    finally:
        _serving.clear()
