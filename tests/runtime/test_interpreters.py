"""What differs between interpreters. .ci/run also runs these on Python 3.14, with and without the GIL."""

import asyncio
import signal
import subprocess
import sys
import sysconfig

import pytest

from aiocomm._compat import Lock, RLock, awaited_functions
from tests.signals import Alarm

free_threaded = pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python"
)


@pytest.mark.parametrize("kind", [Lock, RLock], ids=["Lock", "RLock"])
def test_a_handlers_exception_never_leaves_the_lock_held(kind):
    def ring(*_):
        raise Alarm

    # pytest-timeout has the real-time timer.
    lock, previous = kind(), signal.signal(signal.SIGVTALRM, ring)
    try:
        for _ in range(40):
            with pytest.raises(Alarm):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                while True:
                    with lock:
                        pass
            with pytest.raises(RuntimeError):
                lock.release()
    finally:
        signal.signal(signal.SIGVTALRM, previous)


async def test_what_a_coroutine_awaits_is_found_without_its_frames():
    async def inner(unrelated):
        await asyncio.sleep(600)

    async def outer():
        await inner(outer)

    task = asyncio.ensure_future(outer())
    await asyncio.sleep(0)
    assert list(awaited_functions(task.get_coro())) == [outer, inner, asyncio.sleep]
    task.cancel()


IMPORT_ALL = """
import importlib, pkgutil, sys, aiocomm, cloudpickle

for module in pkgutil.walk_packages(aiocomm.__path__, "aiocomm.", onerror=lambda name: None):
    try:
        module.name == "aiocomm.__main__" or importlib.import_module(module.name)
    except ImportError as error:
        extras = ("torch", "cupy", "aetcd", "grpc", "prometheus_client")
        assert any(extra in str(error) for extra in extras), error
print(sys._is_gil_enabled())
"""


@free_threaded
def test_no_dependency_brings_the_gil_back():
    done = subprocess.run([sys.executable, "-c", IMPORT_ALL], capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr


BUSY_TASKS = """
import asyncio, threading
from aiocomm._diagnostics.stacks import awaiting

async def nest(depth):
    await (nest(depth - 1) if depth else asyncio.sleep(0))

async def churn():
    while looker.is_alive():
        await nest(3)

def look():
    for _ in range(5000):
        seen.update(frame.f_code.co_name for task in tasks for frame in awaiting(task) if frame.f_lineno)

async def main():
    tasks.extend(asyncio.ensure_future(churn()) for _ in range(2))
    looker.start()
    await asyncio.gather(*tasks)

tasks, seen, looker = [], set(), threading.Thread(target=look)
asyncio.run(main())
print({"churn", "nest"} <= seen)
"""


@free_threaded
def test_running_tasks_can_be_inspected_from_another_thread():
    done = subprocess.run([sys.executable, "-c", BUSY_TASKS], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")
