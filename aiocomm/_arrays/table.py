"""Many plain CPU arrays, described in columns.

A `View` for each of 10,000 arrays would hold the loop for 5 to 10 ms. Columns are filled and checked
by NumPy, and a view is made only for an array that is asked for.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from aiocomm._arrays.dtypes import NATIVE, Array, DType
from aiocomm._arrays.overlap import lie_apart
from aiocomm._arrays.view import (
    ADDRESS_SPACE,
    CONTIGUOUS_AND_ALIGNED,
    WRITEABLE,
    Library,
    View,
    array_at,
    dense_strides,
)

_CARRAY = CONTIGUOUS_AND_ALIGNED | WRITEABLE
# What follows an ndarray's object header. NumPy's C ABI fixes it: extensions inline the accessors.
_FIELDS = np.dtype(
    {
        "names": ["data", "ndim", "dimensions", "strides", "base", "descr", "flags"],
        "formats": [np.intp, np.intc, np.intp, np.intp, np.intp, np.intp, np.intc],
    },
    align=True,
)


def _at_every_word(dtype: np.dtype[Any], skip: int) -> Array:
    """Element `address // 8` is what lies `skip` bytes after `address`."""
    return np.ndarray(len(ADDRESS_SPACE) // 16, dtype, ADDRESS_SPACE[skip:], 0, (8,))


_HEADERS = _at_every_word(np.dtype(f"V{_FIELDS.itemsize}"), object.__basicsize__)
_NEXT_WORDS = _at_every_word(np.dtype(np.intp), 8)


class _Row(View, eq=False, gc=False):
    """Streams reach it by address, so its ndarray is seldom needed."""

    @property  # type: ignore[misc]
    def host(self) -> Array:  # type: ignore[override]
        strides = dense_strides(self.shape, self.dtype.itemsize)
        return array_at(self.pointer, self.shape, strides, self.dtype.storage, self.export)


class Table(Sequence[View]):
    """Writable, plain arrays of one library. A selection keeps the whole's `owners` and shapes."""

    def __init__(
        self,
        library: Library,
        owners: list[Any],
        holders: list[Any],
        pointers: Array,
        dtypes: list[DType],
        kinds: Array,
        ndims: Array,
        lengths: Array,
    ) -> None:
        """`holders` keep the memory alive, `kinds` index `dtypes`, and `lengths` are all the axes."""
        self.library, self.owners, self._holders = library, owners, holders
        self.pointers, self.ndims, self.lengths = pointers, ndims, lengths
        #: Each type that occurs, in order of first appearance.
        self.dtypes = dtypes
        self._types, self._kinds = dtypes, kinds
        self._first_axes = np.cumsum(ndims) - ndims
        self._sizes = sizes = np.multiply.reduceat(np.append(lengths, 1), self._first_axes)
        sizes[ndims == 0] = 1
        self.nbytes: Array = sizes * np.array([dtype.itemsize for dtype in dtypes])[kinds]
        self._rows: Array = np.arange(len(owners))

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> View: ...
    @overload
    def __getitem__(self, index: slice) -> list[View]: ...
    def __getitem__(self, index: int | slice) -> View | list[View]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        row = self._rows.item(index)
        first = self._first_axes.item(row)
        shape = tuple(self.lengths[first : first + self.ndims.item(row)].tolist())
        return self._view(row, self._kinds.item(row), shape, self.pointers.item(index))

    def __iter__(self) -> Iterator[View]:
        rows, lengths = self._rows, tuple(self.lengths.tolist())
        columns = rows, self._kinds[rows], self._first_axes[rows], self.ndims[rows], self.pointers
        for row, kind, first, ndim, pointer in zip(*[column.tolist() for column in columns], strict=True):
            yield self._view(row, kind, lengths[first : first + ndim], pointer)

    def _view(self, row: int, kind: int, shape: tuple[int, ...], pointer: int) -> View:
        owner, holder, dtype, size = self.owners[row], self._holders[row], self._types[kind], math.prod(shape)
        nbytes = size * dtype.itemsize
        return _Row(owner, self.library, dtype, shape, size, nbytes, None, True, pointer, None, (), holder)

    def type_names(self) -> list[str]:
        """One for each array, or just one if all have the same."""
        names = [dtype.name for dtype in self.dtypes]
        return names if len(names) == 1 else np.array(names, object)[self._kinds].tolist()

    def count_elements(self) -> int:
        return int(self._sizes[self._rows].sum())

    def untie(self) -> tuple[Table, list[int] | None] | None:
        """The distinct arrays, and each row's index among them if some are tied. None if any overlap."""
        if lie_apart(self.pointers, self.nbytes):
            return self, None
        rows = self._rows
        places = np.where(self.nbytes, self.pointers, -1 - rows)  # empty arrays are never tied
        _, firsts, inverse = np.unique(places, return_index=True, return_inverse=True)
        originals = firsts[inverse]
        is_first = originals == rows
        if not all(map(np.array_equal, self._forms(rows), self._forms(originals))):
            return None
        distinct = self._select(is_first, self.dtypes)
        if not lie_apart(distinct.pointers, distinct.nbytes):
            return None
        return distinct, (np.cumsum(is_first) - 1)[originals].tolist()

    def _forms(self, rows: Array) -> tuple[Array, Array, Array]:
        """The types and shapes of these rows."""
        ndims = self.ndims[rows]
        return self._kinds[rows], ndims, self.lengths[_ranges(self._first_axes[rows], ndims)]

    def spares(self, inputs: Table) -> bool:
        """Whether each of these arrays is its counterpart among `inputs`, or else overlaps none of them."""
        others = inputs.pointers != self.pointers
        return lie_apart(
            np.append(self.pointers, inputs.pointers[others]), np.append(self.nbytes, inputs.nbytes[others])
        )

    def filled(self) -> Table:
        """Without the empty arrays."""
        return self if self.nbytes.all() else self._select(self.nbytes > 0, self.dtypes)

    def of_type(self, dtype: DType) -> Table:
        if len(self.dtypes) == 1:
            return self
        return self._select(self._kinds[self._rows] == self._types.index(dtype), [dtype])

    def _select(self, chosen: Array, dtypes: list[DType]) -> Table:
        table = copy.copy(self)
        table.pointers, table.nbytes, table._rows = (
            self.pointers[chosen],
            self.nbytes[chosen],
            self._rows[chosen],
        )
        table.dtypes = dtypes
        return table


