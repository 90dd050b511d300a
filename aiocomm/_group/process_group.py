"""`ProcessGroup`: what users hold."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import operator
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from time import monotonic
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np

from aiocomm._control import Member, Membership
from aiocomm._diagnostics import Report, quote
from aiocomm._diagnostics.recorder import Tag
from aiocomm._engine.lane import Crossed
from aiocomm._errors import AbortedError, CommError
from aiocomm._group import callers
from aiocomm._group.callers import Caller, CallSite
from aiocomm._group.generation import Generation
from aiocomm._group.lifecycle import CLOSED, Lifecycle
from aiocomm._group.operations import Operations
from aiocomm._group.order import Call, Check, OrderChecker, run_in_session
from aiocomm._group.requests import bare_signature
from aiocomm._group.settings import Settings, Timeout, checked_tag, digest_of, rank_in, seconds, tag_key
from aiocomm._store import Store

Handler = TypeVar("Handler", bound=Callable[[CommError], Any])


class ProcessGroup(Operations):
    """This rank's place in a group. `init_process_group`, `split` and `new_group` make one."""

    _generation: Generation

    def __init__(self, member: Member, settings: Settings) -> None:
        self._settings = settings
        self._splits = itertools.count()
        #: How often `new_group` has been called, by members and tag.
        self._subgroups: Counter[tuple[tuple[int, ...], str]] = Counter()
        self._orders: dict[tuple[int, ...], tuple[OrderChecker, asyncio.Lock]] = {}
        adopt = weakref.WeakMethod(self._adopt)
        self._life = Lifecycle(member, settings, lambda generation: (adopt() or id)(generation))

    def _adopt(self, generation: Generation) -> None:
        self._generation = generation
        self._subgroups.clear()
        self._orders.clear()

    @property
    def rank(self) -> int:
        return self._generation.describer.rank

    @property
    def world_size(self) -> int:
        return self._generation.describer.size

    @property
    def name(self) -> str:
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
        return self._generation.session.roster.generation

    @property
    def membership(self) -> Membership:
        """How this generation's ranks came from the last one's."""
        return self._life.member.membership

    @property
    def error(self) -> CommError | None:
        """This generation's first failure, or None while the group is healthy."""
        return self._generation.failure.error

    def on_error(self, handler: Handler) -> Handler:
        """Run `await handler(error)` for each generation's first failure. Also a decorator."""
        self._life.home.check()
        if not callable(handler):
            raise TypeError(f"expected a coroutine function, not {handler!r}: pass it without calling it")
        self._life.add_handler(handler)
        return handler

    def abort(self, reason: object = "") -> None:
        """Break the group on every rank: their work fails with an `AbortedError` that quotes `reason`."""
        self._life.home.check()
        self._life.abort("abort", str(reason))

    async def diagnose(self) -> Report:
        """What every rank is doing now. The peers need not call anything. Cancelling is harmless."""
        self._require_open()
        return await self._generation.session.diagnose()

    async def recover(
        self, *, progress: int | None = None, min_size: int = 1, grace: Timeout = None
    ) -> Membership:
        """Agree with the survivors on who is left, and make the group work again.

        Stop every task that uses the group first. Cancelling stops the wait but not the recovery.
        """
        self._require_open()
        if operator.index(min_size) < 1:
            raise ValueError(f"min_size must be at least 1, not {min_size}")
        patience = None if grace is None else seconds(grace, "grace", zero=True)
        return await self._life.recover(self._life.progress(progress), operator.index(min_size), patience)

    async def admit(self, progress: int | None = None) -> Membership:
        """Let in whoever waits to join. All members call it, between steps.

        Cancelling breaks the group, as for any collective.
        """
        member, progress = self._life.member, self._life.progress(progress)
        request = self._generation.describer.gather(
            np.array([member.newcomers_waiting, progress]), None, None
        )
        request.signature = bare_signature("admit")
        waiting, progresses = (await self._generation.issue(request, None, None, self)).T
        if waiting.any():
            return await self._life.admit(progress)
        return member.unchanged(int(progresses.argmax()))

    def split(
        self, color: object, key: int = 0, *, tag: Tag | None = None
    ) -> Coroutine[Any, Any, ProcessGroup | None]:
        """A new group of the ranks that gave this `color`, in order of `key` and then rank.

        All ranks call it, and one whose color is None gets None. Like any collective, it matches by
        `tag` or else in order. Cancelling breaks this group.
        """
        return self._split(callers.current(), CallSite.of(sys._getframe(1)), color, key, tag)

    def new_group(self, ranks: Iterable[int], *, tag: Tag | None = None) -> Coroutine[Any, Any, ProcessGroup]:
        """A new group of `ranks`, numbered in that order. They alone call it.

        Calls with the same `ranks` match by `tag`, or else in order. Cancelling leaves this group
        healthy, but the others then wait until their timeout.
        """
        return self._new_group(callers.current(), CallSite.of(sys._getframe(1)), ranks, tag)

    async def _split(
        self, caller: Caller, site: CallSite, color: object, key: int, tag: Tag | None
    ) -> ProcessGroup | None:
        self._life.home.check()
        generation = self._generation
        choice = (color, operator.index(key), next(self._splits))
        request = generation.unsized.allgather_object(choice, False, "split")
        try:
            work = generation.issue_for(caller, request, None, tag, self, site)
        finally:
            generation.order.switch_to(None)
        choices = await work
        if color is None:
            return None
        chosen = sorted((key, rank) for rank, (other, key, _) in enumerate(choices) if other == color)
        # Tagged calls are numbered for each tag, so rank 0's count is what tells them apart.
        label = f"split-{work.seq}" if tag is None else f"split-tagged-{choices[0][2]}"
        return await self._subgroup([rank for _, rank in chosen], label, caller)

    async def _new_group(
        self, caller: Caller, site: CallSite, ranks: Iterable[int], tag: Tag | None
    ) -> ProcessGroup:
        self._require_open()
        members = tuple(rank_in(self.world_size, rank, "each of ranks") for rank in ranks)
        if len(set(members)) < len(members):
            raise ValueError(f"ranks names a rank twice: {list(members)}")
        if self.rank not in members:
            raise ValueError(
                f"rank {self.rank} is not among {list(members)}: only those ranks call new_group"
            )
        tagged = "" if tag is None else f"{tag_key(checked_tag(tag)):x}-"
        self._require_healthy()
        self._subgroups[members, tagged] += 1
        number = self._subgroups[members, tagged]
        label = f"new-{tagged}{number}"
        if tagged:
            return await self._subgroup(list(members), label, caller)
        generation = self._generation
        if members not in self._orders:
            checker = OrderChecker(generation.session, self._settings.joiner, members)
            self._orders[members] = checker, asyncio.Lock()
        order, turn = self._orders[members]
        order.switch_to(None, caller)
        issuer = order.identify(number, self)
        async with turn:  # of two calls that have crossed, only the first may show it
            self._require_healthy()
            made = await self._subgroup(list(members), label, caller)
            call = Call(issuer, number, self, members, site.f_code, site.f_lasti, monotonic() + self.timeout)
            await made._confirm(order.check(call), generation)
        return made

    async def _confirm(self, check: Check, parent: Generation) -> None:
        """Close this new group again, and break its parent, if its ranks asked for different groups."""
        try:
            await run_in_session(check, self._generation.session, self.timeout)
        except BaseException as error:
            if isinstance(error, Crossed):
                parent.events.crossed(None, error.culprits, f"in new_group(), {error.detail}")
            self._generation.failure.seen = True
            await self.close(0)
            if not isinstance(error, Crossed):
                raise
            await parent.failure.settled.wait()
            parent.failure.seen = True
            assert parent.failure.error is not None
            raise parent.failure.error from None

    async def _subgroup(self, ranks: list[int], label: str, joiner: Caller) -> ProcessGroup:
        key = f"{label}-{digest_of(ranks, 32):08x}"
        try:
            member = await self._life.member.subgroup(ranks, key, self.timeout)
        except CommError as error:
            self._generation.saw(error)
            raise
        return ProcessGroup(member, dataclasses.replace(self._settings, joiner=joiner))

    async def close(self, timeout: Timeout = None) -> None:
        """Withdraw waiting receives, finish other work, wait for running handlers, and leave.

        It raises a failure that nobody has seen. Work still unfinished after `timeout` (by default
        the group's) times out. Cancelling stops the wait but not the closing.
        """
        self._life.home.check()
        await self._life.close(self.timeout if timeout is None else seconds(timeout, zero=True))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not self._life.home.in_this_process:
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):
            await self.close()
            return
        self._life.abort("exception", quote(error))
        with contextlib.suppress(CommError):
            await self.close()

    def _require_open(self) -> None:
        self._life.home.check()
        if self._life.left:
            raise AbortedError(CLOSED)

    def _require_healthy(self) -> None:
        if self.error is not None:
            self._generation.failure.seen = True
            raise self.error

    def __repr__(self) -> str:
        state = "closed" if self._life.left else "broken" if self.error else "healthy"
        return f"<ProcessGroup {self.name!r} rank {self.rank} of {self.world_size}, {state}>"

    def __del__(self) -> None:
        life = vars(self).get("_life")
        if life is not None and life.home.in_this_process and not life.close_called:
            life.leave_now()
            warnings.warn(
                f"unclosed group {self.name!r}: use `async with`, or await its close()",
                ResourceWarning,
                stacklevel=1,
                source=self,
            )
