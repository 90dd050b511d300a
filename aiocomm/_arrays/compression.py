"""The lossy codecs of `compress=`. Run them under `np.errstate(all="ignore")`.

A codec refuses values that it would spoil, such as a NaN among int8 blocks, and those travel as they are.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, Literal, Protocol, TypeAlias, get_args

import numpy as np

from aiocomm._arrays.dtypes import BFLOAT16, Array, DType
from aiocomm._arrays.kernels import ReduceOp, kernel_for

Compression: TypeAlias = Literal["bfloat16", "int8"]

#: How many elements share a scale. The scales add 1.6% to the bytes, and rounding costs normal data 0.7%.
_BLOCK = 256
_LEVELS = 127


class LossyCodec(Protocol):
    """Values are contiguous float32 or float64. `starts` are the indices, after 0, where arrays begin."""

    def encode(self, values: Array, starts: Sequence[int], limit: int) -> Array | None:
        """Fewer than `limit` bytes, or None."""

    def decode(self, payload: Array, starts: Sequence[int], values: Array) -> None:
        """Fill `values`. Raises ValueError if `payload` is not of the size that `encode` gives them."""


class _Bfloat16Codec:
    def __init__(self) -> None:
        kernel: Any = kernel_for(BFLOAT16, ReduceOp.SUM, 2, wide=True)
        self._widen, self._narrow = kernel.widen, kernel.narrow

    def encode(self, values: Array, starts: Sequence[int], limit: int) -> Array | None:
        if 2 * len(values) >= limit:
            return None
        if values.dtype != np.float32:
            sizes = np.abs(values)
            if ((sizes > 1e38) | (sizes < 1e-37) & (sizes > 0)).any():
                return None
            values = values.astype(np.float32)
        bits = np.empty(len(values), np.uint16)
        self._narrow(values, bits)
        return bits.view(np.uint8)

    def decode(self, payload: Array, starts: Sequence[int], values: Array) -> None:
        _check_size(payload, 2 * len(values))
        single = values if values.dtype == np.float32 else np.empty(len(values), np.float32)
        self._widen(payload.view(np.uint16), single)
        if single is not values:
            values[...] = single


class _Int8Codec:
    """The blocks' scales, and then a byte for each element. No block spans two arrays."""

    def encode(self, values: Array, starts: Sequence[int], limit: int) -> Array | None:
        edges = _edges(len(values), starts)
        head = len(edges) * values.itemsize
        if head + len(values) >= limit:
            return None
        scaled = np.abs(values)
        # Magnitudes order as their bits do, with NaN last, and NumPy compares integers faster.
        peaks = np.maximum.reduceat(scaled.view(f"i{values.itemsize}"), edges).view(values.dtype)
        info = np.finfo(values.dtype)
        if not peaks.max() < info.max / 2 or ((peaks < 2 * _LEVELS * info.tiny) & (peaks > 0)).any():
            return None
        payload = np.empty(head + len(values), np.uint8)
        np.divide(peaks, _LEVELS, payload[:head].view(values.dtype))
        _scale(values, np.where(peaks > 0, _LEVELS / peaks, 0), edges if starts else None, scaled)
        payload[head:].view(np.int8)[...] = np.rint(scaled, scaled)
        return payload

    def decode(self, payload: Array, starts: Sequence[int], values: Array) -> None:
        edges = _edges(len(values), starts) if starts else None
        head = (-(-len(values) // _BLOCK) if edges is None else len(edges)) * values.itemsize
        _check_size(payload, head + len(values))
        values[...] = payload[head:].view(np.int8)
        _scale(values, payload[:head].view(values.dtype), edges, values)


def _check_size(payload: Array, nbytes: int) -> None:
    if len(payload) != nbytes:
        raise ValueError(f"a rounded piece has {len(payload)} bytes, not {nbytes}")


def _edges(count: int, starts: Sequence[int]) -> Array:
    """Where each block begins."""
    if not starts:
        return np.arange(0, count, _BLOCK)
    return np.array([edge for lo, hi in pairwise([0, *starts, count]) for edge in range(lo, hi, _BLOCK)])


def _scale(values: Array, factors: Array, edges: Array | None, out: Array) -> None:
    """Multiply each block by its factor. Without `edges`, only the last block may be short."""
    if edges is not None:
        np.multiply(values, np.repeat(factors, np.diff(edges, append=len(values))), out)
        return
    whole = (blocks := len(values) // _BLOCK) * _BLOCK
    np.multiply(values[:whole].reshape(-1, _BLOCK), factors[:blocks, None], out[:whole].reshape(-1, _BLOCK))
    np.multiply(values[whole:], factors[-1], out[whole:])


def compression_of(value: object) -> Compression | None:
    """The compression that a name, in any case, stands for."""
    if value is None:
        return None
    names: tuple[Compression, ...] = get_args(Compression)
    for name in names:
        if isinstance(value, str) and value.strip().lower() == name:
            return name
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f'compress must be None, "bfloat16" or "int8", not {value!r}')


def check_compression(dtypes: Iterable[DType], op: ReduceOp) -> None:
    """Raise unless this is a sum or average with floats in it. A tree's other arrays stay exact."""
    if op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise ValueError(f'compress is for "sum" and "avg", not "{op}": leave it out')
    if (dtypes := list(dtypes)) and not any(dtype.category == "float" for dtype in dtypes):
        names = " or ".join(sorted({dtype.name for dtype in dtypes}))
        raise TypeError(f"compress rounds floats, not {names}: leave it out")


@functools.cache
def codec_for(compression: Compression | None, dtype: DType) -> LossyCodec | None:
    if compression is None or dtype.category != "float" or dtype.itemsize > 8:
        return None
    return _Int8Codec() if compression == "int8" else _Bfloat16Codec()
