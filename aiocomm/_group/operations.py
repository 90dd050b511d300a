"""The operations of a group. Each checks its arguments, issues the operation and returns its `Work`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from aiocomm._arrays import Compression, ReduceOp
from aiocomm._diagnostics.recorder import Tag
from aiocomm._engine.op import Op
from aiocomm._group.planner import Planner
from aiocomm._group.settings import Settings, Timeout, rank_in
from aiocomm._group.variable import VariablePlanner
from aiocomm._group.work import Work

T = TypeVar("T")


class Submitter(Protocol):
    """One generation of a group. An operation is only right for the generation that planned it."""

    planner: Planner
    variable: VariablePlanner

    def issue(self, op: Op, timeout: Timeout, tag: Tag | None, group: Any, /) -> Work[Any]:
        """Called straight from the method that the user called."""


class Operations:
    """Until a work is done, do not write its inputs or read its outputs.

    `timeout` replaces the group's. Untagged collectives match in the order of the calls, and tagged
    ones by `tag`. Cancelling unfinished work breaks the group, except for a receive.
    """

    _communicator: Submitter
    _settings: Settings

    def allreduce(
        self,
        x: T,
        op: ReduceOp | str = "sum",
        *,
        out: Any = None,
        compress: Compression | None = None,
        timeout: Timeout = None,
        tag: Tag | None = None,
    ) -> Work[T]:
        """Reduce an array, or a tree of them, over all ranks: in place, or into `out`.

        `compress` lets a sum or average of floats be rounded to "bfloat16" or "int8" on its way between
        hosts. Every rank must give the same value, and all get the same bits.
        """
        comm = self._communicator
        return comm.issue(comm.planner.allreduce(x, op, out, compress), timeout, tag, self)

    def reduce(
        self,
        x: T,
        root: int = 0,
        op: ReduceOp | str = "sum",
        *,
        timeout: Timeout = None,
        tag: Tag | None = None,
    ) -> Work[T]:
        """Reduce an array or tree into the root's `x`. The others' stay as they are."""
        comm = self._communicator
        return comm.issue(comm.planner.reduce(x, root, op), timeout, tag, self)

    def broadcast(self, x: T, root: int = 0, *, timeout: Timeout = None, tag: Tag | None = None) -> Work[T]:
        """Fill every rank's array or tree with the root's."""
        comm = self._communicator
        return comm.issue(comm.planner.broadcast(x, root), timeout, tag, self)

    def allgather(self, x: T, *, out: Any = None, timeout: Timeout = None, tag: Tag | None = None) -> Work[T]:
        """Every rank's `x`, stacked to the shape `(world_size, *x.shape)`."""
        comm = self._communicator
        return comm.issue(comm.planner.gather(x, None, out), timeout, tag, self)

    def gather(
        self, x: T, root: int = 0, *, out: Any = None, timeout: Timeout = None, tag: Tag | None = None
    ) -> Work[T | None]:
        """The same as `allgather` on the root, and None elsewhere."""
        comm = self._communicator
        root = rank_in(comm.planner.size, root, "root")
        return comm.issue(comm.planner.gather(x, root, out), timeout, tag, self)

    def allgatherv(self, x: T, *, timeout: Timeout = None, tag: Tag | None = None) -> Work[list[T]]:
        """A list of every rank's `x`. Their first axes may differ."""
        comm = self._communicator
        return comm.issue(comm.variable.allgatherv(x), timeout, tag, self)

    def scatter(
        self, out: T, src: Any = None, root: int = 0, *, timeout: Timeout = None, tag: Tag | None = None
    ) -> Work[T]:
        """Fill `out` with the root's `src[rank]`. `src` is one array, or a list of them."""
        comm = self._communicator
        return comm.issue(comm.planner.scatter(out, src, root), timeout, tag, self)

    def reduce_scatter(
        self,
        x: T,
        op: ReduceOp | str = "sum",
        *,
        splits: Sequence[int] | None = None,
        out: Any = None,
        compress: Compression | None = None,
        timeout: Timeout = None,
        tag: Tag | None = None,
    ) -> Work[T]:
        """This rank's block of the reduced first axis: an equal share, or `splits[rank]` rows.

        `compress` is as in `allreduce`.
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
        """Send block `i` of the first axis to rank `i`. Block `i` of the result came from rank `i`.

        Blocks are equal, unless `splits` and `out_splits` give the rows that go to and come from each rank.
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
        """Send an array or tree. Done once `dst` has received it, whatever its size."""
        comm = self._communicator
        return comm.issue(comm.planner.send(x, dst), timeout, tag, self)

    def recv(
        self, x: T, src: int | None = None, *, timeout: Timeout = None, tag: Tag | None = None
    ) -> Work[T]:
        """Fill `x` with the next message with this tag from `src`, or from anyone: see `work.source`.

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
        """The root's `obj`: plain data and arrays, or anything with `allow_pickle` at both ends."""
        comm = self._communicator
        return comm.issue(comm.variable.broadcast_object(obj, root, allow_pickle), timeout, tag, self)

    def allgather_object(
        self, obj: T, *, allow_pickle: bool = False, timeout: Timeout = None, tag: Tag | None = None
    ) -> Work[list[T]]:
        """A list of copies of every rank's `obj`."""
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
        """Send `obj` to a `recv_object` on `dst`."""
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
        """The next object with this tag from `src`, or from anyone. It may be cancelled like `recv`."""
        comm = self._communicator
        return comm.issue(comm.variable.recv_object(src, allow_pickle), timeout, tag, self)

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = np.float64) -> npt.NDArray[Any]:
        """An uninitialised NumPy array that peers on this host reach in place, saving copies."""
        return self._settings.arena.empty(shape, dtype)
