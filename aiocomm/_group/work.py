"""`Work`, the future of an operation, and the futures that follow from it."""

from __future__ import annotations

import asyncio
import enum
import inspect
import logging
import sys
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any, Protocol, TypeVar

from aiocomm import _compat
from aiocomm._compat import Canceller
from aiocomm._diagnostics.recorder import Entry, State, Tag
from aiocomm._engine.op import Op, RecvOp
from aiocomm._engine.p2p.receiving import ReceivedMessage
from aiocomm._errors import AbortedError, CommError, CommTimeoutError, MismatchError
from aiocomm._group.handlers import Handlers, call_handler, name_of

T = TypeVar("T")
U = TypeVar("U")

_log = logging.getLogger("aiocomm")
_Future = asyncio.Future
_finished, _is_done, _set_result = _Future.__await__, _Future.done, _Future.set_result
_SUCCEEDED = State.SUCCEEDED


class WorkResult(enum.Enum):
    """How an operation ended."""

    SUCCESS = 0
    TIMEOUT = 1
    COMM_ERROR = 2
    MISMATCH = 3
    ABORTED = 4


_OUTCOMES: dict[type[BaseException], WorkResult] = {
    CommTimeoutError: WorkResult.TIMEOUT,
    MismatchError: WorkResult.MISMATCH,
    AbortedError: WorkResult.ABORTED,
}


class Owner(Protocol):
    """What a future needs from the generation that issued it."""

    loop: asyncio.AbstractEventLoop
    handlers: Handlers
    #: When our slice of the loop's current turn runs out, or 0 if it has not begun.
    slice_ends: float

    def hurry(self, op: Op) -> None:
        """Someone is about to wait for `op`: finish it now if that takes only microseconds."""

    def catch_up_with(self, is_done: Callable[[], bool]) -> None:
        """Settle the futures of operations that ended off the loop, in order, until `is_done()`."""

    def cancel(self, op: Op, canceller: Canceller) -> bool:
        """End `op` as cancelled, or return False if it will end otherwise."""

    def saw(self, error: BaseException | None) -> None:
        """The user has seen `error`, so `close` need not raise it."""

    def order_current_stream(self, op: Op) -> None: ...


class _Renewal(str):
    """The message of a cancellation that has been put off once already."""

    #: How many requests the task had that were none of our business.
    settled: int


def _renew(task: asyncio.Task[Any], message: _Renewal) -> None:
    # `asyncio.timeout` withdraws its request when its block ends. Any other still stands.
    if not task.done() and task.cancelling() > message.settled:
        task.uncancel()
        task.cancel(message)


