"""A group's life: healthy, broken, recovering and healthy again, or closed."""

from __future__ import annotations

import asyncio
import atexit
import logging
import numbers
import sys
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from time import monotonic
from typing import Any

from aiocomm._control import Member, Membership
from aiocomm._diagnostics import CauseKind, error_for, printable, quote
from aiocomm._errors import AbortedError, CommError, CommTimeoutError, Error
from aiocomm._group import exiting
from aiocomm._group.communicator import CLOSED, Communicator
from aiocomm._group.handlers import Handlers
from aiocomm._group.history import GroupHistory
from aiocomm._group.settings import Settings
from aiocomm._group.state import GroupState, LoopAffinity
from aiocomm._runtime import monitor, shutdown
from aiocomm._runtime.shielding import shielded

_log = logging.getLogger("aiocomm")

#: A failure that nobody has seen by then is logged.
_UNSEEN = 1.0

_ADMIT_CANCELLED: tuple[CauseKind, str] = ("cancelled", "admit() was changing the group's members")


def _left_of(deadline: float) -> float:
    return max(deadline - monotonic(), 0.01)


class Lifecycle:
    """The monitor thread keeps this alive. It does not keep the `ProcessGroup` alive in turn."""

    def __init__(
        self, member: Member, settings: Settings, on_generation: Callable[[Communicator], object]
    ) -> None:
        self.member = member
        self.settings = settings
        self.handlers = Handlers(settings.timeout)
        self.history = GroupHistory()
        self.left = False
        self.affinity = LoopAffinity()
        self._on_generation = on_generation
        self._succeeded_before = 0
        self._changing: asyncio.Task[Membership] | None = None
        self._awaiting_change = 0
        self._abort_next: tuple[CauseKind, str] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._exiting: asyncio.Task[None] | None = None
        self._begin_generation()
        atexit.register(self._report_crash)
        shutdown.register(self.leave_now)

    @property
    def close_called(self) -> bool:
        return self._closing is not None

    def require_open(self) -> None:
        self.affinity.check()
        if self.left:
            raise AbortedError(CLOSED)

    # Failing

    def add_handler(self, handler: Callable[[CommError], Any]) -> None:
        self.handlers.registered.append(handler)
        failure = self.communicator.failure
        if (
            failure.error is not None
            and failure.settled.is_set()
            and self._changing is None
            and not self.left
        ):
            failure.seen = True
            self.handlers.notify(failure.error, [handler])

    def abort(self, kind: CauseKind, detail: str) -> None:
        if self.left:
            return
        if self._changing is not None:
            self._abort_next = (kind, detail)
        failure = self.communicator.failure
        failure.raise_at_once(failure.cause(kind, None, (self.communicator.rank,), printable(detail)), None)
        failure.fail_pending()

    def _begin_generation(self) -> None:
        communicator = Communicator(
            self.member.control, self.settings, self.handlers, self.history.stats, self._on_failure
        )
        self.communicator = communicator
        self.history.begin(communicator)
        if self._closing is not None:
            communicator.enter(GroupState.CLOSING)
        if self.settings.error_mode == "exit":
            communicator.control.when_broken(
                lambda: exiting.later(exiting.PATIENCE, lambda: self._exit_if_stuck(communicator))
            )
        self._on_generation(communicator)
        if abort := self._abort_next:
            self._abort_next = None
            self.abort(*abort)

    def _on_failure(self, communicator: Communicator, error: CommError) -> None:
        _log.info("%s: %s", type(error).__name__, error)
        if self.left or communicator is not self.communicator:
            return
        if self.handlers.registered:
            communicator.failure.seen = True
            self.handlers.notify(error, self.handlers.registered)
        if self.settings.error_mode == "exit":
            self._exiting = self.affinity.loop.create_task(self._exit_unless_recovered(communicator))
        elif not communicator.failure.seen:
            self.affinity.loop.call_later(_UNSEEN, self._log_if_unseen, communicator)

    def _log_if_unseen(self, communicator: Communicator) -> None:
        if (error := communicator.failure.error) is not None and not communicator.failure.seen:
            _log.error("%s: %s", type(error).__name__, error)

    async def _exit_unless_recovered(self, communicator: Communicator) -> None:
        try:
            await self.handlers.wait(self.settings.timeout, closing_too=True)
            if self._changing is not None:
                await asyncio.wait([self._changing])
        finally:  # also when the program ends meanwhile, and would have reported success
            self._exit_unless_spared(communicator)

    def _exit_if_stuck(self, communicator: Communicator, waited: bool = False) -> None:
        """On the monitor thread, for a loop that a GPU call or a handler has frozen."""
        has_handlers = self.handlers.registered or self.handlers.guarded
        if not waited and (has_handlers or communicator.failure.settled.is_set()):
            exiting.later(self.settings.timeout, lambda: self._exit_if_stuck(communicator, True))
        elif self._changing is None:
            self._exit_unless_spared(communicator)

    def _exit_unless_spared(self, communicator: Communicator) -> None:
        cause, error = communicator.control.cause, communicator.failure.error
        # Our own exception is on its way out of the program, with a traceback worth keeping.
        raising = cause is not None and cause.kind == "exception" and cause.origin == communicator.rank
        if self.communicator is communicator and not raising:
            report = communicator.control.report
            if error is None and report is not None:
                error = error_for(report)
            what = f"{type(error).__name__}: {error}" if error else cause
            exiting.end_process(what, used_gpu=self.settings.device is not None)

    # Changing members

    async def recover(self, progress: int, min_size: int, grace: float | None) -> Membership:
        if self._changing is None:
            if self.communicator.control.cause is None:
                self.abort("abort", "recover() was called on a healthy group")
            self.communicator.failure.seen = True
        elif self._abort_next == _ADMIT_CANCELLED:  # its agreement is still open, and serves as ours
            self._abort_next = None
            self.member.amend(progress, min_size, grace)
        return await self._change(lambda: self._recover(progress, min_size, grace))

    async def _recover(self, progress: int, min_size: int, grace: float | None) -> Membership:
        communicator = self.communicator
        communicator.failure.stop()
        await communicator.failure.settled.wait()
        return await self._replace(communicator, self.member.recover(progress, min_size, grace))

    async def admit(self, progress: int, leaving: Sequence[int]) -> Membership:
        try:
            return await self._change(lambda: self._admit(progress, leaving))
        except asyncio.CancelledError:
            # The members may still change, and the caller must not go on as if they had not.
            if not self._awaiting_change and self._abort_next is None:
                self.abort(*_ADMIT_CANCELLED)
            raise

    async def _admit(self, progress: int, leaving: Sequence[int]) -> Membership:
        communicator = self.communicator
        communicator.enter(GroupState.CHANGING)
        communicator.retire(AbortedError("admit() changed the group's members during this operation"))
        while communicator.pending and communicator.control.cause is None:
            await asyncio.sleep(0)
        try:
            return await self._replace(communicator, self.member.admit(progress, leaving), leaving)
        except Error as error:
            self.abort("timeout" if isinstance(error, CommTimeoutError) else "abort", str(error))
            raise

    async def _change(self, change: Callable[[], Coroutine[Any, Any, Membership]]) -> Membership:
        if self._changing is None:
            self._changing = self.affinity.loop.create_task(change())
            self._changing.add_done_callback(self._changed)
        self._awaiting_change += 1
        try:
            return await shielded(self._changing)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and not task.cancelling():
                raise AbortedError("the group was closed while its members were changing") from None
            raise
        finally:
            self._awaiting_change -= 1

    def _changed(self, task: asyncio.Task[Membership]) -> None:
        self._changing = self._abort_next = None
        if not task.cancelled():
            task.exception()  # its callers get it, unless they have all been cancelled

    async def _replace(
        self, communicator: Communicator, agreeing: Awaitable[None], leaving: Sequence[int] = ()
    ) -> Membership:
        began = monotonic()
        freeing = self.affinity.loop.create_task(communicator.close_backend())
        try:
            await agreeing
        except Error as error:
            self.history.could_not_change(communicator, error, began)
            raise
        finally:
            await freeing
        communicator.close_engine()
        self._succeeded_before += communicator.succeeded
        self._begin_generation()
        self.history.changed(communicator, self.communicator, self.member.membership, leaving, began)
        return self.member.membership

    def progress(self, given: int | None) -> int:
        if given is None:
            return self._succeeded_before + self.communicator.succeeded
        if not isinstance(given, numbers.Integral):
            raise TypeError(f"progress must be an integer, such as the step, not {given!r}")
        if not -(2**63) <= given < 2**63:
            raise ValueError(f"progress must fit in 64 bits, and {given} does not")
        return int(given)

    # Leaving

    async def close(self, timeout: float, *, others_stay: bool = False) -> None:
        """With `others_stay`, a store that is hosted here is not kept up: one of them takes it over."""
        deadline = monotonic() + timeout
        self.handlers.note_closing()
        if self._closing is None:
            self.communicator.enter(GroupState.CLOSING)
            self._closing = self.affinity.loop.create_task(self._close(deadline, others_stay))
        await shielded(self._closing)
        if not self.handlers.is_caller():
            await self.handlers.wait(_left_of(deadline), closing_too=True)
            if self._exiting is not None:
                await shielded(self._exiting)
        failure, cause = self.communicator.failure, self.communicator.control.cause
        if failure.error is not None and not failure.seen:
            failure.seen = True
            # Of ranks that leave after the same work, the slower are no more at fault than the first.
            if failure.failed_work or cause is None or cause.kind != "left":
                raise failure.error

    async def _wind_down(self, deadline: float) -> None:
        await self._finish_work(deadline)
        await self.handlers.wait(_left_of(deadline), closing_too=False)
        if self._changing is not None and self._awaiting_change:
            await asyncio.wait([self._changing], timeout=_left_of(deadline))
        if self._changing is not None:
            self._changing.cancel()
        self.communicator.enter(GroupState.CLOSED)
        await self._finish_work(deadline)  # what the handlers left behind

    async def _close(self, deadline: float, others_stay: bool) -> None:
        try:
            if not self.left:
                await self._wind_down(deadline)
        except BaseException:
            self.leave_now()
            raise
        self._mark_left()
        communicator = self.communicator
        try:
            await self.member.leave(communicator.collectives_done(), 0 if others_stay else _left_of(deadline))
        finally:
            communicator.close_engine()
            await communicator.close_backend()

    async def _finish_work(self, deadline: float) -> None:
        communicator = self.communicator

        def in_time() -> bool:
            return communicator.control.cause is None and monotonic() < deadline

        while communicator.pending and in_time():  # handlers may issue more meanwhile
            undecided = await communicator.withdraw_receives()
            await communicator.drained(0.005 if undecided else _left_of(deadline))
        await communicator.withdraw_receives()
        while communicator.expire_some():
            await asyncio.sleep(0.001)
        communicator.catch_up_with(bool)
        while communicator.owes_receipts() and in_time():
            await asyncio.sleep(0.001)
        if communicator.control.cause is not None:
            await communicator.failure.settled.wait()

    def play_dead(self, reason: str) -> None:
        """For tests: fail this rank's work and take no more, with no word to the peers or the handlers."""
        self.affinity.check()
        self._mark_left()
        self.communicator.enter(GroupState.CLOSED)
        self.communicator.retire(AbortedError(reason))

    def _mark_left(self) -> None:
        self.left = True
        atexit.unregister(self._report_crash)
        shutdown.unregister(self.leave_now)

    def leave_now(self) -> None:
        """Leave without the loop's help. Any thread."""
        if self.left or not self.affinity.in_this_process:
            return
        self._mark_left()
        communicator = self.communicator
        communicator.enter(GroupState.CLOSED)
        self._log_if_unseen(communicator)
        self.member.leave_now(communicator.collectives_done())
        if self.affinity.loop.is_closed():
            communicator.abandon()
        else:
            monitor.notify(self.affinity.loop, communicator.abandon)

    def _report_crash(self) -> None:
        """At exit, and before the hooks that might otherwise meet the peers' next calls."""
        error, communicator = getattr(sys, "last_value", None), self.communicator
        if error is not None and self.affinity.in_this_process and not hasattr(sys, "ps1"):
            cause = communicator.failure.cause("exception", None, (communicator.rank,), quote(error))
            communicator.failure.blame(cause, None)
