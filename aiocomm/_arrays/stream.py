"""The bytes of CPU arrays, end to end, in logical order and native byte order."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy import frombuffer

from aiocomm._arrays.batch import Batch
from aiocomm._arrays.dtypes import UINT8, Array
from aiocomm._arrays.strided import pack, unpack
from aiocomm._arrays.table import Table
from aiocomm._arrays.view import View

#: An array of this many bytes gets pieces of its own, so it is never packed with its neighbours.
LARGE = 64 * 1024
#: A piece spans at most this many arrays, which bounds the time to pack it.
MAX_ARRAYS = 1024

_BYTE = UINT8.storage
_NO_BYTES = np.empty(0, _BYTE)


class Stream(msgspec.Struct, eq=False):
    """Offsets are in bytes. This class serves one plain array; its subclasses serve the rest."""

    nbytes: int
    _itemsize: int
    _bytes: Any

    def read(self, lo: int, hi: int) -> Array:
        """These bytes: a view if they lie together, else a fresh copy."""
        return self._bytes[lo:hi]  # type: ignore[no-any-return]

    def window(self, lo: int, hi: int) -> Array | None:
        """A view to write these bytes through, if they lie together."""
        return self._bytes[lo:hi]  # type: ignore[no-any-return]

    def write(self, lo: int, hi: int, data: Array) -> None:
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

    def __getitem__(self, span: slice) -> Array:
        """The first piece of these bytes, which may be fewer than all."""
        lo, hi = span.start, span.stop
        return self.read(lo, self.cut(lo, hi - lo)) if lo < hi else _NO_BYTES

    def __setitem__(self, span: slice, data: Array) -> None:
        if len(data):
            self.write(span.start, span.stop, data)


#: Bytes to slice with both bounds, and to count with `nbytes`.
Bytes: TypeAlias = Array | Stream


class _Strided(Stream):
    _view: View

    def _whole_elements(self, lo: int, hi: int) -> tuple[int, Array]:
        """The index of the first element that the range touches, and all that it touches, packed."""
        start, stop = lo // self._itemsize, -(-hi // self._itemsize)
        packed = np.empty((stop - start) * self._itemsize, _BYTE)
        pack(self._view, start, packed)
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
        unpack(self._view, start, data)


class _Joined(Stream):
    _views: Sequence[View]
    #: Where each array starts, and where the last one ends.
    _starts: Sequence[int]
    #: The indices of the large arrays.
    _large: list[int]
    _batch: Batch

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
        self._batch.pack(slice(first + 1, last), packed[head:tail])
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
        self._batch.unpack(slice(first + 1, last), data[head:tail])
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
        return _Strided(view.nbytes, view.dtype.itemsize, None, view)
    filled = views.filled() if isinstance(views, Table) else [view for view in views if view.nbytes]
    if not filled:
        return Stream(0, 1, _NO_BYTES)
    batch = Batch(filled)
    starts = np.zeros(len(filled) + 1, np.intp)
    batch.sizes.cumsum(out=starts[1:])
    large = (batch.sizes >= LARGE).nonzero()[0].tolist()
    return _Joined(starts.item(-1), 1, None, filled, starts.data, large, batch)
