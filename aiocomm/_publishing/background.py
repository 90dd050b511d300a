"""The threads that move weights, so that neither a server's loop nor a training step is in their way."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import time
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from typing import Any, Generic, TypeVar, TypeVarTuple

from aiocomm._errors import AbortedError
from aiocomm._publishing.staging import HostStager
from aiocomm._runtime import cpus, forking
from aiocomm._runtime.daemon import DaemonLoop

T = TypeVar("T")
Args = TypeVarTuple("Args")

_MOST_WORKERS = 8
_LONGEST_TURN = 0.0005
_daemon = DaemonLoop("aiocomm-weights")


async def to_the_end(future: asyncio.Future[T], on_cancel: Callable[[], object] = bool) -> T:
    """Await `future`. A cancellation is raised only once it is done, and so has let go of the arrays."""
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
            on_cancel()
    if cancelled is None:
        return future.result()
    if not future.cancelled():
        future.exception()  # it counts as seen
    raise cancelled


async def stop(*tasks: asyncio.Task[Any] | None) -> None:
    """Cancel these, and wait until they have ended."""
    if running := [task for task in tasks if task is not None]:
        for task in running:
            task.cancel()
        await to_the_end(asyncio.gather(*running, return_exceptions=True))


def sharing_the_gil(items: Iterable[T]) -> Iterator[T]:
    """For a long loop of pure Python, which would keep a server's thread waiting 5 ms at a time."""
    since = time.perf_counter()
    for item in items:
        yield item
        if time.perf_counter() - since > _LONGEST_TURN:
            time.sleep(1e-5)
            since = time.perf_counter()


def run_steps(steps: Generator[None, None, T]) -> T:
    """What a generator of short steps returns, with other threads let in between."""
    results = []

    def keeping_result() -> Iterator[None]:
        results.append((yield from steps))

    for _ in sharing_the_gil(keeping_result()):
        pass
    return results[0]


class BackgroundCall(Generic[T]):
    """A coroutine that runs on the background loop, for a caller on any thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop, start: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self.outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._loop = loop
        self._task: asyncio.Task[T] | None = None
        loop.call_soon_threadsafe(self._begin, start, context=contextvars.Context())

    async def wait(self) -> T:
        """Cancelling cancels the coroutine, and waits until it has ended."""
        return await to_the_end(asyncio.wrap_future(self.outcome), self._cancel)

    def _cancel(self) -> None:
        # One turn later, so that the coroutine has begun and can tidy up.
        self._loop.call_soon_threadsafe(self._loop.call_soon, lambda: self._task and self._task.cancel())

    def _begin(self, start: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._task = self._loop.create_task(start())
        self._task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[T]) -> None:
        self._task = None
        if task.cancelled():
            self.outcome.cancel()
        elif (error := task.exception()) is not None:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(task.result())


class BackgroundEnd:
    """What both ends have in the background. Other threads call only `open`, `run` and `close`."""

    def __init__(self, name: str) -> None:
        self.stager = HostStager()
        self.workers = min(cpus.usable_cores(), _MOST_WORKERS)
        self._name, self._pid = name, forking.pid
        self._loop = _daemon.loop()
        self._pool = concurrent.futures.ThreadPoolExecutor(self.workers, "aiocomm-weights-worker")
        self._running: set[asyncio.Task[None]] = set()
        self._waiters: list[asyncio.Future[None]] = []
        self._error: BaseException | None = None

    def run(self, function: Callable[[*Args], Coroutine[Any, Any, T]], *args: *Args) -> BackgroundCall[T]:
        if self._pid != forking.pid:
            raise RuntimeError(f"a {self._name} cannot be used in a forked child: make another one there")
        return BackgroundCall(self._loop, lambda: function(*args))

    def close(self) -> BackgroundCall[None]:
        return self.run(lambda: to_the_end(self._loop.create_task(self._close())))

    async def in_worker(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Cancelling waits until `function` has returned."""
        self.check()
        return await to_the_end(self._loop.run_in_executor(self._pool, function, *args))

    async def copying(self, on_gpu: bool, function: Callable[[*Args], T], *args: *Args) -> T:
        """For work on one chunk, which is too short to hand to a worker unless it waits for a GPU."""
        return await self.in_worker(function, *args) if on_gpu else function(*args)

    def check(self) -> None:
        if self._error is not None:
            raise self._error.with_traceback(None)

    def notify(self) -> None:
        """Have every `until` look again."""
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self.check()
            self._waiters.append(waiter := self._loop.create_future())
            try:
                await waiter
            except asyncio.CancelledError:
                with contextlib.suppress(ValueError):
                    self._waiters.remove(waiter)
                raise

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """If it raises, so does every call from then on."""

        def ended(task: asyncio.Task[None]) -> None:
            self._running.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

        self._running.add(task := self._loop.create_task(coroutine))
        task.add_done_callback(ended)

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self.notify()

    async def _close(self) -> None:
        self._error = AbortedError(f"the {self._name} is closed")
        self.notify()
        await self._release()
        if self.stager.used:
            await self._loop.run_in_executor(self._pool, self.stager.close)
        self._pool.shutdown(wait=False)

    async def _release(self) -> None:
        await stop(*self._running)
