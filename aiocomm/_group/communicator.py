"""One generation of a group: numbers its operations, gives them to the engine, and completes them."""

from __future__ import annotations

import asyncio
import contextlib
import copy
from collections.abc import Callable
from functools import partial
from itertools import islice
from socket import socket
from sys import _getframe
from threading import get_ident
from time import monotonic
from types import FrameType
from typing import Any, TypeVar

from aiocomm._compat import Canceller, current_task, is_held
from aiocomm._control import ControlClient
from aiocomm._diagnostics import INTERRUPT, Cause, Entry, Report, interrupted, quote
from aiocomm._diagnostics.recorder import State, Tag
from aiocomm._diagnostics.stats import NOTICEABLE, Stats
from aiocomm._engine.engine import Engine
from aiocomm._engine.lane import Lane, Program
from aiocomm._engine.network import Placement
from aiocomm._engine.op import TASK_BITS, CollectiveOp, Op, RecvOp, RecvState, SendOp
from aiocomm._engine.p2p.receiving import ReceivedMessage
from aiocomm._engine.p2p.scope import ScopeState
from aiocomm._engine.p2p.scopes import TAGGED
from aiocomm._engine.progress import Progress
from aiocomm._engine.reactor import BATCH, SLICE, Reactor
from aiocomm._engine.transport.tcp import LinkCorrupt
from aiocomm._errors import AbortedError, CommError
from aiocomm._group.backend import BackendHost
from aiocomm._group.callers import Caller, CallSite
from aiocomm._group.deadlines import Deadlines
from aiocomm._group.departures import Departures
from aiocomm._group.failure import Failure
from aiocomm._group.handlers import Handlers
from aiocomm._group.loop_calls import LoopCalls
from aiocomm._group.order import CheckedCall, OrderChecker, run_on_lane
from aiocomm._group.planner import Planner
from aiocomm._group.settings import Settings, Timeout, checked_tag, seconds, tag_key
from aiocomm._group.signatures import MESSAGES
from aiocomm._group.state import GroupState, LoopAffinity
from aiocomm._group.variable import VariablePlanner
from aiocomm._group.work import Work, prompt_work, settle, work_for
from aiocomm._runtime import forking, monitor
from aiocomm.backends.protocol import Channel, Operation

T = TypeVar("T")

CLOSED = "this group is closed: make a new one"

# A loop that polls with a deadline shorter than the transfer would restart it for ever. So a message
# that has been interrupted this often may finish, unless its data stops coming for `_STALLED` seconds.
_INTERRUPTIONS = 2
_STALLED = 0.1
#: A transfer in a failed scope has the group's timeout to finish, and at least this long from the failure.
_LAST_CHANCE = 5.0
_REENTERED = (
    "a signal handler or finalizer has interrupted this group in the middle of a transfer, and cannot use "
    "it: set the handler with loop.add_signal_handler, or have it only set a flag"
)

_OPEN, _SUCCEEDED = GroupState.OPEN, State.SUCCEEDED
_UNTAGGED = tag_key(None)


