"""The bytes of CPU arrays, end to end, in logical order and native byte order."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, compress
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy import frombuffer

from aiocomm._arrays.dtypes import BFLOAT16, UINT8, Array
from aiocomm._arrays.view import Memory, View, address

#: An array of this many bytes gets pieces of its own, so it is never packed with its neighbours.
LARGE = 64 * 1024
#: A piece spans at most this many arrays, which bounds the time to pack it.
MAX_ARRAYS = 1024

_BYTE = UINT8.storage
_NO_BYTES = np.empty(0, _BYTE)
_SHORT_AXIS = 4
_CACHE_LINE = 64
_ALIASING_STRIDE = 2048


class Stream(msgspec.Struct, eq=False):
    """Offsets are in bytes. This class serves one plain array; its subclasses serve the rest."""

    nbytes: int
    _itemsize: int
    _bytes: Any

    def read(self, lo: int, hi: int) -> Array:
        """The bytes from `lo` to `hi`: a view if they lie together, else a fresh copy."""
        return self._bytes[lo:hi]  # type: ignore[no-any-return]

    def window(self, lo: int, hi: int) -> Array | None:
        """A view to write the bytes from `lo` to `hi` through, if they lie together."""
        return self._bytes[lo:hi]  # type: ignore[no-any-return]

    def write(self, lo: int, hi: int, data: Array) -> None:
        """Store `data` as the bytes from `lo` to `hi`."""
        self._bytes[lo:hi] = data

    def cut(self, lo: int, limit: int) -> int:
        """Where the piece that starts at `lo` ends, whatever the arrays' layout.

        That is an element boundary, unless one element is longer than `limit`.
        """
        hi = lo + limit
        if hi >= self.nbytes:
            return self.nbytes
        boundary = hi - hi % self._itemsize
        return boundary if boundary > lo else hi

    def arrays(self) -> Iterator[Array]:
        """The memory that it stands for."""
        yield self._bytes

    def starts(self, lo: int, hi: int) -> Sequence[int]:
        """Where arrays begin, strictly between `lo` and `hi`."""
        return ()

    def __getitem__(self, span: slice) -> Array:
        """The first piece of these bytes, which may be fewer than all."""
        lo, hi = span.start, span.stop
        return self.read(lo, self.cut(lo, hi - lo)) if lo < hi else _NO_BYTES

    def __setitem__(self, span: slice, data: Array) -> None:
        if len(data):
            self.write(span.start, span.stop, data)


#: Bytes to slice with both bounds, and to count with `nbytes`.
Bytes: TypeAlias = Array | Stream


class _StridedStream(Stream):
    _view: View

    def arrays(self) -> Iterator[Array]:
        yield self._view.host  # type: ignore[misc]

    def _whole_elements(self, lo: int, hi: int) -> tuple[int, Array]:
        """The index of the first element that the range touches, and all that it touches, packed."""
        start, stop = lo // self._itemsize, -(-hi // self._itemsize)
        packed = np.empty((stop - start) * self._itemsize, _BYTE)
        _pack(self._view, start, packed)
        return start, packed

    def read(self, lo: int, hi: int) -> Array:
        if lo == hi:
            return np.empty(0, _BYTE)
        skip = lo % self._itemsize
        return self._whole_elements(lo, hi)[1][skip : skip + hi - lo]

    def window(self, lo: int, hi: int) -> None:
        return None

    def write(self, lo: int, hi: int, data: Array) -> None:
        if lo == hi:
            return
        start, skip = divmod(lo, self._itemsize)
        if skip or hi % self._itemsize:
            _, packed = self._whole_elements(lo, hi)
            packed[skip : skip + hi - lo] = data
            data = packed
        _unpack(self._view, start, data)


class _JoinedStream(Stream):
    _views: Sequence[View]
    #: Where each array starts, and where the last one ends.
    _starts: Sequence[int]
    #: The indices of the large arrays.
    _large: list[int]

    def arrays(self) -> Iterator[Array]:
        return (view.host for view in self._views)  # type: ignore[misc]

    def starts(self, lo: int, hi: int) -> Sequence[int]:
        return self._starts[bisect_right(self._starts, lo) : bisect_left(self._starts, hi)]

    def _locate(self, lo: int, hi: int) -> tuple[int, int]:
        """The indices of the first and last arrays that a range touches."""
        first = min(bisect_right(self._starts, lo), len(self._views)) - 1
        return first, max(first, bisect_left(self._starts, hi) - 1)

    def _part(self, index: int) -> Stream:
        return stream_of((self._views[index],))

    def read(self, lo: int, hi: int) -> Array:
        first, last = self._locate(lo, hi)
        start = self._starts[first]
        if first == last:
            return self._part(first).read(lo - start, hi - start)
        head, tail = self._starts[first + 1] - lo, self._starts[last] - lo
        packed = np.empty(hi - lo, _BYTE)
        packed[:head] = self._part(first).read(lo - start, self._starts[first + 1] - start)
        _pack_each(self._views[first + 1 : last], packed[head:tail])
        packed[tail:] = self._part(last).read(0, hi - lo - tail)
        return packed

    def window(self, lo: int, hi: int) -> Array | None:
        first, last = self._locate(lo, hi)
        start = self._starts[first]
        return self._part(first).window(lo - start, hi - start) if first == last else None

    def write(self, lo: int, hi: int, data: Array) -> None:
        first, last = self._locate(lo, hi)
        start = self._starts[first]
        if first == last:
            self._part(first).write(lo - start, hi - start, data)
            return
        head, tail = self._starts[first + 1] - lo, self._starts[last] - lo
        self._part(first).write(lo - start, self._starts[first + 1] - start, data[:head])
        _unpack_each(self._views[first + 1 : last], data[head:tail])
        self._part(last).write(0, hi - lo - tail, data[tail:])

    def cut(self, lo: int, limit: int) -> int:
        if lo >= self.nbytes:
            return self.nbytes
        first = bisect_right(self._starts, lo) - 1
        stop = min(first + MAX_ARRAYS, len(self._views))
        upcoming = bisect_left(self._large, first)
        if upcoming < len(self._large):
            stop = min(stop, max(self._large[upcoming], first + 1))
        hi = lo + limit
        if self._starts[stop] <= hi:
            return self._starts[stop]
        last = bisect_right(self._starts, hi) - 1
        boundary = hi - (hi - self._starts[last]) % self._views[last].dtype.itemsize
        return boundary if boundary > lo else hi


def bytes_of(views: Sequence[View]) -> Bytes:
    """Like `stream_of`, but one plain array gives its bare bytes, which slice without running Python."""
    if len(views) == 1 and (view := views[0]).plain:
        return frombuffer(view.host, _BYTE)  # type: ignore[arg-type]
    return stream_of(views) if views else _NO_BYTES


def stream_of(views: Sequence[View]) -> Stream:
    """The stream of CPU views."""
    if len(views) == 1:
        view: Any = views[0]
        if view.plain:
            return Stream(view.nbytes, view.dtype.itemsize, frombuffer(view.host, _BYTE))
        return _StridedStream(view.nbytes, view.dtype.itemsize, None, view)
    sizes = [view.nbytes for view in views]
    if not all(sizes):
        views, sizes = list(compress(views, sizes)), list(filter(None, sizes))
    if not sizes:
        return Stream(0, 1, _NO_BYTES)
    starts = list(accumulate(sizes, initial=0))
    large = [index for index, size in enumerate(sizes) if size >= LARGE]
    return _JoinedStream(starts[-1], 1, None, views, starts, large)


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


def _pack(view: View, start: int, packed: Array) -> None:
    """Fill the bytes `packed` with whole elements, from element `start` on."""
    for box, part in _pairs(view, start, packed):
        _copy(part, box.copy("K") if _thrashes(box) else box)
    if view.conjugate or view.negative:
        _toggle_lazy_bits(view, packed)


def _unpack(view: View, start: int, packed: Array) -> None:
    """Store the whole elements in the bytes `packed`, from element `start` on."""
    if view.conjugate or view.negative:
        packed = packed.copy()
        _toggle_lazy_bits(view, packed)
    for box, part in _pairs(view, start, packed):
        _copy(box, part)


def _is_direct(view: View, host: Any) -> bool:
    return host.dtype == view.dtype.storage and not (view.conjugate or view.negative)


def _pack_whole(view: View) -> bytes | memoryview:
    """All of a small array's bytes, with little overhead."""
    host: Any = view.host
    if _is_direct(view, host):
        return host.tobytes()  # type: ignore[no-any-return]
    packed = np.empty(view.nbytes, np.uint8)
    _pack(view, 0, packed)
    return packed.data


def _unpack_whole(view: View, packed: Array) -> None:
    host: Any = view.host
    if _is_direct(view, host):
        host[...] = np.ndarray(view.shape, host.dtype, packed)
    else:
        _unpack(view, 0, packed)


def _pack_each(views: Sequence[View], packed: Array) -> None:
    memory, target, offset = _memory_by_address(), packed.data, 0
    for view in views:
        end = offset + view.nbytes
        if not view.plain:
            target[offset:end] = _pack_whole(view)
        else:
            pointer = view.pointer or address(view)
            target[offset:end] = memory[pointer : pointer + view.nbytes]
        offset = end


def _unpack_each(views: Sequence[View], packed: Array) -> None:
    memory, source, offset = _memory_by_address(), packed.data, 0
    for view in views:
        end = offset + view.nbytes
        if not view.plain:
            _unpack_whole(view, packed[offset:end])
        else:
            pointer = view.pointer or address(view)
            memory[pointer : pointer + view.nbytes] = source[offset:end]
        offset = end


def _memory_by_address() -> memoryview:
    """To slice at the addresses of live views only. An ndarray for each would take five times as long."""
    return memoryview(Memory.from_address(0)).cast("B")
