"""Rank 0, which hosts the store, is killed. The others recover."""

import asyncio
import os
import signal

import numpy as np

import aiocomm


async def main():
    async with aiocomm.init_process_group(timeout=60) as pg:
        before = pg.rank
        try:
            await pg.barrier()
            if pg.rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            await pg.barrier()
        except aiocomm.PeerLostError:
            await pg.recover()
        # A launcher that ends the job takes a moment to do so.
        await asyncio.sleep(float(os.environ.get("LINGER", 0)))
        total = await pg.allreduce(np.array(before))
        os.write(
            1, f"{pg.world_size} survivors lost {list(pg.membership.lost)} and sum to {total}\n".encode()
        )


asyncio.run(main())
