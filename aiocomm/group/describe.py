"""Turns calls on arrays of known size into requests. A bad argument raises here, before anything is sent."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from aiocomm import arrays
from aiocomm.arrays import DType, ReduceOp, Tree, View, finish, kernel_for, new_like, reduce_op, view_of
from aiocomm.backends.cpu import butterfly, reductions
from aiocomm.backends.cpu.algorithms import algorithm_for
from aiocomm.backends.cpu.lane import Algorithm
from aiocomm.backends.cpu.receiving import Receive
from aiocomm.backends.cpu.sending import Send
from aiocomm.backends.protocol import Operation, Primitive
from aiocomm.diagnostics import Signature
from aiocomm.group.plans import CAPACITY, Plans
from aiocomm.group.requests import Request, array_signature, bare_signature, tree_signature
from aiocomm.group.settings import rank_in


class Describer:
    """Describes calls for one rank of a group of one size."""

    def __init__(self, rank: int, size: int, *, plugin: bool) -> None:
        self.rank = rank
        self.size = size
        self.plugin = plugin
        self.plans = Plans()

    def allreduce(self, x: Any, op: Any, out: Any) -> Request:
        given = _operand(x)
        reduction = reduce_op(op)
        if (
            out is None
            and isinstance(given, View)
            and given.plain
            and not (given.readonly or given.immutable)
        ):
            return self._allreduce_plain(given, reduction, op)
        signature, sources, targets, result = self._operands(
            "allreduce", x, given, True, reduction, None, out
        )
        return self.collective(signature, Operation("allreduce", sources, targets, reduction), result, True)

    def _allreduce_plain(self, view: View, reduction: ReduceOp, op: object) -> Request:
        """The commonest call, in place on one contiguous array, with all that can be cached cached."""
        on_gpu = view.device is not None
        signature, algorithm = _allreduce_of(self.size, reduction, view.dtype, view.shape, on_gpu)
        result = partial(finish, view)
        if on_gpu or self.plugin or algorithm is None:
            views = (view,)
            operation = Operation("allreduce", views, views, reduction)
            if on_gpu or self.plugin:
                return Request(signature, butterfly.barrier, None, None, True, result, operation)
            return Request(signature, reductions.allreduce, operation, None, True, result)
        return self.plans.keep(op, view, Request(signature, algorithm, view.host, None, True, result))

    def reduce(self, x: Any, root: Any, op: Any) -> Request:
        reduction, root = reduce_op(op), rank_in(self.size, root, "root")
        signature, sources, targets, result = self._operands(
            "reduce", x, _operand(x), root == self.rank, reduction, root
        )
        return self.collective(signature, Operation("reduce", sources, targets, reduction, root), result)

    def broadcast(self, x: Any, root: Any) -> Request:
        root = rank_in(self.size, root, "root")
        given = _operand(x)
        signature, sources, targets, result = self._operands(
            "broadcast", x, given, root != self.rank, None, root
        )
        operation = Operation("broadcast", sources if root == self.rank else (), targets, None, root)
        return self.plans.keep(root, given, self.collective(signature, operation, result))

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
        request = self.collective(signature, operation, partial(finish, target), root is None)
        return self.plans.keep(None, source, request, target.shape) if root is None else request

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
        request = self.collective(signature, operation, partial(finish, target), True)
        return self.plans.keep(op, source, request, target.shape) if splits is None else request

    def alltoall(self, x: Any, out: Any) -> Request:
        source = view_of(x)
        self._rows("alltoall", source, None)
        target = _target(source, source.shape, out, None)
        sizes = [source.nbytes // self.size] * self.size
        operation = Operation("alltoall", (source,), (target,), None, 0, sizes, sizes)
        request = self.collective(_signature_of("alltoall", source), operation, partial(finish, target), True)
        return self.plans.keep(None, source, request, target.shape)

    def barrier(self) -> Request:
        return Request(bare_signature("barrier"), butterfly.barrier, None, None, True)

    def send(self, x: Any, dst: Any) -> Request:
        dst, given = rank_in(self.size, dst, "dst"), _operand(x)
        signature, sources, _, _ = self._operands("send", x, given, False)
        return self.plans.keep(dst, given, self.message_to(signature, dst, *self._divide(sources)))

    def message_to(
        self, signature: Signature, dst: int, host: Sequence[View], rest: Sequence[View]
    ) -> Request:
        backend_bytes = sum(view.nbytes for view in rest) if rest else -1
        send = Send(dst, signature.digest, arrays.bytes_of(host), backend_bytes)
        operation = Operation("send", rest, (), None, dst) if rest else None
        return Request(signature, None, None, None, False, None, operation, send)

    def recv(self, x: Any, src: Any) -> Request:
        src, given = None if src is None else rank_in(self.size, src, "src"), _operand(x)
        signature, _, targets, result = self._operands("recv", x, given, True)
        host, rest = self._divide(targets)
        receive = Receive(src, signature.digest, arrays.bytes_of(host))
        operation = Operation("recv", (), rest) if rest else None
        return self.plans.keep(
            src, given, Request(signature, None, None, None, False, result, operation, receive)
        )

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
        sources, other_sources = self._divide(operation.sources)
        in_place = operation.targets is operation.sources
        targets, other_targets = (sources, other_sources) if in_place else self._divide(operation.targets)
        if not (other_sources or other_targets):
            return self.on_host(signature, operation, result, rootless)
        operation.sources, operation.targets = other_sources, other_targets
        if not (sources or targets):
            return Request(signature, butterfly.barrier, None, None, rootless, result, operation)
        part = Operation(operation.kind, sources, targets, operation.reduction, operation.peer)
        request = self.on_host(signature, part, result, rootless)
        request.operation = operation
        return request

    def on_host(
        self,
        signature: Signature,
        operation: Operation,
        result: Callable[[], Any] | None = None,
        rootless: bool = False,
    ) -> Request:
        algorithm, data = algorithm_for(operation, self.rank, self.size)
        return Request(signature, algorithm, data, None, rootless, result)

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

    def _operands(
        self,
        op: str,
        x: Any,
        source: View | Tree,
        written: bool,
        reduction: ReduceOp | None = None,
        root: int | None = None,
        out: Any = None,
    ) -> tuple[Signature, Sequence[View], Sequence[View], Callable[[], Any]]:
        """The signature, sources, targets and result of a call on `x`, which `source` describes."""
        if isinstance(source, Tree):
            return self._tree_operands(op, x, source, written, reduction, root, out)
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
        self,
        op: str,
        x: Any,
        tree: Tree,
        written: bool,
        reduction: ReduceOp | None,
        root: int | None,
        out: Any,
    ) -> tuple[Signature, Sequence[View], Sequence[View], Callable[[], Any]]:
        sources = tree.views
        if reduction is not None:
            for dtype in tree.dtypes:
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
        targets = tree.targets()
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


@lru_cache(maxsize=CAPACITY)
def _allreduce_of(
    size: int, reduction: ReduceOp, dtype: DType, shape: tuple[int, ...], on_gpu: bool
) -> tuple[Signature, Algorithm | None]:
    """The signature for a plain array, and the algorithm unless its elements must be widened."""
    kernel = kernel_for(dtype, reduction, size)
    signature = array_signature("allreduce", dtype, shape, on_gpu, reduction)
    return signature, None if kernel.widen else reductions.allreduce_of(size, kernel, shape)


def _operand(x: Any) -> View | Tree:
    return arrays.flatten(x) if arrays.is_tree(x) else view_of(x)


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
