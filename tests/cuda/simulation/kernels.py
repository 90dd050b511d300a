"""What the kernels of `_cuda` compute, in NumPy."""

import functools

import ml_dtypes
import numpy as np

import _cuda
from aiocomm.testing.samples import UFUNCS


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class Kernels:
    def __init__(self, machine, device):
        self._memory, self._device = machine.memory, device

    def copy_segments(self, segments, stream):
        assert 0 < len(segments) <= _cuda.MAX_SEGMENTS
        segments = list(segments)

        def kernel():
            for target, source, nbytes in segments:
                self._memory(target, nbytes)[:] = self._memory(source, nbytes)

        self._device.stream_at(stream).launch(kernel)

    def copy_strided(self, array, start, nbytes, packed, unpack, stream):
        def kernel():
            reaches = [
                (length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)
            ]
            below, above = -sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
            extent = self._memory(array.pointer - below, below + above + array.itemsize)
            shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
            scattered = np.ndarray(shape, np.uint8, extent, below, strides).flat
            pattern = np.frombuffer(array.flip.to_bytes(array.itemsize, "little"), np.uint8)
            flips = pattern[np.arange(start, start + nbytes) % array.itemsize] if array.flip else 0
            if unpack:
                scattered[start : start + nbytes] = self._memory(packed, nbytes) ^ flips
            else:
                self._memory(packed, nbytes)[:] = scattered[start : start + nbytes] ^ flips

        self._device.stream_at(stream).launch(kernel)

    def combine(self, target, sources, count, dtype, op, divisor, stream):
        assert isinstance(sources, range) or len(sources) <= _cuda.MAX_SOURCES
        stored = numpy_dtype(dtype)
        assert not any(pointer % stored.alignment for pointer in (target, *sources))
        wide = np.float32 if dtype in ("float16", "bfloat16") else stored

        @np.errstate(all="ignore")
        def kernel():
            arrays = (self._memory(at, count * stored.itemsize).view(stored).astype(wide) for at in sources)
            scale = 0.5 ** (divisor - 1).bit_length() if dtype == "bfloat16" else 1
            result = functools.reduce(UFUNCS[op], (each * scale if scale != 1 else each for each in arrays))
            if divisor != 1:
                result /= divisor * scale
            self._memory(target, count * stored.itemsize).view(stored)[:] = result

        self._device.stream_at(stream).launch(kernel)
