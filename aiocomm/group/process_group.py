"""`ProcessGroup`: what users hold."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np

from aiocomm.diagnostics import Report, quote
from aiocomm.errors import AbortedError, CommError
from aiocomm.group.generation import Generation
from aiocomm.group.lifecycle import CLOSED, Lifecycle
from aiocomm.group.operations import Operations
from aiocomm.group.requests import bare_signature
from aiocomm.group.settings import Settings, Timeout, digest_of, rank_in, seconds
from aiocomm.membership import Member, Membership
from aiocomm.store import Store

Handler = TypeVar("Handler", bound=Callable[[CommError], Any])


class ProcessGroup(Operations):
    """This rank's place in a group. `init_process_group`, `split` and `new_group` make one."""

    _generation: Generation

    def __init__(self, member: Member, settings: Settings) -> None:
        self._settings = settings
        self._subgroups: Counter[tuple[int, ...]] = Counter()
        adopt = weakref.WeakMethod(self._adopt)
        self._life = Lifecycle(member, settings, lambda generation: (adopt() or id)(generation))

    def _adopt(self, generation: Generation) -> None:
        self._generation = generation
        self._subgroups.clear()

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
        request.signature, request.rootless = bare_signature("admit"), False
        waiting, progresses = (await self._generation.issue(request, None, None, self)).T
        if waiting.any():
            return await self._life.admit(progress)
        return member.unchanged(int(progresses.argmax()))

    async def split(self, color: object, key: int = 0) -> ProcessGroup | None:
        """A new group of the ranks that gave this `color`, in order of `key` and then rank.

        All ranks call it, and one whose color is None gets None. Cancelling breaks this group.
        """
        request = self._generation.unsized.allgather_object((color, operator.index(key)), False, "split")
        request.rootless = False
        work = self._generation.issue(request, None, None, self)
        choices = await work
        if color is None:
            return None
        chosen = sorted((key, rank) for rank, (other, key) in enumerate(choices) if other == color)
        return await self._subgroup([rank for _, rank in chosen], f"split-{work.seq}")

    async def new_group(self, ranks: Iterable[int]) -> ProcessGroup:
        """A new group of `ranks`, numbered in that order. They alone call it.

        Cancelling leaves this group healthy, but the others then wait until their timeout.
        """
        self._require_open()
        members = tuple(rank_in(self.world_size, rank, "each of ranks") for rank in ranks)
        if len(set(members)) < len(members):
            raise ValueError(f"ranks names a rank twice: {list(members)}")
        if self.rank not in members:
            raise ValueError(
                f"rank {self.rank} is not among {list(members)}: only those ranks call new_group"
            )
        if self.error is not None:
            self._generation.failure.seen = True
            raise self.error
        self._subgroups[members] += 1
        return await self._subgroup(list(members), f"new-{self._subgroups[members]}")

    async def _subgroup(self, ranks: list[int], label: str) -> ProcessGroup:
        key = f"{label}-{digest_of(ranks, 32):08x}"
        try:
            member = await self._life.member.subgroup(ranks, key, self.timeout)
        except CommError as error:
            self._generation.saw(error)
            raise
        return ProcessGroup(member, dataclasses.replace(self._settings))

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
