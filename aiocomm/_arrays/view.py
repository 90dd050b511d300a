"""One description of any library's array, and raw access to its memory."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np

from aiocomm._arrays.dtypes import NATIVE, Array, DType, dtype_of

Library: TypeAlias = Literal["numpy", "cupy", "torch", "jax", "buffer", "dlpack"]
Shape: TypeAlias = tuple[int, ...]

ALIGNMENT = 64
_CONTIGUOUS_AND_ALIGNED = 0x101  # NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED
_WRITEABLE = 0x400


# Untracked, so that a tree of thousands of arrays does not set off the garbage collector. The price:
# whatever holds views and is handed to the user must drop them when it is done.
class View(msgspec.Struct, eq=False, gc=False):
    """Where an array's elements are. It keeps that memory alive."""

    owner: Any
    library: Library
    dtype: DType
    shape: Shape
    size: int
    nbytes: int
    #: On the CPU: the same memory and strides as `dtype.storage`, maybe byte-swapped.
    host: Array | None
    #: C-contiguous, aligned, in native byte order and without lazy bits.
    plain: bool
    #: The first element's address. On the CPU it may be 0 for "not looked up": use `address`.
    pointer: int = 0
    device: int | None = None
    #: On a GPU, in bytes.
    strides: Shape = ()
    #: Whatever keeps the memory alive if `owner` lets go of it, where `host` does not.
    export: Any = None
    #: torch's lazy bits: the values are the conjugates or negatives of what memory holds.
    conjugate: bool = False
    negative: bool = False
    immutable: bool = False
    readonly: bool = False
    #: The stream that a foreign GPU array is ready on, if it names one.
    stream: int | None = None
    #: For a new result that is not yet of the caller's kind: turns `owner`, or rows of it, into that.
    convert: Any = None

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


def host_view(owner: object, library: Library, array: Array) -> View:
    """Describe `owner`, whose elements are those of the base-class ndarray `array`."""
    dtype = NATIVE.get(array.dtype)
    flags = array.flags.num
    plain = flags & _CONTIGUOUS_AND_ALIGNED == _CONTIGUOUS_AND_ALIGNED
    if dtype is None:
        dtype = dtype_of(array.dtype)
        if dtype.foreign:
            array = array.view(dtype.storage.newbyteorder(array.dtype.byteorder))
        plain = plain and array.dtype == dtype.storage
    view = View(owner, library, dtype, array.shape, array.size, array.nbytes, array, plain)
    view.readonly = not flags & _WRITEABLE
    return view


class Memory(ctypes.c_char * (1 << 56)):  # type: ignore[misc]
    """The memory from an address onwards, as a buffer that keeps its `holder` alive."""

    __slots__ = ("holder",)


_NO_BYTES: Any = ctypes.c_char * 0


def array_at(pointer: int, shape: Shape, strides: Shape, dtype: np.dtype[Any], holder: object) -> Array:
    """A writable ndarray over memory that `holder` owns."""
    before = -reach(shape, strides, dtype.itemsize)[0]
    memory = Memory.from_address(pointer - before)
    memory.holder = holder
    return np.ndarray(shape, dtype, memory, before, strides)


def reach(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The range of bytes that an array's elements lie in, relative to its first element."""
    low, high = 0, itemsize
    for length, stride in zip(shape, strides, strict=True):
        if length == 0:
            return 0, 0
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


def strides_of(view: View) -> Shape:
    return view.strides if view.host is None else view.host.strides


def host_addresses(arrays: Iterable[Array]) -> Iterator[int]:
    """Of writable, C-contiguous arrays; others raise TypeError. It is five times as fast as `ctypes.data`."""
    return map(ctypes.addressof, map(_NO_BYTES.from_buffer, arrays))


def host_address(array: Array) -> int:
    try:
        return ctypes.addressof(_NO_BYTES.from_buffer(array))
    except (TypeError, ValueError):  # the buffer protocol refuses its layout or its dtype
        return array.ctypes.data


def address(view: View) -> int:
    """The address of the first element."""
    if not view.pointer and view.host is not None:
        view.pointer = host_address(view.host)
    return view.pointer


def aligned_bytes(nbytes: int) -> Array:
    spare = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -host_address(spare) % ALIGNMENT
    return spare[start : start + nbytes]


def by_dtype(views: Sequence[View]) -> dict[DType, Sequence[View]]:
    """The views of each type, in order of first appearance."""
    if len({view.dtype for view in views}) == 1:
        return {views[0].dtype: views}
    groups: dict[DType, list[View]] = {}
    for view in views:
        groups.setdefault(view.dtype, []).append(view)
    return dict(groups)
