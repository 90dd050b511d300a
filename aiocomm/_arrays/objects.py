"""Encodes plain data and arrays for travel, without copying the arrays, and decodes them.

The host blob is an 8-byte length, a MessagePack `Skeleton`, and then the CPU blocks. The device blob is
the GPU blocks. Each part is padded to 64 bytes.

In a skeleton, None, bools, 64-bit integers, floats and short strings and bytes stand for themselves.
Everything else is a list of a `NodeType` and its fields.

A container's items are a list of nodes. Many items of one type have shorter forms, which are made without
a visit to each: arrays are the 32-bit indices of their blocks as bytes, containers are one `TABLE`,
and NumPy's numbers are one `SCALARS`.
"""

from __future__ import annotations

import array
import ast
import collections
import enum
import importlib
import inspect
import io
import math
import pickle
import re
import struct
import traceback
from collections.abc import Collection, Generator, Hashable, Iterable, Iterator
from itertools import chain, compress, count, islice, pairwise, repeat
from typing import Annotated, Any, Literal, NoReturn, TypeAlias, TypeVar

import msgspec
import numpy as np

from aiocomm._arrays import device as gpu
from aiocomm._arrays.describe import check_not_distributed, is_instance, tensor_dtype, view_of
from aiocomm._arrays.device import current_place
from aiocomm._arrays.dtypes import Array, dtype_of, extension_dtype
from aiocomm._arrays.many import PlainArrays, plain_arrays
from aiocomm._arrays.overlap import identity
from aiocomm._arrays.results import new_bytes, to_jax, to_typed_array
from aiocomm._arrays.view import ALIGNMENT, View

_T = TypeVar("_T")
Steps: TypeAlias = Generator[None, None, _T]

MAX_DEPTH = 100
#: Of everything but arrays and long strings or bytes, with `ITEM_BYTES` charged for each item.
MAX_PLAIN_BYTES = 256 * 2**20
ITEM_BYTES = 16
#: Strings and bytes from this length on travel as blocks.
LONG = 4096

HEADER = struct.Struct("<Q")


class NodeType(enum.IntEnum):
    LIST = 0  # items
    TUPLE = 1
    SET = 2
    FROZENSET = 3
    DICT = 4  # keys, values
    COUNTER = 5
    ORDERED_DICT = 6  # keys, values, attributes
    BLOCK = 7  # index
    INTEGER = 8  # bytes
    COMPLEX = 9  # real, imaginary
    TEXT = 10  # UTF-8 with lone surrogates
    SCALAR = 11  # NumPy dtype, bytes
    TABLE = 12  # the containers' type, their 32-bit lengths as bytes, all their items (or keys, values)
    SCALARS = 13  # NumPy dtype, bytes


COLLECTIONS: dict[Any, NodeType] = {
    list: NodeType.LIST,
    tuple: NodeType.TUPLE,
    set: NodeType.SET,
    frozenset: NodeType.FROZENSET,
}
MAPPINGS: dict[Any, NodeType] = {
    dict: NodeType.DICT,
    collections.Counter: NodeType.COUNTER,
    collections.OrderedDict: NodeType.ORDERED_DICT,
}

Kind: TypeAlias = Literal[
    "numpy", "cupy", "torch", "parameter", "jax", "bytes", "bytearray", "str", "array", "memoryview"
]
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]


class ArrayLayout(msgspec.Struct, array_like=True, gc=False):
    """What any number of blocks may have in common."""

    kind: Kind
    #: torch's name, `array`'s type code, a foreign type's name after "+", or a NumPy dtype's description.
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]
    on_gpu: bool
    requires_grad: bool


class ArrayBlock(ArrayLayout, gc=False):
    """An array, or a long string of bytes, whose elements are outside the skeleton."""

    #: From the first block of its blob. Tied arrays have the same.
    offset: int


