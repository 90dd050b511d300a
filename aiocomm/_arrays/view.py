"""One description of any library's array, and raw access to its memory."""

from __future__ import annotations

import ctypes
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np

from aiocomm._arrays.dtypes import NATIVE, Array, DType, dtype_of

Library: TypeAlias = Literal["numpy", "cupy", "torch", "jax", "buffer", "dlpack"]
Shape: TypeAlias = tuple[int, ...]

ALIGNMENT = 64
CONTIGUOUS_AND_ALIGNED = 0x101  # NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED
WRITEABLE = 0x400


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
    plain = flags & CONTIGUOUS_AND_ALIGNED == CONTIGUOUS_AND_ALIGNED
    if dtype is None:
        dtype = dtype_of(array.dtype)
        if dtype.foreign:
            array = array.view(dtype.storage.newbyteorder(array.dtype.byteorder))
        plain = plain and array.dtype == dtype.storage
    view = View(owner, library, dtype, array.shape, array.size, array.nbytes, array, plain)
    view.readonly = not flags & WRITEABLE
    return view


class Memory(ctypes.c_char * (1 << 56)):  # type: ignore[misc]
    """The memory from an address onwards, as a buffer that keeps its `holder` alive."""

    __slots__ = ("holder",)


#: Indexed by address. It keeps nothing alive, so slice it only while holding the view.
ADDRESS_SPACE = memoryview(Memory.from_address(0)).cast("B")
_WORDS = ADDRESS_SPACE.cast("Q")
# An ndarray's data pointer follows its object header. That is fixed by NumPy's C ABI (PyArray_DATA is
# inlined into every extension), and reading it is ten times faster than `array.ctypes.data`.
_DATA_WORD = object.__basicsize__ // 8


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


def host_address(array: Array) -> int:
    return _WORDS[(id(array) >> 3) + _DATA_WORD]


def address(view: View) -> int:
    """The address of the first element."""
    if not view.pointer and view.host is not None:
        view.pointer = host_address(view.host)
    return view.pointer


def aligned_bytes(nbytes: int) -> Array:
    spare = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -host_address(spare) % ALIGNMENT
    return spare[start : start + nbytes]
