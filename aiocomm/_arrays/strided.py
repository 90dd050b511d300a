"""Copies a range of an array's elements, in logical order, to or from packed bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiocomm._arrays.dtypes import BFLOAT16, Array
from aiocomm._arrays.view import View

_SHORT_AXIS = 4
_CACHE_LINE = 64
_ALIASING_STRIDE = 2048


def _boxes(array: Array, start: int, stop: int) -> Iterator[Array]:
    """The elements from `start` to `stop` as consecutive sub-arrays: at most two for each axis."""
    if stop - start == array.size:
        yield array
        return
    row = math.prod(array.shape[1:])
    first, head = divmod(start, row)
    last, tail = divmod(stop, row)
    if first == last:
        yield from _boxes(array[first], head, tail)
        return
    if head:
        yield from _boxes(array[first], head, row)
        first += 1
    if first < last:
        yield array[first:last]
    if tail:
        yield from _boxes(array[last], 0, tail)


def _pairs(view: View, start: int, packed: Array) -> Iterator[tuple[Array, Array]]:
    """Each box of the array from element `start`, with its part of `packed` in the same shape."""
    assert view.host is not None
    offset = 0
    for box in _boxes(view.host, start, start + len(packed) // view.dtype.itemsize):
        yield box, np.ndarray(box.shape, view.dtype.storage, packed, offset)
        offset += box.nbytes


def _thrashes(box: Array) -> bool:
    """Whether reading in logical order would evict each cache line before the rest of it is used.

    That befalls a transposed matrix whose rows are a power of two apart. Reading it in memory order
    first, and transposing the compact copy, is several times faster.
    """
    if box.ndim < 2 or box.strides[-1] == 0 or box.strides[-1] % _ALIASING_STRIDE:
        return False
    return box.shape[-1] > _SHORT_AXIS and min(map(abs, box.strides)) < _CACHE_LINE


def _copy(target: Array, source: Array) -> None:
    rows, columns = (0, 0, *target.shape)[-2:]
    if rows > 64 and columns <= _SHORT_AXIS and target.size > 1024 and target.strides[-1] == target.itemsize:
        # NumPy would start an inner loop for every few elements.
        for column in range(columns):
            target[..., column] = source[..., column]
    else:
        target[...] = source


def _toggle_lazy_bits(view: View, packed: Array) -> None:
    values = packed.view(view.dtype.storage)
    if view.conjugate:
        np.conjugate(values, values)
    if view.negative and view.dtype is BFLOAT16:
        values ^= 0x8000
    elif view.negative:
        np.negative(values, values)


def pack(view: View, start: int, packed: Array) -> None:
    """Fill the bytes `packed` with whole elements, from element `start` on."""
    for box, part in _pairs(view, start, packed):
        _copy(part, box.copy("K") if _thrashes(box) else box)
    if view.conjugate or view.negative:
        _toggle_lazy_bits(view, packed)


def unpack(view: View, start: int, packed: Array) -> None:
    """Store the whole elements in the bytes `packed`, from element `start` on."""
    if view.conjugate or view.negative:
        packed = packed.copy()
        _toggle_lazy_bits(view, packed)
    for box, part in _pairs(view, start, packed):
        _copy(box, part)


def _is_direct(view: View, host: Any) -> bool:
    return host.dtype == view.dtype.storage and not (view.conjugate or view.negative)


def pack_all(view: View) -> bytes | memoryview:
    """All of a small array's bytes, with little overhead."""
    host: Any = view.host
    if _is_direct(view, host):
        return host.tobytes()  # type: ignore[no-any-return]
    packed = np.empty(view.nbytes, np.uint8)
    pack(view, 0, packed)
    return packed.data


def unpack_all(view: View, packed: Array) -> None:
    host: Any = view.host
    if _is_direct(view, host):
        host[...] = np.ndarray(view.shape, host.dtype, packed)
    else:
        unpack(view, 0, packed)
