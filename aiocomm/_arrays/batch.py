"""Packs many small arrays into consecutive bytes, and back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from aiocomm._arrays.dtypes import Array
from aiocomm._arrays.strided import pack_all, unpack_all
from aiocomm._arrays.table import Table
from aiocomm._arrays.view import ADDRESS_SPACE, View, address

#: For at least this many plain arrays of at most this many bytes, indexing beats a copy of each.
_MANY, _TINY = 128, 8192


def _runs(buffer: Array | memoryview, length: int) -> Array:
    """`buffer` as elements of `length` bytes, one starting at every byte."""
    return np.ndarray(len(buffer) - length + 1, f"V{length}", buffer, 0, (1,))


class Batch:
    """Non-empty CPU arrays. Each method covers those that a slice chooses, whole."""

    def __init__(self, views: Sequence[View]) -> None:
        self._views = views
        if isinstance(views, Table):
            self.sizes, self._pointers = views.nbytes, views.pointers
        else:
            self.sizes = np.array([view.nbytes for view in views], np.intp)
            # 0 stands for an array that is not plain.
            self._pointers = np.array([(v.pointer or address(v)) if v.plain else 0 for v in views], np.intp)

    def _each(self, chosen: slice) -> Iterator[tuple[int, int, int]]:
        """Indices, pointers and sizes."""
        return zip(
            count(chosen.start), self._pointers[chosen].tolist(), self.sizes[chosen].tolist(), strict=False
        )

    def _indexable(self, chosen: slice) -> bool:
        many = chosen.stop - chosen.start >= _MANY
        return bool(many and self._pointers[chosen].all() and self.sizes[chosen].max() <= _TINY)

    def _moves(self, chosen: slice, packed: Array) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Runs of memory and of `packed`, each with the indices that correspond.

        As in memcpy, two runs of a power-of-two length, one from each end, cover any array shorter than
        twice that.
        """
        pointers, sizes = self._pointers[chosen], self.sizes[chosen]
        offsets = np.cumsum(sizes) - sizes
        lowest = pointers.min()
        span = ADDRESS_SPACE[lowest : (pointers + sizes).max()]
        powers = np.frexp(sizes)[1] - 1
        for power in np.flatnonzero(np.bincount(powers)).tolist():
            alike = np.flatnonzero(powers == power)
            memory, runs = _runs(span, 1 << power), _runs(packed, 1 << power)
            there, here = pointers[alike] - lowest, offsets[alike]
            yield memory, there, runs, here
            if (rest := sizes[alike] - (1 << power)).any():
                yield memory, there + rest, runs, here + rest

    def pack(self, chosen: slice, packed: Array) -> None:
        if self._indexable(chosen):
            for memory, there, runs, here in self._moves(chosen, packed):
                runs[here] = memory[there]
            return
        target, offset = packed.data, 0
        for index, pointer, size in self._each(chosen):
            end = offset + size
            target[offset:end] = (
                ADDRESS_SPACE[pointer : pointer + size] if pointer else pack_all(self._views[index])
            )
            offset = end

    def unpack(self, chosen: slice, packed: Array) -> None:
        if self._indexable(chosen):
            for memory, there, runs, here in self._moves(chosen, packed):
                memory[there] = runs[here]
            return
        source, offset = packed.data, 0
        for index, pointer, size in self._each(chosen):
            end = offset + size
            if pointer:
                ADDRESS_SPACE[pointer : pointer + size] = source[offset:end]
            else:
                unpack_all(self._views[index], packed[offset:end])
            offset = end
