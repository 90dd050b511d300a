import asyncio

import numpy as np


async def on_all(groups, function):
    """Run `function(pg)` for every rank of a local group at once."""
    return await asyncio.gather(*(function(pg) for pg in groups))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


def sample(rank, size=8, dtype="f4"):
    return (np.arange(size) % 101 * (rank + 1)).astype(dtype)


def total(ranks, size=8, dtype="f4"):
    return sum(sample(rank, size, dtype) for rank in range(ranks))
