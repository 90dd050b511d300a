"""Loads and launches kernels.cu."""

from __future__ import annotations

import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from _cuda import compiler, driver, libraries

#: Limits of one launch, whose arguments must fit in 4 KiB.
MAX_SEGMENTS = 128
MAX_SOURCES = 256

_DTYPES = (
    *("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
_OPS = ("sum", "prod", "min", "max", "band", "bor", "bxor")
_NAMES = ("copy_segments", "copy_strided", "combine", "convert")
_THREADS = 256
_MAX_BLOCKS = 4096


class Strided(NamedTuple):
    """An array's layout. `flip` is XORed into each element, read as a little-endian integer."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    flip: int = 0

    def axes(self) -> list[tuple[int, int]]:
        """(length, stride), innermost first, merged where possible: each costs a division."""
        axes: list[tuple[int, int]] = []
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = (axes[-1][0] * length, axes[-1][1])
            elif length != 1:
                axes.append((length, stride))
        return axes


class Kernels:
    """Launches on any stream. `launch` takes a kernel's name, its grid, its argument and the stream."""

    def __init__(self, launch: Callable[[str, int, int, ctypes.Array[ctypes.c_char], int], None]) -> None:
        self._launch = launch

    def copy_segments(self, segments: Sequence[tuple[int, int, int]], stream: int) -> None:
        """Copy each (target, source, nbytes)."""
        longest = max(nbytes for _, _, nbytes in segments)
        self._run("copy_segments", longest // 128, len(segments), [*itertools.chain(*segments)], stream)

    def copy_strided(
        self, array: Strided, start: int, nbytes: int, packed: int, unpack: bool, stream: int
    ) -> None:
        """Copy the array's bytes from `start`, in logical order, to `packed`, or back if `unpack`."""
        axes = array.axes()
        word = math.gcd(8, array.itemsize, array.pointer, start, nbytes, packed, *(step for _, step in axes))
        fields = [packed, array.pointer, start, nbytes, array.itemsize, word, unpack, len(axes)]
        fields += [array.flip, array.flip >> 64, *itertools.chain(*axes)]
        self._run("copy_strided", nbytes // word, 1, [field % 2**64 for field in fields], stream)

    def combine(
        self, target: int, sources: Sequence[int], count: int, dtype: str, op: str, divisor: int, stream: int
    ) -> None:
        """Reduce the sources in order, then divide. A `range` of sources may be of any length."""
        step, listed = (sources.step, sources[:1]) if isinstance(sources, range) else (0, sources)
        fields = [target, count, _DTYPES.index(dtype), _OPS.index(op), divisor, len(sources), step, *listed]
        self._run("combine", count, 1, fields, stream)

    def convert(
        self, target: int, source: int, count: int, dtype: str, widen: bool, divisor: int, stream: int
    ) -> None:
        """Half precision to float32, or else back. Widening, adding and narrowing divides by `divisor`."""
        self._run("convert", count, 1, [target, source, count, dtype == "bfloat16", widen, divisor], stream)

    def _run(self, name: str, threads: int, rows: int, fields: list[int], stream: int) -> None:
        argument = ctypes.create_string_buffer(4096)
        struct.pack_into(f"{len(fields)}Q", argument, 0, *fields)
        self._launch(name, min(threads // _THREADS + 1, _MAX_BLOCKS), rows, argument, stream)


def load_kernels(device: int) -> Kernels:
    major, minor = (
        driver.fetch(ctypes.c_int, "cuDeviceGetAttribute", attribute, device)
        for attribute in (driver.COMPUTE_CAPABILITY_MAJOR, driver.COMPUTE_CAPABILITY_MINOR)
    )
    binding = libraries.cupy_driver()
    module = binding.moduleLoadData(compiler.compiled(major * 10 + minor))
    # All at once: CUDA loads a function lazily, and may wait for running kernels when it does.
    functions = {name: binding.moduleGetFunction(module, name) for name in _NAMES}

    def launch(name: str, blocks: int, rows: int, argument: ctypes.Array[ctypes.c_char], stream: int) -> None:
        arguments = ctypes.c_void_p(ctypes.addressof(argument))
        binding.launchKernel(
            functions[name], blocks, rows, 1, _THREADS, 1, 1, 0, stream, ctypes.addressof(arguments), 0
        )

    return Kernels(launch)
