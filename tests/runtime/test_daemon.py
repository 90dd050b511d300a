import subprocess
import sys

import pytest

PROGRAM = """
import atexit, ctypes, sys, threading

def use_it_late():
    answered = threading.Event()
    loop.call_soon_threadsafe(loop.call_later, 0.25, int)
    loop.call_soon_threadsafe(answered.set)
    print(answered.wait(30))

atexit.register(use_it_late)
from aiocomm.blocking.loop import loop_thread
from aiocomm._runtime import monitor
loop = monitor.loop() if sys.argv[1] == "monitor" else loop_thread().loop
# Outlast the interpreter, as a large library's destructors do.
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(400_000), None)
"""


@pytest.mark.parametrize("thread", ["monitor", "blocking"])
def test_a_loop_serves_every_exit_handler_and_no_event_after_them(thread):
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM, thread], capture_output=True, text=True, timeout=60
    )
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "True\n", "")
