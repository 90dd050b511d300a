"""One generation of a group: numbers its operations, starts them, and completes their `Work`."""

from __future__ import annotations

import asyncio
import copy
from asyncio import current_task
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from functools import partial
from sys import _getframe
from threading import get_ident
from time import monotonic
from types import FrameType
from typing import Any

from aiocomm._compat import Canceller, wake_the_rest
from aiocomm._control import Session
from aiocomm._diagnostics import Entry
from aiocomm._diagnostics.recorder import State
from aiocomm._engine.engine import Engine
from aiocomm._engine.events import TASK_BITS
from aiocomm._engine.network import Placement
from aiocomm._engine.receiving import Receive
from aiocomm._errors import AbortedError, CommError
from aiocomm._group.backend import BackendHost
from aiocomm._group.callers import Caller, CallSite
from aiocomm._group.cancellation import Cancellation
from aiocomm._group.deadlines import Deadlines
from aiocomm._group.describe import Describer
from aiocomm._group.events import Events
from aiocomm._group.failure import Failure
from aiocomm._group.handlers import Handlers
from aiocomm._group.home import Home
from aiocomm._group.order import OrderChecker
from aiocomm._group.requests import MESSAGES, Request
from aiocomm._group.settings import Settings, Timeout, checked_tag, seconds, tag_key
from aiocomm._group.unsized import Unsized
from aiocomm._runtime import forking
from aiocomm._work import SLICE, PromptWork, StreamWork, Work
from aiocomm.backends.protocol import Channel

_Future = asyncio.Future

#: Tags that have not been used for this many others start counting from 0 again, in records only.
_COUNTERS = 16384


