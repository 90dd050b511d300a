"""A group's life: healthy, broken, recovering and healthy again, or closed."""

from __future__ import annotations

import asyncio
import atexit
import logging
import numbers
import sys
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any

from aiocomm._control import Member, Membership
from aiocomm._diagnostics import CauseKind, error_for, printable, quote
from aiocomm._errors import AbortedError, CommError, CommTimeoutError, Error
from aiocomm._group import exiting
from aiocomm._group.generation import Generation
from aiocomm._group.handlers import Handlers
from aiocomm._group.home import Home
from aiocomm._group.settings import Settings
from aiocomm._runtime import monitor

_log = logging.getLogger("aiocomm")

#: A failure that nobody has seen by then is logged.
_UNSEEN = 1.0

CLOSED = "this group is closed: make a new one"
_ADMIT_CANCELLED: tuple[CauseKind, str] = ("cancelled", "admit() was changing the group's members")


def _left_of(deadline: float) -> float:
    return max(deadline - monotonic(), 0.01)


class Lifecycle:
    """The monitor thread keeps this alive. It does not keep the `ProcessGroup` alive in turn."""

    def __init__(
        self, member: Member, settings: Settings, on_generation: Callable[[Generation], object]
    ) -> None:
        self.member = member
        self.settings = settings
        self.handlers = Handlers(settings.timeout)
        self.left = False
        self.home = Home()
        self._on_generation = on_generation
        self._succeeded_before = 0
        self._changing: asyncio.Task[Membership] | None = None
        self._awaiting_change = 0
        self._abort_next: tuple[CauseKind, str] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._exiting: asyncio.Task[None] | None = None
        self._begin_generation()
        atexit.register(self._at_exit)

    @property
    def close_called(self) -> bool:
        return self._closing is not None

    # Failing

    def add_handler(self, handler: Callable[[CommError], Any]) -> None:
        self.handlers.registered.append(handler)
        failure = self.generation.failure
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
        failure = self.generation.failure
        failure.raise_at_once(
            failure.cause(kind, None, (self.generation.describer.rank,), printable(detail)), None
        )
        failure.fail_pending()

    def _begin_generation(self) -> None:
        generation = Generation(self.member.session, self.settings, self.handlers, self._on_failure)
        self.generation = generation
        if self._closing is not None:
            generation.gate = self._only_handlers
        if self.settings.error_mode == "exit":
            generation.session.when_broken(
                lambda: exiting.later(exiting.PATIENCE, lambda: self._exit_if_stuck(generation))
            )
        self._on_generation(generation)
        if abort := self._abort_next:
            self._abort_next = None
            self.abort(*abort)

    def _on_failure(self, generation: Generation, error: CommError) -> None:
        _log.info("%s: %s", type(error).__name__, error)
        if self.left or generation is not self.generation:
            return
        if self.handlers.registered:
            generation.failure.seen = True
            self.handlers.notify(error, self.handlers.registered)
        if self.settings.error_mode == "exit":
            self._exiting = self.home.loop.create_task(self._exit_unless_recovered(generation))
        elif not generation.failure.seen:
            self.home.loop.call_later(_UNSEEN, self._log_if_unseen, generation)

    def _log_if_unseen(self, generation: Generation) -> None:
        if (error := generation.failure.error) is not None and not generation.failure.seen:
            _log.error("%s: %s", type(error).__name__, error)

    async def _exit_unless_recovered(self, generation: Generation) -> None:
        try:
            await self.handlers.wait(self.settings.timeout, closing_too=True)
            if self._changing is not None:
                await asyncio.wait([self._changing])
        finally:  # also when the program ends meanwhile, and would have reported success
            self._exit_unless_spared(generation)

    def _exit_if_stuck(self, generation: Generation, waited: bool = False) -> None:
        """On the monitor thread, for a loop that a GPU call or a handler has frozen."""
        has_handlers = self.handlers.registered or self.handlers.guarded
        if not waited and (has_handlers or generation.failure.settled.is_set()):
            exiting.later(self.settings.timeout, lambda: self._exit_if_stuck(generation, True))
        elif self._changing is None:
            self._exit_unless_spared(generation)

    def _exit_unless_spared(self, generation: Generation) -> None:
        cause, error = generation.session.cause, generation.failure.error
        # Our own exception is on its way out of the program, with a traceback worth keeping.
        raising = (
            cause is not None and cause.kind == "exception" and cause.origin == generation.describer.rank
        )
        if self.generation is generation and not raising:
            report = generation.session.report
            if error is None and report is not None:
                error = error_for(report)
            what = f"{type(error).__name__}: {error}" if error else cause
            exiting.end_process(what, used_gpu=self.settings.device is not None)

    # Changing members

    async def recover(self, progress: int, min_size: int, grace: float | None) -> Membership:
        if self._changing is None:
            if self.generation.session.cause is None:
                self.abort("abort", "recover() was called on a healthy group")
            self.generation.failure.seen = True
        elif self._abort_next == _ADMIT_CANCELLED:  # its agreement is still open, and serves as ours
            self._abort_next = None
            self.member.amend(progress, min_size, grace)
        return await self._change(lambda: self._recover(progress, min_size, grace))

    async def _recover(self, progress: int, min_size: int, grace: float | None) -> Membership:
        generation = self.generation
        generation.failure.stop()
        await generation.failure.settled.wait()
        return await self._replace(generation, self.member.recover(progress, min_size, grace))

    async def admit(self, progress: int) -> Membership:
        try:
            return await self._change(lambda: self._admit(progress))
        except asyncio.CancelledError:
            # The members may still change, and the caller must not go on as if they had not.
            if not self._awaiting_change and self._abort_next is None:
                self.abort(*_ADMIT_CANCELLED)
            raise

    async def _admit(self, progress: int) -> Membership:
        generation = self.generation
        changing = "admit() is changing the group's members: issue this after it returns"
        generation.gate = lambda: None if generation.session.cause else changing
        generation.retire(AbortedError("admit() changed the group's members during this operation"))
        try:
            return await self._replace(generation, self.member.admit(progress))
        except Error as error:
            self.abort("timeout" if isinstance(error, CommTimeoutError) else "abort", str(error))
            raise

    async def _change(self, change: Callable[[], Coroutine[Any, Any, Membership]]) -> Membership:
        if self._changing is None:
            self._changing = self.home.loop.create_task(change())
            self._changing.add_done_callback(self._changed)
        self._awaiting_change += 1
        try:
            return await asyncio.shield(self._changing)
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

    async def _replace(self, generation: Generation, agreeing: Awaitable[None]) -> Membership:
        freeing = self.home.loop.create_task(generation.close_backend())
        try:
            await agreeing
        finally:
            await freeing
        generation.engine.close()
        self._succeeded_before += generation.succeeded
        self._begin_generation()
        return self.member.membership

    def progress(self, given: int | None) -> int:
        if given is None:
            return self._succeeded_before + self.generation.succeeded
        if not isinstance(given, numbers.Integral):
            raise TypeError(f"progress must be an integer, such as the step, not {given!r}")
        if not -(2**63) <= given < 2**63:
            raise ValueError(f"progress must fit in 64 bits, and {given} does not")
        return int(given)

    # Leaving

    async def close(self, timeout: float) -> None:
        deadline = monotonic() + timeout
        self.handlers.note_closing()
        if self._closing is None:
            self.generation.gate = self._only_handlers
            self._closing = self.home.loop.create_task(self._close(deadline))
        await asyncio.shield(self._closing)
        if not self.handlers.is_caller():
            await self.handlers.wait(_left_of(deadline), closing_too=True)
            if self._exiting is not None:
                await asyncio.shield(self._exiting)
        failure = self.generation.failure
        if failure.error is not None and not failure.seen:
            failure.seen = True
            raise failure.error

    def _only_handlers(self) -> str | None:
        return None if self.handlers.is_caller() else CLOSED

    async def _wind_down(self, deadline: float) -> None:
        await self._finish_work(deadline)
        await self.handlers.wait(_left_of(deadline), closing_too=False)
        if self._changing is not None and self._awaiting_change:
            await asyncio.wait([self._changing], timeout=_left_of(deadline))
        if self._changing is not None:
            self._changing.cancel()
        self.generation.gate = lambda: CLOSED
        await self._finish_work(deadline)  # what the handlers left behind

    async def _close(self, deadline: float) -> None:
        try:
            if not self.left:
                await self._wind_down(deadline)
        except BaseException:
            self.leave_now()
            raise
        self._mark_left()
        generation = self.generation
        try:
            await self.member.leave(generation.collectives_done(), _left_of(deadline))
        finally:
            generation.engine.close()
            await generation.close_backend()

    async def _finish_work(self, deadline: float) -> None:
        generation, mailbox = self.generation, self.generation.engine.mailbox

        def in_time() -> bool:
            return generation.session.cause is None and monotonic() < deadline

        while generation.pending and in_time():  # handlers may issue more meanwhile
            undecided = generation.cancellation.withdraw_receives()
            if generation.pending:
                await asyncio.wait(
                    list(generation.pending), timeout=0.005 if undecided else _left_of(deadline)
                )
        generation.cancellation.withdraw_receives()
        if generation.pending and generation.session.cause is None:
            generation.expire(next(iter(generation.pending)))
        while mailbox.owes_receipts and in_time():
            await asyncio.sleep(0.001)
        if generation.session.cause is not None:
            await generation.failure.settled.wait()

    def _mark_left(self) -> None:
        self.left = True
        atexit.unregister(self._at_exit)

    def leave_now(self) -> None:
        """Leave without the loop's help. Any thread."""
        if self.left or not self.home.in_this_process:
            return
        self._mark_left()
        generation = self.generation
        generation.gate = lambda: CLOSED
        self._log_if_unseen(generation)
        self.member.leave_now(generation.collectives_done())
        if self.home.loop.is_closed():
            generation.abandon()
        else:
            monitor.notify(self.home.loop, generation.abandon)

    def _at_exit(self) -> None:
        error, generation = getattr(sys, "last_value", None), self.generation
        if error is not None and self.home.in_this_process and not hasattr(sys, "ps1"):
            cause = generation.failure.cause("exception", None, (generation.describer.rank,), quote(error))
            generation.failure.blame(cause, None)
        self.leave_now()
