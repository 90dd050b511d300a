"""Plans calls whose receivers do not know the sizes: uneven arrays, and objects.

A collective has two phases. The first exchanges the sizes, and the second allocates and moves the data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np

from aiocomm import _arrays as arrays
from aiocomm._arrays import Place, View, current_place, decode_steps, encode_object, new_bytes, view_of
from aiocomm._arrays.view import aligned_bytes
from aiocomm._diagnostics import Signature
from aiocomm._engine.lane import Lane, Program
from aiocomm._engine.op import CollectiveOp, Op, RecvOp
from aiocomm._engine.transport.link import NOTHING, Array
from aiocomm._group.planner import Planner
from aiocomm._group.settings import Settings, rank_in
from aiocomm._group.signatures import array_signature, bare_signature
from aiocomm.backends.protocol import Operation, Primitive


class VariablePlanner:
    def __init__(self, planner: Planner, settings: Settings) -> None:
        self._planner, self._settings = planner, settings
        self._rank, self._size = planner.rank, planner.size

    def allgatherv(self, x: Any) -> Op:
        return self._uneven("allgatherv", "allgather", [view_of(x)])

    def alltoallv(self, xs: Any) -> Op:
        return self._uneven("alltoallv", "alltoall", self._planner.one_for_each_rank(xs, "xs"))

    def _uneven(self, op: str, kind: Primitive, sources: list[View]) -> Op:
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
        on_backend = self._planner.for_backend(first)
        place = None if first.device is None else current_place(first.device)

        def second_phase(sizes: Array) -> CollectiveOp:
            rows = sizes.ravel().tolist()
            target = arrays.new_like(first, (sum(rows), *row), place)
            operation.targets = [target]
            operation.recv_bytes = [count * math.prod(row) * first.dtype.itemsize for count in rows]
            return self._planner.collective(signature, operation, partial(arrays.split_rows, target, rows))

        own_rows = [source.shape[0] for source in sources]
        return self._sizes_first(signature, kind, own_rows, second_phase, operation if on_backend else None)

    def broadcast_object(self, obj: object, root: Any, allow_pickle: bool) -> Op:
        root = rank_in(self._size, root, "root")
        signature = bare_signature("broadcast_object", root)
        encoded = encode_object(obj, allow_pickle) if root == self._rank else None
        on_host = Operation("broadcast", encoded.host if encoded else (), (), None, root)
        on_gpu = Operation("broadcast", encoded.device if encoded else (), (), None, root)
        place = current_place(self._settings.device)

        def second_phase(sizes: Array) -> CollectiveOp:
            host_bytes, gpu_bytes = sizes.tolist()
            decoding = None
            if encoded is None:
                host, gpu = self._allocate(host_bytes, gpu_bytes, place)
                on_host.targets, on_gpu.targets = [view_of(host)], [gpu] if gpu else []
                decoding = decode_steps(host, gpu, 0, allow_pickle)
            sized = _sized(signature, host_bytes + gpu_bytes)
            planned = self._planner.on_host(sized, on_host, beside=on_gpu if gpu_bytes else None)
            planned.result, planned.steps = obj, decoding
            return planned

        sizes = [encoded.host_bytes, encoded.device_bytes] if encoded else [0, 0]
        return self._sizes_first(
            signature, "broadcast", sizes, second_phase, on_gpu if on_gpu.sources else None, root
        )

    def allgather_object(self, obj: object, allow_pickle: bool, op: str = "allgather_object") -> Op:
        encoded = encode_object(obj, allow_pickle)
        signature = _sized(bare_signature(op), encoded.host_bytes + encoded.device_bytes)
        on_host, on_gpu = Operation("allgather", encoded.host, ()), Operation("allgather", encoded.device, ())
        place = current_place(encoded.device[0].device if encoded.device else self._settings.device)

        def second_phase(sizes: Array) -> CollectiveOp:
            on_host.recv_bytes, on_gpu.recv_bytes = sizes.T.tolist()
            ends, gpu_ends = ([0, *accumulate(each.recv_bytes)] for each in (on_host, on_gpu))
            host, gpu = self._allocate(ends[-1], gpu_ends[-1], place)
            on_host.targets, on_gpu.targets = [view_of(host)], [gpu] if gpu else []

            def decode() -> Generator[None, None, list[Any]]:
                objects = []
                for start, end, offset in zip(ends, ends[1:], gpu_ends, strict=False):
                    objects.append((yield from decode_steps(host[start:end], gpu, offset, allow_pickle)))
                    yield
                return objects

            planned = self._planner.on_host(signature, on_host, beside=None if gpu is None else on_gpu)
            planned.steps = decode()
            return planned

        sizes = [encoded.host_bytes, encoded.device_bytes]
        return self._sizes_first(
            signature, "allgather", sizes, second_phase, on_gpu if on_gpu.sources else None
        )

    def send_object(self, obj: object, dst: Any, allow_pickle: bool) -> Op:
        dst = rank_in(self._size, dst, "dst")
        encoded = encode_object(obj, allow_pickle)
        on_gpu = encoded.device if encoded.device_bytes else ()
        signature = _sized(bare_signature("send_object"), encoded.host_bytes + encoded.device_bytes)
        return self._planner.message_to(signature, dst, encoded.host, on_gpu)

    def recv_object(self, src: Any, allow_pickle: bool) -> Op:
        src = None if src is None else rank_in(self._size, src, "src")
        signature = bare_signature("recv_object")
        place = current_place(self._settings.device)

        def allocate(op: RecvOp, host_bytes: int, gpu_bytes: int) -> None:
            host, gpu = self._allocate(host_bytes, gpu_bytes, place)
            op.target, op.operation = host, Operation("recv", (), [gpu]) if gpu else None
            op.steps = decode_steps(host, gpu, 0, allow_pickle)
            op.entry.signature = _sized(signature, host_bytes + max(gpu_bytes, 0))

        return RecvOp(signature, None, src, NOTHING, allocate)

    def _allocate(self, host_bytes: int, gpu_bytes: int, place: Place | None) -> tuple[Array, View | None]:
        """An object's blobs. `place` was the caller's, at the call."""
        host = aligned_bytes(host_bytes)
        if gpu_bytes <= 0:
            return host, None
        place = place or current_place(None) or Place(0)
        device = self._settings.choose_device(place.device)
        return host, new_bytes(gpu_bytes, place if place.device == device else Place(device))

    def _sizes_first(
        self,
        signature: Signature,
        kind: Primitive,
        own: Sequence[int],
        second_phase: Callable[[Array], CollectiveOp],
        operation: Operation | None,
        root: int = 0,
    ) -> Op:
        """Exchange `own` as `kind` does. `operation` is prepared now, to follow the caller's stream."""
        given = np.array(own, np.int64)
        sizes = np.empty((self._size, len(own)), np.int64) if kind == "allgather" else given.copy()
        block = [sizes.nbytes // self._size] * self._size
        exchange = Operation(kind, [view_of(given)], [view_of(sizes)], None, root, block, block)
        op = self._planner.on_host(signature, exchange, beside=operation)
        first_phase, op.variable_size = op.algorithm, True

        def both_phases(lane: Lane, data: object) -> Program:
            assert first_phase is not None
            op.algorithm = None  # this refers back to it
            yield from first_phase(lane, data)
            rest = second_phase(sizes)
            op.entry.signature = rest.signature
            op.result, op.finish, op.steps, op.operation = (
                rest.result,
                rest.finish,
                rest.steps,
                rest.operation,
            )
            assert rest.algorithm is not None
            yield from rest.algorithm(lane, rest.data)

        op.algorithm = both_phases
        return op


def _sized(signature: Signature, nbytes: int) -> Signature:
    return msgspec.structs.replace(signature, nbytes=nbytes)
