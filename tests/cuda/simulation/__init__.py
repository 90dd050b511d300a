"""Simulated GPUs beneath the real `_cuda` and CuPy's real driver, NCCL and NVRTC bindings.

    with simulated_cuda() as gpus:
        x = gpus.array(np.arange(4.0), device=3)
        ...
        x.get()

`libraries` builds a libcuda and a libnccl that forward to `driver` and `nccl`, which run on `machine`.
`cupy` and `tensors` stand in for the arrays. For ranks that are processes, see `simulated_processes`.
Leaving either block fails if one of the vendors' rules was broken.
"""

import atexit
import contextlib
import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import _cuda
from tests.cuda.simulation import cupy, libraries
from tests.cuda.simulation.machine import Machine, faults_in

__all__ = ["Machine", "simulated_cuda", "simulated_processes"]

_SETTINGS = "SIMULATED_CUDA"


class _NeverOurs(dict):
    """Has `Device` open every IPC handle, as it would in another process."""

    def __contains__(self, handle):
        return False


@contextlib.contextmanager
def simulated_cuda(*, gpus_per_host=8, one_process=False, **hardware):
    """`hardware` is as for `Machine`. Ranks use CUDA IPC as separate processes do, unless `one_process`."""
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="aiocomm-gpus-"))
        machine = Machine(directory, opens_own_handles=not one_process, **hardware)
        stack.enter_context(libraries.serving(machine))
        stack.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=str(libraries.built())))
        stack.enter_context(mock.patch.object(_cuda.device, "_devices", {}))
        stack.enter_context(mock.patch.object(_cuda.device, "_shared", {} if one_process else _NeverOurs()))
        if gpus_per_host < len(machine.gpus):
            host = lambda: str(machine.current().index // gpus_per_host)  # noqa: E731
            stack.enter_context(mock.patch("aiocomm.backends.cuda.placement.nccl_host_id", host))
        stack.enter_context(cupy.installed(machine))
        try:
            yield machine
        finally:
            deadline = time.monotonic() + 10
            for thread in threading.enumerate():
                if thread.name.startswith("aiocomm-cuda"):
                    thread.join(max(deadline - time.monotonic(), 0))
        assert not machine.faults


@contextlib.contextmanager
def simulated_processes(**hardware):
    """Environment variables that give the processes started with them one simulated machine."""
    with tempfile.TemporaryDirectory(prefix="aiocomm-gpus-") as directory:
        here = Path(__file__).parent
        yield {
            _SETTINGS: json.dumps({"directory": directory, **hardware}),
            "PYTHONPATH": os.pathsep.join(map(str, (here / "site", here.parents[2]))),
            "XDG_CACHE_HOME": str(libraries.built()),
        }
        assert not faults_in(directory)


def install():
    """In such a process, as it starts."""
    machine, stack = Machine(**json.loads(os.environ[_SETTINGS])), contextlib.ExitStack()
    stack.enter_context(libraries.serving(machine))
    stack.enter_context(cupy.installed(machine))
    sys.modules[__name__].installed = stack
    # Its peers wait for its kernels, whether or not it looks at them.
    stop = threading.Event()
    threading.Thread(target=machine.block_until, args=(stop.is_set,), daemon=True).start()
    atexit.register(stop.set)
