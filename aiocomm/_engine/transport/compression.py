"""Lossless compression of numbers whose type is not known. No I/O.

A *plane* is one byte of every element, such as the one with a float's sign and exponent. A sample shows
which planes are far from random. Those go through zstd's entropy coder, and the rest stay as they are.

    size, width, mask of the coded planes;  the parts, highest bytes first;  what is left of an element

A coded plane is in blocks, each behind its length. A length of 0 means that the block is as it was.
"""

from __future__ import annotations

import math
import struct
from time import thread_time

import numpy as np

from aiocomm._engine.transport.link import Array
from aiocomm._net import ProtocolError
from aiocomm._runtime import zstd

_PREFIX, _LENGTH = struct.Struct("<IBB"), struct.Struct("<I")
_WIDTHS = (1, 2, 4, 8)
_UNSIGNED = {width: np.dtype(f"<u{width}") for width in _WIDTHS}
_SAMPLES = 1024
_FIRST_BINS = np.arange(8, dtype=np.uint16) << 8
#: Each count's term in an entropy, in bits.
_BITS = np.array([0, *(n / _SAMPLES * np.log2(_SAMPLES / n) for n in range(1, _SAMPLES + 1))])
#: A random plane seems to have 7.8 bits in so small a sample.
_MOST_BITS = 7.0
#: zstd would cut there anyway, and the allocator keeps results of this size without page faults.
_BLOCK = 128 << 10
#: Less than this is not worth sampling.
SMALLEST = 16 << 10


def survey(data: Array) -> tuple[int, float]:
    """The mask of those of eight planes that are worth coding, and the share of `data` that it would save."""
    words = data[: len(data) & -8].view(np.uint64)
    # An odd step does not keep to one column of a matrix.
    sample = words[:: (len(words) // _SAMPLES - 1) | 1][:_SAMPLES].copy().view(np.uint8).reshape(-1, 8)
    counts = np.bincount((sample + _FIRST_BINS).reshape(-1), minlength=8 << 8)
    planes = enumerate(_BITS[counts].reshape(8, -1).sum(axis=1).tolist())
    coded = {plane: bits for plane, bits in planes if bits < _MOST_BITS}
    return sum(1 << plane for plane in coded), sum(8 - bits for bits in coded.values()) / 64


def _halves(width: int, mask: int) -> tuple[int, int, int]:
    half = width // 2
    return half, mask & (1 << half) - 1, mask >> half


class PlaneCodec:
    """Packs up to `limit` bytes at a time, for one thread at a time.

    Its buffers are its own, since new ones of this size would cost a page fault for every 4 KiB.
    """

    def __init__(self, limit: int) -> None:
        # Numbers seldom repeat, so the search for matches is cut to the least.
        self._compressor = zstd.Compressor(level=1, min_match=7, hash_log=6, chain_log=6)
        self._packed, self._end = np.empty(limit + limit // 64 + 1024, np.uint8), 0
        self._halves = {half: np.empty(limit // half // 2, _UNSIGNED[half]) for half in _WIDTHS[:-1]}

    def pack(self, data: Array, mask: int, deadline: float = math.inf) -> memoryview:
        """The bytes `data` with the planes in `mask` coded, until the next call. Rarely, that is longer.

        No block is coded once `thread_time()` is past `deadline`.
        """
        width = 8
        while width > 1 and (halves := _halves(width, mask))[1] == halves[2]:
            width, mask, _ = halves
        whole, self._end = len(data) & -width, 0
        self._append(_PREFIX.pack(len(data), width, mask))
        self._split(data[:whole].view(_UNSIGNED[width]), mask, deadline)
        self._append(data[whole:].data)
        return self._packed.data[: self._end]

    def unpack(self, packed: memoryview, room: Array) -> Array:
        """The bytes that were packed, in `room`. Raises ProtocolError, also if they would not fit."""
        try:
            size, width, mask = _PREFIX.unpack_from(packed)
            if size > len(room) or width not in _WIDTHS or mask >> width:
                raise ValueError(f"it claims {size} bytes, with planes {mask:#b} of {width}")
            target = room[: size & -width].view(_UNSIGNED[width])
            values, rest = self._merge(packed[_PREFIX.size :], target, mask)
            if values is not target:
                target[:] = values
            room.data[target.nbytes : size] = rest
        except (ValueError, struct.error) as error:
            raise ProtocolError(f"a compressed frame is malformed ({error})") from None
        return room[:size]

    def _append(self, part: bytes | memoryview) -> None:
        start, self._end = self._end, self._end + len(part)
        self._packed.data[start : self._end] = part

    # NumPy narrows and widens whole vectors at a time, which is several times faster than a strided copy.

    def _split(self, values: Array, mask: int, deadline: float) -> None:
        if not mask:
            self._append(values.view(np.uint8).data)
        elif values.itemsize == 1:
            for start in range(0, len(values), _BLOCK):
                block = values.data[start : start + _BLOCK]
                coded = self._compressor.compress(block) if thread_time() < deadline else b""
                self._append(_LENGTH.pack(len(coded)))
                self._append(coded or block)
        else:
            width, low_mask, high_mask = _halves(values.itemsize, mask)
            half = self._halves[width][: len(values)]
            self._split(np.right_shift(values, 8 * width, out=half, casting="unsafe"), high_mask, deadline)
            np.copyto(half, values, casting="unsafe")
            self._split(half, low_mask, deadline)

    def _merge(self, packed: memoryview, target: Array, mask: int) -> tuple[Array, memoryview]:
        """The values for `target`, there or elsewhere, from the front of `packed`; and the rest of that."""
        if not mask:
            return np.frombuffer(packed, target.dtype, len(target)), packed[target.nbytes :]
        if target.itemsize == 1:
            for start in range(0, len(target), _BLOCK):
                block, (length,) = target.data[start : start + _BLOCK], _LENGTH.unpack_from(packed)
                end = _LENGTH.size + (length or len(block))
                stored, packed = packed[_LENGTH.size : end], packed[end:]
                block[:] = zstd.decompress(stored, len(block)) if length else stored
            return target, packed
        width, low_mask, high_mask = _halves(target.itemsize, mask)
        half = self._halves[width][: len(target)]
        target[:], packed = self._merge(packed, half, high_mask)
        target <<= 8 * width
        low, packed = self._merge(packed, half, low_mask)
        target |= low
        return target, packed
