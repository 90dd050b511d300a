"""Turns an object into a skeleton and a list of arrays, without copying the arrays."""

from __future__ import annotations

import array
import collections
import io
import pickle
from collections.abc import Collection, Hashable
from typing import Any

import msgspec
import numpy as np

from aiocomm._arrays import layout
from aiocomm._arrays.describe import is_instance, view_of
from aiocomm._arrays.device import current_place
from aiocomm._arrays.dtypes import dtype_of
from aiocomm._arrays.layout import Block, Kind, Skeleton, Tag, padded
from aiocomm._arrays.overlap import identity
from aiocomm._arrays.results import new_bytes
from aiocomm._arrays.tensors import check_not_distributed
from aiocomm._arrays.view import ALIGNMENT, View

_NUMBERS = {type(None), bool, int, float}
_BUFFERS: dict[type, Kind] = {
    bytes: "bytes",
    bytearray: "bytearray",
    array.array: "array",
    memoryview: "memoryview",
}
_PADDING = [view_of(bytes(length)) for length in range(ALIGNMENT)]
_pack = msgspec.msgpack.Encoder().encode


class Encoded(msgspec.Struct):
    """The views whose bytes, end to end, are an object's two blobs. Both totals are multiples of 64."""

    host: list[View]
    device: list[View]
    host_bytes: int
    device_bytes: int


class _NotPlain(TypeError):
    """Only pickle can carry this."""


def _spell_dtype(dtype: np.dtype[Any]) -> str:
    if dtype.names is not None:
        return repr(dtype.descr)
    ours = dtype_of(dtype)
    return f"+{ours.name}" if ours.foreign else dtype.str


def _array_kind(x: object, exact: bool) -> Kind | None:
    """What `x` arrives as, if it is an array. With `exact`, only if that loses nothing of it."""
    kind = type(x)
    if kind is np.ndarray:
        return "numpy"
    if is_instance(x, "torch", "Tensor"):
        check_not_distributed(kind)
        if exact and (kind.__module__ not in ("torch", "torch.nn.parameter") or vars(x)):
            return None
        return "parameter" if is_instance(x, "torch.nn", "Parameter") else "torch"
    if is_instance(x, "jax", "Array"):
        return "jax"
    if isinstance(x, np.ndarray):
        return None if exact else "numpy"
    if hasattr(kind, "__cuda_array_interface__") or (not exact and hasattr(x, "__cuda_array_interface__")):
        return "cupy"
    return "numpy" if not exact and hasattr(kind, "__dlpack__") else None


class _Blocks:
    """The arrays found so far, laid out in the two blobs."""

    def __init__(self) -> None:
        self.table: list[Block] = []
        self.blobs = Encoded([], [], 0, 0)
        self._indices: dict[int, tuple[int, object]] = {}  # holds the object, so its id is not reused
        self._offsets: dict[Hashable, int] = {}
        self._device_padding: View | None = None

    def add(self, x: Any, kind: Kind) -> int:
        """The index of the block for `x`."""
        if known := self._indices.get(id(x)):
            return known[0]
        view = view_of(x.encode(errors="surrogatepass") if kind == "str" else x)
        if view.library == "torch":
            dtype = view.dtype.name
        elif kind == "array":
            dtype = x.typecode
        elif view.dtype.foreign:
            dtype = f"+{view.dtype.name}"
        elif view.host is None:
            dtype = _spell_dtype(view.dtype.storage)
        else:
            dtype = _spell_dtype(view.host.dtype)
            if view.host.dtype != view.dtype.storage:  # travels unswapped, to keep its byte order
                view = view_of(view.host.view(view.dtype.storage))
        on_gpu = view.device is not None
        if on_gpu and kind == "numpy":
            kind = "cupy"
        tie = (kind, dtype, identity(view))
        if tie not in self._offsets:
            self._offsets[tie] = self._place_on_gpu(view) if on_gpu else self._place(view)
        requires_grad = view.library == "torch" and x.requires_grad
        self._indices[id(x)] = (len(self.table), x)
        self.table.append(Block(kind, dtype, view.shape, on_gpu, self._offsets[tie], requires_grad))
        return len(self.table) - 1

    def _place(self, view: View) -> int:
        offset = self.blobs.host_bytes
        self.blobs.host += _with_padding(view)
        self.blobs.host_bytes += padded(view.nbytes)
        return offset

    def _place_on_gpu(self, view: View) -> int:
        offset = self.blobs.device_bytes
        self.blobs.device.append(view)
        # An empty array takes room too, or the receiver might have no memory on the GPU to put it in.
        room = padded(view.nbytes or 1)
        if gap := room - view.nbytes:
            spare = self._device_padding or new_bytes(ALIGNMENT, current_place(view.device))
            self._device_padding = spare
            self.blobs.device.append(view_of(spare.owner[:gap]))
        self.blobs.device_bytes += room
        return offset


def _with_padding(view: View) -> list[View]:
    gap = -view.nbytes % ALIGNMENT
    return [view, _PADDING[gap]] if gap else [view]


