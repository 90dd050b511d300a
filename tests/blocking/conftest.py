import concurrent.futures
import contextlib

import pytest

import aiocomm
from aiocomm import blocking


@pytest.fixture
def join():
    """`join(n)` gives `n` connected ranks in this process, and closes them after the test."""
    joined = []

    def join(n, **options):
        options = {"store": aiocomm.MemoryStore(), "world_size": n, "timeout": 30, **options}
        with concurrent.futures.ThreadPoolExecutor(n) as pool:
            groups = list(pool.map(lambda rank: blocking.init_process_group(rank=rank, **options), range(n)))
        joined.extend(groups)
        return groups

    yield join
    for closing in [group.close() for group in joined]:
        with contextlib.suppress(aiocomm.CommError):
            closing.result(30)
