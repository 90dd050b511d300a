"""`Scope`: one request's share of a group."""

from __future__ import annotations

import asyncio
from sys import _getframe
from types import TracebackType
from typing import Any, Self

from aiocomm._diagnostics import quote
from aiocomm._diagnostics.recorder import Tag
from aiocomm._engine.op import Op
from aiocomm._engine.p2p.scope import ScopeState
from aiocomm._engine.reactor import BATCH
from aiocomm._errors import CommError
from aiocomm._group.communicator import Communicator
from aiocomm._group.lifecycle import Lifecycle
from aiocomm._group.operations import Operations
from aiocomm._group.settings import Timeout, checked_tag
from aiocomm._group.work import Work


class ScopeHandle:
    """What the scopes of both interfaces share. Its methods may be called on any thread."""

    state: ScopeState | None = None

    def __init__(self, life: Lifecycle, group: object, tag: object) -> None:
        self.tag, self.group, self._life = checked_tag(tag), group, life
        self._bind(life.communicator)

    def _bind(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.planner, self.variable = communicator.planner, communicator.variable

    def enter(self) -> None:
        if self.state is not None:
            raise RuntimeError("a scope can be entered only once: call scope() again for another")
        self._bind(self._life.communicator)
        self.state = self.communicator.enter_scope(self.tag)

    def claim(self, op: Op) -> Op:
        if self.state is None:
            raise RuntimeError(
                "this scope has not been entered: use it in a `with` or `async with` statement"
            )
        op.scope = self.state
        return op

    def issue(self, op: Op, timeout: Timeout, tag: Tag | None, _: object) -> Work[Any]:
        return self.communicator.issue(self.claim(op), timeout, tag, self.group, _getframe(2))

    def leave(self, error: BaseException | None) -> list[Any]:
        """Leave by way of `error`, if there is one. Gives the futures of the calls that have yet to end."""
        assert self.state is not None
        if isinstance(error, asyncio.CancelledError):
            return self.communicator.leave_scope(self.state, "was cancelled")
        return self.communicator.leave_scope(self.state, None if error is None else f"raised {quote(error)}")

    def error(self) -> CommError | None:
        with self.communicator.lock:
            return (self.state and self.state.error()) or self.communicator.failure.error

    def raise_unseen(self) -> None:
        """No failed call may pass for one that has filled its arrays."""
        assert self.state is not None
        if not self.state.seen and (error := self.state.first_error) is not None:
            self.communicator.saw(error)
            raise error


class ScopeProperties:
    _handle: ScopeHandle

    @property
    def rank(self) -> int:
        """This rank's number, as in the group."""
        return self._handle.communicator.rank

    @property
    def world_size(self) -> int:
        """How many ranks the group has."""
        return self._handle.communicator.size

    @property
    def tag(self) -> Tag:
        """What `scope()` was given."""
        return self._handle.tag

    @property
    def error(self) -> CommError | None:
        """The scope's failure, or the group's, once this rank has heard of one."""
        return self._handle.error()

    def __repr__(self) -> str:
        return f"<Scope {self.tag!r} rank {self.rank} of {self.world_size}{', failed' if self.error else ''}>"


class Scope(ScopeProperties, Operations):
    """The operations of a group, for one request. `pg.scope(tag)` makes one, and `async with` enters it.

    It fails on every rank if one leaves it by an exception or a cancellation, or if one of its operations
    is cancelled, times out or does not match. The group and its other scopes go on.
    """

    def __init__(self, life: Lifecycle, group: object, tag: Tag) -> None:
        self._communicator = self._handle = ScopeHandle(life, group, tag)
        self._settings = life.settings

    async def __aenter__(self) -> Self:
        self._handle.communicator.affinity.check()
        self._handle.enter()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        handle = self._handle
        if not handle.communicator.affinity.in_this_process:
            return
        if (unfinished := handle.leave(error)) and kind is not GeneratorExit:
            try:
                for start in range(0, len(unfinished), BATCH):
                    await asyncio.wait(unfinished[start : start + BATCH])
            except BaseException as interruption:
                handle.leave(interruption)
                raise
        if error is None:
            handle.raise_unseen()