class _Walk:
    """Builds the skeleton of plain data."""

    def __init__(self, blocks: _Blocks, exact: bool) -> None:
        self._blocks = blocks
        self._exact = exact
        self._bytes = 0
        self._deepest = 0
        # Each container's node, bytes and height, so that one that doubles at each level fails fast.
        self._seen: dict[int, tuple[object, int, int, object]] = {}

    def _charge(self, nbytes: int, depth: int = 0) -> None:
        self._bytes += nbytes
        if self._bytes > layout.MAX_PLAIN_BYTES:
            raise ValueError(
                f"this object has more than {layout.MAX_PLAIN_BYTES >> 20} MiB of plain data, counting "
                f"{layout.ITEM_BYTES} bytes for each item: put the bulk in arrays, which have no limit"
            )
        if depth > self._deepest:
            self._deepest = depth
            if depth > layout.MAX_DEPTH:
                raise ValueError(
                    f"this object contains itself, or is nested more than {layout.MAX_DEPTH} deep: flatten it"
                )

    def node(self, x: Any, depth: int) -> object:
        kind = type(x)
        if kind in _NUMBERS:
            if kind is not int or -(2**63) <= x < 2**64:
                return x
            self._charge(length := x.bit_length() // 8 + 1)
            return (Tag.INTEGER, x.to_bytes(length, signed=True))
        if (kind is str or kind is bytes) and len(x) < layout.LONG:
            self._charge(len(x))
            return x if kind is bytes or x.isascii() else (Tag.TEXT, x.encode(errors="surrogatepass"))
        if kind in layout.COLLECTIONS or kind in layout.MAPPINGS:
            return self._container(x, depth + 1)
        if kind is complex:
            return (Tag.COMPLEX, x.real, x.imag)
        if isinstance(x, np.generic) and not x.dtype.hasobject:
            self._charge(x.nbytes)
            return (Tag.SCALAR, _spell_dtype(x.dtype), x.tobytes()[: x.nbytes])
        block = "str" if kind is str else _BUFFERS.get(kind) or _array_kind(x, self._exact)
        if block is None:
            raise _NotPlain(
                f"a {kind.__module__}.{kind.__qualname__} is neither plain data nor an array: convert it, or "
                "pass allow_pickle=True at both ends if you trust the peers to run code"
            )
        try:
            return (Tag.BLOCK, self._blocks.add(x, block))
        except TypeError as error:
            raise _NotPlain(str(error)) from None

    def _container(self, x: Any, depth: int) -> object:
        if seen := self._seen.get(id(x)):
            self._charge(seen[1], depth + seen[2])
            return seen[0]
        before, deepest, self._deepest = self._bytes, self._deepest, 0
        node: tuple[object, ...]
        if type(x) in layout.COLLECTIONS:
            node = (layout.COLLECTIONS[type(x)], self._items(x, depth))
        else:
            node = (layout.MAPPINGS[type(x)], self._items(x, depth), self._items(x.values(), depth))
            if type(x) is collections.OrderedDict:  # a torch state dict keeps its versions in an attribute
                node += (self.node(vars(x) or None, depth),)
        self._seen[id(x)] = (node, self._bytes - before, self._deepest - depth, x)
        self._deepest = max(deepest, self._deepest)
        return node

    def _items(self, items: Collection[Any], depth: int) -> object:
        self._charge(len(items) * layout.ITEM_BYTES, depth)
        if len(items) > 8:  # many simple items need no visit each
            kinds = set(map(type, items))
            short_text = kinds == {str} and max(map(len, items)) < layout.LONG
            if short_text or kinds <= _NUMBERS:
                self._charge(text := sum(map(len, items)) if short_text else 0)
                try:
                    return msgspec.Raw(_pack(list(items)))
                except (OverflowError, UnicodeEncodeError):
                    self._bytes -= text
        return [self.node(item, depth) for item in items]


def _pickle(obj: object, blocks: _Blocks) -> list[int]:
    """Pickle `obj`, leaving its arrays and buffers where they are. Gives `Skeleton.pickled`."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, x: Any) -> int | None:
            kind = type(x)
            if kind.__module__ == "builtins":
                long = kind in (bytes, bytearray) and len(x) >= layout.LONG
                block = _BUFFERS[kind] if long else None
            else:
                block = _array_kind(x, exact=True)
            try:
                return None if block is None else blocks.add(x, block)
            except TypeError:  # an array that only pickle can carry
                return None

    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        Pickler(file, 5, buffer_callback=buffers.append).dump(obj)
    except RecursionError:
        raise ValueError("this object is nested too deep to pickle: flatten it") from None
    except (pickle.PicklingError, AttributeError, RuntimeError) as error:
        raise TypeError(f"this object cannot be pickled: {error}") from error
    parts = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
    return [blocks.add(np.frombuffer(part, np.uint8), "numpy") for part in parts]


def encode_object(obj: object, allow_pickle: bool) -> Encoded:
    """Lay `obj` out for travel, or raise TypeError or ValueError. Its arrays must not change meanwhile."""
    blocks = _Blocks()
    try:
        skeleton = Skeleton(blocks.table, _Walk(blocks, allow_pickle).node(obj, 0), [])
    except _NotPlain as error:
        if not allow_pickle:
            raise TypeError(str(error)) from None
        blocks = _Blocks()  # all of it is pickled, so that shared references survive
        skeleton = Skeleton(blocks.table, None, _pickle(obj, blocks))
    packed = _pack(skeleton)
    if len(packed) > layout.MAX_PLAIN_BYTES:
        raise ValueError(
            f"this object's skeleton is over {layout.MAX_PLAIN_BYTES >> 20} MiB: send it in parts"
        )
    head = layout.HEADER.pack(len(packed)) + packed
    head = head.ljust(padded(len(head)), b"\0")
    encoded = blocks.blobs
    encoded.host.insert(0, view_of(np.frombuffer(head, np.uint8)))
    encoded.host_bytes += len(head)
    return encoded