class Generation:
    """It is the `Owner` of its works."""

    def __init__(
        self,
        session: Session,
        settings: Settings,
        handlers: Handlers,
        on_failure: Callable[[Generation, CommError], None],
    ) -> None:
        roster = session.roster
        self.session = session
        self.loop = session.recorder.loop
        self.pending: dict[Work[Any], None] = {}
        #: Collectives that succeeded.
        self.succeeded = 0
        self.slice_ends = 0.0
        #: Once set, it is asked at each call, and gives the reason to refuse that call, if any.
        self.gate: Callable[[], str | None] | None = None
        self.failure = Failure(session, self, partial(on_failure, self))
        self.events = events = Events(self)
        self.cancellation = Cancellation(self)
        placement = Placement(session, settings.arena, share_memory=settings.backend != "tcp")
        self.engine = Engine(placement, events)
        self.host = BackendHost(session, settings, events.backend_succeeded, events.backend_failed)
        self.describer = Describer(roster.rank, len(roster.cards), plugin=settings.plugin is not None)
        self.plans = self.describer.plans
        self.unsized = Unsized(self.describer, settings)
        self._recorder = session.recorder
        self._home = Home()
        self._timeout = settings.timeout
        self._handlers = handlers
        self._deadlines = Deadlines(self.pending, self.poll, self.engine.is_moving, self.expire)
        self.order = OrderChecker(session, settings.joiner)
        self._counters: OrderedDict[object, int] = OrderedDict()
        self._watched: set[int | None] = {None}
        session.attach(events)

    # Issuing

    def issue(
        self,
        request: Request,
        timeout: Timeout,
        tag: Any,
        group: object,
        caller: FrameType | CallSite | None = None,
    ) -> Work[Any]:
        """Start `request`, and finish it here if the peers are ready.

        The call site is `caller`, by default the frame that called the group's method.
        """
        if caller is None:
            caller = _getframe(2)
        home, order, recorder = self._home, self.order, self._recorder
        task = current_task(self.loop)
        if task is None or get_ident() != home.thread or forking.pid != home.pid:
            home.check()
        if task is not order.task():
            order.switch_to(task)
        timeout = self._timeout if timeout is None else seconds(timeout)
        ordered = tag is None and request.message is None
        if tag is not None:
            tag = checked_tag(tag)
        operation = request.operation
        work: Work[Any]
        if operation is None:
            work = Work(loop=self.loop)
        else:
            if operation.prepared is None and self.session.cause is None:
                self.host.prepare(operation)
            launched_now = ordered and request.sequel is None and not self.describer.plugin
            work = (StreamWork if launched_now else Work)(loop=self.loop)

        now = monotonic()
        if not self.slice_ends:
            self.loop.call_soon(setattr, self, "slice_ends", 0.0)
            self.slice_ends = now + SLICE
        signature = request.signature
        entry = Entry(
            signature, recorder.issued, tag, None, timeout, caller.f_code, caller.f_lasti, order.name, now
        )
        work._entry, work._owner, work._group, work._request = entry, self, group, request
        if self.gate is not None and (reason := self.gate()):
            self.fail(work, AbortedError(reason, work=work), "aborted")
            return work
        cause = self.session.cause
        # Recording a call made after the failure would make a late rank look punctual. After a
        # mismatch, though, it shows which side is the minority.
        if cause is not None and cause.kind != "mismatch":
            return self._refuse(work)
        try:
            if ordered:
                recorder.issued += 1
            else:
                self._number(entry, request)
            recorder.recent.append(entry)
            if cause is not None:
                return self._refuse(work)
            if self.events.left and request.message is None:
                self.events.blame_leaver(self._keep(work))
                return work

            if not ordered:
                self._start_unordered(work, request)
            else:
                if operation is not None and request.sequel is None:
                    if self.describer.size == 1 and request.data is None:
                        request.parts = (
                            0  # the host has no data to move, and nobody to compare signatures with
                        )
                        self.start_backend(work, "ordered")
                        return work if entry.ended else self._keep(work)
                    self.start_backend(work, "ordered")
                lane = self.engine.ordered
                request.issuer = issuer = order.steady or order.identify(entry.seq, group)
                program = request.algorithm(lane, request.data)  # type: ignore[misc]
                until = self.slice_ends if operation is None else 0.0  # spinning would not hurry a backend
                lane.start(program, signature.digest << TASK_BITS | issuer.code, work, until)
                if entry.ended < until and entry.state == "succeeded":
                    work.__class__ = PromptWork
                    return work
            return work if entry.ended else self._keep(work)
        except BaseException as error:
            # A signal handler's. The caller cannot know whether the peers will count this call.
            self.events.crashed(None, error)
            raise

    def issue_for(self, caller: Caller, *call: Any) -> Work[Any]:
        """`issue`, on behalf of a task or thread that may not be the one running."""
        self.order.switch_to(current_task(self.loop), caller)
        return self.issue(*call)

    def _number(self, entry: Entry, request: Request) -> None:
        message = request.message
        key: object = entry.tag
        if message is not None:
            entry.peer = message.peer
            key = (type(message), message.peer)
        entry.seq = self._counters.pop(key, 0)
        self._counters[key] = entry.seq + 1
        if len(self._counters) > _COUNTERS:
            self._counters.popitem(last=False)

    def _refuse(self, work: Work[Any]) -> Work[Any]:
        if self.failure.error is None:
            self.pending[work] = None  # until the report names the culprits
        else:
            self.failure.fail(work)
        return work

    def _keep(self, work: Work[Any]) -> Work[Any]:
        entry = work._entry
        self.pending[work] = None
        self._recorder.pending[id(entry)] = entry
        if entry.started + entry.timeout < self._deadlines.next:
            self._deadlines.wake_at(entry.started + entry.timeout)
        return work

    def _start_unordered(self, work: Work[Any], request: Request) -> None:
        message, key = request.message, tag_key(work._entry.tag)
        if message is None:
            self.engine.sequencer.submit(key, work, partial(self._start_tagged, work, key))
            return
        message.ticket = work
        if message.peer not in self._watched:
            self._watched.add(message.peer)
            self.session.watch(message.peer)  # type: ignore[arg-type]
        if isinstance(message, Receive):
            self.engine.receiving.start(message, key)
        else:
            self.engine.sending.start(message, key)

    def _start_tagged(self, work: Work[Any], key: int) -> None:
        request, lane = work._request, self.engine.tagged
        if request.operation is not None and request.sequel is None:
            self.start_backend(work, "tagged")
        stamp = (request.signature.digest ^ key >> TASK_BITS) << TASK_BITS
        lane.start(request.algorithm(lane, request.data), stamp, work, monotonic() + SLICE)

    def start_backend(self, work: Work[Any], channel: Channel) -> None:
        request, entry = work._request, work._entry
        operation = request.operation
        operation.channel, operation.deadline, operation.ticket = channel, entry.started + entry.timeout, work
        request.parts += 1
        assert self.host.backend is not None
        try:
            self.host.backend.start(operation)
        except Exception as error:
            self.events.crashed(work, error)

    def _start_sequel(self, work: Work[Any], request: Request) -> None:
        """The sizes are known. Data for a backend needs a new place in an order that all ranks share."""
        work._request = request
        if request.operation is None:
            lane = self.engine.ordered if work.tag is None else self.engine.tagged
            lane.continue_with(request.algorithm(lane, request.data), lane.stamp, work)  # type: ignore[misc]
            return
        self.host.prepare(request.operation)
        key = tag_key(("sequel", None, work.tag))
        self.engine.sequencer.submit(key, work, partial(self._start_tagged, work, key))

    # Completing

    def finished(self, work: Work[Any]) -> None:
        request = work._request
        if request.parts > 1:
            request.parts -= 1
            return None
        result = request.result
        if request.finish is not None:
            try:
                result = request.finish()
            except Exception as error:  # such as a pickle that was not allowed: the group is unharmed
                work._entry.undecodable = True
                return self.fail(work, error, "aborted")
        elif request.sequel is not None:
            try:
                return self._start_sequel(work, request.sequel())
            except Exception as error:
                return self.events.crashed(work, error)
        if request.message is None:
            self.succeeded += 1
        else:
            if type(request.message) is Receive:
                work._delivery = self.engine.receiving.delivery_of(request.message)
            request.message = None  # it refers back, and what was received must not wait for the collector
        entry = work._entry
        waiters = self.pending and work._callbacks
        try:
            entry.ended, entry.state, work._request, work._group = monotonic(), "succeeded", None, None
            _Future.set_result(work, result)
            if self.pending:
                self._drop(work)
        except BaseException:  # a signal handler's
            if work.done():
                self._drop(work)
                wake_the_rest(work, waiters or [])
            raise
        if self.session.cause is not None:
            self.failure.reconsider(self.session.cause)
        return None

    def fail(self, work: Work[Any], error: BaseException, state: State) -> None:
        self._stamp(work, state)
        if not work.done():
            work.set_exception(error)
        self._drop(work)  # last, so that failing what is pending can be repeated
        if isinstance(error, CommError):
            _Future.exception(work)  # the group reports an unseen failure once, not once for each work

    def end(self, work: Work[Any], state: State) -> None:
        self._stamp(work, state)
        self._drop(work)

    def _stamp(self, work: Work[Any], state: State) -> None:
        if work._request is not None:
            work._request.message = None
        work._entry.ended, work._entry.state, work._request, work._group = monotonic(), state, None, None

    def _drop(self, work: Work[Any]) -> None:
        self.pending.pop(work, None)
        if work._entry.state == "succeeded" or self.session.cause is None:
            self._recorder.pending.pop(id(work._entry), None)

    def poll(self) -> None:
        self.engine.poll()
        if self.host.backend is not None:
            self.host.backend.poll()

    # What works ask of their owner

    def hurry(self, work: Work[Any]) -> None:
        if work._request.message is not None and current_task(self.loop) and get_ident() == self._home.thread:
            self.engine.mailbox.run(self.slice_ends)

    def cancelling(self, work: Work[Any], canceller: Canceller) -> bool:
        return self.cancellation.cancel(work, canceller)

    def passed_link(self) -> None:
        self._handlers.links_passed += 1

    def saw(self, error: BaseException | None) -> None:
        if isinstance(error, CommError) and error.report is not None:
            self.failure.seen = True

    def expect_handler(self, future: asyncio.Future[Any]) -> None:
        self._handlers.guarded.add(future)

    def run_handler(self, handler: Coroutine[Any, Any, None], name: str) -> None:
        self._handlers.run(handler, name)

    def order_current_stream(self, work: Work[Any]) -> None:
        request = work._request
        if request is not None and request.operation.ticket is not None:
            self.host.backend.block_current_stream(request.operation)  # type: ignore[union-attr]

    # Stopping

    def expire(self, work: Work[Any]) -> None:
        message = work._request.message
        if (
            isinstance(message, Receive)
            and (peer := self.engine.receiving.missing_sender(message)) is not None
        ):
            self.events.lost(work, peer)
        else:
            self.failure.raise_(self.failure.cause("timeout", work), work)

    def under_way(self) -> tuple[Work[Any] | None, Work[Any] | None]:
        return self.engine.ordered.current(), self.engine.tagged.current()

    def stop(self) -> None:
        self._deadlines.stop()
        self.engine.halt()
        if self.host.backend is not None:
            self.host.backend.abort()

    def collectives_done(self) -> int:
        """How many untagged collectives this rank has done its part in. Any thread."""
        entries = list(self._recorder.pending.values())
        unfinished = [
            entry.seq for entry in entries if entry.tag is None and entry.signature.op not in MESSAGES
        ]
        return min(unfinished, default=self._recorder.issued)

    def retire(self, error: CommError) -> None:
        """Stop a healthy generation. Only messages and tagged collectives can still be waiting."""
        self.stop()
        for work in list(self.pending):
            self.fail(work, copy.copy(error), "aborted")

    def abandon(self) -> None:
        """Drop everything of a group that was never closed."""
        self.stop()
        self.engine.close()

    async def close_backend(self) -> None:
        self._deadlines.stop()
        backend, self.host.backend = self.host.backend, None
        if backend is not None:
            await backend.close()