class Skeleton(msgspec.Struct, array_like=True):
    layouts: list[ArrayLayout]
    #: For each block: its index in `layouts`, and its offset.
    indices: list[_Count]
    offsets: list[_Count]
    root: Any
    #: For a pickled object: the blocks that hold the pickle and then its out-of-band buffers.
    pickled: list[_Count]

    def blocks(self) -> Iterator[ArrayBlock]:
        for index, offset in zip(self.indices, self.offsets, strict=True):
            yield ArrayBlock(*msgspec.structs.astuple(self.layouts[index]), offset)  # type: ignore[call-arg]


def padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


_NUMBERS = {type(None), bool, int, float}
_SHORT_VALUES = {*_NUMBERS, str}
_NUMPY_NUMBERS = {np.dtype(code).type for code in "?bBhHiIlLqQefdFD"}
# MessagePack takes much longer over an enum's member.
_TAGS = {kind: int(tag) for kind, tag in (COLLECTIONS | MAPPINGS).items()}
_BLOCK = int(NodeType.BLOCK)
_BUFFERS: dict[type, Kind] = {
    bytes: "bytes",
    bytearray: "bytearray",
    array.array: "array",
    memoryview: "memoryview",
}
#: Among many arrays, those of at most this many bytes are copied in the call, which is quicker.
_TINY = 512
#: From this many arrays on, laying them out together is quicker.
_MANY_BLOCKS = 24
#: Up to this many items are visited one by one, whatever their types.
_FEW = 8
_INDEX = np.dtype("<u4")
_ZEROS = [bytes(length) for length in range(ALIGNMENT)]
_PADDING = list(map(view_of, _ZEROS))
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


def _shared_array_kind(items: Collection[Any], exact: bool) -> Kind | None:
    """What these values of one type arrive as, if they are all NumPy arrays or all tensors."""
    first = next(iter(items))
    if type(first) is np.ndarray:
        return "numpy"
    if not is_instance(first, "torch", "Tensor") or (exact and any(map(vars, items))):
        return None
    return _array_kind(first, exact)


def _repeated(numbers: Array) -> Array:
    numbers = np.sort(numbers)
    return numbers[1:][numbers[1:] == numbers[:-1]]  # type: ignore[no-any-return]


def _are_distinct(objects: Collection[object]) -> bool:
    """A set of their ids would take longer, by the fresh memory that it touches."""
    return not len(_repeated(np.fromiter(map(id, objects), np.uintp, len(objects))))


def _originals(plain: PlainArrays) -> Array:
    """For each array, the position of the first that it is tied to, or else its own."""
    originals, shared = np.arange(len(plain.arrays)), _repeated(plain.pointers)
    first: dict[Hashable, int] = {}
    for position in np.flatnonzero(np.isin(plain.pointers, shared)).tolist() if len(shared) else ():
        layout = plain.indices.item(position)
        tie = plain.pointers.item(position), plain.layouts.dtypes[layout], plain.layouts.shapes[layout]
        originals[position] = first.setdefault(tie, position)
    return originals


def _spread(nbytes: Array) -> tuple[Array, int]:
    """Where blocks of these sizes start when they are padded, and their total."""
    rooms = nbytes + -nbytes % ALIGNMENT
    ends = rooms.cumsum()
    return ends - rooms, ends.item(-1)


class _BlockNode(msgspec.Struct, array_like=True, gc=False):
    tag: int
    index: int


