"""Turns calls on arrays of known size into requests. A bad argument raises here, before anything is sent."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from aiocomm import arrays
from aiocomm.arrays import DType, ReduceOp, View, finish, kernel_for, new_like, reduce_op, view_of
from aiocomm.backends.cpu import butterfly, pairs, reductions
from aiocomm.backends.cpu.engine import ALGORITHMS
from aiocomm.backends.cpu.receiving import Receive
from aiocomm.backends.cpu.sending import Send
from aiocomm.backends.protocol import Operation, Primitive
from aiocomm.diagnostics import Signature
from aiocomm.group.requests import Request, array_signature, bare_signature, tree_signature
from aiocomm.group.settings import rank_in

_PLANS = 1024

#: How to allreduce a plain array: the signature, the algorithm, and its arguments after the array.
Plan = tuple[Signature, Callable[..., Any], tuple[Any, ...]]


class Describer:
    """Describes calls for one rank of a group of one size."""

    def __init__(self, rank: int, size: int, *, plugin: bool) -> None:
        self.rank = rank
        self.size = size
        self.plugin = plugin
        #: By reduction, dtype and shape, for NumPy arrays that need no more checks than their flags.
        self.plans: dict[tuple[object, np.dtype[Any], tuple[int, ...]], Plan] = {}

    def allreduce(self, x: Any, op: Any, out: Any) -> Request:
        if out is None and not arrays.is_tree(x):
            view = view_of(x)
            if view.plain and not (view.readonly or view.immutable):
                return self._allreduce_plain(view, reduce_op(op), op)
        reduction = reduce_op(op)
        signature, sources, targets, result = self._operands("allreduce", x, True, reduction, None, out)
        return self.collective(signature, Operation("allreduce", sources, targets, reduction), result, True)

    def _allreduce_plain(self, view: View, reduction: ReduceOp, op: object) -> Request:
        """The commonest call, in place on one contiguous array, with all that can be cached cached."""
        on_gpu = view.device is not None
        signature, algorithm, arguments = plan = _plan(self.size, reduction, view.dtype, view.shape, on_gpu)
        result = partial(finish, view)
        if on_gpu or self.plugin or algorithm is reductions.allreduce:
            views = (view,)
            operation = Operation("allreduce", views, views, reduction)
            if on_gpu or self.plugin:
                return Request(signature, butterfly.barrier, (), None, True, result, operation)
            return Request(signature, algorithm, (operation,), None, True, result)
        if view.owner is view.host:
            if len(self.plans) == _PLANS:
                self.plans.clear()
            self.plans[op, view.dtype.storage, view.shape] = plan
        return Request(signature, algorithm, (view.host, *arguments), None, True, result)

    def reduce(self, x: Any, root: Any, op: Any) -> Request:
        reduction, root = reduce_op(op), rank_in(self.size, root, "root")
        signature, sources, targets, result = self._operands("reduce", x, root == self.rank, reduction, root)
        return self.collective(signature, Operation("reduce", sources, targets, reduction, root), result)

    def broadcast(self, x: Any, root: Any) -> Request:
        root = rank_in(self.size, root, "root")
        signature, sources, targets, result = self._operands("broadcast", x, root != self.rank, None, root)
        operation = Operation("broadcast", sources if root == self.rank else (), targets, None, root)
        return self.collective(signature, operation, result)

    def gather(self, x: Any, root: Any, out: Any) -> Request:
        """With no `root`, an allgather."""
        kind: Primitive = "allgather" if root is None else "gather"
        source = view_of(x)
        counts = (source.size, source.size * self.size)
        signature = _signature_of(kind, source, None, root, counts)
        operation = Operation(kind, (source,), (), None, root or 0, (), [source.nbytes] * self.size)
        if root not in (None, self.rank):
            return self.collective(signature, operation, None)
        target = _target(source, (self.size, *source.shape), out, -self.rank * source.nbytes)
        operation.targets = (target,)
        return self.collective(signature, operation, partial(finish, target), root is None)

    def scatter(self, out: Any, src: Any, root: Any) -> Request:
        root = rank_in(self.size, root, "root")
        given = view_of(out)
        target = _output(given)
        sources = self._scattered(src, target) if root == self.rank else []
        signature = _signature_of("scatter", given, None, root, (given.size * self.size, given.size))
        operation = Operation("scatter", sources, (target,), None, root, [given.nbytes] * self.size)
        return self.collective(signature, operation, partial(finish, target))

    def _scattered(self, src: Any, target: View) -> list[View]:
        if src is None:
            raise ValueError("the root of a scatter must give src: one array for each rank, or them stacked")
        if not isinstance(src, (list, tuple)):
            source = view_of(src)
            _require_like(source, "src", target, (self.size, *target.shape))
            _require_apart(source, target, self.rank * target.nbytes)
            return [source]
        sources = self.one_for_each_rank(src, "src")
        for rank, source in enumerate(sources):
            _require_like(source, f"src[{rank}]", target, target.shape)
            _require_apart(source, target, 0 if rank == self.rank else None)
        return sources

    def reduce_scatter(self, x: Any, op: Any, splits: Any, out: Any) -> Request:
        source, reduction = view_of(x), reduce_op(op)
        kernel_for(source.dtype, reduction, self.size)
        rows = self._rows("reduce_scatter", source, splits)
        row_bytes = source.nbytes // (source.shape[0] or 1)
        sizes = [count * row_bytes for count in rows]
        target = _target(source, (rows[self.rank], *source.shape[1:]), out, sum(sizes[: self.rank]))
        uneven = rows if len(set(rows)) > 1 else None
        signature = _signature_of(
            "reduce_scatter", source, reduction, None, (source.size, target.size), uneven
        )
        operation = Operation("reduce_scatter", (source,), (target,), reduction, 0, sizes)
        return self.collective(signature, operation, partial(finish, target), True)

    def alltoall(self, x: Any, out: Any) -> Request:
        source = view_of(x)
        self._rows("alltoall", source, None)
        target = _target(source, source.shape, out, None)
        sizes = [source.nbytes // self.size] * self.size
        operation = Operation("alltoall", (source,), (target,), None, 0, sizes, sizes)
        return self.collective(_signature_of("alltoall", source), operation, partial(finish, target), True)

    def barrier(self) -> Request:
        return Request(bare_signature("barrier"), butterfly.barrier, (), None, True)

    def send(self, x: Any, dst: Any) -> Request:
        dst = rank_in(self.size, dst, "dst")
        signature, sources, _, _ = self._operands("send", x, False)
        return self.message_to(signature, dst, *self._divide(sources))

    def message_to(
        self, signature: Signature, dst: int, host: Sequence[View], rest: Sequence[View]
    ) -> Request:
        backend_bytes = sum(view.nbytes for view in rest) if rest else -1
        send = Send(dst, signature.digest, arrays.stream_of(host), backend_bytes)
        operation = Operation("send", rest, (), None, dst) if rest else None
        return Request(signature, None, (), None, False, None, operation, send)

    def recv(self, x: Any, src: Any) -> Request:
        src = None if src is None else rank_in(self.size, src, "src")
        signature, _, targets, result = self._operands("recv", x, True)
        host, rest = self._divide(targets)
        stream = arrays.stream_of(host)
        receive = Receive(src, signature.digest, lambda *_: stream)
        operation = Operation("recv", (), rest) if rest else None
        return Request(signature, None, (), None, False, result, operation, receive)

    def for_backend(self, view: View) -> bool:
        return self.plugin or view.device is not None

    def collective(
        self,
        signature: Signature,
        operation: Operation,
        result: Callable[[], Any] | None,
        rootless: bool = False,
    ) -> Request:
        """Give the arrays on the host to the CPU engine, and the rest to the backend."""
        algorithm = ALGORITHMS[operation.kind]
        # Targets are where their sources are, so either tells.
        if not self._divide(operation.sources or operation.targets)[1]:
            return Request(signature, algorithm, (operation,), None, rootless, result)
        sources, other_sources = self._divide(operation.sources)
        targets, other_targets = self._divide(operation.targets)
        operation.sources, operation.targets = other_sources, other_targets
        if not (sources or targets):
            return Request(signature, butterfly.barrier, (), None, rootless, result, operation)
        on_host = Operation(operation.kind, sources, targets, operation.reduction, operation.peer)
        return Request(signature, algorithm, (on_host,), None, rootless, result, operation)

    def one_for_each_rank(self, xs: Any, name: str) -> list[View]:
        if not isinstance(xs, (list, tuple)):
            raise TypeError(f"{name} must be a list of {self.size} arrays, not a {type(xs).__name__}")
        if len(xs) != self.size:
            raise ValueError(f"{name} has {len(xs)} arrays, but needs one for each of the {self.size} ranks")
        return [view_of(x) for x in xs]

    def _divide(self, views: Sequence[View]) -> tuple[Sequence[View], Sequence[View]]:
        """Those for the host, and those for the backend."""
        if self.plugin:
            return (), views
        for view in views:
            if view.device is not None:
                return [v for v in views if v.device is None], [v for v in views if v.device is not None]
        return views, ()

    def _operands(
        self,
        op: str,
        x: Any,
        written: bool,
        reduction: ReduceOp | None = None,
        root: int | None = None,
        out: Any = None,
    ) -> tuple[Signature, Sequence[View], Sequence[View], Callable[[], Any]]:
        """The signature, sources, targets and result of a call on an array or a tree."""
        if arrays.is_tree(x):
            return self._tree_operands(op, x, written, reduction, root, out)
        source = view_of(x)
        if reduction is not None:
            kernel_for(source.dtype, reduction, self.size)
        signature = _signature_of(op, source, reduction, root)
        sources = (source,)
        if not written:
            return signature, sources, (), lambda: x
        target = _output(source) if out is None else _target(source, source.shape, out, 0)
        in_place = target is source or (out is not None and arrays.same_elements(source, target))
        return signature, sources, sources if in_place else (target,), partial(finish, target)

    def _tree_operands(
        self, op: str, x: Any, written: bool, reduction: ReduceOp | None, root: int | None, out: Any
    ) -> tuple[Signature, Sequence[View], Sequence[View], Callable[[], Any]]:
        tree = arrays.flatten(x)
        sources = tree.views
        if reduction is not None:
            for dtype in {view.dtype for view in sources}:
                kernel_for(dtype, reduction, self.size)
        signature = tree_signature(op, tree, reduction, root)
        if not written:
            return signature, sources, (), lambda: x
        if out is not None:
            outputs = arrays.flatten(out) if arrays.is_tree(out) else None
            if outputs is None or outputs.digest != tree.digest:
                raise ValueError(f"out must have the structure, dtypes and shapes of x ({tree.text})")
            apart = [v for v, w in zip(sources, outputs.views, strict=True) if not arrays.same_elements(v, w)]
            arrays.check_outputs(outputs.views, apart)
            return signature, sources, outputs.views, partial(outputs.rebuild, outputs.views)
        targets = sources
        if any([view.immutable for view in sources]):  # noqa: C419
            targets = [new_like(view, view.shape) if view.immutable else view for view in sources]
        arrays.check_outputs(targets)
        return signature, sources, targets, partial(tree.rebuild, targets)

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
        try:
            rows = tuple(map(operator.index, splits))
        except TypeError:
            raise TypeError(f"splits must be a list of integers, not {splits!r}") from None
        if len(rows) != self.size or min(rows) < 0 or sum(rows) != length:
            raise ValueError(
                f"splits must be {self.size} row counts that add up to the first axis of {source}, not {rows}"
            )
        return rows


@lru_cache(maxsize=_PLANS)
def _plan(size: int, reduction: ReduceOp, dtype: DType, shape: tuple[int, ...], on_gpu: bool) -> Plan:
    kernel = kernel_for(dtype, reduction, size)
    signature = array_signature("allreduce", dtype, shape, on_gpu, reduction)
    if kernel.widen is not None:
        return signature, reductions.allreduce, ()
    nbytes = math.prod(shape) * dtype.itemsize
    plan: Plan = (signature, reductions.allreduce_plain, (kernel,))
    if reductions.doubles(size, kernel, nbytes):
        plan = (signature, butterfly.double, reductions.doubling(kernel, shape))
    if size == 2 and nbytes >= pairs.WORTH_ENTRUSTING:
        plan = (signature, reductions.allreduce_whole, (kernel, plan[1], *plan[2]))
    return plan


def _signature_of(op: str, view: View, *details: Any) -> Signature:
    return array_signature(op, view.dtype, view.shape, view.device is not None, *details)


def _output(view: View) -> View:
    """Where a result that replaces `view` goes."""
    if view.immutable:
        return new_like(view, view.shape)
    arrays.check_output(view)
    return view


def _target(source: View, shape: tuple[int, ...], out: Any, offset: int | None) -> View:
    """A new array, or else `out`. It may overlap `source` only by starting `offset` bytes into it."""
    if out is None:
        return new_like(source, shape)
    target = view_of(out)
    _require_like(target, "out", source, shape)
    arrays.check_output(target)
    _require_apart(source, target, offset)
    return target


def _require_like(view: View, name: str, model: View, shape: tuple[int, ...]) -> None:
    if view.dtype is not model.dtype:
        raise TypeError(f"{name} is {view}, but must be {model.dtype.name}{list(shape)}: convert it first")
    if view.shape != shape:
        raise ValueError(f"{name} is {view}, but must be {model.dtype.name}{list(shape)}")
    if view.device != model.device:
        raise ValueError(f"{name} is on another device than the other arrays: move it first")


def _require_apart(source: View, target: View, offset: int | None) -> None:
    if not arrays.overlaps(source, target):
        return
    if offset == 0 and arrays.same_elements(source, target):
        return
    if source.plain and target.plain and arrays.address(target) - arrays.address(source) == offset:
        return
    raise ValueError(
        f"the output {target} overlaps the input {source}, and would spoil it: pass another array"
    )
