"""A group for any thread. Operations start on the caller's thread, and the rest runs on the loop's."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import timedelta
from functools import partial
from sys import _getframe
from types import TracebackType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

import numpy as np
import numpy.typing as npt

from aiocomm import _group as group
from aiocomm._compat import uninterrupted
from aiocomm._control import Membership
from aiocomm._diagnostics import Report
from aiocomm._diagnostics.recorder import Tag
from aiocomm._engine.op import Op
from aiocomm._errors import CommError
from aiocomm._group import callers, work
from aiocomm._group.callers import Caller, CallSite
from aiocomm._group.communicator import Communicator
from aiocomm._group.operations import Operations
from aiocomm._group.process_group import Handler, lifecycle_of, subgroups_of
from aiocomm._group.scope import ScopeHandle, ScopeProperties
from aiocomm._group.settings import Accumulate, ErrorMode, Timeout, seconds
from aiocomm._runtime import shutdown
from aiocomm._store import Store as AsyncStore
from aiocomm.blocking.docstrings import documented_like
from aiocomm.blocking.future import Future, Task, Work, wait_for_all
from aiocomm.blocking.loop import LoopThread, loop_thread, off_loop
from aiocomm.blocking.store import Store

T = TypeVar("T")
P = ParamSpec("P")


class _ThreadSubmitter:
    """Issues the calls of any thread in one generation, which a recovery may replace at any moment."""

    def __init__(self, communicator: Communicator, wrapped: group.ProcessGroup, thread: LoopThread) -> None:
        self.communicator, self.planner, self.variable = (
            communicator,
            communicator.planner,
            communicator.variable,
        )
        self._group, self._submit = wrapped, communicator.submit
        self._follow: Callable[[Op], Work[Any]] = partial(Work, thread, communicator)

    def issue(self, op: Op, timeout: Timeout, tag: Tag | None, _: object) -> Work[Any]:
        site, caller = CallSite.of(_getframe(2)), callers.current()
        return uninterrupted(self._submit, op, timeout, tag, self._group, site, caller, self._follow)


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


class _ScopeSubmitter(_ThreadSubmitter):
    def __init__(self, handle: ScopeHandle, wrapped: group.ProcessGroup, thread: LoopThread) -> None:
        super().__init__(handle.communicator, wrapped, thread)
        self._handle = handle

    def issue(self, op: Op, timeout: Timeout, tag: Tag | None, _: object) -> Work[Any]:
        return super().issue(self._handle.claim(op), timeout, tag, _)


class Scope(ScopeProperties, _Operations):
    """`aiocomm.Scope` for a thread. `pg.scope(tag)` makes one, and `with` enters it."""

    def __init__(self, wrapped: group.ProcessGroup, thread: LoopThread, tag: Tag) -> None:
        life = lifecycle_of(wrapped)
        self._handle = ScopeHandle(life, wrapped, tag)
        self._group, self._thread, self._settings = wrapped, thread, life.settings
        self._submitter = _ScopeSubmitter(self._handle, wrapped, thread)

    @property
    def _communicator(self) -> _ThreadSubmitter:
        self._thread.check_process()
        return self._submitter

    def __enter__(self) -> Self:
        self._thread.check_process()
        try:
            uninterrupted(self._handle.enter)
            self._submitter = _ScopeSubmitter(self._handle, self._group, self._thread)
        except BaseException as error:
            if self._handle.state is not None and not isinstance(error, RuntimeError):  # a signal's
                uninterrupted(self._handle.leave, error)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._thread.inherited:
            return
        try:
            wait_for_all(uninterrupted(self._handle.leave, error))
        except BaseException as interruption:
            uninterrupted(self._handle.leave, interruption)
            raise
        if error is None:
            self._handle.raise_unseen()


class ProcessGroup(_Operations):
    """`aiocomm.ProcessGroup` for any number of threads. What is awaited there gives a future here."""

    def __init__(self, wrapped: group.ProcessGroup, thread: LoopThread) -> None:
        self._group, self._life, self._thread = wrapped, lifecycle_of(wrapped), thread
        self._submitter = _ThreadSubmitter(self._life.communicator, wrapped, thread)

    @property
    def _communicator(self) -> _ThreadSubmitter:
        self._thread.check_process()
        if (submitter := self._submitter).communicator is not (current := self._life.communicator):
            self._follow(submitter.communicator, current)
            self._submitter = submitter = _ThreadSubmitter(current, self._group, self._thread)
        return submitter

    def _follow(self, before: Communicator, current: Communicator) -> None:
        """Calls are about to go to a new generation."""

    @property
    @documented_like(group.ProcessGroup.rank)
    def rank(self) -> int:
        return self._group.rank

    @property
    @documented_like(group.ProcessGroup.world_size)
    def world_size(self) -> int:
        return self._group.world_size

    @property
    @documented_like(group.ProcessGroup.name)
    def name(self) -> str:
        return self._group.name

    @property
    @documented_like(group.ProcessGroup.timeout)
    def timeout(self) -> float:
        return self._group.timeout

    @property
    @documented_like(group.ProcessGroup.store)
    def store(self) -> Store:
        self._thread.check_process()
        return Store(self._group.store)

    @property
    @documented_like(group.ProcessGroup.address)
    def address(self) -> str | None:
        return self._group.address

    @property
    @documented_like(group.ProcessGroup.generation)
    def generation(self) -> int:
        return self._group.generation

    @property
    @documented_like(group.ProcessGroup.membership)
    def membership(self) -> Membership:
        return self._group.membership

    @property
    @documented_like(group.ProcessGroup.error)
    def error(self) -> CommError | None:
        return self._group.error

    @property
    @documented_like(group.ProcessGroup.newcomers_waiting)
    def newcomers_waiting(self) -> bool:
        return self._group.newcomers_waiting

    @documented_like(group.ProcessGroup.empty)
    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = np.float64) -> npt.NDArray[Any]:
        self._thread.check_process()
        return self._group.empty(shape, dtype)

    def scope(self, tag: Tag) -> Scope:
        """One request's share of the group, which can fail alone. Every rank enters it with `with`.

        `tag` is a string, an int or a tuple of them. Scopes with equal tags match in the order of entry.
        """
        return Scope(self._group, self._thread, tag)

    def stats(self) -> dict[str, Any]:
        """This rank's totals since it joined, as `aiocomm.ProcessGroup.stats` gives them."""
        return self._group.stats()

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

    @documented_like(group.ProcessGroup.recover)
    def recover(
        self, *, progress: int | None = None, min_size: int = 1, grace: Timeout = None
    ) -> Future[Membership]:
        recover = partial(self._group.recover, progress=progress, min_size=min_size, grace=grace)
        return Task(self._thread, recover)

    @documented_like(group.ProcessGroup.admit)
    def admit(self, progress: int | None = None) -> Future[Membership]:
        return Task(self._thread, _for, callers.current(), partial(self._group.admit, progress))

    def leave(self) -> Future[None]:
        """Leave a group that goes on, and close it. Call it between steps, where the others call `admit`."""
        return self._awaited_at_exit(Task(self._thread, _for, callers.current(), self._group.leave))

    @documented_like(group.ProcessGroup.split)
    def split(self, color: object, key: int = 0, *, tag: Tag | None = None) -> Future[ProcessGroup | None]:
        call = self._group, callers.current(), CallSite.of(_getframe(1)), color, key, tag
        split = partial(subgroups_of(self._group).split, *call)
        return Task(self._thread, _wrapped, split)

    @documented_like(group.ProcessGroup.new_group)
    def new_group(self, ranks: Iterable[int], *, tag: Tag | None = None) -> Future[ProcessGroup]:
        call = self._group, callers.current(), CallSite.of(_getframe(1)), list(ranks), tag
        new = partial(subgroups_of(self._group).new_group, *call)
        return Task(self._thread, _wrapped, new)

    @documented_like(group.ProcessGroup.close)
    def close(self, timeout: Timeout = None) -> Future[None]:
        closing = Task(
            self._thread, self._group.close, None if timeout is None else seconds(timeout, zero=True)
        )
        return self._awaited_at_exit(closing)

    def _awaited_at_exit(self, closing: Future[None]) -> Future[None]:
        """A program that ends without waiting would otherwise cut its last operations short."""
        wait = partial(_wait_at_exit, self._thread, closing)
        shutdown.register(wait)
        if not closing.when_done(lambda _: shutdown.unregister(wait)):
            shutdown.unregister(wait)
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


