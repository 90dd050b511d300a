"""Starts ranks as processes on this machine's GPUs, or on simulated ones."""

import contextlib
import functools
import os
import subprocess
import sys

import numpy as np
import pytest

from aiocomm.testing import ArrayKind, start_ranks
from tests.cuda.simulation import simulated_processes

#: "own": a GPU for each rank, as far as they go. "hosts": the same, and to NCCL each rank is a host,
#: so that it runs even on one GPU. "shared": all on the last GPU.
placements = pytest.mark.parametrize("placement", ["own", "hosts", "shared"])

_SIMULATED_GPUS = 4
_LOOPBACK_ONLY = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


class Machine:
    def __init__(self, gpus, variables):
        self.gpus = gpus
        self.variables = {**_LOOPBACK_ONLY, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **variables}

    def start(self, function, size, placement, *args, env=(), **options):
        def wrap(rank, command):
            gpu = (-1 - rank * (placement != "shared")) % self.gpus
            return ["env", f"OWN_GPU={gpu}", *[f"NCCL_HOSTID=host{rank}"] * (placement == "hosts"), *command]

        options = {"backend": "nccl" if placement == "hosts" else "auto", "timeout": 60, **options}
        return start_ranks(function, size, *args, env={**self.variables, **dict(env)}, wrap=wrap, **options)

    async def run(self, *args, **options):
        async with self.start(*args, **options) as ranks:
            return await ranks.results()


@contextlib.contextmanager
def open_machine(kind):
    if kind == "real":
        yield Machine(real_gpus(), {})
    else:
        with simulated_processes(gpus=_SIMULATED_GPUS, resident=3) as variables:
            yield Machine(_SIMULATED_GPUS, variables)


@functools.cache
def real_gpus():
    """Counted in another process, since this one may have loaded the simulation."""
    count = "import _cuda; print(len(_cuda.describe().devices))"
    return int(subprocess.check_output([sys.executable, "-c", count]))


def use_own_gpu():
    """In a rank: make its GPU current, and give its number."""
    import cupy

    cupy.cuda.Device(gpu := int(os.environ["OWN_GPU"])).use()
    return gpu


class CuPy(ArrayKind):
    layouts = ("contiguous", "strided", "transposed", "reversed")

    def array(self, values):
        import cupy

        return cupy.array(np.asarray(values))

    def read(self, array):
        return array.get()