def _ranges(starts: Array, counts: Array) -> Array:
    """The `count` integers from each `start`, end to end."""
    indices: Array = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    return indices


def numbered(values: list[Any]) -> tuple[list[Any], Array]:
    """The distinct values in order of first appearance, and the index of each value among those."""
    if values.count(values[0]) == len(values):
        return values[:1], np.zeros(len(values), np.intp)
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, values), np.intp, len(values))


def ndarray_table(arrays: list[Array]) -> Table | None:
    """Describe base-class ndarrays from their C structs, or give None if any needs a closer look."""
    fields = _HEADERS[np.fromiter(map(id, arrays), np.intp, len(arrays)) >> 3].view(_FIELDS)
    if (fields["flags"] & _CARRAY != _CARRAY).any():
        return None
    if (fields["descr"] == fields["descr"][0]).all():
        storages, kinds = [arrays[0].dtype], np.zeros(len(arrays), np.intp)
    else:
        storages, kinds = numbered([array.dtype for array in arrays])
    if not all(storage in NATIVE for storage in storages):
        return None
    ndims = fields["ndim"].astype(np.intp)
    lengths = _NEXT_WORDS[_ranges((fields["dimensions"] >> 3) - 1, ndims)]
    dtypes = [NATIVE[storage] for storage in storages]
    return Table("numpy", arrays, arrays, fields["data"].copy(), dtypes, kinds, ndims, lengths)


def by_dtype(views: Sequence[View]) -> dict[DType, Sequence[View]]:
    """The views of each type, in order of first appearance."""
    if isinstance(views, Table):
        return {dtype: views.of_type(dtype) for dtype in views.dtypes}
    if len({view.dtype for view in views}) == 1:
        return {views[0].dtype: views}
    groups: dict[DType, list[View]] = {}
    for view in views:
        groups.setdefault(view.dtype, []).append(view)
    return dict(groups)
