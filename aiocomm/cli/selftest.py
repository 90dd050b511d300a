"""What each rank of `aiocomm doctor`'s self-test runs. Its arguments are the paths to try."""

from __future__ import annotations

import asyncio
import sys

import numpy as np

import _cuda
import aiocomm

#: The backend that takes each path.
PATHS = {"shared memory": "auto", "TCP": "tcp", "GPU": "auto"}
_LENGTHS = (1, 300_001)


async def _try(path: str) -> None:
    async with aiocomm.init_process_group(name=path, backend=PATHS[path], timeout=30) as pg:
        for length in _LENGTHS:
            ramp = np.arange(length, dtype=np.float32) + 1
            total = ramp * (pg.rank + 1)
            if path == "GPU":
                on_gpu = _cuda.empty(ramp.shape, ramp.dtype, pg.rank % len(_cuda.describe().devices))
                with on_gpu.device:
                    on_gpu.set(total)
                    total = (await pg.allreduce(on_gpu)).get()
            else:
                await pg.allreduce(total)
            if not np.array_equal(total, ramp * sum(range(pg.world_size + 1))):
                raise ArithmeticError(f"{path}: the sum of {length} numbers is wrong")
    print(f"{path}: passed")


if __name__ == "__main__":
    for path in sys.argv[1:] or ["shared memory", "TCP"]:
        asyncio.run(_try(path))
