"""A simulated `_cuda`, for several ranks in one process.

    with simulated_cuda() as gpus:
        x = gpus.array(np.arange(4.0), device=0)
        ...
        x.get()

Ranks on different devices use the simulated NCCL, and ranks on one device use IPC. Streams run late
and in a seeded random order, so a missing wait gives a wrong result. Leaving the block fails if
freed memory was touched, or an event loop made a call that can block.
"""

import contextlib
import functools
from unittest import mock

import _cuda
from tests.cuda.simulation import nccl
from tests.cuda.simulation.machine import Array, Machine, Stream

__all__ = ["Array", "Machine", "Stream", "simulated_cuda"]


@contextlib.contextmanager
def simulated_cuda(seed=0):
    machine = Machine(seed)
    replacements = {
        "open_device": machine.open_device,
        "current_device": lambda: 0,
        "to_device": machine.array,
        "empty": machine.empty,
        "unique_id": functools.partial(nccl.unique_id, machine),
        "connect": functools.partial(nccl.connect, machine),
    }
    with mock.patch.multiple(_cuda, **replacements):
        yield machine
    assert not machine.faults
