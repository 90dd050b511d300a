"""Every reliance on the private names of the interpreter and of asyncio.

Some of asyncio's helpers take the result of a future that finishes in spite of being cancelled, and
some drop it. A receive must know which, and asyncio tells a future nothing about its caller.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import asyncio
import concurrent.futures.thread
import enum
import gc
import operator
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from contextvars import Context
from operator import attrgetter
from types import CellType, CoroutineType, FrameType, FunctionType, GeneratorType
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")

#: The code of the frame in which a thread pool runs one job.
POOL_JOB = concurrent.futures.thread._WorkItem.run.__code__

#: Whether this thread holds an `RLock`.
is_held: Callable[[Any], bool] = _thread.RLock._is_owned  # type: ignore[attr-defined]


if sys.version_info >= (3, 14):

    class RLock(_thread.RLock):
        """Here `with` runs signal handlers after an `__enter__` written in C, before its block is guarded.

        A handler's exception would leave the lock held. None runs after reading an attribute, or returning.
        """

        __slots__ = ()
        _acquired = property(_thread.RLock.acquire)

        def __enter__(self) -> bool:
            return self._acquired

    class Lock:
        """The same for a plain lock, which cannot be subclassed."""

        __slots__ = ("_exit", "acquire", "release")
        _acquired = property(operator.methodcaller("acquire"))
        __exit__ = property(operator.attrgetter("_exit"))  # A handler could run on entering a method.

        def __init__(self) -> None:
            lock = _thread.allocate_lock()
            self.acquire, self.release, self._exit = lock.acquire, lock.release, lock.__exit__

        def __enter__(self) -> bool:
            return self._acquired

else:
    Lock = threading.Lock
    RLock = _thread.RLock


#: A loop's running task. Before Python 3.12 the public function is written in Python.
current_task: Callable[[asyncio.AbstractEventLoop], asyncio.Task[Any] | None]
if sys.version_info >= (3, 12):
    current_task = asyncio.current_task
else:
    current_task = asyncio.tasks._current_tasks.get  # type: ignore[attr-defined]


def has_gil() -> bool:
    """A free-threaded interpreter takes one when it imports an extension that needs it."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def awaited_functions(coroutine: object) -> Iterator[FunctionType]:
    """The function of `coroutine`, and those of all that it awaits, from any thread.

    Without the GIL, asking for the frame of a coroutine that another thread resumes can crash the
    interpreter. The collector's view is safe, since it stops the other threads.
    """
    while isinstance(coroutine, CoroutineType | GeneratorType):
        # The function comes before the variables, and what it awaits is on top of its stack.
        code = coroutine.cr_code if isinstance(coroutine, CoroutineType) else coroutine.gi_code
        referents = gc.get_referents(coroutine)
        function = next((f for f in referents if isinstance(f, FunctionType) and f.__code__ is code), None)
        if function is None:
            return
        yield function
        coroutine = referents[-1]


class _TurnClock:
    """Stands in for the method that asyncio's loop calls as each turn begins."""

    def __init__(self, process_events: Callable[[Any], None]) -> None:
        self._process_events, self.began = process_events, time.monotonic()

    def __call__(self, events: Any) -> None:
        self.began = time.monotonic()
        self._process_events(events)


def watch_turns(loop: Any) -> None:
    """Prepare for `turn_age`. Without the GIL, it is unsafe to read the variables of another thread."""
    method = getattr(loop, "_process_events", None)
    if not (has_gil() or method is None or isinstance(method, _TurnClock)):
        loop._process_events = _TurnClock(method)


def turn_age(loop: asyncio.AbstractEventLoop, thread: int) -> float:
    """Seconds since the loop's turn began, from any thread. Loops note that anyway, so need no heartbeat."""
    import uvloop

    if isinstance(loop, uvloop.Loop):
        return time.monotonic() - _libuv_time(loop)
    if isinstance(clock := getattr(loop, "_process_events", None), _TurnClock):
        return time.monotonic() - clock.began
    frame = sys._current_frames().get(thread) if has_gil() else None
    while frame is not None:
        if frame.f_code.co_name == "_run_once" and (began := frame.f_locals.get("end_time")):
            return time.monotonic() - float(began)
        frame = frame.f_back
    return 0.0


def _libuv_time(loop: asyncio.AbstractEventLoop) -> float:
    """libuv's cached clock, which `loop.time()` would refresh."""
    import ctypes

    binding: Any = sys.modules["uvloop.loop"]
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    # PYFUNCTYPE keeps the GIL, which a loop blocked in Python code would be slow to give back.
    uv_now = ctypes.PYFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)(("uv_now", ctypes.PyDLL(binding.__file__)))
    return float(uv_now(unwrap(binding.libuv_get_loop_t_ptr(loop), None))) / 1000


class Canceller(enum.Enum):
    #: `asyncio.timeout` or `wait_for`, which pass on a result that comes after all.
    DEADLINE = enum.auto()
    #: It drops the results of all its futures, even of those that had finished.
    GATHER = enum.auto()
    #: A signal handler, which may have come between any two bytecodes of ours.
    SIGNAL = enum.auto()
    OTHER = enum.auto()


