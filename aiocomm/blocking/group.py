"""A group for any thread. Calls are checked and described on the caller's, and issued on the loop's."""

from __future__ import annotations

import atexit
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from sys import _getframe
from types import TracebackType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

import msgspec
import numpy as np
import numpy.typing as npt

from aiocomm import _group as group
from aiocomm import _work as work
from aiocomm._control import Membership
from aiocomm._diagnostics import Report
from aiocomm._diagnostics.recorder import Tag
from aiocomm._errors import CommError
from aiocomm._group import callers
from aiocomm._group.callers import Caller, CallSite
from aiocomm._group.describe import Describer
from aiocomm._group.generation import Generation
from aiocomm._group.operations import Operations
from aiocomm._group.plans import Plans
from aiocomm._group.process_group import Handler
from aiocomm._group.requests import Request
from aiocomm._group.settings import Timeout, checked_tag, seconds
from aiocomm._group.unsized import Unsized
from aiocomm.blocking.future import Future, Task, Work
from aiocomm.blocking.loop import LoopThread, loop_thread, off_loop
from aiocomm.blocking.store import Store

T = TypeVar("T")
P = ParamSpec("P")


class _Relay(msgspec.Struct):
    """Holds one generation for the length of a call, since a recovery may replace it at any moment."""

    generation: Generation
    describer: Describer
    unsized: Unsized
    plans: Plans

    def issue(self, request: Request, timeout: Timeout, tag: Tag | None, pg: ProcessGroup) -> Work[Any]:
        generation = self.generation
        if timeout is not None:
            timeout = seconds(timeout)
        if tag is not None:
            tag = checked_tag(tag)
        if request.operation is not None and generation.session.cause is None and not pg._group._life.left:
            generation.host.prepare(request.operation)
        generation.session.recorder.caller = threading.get_ident()
        future: Work[Any] = Work(pg._thread)
        call = request, timeout, tag, pg._group, CallSite.of(_getframe(2))
        pg._thread.post(future._follow, generation.issue_for, callers.current(), *call)
        return future


if TYPE_CHECKING:

    def _blocking(
        method: Callable[Concatenate[Any, P], work.Work[T]],
    ) -> Callable[Concatenate[Any, P], Work[T]]: ...

    class _Operations:
        """`Operations` as a type checker should see it here."""

        allreduce = _blocking(Operations.allreduce)
        reduce = _blocking(Operations.reduce)
        broadcast = _blocking(Operations.broadcast)
        allgather = _blocking(Operations.allgather)
        gather = _blocking(Operations.gather)
        allgatherv = _blocking(Operations.allgatherv)
        scatter = _blocking(Operations.scatter)
        reduce_scatter = _blocking(Operations.reduce_scatter)
        alltoall = _blocking(Operations.alltoall)
        alltoallv = _blocking(Operations.alltoallv)
        barrier = _blocking(Operations.barrier)
        send = _blocking(Operations.send)
        recv = _blocking(Operations.recv)
        broadcast_object = _blocking(Operations.broadcast_object)
        allgather_object = _blocking(Operations.allgather_object)
        send_object = _blocking(Operations.send_object)
        recv_object = _blocking(Operations.recv_object)

else:
    _Operations = Operations