def _caller() -> FrameType | None:
    """The nearest frame outside this module."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    return frame


class Chainable(asyncio.Future[T]):
    """A future that coroutines can be chained to."""

    __slots__ = ("_awaited", "_delivery", "_owner")
    _owner: Owner
    #: Unset until a task waits for this.
    _awaited: bool
    #: The message of a finished receive, for as long as it can be given back.
    _delivery: ReceivedMessage | None

    def result(self) -> T:
        return self._result_for(sys._getframe(1)) if self._delivery is not None else self._seen_result()

    def _result_for(self, caller: FrameType) -> T:
        self._hand_over(caller)
        return self._seen_result()

    def _seen_result(self) -> T:
        try:
            return _Future.result(self)
        except CommError as error:
            self._owner.saw(error)
            raise

    def exception(self) -> BaseException | None:
        if (error := _Future.exception(self)) is not None:
            self._owner.saw(error)
        return error

    def outcome(self) -> asyncio.Future[WorkResult]:
        """A future of how this ends. It never raises, and cancelling it leaves this one alone."""
        outcome: asyncio.Future[WorkResult] = self.get_loop().create_future()

        def report(_: object) -> None:
            if outcome.done():
                return
            if self.cancelled():
                outcome.set_result(WorkResult.ABORTED)
            elif (error := self.exception()) is None:
                outcome.set_result(WorkResult.SUCCESS)
            else:
                outcome.set_result(_OUTCOMES.get(type(error), WorkResult.COMM_ERROR))

        if self.done():
            report(self)
        else:
            self.add_done_callback(report)
        return outcome

    def then(self, function: Callable[[T], Awaitable[U] | U]) -> Chainable[U]:
        """A future of `await function(result)`. A failure passes through.

        It runs whether or not anyone awaits it. Cancelling it cancels unfinished work, but never
        `function` once that has started.
        """
        return _Continuation(self, function, on_error=False)

    def on_error(self, handler: Callable[[Any], Awaitable[U] | U]) -> Chainable[T | U]:
        """A future of the result, or after a failure of `await handler(error)`.

        It runs whether or not anyone awaits it. Cancelling it cancels unfinished work, and `handler`
        then gets an `AbortedError`. A running handler is never cancelled.
        """
        self._owner.handlers.guarded.add(self)
        return _Continuation(self, handler, on_error=True)

    def _wait(self) -> Generator[Any, None, T]:
        """Give the loop a turn, or as many as it takes."""
        task = asyncio.current_task()
        settled = task.cancelling() if task else 0
        try:
            if self.done() and self._delivery is None:
                yield
            else:
                self._awaited = self._asyncio_future_blocking = True
                yield self
        except asyncio.CancelledError as cancellation:
            if task is None or not self._outlives(cancellation, task, settled):
                raise
        return self.result()

    def _outlives(self, cancellation: asyncio.CancelledError, task: asyncio.Task[Any], settled: int) -> bool:
        """Whether we succeeded in the turn in which the task was cancelled, and may put that off."""
        if not self.done() or self.cancelled() or _Future.exception(self):
            return False
        message = cancellation.args[0] if cancellation.args else ""
        if not isinstance(message, _Renewal):
            message = _Renewal(message)
            message.settled = min(settled, task.cancelling() - 1)
        elif not self._holds_message():
            return False
        self.get_loop().call_soon(_renew, task, message)
        return True

    def _hand_over(self, caller: FrameType) -> None:
        """`caller` asks for the result of a receive, but may be a helper that is about to drop it."""
        if _compat.is_cancelled_wait_for(caller):
            self._give_back()
        elif task := _compat.task_awaiting_gather(caller):
            self.get_loop().call_soon(self._hand_over_to, task)  # just before it wakes
            return
        self._keep()

    def _hand_over_to(self, task: asyncio.Task[Any]) -> None:
        if _compat.wakes_cancelled(task):
            self._give_back()
        self._keep()

    def _keep(self) -> None:
        if (delivery := self._delivery) is not None:
            self._delivery = None
            delivery.keep()

    def _cancel_finished(self, message: object) -> bool:
        """A receive can still be cancelled for as long as its result is only on the way to its waiter."""
        if self._delivery is None:
            return False
        canceller = _compat.canceller_at(_caller())
        if canceller is Canceller.GATHER or (canceller is Canceller.OTHER and hasattr(self, "_awaited")):
            return self._give_back(message)
        return False

    def _give_back(self, message: object = None) -> bool:
        if self._delivery is None or not self._delivery.give_back():
            return False
        self._become_cancelled(message)
        return True

    def _become_cancelled(self, message: object) -> None:
        self._delivery = None
        _compat.cancel_finished(self, message)

    def _holds_message(self) -> bool:
        """Whether dropping the result would lose something that was received."""
        raise NotImplementedError


class Recorded:
    """What a future tells of its operation."""

    __slots__ = ()
    _entry: Entry

    @property
    def op(self) -> str:
        """The name of the method that issued it."""
        return self._entry.signature.op

    @property
    def seq(self) -> int:
        """Its number from 0: among untagged collectives, those of its tag, or messages with its peer."""
        return self._entry.seq

    @property
    def tag(self) -> Tag | None:
        """The `tag` that it was issued with."""
        return self._entry.tag

    @property
    def elapsed(self) -> float:
        """Seconds from the call until it ended, or until now."""
        return (self._entry.ended or monotonic()) - self._entry.started

    @property
    def source(self) -> int | None:
        """The sender of a receive, once it is known."""
        return self._entry.peer if self.op.startswith("recv") else None

    def __repr__(self) -> str:
        return f"<Work {self.op} #{self.seq} ({self._entry.signature.text}) {self._entry.state}>"


class Work(Recorded, Chainable[T]):
    """An operation under way.

    Cancelling a receive leaves the group healthy and loses nothing. Cancelling any other unfinished
    work breaks the group, as its timeout would: to only look, use `asyncio.shield` or `asyncio.wait`.
    """

    __slots__ = ("_entry", "_op")
    #: None once this is done.
    _op: Op | None
    _message: object = None

    def done(self) -> bool:
        if self._op is not None and self._entry.ended:  # it ended while the loop was blocked
            self._owner.catch_up_with(partial(_is_done, self))
        return _is_done(self)

    def result(self) -> T:
        if self._op is not None:
            self.done()
        return self._result_for(sys._getframe(1)) if self._delivery is not None else self._seen_result()

    def exception(self) -> BaseException | None:
        if self._op is not None:
            self.done()
        return Chainable.exception(self)

    def cancel(self, msg: Any = None) -> bool:
        """Cancel it, with `msg` for the CancelledError. False if it has ended, or has to end first."""
        if (op := self._op) is None or _is_done(self):
            return self._cancel_finished(msg)
        caller, self._message, is_only_future = _caller(), msg, op.future is self
        if self._owner.cancel(op, _compat.canceller_at(caller)):
            return self.done()
        if self.done():  # it ended off the loop, so the caller has not seen that
            return is_only_future and self._give_back(msg)
        self._awaited = True
        _compat.if_deadline_gives_up(caller, self.cancel)
        return False

    def block_current_stream(self) -> None:
        """Order the current CUDA stream after this work. It gives order, not success."""
        check_orders_streams(self._entry)
        if (op := self._op) is not None:
            self._owner.order_current_stream(op)

    def __await__(self) -> Generator[Any, None, T]:
        entry, owner = self._entry, self._owner
        if self._op is not None and not entry.ended:
            owner.hurry(self._op)
        # Awaiting a finished future never yields, so a tight loop of fast operations would starve
        # every other task.
        in_time = entry.state is _SUCCEEDED and not entry.ended > owner.slice_ends > 0.0
        if in_time and (self._op is None or self.done()):
            if self._delivery is not None:
                self._keep()
            return _finished(self)
        return self._wait()

    __iter__ = __await__

    def _holds_message(self) -> bool:
        return self.op.startswith("recv")

    def _become_cancelled(self, message: object) -> None:
        self._entry.state = self._entry.state.to(State.CANCELLED)
        super()._become_cancelled(message)


class _PromptWork(Work[T]):
    """Work that succeeded inside its call, with time left in the slice. Awaiting it runs no Python."""

    __slots__ = ()
    _op = _delivery = None
    __await__ = __iter__ = _finished


class _PromptReceive(Work[T]):
    """The same for a receive, whose message can be given back until it is awaited."""

    __slots__ = ()
    _op = None

    def __await__(self) -> Generator[Any, None, T]:
        self._keep()
        return _finished(self)

    __iter__ = __await__


class _Continuation(Chainable[Any]):
    """The future of `then` or `on_error`."""

    __slots__ = ("_earlier", "_function", "_on_error")

    def __init__(self, earlier: Chainable[Any], function: Callable[[Any], Any], *, on_error: bool) -> None:
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            raise TypeError(f"expected a coroutine function, not {function!r}: pass it without calling it")
        super().__init__(loop=earlier.get_loop())
        self._owner, self._earlier, self._delivery = earlier._owner, earlier, None
        self._function, self._on_error = function, on_error
        earlier.add_done_callback(self._follow)

    def cancel(self, msg: Any = None) -> bool:
        earlier = self._earlier
        if self.done():
            return self._cancel_finished(msg)
        if not earlier.cancel(msg):
            if not earlier.done():
                return False
            if self._on_error and not earlier.cancelled() and _Future.exception(earlier) is None:
                self._pass_result()
                return self._cancel_finished(msg)
        return _Future.cancel(self, msg)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._wait()

    __iter__ = __await__

    def _holds_message(self) -> bool:
        return self._earlier._holds_message()

    def _become_cancelled(self, message: object) -> None:
        self._earlier._become_cancelled(message)
        super()._become_cancelled(message)

    def _pass_result(self) -> None:
        """Passing a message on is not taking it."""
        if not self.done():
            self._delivery = self._earlier._delivery
            self.set_result(_Future.result(self._earlier))

    def _follow(self, earlier: asyncio.Future[Any]) -> None:
        self._owner.handlers.links_passed += 1
        error: BaseException | None
        if earlier.cancelled():
            if not self._on_error:
                _Future.cancel(self)
                return
            error = AbortedError("the work was cancelled", work=self._work())
        else:
            error = _Future.exception(earlier)
        if self._on_error == (error is not None):
            self._owner.saw(error)
            self._owner.handlers.run(self._run(error or earlier.result()), name_of(self._function))
        elif error is None:
            self._pass_result()
        else:
            self._settle(None, error)

    def _work(self) -> Work[Any] | None:
        earlier = self._earlier
        return earlier._work() if isinstance(earlier, _Continuation) else earlier  # type: ignore[return-value]

    async def _run(self, argument: object) -> None:
        try:
            self._settle(await call_handler(self._function, argument), None)
        except Exception as error:
            if self.done():
                _log.exception("handler %s failed", name_of(self._function))
            self._settle(None, error)
        finally:
            _Future.cancel(self)  # still unsettled only if the handler's task was cancelled

    def _settle(self, result: object, error: BaseException | None) -> None:
        if self.done():
            return
        if error is None:
            self.set_result(result)
        else:
            self.set_exception(error)
            if isinstance(error, CommError):
                _Future.exception(self)  # the group reports an unseen failure once, not once for each future


def prompt_work(op: Op, owner: Owner) -> Work[Any]:
    """The future of an operation that has succeeded inside its call."""
    work: Work[Any]
    if type(op) is RecvOp:
        work = _PromptReceive(loop=owner.loop)
        work._delivery = op.delivery
    else:
        work = _PromptWork(loop=owner.loop)
    work._owner, work._entry = owner, op.entry
    _set_result(work, op.result)
    return work


def work_for(op: Op, owner: Owner) -> Work[Any]:
    """A future for `settle` to end."""
    work: Work[Any] = Work(loop=owner.loop)
    work._owner, work._entry, work._op, work._delivery = owner, op.entry, op, None
    return work


def settle(op: Op, work: Work[Any]) -> None:
    """On the loop: give `work` the outcome of `op`, which has ended. It can be repeated."""
    if _is_done(work):
        return
    waiters = _compat.callbacks_of(work)
    try:
        if op.error is not None:
            _Future.set_exception(work, op.error)
            if isinstance(op.error, CommError):
                _Future.exception(work)  # the group reports an unseen failure once, not once for each future
        elif op.entry.state is _SUCCEEDED:
            if type(op) is RecvOp:
                work._delivery = op.delivery
            _set_result(work, op.result)
        else:
            _Future.cancel(work, work._message)
        work._op = None  # it refers back, and its arrays must not wait for the collector
    except BaseException:  # a signal handler's
        if _is_done(work):
            _compat.wake_the_rest(work, waiters or ())
        raise


def give_back(future: asyncio.Future[Any]) -> bool:
    """Nobody will take this result. If it is a message, put that back in line and cancel the future."""
    return isinstance(future, Chainable) and future._give_back()


def check_orders_streams(entry: Entry) -> None:
    if not entry.orders_streams:
        raise RuntimeError(
            f"this {entry.signature.op} cannot order a stream, which only untagged collectives of fixed "
            "size on GPU arrays can: wait for it instead"
        )
