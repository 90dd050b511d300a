"""Futures for any thread. Waiting for a `Work` drives the engine; the others mirror a future on the loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Generator, Iterable
from functools import partial
from time import monotonic
from typing import Any, Self, TypeVar

from aiocomm._compat import LightFuture, exception_of
from aiocomm._diagnostics.recorder import Entry, State
from aiocomm._engine.op import Op
from aiocomm._group import work
from aiocomm._group.communicator import Communicator
from aiocomm._group.work import Recorded, WorkResult
from aiocomm.blocking import threads
from aiocomm.blocking.loop import LoopThread, closed_gate, off_loop

T = TypeVar("T")
U = TypeVar("U")


class Future(LightFuture[T]):
    """A `concurrent.futures.Future` whose callbacks may block."""

    _source: asyncio.Future[T] | None = None

    def __init__(self, thread: LoopThread, on_watched: Callable[[], Any] = bool) -> None:
        LightFuture.__init__(self, on_watched)
        self._thread = thread

    def result(self, timeout: float | None = None) -> T:
        """Wait for the result. Ctrl-C or `timeout`, in seconds, ends only the wait."""
        if not self.done():
            self._watch(timeout)
        result: T
        result, error = self.outcome_now()
        if error is None:
            return result
        self._see(error)
        try:
            raise error
        finally:
            del self, error  # the traceback refers to this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait as `result` does, for up to `timeout`, and give the error or None."""
        if not self.done():
            self._watch(timeout)
        if (error := self.outcome_now()[1]) is not None:
            self._see(error)
        return error

    def __await__(self) -> Generator[Any, None, T]:
        """For handlers that are coroutines. Cancelling the wait cancels this."""
        if not self.done():
            yield from _Waiter(self, self._abandon)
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
        if not self.when_done(lambda _: line.add(partial(fn, self))):
            super().add_done_callback(fn)  # type: ignore[arg-type]

    def _watch(self, timeout: float | None) -> None:
        """Wait for the end, without seeing a failure."""
        self._thread.check_process()
        gate = closed_gate()
        if self.when_done(opener := lambda _: gate.release()):
            try:
                gate.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX))
            finally:
                self.forget_callback(opener)

    def _see(self, error: BaseException) -> None:
        if self._source is not None:
            self._source.exception()

    def _started(self) -> Any:
        """The future on the loop, once the loop has got to this call."""
        while self._source is None:
            self._thread.call(int)
        return self._source

    def _chain(self, start: Callable[[Any], asyncio.Future[Any]]) -> Chainable[Any]:
        future: Chainable[Any] = Chainable(self._thread)
        self._thread.post(future._follow, start, self._started())
        return future

    def _abandon(self) -> None:
        """Whoever awaited this has gone without its result."""

        def abandon(source: asyncio.Future[T]) -> None:
            self._cancel(source)
            if work.give_back(source):
                self.cancel_finished()

        self._thread.call(abandon, self._started())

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
        # Neither of these counts as seeing a failure, or as taking a message.
        if source.cancelled():
            self.end(None, None, cancelled=True)
        elif (error := exception_of(source)) is not None:
            self.end(None, error)
        else:
            self.end(asyncio.Future.result(source), None)

    def _cancel(self, source: asyncio.Future[T]) -> None:
        source.cancel()
        if source.done():
            self._settle(source)


class _Waiter(asyncio.Future[None]):
    """What a task on another loop awaits. Unlike `wrap_future`, it passes a cancellation on at once."""

    def __init__(self, future: Future[Any], on_cancel: Callable[[], None]) -> None:
        super().__init__()
        self._on_cancel = on_cancel
        if not future.when_done(self._wake):
            self._wake(future)

    def cancel(self, msg: Any = None) -> bool:
        self._on_cancel()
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
        if not future.done():
            future._watch(None if deadline is None else deadline - monotonic())


class Task(Future[T]):
    """The future of a coroutine."""

    def __init__(self, thread: LoopThread, function: Callable[..., Awaitable[T]], *args: object) -> None:
        """Returns after the first step of `function`, so that this thread's next call cannot overtake it."""
        super().__init__(thread)
        begun = closed_gate()

        async def run() -> T:
            thread.loop.call_soon(begun.release)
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


class Work(Recorded, Chainable[T]):
    """An operation under way.

    Cancelling a receive leaves the group healthy and loses nothing. Cancelling any other unfinished
    work breaks the group, as its timeout would: to only look, use `result(timeout)`.
    """

    def __init__(self, thread: LoopThread, communicator: Communicator, op: Op) -> None:
        """With the engine's lock, once `op` has been started."""
        self._thread, self._communicator, self._op = thread, communicator, op
        if op.entry.state is State.SUCCEEDED:
            self.begin_finished(result := op.result)
            op.forget_arrays()
            op.result = result
            return
        LightFuture.__init__(self, communicator.progress.hand_over)
        op.future, op.on_done = self, self._op_ended
        if op.entry.ended:
            self._op_ended(op)

    @property
    def _entry(self) -> Entry:  # type: ignore[override]
        return self._op.entry

    def block_current_stream(self) -> None:
        """Order this thread's current CUDA stream after this work. It gives order, not success."""
        work.check_orders_streams(self._entry)
        self._communicator.order_current_stream(self._op)

    def _op_ended(self, op: Op) -> None:
        result, error = op.result, op.error
        if op.entry.state is State.SUCCEEDED:  # or else the errors may have to name it
            op.future = None
        op.on_done = None
        op.forget_arrays()
        op.result = result
        cancelled = error is None and op.entry.state is State.CANCELLED
        line = self._thread.endings
        if self.try_to_end(result, error, cancelled, behind=line.busy):
            self._communicator.progress.wake_sleepers()
        else:  # whoever holds those locks may want the engine's, which we hold
            line.add(partial(self._end_later, result, error, cancelled))

    def _end_later(self, result: T, error: BaseException | None, cancelled: bool) -> None:
        self.end(result, error, cancelled=cancelled)
        with self._communicator.lock:
            self._communicator.progress.wake_sleepers()

    def _watch(self, timeout: float | None) -> None:
        self._thread.check_process()
        self._communicator.progress.wait(self.done, timeout)

    def _see(self, error: BaseException) -> None:
        self._communicator.saw(error)

    def _started(self) -> Any:
        """Chains and cancelling live on the loop, which gets a future of its own once they need it."""

        def mirror() -> None:
            if self._source is None:
                self._source = self._communicator.mirror(self._op)

        if self._source is None:
            self._thread.call(mirror)
        return self._source


def expire(late: Work[Any]) -> None:
    """Bring its deadline forward to now."""
    late._thread.post(late._communicator.expire, late._op)


def has_succeeded(future: Future[Any]) -> bool:
    """Asking does not count as seeing a failure."""
    return future.done() and not future.cancelled() and future.outcome_now()[1] is None
