"""The one program that every launcher runs."""

import asyncio
import os
import sys

import numpy as np

import aiocomm


async def main():
    # Two groups at once, then one of the names again.
    async with (
        aiocomm.init_process_group(timeout=60) as pg,
        aiocomm.init_process_group(name="other") as other,
    ):
        totals = [await group.allreduce(np.arange(3) + group.rank) for group in (pg, other)]
        if "--crash-once" in sys.argv and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            if pg.rank == 1:
                os._exit(1)
            await pg.barrier()
    async with aiocomm.init_process_group(timeout=60) as pg:
        totals.append(await pg.allreduce(np.arange(3) + pg.rank))
    os.write(1, f"rank {pg.rank} of {pg.world_size}: {np.concatenate(totals).tolist()}\n".encode())


asyncio.run(main())
