"""Makes arrays for results, and hands them over as the caller's kind."""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import importlib
import itertools
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiocomm._arrays import device as gpu
from aiocomm._arrays.describe import mark_written, tensor_view, view_of
from aiocomm._arrays.dtypes import Array, numpy_dtype
from aiocomm._arrays.view import View, aligned_bytes

_HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None)


def new_bytes(nbytes: int, place: gpu.Place | None) -> View:
    """Uninitialised uint8 memory, aligned to 64 bytes: on a GPU, or with None on the host."""
    if place is None:
        return view_of(aligned_bytes(nbytes))
    return gpu.allocate_bytes(nbytes, place)


def new_like(view: View, shape: Sequence[int], place: gpu.Place | None = None) -> View:
    """An uninitialised, plain array on `view`'s device. `finish` gives it as the caller's kind.

    `place` is the caller's, if this is after the call.
    """
    library, owner, dtype = view.library, view.owner, view.dtype
    if library == "torch":
        if place is not None:
            return gpu.allocate_tensor(sys.modules["torch"], tuple(shape), dtype, owner.dtype, place)
        result = tensor_view(sys.modules["torch"].empty(shape, dtype=owner.dtype, device=owner.device))
        if result.device is None and result.nbytes >= 2 * _HUGE_PAGE:
            _ask_for_huge_pages(result.pointer, result.nbytes)
        return result
    if library == "numpy" and view.convert is None:
        return view_of(np.empty(shape, numpy_dtype(dtype)))
    shape = tuple(shape)
    if view.device is None:
        memory = aligned_bytes(math.prod(shape) * dtype.itemsize)  # JAX copies what is less aligned
        result = view_of(np.ndarray(shape, numpy_dtype(dtype), memory))
    elif view.immutable:
        result = gpu.allocate(shape, dtype.storage, gpu.Place(view.device))
        result.dtype = dtype
    else:
        result = gpu.allocate(shape, numpy_dtype(dtype), place or gpu.cupy_place(view.device))
    result.convert = view.convert or _converter(view, result.stream)
    return result


def _ask_for_huge_pages(pointer: int, nbytes: int) -> None:
    """As NumPy does. Faulting in small pages takes four times as long as the transfer that fills them."""
    skip = -pointer % mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(pointer + skip), ctypes.c_size_t(nbytes - skip), mmap.MADV_HUGEPAGE)


def _converter(view: View, stream: int | None) -> Callable[[Any], object] | None:
    owner = view.owner
    if view.library == "jax":
        (place,) = owner.devices()
        return functools.partial(to_jax, dtype=owner.dtype, place=place, stream=stream)
    if view.library == "dlpack" and hasattr(owner, "__array_namespace__"):
        return owner.__array_namespace__().from_dlpack  # type: ignore[no-any-return]
    if isinstance(owner, memoryview):
        return memoryview
    if isinstance(owner, array.array):
        return functools.partial(_to_sequence, functools.partial(to_typed_array, owner.typecode))
    if isinstance(owner, (bytes, bytearray)):
        return functools.partial(_to_sequence, bytes if isinstance(owner, bytes) else bytearray)
    return None


def _to_sequence(make: Callable[[Any], object], result: Array) -> object:
    """Python's own buffers have one axis, so a result with more stays a NumPy array."""
    return make(result.view(np.uint8).data) if result.ndim == 1 else result


def to_typed_array(typecode: str, data: memoryview) -> array.array[Any]:
    result: array.array[Any] = array.array(typecode)
    result.frombytes(data)
    return result


def to_jax(result: Any, dtype: np.dtype[Any], place: object = None, stream: int | None = None) -> object:
    """A JAX array with the bits of a NumPy array, or of a CuPy array that was allocated on `stream`."""
    jax = importlib.import_module("jax")
    # JAX would silently narrow 64-bit types unless they are switched on.
    narrows = jax.dtypes.canonicalize_dtype(dtype) != dtype
    with jax.enable_x64(True) if narrows else contextlib.nullcontext():
        if isinstance(result, np.ndarray):
            return jax.device_put(result, place or jax.local_devices(backend="cpu")[0], may_alias=True)
        return gpu.to_jax(jax, result, dtype, stream)


def finish(view: View) -> Any:
    """The array that the caller gets, once `view` has been written."""
    if view.library == "torch":
        mark_written(view.owner)
    elif view.convert is not None:
        return view.convert(view.owner)
    return view.owner


def split_rows(view: View, rows: Sequence[int]) -> list[Any]:
    """Finish a view from `new_like` as consecutive slices of its first axis."""
    bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
    parts = [view.owner[start:stop] for start, stop in bounds]
    return parts if view.convert is None else [view.convert(part) for part in parts]
