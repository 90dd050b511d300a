"""Copies a range of an array's elements, in logical order, to or from packed bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from aiocomm.arrays.dtypes import BFLOAT16, Array
from aiocomm.arrays.view import View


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
        part[...] = box
    if view.conjugate or view.negative:
        _toggle_lazy_bits(view, packed)


def unpack(view: View, start: int, packed: Array) -> None:
    """Store the whole elements in the bytes `packed`, from element `start` on."""
    if view.conjugate or view.negative:
        packed = packed.copy()
        _toggle_lazy_bits(view, packed)
    for box, part in _pairs(view, start, packed):
        box[...] = part
