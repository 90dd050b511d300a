"""What we assume of the interpreter. The receives that depend on `Canceller` have tests of their own."""

import asyncio
import concurrent.futures
import signal
import sys
import threading
import traceback

import pytest

from aiocomm import _compat
from aiocomm._compat import Canceller, LightFuture


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


def test_a_lock_is_held_only_by_its_own_thread():
    lock = threading.RLock()
    with lock, concurrent.futures.ThreadPoolExecutor() as pool:
        assert _compat.is_held(lock) and not pool.submit(_compat.is_held, lock).result()
    assert not _compat.is_held(lock)


def test_a_signal_waits_until_the_call_has_returned(on_signal):
    events = []

    def handler(*_):
        events.append("handled")
        raise KeyError

    def call():
        signal.raise_signal(signal.SIGUSR1)
        events.append("returned")

    on_signal(handler)
    with pytest.raises(KeyError):
        _compat.uninterrupted(call)
    assert events == ["returned", "handled"] and signal.getsignal(signal.SIGUSR1) is handler


async def test_the_running_task_is_known():
    loop = asyncio.get_running_loop()
    assert _compat.current_task(loop) is asyncio.current_task()
    between_tasks = loop.create_future()
    loop.call_soon(lambda: between_tasks.set_result(_compat.current_task(loop)))
    assert await between_tasks is None


async def test_who_cancels_is_known():
    found = []

    class Watched(asyncio.Future):
        def cancel(self, msg=None):
            found.append(_compat.canceller_at(sys._getframe(1)))
            return super().cancel(msg)

    Watched().cancel()
    gathered = asyncio.gather(Watched())
    gathered.cancel()
    await asyncio.gather(gathered, return_exceptions=True)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(Watched(), 0.001)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await Watched()
    assert found == [Canceller.OTHER, Canceller.GATHER, Canceller.DEADLINE, Canceller.DEADLINE]


async def test_a_finished_future_can_become_a_cancelled_one():
    future = asyncio.Future()
    future.set_result(1)
    _compat.cancel_finished(future, "why")
    with pytest.raises(asyncio.CancelledError, match="why"):
        await future


async def test_forgotten_callbacks_run_once():
    future, calls = asyncio.Future(), []
    future.add_done_callback(calls.append)
    callbacks = [*_compat.callbacks_of(future), (lambda _: calls.append("forgotten"), None)]
    future.set_exception(error := KeyError())
    _compat.wake_the_rest(future, callbacks)
    await asyncio.sleep(0)
    assert calls == [future, "forgotten"] and _compat.exception_of(future) is error is future.exception()


def test_a_light_future_works_with_wait_and_as_completed():
    watched = threading.Event()
    futures = [LightFuture(watched.set) for _ in range(3)]

    def end():
        watched.wait()
        futures[0].end(1, None)
        futures[1].end(None, KeyError())
        futures[2].end(None, None, cancelled=True)

    threading.Thread(target=end).start()
    assert not concurrent.futures.wait(futures, 30).not_done
    assert set(concurrent.futures.as_completed(futures)) == set(futures)
    assert futures[0].outcome_now() == (1, None) and futures[2].cancelled()


async def in_a_task_group(task_of):
    async with asyncio.TaskGroup() as group:
        task_of(group.create_task)


WAYS_TO_WAIT = {
    "await": lambda task_of: task_of(asyncio.create_task),
    "wait_for": lambda task_of: asyncio.wait_for(task_of(asyncio.create_task), 60),
    "wait": lambda task_of: asyncio.wait([task_of(asyncio.create_task)]),
    "gather": lambda task_of: asyncio.gather(task_of(asyncio.create_task)),
    "shield": lambda task_of: asyncio.shield(task_of(asyncio.create_task)),
    "TaskGroup": in_a_task_group,
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
async def test_the_task_that_waits_for_another_is_found(way):
    found = []

    async def child():
        found.append(_compat.waiter_of(asyncio.current_task()))

    await WAYS_TO_WAIT[way](lambda create_task: create_task(child()))
    assert found == [asyncio.current_task()]


def test_a_pool_runs_each_job_in_a_known_frame():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        callers = pool.submit(lambda: [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())])
    assert _compat.POOL_JOB in callers.result()