class _BlockTable:
    """The arrays of an object. They are found one by one, and then laid out together in the two blobs."""

    def __init__(self) -> None:
        self.blobs = Encoded([], [], 0, 0)
        self._arrays: list[Any] = []  # holds them, so their ids are not reused
        self._kinds: list[Kind] = []
        self._types: set[type] = set()
        self._layouts: list[ArrayLayout] = []
        self._indices: dict[int, int] = {}
        self._offsets: dict[Hashable, int] = {}
        self._device_padding: View | None = None

    def add(self, x: object, kind: Kind) -> int:
        """The index of the block for `x`."""
        index = self._index().setdefault(id(x), len(self._arrays))
        if index == len(self._arrays):
            self._arrays.append(x)
            self._kinds.append(kind)
            self._types.add(type(x))
        return index

    def add_all(self, arrays: list[Any], kind: Kind) -> Array:
        """The same for arrays of one type."""
        first = len(self._arrays)
        if not _are_distinct(arrays) or (first and not self._index().keys().isdisjoint(map(id, arrays))):
            return np.array([self.add(x, kind) for x in arrays], _INDEX)
        self._arrays += arrays
        self._kinds += [kind] * len(arrays)
        self._types.add(type(arrays[0]))
        return np.arange(first, len(self._arrays), dtype=_INDEX)

    def _index(self) -> dict[int, int]:
        """Each array's index, by its id. Those of the last `add_all` are entered only when needed."""
        if (known := len(self._indices)) < len(self._arrays):
            self._indices.update(zip(map(id, self._arrays[known:]), count(known)))
        return self._indices

    def lay_out(self, root: object, pickled: list[int]) -> Skeleton:
        """Fill `blobs`. Raises TypeError if an array cannot travel."""
        arrays, kinds = self._arrays, self._kinds
        if not arrays:
            return Skeleton([], [], [], root, pickled)
        if kinds.count(kinds[0]) == len(kinds):
            return Skeleton(self._layouts, *self._lay_out_alike(arrays, kinds[0], self._types), root, pickled)
        indices, offsets = {}, {}
        for kind in sorted(set(kinds)):
            alike = list(compress(arrays, map(kind.__eq__, kinds)))
            indices[kind], offsets[kind] = map(iter, self._lay_out_alike(alike, kind, None))
        columns = [list(map(next, map(each.__getitem__, kinds))) for each in (indices, offsets)]
        return Skeleton(self._layouts, columns[0], columns[1], root, pickled)

    def _lay_out_alike(
        self, arrays: list[Any], kind: Kind, types: set[type] | None
    ) -> tuple[list[int], list[int]]:
        """Each one's index in the layouts, and its offset."""
        first = len(self._layouts)
        plain = plain_arrays(arrays, types) if len(arrays) >= _MANY_BLOCKS else None
        if plain is None:
            return list(range(first, first + len(arrays))), [self._block(x, kind) for x in arrays]
        dtypes, shapes, grads = plain.layouts.dtypes, plain.layouts.shapes, plain.layouts.requires_grad
        names = {each: _spell_dtype(each.storage) if kind == "numpy" else each.name for each in set(dtypes)}
        spelled = map(names.__getitem__, dtypes)
        self._layouts += map(ArrayLayout, repeat(kind), spelled, shapes, repeat(False), grads)
        return (plain.indices + first).tolist(), self._place_all(plain).tolist()

    def _block(self, x: Any, kind: Kind) -> int:
        """Add its layout, and give its offset."""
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
            self._offsets[tie] = self._place_on_gpu(view) if on_gpu else self._place_one(view)
        requires_grad = view.library == "torch" and x.requires_grad
        self._layouts.append(ArrayLayout(kind, dtype, view.shape, on_gpu, requires_grad))
        return self._offsets[tie]

    def _place_one(self, view: View) -> int:
        offset, gap = self.blobs.host_bytes, -view.nbytes % ALIGNMENT
        self.blobs.host += (view, _PADDING[gap])
        self.blobs.host_bytes += view.nbytes + gap
        return offset

    def _place_all(self, plain: PlainArrays) -> Array:
        """The tiny ones go first, as one copy."""
        originals, offsets = _originals(plain), np.zeros(len(plain.arrays), np.int64)
        is_original = originals == np.arange(len(originals))
        (tiny,) = (is_original & (plain.nbytes <= _TINY)).nonzero()
        (others,) = (is_original & (plain.nbytes > _TINY)).nonzero()
        if len(tiny):
            starts, total = _spread(plain.nbytes[tiny])
            plain.copy_to(copy := np.zeros(total, np.uint8), tiny, starts)
            offsets[tiny] = starts + self._place_one(view_of(copy))
        if len(others):
            plain = plain if len(others) == len(originals) else plain.select(others)
            starts, total = _spread(plain.nbytes)
            offsets[others] = starts + self.blobs.host_bytes
            views, gaps = plain.views(), (-plain.nbytes % ALIGNMENT).tolist()
            if any(gaps):
                views = list(chain.from_iterable(zip(views, map(_PADDING.__getitem__, gaps), strict=True)))
            self.blobs.host += views
            self.blobs.host_bytes += total
        return offsets[originals]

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


