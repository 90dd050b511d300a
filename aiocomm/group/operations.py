"""The operations of a group. Each checks its arguments, issues the operation and returns its `Work`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from aiocomm.arrays import ReduceOp
from aiocomm.diagnostics.recorder import Tag
from aiocomm.group.generation import Generation
from aiocomm.group.requests import Request
from aiocomm.group.settings import Settings, Timeout, rank_in
from aiocomm.work import Work

T = TypeVar("T")

_ndarray = np.ndarray


class Operations(ABC):
    """Until a work is done, do not write its inputs or read its outputs.

    `timeout` replaces the group's. Untagged collectives match in the order of the calls, and tagged
    ones by `tag`. Cancelling unfinished work breaks the group, except for a receive.
    """

    _generation: Generation
    _settings: Settings

    @abstractmethod
    def _issue(self, request: Request, timeout: Timeout, tag: Tag | None) -> Work[Any]:
        """Called straight from the method that the user called."""

    def allreduce(
        self,
        x: T,
        op: ReduceOp | str = "sum",
        *,
        out: Any = None,
        timeout: Timeout = None,
        tag: Tag | None = None,
    ) -> Work[T]:
        """Reduce an array, or a tree of them, over all ranks: in place, or into `out`."""
        describer = self._generation.describer
        array: Any = x
        if (
            type(array) is _ndarray
            and out is None
            and array.flags.carray
            and (plan := describer.plans.get((op, array.dtype, array.shape)))
        ):
            return self._issue(Request(plan[0], plan[1], (x, *plan[2]), x, True), timeout, tag)
        return self._issue(describer.allreduce(x, op, out), timeout, tag)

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
        return self._issue(self._generation.describer.reduce(x, root, op), timeout, tag)

    def broadcast(self, x: T, root: int = 0, *, timeout: Timeout = None, tag: Tag | None = None) -> Work[T]:
        """Fill every rank's array or tree with the root's."""
        return self._issue(self._generation.describer.broadcast(x, root), timeout, tag)

    def allgather(self, x: T, *, out: Any = None, timeout: Timeout = None, tag: Tag | None = None) -> Work[T]:
        """Every rank's `x`, stacked to the shape `(world_size, *x.shape)`."""
        return self._issue(self._generation.describer.gather(x, None, out), timeout, tag)

    def gather(
        self, x: T, root: int = 0, *, out: Any = None, timeout: Timeout = None, tag: Tag | None = None
    ) -> Work[T | None]:
        """The same as `allgather` on the root, and None elsewhere."""
        describer = self._generation.describer
        return self._issue(describer.gather(x, rank_in(describer.size, root, "root"), out), timeout, tag)

    def allgatherv(self, x: T, *, timeout: Timeout = None, tag: Tag | None = None) -> Work[list[T]]:
        """A list of every rank's `x`. Their first axes may differ."""
        return self._issue(self._generation.unsized.allgatherv(x), timeout, tag)

    def scatter(
        self, out: T, src: Any = None, root: int = 0, *, timeout: Timeout = None, tag: Tag | None = None
    ) -> Work[T]:
        """Fill `out` with the root's `src[rank]`. `src` is one array, or a list of them."""
        return self._issue(self._generation.describer.scatter(out, src, root), timeout, tag)

    def reduce_scatter(
        self,
        x: T,
        op: ReduceOp | str = "sum",
        *,
        splits: Sequence[int] | None = None,
        out: Any = None,
        timeout: Timeout = None,
        tag: Tag | None = None,
    ) -> Work[T]:
        """This rank's block of the reduced first axis: an equal share, or `splits[rank]` rows."""
        return self._issue(self._generation.describer.reduce_scatter(x, op, splits, out), timeout, tag)

    def alltoall(self, x: T, *, out: Any = None, timeout: Timeout = None, tag: Tag | None = None) -> Work[T]:
        """Send block `i` of the first axis to rank `i`. Block `i` of the result came from rank `i`."""
        return self._issue(self._generation.describer.alltoall(x, out), timeout, tag)

    def alltoallv(self, xs: Sequence[T], *, timeout: Timeout = None, tag: Tag | None = None) -> Work[list[T]]:
        """Send `xs[i]` to rank `i`. Item `i` of the result came from rank `i`. First axes may differ."""
        return self._issue(self._generation.unsized.alltoallv(xs), timeout, tag)

    def barrier(self, *, timeout: Timeout = None, tag: Tag | None = None) -> Work[None]:
        """Done once every rank has called it."""
        return self._issue(self._generation.describer.barrier(), timeout, tag)

    def send(self, x: Any, dst: int, *, timeout: Timeout = None, tag: Tag | None = None) -> Work[None]:
        """Send an array or tree. Done once `dst` has received it, whatever its size."""
        return self._issue(self._generation.describer.send(x, dst), timeout, tag)

    def recv(
        self, x: T, src: int | None = None, *, timeout: Timeout = None, tag: Tag | None = None
    ) -> Work[T]:
        """Fill `x` with the next message with this tag from `src`, or from anyone: see `work.source`.

        Cancelling leaves the group healthy, and the message goes to the next receive.
        """
        return self._issue(self._generation.describer.recv(x, src), timeout, tag)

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
        return self._issue(self._generation.unsized.broadcast_object(obj, root, allow_pickle), timeout, tag)

    def allgather_object(
        self, obj: T, *, allow_pickle: bool = False, timeout: Timeout = None, tag: Tag | None = None
    ) -> Work[list[T]]:
        """A list of copies of every rank's `obj`."""
        return self._issue(self._generation.unsized.allgather_object(obj, allow_pickle), timeout, tag)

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
        return self._issue(self._generation.unsized.send_object(obj, dst, allow_pickle), timeout, tag)

    def recv_object(
        self,
        src: int | None = None,
        *,
        allow_pickle: bool = False,
        timeout: Timeout = None,
        tag: Tag | None = None,
    ) -> Work[Any]:
        """The next object with this tag from `src`, or from anyone. It may be cancelled like `recv`."""
        return self._issue(self._generation.unsized.recv_object(src, allow_pickle), timeout, tag)

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = np.float64) -> npt.NDArray[Any]:
        """An uninitialised NumPy array that peers on this host reach in place, saving copies."""
        return self._settings.arena.empty(shape, dtype)
