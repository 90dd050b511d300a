"""What `pg.stats()` costs each operation: the same calls with and without the lines that count them.

A group of one has the least other work, and so the least noise. The two versions take turns, and each
figure is the median over the pairs of rounds.
"""

import asyncio
import inspect
import re
import statistics
import textwrap
import time
import timeit

import harness
import numpy as np

import aiocomm
from aiocomm._group import communicator

ROUNDS, CALLS = 1500, 200


def without_counting(method):
    source = textwrap.dedent(inspect.getsource(method))
    stripped, found = re.subn(r"\n +totals = .*?add_waiting\(entry\)", "", source, flags=re.DOTALL)
    assert found == 1, "the lines that count have changed"
    exec("from __future__ import annotations\n" + stripped, vars(communicator), defined := {})
    return defined[method.__name__]


async def main():
    counting = communicator.Communicator.finished
    versions = {"with": counting, "without": without_counting(counting)}
    async with aiocomm.init_process_group(world_size=1) as pg:
        x, times = np.ones(4, np.float32), {name: [] for name in versions}
        for number in range(ROUNDS):
            for name in sorted(versions, reverse=number % 2):
                communicator.Communicator.finished = versions[name]
                began = time.perf_counter()
                for _ in range(CALLS):
                    await pg.allreduce(x)
                times[name].append((time.perf_counter() - began) / CALLS * 1e6)
        assert pg.stats()["operations"]["allreduce"]["count"] == ROUNDS * CALLS
        print(harness.hardware())
        for name, each in times.items():
            print(f"allreduce {name} counting: {statistics.median(each):.3f} µs")
        print(f"difference: {statistics.median(np.subtract(times['with'], times['without'])):.3f} µs")
        print(f"one call of stats(): {timeit.timeit(pg.stats, number=1000) * 1000:.1f} µs")


if __name__ == "__main__":
    asyncio.run(main())
