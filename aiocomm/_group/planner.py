"""Turns calls on arrays of known size into operations. A bad argument raises here, before anything is sent.

Once a call has passed its checks, all that they found follows from the dtype and the shape. That is kept
as a plan, and the next such call, on an array of any library, only checks its flags and addresses.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
from numpy import may_share_memory

from aiocomm import _arrays as arrays
from aiocomm._arrays import (
    Compression,
    Kernel,
    ReduceOp,
    View,
    check_reduction,
    compression_of,
    dense,
    finish,
    kernel_for,
    reduce_op,
    view_of,
)
from aiocomm._arrays.dense import Reader
from aiocomm._diagnostics import Signature
from aiocomm._engine.algorithms import butterfly, select
from aiocomm._engine.op import CollectiveOp, Op, RecvOp, SendOp
from aiocomm._engine.topology import Topology
from aiocomm._engine.transport.link import NOTHING, Array
from aiocomm._group.operands import (
    array_operands,
    operands_of,
    output_for,
    require_apart,
    require_like,
    signature_of,
    target_for,
)
from aiocomm._group.settings import rank_in
from aiocomm._group.signatures import array_signature, bare_signature, compressed
from aiocomm.backends.protocol import Operation, Primitive

_CAPACITY = 1024
#: A sparse or nested tensor, a tree, or an argument that cannot be hashed.
_NO_PLAN = (KeyError, AttributeError, RuntimeError, TypeError)


class _Plan(msgspec.Struct):
    signature: Signature
    read: Reader
    #: A collective's, or else a message's.
    algorithm: Any
    kernel: Kernel | None
    peer: Any
    #: Where the result is another array: its type, dtype and shape, its reader, and what makes a new one.
    out: tuple[type, object, tuple[int, ...]] | None = None
    read_out: Any = None
    make_out: Callable[[], tuple[Any, Array | None]] | None = None


class Planner:
    """Plans calls for one rank of one generation."""

    def __init__(self, rank: int, topology: Topology, *, plugin: bool) -> None:
        self.rank, self.size, self.plugin = rank, topology.size, plugin
        self._topology = topology
        #: By the call's name and other arguments, then the array's type, dtype and shape. A rank is made an
        #: `int` first: 1.0 would find the plan for 1, and a tensor that for the value that it used to have.
        self._plans: dict[tuple[object, ...], _Plan] = {}
        self._types: set[type] = set()

    def _keep(self, call: tuple[object, ...], op: Op, x: View | None, out: View | None = None) -> Op:
        """Remember `op`, if it is for plain arrays that stay with the engine. Gives it back.

        `out` is the array that it writes, if any, which may be `x`.
        """
        if x is None or op.operation is not None:
            return op
        kernel = getattr(op, "kernel", None)
        if (read := dense.reader_for(x, written=out is x, as_bytes=kernel is None)) is None:
            return op
        plan = _Plan(op.signature, read, getattr(op, "algorithm", None), kernel, getattr(op, "peer", None))
        if out is not None and out is not x:
            if (read := dense.reader_for(out, written=True)) is None or out.library != x.library:
                return op
            plan.out = type(out.owner), out.owner.dtype, out.shape
            plan.read_out, plan.make_out = read, dense.maker_for(out)
        if len(self._plans) >= _CAPACITY:
            self._plans.clear()
            self._types.clear()
        self._types.add(type(x.owner))
        self._plans[call, type(x.owner), x.owner.dtype, x.shape] = plan
        return op

    def _again(self, call: tuple[object, ...], x: Any) -> tuple[_Plan, Array] | None:
        """The plan of a repeated call, and the memory of its array."""
        if (kind := type(x)) not in self._types:
            return None
        try:
            plan = self._plans[call, kind, x.dtype, x.shape]
            return None if (data := plan.read(x)) is None else (plan, data)
        except _NO_PLAN:
            return None

    def _again_apart(self, call: tuple[object, ...], x: Any, out: Any) -> Op | None:
        """A repeated collective from `x` to another array, which is a new one if `out` is None."""
        if (kind := type(x)) not in self._types:
            return None
        try:
            plan = self._plans[call, kind, x.dtype, x.shape]
            if (source := plan.read(x)) is None:
                return None
            if out is None and plan.make_out is not None:
                out, target = plan.make_out()
            else:
                target = plan.read_out(out) if (type(out), out.dtype, out.shape) == plan.out else None
                if target is None or may_share_memory(source, target):
                    return None
        except _NO_PLAN:
            return None
        return None if target is None else CollectiveOp(plan.signature, out, plan.algorithm, (source, target))

    def allreduce(self, x: Any, op: Any, out: Any, compress: Any = None) -> Op:
        if compress is not None:
            compress = compression_of(compress)
        call = "allreduce" if out is None else "allreduce to out", op, compress
        if out is not None:
            if again := self._again_apart(call, x, out):
                return again
        elif known := self._again(call, x):
            plan, data = known
            if (kernel := plan.kernel) is None:
                return CollectiveOp(plan.signature, x, plan.algorithm, (data, data))
            return CollectiveOp(plan.signature, x, plan.algorithm, data, kernel)
        reduction = reduce_op(op)
        if arrays.is_tree(x):
            given = operands_of("allreduce", x, True, reduction, None, out)
        else:
            view = view_of(x)
            if out is None and view.plain and not (view.readonly or view.immutable):
                kernel = kernel_for(view.dtype, reduction, self.size)
                signature = _rounding(signature_of("allreduce", view, reduction), [view], reduction, compress)
                result = partial(finish, view)
                if self.for_backend(view):
                    views = (view,)
                    return self.on_backend(signature, Operation("allreduce", views, views, reduction), result)
                if kernel.widen is None:
                    details = view.dtype, reduction, view.shape, compress
                    algorithm = select.allreduce_of(self.rank, self._topology, *details)
                    planned = CollectiveOp(signature, None, algorithm, view.host, kernel, finish=result)
                    return self._keep(call, planned, view, view)
            given = array_operands("allreduce", view, True, reduction, None, out)
        operation = Operation("allreduce", given.sources, given.targets, reduction)
        signature = _rounding(given.signature, given.sources, reduction, compress)
        planned = self.collective(signature, operation, given.result, compress)
        if out is not None and given.targets is given.sources:
            return planned
        return self._keep(call, planned, *given.single)

    def reduce(self, x: Any, root: Any, op: Any) -> Op:
        if type(root) is not int:
            root = rank_in(self.size, root, "root")
        if known := self._again(call := ("reduce", root, op), x):
            plan, data = known
            return CollectiveOp(
                plan.signature, x, plan.algorithm, (data, data if root == self.rank else NOTHING)
            )
        reduction, root = reduce_op(op), rank_in(self.size, root, "root")
        given = operands_of("reduce", x, root == self.rank, reduction, root)
        operation = Operation("reduce", given.sources, given.targets, reduction, root)
        return self._keep(call, self.collective(given.signature, operation, given.result), *given.single)

    def broadcast(self, x: Any, root: Any) -> Op:
        if type(root) is not int:
            root = rank_in(self.size, root, "root")
        if known := self._again(call := ("broadcast", root), x):
            plan, data = known
            return CollectiveOp(plan.signature, x, plan.algorithm, (data, data))
        root = rank_in(self.size, root, "root")
        given = operands_of("broadcast", x, root != self.rank, None, root)
        operation = Operation(
            "broadcast", given.sources if root == self.rank else (), given.targets, None, root
        )
        return self._keep(call, self.collective(given.signature, operation, given.result), *given.single)

    def allgather(self, x: Any, out: Any) -> Op:
        return self._again_apart(("allgather",), x, out) or self._gather(("allgather",), x, None, out)

    def gather(self, x: Any, root: Any, out: Any) -> Op:
        call = "gather", (root := rank_in(self.size, root, "root"))
        if root == self.rank:
            return self._again_apart(call, x, out) or self._gather(call, x, root, out)
        if known := self._again(call, x):
            return CollectiveOp(known[0].signature, None, known[0].algorithm, (known[1], NOTHING))
        return self._gather(call, x, root, out)

    def _gather(self, call: tuple[object, ...], x: Any, root: int | None, out: Any) -> Op:
        kind: Primitive = "allgather" if root is None else "gather"
        source = view_of(x)
        counts = (source.size, source.size * self.size)
        signature = signature_of(kind, source, None, root, counts)
        operation = Operation(kind, (source,), (), None, root or 0, (), [source.nbytes] * self.size)
        if root not in (None, self.rank):
            return self._keep(call, self.collective(signature, operation, None), source)
        target = target_for(source, (self.size, *source.shape), out, -self.rank * source.nbytes)
        operation.targets = (target,)
        return self._keep(
            call, self.collective(signature, operation, partial(finish, target)), source, target
        )

    def scatter(self, out: Any, src: Any, root: Any) -> Op:
        call = "scatter", (root := rank_in(self.size, root, "root"))
        if root != self.rank and (known := self._again(call, out)):
            return CollectiveOp(known[0].signature, out, known[0].algorithm, (NOTHING, known[1]))
        if root == self.rank and out is not None and (again := self._again_apart(call, src, out)):
            return again
        given = view_of(out)
        target = output_for(given)
        sources = self._scattered(src, target) if root == self.rank else []
        signature = signature_of("scatter", given, None, root, (given.size * self.size, given.size))
        operation = Operation("scatter", sources, (target,), None, root, [given.nbytes] * self.size)
        planned = self.collective(signature, operation, partial(finish, target))
        if target is not given or (sources and sources[0].owner is not src):
            return planned
        return self._keep(call, planned, sources[0] if sources else target, target)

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

    def reduce_scatter(self, x: Any, op: Any, splits: Any, out: Any, compress: Any = None) -> Op:
        if compress is not None:
            compress = compression_of(compress)
        call = "reduce_scatter", op, compress
        if splits is None and (known := self._again_apart(call, x, out)):
            return known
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
        signature = _rounding(signature, [source], reduction, compress)
        planned = self.collective(signature, operation, partial(finish, target), compress)
        return self._keep(call, planned, source, target) if splits is None else planned

    def alltoall(self, x: Any, out: Any) -> Op:
        if known := self._again_apart(("alltoall",), x, out):
            return known
        source = view_of(x)
        self._rows("alltoall", source, None)
        target = target_for(source, source.shape, out, None)
        sizes = [source.nbytes // self.size] * self.size
        operation = Operation("alltoall", (source,), (target,), None, 0, sizes, sizes)
        planned = self.collective(signature_of("alltoall", source), operation, partial(finish, target))
        return self._keep(("alltoall",), planned, source, target)

    def uneven_alltoall(self, x: Any, splits: Any, out_splits: Any, out: Any) -> Op:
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
        planned = self.collective(signature, operation, partial(finish, target))
        if given[self.rank] != wanted[self.rank]:
            raise ValueError(
                f"splits gives this rank {given[self.rank]} of its own rows, and out_splits expects "
                f"{wanted[self.rank]}: make them agree"
            )
        planned.algorithm = select.uneven_alltoall(
            self.rank, self._topology, given, wanted, planned.algorithm
        )
        planned.splits = given, wanted
        return planned

    def barrier(self) -> Op:
        return CollectiveOp(bare_signature("barrier"), None, butterfly.barrier)

    def send(self, x: Any, dst: Any) -> Op:
        if type(dst) is not int:
            dst = rank_in(self.size, dst, "dst")
        if known := self._again(call := ("send", dst), x):
            plan, data = known
            return SendOp(plan.signature, None, plan.peer, data)
        dst, given = rank_in(self.size, dst, "dst"), operands_of("send", x, False)
        planned = self.message_to(given.signature, dst, *self._divide(given.sources))
        return self._keep(call, planned, *given.single)

    def message_to(self, signature: Signature, dst: int, host: Sequence[View], rest: Sequence[View]) -> Op:
        backend_bytes = sum(view.nbytes for view in rest) if rest else -1
        operation = Operation("send", rest, (), None, dst) if rest else None
        return SendOp(signature, None, dst, arrays.bytes_of(host), backend_bytes, operation=operation)

    def recv(self, x: Any, src: Any) -> Op:
        if type(src) is not int and src is not None:
            src = rank_in(self.size, src, "src")
        if known := self._again(call := ("recv", src), x):
            plan, data = known
            return RecvOp(plan.signature, x, plan.peer, data)
        src = None if src is None else rank_in(self.size, src, "src")
        given = operands_of("recv", x, True)
        host, rest = self._divide(given.targets)
        operation = Operation("recv", (), rest) if rest else None
        planned = RecvOp(
            given.signature, None, src, arrays.bytes_of(host), finish=given.result, operation=operation
        )
        return self._keep(call, planned, *given.single)

    def for_backend(self, view: View) -> bool:
        return self.plugin or view.device is not None

    def collective(
        self,
        signature: Signature,
        operation: Operation,
        result: Callable[[], Any] | None,
        compress: Compression | None = None,
    ) -> CollectiveOp:
        """Give the arrays on the host to the engine, and the rest to the backend."""
        sources, other_sources = self._divide(operation.sources)
        in_place = operation.targets is operation.sources
        targets, other_targets = (sources, other_sources) if in_place else self._divide(operation.targets)
        if not (other_sources or other_targets):
            return self.on_host(signature, operation, result, None, compress)
        operation.sources, operation.targets = other_sources, other_targets
        if not (sources or targets):
            return self.on_backend(signature, operation, result)
        part = Operation(operation.kind, sources, targets, operation.reduction, operation.peer)
        return self.on_host(signature, part, result, operation, compress)

    def on_backend(
        self, signature: Signature, operation: Operation, result: Callable[[], Any] | None
    ) -> CollectiveOp:
        """The host only compares the signatures."""
        return CollectiveOp(signature, None, butterfly.barrier, finish=result, operation=operation)

    def on_host(
        self,
        signature: Signature,
        operation: Operation,
        result: Callable[[], Any] | None = None,
        beside: Operation | None = None,
        compress: Compression | None = None,
    ) -> CollectiveOp:
        """Give `operation` to the engine, and the one `beside` it to the backend."""
        algorithm, data = select.algorithm_for(operation, self.rank, self._topology, compress)
        return CollectiveOp(signature, None, algorithm, data, finish=result, operation=beside)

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
        for view in views:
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


def _rounding(
    signature: Signature, sources: Sequence[View], op: ReduceOp, compress: Compression | None
) -> Signature:
    """The signature of a reduction with `compress`, if it can have that."""
    if compress is not None:
        arrays.check_compression({view.dtype for view in sources}, op)
    return compressed(signature, compress)
