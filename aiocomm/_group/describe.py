"""Turns calls on arrays of known size into requests. A bad argument raises here, before anything is sent."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from aiocomm import _arrays as arrays
from aiocomm._arrays import DType, ReduceOp, View, check_reduction, finish, kernel_for, reduce_op, view_of
from aiocomm._diagnostics import Signature
from aiocomm._engine.algorithms import butterfly, movement, reductions
from aiocomm._engine.algorithms.select import algorithm_for
from aiocomm._engine.lane import Algorithm
from aiocomm._engine.receiving import Receive
from aiocomm._engine.sending import Send
from aiocomm._group.operands import (
    array_operands,
    operands_of,
    output_for,
    require_apart,
    require_like,
    signature_of,
    target_for,
)
from aiocomm._group.plans import CAPACITY, Plans
from aiocomm._group.requests import Request, array_signature, bare_signature
from aiocomm._group.settings import rank_in
from aiocomm.backends.protocol import Operation, Primitive


class Describer:
    """Describes calls for one rank of a group of one size."""

    def __init__(self, rank: int, size: int, *, plugin: bool) -> None:
        self.rank = rank
        self.size = size
        self.plugin = plugin
        self.plans = Plans()

    def allreduce(self, x: Any, op: Any, out: Any) -> Request:
        reduction = reduce_op(op)
        if arrays.is_tree(x):
            given = operands_of("allreduce", x, True, reduction, None, out)
        else:
            view = view_of(x)
            if out is None and view.plain and not (view.readonly or view.immutable):
                return self._allreduce_plain(view, reduction, op)
            given = array_operands("allreduce", view, True, reduction, None, out)
        operation = Operation("allreduce", given.sources, given.targets, reduction)
        return self.collective(given.signature, operation, given.result)

    def _allreduce_plain(self, view: View, reduction: ReduceOp, op: object) -> Request:
        """The commonest call, in place on one contiguous array, with all that can be cached cached."""
        on_gpu = view.device is not None
        signature, algorithm = _allreduce_of(self.size, reduction, view.dtype, view.shape, on_gpu)
        result = partial(finish, view)
        for_backend = on_gpu or self.plugin
        if algorithm is not None and not for_backend:
            return self.plans.keep(op, view, Request(signature, algorithm, view.host, None, result))
        views = (view,)
        operation = Operation("allreduce", views, views, reduction)
        if for_backend:
            return Request(signature, butterfly.barrier, None, None, result, operation)
        return self.on_host(signature, operation, result)

    def reduce(self, x: Any, root: Any, op: Any) -> Request:
        reduction, root = reduce_op(op), rank_in(self.size, root, "root")
        given = operands_of("reduce", x, root == self.rank, reduction, root)
        operation = Operation("reduce", given.sources, given.targets, reduction, root)
        return self.collective(given.signature, operation, given.result)

    def broadcast(self, x: Any, root: Any) -> Request:
        root = rank_in(self.size, root, "root")
        given = operands_of("broadcast", x, root != self.rank, None, root)
        operation = Operation(
            "broadcast", given.sources if root == self.rank else (), given.targets, None, root
        )
        return self.plans.keep(root, given.single, self.collective(given.signature, operation, given.result))

    def gather(self, x: Any, root: Any, out: Any) -> Request:
        """With no `root`, an allgather."""
        kind: Primitive = "allgather" if root is None else "gather"
        source = view_of(x)
        counts = (source.size, source.size * self.size)
        signature = signature_of(kind, source, None, root, counts)
        operation = Operation(kind, (source,), (), None, root or 0, (), [source.nbytes] * self.size)
        if root not in (None, self.rank):
            return self.collective(signature, operation, None)
        target = target_for(source, (self.size, *source.shape), out, -self.rank * source.nbytes)
        operation.targets = (target,)
        request = self.collective(signature, operation, partial(finish, target))
        return self.plans.keep(None, source, request, target.shape) if root is None else request

    def scatter(self, out: Any, src: Any, root: Any) -> Request:
        root = rank_in(self.size, root, "root")
        given = view_of(out)
        target = output_for(given)
        sources = self._scattered(src, target) if root == self.rank else []
        signature = signature_of("scatter", given, None, root, (given.size * self.size, given.size))
        operation = Operation("scatter", sources, (target,), None, root, [given.nbytes] * self.size)
        return self.collective(signature, operation, partial(finish, target))

    def _scattered(self, src: Any, target: View) -> list[View]:
        if src is None:
            raise ValueError("the root of a scatter must give src: one array for each rank, or them stacked")
        if not isinstance(src, (list, tuple)):
            source = view_of(src)
            require_like(source, "src", target, (self.size, *target.shape))
            require_apart(source, target, self.rank * target.nbytes)
            return [source]
        sources = self.one_for_each_rank(src, "src")
        for rank, source in enumerate(sources):
            require_like(source, f"src[{rank}]", target, target.shape)
            require_apart(source, target, 0 if rank == self.rank else None)
        return sources

    def reduce_scatter(self, x: Any, op: Any, splits: Any, out: Any) -> Request:
        source, reduction = view_of(x), reduce_op(op)
        check_reduction(source.dtype, reduction)
        rows = self._rows("reduce_scatter", source, splits)
        row_bytes = source.nbytes // (source.shape[0] or 1)
        sizes = [count * row_bytes for count in rows]
        target = target_for(source, (rows[self.rank], *source.shape[1:]), out, sum(sizes[: self.rank]))
        uneven = rows if len(set(rows)) > 1 else None
        signature = signature_of(
            "reduce_scatter", source, reduction, None, (source.size, target.size), uneven
        )
        operation = Operation("reduce_scatter", (source,), (target,), reduction, 0, sizes)
        request = self.collective(signature, operation, partial(finish, target))
        return self.plans.keep(op, source, request, target.shape) if splits is None else request

    def alltoall(self, x: Any, out: Any) -> Request:
        source = view_of(x)
        self._rows("alltoall", source, None)
        target = target_for(source, source.shape, out, None)
        sizes = [source.nbytes // self.size] * self.size
        operation = Operation("alltoall", (source,), (target,), None, 0, sizes, sizes)
        request = self.collective(signature_of("alltoall", source), operation, partial(finish, target))
        return self.plans.keep(None, source, request, target.shape)

    def uneven_alltoall(self, x: Any, splits: Any, out_splits: Any, out: Any) -> Request:
        source = view_of(x)
        given, row = self._rows("alltoall", source, splits), source.shape[1:]
        if out_splits is None:
            raise ValueError("splits needs out_splits, the rows that come from each rank: or use alltoallv")
        wanted = self._counts("out_splits", out_splits)
        target = target_for(source, (sum(wanted), *row), out, None)
        if arrays.overlaps(source, target):
            raise ValueError("out overlaps x, which uneven splits do not allow: pass another array")
        row_bytes = math.prod(row) * source.dtype.itemsize
        sent, got = ([count * row_bytes for count in rows] for rows in (given, wanted))
        on_gpu, counts = source.device is not None, (source.size, target.size)
        signature = array_signature("alltoall", source.dtype, (-1, *row), on_gpu, None, None, counts)
        operation = Operation("alltoall", (source,), (target,), None, 0, sent, got)
        request = self.collective(signature, operation, partial(finish, target))
        if given[self.rank] != wanted[self.rank]:
            raise ValueError(
                f"splits gives this rank {given[self.rank]} of its own rows, and out_splits expects "
                f"{wanted[self.rank]}: make them agree"
            )
        request.algorithm = movement.after_comparing(given, wanted, request.algorithm)
        return request

    def barrier(self) -> Request:
        return Request(bare_signature("barrier"), butterfly.barrier)

    def send(self, x: Any, dst: Any) -> Request:
        dst, given = rank_in(self.size, dst, "dst"), operands_of("send", x, False)
        request = self.message_to(given.signature, dst, *self._divide(given.sources))
        return self.plans.keep(dst, given.single, request)

    def message_to(
        self, signature: Signature, dst: int, host: Sequence[View], rest: Sequence[View]
    ) -> Request:
        backend_bytes = sum(view.nbytes for view in rest) if rest else -1
        send = Send(dst, signature.digest, arrays.bytes_of(host), backend_bytes)
        operation = Operation("send", rest, (), None, dst) if rest else None
        return Request(signature, None, None, None, None, operation, send)

    def recv(self, x: Any, src: Any) -> Request:
        src = None if src is None else rank_in(self.size, src, "src")
        given = operands_of("recv", x, True)
        host, rest = self._divide(given.targets)
        receive = Receive(src, given.signature.digest, arrays.bytes_of(host))
        operation = Operation("recv", (), rest) if rest else None
        request = Request(given.signature, None, None, None, given.result, operation, receive)
        return self.plans.keep(src, given.single, request)

    def for_backend(self, view: View) -> bool:
        return self.plugin or view.device is not None

    def collective(
        self, signature: Signature, operation: Operation, result: Callable[[], Any] | None
    ) -> Request:
        """Give the arrays on the host to the CPU engine, and the rest to the backend."""
        sources, other_sources = self._divide(operation.sources)
        in_place = operation.targets is operation.sources
        targets, other_targets = (sources, other_sources) if in_place else self._divide(operation.targets)
        if not (other_sources or other_targets):
            return self.on_host(signature, operation, result)
        operation.sources, operation.targets = other_sources, other_targets
        if not (sources or targets):
            return Request(signature, butterfly.barrier, None, None, result, operation)
        part = Operation(operation.kind, sources, targets, operation.reduction, operation.peer)
        return self.on_host(signature, part, result, operation)

    def on_host(
        self,
        signature: Signature,
        operation: Operation,
        result: Callable[[], Any] | None = None,
        beside: Operation | None = None,
    ) -> Request:
        """Give `operation` to the CPU engine, and the one `beside` it to the backend."""
        algorithm, data = algorithm_for(operation, self.rank, self.size)
        return Request(signature, algorithm, data, None, result, beside)

    def one_for_each_rank(self, xs: Any, name: str) -> list[View]:
        if not isinstance(xs, (list, tuple)):
            raise TypeError(f"{name} must be a list of {self.size} arrays, not a {type(xs).__name__}")
        if len(xs) != self.size:
            raise ValueError(f"{name} has {len(xs)} arrays, but needs one for each of the {self.size} ranks")
        return [view_of(x) for x in xs]

    def _divide(self, views: Sequence[View]) -> tuple[Sequence[View], Sequence[View]]:
        """Those for the host, and those for the backend."""
        if self.plugin:
            return (), list(views)
        for view in () if type(views) is arrays.Table else views:
            if view.device is not None:
                return [v for v in views if v.device is None], [v for v in views if v.device is not None]
        return views, ()

    def _rows(self, op: str, source: View, splits: Any) -> tuple[int, ...]:
        """How many rows of `source` go to each rank."""
        if not source.shape:
            raise ValueError(f"{op} divides the first axis, and {source} has none")
        length = source.shape[0]
        if splits is None:
            if length % self.size:
                remedy = "give splits=" if op == "reduce_scatter" else "use alltoallv"
                raise ValueError(
                    f"the first axis of {source} does not divide among {self.size} ranks: {remedy}"
                )
            return (length // self.size,) * self.size
        if sum(rows := self._counts("splits", splits)) != length:
            raise ValueError(
                f"splits must be {self.size} row counts that add up to the first axis of {source}, not {rows}"
            )
        return rows

    def _counts(self, name: str, splits: Any) -> tuple[int, ...]:
        try:
            rows = tuple(map(operator.index, splits))
        except TypeError:
            raise TypeError(f"{name} must be a list of integers, not {splits!r}") from None
        if len(rows) != self.size or min(rows) < 0:
            raise ValueError(f"{name} must be {self.size} row counts, one for each rank, not {rows}")
        return rows


@lru_cache(maxsize=CAPACITY)
def _allreduce_of(
    size: int, reduction: ReduceOp, dtype: DType, shape: tuple[int, ...], on_gpu: bool
) -> tuple[Signature, Algorithm | None]:
    """The signature for a plain array, and the algorithm unless its elements must be widened."""
    kernel = kernel_for(dtype, reduction, size)
    signature = array_signature("allreduce", dtype, shape, on_gpu, reduction)
    return signature, None if kernel.widen else reductions.allreduce_of(size, kernel, shape)