def _is(frame: FrameType | None, name: str) -> bool:
    return (
        frame is not None
        and frame.f_code.co_qualname == name
        and frame.f_globals.get("__package__") == "asyncio"
    )


def canceller_at(frame: FrameType | None) -> Canceller:
    """Who is calling `cancel` from `frame`, perhaps by way of a task."""
    if frame is not None and any(_is(each, "Runner._on_sigint") for each, _ in traceback.walk_stack(frame)):
        return Canceller.SIGNAL
    if _is(frame, "_GatheringFuture.cancel"):
        return Canceller.GATHER
    if _is(frame, "Timeout._on_timeout"):
        return Canceller.DEADLINE
    if frame is not None and _is(frame, "_cancel_and_wait") and not is_cancelled_wait_for(frame.f_back):
        return Canceller.DEADLINE
    return Canceller.OTHER


def is_cancelled_wait_for(frame: FrameType | None) -> bool:
    """Whether `frame` is Python 3.11's `wait_for`, which has caught the cancellation of its own task."""
    if not _is(frame, "wait_for"):
        return False
    caught = sys.exception()
    return caught is not None and caught.__traceback__ is not None and caught.__traceback__.tb_frame is frame


def if_deadline_gives_up(frame: FrameType | None, callback: Callable[[], object]) -> None:
    """A `wait_for` whose deadline has passed does not cancel again if its task is cancelled too."""
    if frame is not None and _is(frame, "_cancel_and_wait"):
        task = asyncio.current_task()
        frame.f_locals["waiter"].add_done_callback(
            lambda waiter: (waiter.cancelled() or wakes_cancelled(task)) and callback()
        )


def task_awaiting_gather(frame: FrameType) -> asyncio.Task[Any] | None:
    """If `frame` is `gather` collecting its results, the task that will wake to get them."""
    if not _is(frame, "gather.<locals>._done_callback"):
        return None
    waiters = [
        getattr(callback, "__self__", None) for callback, _ in frame.f_locals["outer"]._callbacks or ()
    ]
    return waiters[0] if len(waiters) == 1 and isinstance(waiters[0], asyncio.Task) else None


def variables_of(holder: object) -> list[Any]:
    """What a coroutine or a closure refers to. Reading `f_locals` would keep those objects alive."""
    return [
        value
        for each in gc.get_referents(holder)
        for value in (gc.get_referents(each) if type(each) is CellType else [each])
    ]


def waiter_of(future: asyncio.Future[Any], depth: int = 2) -> asyncio.Task[Any] | None:
    """The task that waits for `future` by `await`, `wait_for`, `wait`, `gather`, `shield` and `TaskGroup`."""
    for callback, _ in future._callbacks or ():
        owner = getattr(callback, "__self__", None)
        if isinstance(owner, asyncio.TaskGroup):
            owner = owner._parent_task  # type: ignore[attr-defined]
        if isinstance(owner, asyncio.Task):
            return owner
        if depth and getattr(getattr(callback, "func", callback), "__module__", "") == "asyncio.tasks":
            for each in getattr(callback, "args", None) or variables_of(callback.__closure__):
                is_link = isinstance(each, asyncio.Future) and not isinstance(each, asyncio.Task)
                if is_link and (found := waiter_of(each, depth - 1)):
                    return found
    return None


def wakes_cancelled(task: Any) -> bool:
    """Whether `task` was cancelled after what it awaits had finished, and so will drop the result."""
    return bool(task._must_cancel)


def cancel_finished(future: asyncio.Future[Any], message: object) -> None:
    """Make a future that has a result a cancelled one. Callbacks that are due will see only that."""
    asyncio.Future.__init__(future, loop=future.get_loop())
    asyncio.Future.cancel(future, message)


callbacks_of: Callable[[asyncio.Future[Any]], list[tuple[Any, Context]] | None] = attrgetter("_callbacks")


def exception_of(future: asyncio.Future[Any]) -> BaseException | None:
    """Without marking it as retrieved."""
    return future._exception


def wake_the_rest(future: asyncio.Future[Any], callbacks: Iterable[tuple[Any, Context]]) -> None:
    """Schedule those of a finished future's `callbacks` that an exception in `call_soon` made it forget."""
    loop = future.get_loop()
    if isinstance(loop, asyncio.BaseEventLoop):  # uvloop's runs no Python, and so no signal handler
        ready = loop._ready  # type: ignore[attr-defined]
        due = [handle._callback for handle in list(ready) if handle._args and handle._args[0] is future]
        for callback, context in callbacks:
            if callback not in due:
                loop.call_soon(callback, future, context=context)


class _Guard(RLock):  # type: ignore[misc]
    """Stands in for a future's condition, which Ctrl-C can leave locked, and its setter stuck behind it."""

    __slots__ = ()


class _Waiters(list[Any]):
    """What `concurrent.futures.wait` and `as_completed` add themselves to."""

    __slots__ = ("on_first",)
    on_first: Callable[[], None]

    def append(self, waiter: Any) -> None:
        super().append(waiter)
        self.on_first()


