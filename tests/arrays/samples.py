"""Arrays whose elements all differ, in every layout."""

import numpy as np

from aiocomm._arrays import decode_steps, stream_of, view_of
from aiocomm._publishing.background import run_steps


def varied(shape, dtype="f4", seed=0):
    dtype = np.dtype(dtype)
    values = np.random.default_rng(seed).uniform(0, 120, (2, *shape))
    if dtype.kind == "c":
        return np.array(values[0] + 1j * values[1], dtype)
    return np.array(values[0] > 60 if dtype.kind == "b" else values[0]).astype(dtype)


def scrambled(array, rng):
    """An equal, writable array with random strides, alignment and byte order."""
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, -1, 2, -3], array.ndim)
    shape = [array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    dtype = array.dtype.newbyteorder() if rng.random() < 0.25 else array.dtype
    memory = np.zeros(int(np.prod(shape)) * dtype.itemsize + 1, np.uint8)
    whole = np.ndarray(shape, dtype, memory, int(rng.random() < 0.25))
    result = whole[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    result[...] = array
    return result


def decode_object(*args):
    return run_steps(decode_steps(*args))


def bytes_of(*arrays):
    stream = stream_of([view_of(array) for array in arrays])
    return stream.read(0, stream.nbytes).tobytes()


def fill(view, data):
    stream_of([view]).write(0, view.nbytes, np.frombuffer(data, np.uint8))


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()
