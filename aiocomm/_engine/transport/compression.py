"""Lossless compression of numbers whose type is not known. No I/O.

A *plane* is one byte of every element, such as the one with a float's sign and exponent. A sample shows
which planes are far from random. Those go through zstd's entropy coder, and the rest stay as they are.

    size, width, mask of the coded planes;  the parts, lowest bytes first;  what is left of an element
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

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


class Codec:
    """For one thread at a time."""

    def __init__(self) -> None:
        # Numbers seldom repeat, so the search for matches is cut to the least.
        self._compressor = zstd.Compressor(level=1, min_match=7, hash_log=6, chain_log=6)

    def pack(self, data: Array, mask: int) -> bytes:
        """The bytes `data`, with the planes in `mask` coded. Rarely, that is longer."""
        width = 8
        while width > 1 and (halves := _halves(width, mask))[1] == halves[2]:
            width, mask, _ = halves
        whole = len(data) & -width
        parts = self._split(data[:whole].view(_UNSIGNED[width]), mask)
        return b"".join([_PREFIX.pack(len(data), width, mask), *parts, data[whole:].data])

    def unpack(self, packed: memoryview, room: Array) -> Array:
        """The bytes that were packed, in `room`. Raises ProtocolError, also if they would not fit."""
        try:
            size, width, mask = _PREFIX.unpack_from(packed)
            if size > len(room) or width not in _WIDTHS or mask >> width:
                raise ValueError(f"it claims {size} bytes, with planes {mask:#b} of {width}")
            whole = size & -width
            values, rest = self._merge(packed[_PREFIX.size :], whole // width, width, mask, room[:whole])
            if width == 1 or not mask:
                room[:whole] = values.view(np.uint8)
            room.data[whole:size] = rest
        except (ValueError, struct.error) as error:
            raise ProtocolError(f"a compressed frame is malformed ({error})") from None
        return room[:size]

    # NumPy narrows and widens whole vectors at a time, which is several times faster than a strided copy.

    def _split(self, values: Array, mask: int) -> Iterator[bytes | memoryview]:
        if not mask:
            yield values.data
        elif values.itemsize == 1:
            coded = self._compressor.compress(values.data)
            yield from (_LENGTH.pack(len(coded)), coded)
        else:
            half, low_mask, high_mask = _halves(values.itemsize, mask)
            yield from self._split(values.astype(_UNSIGNED[half]), low_mask)
            high = np.empty(len(values), _UNSIGNED[half])
            yield from self._split(np.right_shift(values, 8 * half, out=high, casting="unsafe"), high_mask)

    def _merge(
        self, packed: memoryview, count: int, width: int, mask: int, room: Array | None = None
    ) -> tuple[Array, memoryview]:
        """`count` elements from the front of `packed`, and the rest of it."""
        if not mask:
            return np.frombuffer(packed, _UNSIGNED[width], count), packed[count * width :]
        if width == 1:
            end = _LENGTH.size + _LENGTH.unpack_from(packed)[0]
            plane = zstd.decompress(packed[_LENGTH.size : end], count)
            return np.frombuffer(plane, np.uint8, count), packed[end:]
        half, low_mask, high_mask = _halves(width, mask)
        low, packed = self._merge(packed, count, half, low_mask)
        high, packed = self._merge(packed, count, half, high_mask)
        values = np.empty(count, _UNSIGNED[width]) if room is None else room.view(_UNSIGNED[width])
        values[:] = high
        values <<= 8 * half
        values |= low
        return values, packed
