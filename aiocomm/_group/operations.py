"""The operations of a group. Each checks its arguments, issues the operation and returns its `Work`."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from aiocomm._arrays import Compression, ReduceOp
from aiocomm._diagnostics.recorder import Tag
from aiocomm._engine.op import Op
from aiocomm._group.planner import Planner
from aiocomm._group.settings import Settings, Timeout
from aiocomm._group.variable import VariablePlanner
from aiocomm._group.work import Work

T = TypeVar("T")
Reduction: TypeAlias = ReduceOp | Literal["sum", "avg", "prod", "min", "max", "band", "bor", "bxor"]


class Submitter(Protocol):
    """One generation of a group. An operation is only right for the generation that planned it."""

    planner: Planner
    variable: VariablePlanner

    def issue(self, op: Op, timeout: Timeout, tag: Tag | None, group: Any, /) -> Work[Any]:
        """Called straight from the method that the user called."""


class Operations:
    """The operations of a group or a scope."""

    _communicator: Submitter
    _settings: Settings

    def allreduce(
        self,
        x: T,
        op: Reduction = "sum",
        *,
        out: Any = None,
        compress: Compression | None = None,
        timeout: Timeout = None,
        tag: Tag | None = None,
    ) -> Work[T]:
        """Combine `x`, an array or a tree of them, over all ranks: in place, or into `out`.

        `op` is "sum", "avg", "prod", "min", "max", "band", "bor", "bxor" or a `ReduceOp`. `compress` lets a
        sum or average of floats be rounded to "bfloat16" or "int8" on its way between hosts. Every rank must
        give the same value, and all get the same bits.
        """
        comm = self._communicator
        return comm.issue(comm.planner.allreduce(x, op, out, compress), timeout, tag, self)

    def reduce(
        self,
        x: T,
        root: int = 0,
        op: Reduction = "sum",
        *,
        timeout: Timeout = None,
        tag: Tag | None = None,
    ) -> Work[T]:
        """Combine `x`, an array or tree, into that of the rank `root`. The others' stay as they are.

        `op` is "sum", "avg", "prod", "min", "max", "band", "bor", "bxor" or a `ReduceOp`.
        """
        comm = self._communicator
        return comm.issue(comm.planner.reduce(x, root, op), timeout, tag, self)

    def broadcast(self, x: T, root: int = 0, *, timeout: Timeout = None, tag: Tag | None = None) -> Work[T]:
        """Fill every rank's `x`, an array or tree, with that of the rank `root`."""
        comm = self._communicator
        return comm.issue(comm.planner.broadcast(x, root), timeout, tag, self)

    def allgather(self, x: T, *, out: Any = None, timeout: Timeout = None, tag: Tag | None = None) -> Work[T]:
        """Every rank's `x`, stacked to the shape `(world_size, *x.shape)`, in `out` or a new array."""
        comm = self._communicator
        return comm.issue(comm.planner.allgather(x, out), timeout, tag, self)

    def gather(
        self, x: T, root: int = 0, *, out: Any = None, timeout: Timeout = None, tag: Tag | None = None
    ) -> Work[T | None]:
        """On the rank `root`, every rank's `x`, stacked in `out` or a new array. None elsewhere."""
        comm = self._communicator
        return comm.issue(comm.planner.gather(x, root, out), timeout, tag, self)

    def allgatherv(self, x: T, *, timeout: Timeout = None, tag: Tag | None = None) -> Work[list[T]]:
        """A list of every rank's `x`. Their first axes may differ."""
        comm = self._communicator
        return comm.issue(comm.variable.allgatherv(x), timeout, tag, self)

    def scatter(
        self, out: T, src: Any = None, root: int = 0, *, timeout: Timeout = None, tag: Tag | None = None
    ) -> Work[T]:
        """Fill `out` with `src[rank]` of the rank `root`. Only that gives `src`: one array, or a list of
        them.
        """
        comm = self._communicator
        return comm.issue(comm.planner.scatter(out, src, root), timeout, tag, self)

    def reduce_scatter(
        self,
        x: T,
        op: Reduction = "sum",
        *,
        splits: Sequence[int] | None = None,
        out: Any = None,
        compress: Compression | None = None,
        timeout: Timeout = None,
        tag: Tag | None = None,
    ) -> Work[T]:
        """Combine `x` over all ranks, and give this rank its block of the first axis, in `out` or a new
        array.

        Blocks are equal, unless `splits` gives each rank's number of rows. `op` is "sum", "avg", "prod",
        "min", "max", "band", "bor", "bxor" or a `ReduceOp`. `compress` is as in `allreduce`.
        """
        comm = self._communicator
        return comm.issue(comm.planner.reduce_scatter(x, op, splits, out, compress), timeout, tag, self)

    def alltoall(
        self,
        x: T,
        *,
        splits: Sequence[int] | None = None,
        out_splits: Sequence[int] | None = None,
        out: Any = None,
        timeout: Timeout = None,
        tag: Tag | None = None,
    ) -> Work[T]:
        """Send block `i` of the first axis of `x` to rank `i`. Block `i` of the result came from rank `i`.

        The result is `out`, or a new array. Blocks are equal, unless `splits` and `out_splits` give the rows
        that go to and come from each rank.
        """
        comm = self._communicator
        if splits is None and out_splits is None:
            planned = comm.planner.alltoall(x, out)
        else:
            planned = comm.planner.uneven_alltoall(x, splits, out_splits, out)
        return comm.issue(planned, timeout, tag, self)

    def alltoallv(self, xs: Sequence[T], *, timeout: Timeout = None, tag: Tag | None = None) -> Work[list[T]]:
        """Send `xs[i]` to rank `i`. Item `i` of the result came from rank `i`. First axes may differ."""
        comm = self._communicator
        return comm.issue(comm.variable.alltoallv(xs), timeout, tag, self)

    def barrier(self, *, timeout: Timeout = None, tag: Tag | None = None) -> Work[None]:
        """Done once every rank has called it."""
        comm = self._communicator
        return comm.issue(comm.planner.barrier(), timeout, tag, self)

    def send(self, x: Any, dst: int, *, timeout: Timeout = None, tag: Tag | None = None) -> Work[None]:
        """Send `x`, an array or tree, to the rank `dst`. Done once that has it, whatever its size."""
        comm = self._communicator
        return comm.issue(comm.planner.send(x, dst), timeout, tag, self)

    def recv(
        self, x: T, src: int | None = None, *, timeout: Timeout = None, tag: Tag | None = None
    ) -> Work[T]:
        """Fill `x` with the next message from the rank `src`, or from anyone: see `work.source`.

        Cancelling leaves the group healthy, and the message goes to the next receive.
        """
        comm = self._communicator
        return comm.issue(comm.planner.recv(x, src), timeout, tag, self)

    def broadcast_object(
        self,
        obj: Any = None,
        root: int = 0,
        *,
        allow_pickle: bool = False,
        timeout: Timeout = None,
        tag: Tag | None = None,
    ) -> Work[Any]:
        """The `obj` of the rank `root`: data and arrays, or anything with `allow_pickle` at both ends."""
        comm = self._communicator
        return comm.issue(comm.variable.broadcast_object(obj, root, allow_pickle), timeout, tag, self)

    def allgather_object(
        self, obj: T, *, allow_pickle: bool = False, timeout: Timeout = None, tag: Tag | None = None
    ) -> Work[list[T]]:
        """A list of copies of every rank's `obj`. `allow_pickle` permits more than plain data and arrays."""
        comm = self._communicator
        return comm.issue(comm.variable.allgather_object(obj, allow_pickle), timeout, tag, self)

    def send_object(
        self,
        obj: Any,
        dst: int,
        *,
        allow_pickle: bool = False,
        timeout: Timeout = None,
        tag: Tag | None = None,
    ) -> Work[None]:
        """Send `obj` to a `recv_object` on the rank `dst`. `allow_pickle` permits more than plain data and
        arrays.
        """
        comm = self._communicator
        return comm.issue(comm.variable.send_object(obj, dst, allow_pickle), timeout, tag, self)

    def recv_object(
        self,
        src: int | None = None,
        *,
        allow_pickle: bool = False,
        timeout: Timeout = None,
        tag: Tag | None = None,
    ) -> Work[Any]:
        """The next object from the rank `src`, or from anyone. It may be cancelled like `recv`.

        `allow_pickle` lets the sender run code here, as unpickling does.
        """
        comm = self._communicator
        return comm.issue(comm.variable.recv_object(src, allow_pickle), timeout, tag, self)

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = np.float64) -> npt.NDArray[Any]:
        """`np.empty(shape, dtype)`, in memory that peers on this host read in place, which saves copies."""
        return self._settings.arena.empty(shape, dtype)


_SHARED_HELP = """
`timeout` is seconds or a timedelta, in place of the group's. `tag` is a string, an int or a tuple of them:
the call then matches only those with the same tag, and otherwise it matches in the order of the calls.
Until the work is done, do not write its inputs or read its outputs. Cancelling anything but a receive
breaks the group, or fails the scope.
"""
for _method in filter(inspect.isfunction, vars(Operations).values()):
    if "tag" in (_method.__kwdefaults__ or ()):
        _method.__doc__ = f"{inspect.getdoc(_method)}\n{_SHARED_HELP}"
