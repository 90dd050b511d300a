"""What the kernels of `_cuda` must compute, in NumPy."""

import functools

import ml_dtypes
import numpy as np

from aiocomm.testing.samples import UFUNCS


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class Kernels:
    """They work at once, on addresses within one array."""

    def __init__(self, memory):
        self._bytes = memory.reshape(-1).view(np.uint8)

    def _memory(self, pointer, nbytes):
        return self._bytes[pointer - self._bytes.ctypes.data :][:nbytes]

    def copy_segments(self, segments, stream):
        for target, source, nbytes in segments:
            self._memory(target, nbytes)[:] = self._memory(source, nbytes)

    def copy_strided(self, array, start, nbytes, packed, unpack, stream):
        shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
        scattered = np.ndarray(
            shape, np.uint8, self._bytes, array.pointer - self._bytes.ctypes.data, strides
        ).flat
        pattern = np.frombuffer(array.flip.to_bytes(array.itemsize, "little"), np.uint8)
        flips = pattern[np.arange(start, start + nbytes) % array.itemsize]
        if unpack:
            scattered[start : start + nbytes] = self._memory(packed, nbytes) ^ flips
        else:
            self._memory(packed, nbytes)[:] = scattered[start : start + nbytes] ^ flips

    @np.errstate(all="ignore")
    def combine(self, target, sources, count, dtype, op, divisor, stream):
        stored = numpy_dtype(dtype)
        wide = np.float32 if dtype in ("float16", "bfloat16") else stored
        arrays = (self._memory(at, count * stored.itemsize).view(stored).astype(wide) for at in sources)
        scale = 0.5 ** (divisor - 1).bit_length() if dtype == "bfloat16" else 1
        result = functools.reduce(UFUNCS[op], (each * scale if scale != 1 else each for each in arrays))
        if divisor != 1:
            result /= divisor * scale
        self._memory(target, count * stored.itemsize).view(stored)[:] = result
