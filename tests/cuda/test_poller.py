"""The task that polls CUDA events."""

import asyncio

import numpy as np
import pytest
import uvloop

from aiocomm.backends.cuda import poller
from aiocomm.testing import local_groups
from tests.cuda.ranks import until

both_loops = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


def pollers():
    return [task for task in asyncio.all_tasks() if task.get_name() == "aiocomm-cuda-poller"]


async def test_one_task_serves_a_run_of_operations_and_ends_when_idle(gpus, monkeypatch):
    monkeypatch.setattr(poller, "PARKED_SECONDS", 3600)
    async with local_groups(1) as [pg]:
        x, seen = gpus.array(np.ones(2), 1), set()
        for _ in range(3):
            release = gpus.gpus[1].default_stream.hold()
            work = pg.allreduce(x)
            seen.update(pollers())
            release()
            await work
        assert len(seen) == 1 and pollers()
    assert not pollers()

    monkeypatch.setattr(poller, "PARKED_SECONDS", 0.001)
    async with local_groups(1) as [pg]:
        for _ in range(30):
            await pg.allgather(x)
            await until(lambda: not pollers())


@both_loops
@pytest.mark.parametrize("turns", [0, 1, 5])
def test_cancelling_every_task_loses_no_work_and_hangs_nothing(gpus, run, turns):
    async def main():
        async with local_groups(2) as groups:
            for step in range(3):
                arrays = [gpus.array(np.full(2, step), 1 + rank) for rank in range(2)]
                works = [groups[0].allreduce(arrays[0])]
                for _ in range(turns):
                    await asyncio.sleep(0)
                assert pollers()
                while others := asyncio.all_tasks() - {asyncio.current_task()}:
                    for task in others:
                        task.cancel()
                    await asyncio.gather(*others, return_exceptions=True)
                await asyncio.gather(*works, groups[1].allreduce(arrays[1]))
                assert arrays[0].host[1] == 2 * step

    run(main())