class Communicator:
    """It listens to its engine and its control client, and owns its works.

    Its state is behind the engine's lock. Whatever needs the loop goes through `on_loop`.
    """

    def __init__(
        self,
        control: ControlClient,
        settings: Settings,
        handlers: Handlers,
        stats: Stats,
        on_failure: Callable[[Communicator, CommError], None],
    ) -> None:
        self.control, self.handlers, self._first = control, handlers, control.first_cause
        self.rank, self.size = control.view.rank, len(control.view.peers)
        self.affinity = LoopAffinity()
        self.loop = self.affinity.loop
        self.state = _OPEN
        #: The operations that have outlived their calls, oldest first.
        self.pending: dict[Op, None] = {}
        #: Collectives that succeeded.
        self.succeeded = 0
        #: When our slice of the loop's current turn runs out, or 0 if it has not begun.
        self.slice_ends = 0.0
        self.failure = Failure(control, self, partial(on_failure, self))
        self._reactor = Reactor(partial(self.crashed, None))
        self.lock = self._reactor.lock
        self._loop_calls = calls = LoopCalls(self.lock, partial(self.crashed, None))
        self.on_loop = calls.call
        self.progress = Progress(self._reactor, None if settings.blocking else self.loop)
        placement = Placement(control, settings.arena, self._reactor, share_memory=settings.backend != "tcp")
        self.engine = Engine(placement, self, settings.timeout)
        self.traffic, self._totals = placement.tcp.traffic, stats.operations
        self.planner = Planner(self.rank, placement.topology, plugin=settings.plugin is not None)
        self.variable = VariablePlanner(self.planner, settings)
        self.order = OrderChecker(control, settings.joiner)
        self._recorder, self._settings = control.recorder, settings
        self._deadlines = Deadlines(self.lock, self.pending, self._poll, self.engine.is_moving, self.expire)
        self._departures = Departures(control, self.engine, self.failure, self.pending)
        self._drained: asyncio.Event | None = None
        #: Whatever is still pending is about to fail, and must not fail the group meanwhile.
        self._retired = False
        try:
            self.host = BackendHost(control, settings, self._backend_succeeded, self._backend_failed)
        except BaseException:
            self.close_engine()
            raise
        control.attach(self)

    def enter(self, state: GroupState) -> None:
        if self.state not in (state, GroupState.CLOSED):
            self.state = self.state.to(state)

    # Issuing

    def issue(
        self, op: Op, timeout: Timeout, tag: Any, group: object, site: FrameType | CallSite | None = None
    ) -> Work[Any]:
        """On the loop: start `op`, and finish it here if the peers are ready.

        `site` is by default the frame that called the group's method.
        """
        task, affinity, lock = current_task(self.loop), self.affinity, self.lock
        if task is None or get_ident() != affinity.thread or forking.pid != affinity.pid:
            affinity.check()
        if not (until := self.slice_ends):
            self.loop.call_soon(setattr, self, "slice_ends", 0.0)
            self.slice_ends = until = monotonic() + SLICE
        if is_held(lock):
            raise RuntimeError(_REENTERED)
        with lock:
            if task is not self.order.task():
                self.order.switch_to(task)
            try:
                entry = self._start(op, timeout, tag, group, site or _getframe(2), until)
                if entry.state is _SUCCEEDED and entry.ended < until:
                    return prompt_work(op, self)
                op.future = work = work_for(op, self)
                if entry.ended:
                    settle(op, work)
                else:
                    op.on_done = self._loop_calls.settle
                    self._track(op, entry, group)
                    if self._settings.blocking:
                        self.progress.hand_over()
                return work
            except BaseException as error:
                if op.entry is not None:  # a signal's: the caller cannot know if the call counts
                    self.crashed(None, error)
                raise

    def issue_for(self, caller: Caller, *call: Any) -> Work[Any]:
        """`issue`, on behalf of a task or thread that may not be the one running."""
        with self.lock:
            self.order.switch_to(current_task(self.loop), caller)
        try:
            return self.issue(*call)
        finally:
            self.order.switch_to(None)

    def submit(
        self,
        op: Op,
        timeout: Timeout,
        tag: Any,
        group: object,
        site: CallSite,
        caller: Caller,
        follow: Callable[[Op], T],
    ) -> T:
        """From any thread: start `op`. `follow` makes its future, and sets `on_done` unless it has ended."""
        if is_held(self.lock):
            raise RuntimeError(_REENTERED)
        with self.lock:
            self._recorder.caller = get_ident()
            self.order.switch_to(None, caller)
            entry = self._start(op, timeout, tag, group, site, monotonic() + SLICE)
            future = follow(op)
            if not entry.ended:
                self._track(op, entry, group)
            return future

    def mirror(self, op: Op) -> Work[Any]:
        """On the loop: a `Work` for a submitted operation, beside the future that it has."""
        with self.lock:
            work, tell = work_for(op, self), op.on_done

            def tell_both(op: Op) -> None:
                assert tell is not None
                tell(op)
                self.on_loop(partial(settle, op, work))

            if op.entry.ended:
                settle(op, work)
            else:
                op.on_done = tell_both
                self.progress.hand_over()
            return work

    def _start(
        self, op: Op, timeout: Timeout, tag: Any, group: object, site: FrameType | CallSite, until: float
    ) -> Entry:
        timeout = self._settings.timeout if timeout is None else seconds(timeout)
        if tag is not None:
            tag = checked_tag(tag)
        recorder, order = self._recorder, self.order
        refusal = None if self.state is _OPEN else self._refusal()
        cause = self._first.cause
        number = recorder.issued
        entry = Entry(
            op.signature, number, tag, None, timeout, site.f_code, site.f_lasti, order.name, monotonic()
        )
        if (operation := op.operation) is not None:
            if cause is None and refusal is None:
                self.host.prepare(operation)
            if tag is None and type(op) is CollectiveOp and op.scope is None:
                entry.orders_streams = self._settings.plugin is None and not op.variable_size
        op.entry = entry
        if refusal is not None:
            self.fail(op, (op.scope and op.scope.error()) or AbortedError(refusal), State.ABORTED)
        elif cause is not None and (cause.kind != "mismatch" or op.scope is not None):
            # Recording a call made after the failure would make a late rank look punctual. After a
            # mismatch, though, it shows which side is the minority.
            pass
        elif op.scope is not None:
            self._start_in_scope(op, tag, until)
        elif type(op) is not CollectiveOp:
            message: Any = op
            if not recorder.add_message(entry, message.peer, is_send := type(op) is SendOp):
                self._departures.watch(() if message.peer is None else [message.peer])
            if cause is None:
                side = self.engine.sending if is_send else self.engine.receiving
                side.start(message, _UNTAGGED if tag is None else tag_key(tag))
        elif tag is not None:
            self._start_tagged(op, until, cause is not None)
        else:
            recorder.issued = number + 1
            recorder.recent.append(entry)
            if cause is not None:
                return entry
            if self._departures.left:
                self._departures.blame(op)
                return entry
            if operation is not None and not op.variable_size:
                if self.size == 1 and op.data is None:
                    op.parts = 0  # the host has no data to move, and nobody to compare signatures with
                    self.start_backend(op, "ordered")
                    return entry
                self.start_backend(op, "ordered")
                until = 0.0  # spinning would not hurry a backend
            lane = self.engine.ordered
            op.issuer = issuer = order.steady or order.identify(number, group)
            op.group = group
            program = op.algorithm(lane, op.data)  # type: ignore[misc]
            lane.start(program, op.signature.digest << TASK_BITS | issuer.code, op, until)
        return entry

    def _refusal(self) -> str | None:
        if self.state is GroupState.CHANGING:
            changing = "admit() is changing the group's members: issue this after it returns"
            return None if self._first.cause else changing
        return None if self.state is GroupState.CLOSING and self.handlers.is_caller() else CLOSED

    def _start_tagged(self, op: CollectiveOp, until: float, only_record: bool) -> None:
        self._recorder.add_tagged(entry := op.entry)
        if only_record or self._departures.left:
            return None if only_record else self._departures.blame(op)
        self._reactor.until, key = until, tag_key(entry.tag)
        return self.engine.sequencer.submit(key, op, partial(self._start_on, self.engine.tagged, op, key))

    def _start_on(self, lane: Lane, op: CollectiveOp, key: int) -> None:
        op.entry.matched = monotonic()
        if op.operation is not None and not op.variable_size:
            self.start_backend(op, "tagged")
        match_bits = (op.signature.digest ^ key >> TASK_BITS) << TASK_BITS
        lane.start(op.algorithm(lane, op.data), match_bits, op, self._reactor.until)  # type: ignore[misc]

    def _track(self, op: Op, entry: Entry, group: object) -> None:
        if self.failure.error is not None:
            return self.failure.fail(op)
        self.pending[op], op.group = None, group
        # One that came after the failure only waits for the report to name the culprits.
        if self._first.cause is None or ((recent := self._recorder.recent) and recent[-1] is entry):
            self._recorder.pending[id(entry)] = entry
            if entry.started + entry.timeout < self._deadlines.next:
                self._deadlines.wake_at(entry.started + entry.timeout)
        return None

    # Scopes

    def enter_scope(self, tag: Tag) -> ScopeState:
        if is_held(self.lock):
            raise RuntimeError(_REENTERED)
        with self.lock:
            self._departures.watch(self.engine.scopes.peers)
            return self._guarded(self.engine.scopes.enter, tag_key(tag), tag)

    def leave_scope(self, scope: ScopeState, how: str | None) -> list[Any]:
        """`how` says what this rank did, unless it leaves in good order. Gives the futures to wait for."""
        if is_held(self.lock):  # the collector is closing a coroutine, in the middle of a step
            self._reactor.call_soon(partial(scope.leave, how))
            return []
        with self.lock:
            self._guarded(scope.leave, how)
            # A call that a signal's exception cut short may have no future, or one that nothing will end.
            return [op.future for op in scope.ops if op in self.pending]

    def _guarded(self, step: Callable[..., T], *args: object) -> T:
        try:
            return step(*args)
        except BaseException as error:  # a signal handler's, which may have cut a frame short
            self.crashed(None, error)
            raise

    def _start_in_scope(self, op: Op, tag: Tag | None, until: float) -> None:
        op.entry.tag = op.scope.tag
        self._recorder.recent.append(op.entry)
        self._reactor.until = until
        op.scope.submit(op, 0 if tag is None else tag_key(tag), until)

    def launch(self, op: CollectiveOp, lane: int) -> None:
        engine, key = self.engine, op.shared_key
        if lane == TAGGED:
            engine.sequencer.submit(key, op, partial(self._start_on, engine.tagged, op, key))
        else:
            self._start_on(engine.scoped[lane], op, key)

    def extend_deadline(self, op: Op) -> None:
        entry, limit = op.entry, self._settings.timeout
        entry.timeout = max(limit, monotonic() - entry.started + min(limit, _LAST_CHANCE))
        if entry.started + entry.timeout < self._deadlines.next:
            self._deadlines.wake_at(entry.started + entry.timeout)

    # The backend

    def start_backend(self, op: Op, channel: Channel, *, prepare: bool = False) -> None:
        operation, entry = op.operation, op.entry
        assert operation is not None
        operation.channel, operation.deadline, operation.handle = channel, entry.started + entry.timeout, op
        if channel == "message":
            assert entry.peer is not None
            operation.peer, prepare = entry.peer, operation.prepared is None
        op.parts += 1
        if self._settings.plugin is None:
            self._start_operation(operation, prepare)
        else:
            self.on_loop(partial(self._start_operation, operation, prepare))

    def _start_operation(self, operation: Operation, prepare: bool) -> None:
        try:
            if not self.engine.p2p.halted:
                if prepare:
                    self.host.prepare(operation)
                self.host.backend.start(operation)  # type: ignore[union-attr]
        except Exception as error:
            self.crashed(operation.handle, error)

    def _start_second_phase(self, op: CollectiveOp) -> None:
        op.parts = 0
        self.start_backend(op, "tagged", prepare=True)

    def _backend_succeeded(self, operation: Operation) -> None:
        with self.lock:
            op = operation.handle
            if op.entry.ended or self._first.cause is not None or self._retired:
                return
            if type(op) is RecvOp:
                op.parts -= 1
                self.engine.receiving.backend_done(op)
                self._hurry_up()
            else:
                self.finished(op)

    def _backend_failed(self, operation: Operation | None, reason: str, timed_out: bool) -> None:
        """Any thread, without the lock."""
        op, failure = None if operation is None else operation.handle, self.failure
        ranks = () if timed_out else (self.rank,)
        failure.blame(failure.cause("timeout" if timed_out else "backend", op, ranks, reason), op)

    def _hurry_up(self) -> None:
        """The loop has given the engine work, and in a blocking group it does not drive."""
        if self._settings.blocking:
            self.progress.hand_over()

    def order_current_stream(self, op: Op) -> None:
        if (operation := op.operation) is not None and operation.handle is not None:
            self.host.backend.block_current_stream(operation)  # type: ignore[union-attr]

    # Completing

    def finished(self, op: Op) -> None:
        if op.operation is not None:
            if op.parts > 1:
                op.parts -= 1
                return None
            if type(op) is CollectiveOp and op.variable_size and op.operation.handle is None:
                # The sizes are known. The backend's part needs a place in an order that all ranks share.
                key = op.shared_key or tag_key(("second phase", None, op.entry.tag))
                return self.engine.sequencer.submit(key, op, partial(self._start_second_phase, op))
            op.operation = None  # it refers back
            if type(op) is RecvOp:  # once the waiting task has woken, and so cannot give the message back
                self.on_loop(
                    partial(self.loop.call_soon, self.loop.call_soon, self._acknowledge, op.delivery)
                )
        if op.finish is not None or op.steps is not None:
            return self._make_result(op)
        entry, scope = op.entry, op.scope
        if entry.ended or (scope is not None and not scope.may_succeed(op)):
            return None
        entry.ended = ended = monotonic()
        entry.state = _SUCCEEDED
        totals = self._totals[(signature := entry.signature).op]
        totals.count += 1
        totals.bytes += signature.nbytes
        totals.seconds += (elapsed := ended - entry.started)
        if elapsed > NOTICEABLE:
            totals.add_waiting(entry)
        if scope is not None:
            scope.remove(op)
        elif type(op) is CollectiveOp:
            self.succeeded += 1
        if op.on_done is not None:
            op.on_done(op)
            self._drop(op, entry)
            if self._first.cause is not None:
                self.on_loop(partial(self.failure.reconsider, self._first.cause))
        return None

    def _acknowledge(self, delivery: ReceivedMessage) -> None:
        with self.lock:
            delivery.acknowledge()
            self._hurry_up()

    def _make_result(self, op: Op, seconds: float = SLICE) -> None:
        if op.entry.ended:
            return None
        until = monotonic() + seconds
        try:
            if op.steps is None:
                op.result = op.finish()  # type: ignore[misc]
            while op.steps is not None:
                next(op.steps)
                if monotonic() > until:
                    return self._reactor.call_soon(partial(self._make_result, op))
        except StopIteration as end:
            op.result = end.value
        except Exception as error:  # such as a pickle that was not allowed: the group is unharmed
            op.entry.failed_alone = True
            return self.fail(op, error, State.ABORTED)
        op.finish = op.steps = None
        return self.finished(op)

    def fail(self, op: Op, error: BaseException | None, state: State) -> None:
        """End `op` with `error`, or as cancelled. It can be repeated, and then only tells its future."""
        with self.lock:
            if not (entry := op.entry).ended:
                op.error, entry.ended, entry.state = error, monotonic(), entry.state.to(state)
                self._totals[entry.signature.op].add_waiting(entry)
                op.forget_arrays()
                if op.scope is not None:
                    entry.failed_alone = self._first.cause is None
                    if isinstance(error, CommError) and state is not State.CANCELLED:
                        self.engine.scopes.note_error(error, op.scope)
                    op.scope.remove(op)
            if op.on_done is not None:
                op.on_done(op)
            self._drop(op, entry)

    def _drop(self, op: Op, entry: Entry) -> None:
        self.pending.pop(op, None)
        op.group = None
        if entry.state is _SUCCEEDED or self._first.cause is None:
            self._recorder.pending.pop(id(entry), None)
        if self._drained is not None and not self.pending:
            self.on_loop(self._drained.set)

    def _poll(self) -> None:
        with self.lock:
            self._reactor.until = monotonic() + SLICE
            self.engine.poll()
            if self.host.backend is not None:
                self.host.backend.poll()

    # What the engine finds

    def mismatched(self, op: Op | None, culprits: tuple[int, ...] = (), detail: str = "") -> None:
        if isinstance(op, RecvOp) and op.scope is not None:
            op.scope.mismatched(op)
        else:
            self.failure.raise_(self.failure.cause("mismatch", op, culprits, detail), op)

    def lost(self, op: Op, peer: int) -> None:
        if peer in self._departures.left:
            self._departures.blame(op, peer)
        else:
            self.failure.lost(op, peer)

    def crashed(self, op: Op | None, error: BaseException) -> None:
        if isinstance(error, LinkCorrupt):
            link = error.peer, self.rank
            return self.failure.raise_(self.failure.cause("corrupt", op, link, error.detail), op)
        kind: Any = "backend" if isinstance(error, Exception) else "exception"
        self.failure.raise_(self.failure.cause(kind, op, (self.rank,), quote(error)), op)

    def disputed(self, op: CollectiveOp) -> Program:
        entry, lane = op.entry, self.engine.ordered
        deadline = entry.started + entry.timeout
        call = CheckedCall(
            op.issuer, entry.seq, op.group, range(self.size), entry.code, entry.offset, deadline
        )
        return run_on_lane(self.order.check(call), lane, self.loop)

    def waiting(self) -> None:
        self._recorder.waiting_for = self.engine.waiting_for()

    # What the control plane finds, on the monitor thread

    def on_link(self, peer: int, channel: int, sock: socket) -> None:
        if not self._reactor.post(partial(self.engine.accept, peer, channel, sock)):
            sock.close()

    def on_cause(self, cause: Cause) -> None:
        monitor.notify(self.loop, self.failure.on_cause, cause)

    def on_report(self, report: Report) -> None:
        monitor.notify(self.loop, self.failure.on_report, report)

    def on_left(self, peer: int, collectives_done: int) -> None:
        self._reactor.post(partial(self._departures.add, peer, collectives_done))

    # What works ask of their owner

    def hurry(self, op: Op) -> None:
        entry, lock, is_message = op.entry, self.lock, type(op) is not CollectiveOp
        needs_frames = is_message or (entry.tag is not None and not entry.matched)
        if not needs_frames or get_ident() != self.affinity.thread or is_held(lock):
            return
        with lock:
            p2p = self.engine.p2p
            self._reactor.until = until = self.slice_ends
            p2p.run(until)
            # It stops whenever an operation ends, which may have been another.
            while (
                not (entry.ended or p2p.until) and (is_message or not entry.matched) and monotonic() < until
            ):
                p2p.run(until)

    def catch_up_with(self, is_done: Callable[[], bool]) -> None:
        self._loop_calls.catch_up(is_done)

    def saw(self, error: BaseException | None) -> None:
        if isinstance(error, CommError):
            self.failure.seen |= error.report is not None
            self.engine.scopes.saw(error)

    def cancel(self, op: Op, canceller: Canceller) -> bool:
        """On the loop. A receive is withdrawn, and any other operation fails its scope or its group.

        Gives False if `op` has ended otherwise, or will end in a moment.
        """
        if canceller is Canceller.SIGNAL or is_held(self.lock):
            self.loop.call_soon(op.future.cancel)
            return False
        with self.lock:
            if op.steps is not None and isinstance(op, RecvOp) and op.state is RecvState.OVER:
                self._make_result(op, float("inf"))  # only a result can be given back
            if op.entry.ended:
                return False
            if self._retired:
                self.fail(op, None, State.CANCELLED)
                return True
            if not isinstance(op, RecvOp) and op.scope is not None and self._first.cause is None:
                op.scope.cancel(op)
                self._hurry_up()
                return op.entry.state is State.CANCELLED
            if not isinstance(op, RecvOp):
                failure = self.failure
                if interrupted():
                    cause = failure.cause("exception", op, (self.rank,), INTERRUPT)
                else:
                    cause = failure.cause("cancelled", op)
                failure.raise_at_once(cause, op)
            elif (
                canceller is Canceller.DEADLINE and op.message and op.message.interruptions >= _INTERRUPTIONS
            ):
                # A backend's progress cannot be seen, so it gets twice as long each time.
                doublings = min(op.message.interruptions - _INTERRUPTIONS, 8) if op.awaits_backend else 0
                self.loop.call_later(_STALLED * 2**doublings, self._cancel_if_stalled, op, op.got)
                return False
            else:
                self._withdraw(op)
            self.fail(op, None, State.CANCELLED)
            return True

    def _cancel_if_stalled(self, op: RecvOp, got: int) -> None:
        with self.lock:
            if op.entry.ended or op.state is RecvState.OVER:
                return
            if op.got > got:
                self.loop.call_later(_STALLED, self._cancel_if_stalled, op, op.got)
            else:
                self._withdraw(op)
                self.fail(op, None, State.CANCELLED)

    def _withdraw(self, op: RecvOp) -> None:
        if op.state is not RecvState.PLANNED and not self.engine.p2p.halted:
            if op.awaits_backend and (backend := self.host.backend) is not None:
                self._loop_calls.run_until(bool)  # its start may be among them
                backend.withdraw(op.operation)  # type: ignore[arg-type]
            self.engine.receiving.withdraw(op)
            self._hurry_up()

    # Stopping

    async def withdraw_receives(self) -> bool:
        """End the receives that no message has come for, and say whether others may yet have none."""
        undecided: set[tuple[int | None, int]] = set()
        with self.lock:
            self._reactor.run(monotonic() + SLICE, may_spin=False)
            self.engine.p2p.wake()
            # The newest go first, or one of them could get the message of an older one.
            receives = [op for op in reversed(self.pending) if type(op) is RecvOp]
        for count, op in enumerate(receives, 1):
            if count % BATCH == 0:
                await asyncio.sleep(0)
            with self.lock:
                if op.message or op.entry.ended or self._first.cause is not None:
                    continue
                if (op.peer, op.tag) in undecided or self.engine.receiving.matcher.has_messages_for(op):
                    undecided.add((op.peer, op.tag))
                else:
                    self._withdraw(op)
                    self.fail(op, AbortedError("the group was closed during this receive"), State.CANCELLED)
        return bool(undecided)

    def expire_some(self) -> bool:
        """End a batch of what is pending as overdue, and say whether the group goes on with more."""
        with self.lock:
            # A transfer that outlives its scope expires twice.
            return all(map(self.expire, list(islice(self.pending, BATCH)) * 2)) and bool(self.pending)

    async def drained(self, timeout: float) -> None:
        """Return once nothing is pending and every future knows, or after `timeout`."""
        with self.lock:
            self._drained = drained = asyncio.Event()
            if not self.pending:
                self.on_loop(drained.set)
            self._hurry_up()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(timeout, 86400.0)):
                await drained.wait()

    def owes_receipts(self) -> bool:
        """Whether a sender has yet to be told that its message arrived."""
        with self.lock:
            return self.engine.p2p.owes_receipts or self.engine.receiving.owes_receipts

    def expire(self, op: Op) -> bool:
        """`op` has passed its deadline. Says whether the group goes on."""
        with self.lock:
            if op.entry.ended or self._first.cause is not None or self._retired:
                return self._first.cause is None
            if op.scope is not None and op.scope.expire(op):
                self._hurry_up()
                return True
            if isinstance(op, RecvOp) and (peer := self.engine.receiving.missing_sender(op)) is not None:
                self.lost(op, peer)
            else:
                self.failure.raise_(self.failure.cause("timeout", op), op)
            return False

    def under_way(self) -> tuple[Op | None, Op | None]:
        tagged = (lane.current() for lane in (self.engine.tagged, *self.engine.scoped))
        return self.engine.ordered.current(), next(filter(None, tagged), None)

    def halt(self) -> None:
        """Any thread: touch no array on the host from now on."""
        with self.lock:
            self.engine.halt()

    def stop(self) -> None:
        """On the loop: the same for the backend's arrays too."""
        with self.lock:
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
        with self.lock:
            self._retired = True
            self.engine.scopes.retire(str(error))
            self.stop()
            self._fail_in_batches(list(self.pending), error)

    def _fail_in_batches(self, ops: list[Op], error: CommError) -> None:
        for op in ops[:BATCH]:
            self.fail(op, copy.copy(error), State.ABORTED)
        if len(ops) > BATCH:
            self.loop.call_soon(self._fail_in_batches, ops[BATCH:], error)

    def close_engine(self) -> None:
        with self.lock:
            if not self._reactor.closed:
                self.progress.close()
                self.engine.close()

    def abandon(self) -> None:
        """Drop everything of a group that was never closed."""
        self.stop()
        self.close_engine()

    async def close_backend(self) -> None:
        self._deadlines.stop()
        backend, self.host.backend = self.host.backend, None
        if backend is not None:
            await backend.close()
