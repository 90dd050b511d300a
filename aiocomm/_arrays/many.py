"""Describes many plain CPU arrays together, which takes a third of the time of `view_of` on each.

Every look at the arrays is one C loop, and what follows from a dtype and a shape is worked out once.
"""

from __future__ import annotations

import collections
import math
import sys
from collections.abc import Iterable, Sequence
from itertools import compress, count, repeat
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
import numpy as np

from aiocomm._arrays.describe import tensor_dtype
from aiocomm._arrays.dtypes import NATIVE, Array, DType
from aiocomm._arrays.view import Memory, Shape, View, host_addresses

_T = TypeVar("_T")

#: From this many arrays on, describing them together is quicker.
MANY = 16
_BEYOND_ANY_OFFSET = 1 << 44


class _TensorView(View, eq=False, gc=False):
    """One of many plain tensors. Streams copy it by address, so its ndarray is made only on demand."""

    @property  # type: ignore[misc]
    def host(self) -> Array:  # type: ignore[override]
        memory = Memory.from_address(self.pointer)
        memory.holder = self.export
        return np.ndarray(self.shape, self.dtype.storage, memory)


class Layouts(msgspec.Struct, frozen=True):
    """The distinct combinations among some arrays."""

    dtypes: tuple[DType, ...]
    shapes: tuple[Shape, ...]
    requires_grad: tuple[bool, ...]


class PlainArrays(msgspec.Struct, eq=False):
    """Writable, plain CPU arrays, all of NumPy or all of torch."""

    layouts: Layouts
    arrays: list[Any]
    #: For each array: its index in `layouts`, its address and its length.
    indices: Array
    pointers: Array
    nbytes: Array

    def select(self, which: Array) -> PlainArrays:
        """Those at these positions."""
        columns = self.indices[which], self.pointers[which], self.nbytes[which]
        return PlainArrays(self.layouts, _take(self.arrays, which.tolist()), *columns)

    def views(self) -> list[View]:
        layouts, indices = self.layouts, self.indices.tolist()
        columns: list[Any] = [layouts.dtypes, layouts.shapes, list(map(math.prod, layouts.shapes))]
        columns = [repeat(*each) if len(each) == 1 else _take(each, indices) for each in columns]
        columns.append(self.nbytes.tolist())
        arrays, pointers = self.arrays, self.pointers.tolist()
        if isinstance(arrays[0], np.ndarray):
            return list(map(View, arrays, repeat("numpy"), *columns, arrays, repeat(True), pointers))
        storages = map(sys.modules["torch"].Tensor.untyped_storage, arrays)
        columns += repeat(None), repeat(True), pointers, repeat(None), repeat(()), storages
        return list(map(_TensorView, arrays, repeat("torch"), *columns))

    def copy_to(self, target: Array, which: Array, offsets: Array) -> None:
        """Copy the arrays at these positions into the bytes `target`: in one step for each length."""
        order = self.nbytes[which].argsort(kind="stable")
        pointers, nbytes, offsets = self.pointers[which := which[order]], self.nbytes[which], offsets[order]
        start = int(nbytes.searchsorted(1))
        if start == len(nbytes):
            return
        lowest = pointers[start:].min().item()
        sources, memory = pointers - lowest, Memory.from_address(lowest)
        extent = (sources + nbytes).max().item()
        while start < len(nbytes):
            stop = int(nbytes.searchsorted(length := nbytes.item(start), "right"))
            data = _spans(memory, extent, length)[sources[start:stop]]
            _spans(target, len(target), length)[offsets[start:stop]] = data
            start = stop


def _take(items: Sequence[_T], indices: list[int]) -> list[_T]:
    return [items[index] for index in indices]


def _spans(memory: Any, nbytes: int, length: int) -> Array:
    """An array whose element n is the `length` bytes from offset n."""
    return np.ndarray(nbytes - length + 1, f"V{length}", memory, 0, (1,))


def _distinct(arrays: list[Any], *names: str) -> tuple[Iterable[tuple[Any, ...]], Array]:
    """The distinct combinations of these attributes, by attribute, and each array's index among them."""
    found: dict[tuple[Any, ...], int] = collections.defaultdict(count().__next__)
    indices = np.fromiter(map(found.__getitem__, map(attrgetter(*names), arrays)), np.intp, len(arrays))
    return zip(*found, strict=True), indices


def _if_aligned(
    layouts: Layouts, arrays: list[Any], indices: Array, addresses: Iterable[int]
) -> PlainArrays | None:
    pointers = np.fromiter(addresses, np.int64, len(arrays))
    itemsizes = np.array([dtype.itemsize for dtype in layouts.dtypes])
    if (pointers % itemsizes[indices]).any():
        return None
    nbytes = itemsizes * list(map(math.prod, layouts.shapes))
    return PlainArrays(layouts, arrays, indices, pointers, nbytes[indices])


def _plain_tensors(torch: Any, tensors: list[Any]) -> PlainArrays | None:
    tensor = torch.Tensor
    (dtypes, shapes, grads, on_cpu), indices = _distinct(tensors, "dtype", "shape", "requires_grad", "is_cpu")
    known = {each: tensor_dtype(each) for each in set(dtypes)}
    if (
        not all(on_cpu)
        or (any(grads) and any(map(attrgetter("grad_fn"), tensors)))
        or not all(map(tensor.is_contiguous, tensors))
        or any(map(tensor.is_neg, tensors))
        or (any(each.is_complex for each in known) and any(map(tensor.is_conj, tensors)))
    ):
        return None
    layouts = Layouts(tuple(map(known.__getitem__, dtypes)), tuple(map(tuple, shapes)), grads)
    if (plain := _if_aligned(layouts, tensors, indices, map(tensor.data_ptr, tensors))) is None:
        return None
    # Once its storage is freed, a tensor's address is only its offset in that storage.
    doubtful = (plain.nbytes > 0) & (plain.pointers < _BEYOND_ANY_OFFSET)
    if doubtful.any():
        storages = map(tensor.untyped_storage, compress(tensors, doubtful.tobytes()))
        if not (plain.pointers[doubtful].all() and all(map(torch.UntypedStorage.nbytes, storages))):
            return None
    return plain


def _plain_ndarrays(arrays: list[Any]) -> PlainArrays | None:
    (dtypes, shapes), indices = _distinct(arrays, "dtype", "shape")
    if not set(dtypes) <= NATIVE.keys():
        return None
    layouts = Layouts(tuple(map(NATIVE.__getitem__, dtypes)), shapes, (False,) * len(shapes))
    return _if_aligned(layouts, arrays, indices, host_addresses(arrays))


def plain_arrays(arrays: list[Any], types: set[type] | None = None) -> PlainArrays | None:
    """None if they are few, or any is unusual. `types` are theirs, if the caller knows them."""
    if len(arrays) < MANY:
        return None
    types, torch = types or set(map(type, arrays)), sys.modules.get("torch")
    try:
        if types == {np.ndarray}:
            return _plain_ndarrays(arrays)
        if torch and hasattr(torch, "nn") and types <= {torch.Tensor, torch.nn.Parameter}:
            return _plain_tensors(torch, arrays)
    except (RuntimeError, TypeError, ValueError):  # `view_of` will say what is the matter, if anything is
        pass
    return None