class ProcessGroup(_Operations):
    """`aiocomm.ProcessGroup` for any number of threads. What is awaited there gives a future here."""

    def __init__(self, wrapped: group.ProcessGroup, thread: LoopThread) -> None:
        self._group = wrapped
        self._thread = thread

    @property
    def _generation(self) -> _Relay:
        self._thread.check_process()
        generation = self._group._generation
        return _Relay(generation, generation.describer, generation.unsized, generation.plans)

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def world_size(self) -> int:
        return self._group.world_size

    @property
    def name(self) -> str:
        return self._group.name

    @property
    def timeout(self) -> float:
        return self._group.timeout

    @property
    def store(self) -> Store:
        self._thread.check_process()
        return Store(self._group.store)

    @property
    def address(self) -> str | None:
        return self._group.address

    @property
    def generation(self) -> int:
        return self._group.generation

    @property
    def membership(self) -> Membership:
        return self._group.membership

    @property
    def error(self) -> CommError | None:
        return self._group.error

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = np.float64) -> npt.NDArray[Any]:
        """An uninitialised NumPy array that peers on this host reach in place, saving copies."""
        self._thread.check_process()
        return self._group.empty(shape, dtype)

    def on_error(self, handler: Handler) -> Handler:
        """Run `handler(error)`, on a thread of its own, for each generation's first failure."""
        self._thread.call(self._group.on_error, off_loop(handler))
        return handler

    def abort(self, reason: object = "") -> None:
        """Break the group on every rank: their work fails with an `AbortedError` that quotes `reason`."""
        self._thread.call(self._group.abort, str(reason))

    def diagnose(self) -> Future[Report]:
        """What every rank is doing now. The peers need not call anything."""
        return Task(self._thread, self._group.diagnose)

    def recover(
        self, *, progress: int | None = None, min_size: int = 1, grace: Timeout = None
    ) -> Future[Membership]:
        """Agree with the survivors on who is left, and make the group work again."""
        recover = partial(self._group.recover, progress=progress, min_size=min_size, grace=grace)
        return Task(self._thread, recover)

    def admit(self, progress: int | None = None) -> Future[Membership]:
        """Let in whoever waits to join. All members call it, between steps."""
        return Task(self._thread, _for, callers.current(), partial(self._group.admit, progress))

    def split(self, color: object, key: int = 0, *, tag: Tag | None = None) -> Future[ProcessGroup | None]:
        """A new group of the ranks that gave this `color`, or None for None. All ranks call it."""
        split = partial(self._group._split, callers.current(), CallSite.of(_getframe(1)), color, key, tag)
        return Task(self._thread, _wrapped, split)

    def new_group(self, ranks: Iterable[int], *, tag: Tag | None = None) -> Future[ProcessGroup]:
        """A new group of `ranks`, numbered in that order. They alone call it."""
        new = partial(self._group._new_group, callers.current(), CallSite.of(_getframe(1)), list(ranks), tag)
        return Task(self._thread, _wrapped, new)

    def close(self, timeout: Timeout = None) -> Future[None]:
        """Finish the work under way and leave. The future raises a failure that nobody has seen."""
        closing = Task(
            self._thread, self._group.close, None if timeout is None else seconds(timeout, zero=True)
        )
        # A program that ends without waiting would otherwise cut its last operations short.
        wait = partial(_wait_at_exit, closing)
        atexit.register(wait)
        self._thread.post(lambda: closing._started().add_done_callback(lambda _: atexit.unregister(wait)))
        return closing

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not self._thread.inherited:
            Task(self._thread, self._group.__aexit__, kind, error, traceback).result()

    def __repr__(self) -> str:
        return f"<blocking {repr(self._group)[1:]}"


def _wait_at_exit(closing: Future[None]) -> None:
    if not closing._thread.inherited:
        concurrent.futures.wait([closing])


async def _for(caller: Caller, call: Callable[[], Awaitable[T]]) -> T:
    callers.act_for(caller)
    return await call()


async def _wrapped(make: Callable[[], Awaitable[group.ProcessGroup | None]]) -> Any:
    made = await make()
    return None if made is None else ProcessGroup(made, loop_thread())


def init_process_group(init_method: str | None = None, **options: Any) -> ProcessGroup:
    """Join a group, with the arguments of `aiocomm.init_process_group`. `with` closes it afterwards.

    It returns once all ranks have joined. Ctrl-C leaves nothing behind.
    """
    if isinstance(store := options.get("store"), Store):
        options["store"] = store.wrapped
    join = partial(_wrapped, partial(group.init_process_group, init_method, **options))
    joining: Task[ProcessGroup] = Task(loop_thread(), _for, callers.joiner(), join)
    return joining.result_or_cancel()
