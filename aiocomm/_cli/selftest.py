"""What each rank of `aiocomm doctor`'s self-test runs. Its arguments are the paths to try."""

from __future__ import annotations

import asyncio
import sys
from typing import Any

import numpy as np

import _cuda
import aiocomm

#: The backend that takes each path.
PATHS = {"shared memory": "auto", "TCP": "tcp", "GPU": "auto"}
_LENGTHS = (1, 300_001)


async def _sum_on_gpu(pg: aiocomm.ProcessGroup, length: int) -> Any:
    """CuPy compiles the kernels that make the operand, so this needs its compiler and headers too."""
    cupy = _cuda.libraries.cupy_module("cupy")
    cupy.cuda.Device(pg.rank % cupy.cuda.runtime.getDeviceCount()).use()
    operand = (cupy.arange(length, dtype=np.float32) + 1) * (pg.rank + 1)
    return (await pg.allreduce(operand)).get()


async def _try(path: str) -> None:
    async with aiocomm.init_process_group(name=path, backend=PATHS[path], timeout=30) as pg:
        for length in _LENGTHS:
            ramp = np.arange(length, dtype=np.float32) + 1
            total = ramp * (pg.rank + 1)
            if path == "GPU":
                total = await _sum_on_gpu(pg, length)
            else:
                await pg.allreduce(total)
            if not np.array_equal(total, ramp * sum(range(pg.world_size + 1))):
                raise ArithmeticError(f"{path}: the sum of {length} numbers is wrong")
    print(f"{path}: passed")


if __name__ == "__main__":
    for path in sys.argv[1:] or ["shared memory", "TCP"]:
        asyncio.run(_try(path))