class _SkeletonBuilder:
    """Builds the skeleton of plain data."""

    def __init__(self, blocks: _BlockTable, exact: bool) -> None:
        self._blocks = blocks
        self._exact = exact
        self._bytes = 0
        self._deepest = 0
        #: Types whose every instance is known to travel as this kind of array.
        self._array_kinds: dict[type, Kind] = {np.ndarray: "numpy"}
        # Each container's node, bytes and height, so that one that doubles at each level fails fast.
        self._seen: dict[int, tuple[object, int, int, object]] = {}

    def _charge(self, nbytes: int, depth: int = 0) -> None:
        self._bytes += nbytes
        if self._bytes > MAX_PLAIN_BYTES:
            raise ValueError(
                f"this object has more than {MAX_PLAIN_BYTES >> 20} MiB of plain data, counting "
                f"{ITEM_BYTES} bytes for each item: put the bulk in arrays, which have no limit"
            )
        if depth > self._deepest:
            self._deepest = depth
            if depth > MAX_DEPTH:
                raise ValueError(
                    f"this object contains itself, or is nested more than {MAX_DEPTH} deep: flatten it"
                )

    def node(self, x: Any, depth: int) -> object:
        kind = type(x)
        if kind in _NUMBERS:
            if kind is not int or -(2**63) <= x < 2**64:
                return x
            self._charge(length := x.bit_length() // 8 + 1)
            return (NodeType.INTEGER, x.to_bytes(length, signed=True))
        if (kind is str or kind is bytes) and len(x) < LONG:
            self._charge(len(x))
            return x if kind is bytes or x.isascii() else (NodeType.TEXT, x.encode(errors="surrogatepass"))
        if block := self._array_kinds.get(kind):
            return _BlockNode(_BLOCK, self._blocks.add(x, block))
        if kind in _TAGS:
            return self._container(x, depth + 1)
        if kind is complex:
            return (NodeType.COMPLEX, x.real, x.imag)
        if isinstance(x, np.generic) and not x.dtype.hasobject:
            self._charge(x.nbytes)
            return (NodeType.SCALAR, _spell_dtype(x.dtype), x.tobytes()[: x.nbytes])
        block = "str" if kind is str else _BUFFERS.get(kind) or _array_kind(x, self._exact)
        if block is None:
            raise _NotPlain(
                f"a {kind.__module__}.{kind.__qualname__} is neither plain data nor an array: convert it, or "
                "pass allow_pickle=True at both ends if you trust the peers to run code"
            )
        if block in ("torch", "parameter") and not self._exact:
            self._array_kinds[kind] = block
        return _BlockNode(_BLOCK, self._blocks.add(x, block))

    def _container(self, x: Any, depth: int) -> object:
        if seen := self._seen.get(id(x)):
            self._charge(seen[1], depth + seen[2])
            return seen[0]
        before, deepest, self._deepest = self._bytes, self._deepest, 0
        node: tuple[object, ...] = (_TAGS[kind := type(x)], self._items(x, depth))
        if kind in MAPPINGS:
            node += (self._items(x.values(), depth),)
            if kind is collections.OrderedDict:  # a torch state dict keeps its versions in an attribute
                node += (self.node(vars(x) or None, depth),)
        self._seen[id(x)] = (node, self._bytes - before, self._deepest - depth, x)
        self._deepest = max(deepest, self._deepest)
        return node

    def _items(self, items: Collection[Any], depth: int) -> object:
        self._charge(len(items) * ITEM_BYTES, depth)
        if len(items) > _FEW:
            items = items if type(items) is list else list(items)
            kinds = set(map(type, items))
            if kinds <= _SHORT_VALUES:
                if (packed := self._pack_short_values(items, kinds)) is not None:
                    return packed
            elif kinds in ({dict}, {list}, {tuple}):
                # One that is there twice must be visited, in case it contains itself or doubles.
                if _are_distinct(items):
                    return [self._table(items, kinds.pop(), depth + 1)]
            elif len(kinds) == 1 and kinds <= _NUMPY_NUMBERS:
                numbers: Array = np.fromiter(items, kinds.pop(), len(items))
                self._charge(numbers.nbytes)
                return [(NodeType.SCALARS, numbers.dtype.str, numbers.tobytes())]
            elif len(kinds) == 1 and (kind := _shared_array_kind(items, self._exact)):
                return self._blocks.add_all(items, kind).tobytes()
        return [self.node(item, depth) for item in items]

    def _table(self, rows: Collection[Any], kind: type, depth: int) -> object:
        lengths = np.fromiter(map(len, rows), _INDEX, len(rows))
        if (nbytes := int(lengths.sum()) * ITEM_BYTES) > MAX_PLAIN_BYTES:
            self._charge(nbytes)  # It raises, before they are all put in one list.
        columns = [rows, map(dict.values, rows)] if kind is dict else [rows]
        fields = [self._items(list(chain.from_iterable(column)), depth) for column in columns]
        return (NodeType.TABLE, _TAGS[kind], lengths.tobytes(), *fields)

    def _pack_short_values(self, items: list[Any], kinds: set[type]) -> msgspec.Raw | None:
        """None if one of them is a long string, or is beyond MessagePack."""
        strings = items if kinds == {str} else [x for x in items if type(x) is str] if str in kinds else ()
        if max(lengths := list(map(len, strings)), default=0) >= LONG:
            return None
        self._charge(nbytes := sum(lengths))
        try:
            return msgspec.Raw(_pack(items))
        except (OverflowError, UnicodeEncodeError):
            self._charge(-nbytes)
            return None


def _pickle(obj: object, blocks: _BlockTable) -> list[int]:
    """Pickle `obj`, leaving its arrays and buffers where they are. Gives `Skeleton.pickled`."""

    ordinary: set[type] = set()

    class Pickler(pickle.Pickler):
        def persistent_id(self, x: Any) -> int | None:
            if (kind := type(x)) in ordinary:
                return None
            if kind.__module__ == "builtins":
                long = kind in (bytes, bytearray) and len(x) >= LONG
                block = _BUFFERS[kind] if long else None
            else:
                block = _array_kind(x, exact=True)
            if block is None:
                if kind not in _BUFFERS and not is_instance(x, "torch", "Tensor"):
                    ordinary.add(kind)
                return None
            try:
                view_of(x)
            except TypeError:  # an array that only pickle can carry
                return None
            return blocks.add(x, block)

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
    blocks = _BlockTable()
    try:
        root = _SkeletonBuilder(blocks, allow_pickle).node(obj, 0)
        try:
            skeleton = blocks.lay_out(root, [])
        except TypeError as error:
            raise _NotPlain(str(error)) from None
    except _NotPlain as error:
        if not allow_pickle:
            raise TypeError(str(error)) from None
        blocks = _BlockTable()  # all of it is pickled, so that shared references survive
        skeleton = blocks.lay_out(None, _pickle(obj, blocks))
    packed = _pack(skeleton)
    if len(packed) > MAX_PLAIN_BYTES:
        raise ValueError(f"this object's skeleton is over {MAX_PLAIN_BYTES >> 20} MiB: send it in parts")
    padding = _ZEROS[-(HEADER.size + len(packed)) % ALIGNMENT]
    head = bytearray().join([HEADER.pack(len(packed)), packed, padding])  # `view_of` is quicker if writable
    encoded = blocks.blobs
    encoded.host.insert(0, view_of(np.frombuffer(head, np.uint8)))
    encoded.host_bytes += len(head)
    return encoded


_SIMPLE = {type(None), bool, int, float, str, bytes}
_COLLECTION_TYPES = {int(tag): kind for kind, tag in COLLECTIONS.items()}
_MAPPING_TYPES = {int(tag): kind for kind, tag in MAPPINGS.items()}
_TYPE_STRING = re.compile(r"[<>|][biufcSUVmM]\d+(\[\w+\])?")
_MAX_DTYPE_TEXT = 65536
_BLOCKS_PER_STEP = 32
_NODES_PER_STEP = 256


_skip = msgspec.msgpack.Decoder(msgspec.Raw).decode
_unpack = msgspec.msgpack.Decoder(Skeleton).decode


class _MissingLibrary(TypeError):
    """The object is sound, but this process cannot hold it."""


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise _MissingLibrary(f"the object holds arrays that need {name}: pip install {name}") from error


def _parse_dtype(text: str) -> np.dtype[Any]:
    dtype: np.dtype[Any]
    if _TYPE_STRING.fullmatch(text):
        return np.dtype(text)
    if text.startswith("+"):
        _library("ml_dtypes")
        dtype = extension_dtype(text[1:])
    elif text.startswith("[") and len(text) <= _MAX_DTYPE_TEXT:
        try:
            fields = ast.literal_eval(text)
        except MemoryError:  # how Python's parser says that its stack is full
            raise ValueError("a dtype that is nested too deep") from None
        dtype = np.lib.format.descr_to_dtype(fields)
    else:
        raise ValueError("an unknown dtype")
    dtype_of(dtype)  # refuses references, which would make pointers of a peer's bytes
    return dtype


class _ObjectDecoder:
    def __init__(self, host: Array, device: View | None, device_offset: int) -> None:
        self._host, self._device, self._device_offset = host, device, device_offset
        self._copied = 0
        self._visited = 0
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self.blocks: list[object] = []

    def read_blocks(self, skeleton: Skeleton) -> Steps[None]:
        for block in skeleton.blocks():
            self.blocks.append(self._block(block))
            if len(self.blocks) % _BLOCKS_PER_STEP == 0:
                yield

    def _dtype(self, text: str) -> np.dtype[Any]:
        if text not in self._dtypes:
            self._dtypes[text] = _parse_dtype(text)
        return self._dtypes[text]

    def _extent(self, block: ArrayBlock, itemsize: int) -> tuple[int, int]:
        """A block's offset in its blob and its length, checked."""
        offset, nbytes, available = block.offset, math.prod(block.shape) * itemsize, len(self._host)
        if block.on_gpu:
            offset += self._device_offset
            available = -1 if self._device is None else self._device.nbytes
        if block.offset % ALIGNMENT or offset + nbytes > available:
            raise ValueError("an array outside the data")
        return offset, nbytes

    def _array(self, block: ArrayBlock, dtype: np.dtype[Any]) -> Any:
        offset, nbytes = self._extent(block, dtype.itemsize)
        if block.on_gpu:
            assert self._device is not None
            return gpu.carve(self._device, offset, nbytes, dtype, block.shape)
        return np.ndarray(block.shape, dtype, self._host[offset : offset + nbytes])

    def _tensor(self, block: ArrayBlock) -> Any:
        torch = _library("torch")
        dtype = vars(torch).get(block.dtype)
        if not isinstance(dtype, torch.dtype):
            raise ValueError("an unknown torch dtype")
        offset, nbytes = self._extent(block, tensor_dtype(dtype).itemsize)
        if block.on_gpu:
            assert self._device is not None
            tensor = gpu.carve_tensor(torch, self._device, offset, nbytes, dtype, block.shape)
        elif nbytes:
            # Not a view of another tensor, so that it can be detached in place.
            tensor = (
                torch.frombuffer(self._host[offset : offset + nbytes], dtype=dtype).view(block.shape).data
            )
        else:
            tensor = torch.empty(block.shape, dtype=dtype, device="cpu")
        if block.kind == "parameter":
            return torch.nn.Parameter(tensor, block.requires_grad)
        return tensor.requires_grad_() if block.requires_grad else tensor

    def _block(self, block: ArrayBlock) -> object:
        kind = block.kind
        if kind in ("torch", "parameter"):
            return self._tensor(block)
        if kind == "jax":
            _library("jax")
            dtype = self._dtype(block.dtype)
            array = self._array(block, dtype_of(dtype).storage if block.on_gpu else dtype)
            return to_jax(array, dtype, stream=None if self._device is None else self._device.stream)
        if block.on_gpu != (kind == "cupy"):
            raise ValueError("an array on the wrong device")
        if kind in ("numpy", "cupy"):
            return self._array(block, self._dtype(block.dtype))
        if kind == "memoryview":
            return self._array(block, self._dtype(block.dtype)).data
        itemsize = to_typed_array(block.dtype, memoryview(b"")).itemsize if kind == "array" else 1
        offset, nbytes = self._extent(block, itemsize)
        self._copied += nbytes
        if self._copied > len(self._host):
            raise ValueError("more bytes than were sent")
        data = self._host[offset : offset + nbytes].data
        if kind == "array":
            return to_typed_array(block.dtype, data)
        if kind == "str":
            return str(data, errors="surrogatepass")
        return bytes(data) if kind == "bytes" else bytearray(data)

    def values(self, nodes: list[Any] | bytes, depth: int) -> Steps[list[Any]]:
        if depth > MAX_DEPTH:
            raise ValueError(f"nesting deeper than {MAX_DEPTH}")
        if type(nodes) is not list:
            self._visited += len(nodes) >> 6
            return list(map(self.blocks.__getitem__, np.frombuffer(nodes, _INDEX).tolist()))  # type: ignore[arg-type]
        if _SIMPLE.issuperset(map(type, nodes)):
            self._visited += len(nodes) >> 4
            return nodes
        values = []
        for node in nodes:
            tag = node[0] if type(node) is list else None
            if tag in _COLLECTION_TYPES:
                _, items = node
                values.append(_COLLECTION_TYPES[tag]((yield from self.values(items, depth + 1))))
            elif tag in _MAPPING_TYPES:
                values.append((yield from self._mapping(_MAPPING_TYPES[tag], node, depth + 1)))
            elif type(node) in _SIMPLE:
                values.append(node)
            elif tag == _BLOCK and node[1] >= 0:
                values.append(self.blocks[node[1]])
            elif tag == NodeType.TABLE:
                values += yield from self._table(node, depth + 1)
            elif tag == NodeType.SCALARS:
                values.extend(np.frombuffer(node[2], self._dtype(node[1])))
            else:
                values.append(self._leaf(node))
            if self._ends_step(1):
                yield
        return values

    def _ends_step(self, nodes: int) -> bool:
        self._visited += nodes
        if ends := self._visited >= _NODES_PER_STEP:
            self._visited = 0
        return ends

    def _table(self, node: list[Any], depth: int) -> Steps[list[Any]]:
        items: Iterable[Any]
        match node:
            case [_, int(tag), bytes(packed), list(flat) | bytes(flat)] if tag in _COLLECTION_TYPES:
                kind = _COLLECTION_TYPES[tag]
                items = values = yield from self.values(flat, depth)
            case [_, NodeType.DICT, bytes(packed), list(keys) | bytes(keys), list(flat) | bytes(flat)]:
                kind, keys = dict, (yield from self.values(keys, depth))
                values = yield from self.values(flat, depth)
                items = zip(keys, values, strict=True)
            case _:
                raise ValueError("an unknown kind of table")
        lengths, remaining, rows = np.frombuffer(packed, _INDEX), iter(items), []
        if lengths.sum() != len(values):
            raise ValueError("a table of the wrong size")
        for length in lengths.tolist():
            rows.append(kind(islice(remaining, length)))
            if self._ends_step(1 + (length >> 4)):
                yield
        return rows

    def _mapping(self, kind: Any, node: list[Any], depth: int) -> Steps[object]:
        keys = yield from self.values(node[1], depth)
        pairs = dict(zip(keys, (yield from self.values(node[2], depth)), strict=True))
        mapping = pairs if kind is dict else kind(pairs)
        if kind is collections.OrderedDict:
            (attributes,) = yield from self.values(node[3:], depth)
            vars(mapping).update(attributes or {})
        return mapping

    def _leaf(self, node: object) -> object:
        match node:
            case [NodeType.INTEGER, bytes(data)]:
                return int.from_bytes(data, signed=True)
            case [NodeType.COMPLEX, float(real), float(imaginary)]:
                return complex(real, imaginary)
            case [NodeType.TEXT, bytes(data)]:
                return data.decode(errors="surrogatepass")
            case [NodeType.SCALAR, str(text), bytes(data)]:
                return np.ndarray((), self._dtype(text), bytearray(data))[()]
        raise ValueError("an unknown kind of value")


def _read_skeleton(host: Array) -> tuple[Skeleton, Array]:
    """The skeleton, and the bytes that hold the CPU blocks."""
    start = HEADER.size
    (length,) = HEADER.unpack_from(data := host.data)
    if length > min(MAX_PLAIN_BYTES, len(host) - start):
        raise ValueError("a skeleton that is too long")
    packed = data[start : start + length]
    _skip(packed)  # finds false lengths before any list is allocated for them
    return _unpack(packed), host[padded(start + length) :]


def _is_from_signal_handler(error: Exception) -> bool:
    """A handler runs between two bytecodes of any function, and is given that function's frame."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, callee in pairwise(frames):
        names, rest, _, values = inspect.getargvalues(callee)
        if any(each is caller for each in (*map(values.get, names), *values.get(rest or "", ()))):
            return True
    return False


def _raise_for(error: Exception, nbytes: int) -> NoReturn:
    """Say what `error` means, which came up in rebuilding an object of `nbytes`."""
    if isinstance(error, _MissingLibrary):
        raise TypeError(str(error)) from error.__cause__
    if isinstance(error, MemoryError):
        raise MemoryError(
            f"this rank ran out of memory while rebuilding a received object of {nbytes:,} bytes: free "
            "some, or have the bulk sent as arrays, which are not copied on arrival"
        ) from error
    if _is_from_signal_handler(error):
        raise error
    raise ValueError(f"the received object is malformed: {str(error)[:200]!r}") from error


def decode_steps(host: Array, device: View | None, device_offset: int, allow_pickle: bool) -> Steps[Any]:
    """Rebuild an object in short steps. Its device blob starts at `device_offset` in `device`.

    Its arrays share the blobs' memory. Nothing in the blobs is trusted: malformed ones raise ValueError.
    """
    try:
        skeleton, blocks = _read_skeleton(host)
        if allow_pickle or not skeleton.pickled:
            decoder = _ObjectDecoder(blocks, device, device_offset)
            if skeleton.indices:
                yield from decoder.read_blocks(skeleton)
            if not skeleton.pickled:
                return (yield from decoder.values([skeleton.root], 0))[0]
            data, *buffers = [decoder.blocks[index] for index in skeleton.pickled]
    except Exception as error:  # the array libraries each refuse nonsense in their own way
        _raise_for(error, len(host))
    if not allow_pickle:
        raise TypeError(
            "the sender pickled this object, and unpickling can run any code: pass allow_pickle=True here "
            "too if you trust it, or send only plain data and arrays"
        )

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return decoder.blocks[index]

    return Unpickler(io.BytesIO(data), buffers=buffers).load()  # type: ignore[arg-type]


def decode_outline(head: bytes) -> Steps[Any]:
    """In short steps, the object whose host blob begins with `head`, with an `ArrayBlock` for each block."""
    try:
        skeleton, blocks = _read_skeleton(np.frombuffer(head, np.uint8))
        if not skeleton.pickled:
            decoder = _ObjectDecoder(blocks, None, 0)
            for block in skeleton.blocks():
                decoder.blocks.append(block)
                if len(decoder.blocks) % _NODES_PER_STEP == 0:
                    yield
            return (yield from decoder.values([skeleton.root], 0))[0]
    except Exception as error:
        _raise_for(error, len(head))
    raise TypeError("the sender pickled this object, so it cannot be written into arrays: leave out into=")


def block_dtype(block: ArrayBlock) -> tuple[str, bool]:
    """The name of a block's element type, and whether its bytes are in the other order than ours."""
    if block.kind in ("torch", "parameter") or block.dtype.startswith("+"):
        return block.dtype.removeprefix("+"), False
    dtype = np.dtype(block.dtype) if block.kind == "array" else _parse_dtype(block.dtype)
    return dtype_of(dtype).name, not dtype.isnative
