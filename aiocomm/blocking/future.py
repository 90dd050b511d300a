"""Futures for any thread. Each mirrors an asyncio future on the loop thread."""

from __future__ import annotations

import _thread
import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Awaitable, Callable, Generator, Iterable
from concurrent.futures._base import CANCELLED_AND_NOTIFIED
from functools import partial
from time import monotonic
from typing import Any, Self, TypeVar, cast

from aiocomm import _work as work
from aiocomm._diagnostics.recorder import Tag
from aiocomm._work import WorkResult
from aiocomm.blocking import threads
from aiocomm.blocking.loop import LoopThread, closed_gate, off_loop

T = TypeVar("T")
U = TypeVar("U")

_Base = concurrent.futures.Future


class _Guard(_thread.RLock):  # type: ignore[misc]
    """Stands in for a future's condition, which Ctrl-C can leave locked, and the loop stuck behind it."""

    __slots__ = ()

    def notify_all(self) -> None:
        """Waiters wait on the future's own gate."""

    def wait(self, timeout: float) -> None:
        """They have done so by now."""


class Future(concurrent.futures.Future[T]):
    """A `concurrent.futures.Future` whose callbacks may block."""

    _source: asyncio.Future[T] | None = None

    def __init__(self, thread: LoopThread) -> None:
        _Base.__init__(self)
        self._condition = _Guard()  # type: ignore[assignment]
        self._thread = thread
        self._gate = closed_gate()
        #: One for each wait with a timeout. A signal could come between taking `_gate` and releasing it.
        self._timed_gates: list[threading.Lock] = []

    def result(self, timeout: float | None = None) -> T:
        """Wait for the result. Ctrl-C or `timeout` ends only the wait."""
        self._wait(timeout)
        return _Base.result(self, 0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return _Base.exception(self, 0)

    def __await__(self) -> Generator[Any, None, T]:
        """For handlers that are coroutines. Cancelling the wait cancels this."""
        if not self.done():
            yield from _Waiter(self)
        if self.cancelled():
            raise asyncio.CancelledError
        return self.result()

    def cancel(self) -> bool:
        """Cancel what this stands for, with the same effects as on a loop, and say whether it was."""
        if not self.done():
            self._thread.call(self._cancel, self._started())
        return self.cancelled()

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Call `fn(future)` on another thread when this ends, or here and now if it has.

        The callbacks that one thread adds run one at a time, in the order that their futures end.
        """
        line = threads.own_line()
        with self._condition:
            if not self.done():
                return _Base.add_done_callback(self, lambda _: line.add(partial(fn, self)))
        return _Base.add_done_callback(self, fn)  # type: ignore[arg-type]

    def _watch(self, timeout: float | None) -> None:
        """Wait for the end, without seeing a failure."""
        if self.done():
            return
        self._thread.check_process()
        if timeout is None:
            with self._gate:
                return
        self._timed_gates.append(gate := closed_gate())
        try:
            if not self.done():
                gate.acquire(timeout=min(max(timeout, 0), threading.TIMEOUT_MAX))
        finally:
            self._timed_gates.remove(gate)

    def _wait(self, timeout: float | None) -> None:
        self._watch(timeout)
        if self._exception is not None and self._source is not None:
            self._source.exception()  # now it has been seen

    def _started(self) -> Any:
        """The future on the loop, once the loop has got to this call."""
        while self._source is None:
            self._thread.call(int)
        return self._source

    def _chain(self, start: Callable[[Any], asyncio.Future[Any]]) -> Chainable[Any]:
        future: Chainable[Any] = Chainable(self._thread)
        self._thread.post(future._follow, start, self._started())
        return future

    # On the loop

    def _follow(self, start: Callable[..., asyncio.Future[T]], *args: object) -> None:
        try:
            source = start(*args)
        except Exception as error:
            source = self._thread.loop.create_future()
            source.set_exception(error)
        self._source = source
        if source.done():
            self._settle(source)
        else:
            source.add_done_callback(self._settle)

    def _settle(self, source: asyncio.Future[T]) -> None:
        if self.done():
            return
        if source.cancelled():
            _Base.cancel(self)
            self.set_running_or_notify_cancel()
        elif (error := source._exception) is not None:  # `exception()` would count as seeing it
            self.set_exception(error)
        else:
            self.set_result(asyncio.Future.result(source))  # which leaves a message free to be given back
        self._done_callbacks.clear()  # type: ignore[attr-defined]  # they refer back to us and our arrays
        for gate in (self._gate, *self._timed_gates):
            gate.release()

    def _cancel(self, source: asyncio.Future[T]) -> None:
        source.cancel()
        if source.done():
            self._settle(source)

    def _abandon(self, source: asyncio.Future[T]) -> None:
        """Whoever awaited this has gone without its result."""
        self._cancel(source)
        if isinstance(source, work.Chainable) and source._give_back():
            self._state, self._result = CANCELLED_AND_NOTIFIED, None


class _Waiter(asyncio.Future[None]):
    """What a task on another loop awaits. Unlike `wrap_future`, it passes a cancellation on at once."""

    def __init__(self, future: Future[Any]) -> None:
        super().__init__()
        self._future = future
        _Base.add_done_callback(future, self._wake)

    def cancel(self, msg: Any = None) -> bool:
        future = self._future
        future._thread.call(future._abandon, future._started())
        return super().cancel(msg)

    def _wake(self, _: object) -> None:
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self.get_loop().call_soon_threadsafe(self._finish)

    def _finish(self) -> None:
        if not self.done():
            self.set_result(None)


def wait_for_all(futures: Iterable[Future[Any]], timeout: float | None = None) -> None:
    """A signal's exception in `concurrent.futures.wait` can leave locks taken, and the loop stuck on them."""
    deadline = None if timeout is None else monotonic() + timeout
    for future in futures:
        future._watch(None if deadline is None else deadline - monotonic())


class Task(Future[T]):
    """The future of a coroutine."""

    def __init__(self, thread: LoopThread, function: Callable[..., Awaitable[T]], *args: object) -> None:
        """Returns once `function` has begun, so that this thread's next call cannot overtake it."""
        super().__init__(thread)
        begun = closed_gate()

        async def run() -> T:
            begun.release()
            return await function(*args)

        thread.post(self._follow, lambda: thread.loop.create_task(run()))
        if asyncio._get_running_loop() is not thread.loop:
            begun.acquire()

    def cancel(self) -> bool:
        super().cancel()
        self._watch(None)  # it may have something to undo
        return self.cancelled()

    def result_or_cancel(self) -> T:
        """The result, for a caller who keeps no future: Ctrl-C cancels."""
        try:
            return self.result()
        finally:
            self.cancel()


class Chainable(Future[T]):
    """A future that functions can be chained to. Each runs on a thread of its own, and may block."""

    def outcome(self) -> Future[WorkResult]:
        """A future of how this ends. It never raises, and cancelling it leaves this one alone."""
        return self._chain(work.Chainable.outcome)

    def then(self, function: Callable[[T], U]) -> Chainable[U]:
        """A future of `function(result)`. A failure passes through."""
        return self._chain(partial(work.Chainable.then, function=off_loop(function)))

    def on_error(self, handler: Callable[[Any], U]) -> Chainable[T | U]:
        """A future of the result, or after a failure of `handler(error)`."""
        return self._chain(partial(work.Chainable.on_error, handler=off_loop(handler)))


class Work(Chainable[T]):
    """An operation under way.

    Cancelling a receive leaves the group healthy and loses nothing. Cancelling any other unfinished
    work breaks the group, as its timeout would: to only look, use `result(timeout)`.
    """

    @property
    def _work(self) -> work.Work[T]:
        return cast("work.Work[T]", self._started())

    @property
    def op(self) -> str:
        """The name of the method that issued it."""
        return self._work.op

    @property
    def seq(self) -> int:
        """Its number from 0: among untagged collectives, those of its tag, or messages with its peer."""
        return self._work.seq

    @property
    def tag(self) -> Tag | None:
        return self._work.tag

    @property
    def elapsed(self) -> float:
        """Seconds from its start until it ended, or until now."""
        return self._work.elapsed

    @property
    def source(self) -> int | None:
        """The sender of a receive, once it is known."""
        return self._work.source

    def block_current_stream(self) -> None:
        """Order this thread's current CUDA stream after this work. It gives order, not success."""
        self._work.block_current_stream()

    def _expire(self) -> None:
        """Bring the deadline forward to now."""

        def expire(late: Any) -> None:
            if not late.done() and late._owner.session.cause is None:
                late._owner.expire(late)

        self._thread.post(expire, self._work)
