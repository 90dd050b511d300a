"""The quick look at an array that a repeated call needs: is it still one plain block on the host?

Anything unusual gives None, and `view_of` then accepts it or says what is wrong with it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy import frombuffer, ndarray

from aiocomm._arrays.dtypes import UINT8, Array
from aiocomm._arrays.view import Memory, View

#: Gives the memory of an array that has a known type, dtype and shape.
Reader: TypeAlias = Callable[[Any], Array | None]

#: A larger tensor is worth `new_like`'s care over its pages.
_SMALL_BYTES = 2 << 20
_BYTE = UINT8.storage
_memory_at = Memory.from_address


def reader_for(view: View, *, written: bool, as_bytes: bool = True) -> Reader | None:
    """For later arrays like this one, if there can be one."""
    if not view.plain or view.host is None or view.dtype.category == "opaque":
        return None
    if view.owner is view.host:
        return _numpy_bytes if as_bytes else _numpy_elements
    if view.library == "torch" and view.dtype.category != "complex":  # which has another lazy bit
        return _tensor_reader(view, written, as_bytes)
    return None


def maker_for(view: View) -> Callable[[], tuple[Any, Array | None]] | None:
    """What makes a new array like this one, which has a reader, and gives it with its bytes."""
    shape, dtype, nbytes = view.shape, view.owner.dtype, view.nbytes
    if view.library == "numpy":
        return lambda: (made := np.empty(shape, dtype), frombuffer(made, _BYTE))
    if not 0 < nbytes <= _SMALL_BYTES:
        return None
    torch = sys.modules["torch"]
    model = torch.empty(0, dtype=dtype, device="cpu")

    def make() -> tuple[Any, Array | None]:
        if type(made := model.new_empty(shape)) is not torch.Tensor:  # under a mode that fakes them
            return made, None
        memory = _memory_at(made.data_ptr())
        memory.holder = made.untyped_storage()
        return made, ndarray(nbytes, _BYTE, memory)

    return make


def _numpy_elements(x: Array) -> Array | None:
    return x if x.flags.carray else None


def _numpy_bytes(x: Array) -> Array | None:
    return frombuffer(x, _BYTE) if x.flags.carray else None


def _tensor_reader(view: View, written: bool, as_bytes: bool) -> Reader:
    itemsize, nbytes = view.dtype.itemsize, view.nbytes
    shape, dtype = (nbytes, _BYTE) if as_bytes else (view.shape, view.dtype.storage)
    mark_written = sys.modules["torch"].autograd.graph.increment_version

    def read(x: Any) -> Array | None:
        storage, pointer = x.untyped_storage(), x.data_ptr()
        if not (x.is_cpu and x.is_contiguous() and pointer and storage.nbytes()):
            return None
        if x.grad_fn is not None or x.is_neg() or pointer % itemsize:
            return None
        if written:
            mark_written((x,))
        memory = _memory_at(pointer)
        memory.holder = storage
        return ndarray(shape, dtype, memory)

    return read