def unwrap(blocking: ProcessGroup) -> tuple[group.ProcessGroup, LoopThread]:
    """What it was made from."""
    return blocking._group, blocking._thread


def _wait_at_exit(thread: LoopThread, closing: Future[None]) -> None:
    if not thread.inherited:
        wait_for_all([closing])


async def _for(caller: Caller, call: Callable[[], Awaitable[T]]) -> T:
    callers.act_for(caller)
    return await call()


async def _wrapped(make: Callable[[], Awaitable[group.ProcessGroup | None]]) -> Any:
    made = await make()
    return None if made is None else ProcessGroup(made, loop_thread())


@documented_like(
    group.init_process_group,
    "Join a group, and return once all ranks have. `with` closes it. Ctrl-C leaves nothing behind.",
)
def init_process_group(
    init_method: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    store: Store | AsyncStore | None = None,
    name: str = "default",
    backend: str = "auto",
    backend_options: object = None,
    device: object = None,
    accumulate: Accumulate = "native",
    timeout: float | timedelta = 600.0,
    error_mode: ErrorMode = "raise",
    token: str | None = None,
    join: bool | None = None,
) -> ProcessGroup:
    options: dict[str, Any] = locals() | {"store": store.wrapped if isinstance(store, Store) else store}
    joined = partial(_wrapped, partial(group.init_process_group, **options))
    joining: Task[ProcessGroup] = Task(loop_thread(), _for, callers.joiner(), joined)
    return joining.result_or_cancel()
