"""A chunk's digest, and the lossless difference between two versions of it.

A delta lists the elements that changed: the gaps between their indices, and their differences as integers.
A training step moves most of them to a neighbouring value, so with the bytes of equal significance put
together, zstd leaves little more than a byte for each.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import xxhash

from aiocomm._arrays.dtypes import Array
from aiocomm._runtime import zstd

#: With more of its elements changed than this, a chunk travels whole.
DENSEST = 0.25

_ELEMENTS = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}
#: Added to differences, so that small negative ones have zeros in their high bytes too.
_BIAS = 128
_SAMPLES = 251
_STEP_OVERHEAD = 400


class _Codecs(threading.local):
    def __init__(self) -> None:
        # Only runs of zeros are worth matching. The rest is left to the entropy coder, which is quicker.
        self.compress = zstd.Compressor(level=1, min_match=7, hash_log=6, chain_log=6).compress


_codecs = _Codecs()


def digest_of(data: Array) -> bytes:
    return xxhash.xxh3_128_digest(data.data)


def _changed(old: Array, new: Array) -> Array | None:
    """The indices at which they differ, unless there are too many."""
    step = len(new) // _SAMPLES | 1
    if np.count_nonzero(old[::step] != new[::step]) > 2 * DENSEST * _SAMPLES:
        return None
    differs = np.empty(len(new) + -len(new) % 8, np.bool_)
    differs[len(new) :] = False
    np.not_equal(old, new, out=differs[: len(new)])
    # Finding the groups of eight with any change, and searching only those, takes half the time.
    groups = differs.view(np.uint64)
    (hit,) = groups.astype(np.bool_).nonzero()
    (within,) = groups.take(hit).view(np.bool_).nonzero()
    if len(within) > DENSEST * len(new):
        return None
    indices: Array = hit.take(within >> 3) << 3 | within & 7
    return indices


def _planes(values: Array) -> bytes:
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _values(planes: Array, dtype: np.dtype[np.generic]) -> Array:
    interleaved = np.empty((planes.shape[1], len(planes)), np.uint8)
    for column, plane in enumerate(planes):  # a transposed copy would loop over the short axis
        interleaved[:, column] = plane
    return interleaved.view(dtype).ravel()


def update(old: Array, new: Array, width: int, target: Array) -> bytes | None:
    """Copy the bytes `new` to `target`, which may be `old`, and give the delta if few have changed."""
    before, after = old.view(_ELEMENTS[width]), new.view(_ELEMENTS[width])
    indices = _changed(before, after)
    if indices is None:
        target[:] = new
        return None
    values = after.take(indices)
    differences = values - before.take(indices) + _BIAS
    if target is old:
        before[indices] = values
    else:
        target[:] = new
    indices[1:] = indices[1:] - indices[:-1]
    gaps = indices.astype(np.min_scalar_type(indices.max(initial=0)))
    return _codecs.compress(bytes([gaps.itemsize]) + _planes(gaps) + _planes(differences))


def apply(delta: bytes, data: Array, width: int) -> None:
    """Change the bytes `data` in place. Raises ValueError for what is no delta of so many bytes."""
    elements = data.view(_ELEMENTS[width])
    fields = zstd.decompress(delta, 1 + len(elements) * (4 + width))
    if not fields or (gap_width := fields[0]) not in (1, 2, 4):
        raise ValueError("a malformed delta")
    planes = np.frombuffer(fields, np.uint8, offset=1).reshape(gap_width + width, -1)
    indices = _values(planes[:gap_width], _ELEMENTS[gap_width]).astype(np.intp).cumsum()
    if len(indices) and indices[-1] >= len(elements):
        raise ValueError("a delta that reaches past its chunk")
    np.add.at(elements, indices, _values(planes[gap_width:], elements.dtype) - _BIAS)


class _CachedDeltas(NamedTuple):
    digest: bytes
    deltas: list[bytes]
    nbytes: int


class DeltaCache:
    """Recent deltas, found by a chunk's index and the digest that they start from."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._steps: OrderedDict[tuple[int, bytes], _CachedDeltas] = OrderedDict()

    def add(self, index: int, base: bytes, digest: bytes, deltas: list[bytes]) -> None:
        if replaced := self._steps.pop((index, base), None):
            self.nbytes -= replaced.nbytes
        step = self._steps[index, base] = _CachedDeltas(
            digest, deltas, sum(map(len, deltas)) + _STEP_OVERHEAD
        )
        self.nbytes += step.nbytes

    def trim(self, nbytes: int) -> None:
        """Forget the oldest, until the rest fit."""
        while self.nbytes > nbytes:
            self.nbytes -= self._steps.popitem(last=False)[1].nbytes

    def path(self, index: int, base: bytes, digest: bytes, nbytes: int) -> list[bytes] | None:
        """The deltas that lead from `base` to `digest`, if they are smaller than the chunk's `nbytes`."""
        deltas: list[bytes] = []
        while step := self._steps.get((index, base)):
            deltas += step.deltas
            if (nbytes := nbytes - step.nbytes) < 0:
                break
            if (base := step.digest) == digest:
                return deltas
        return None
