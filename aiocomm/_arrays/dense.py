"""The quick look at an array that a repeated call needs: is it one plain, writable block on the host?

Anything unusual gives None, and `view_of` then accepts it or says what is wrong with it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from aiocomm._arrays.dtypes import Array
from aiocomm._arrays.view import Memory, Shape, View

#: A larger result is worth `new_like`'s care over its pages.
_SMALL_BYTES = 1 << 20

#: By the array's type: given one, and whether it will be written, its memory as a NumPy array.
READERS: dict[type, Callable[[Any, bool], Array | None]] = {}

_storage_dtypes: dict[object, np.dtype[Any]] = {}
_memory_at = Memory.from_address


def learn(view: View) -> bool:
    """Have `READERS` know arrays of this one's type and dtype, if it can."""
    if not view.plain or view.host is None or view.dtype.category == "opaque":
        return False
    if view.owner is view.host:
        READERS[ndarray] = _read_numpy
    elif view.library == "torch" and view.dtype.category != "complex":  # which has another lazy bit
        READERS[type(view.owner)] = _read_tensor
        _storage_dtypes[view.owner.dtype] = view.dtype.storage
    else:
        return False
    return True


def empty_like(x: Any, host: Array, shape: Shape) -> Any:
    if x is host:
        return np.empty(shape, x.dtype)
    if host.nbytes < _SMALL_BYTES:
        return sys.modules["torch"].empty(shape, dtype=x.dtype, device="cpu")
    return None


def _read_numpy(x: Array, written: bool) -> Array | None:
    return x if x.flags.carray else None


def _read_tensor(x: Any, written: bool) -> Array | None:
    try:
        dtype, storage, pointer = _storage_dtypes[x.dtype], x.untyped_storage(), x.data_ptr()
        if not (x.is_cpu and x.is_contiguous() and pointer and storage.nbytes()):
            return None
        if x.grad_fn is not None or x.is_neg() or pointer % dtype.itemsize:
            return None
        memory = _memory_at(pointer)
        memory.holder = storage
        host: Array = ndarray((*x.shape,), dtype, memory)  # a plain tuple is read twice as fast
    except (KeyError, RuntimeError):
        return None
    if written:
        sys.modules["torch"].autograd.graph.increment_version((x,))
    return host
