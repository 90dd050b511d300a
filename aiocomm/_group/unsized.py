"""Calls whose receivers do not know the sizes: uneven arrays, and objects.

A collective exchanges the sizes first, and its sequel allocates the result and moves the data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from aiocomm import _arrays as arrays
from aiocomm._arrays import (
    Bytes,
    Place,
    View,
    current_place,
    decode_object,
    encode_object,
    new_bytes,
    view_of,
)
from aiocomm._diagnostics import Signature
from aiocomm._engine.receiving import Receive
from aiocomm._engine.transport.link import NOTHING, Array
from aiocomm._group.describe import Describer
from aiocomm._group.requests import Request, array_signature, bare_signature
from aiocomm._group.settings import Settings, rank_in
from aiocomm.backends.protocol import Operation, Primitive


class Unsized:
    def __init__(self, describer: Describer, settings: Settings) -> None:
        self._describer = describer
        self._rank, self._size = describer.rank, describer.size
        self._settings = settings
        #: Replaceable by a receiver of large objects that would rather reuse memory than fault in more.
        self.new_host_bytes: Callable[[int], View] = partial(new_bytes, place=None)

    def allgatherv(self, x: Any) -> Request:
        return self._uneven("allgatherv", "allgather", [view_of(x)])

    def alltoallv(self, xs: Any) -> Request:
        return self._uneven("alltoallv", "alltoall", self._describer.one_for_each_rank(xs, "xs"))

    def _uneven(self, op: str, kind: Primitive, sources: list[View]) -> Request:
        first = sources[0]
        row = first.shape[1:]
        for source in sources:
            if not source.shape:
                raise ValueError(f"{op} joins along the first axis, and {source} has none: reshape it to [1]")
            if (source.dtype, source.shape[1:], source.device) != (first.dtype, row, first.device):
                raise ValueError(
                    f"{op} needs one dtype and device, and only first axes may differ: {first}, {source}"
                )
        counts = (sum(source.size for source in sources), 0)
        signature = array_signature(op, first.dtype, (-1, *row), first.device is not None, None, None, counts)
        operation = Operation(kind, sources, (), send_bytes=[source.nbytes for source in sources])
        on_backend = self._describer.for_backend(first)
        place = None if first.device is None else current_place(first.device)

        def sequel(sizes: Array) -> Request:
            rows = sizes.ravel().tolist()
            target = arrays.new_like(first, (sum(rows), *row), place)
            operation.targets = [target]
            operation.recv_bytes = [count * math.prod(row) * first.dtype.itemsize for count in rows]
            return self._describer.collective(signature, operation, partial(arrays.split_rows, target, rows))

        own_rows = [source.shape[0] for source in sources]
        return self._sizes_first(signature, kind, own_rows, sequel, operation if on_backend else None)

    def broadcast_object(self, obj: object, root: Any, allow_pickle: bool) -> Request:
        root = rank_in(self._size, root, "root")
        signature = bare_signature("broadcast_object", root)
        encoded = encode_object(obj, allow_pickle) if root == self._rank else None
        on_host = Operation("broadcast", encoded.host if encoded else (), (), None, root)
        on_gpu = Operation("broadcast", encoded.device if encoded else (), (), None, root)
        place = current_place(self._settings.device)

        def sequel(sizes: Array) -> Request:
            host_bytes, gpu_bytes = sizes.tolist()
            decode = None
            if encoded is None:
                host, gpu = self._allocate(on_host, host_bytes, on_gpu, gpu_bytes, place)
                decode = partial(decode_object, host, gpu, 0, allow_pickle)
            request = self._describer.on_host(
                signature, on_host, decode, beside=on_gpu if gpu_bytes else None
            )
            request.result = obj
            return request

        sizes = [encoded.host_bytes, encoded.device_bytes] if encoded else [0, 0]
        return self._sizes_first(
            signature, "broadcast", sizes, sequel, on_gpu if on_gpu.sources else None, root
        )

    def allgather_object(self, obj: object, allow_pickle: bool, op: str = "allgather_object") -> Request:
        signature = bare_signature(op)
        encoded = encode_object(obj, allow_pickle)
        on_host, on_gpu = Operation("allgather", encoded.host, ()), Operation("allgather", encoded.device, ())
        place = current_place(encoded.device[0].device if encoded.device else self._settings.device)

        def sequel(sizes: Array) -> Request:
            on_host.recv_bytes, on_gpu.recv_bytes = sizes.T.tolist()
            ends, gpu_ends = ([0, *accumulate(each.recv_bytes)] for each in (on_host, on_gpu))
            host, gpu = self._allocate(on_host, ends[-1], on_gpu, gpu_ends[-1], place)

            def decode() -> list[Any]:
                parts = zip(ends, ends[1:], gpu_ends, strict=False)
                return [decode_object(host[lo:hi], gpu, offset, allow_pickle) for lo, hi, offset in parts]

            return self._describer.on_host(signature, on_host, decode, beside=None if gpu is None else on_gpu)

        sizes = [encoded.host_bytes, encoded.device_bytes]
        return self._sizes_first(signature, "allgather", sizes, sequel, on_gpu if on_gpu.sources else None)

    def send_object(self, obj: object, dst: Any, allow_pickle: bool) -> Request:
        dst = rank_in(self._size, dst, "dst")
        encoded = encode_object(obj, allow_pickle)
        on_gpu = encoded.device if encoded.device_bytes else ()
        return self._describer.message_to(bare_signature("send_object"), dst, encoded.host, on_gpu)

    def recv_object(self, src: Any, allow_pickle: bool) -> Request:
        src = None if src is None else rank_in(self._size, src, "src")
        signature = bare_signature("recv_object")
        request = Request(signature, None)
        place = current_place(self._settings.device)

        def allocate(host_bytes: int, gpu_bytes: int) -> Bytes:
            on_host, on_gpu = Operation("recv", (), ()), Operation("recv", (), ())
            host, gpu = self._allocate(on_host, host_bytes, on_gpu, gpu_bytes, place)
            request.operation = None if gpu is None else on_gpu
            request.finish = partial(decode_object, host, gpu, 0, allow_pickle)
            return arrays.bytes_of(on_host.targets)

        request.message = Receive(src, signature.digest, NOTHING, allocate)
        return request

    def _allocate(
        self, on_host: Operation, host_bytes: int, on_gpu: Operation, gpu_bytes: int, place: Place | None
    ) -> tuple[Array, View | None]:
        """Give both operations a blob of bytes to fill. `place` was the caller's, at the call."""
        host, gpu = self.new_host_bytes(host_bytes), None
        if gpu_bytes > 0:
            place = place or current_place(None) or Place(0)
            device = self._settings.choose_device(place.device)
            gpu = new_bytes(gpu_bytes, place if place.device == device else Place(device))
        on_host.targets, on_gpu.targets = [host], [] if gpu is None else [gpu]
        return host.owner, gpu

    def _sizes_first(
        self,
        signature: Signature,
        kind: Primitive,
        own: Sequence[int],
        sequel: Callable[[Array], Request],
        operation: Operation | None,
        root: int = 0,
    ) -> Request:
        """Exchange `own` as `kind` does. `operation` is prepared now, to follow the caller's stream."""
        given = np.array(own, np.int64)
        sizes = np.empty((self._size, len(own)), np.int64) if kind == "allgather" else given.copy()
        block = [sizes.nbytes // self._size] * self._size
        exchange = Operation(kind, [view_of(given)], [view_of(sizes)], None, root, block, block)
        request = self._describer.on_host(signature, exchange, beside=operation)
        request.sequel = partial(sequel, sizes)
        return request
