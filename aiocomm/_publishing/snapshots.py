"""The publisher's versions: the caller's arrays cut into chunks, copied, and compared with the last ones."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from aiocomm._arrays import Encoded, View, encode_object
from aiocomm._arrays.dtypes import Array
from aiocomm._arrays.objects import padded
from aiocomm._arrays.stream import LARGE
from aiocomm._arrays.view import ALIGNMENT
from aiocomm._publishing import deltas
from aiocomm._publishing.background import BackgroundEnd, to_the_end
from aiocomm._publishing.extents import Extents
from aiocomm._publishing.messages import Chunk, Part
from aiocomm._publishing.staging import Marks, mark_streams

# A relay passes on only whole chunks, so each hop adds the time of one. But small ones cost more to handle.
SMALLEST_CHUNK, LARGEST_CHUNK = 256 << 10, 1 << 20
_CHUNKS_WANTED = 128


class Payload(NamedTuple):
    """An object that is still in the caller's arrays."""

    encoded: Encoded
    marks: Marks

    @classmethod
    def of(cls, obj: object, allow_pickle: bool) -> Payload:
        """On the caller's thread. Raises TypeError or ValueError for what cannot travel."""
        encoded = encode_object(obj, allow_pickle)
        return cls(encoded, mark_streams(view for _, view in _without_padding(encoded.device, 0)))


def _without_padding(views: list[View], start: int) -> Iterator[tuple[int, View]]:
    """Padding on a GPU is uninitialised. It follows an array that ends unaligned, or is empty."""
    after_empty = False
    for offset, view in zip(accumulate((view.nbytes for view in views), initial=start), views, strict=False):
        if not (offset % ALIGNMENT or after_empty):
            yield offset, view
        after_empty = view.device is not None and not view.nbytes


def _cut(extents: Extents, total: int) -> Iterator[Chunk]:
    """Large arrays get chunks of their own, so a change in the size of one thing leaves the others' alone."""
    size = min(max(1 << (total // _CHUNKS_WANTED).bit_length() >> 1, SMALLEST_CHUNK), LARGEST_CHUNK)
    run = None
    for offset, view in extents:
        if run and (view.nbytes >= LARGE or offset + view.nbytes - run.offset > size):
            yield run
            run = None
        if view.nbytes >= LARGE:
            width: Any = math.gcd(view.dtype.itemsize, 8)
            for start in range(0, view.nbytes, size):
                yield Chunk(offset + start, min(size, view.nbytes - start), width, b"")
        else:
            run = run or Chunk(offset, 0, 2, b"")
            run.nbytes = offset + view.nbytes + view.nbytes % 2 - run.offset
    if run:
        yield run


class WeightSnapshot:
    """One version, as the publisher holds it."""

    def __init__(self, number: int, pairs: bool) -> None:
        self.number, self.pairs = number, pairs
        self.chunks: list[Chunk] = []
        #: For each chunk: our copy, the caller's arrays, or None once it is let go of.
        self.data: list[Array | Extents | None] = []
        self.nbytes = self.chunk_size = 0
        #: The parts, packed for sending, and whether that is all of them.
        self.manifests: list[bytes] = []
        self.complete = False
        #: By chunk: the digest that it had in the version before, and the delta from that.
        self.steps: dict[int, tuple[bytes, bytes]] = {}

    async def read(self, index: int, end: BackgroundEnd) -> Array | None:
        data, chunk = self.data[index], self.chunks[index]
        if isinstance(data, Extents):
            # A copy, since it may still be waiting to be sent when the caller has its arrays back.
            return np.array(await end.copying(data.on_gpu, data.read, chunk.offset, chunk.nbytes))
        return data

    async def add(
        self,
        payload: Payload,
        end: BackgroundEnd,
        retain: bool,
        base: WeightSnapshot | None,
        spare: WeightSnapshot | None,
    ) -> Part:
        """Append a part. Its copy takes over the memory of `spare`, which may be `base`."""
        encoded, first = payload.encoded, len(self.chunks)
        head, *host = encoded.host
        total = encoded.host_bytes + encoded.device_bytes
        placed = [*_without_padding(host, head.nbytes), *_without_padding(encoded.device, encoded.host_bytes)]
        extents = Extents(placed, end.stager)
        chunks = list(_cut(extents, total))
        self.chunks += chunks
        self.data += [extents] * len(chunks)
        if retain:
            self._allocate(max(first, len(spare.data) if spare else 0))
        remaining = iter(range(first, len(self.chunks)))

        def work() -> None:
            for index in remaining:
                end.check()
                chunk = self.chunks[index]
                data = extents.read(chunk.offset, chunk.nbytes)
                if retain:
                    data = self._copy(index, data, base, spare)
                chunk.digest = deltas.digest_of(data)

        if payload.marks:
            await end.in_worker(end.stager.follow, payload.marks)
        if len(chunks) > 1 or extents.on_gpu:
            shares = [end.in_worker(work) for _ in range(min(end.workers, len(chunks)))]
            for error in await to_the_end(asyncio.gather(*shares, return_exceptions=True)):
                if error is not None:
                    raise error
        else:
            work()
        self.nbytes += sum(chunk.nbytes for chunk in chunks)
        self.chunk_size = max([self.chunk_size, *(chunk.nbytes for chunk in chunks)])
        return Part(bytes(head.owner), encoded.host_bytes, encoded.device_bytes, chunks)

    def _allocate(self, first: int) -> None:
        """For chunks that have no memory to take over. One large block gets huge pages, and fills sooner."""
        bounds = list(accumulate((padded(chunk.nbytes) for chunk in self.chunks[first:]), initial=0))
        block = np.empty(bounds[-1], np.uint8)
        self.data[first:] = [
            block[start:][: chunk.nbytes] for start, chunk in zip(bounds, self.chunks[first:], strict=False)
        ]

    def _memory_like(self, index: int, chunk: Chunk) -> Array | None:
        data = self.data[index] if index < len(self.data) else None
        return data if isinstance(data, np.ndarray) and len(data) == chunk.nbytes else None

    def _copy(
        self, index: int, new: Array, base: WeightSnapshot | None, spare: WeightSnapshot | None
    ) -> Array:
        chunk = self.chunks[index]
        old = None if base is None else base._memory_like(index, chunk)
        copy = self._memory_like(index, chunk)
        if spare is not None and index < len(spare.data):
            copy, spare.data[index] = spare._memory_like(index, chunk), None
        if copy is None:
            copy = np.empty(chunk.nbytes, np.uint8)
        if base is None or old is None:
            copy[:] = new
        elif (delta := deltas.update(old, new, chunk.width, copy)) is not None:
            self.steps[index] = base.chunks[index].digest, delta
        self.data[index] = copy
        return copy