class LightFuture(concurrent.futures.Future[T]):
    """A `concurrent.futures.Future` that is cheap to make and to read, and has no wait of its own."""

    _state, _result, _exception = PENDING, None, None

    def __init__(self, on_watched: Callable[[], None]) -> None:
        """`on_watched` is called when someone is going to wait by way of a callback or `wait`."""
        self._condition = _Guard()  # type: ignore[assignment]
        self._waiters = waiters = _Waiters()
        waiters.on_first = on_watched
        self._done_callbacks: list[Callable[[Any], object]] = []

    def begin_finished(self, result: Any) -> None:
        """In place of `__init__`, for one that has its `result` from the start."""
        self._condition, self._waiters = _Guard(), []  # type: ignore[assignment]
        self._state, self._result = FINISHED, result

    def done(self) -> bool:
        return self._state is not PENDING

    def cancelled(self) -> bool:
        return self._state is CANCELLED_AND_NOTIFIED

    def when_done(self, callback: Callable[[Any], object]) -> bool:
        """Have the thread that ends this call `callback`. False if it is too late for that."""
        with self._condition:
            if self._state is not PENDING:
                return False
            self._done_callbacks.append(callback)
        self._waiters.on_first()  # type: ignore[attr-defined]
        return True

    def forget_callback(self, callback: Callable[[Any], object]) -> None:
        """Undo `when_done(callback)`."""
        with self._condition:
            if self._state is PENDING:
                self._done_callbacks.remove(callback)

    def end(self, result: Any, error: BaseException | None, *, cancelled: bool = False) -> None:
        """With `result`, with `error` or as `cancelled`. Only the first call counts."""
        with self._condition:
            if self._state is not PENDING:
                return
            self._result, self._exception = result, error
            self._state = CANCELLED_AND_NOTIFIED if cancelled else FINISHED
            for waiter in self._waiters:
                tell = waiter.add_result if error is None else waiter.add_exception
                (waiter.add_cancelled if cancelled else tell)(self)
        while self._done_callbacks:  # they refer back to us and our arrays
            self._done_callbacks.pop(0)(self)

    def try_to_end(self, result: Any, error: BaseException | None, cancelled: bool, *, behind: bool) -> bool:
        """`end(result, error, cancelled=cancelled)`, unless that may block, or run callbacks too early.

        `concurrent.futures.wait` holds locks that ending needs, and a signal handler may interrupt it.
        `behind` says that earlier futures have yet to end.
        """
        if not self._condition.acquire(timeout=0.001):
            return False
        try:
            if self._waiters or (behind and self._done_callbacks):
                return False
            self.end(result, error, cancelled=cancelled)
            return True
        finally:
            self._condition.release()

    def outcome_now(self) -> tuple[Any, BaseException | None]:
        """The result and the exception, if it has ended with either."""
        if self._state is FINISHED:
            return self._result, self._exception
        raise TimeoutError if self._state is PENDING else concurrent.futures.CancelledError

    def cancel_finished(self) -> None:
        """Drop the result, and become a cancelled future."""
        self._state, self._result = CANCELLED_AND_NOTIFIED, None


# Python runs a signal's handler between any two bytecodes of the main thread, and offers no way to
# put that off. So handlers are swapped for one that takes a note. `signal`'s own functions would
# take twenty times as long as `_signal`'s, in converting to enums.

_FATAL = ("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP", "SIGSYS", "SIGSTKFLT")
_SIGNALS = tuple(int(each) for each in signal.Signals if each < 32 and each.name not in _FATAL)


class _Signals:
    putting_off = False
    #: The handlers at the last look, and those of them that are Python's.
    seen: tuple[object, ...] = ()
    handlers: dict[int, Any] = {}  # noqa: RUF012
    noted: list[tuple[int, FrameType | None]] = []  # noqa: RUF012


_signals = _Signals()


def _note_signal(number: int, frame: FrameType | None) -> None:
    _signals.noted.append((number, frame))
    if not _signals.putting_off:
        _run_noted()


def _run_noted() -> None:
    if _signals.noted:
        number, frame = _signals.noted.pop(0)
        try:
            _signals.handlers[number](number, frame)
        finally:
            _run_noted()


def uninterrupted(function: Callable[[*Args], T], *args: *Args) -> T:
    """Call `function`, and only afterwards the handlers of the standard signals that came meanwhile."""
    state = _signals
    if state.putting_off or _thread.get_ident() != threading.main_thread().ident:
        return function(*args)
    if (seen := tuple(map(_signal.getsignal, _SIGNALS))) != state.seen:
        known = state.handlers  # ours is still there if a handler raised as we were putting them back
        pairs = zip(_SIGNALS, seen, strict=True)
        state.handlers = {
            n: known[n] if each is _note_signal else each for n, each in pairs if callable(each)
        }
        state.seen = seen
    handlers = state.handlers
    try:
        for number in handlers:
            _signal.signal(number, _note_signal)
        state.putting_off = True
        return function(*args)
    finally:
        try:
            state.putting_off = False
            for number, handler in handlers.items():
                if _signal.getsignal(number) is _note_signal:  # a handler may just have set another
                    _signal.signal(number, handler)
        finally:
            if state.noted:
                _run_noted()
