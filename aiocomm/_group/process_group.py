"""`ProcessGroup`: what users hold."""

from __future__ import annotations

import contextlib
import operator
import sys
import warnings
import weakref
from collections.abc import Callable, Coroutine, Iterable
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np
import numpy.typing as npt

from aiocomm._control import Member, Membership
from aiocomm._diagnostics import Report, quote
from aiocomm._diagnostics.recorder import Tag
from aiocomm._errors import CommError, PeerLostError
from aiocomm._group import callers
from aiocomm._group.callers import CallSite
from aiocomm._group.communicator import Communicator
from aiocomm._group.lifecycle import Lifecycle
from aiocomm._group.operations import Operations
from aiocomm._group.scope import Scope
from aiocomm._group.settings import Settings, Timeout, seconds
from aiocomm._group.signatures import bare_signature
from aiocomm._group.subgroups import Subgroups
from aiocomm._store import Store

Handler = TypeVar("Handler", bound=Callable[[CommError], Any])


class ProcessGroup(Operations):
    """This rank's place in a group. `init_process_group`, `split` and `new_group` make one."""

    _communicator: Communicator

    def __init__(self, member: Member, settings: Settings) -> None:
        self._settings = settings
        adopt = weakref.WeakMethod(self._adopt)
        self._life = Lifecycle(member, settings, lambda communicator: (adopt() or id)(communicator))
        self._subgroups = Subgroups(self._life, ProcessGroup, lifecycle_of)

    def _adopt(self, communicator: Communicator) -> None:
        self._communicator = communicator

    @property
    def rank(self) -> int:
        """This process's number in the group, from 0."""
        return self._communicator.rank

    @property
    def world_size(self) -> int:
        """How many ranks the group has."""
        return self._communicator.size

    @property
    def name(self) -> str:
        """What the group is called in errors and reports."""
        return self._life.member.name

    @property
    def timeout(self) -> float:
        """The default for every operation, in seconds."""
        return self._settings.timeout

    @property
    def store(self) -> Store:
        """The store that the group met through."""
        return self._life.member.store

    @property
    def address(self) -> str | None:
        """The `init_method` that reaches the group now."""
        return self._life.member.address

    @property
    def generation(self) -> int:
        """How many times the members have changed or recovered."""
        return self._communicator.control.view.generation

    @property
    def membership(self) -> Membership:
        """How this generation's ranks came from the last one's."""
        return self._life.member.membership

    @property
    def error(self) -> CommError | None:
        """This generation's first failure, or None while the group is healthy."""
        return self._communicator.failure.error

    @property
    def newcomers_waiting(self) -> bool:
        """True on at least one rank while somebody waits to be let in by `admit` or `recover`."""
        return self._life.member.newcomers_waiting

    def scope(self, tag: Tag) -> Scope:
        """One request's share of the group, which can fail alone. Every rank enters it with `async with`.

        `tag` is a string, an int or a tuple of them. Scopes with equal tags match in the order of entry.
        """
        return Scope(self._life, self, tag)

    def stats(self) -> dict[str, Any]:
        """This rank's totals since it joined, as plain data. Any thread may ask, and nothing is sent.

        "operations" has each method's "count", "bytes" and "seconds". "waiting_seconds" is the time spent
        waiting for peers to arrive, and "wire" the bytes that crossed TCP links. Among the rest are
        "failures" and "recoveries".
        """
        return self._life.history.to_dict(closed=self._life.left)

    def on_error(self, handler: Handler) -> Handler:
        """Run `await handler(error)` for each generation's first failure. Also a decorator."""
        self._life.affinity.check()
        if not callable(handler):
            raise TypeError(f"expected a coroutine function, not {handler!r}: pass it without calling it")
        self._life.add_handler(handler)
        return handler

    def abort(self, reason: object = "") -> None:
        """Break the group on every rank: their work fails with an `AbortedError` that quotes `reason`."""
        self._life.affinity.check()
        self._life.abort("abort", str(reason))

    async def diagnose(self) -> Report:
        """What every rank is doing now. The peers need not call anything. Cancelling is harmless."""
        self._life.require_open()
        return await self._communicator.control.diagnose()

    async def recover(
        self, *, progress: int | None = None, min_size: int = 1, grace: Timeout = None
    ) -> Membership:
        """Agree with the survivors on who is left, and make the group work again.

        The survivor with the greatest `progress`, such as its step, is `most_advanced`; by default that
        counts collectives. With fewer than `min_size` ranks it waits for newcomers. `grace` is how many
        seconds a silent rank is waited for. Stop every task that uses the group first. Cancelling stops the
        wait but not the recovery.
        """
        self._life.require_open()
        if operator.index(min_size) < 1:
            raise ValueError(f"min_size must be at least 1, not {min_size}")
        patience = None if grace is None else seconds(grace, "grace", zero=True)
        return await self._life.recover(self._life.progress(progress), operator.index(min_size), patience)

    async def admit(self, progress: int | None = None) -> Membership:
        """Let in whoever waits to join, and let out whoever calls `leave`. All call it, between steps.

        `progress` decides who is `most_advanced`, as in `recover`. Cancelling breaks the group, as for any
        collective.
        """
        progress = self._life.progress(progress)
        waiting, leaving, progresses = await self._compare_plans(False, progress)
        if waiting.any() or leaving.any():
            return await self._life.admit(progress, leaving.nonzero()[0].tolist())
        return self._life.member.unchanged(int(progresses.argmax()))

    async def leave(self) -> None:
        """Leave a group that goes on, and close it. Call it between steps, where the others call `admit`.

        Any number of ranks may leave at once, and no operation fails. The group is closed even if this
        raises or is cancelled, and a peer's death meanwhile is no error.
        """
        self._life.require_open()
        try:
            with contextlib.suppress(PeerLostError):
                await self._compare_plans(True, 0)
        finally:
            with contextlib.suppress(PeerLostError):
                await self._life.close(self.timeout, others_stay=True)

    async def _compare_plans(self, leaving: bool, progress: int) -> npt.NDArray[np.int64]:
        """Three rows, with an entry for each rank: newcomers wait there, it is leaving, and its progress."""
        own = np.array([self.newcomers_waiting, leaving, progress])
        gather = self._communicator.planner.allgather(own, None)
        gather.signature = bare_signature("admit")
        plans: npt.NDArray[np.int64] = await self._communicator.issue(gather, None, None, self)
        return plans.T

    def split(
        self, color: object, key: int = 0, *, tag: Tag | None = None
    ) -> Coroutine[Any, Any, ProcessGroup | None]:
        """A new group of the ranks that gave this `color`, in order of `key` and then rank.

        All ranks call it, and one whose color is None gets None. Like any collective, it matches by
        `tag` or else in order. Cancelling breaks this group.
        """
        return self._subgroups.split(self, callers.current(), CallSite.of(sys._getframe(1)), color, key, tag)

    def new_group(self, ranks: Iterable[int], *, tag: Tag | None = None) -> Coroutine[Any, Any, ProcessGroup]:
        """A new group of `ranks`, numbered in that order. They alone call it.

        Calls with the same `ranks` match by `tag`, or else in order. Cancelling leaves this group
        healthy, but the others then wait until their timeout.
        """
        return self._subgroups.new_group(self, callers.current(), CallSite.of(sys._getframe(1)), ranks, tag)

    async def close(self, timeout: Timeout = None) -> None:
        """Withdraw waiting receives, finish other work, wait for running handlers, and leave.

        It raises a failure that nobody has seen. Work still unfinished after `timeout` (by default
        the group's) times out. Cancelling stops the wait but not the closing.
        """
        self._life.affinity.check()
        await self._life.close(self.timeout if timeout is None else seconds(timeout, zero=True))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not self._life.affinity.in_this_process:
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):
            await self.close()
            return
        self._life.abort("exception", quote(error))
        with contextlib.suppress(CommError):
            await self.close()

    def __repr__(self) -> str:
        state = "closed" if self._life.left else "broken" if self.error else "healthy"
        return f"<ProcessGroup {self.name!r} rank {self.rank} of {self.world_size}, {state}>"

    def __del__(self) -> None:
        life = vars(self).get("_life")
        if life is not None and life.affinity.in_this_process and not life.close_called:
            life.leave_now()
            warnings.warn(
                f"unclosed group {self.name!r}: use `async with`, or await its close()",
                ResourceWarning,
                stacklevel=1,
                source=self,
            )


def lifecycle_of(group: ProcessGroup) -> Lifecycle:
    """For the package's other front ends."""
    return group._life


def subgroups_of(group: ProcessGroup) -> Subgroups[ProcessGroup]:
    return group._subgroups
