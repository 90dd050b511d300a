"""Rebuilds an object from its blobs. Nothing in them is trusted."""

from __future__ import annotations

import ast
import importlib
import io
import math
import pickle
import re
from typing import Any

import msgspec
import numpy as np

from aiocomm._arrays import device as gpu
from aiocomm._arrays import layout
from aiocomm._arrays.dtypes import Array, dtype_of, extension_dtype
from aiocomm._arrays.layout import Block, Skeleton, Tag
from aiocomm._arrays.results import to_jax, to_typed_array
from aiocomm._arrays.tensors import tensor_dtype
from aiocomm._arrays.view import ALIGNMENT, View

_SIMPLE = {type(None), bool, int, float, str, bytes}
_COLLECTIONS = {int(tag): kind for kind, tag in layout.COLLECTIONS.items()}
_MAPPINGS = {int(tag): kind for kind, tag in layout.MAPPINGS.items()}
_TYPE_STRING = re.compile(r"[<>|][biufcSUVmM]\d+(\[\w+\])?")
_MAX_DTYPE_TEXT = 65536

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


class _Reader:
    def __init__(self, table: list[Block], host: Array, device: View | None, device_offset: int) -> None:
        self._host, self._device, self._device_offset = host, device, device_offset
        self._copied = 0
        self.blocks = [self._block(block) for block in table]

    def _extent(self, block: Block, itemsize: int) -> tuple[int, int]:
        """A block's offset in its blob and its length, checked."""
        offset, nbytes, available = block.offset, math.prod(block.shape) * itemsize, len(self._host)
        if block.on_gpu:
            offset += self._device_offset
            available = -1 if self._device is None else self._device.nbytes
        if block.offset % ALIGNMENT or offset + nbytes > available:
            raise ValueError("an array outside the data")
        return offset, nbytes

    def _array(self, block: Block, dtype: np.dtype[Any]) -> Any:
        offset, nbytes = self._extent(block, dtype.itemsize)
        if block.on_gpu:
            assert self._device is not None
            return gpu.carve(self._device, offset, nbytes, dtype, block.shape)
        return np.ndarray(block.shape, dtype, self._host[offset : offset + nbytes])

    def _tensor(self, block: Block) -> Any:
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

    def _block(self, block: Block) -> object:
        kind = block.kind
        if kind in ("torch", "parameter"):
            return self._tensor(block)
        if kind == "jax":
            _library("jax")
            dtype = _parse_dtype(block.dtype)
            array = self._array(block, dtype_of(dtype).storage if block.on_gpu else dtype)
            return to_jax(array, dtype, stream=None if self._device is None else self._device.stream)
        if block.on_gpu != (kind == "cupy"):
            raise ValueError("an array on the wrong device")
        if kind in ("numpy", "cupy"):
            return self._array(block, _parse_dtype(block.dtype))
        if kind == "memoryview":
            return self._array(block, _parse_dtype(block.dtype)).data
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

    def _items(self, nodes: list[Any], depth: int) -> list[Any]:
        if depth > layout.MAX_DEPTH:
            raise ValueError(f"nesting deeper than {layout.MAX_DEPTH}")
        if set(map(type, nodes)) <= _SIMPLE:
            return nodes
        return [self.value(node, depth) for node in nodes]

    def value(self, node: object, depth: int) -> object:
        if type(node) in _SIMPLE:
            return node
        match node:
            case [Tag.BLOCK, int(index)] if index >= 0:
                return self.blocks[index]
            case [int(tag), list(items)] if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](self._items(items, depth + 1))
            case [int(tag), list(keys), list(values), *rest] if tag in _MAPPINGS:
                pairs = dict(zip(self._items(keys, depth + 1), self._items(values, depth + 1), strict=True))
                mapping = pairs if tag == Tag.DICT else _MAPPINGS[tag](pairs)
                if tag == Tag.ORDERED_DICT:
                    (attributes,) = self._items(rest, depth + 1)
                    vars(mapping).update(attributes or {})
                return mapping
            case [Tag.INTEGER, bytes(data)]:
                return int.from_bytes(data, signed=True)
            case [Tag.COMPLEX, float(real), float(imaginary)]:
                return complex(real, imaginary)
            case [Tag.TEXT, bytes(data)]:
                return data.decode(errors="surrogatepass")
            case [Tag.SCALAR, str(text), bytes(data)]:
                return np.ndarray((), _parse_dtype(text), bytearray(data))[()]
        raise ValueError("an unknown kind of value")


def _read_skeleton(host: Array) -> tuple[Skeleton, Array]:
    """The skeleton, and the bytes that hold the CPU blocks."""
    start = layout.HEADER.size
    (length,) = layout.HEADER.unpack(host[:start].data)
    if length > min(layout.MAX_PLAIN_BYTES, len(host) - start):
        raise ValueError("a skeleton that is too long")
    packed = host[start : start + length].data
    _skip(packed)  # finds false lengths before any list is allocated for them
    return _unpack(packed), host[layout.padded(start + length) :]


def decode_object(host: Array, device: View | None, device_offset: int, allow_pickle: bool) -> Any:
    """The object whose host blob is `host`, and whose device blob starts at `device_offset` in `device`.

    Its arrays share the blobs' memory. Malformed blobs raise ValueError.
    """
    try:
        skeleton, blocks = _read_skeleton(host)
        if allow_pickle or not skeleton.pickled:
            reader = _Reader(skeleton.blocks, blocks, device, device_offset)
            if not skeleton.pickled:
                return reader.value(skeleton.root, 0)
            data, *buffers = [reader.blocks[index] for index in skeleton.pickled]
    except _MissingLibrary as error:
        raise TypeError(str(error)) from error.__cause__
    except MemoryError as error:
        raise MemoryError(
            f"this rank ran out of memory while rebuilding a received object of {len(host):,} bytes: free "
            "some, or have the bulk sent as arrays, which are not copied on arrival"
        ) from error
    except Exception as error:  # the array libraries each refuse nonsense in their own way
        raise ValueError(f"the received object is malformed: {str(error)[:200]!r}") from error
    if not allow_pickle:
        raise TypeError(
            "the sender pickled this object, and unpickling can run any code: pass allow_pickle=True here "
            "too if you trust it, or send only plain data and arrays"
        )

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return reader.blocks[index]

    return Unpickler(io.BytesIO(data), buffers=buffers).load()  # type: ignore[arg-type]
