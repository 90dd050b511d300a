import asyncio
import itertools

import pytest

from aiocomm import MismatchError, init_process_group
from aiocomm._store import MemoryStore
from aiocomm.testing import local_groups
from tests.helpers import on_all, sample

CALLS = {
    "allreduce": lambda pg: pg.allreduce(sample(0, 12)),
    "other dtype": lambda pg: pg.allreduce(sample(0, 12, "i4")),
    "other shape": lambda pg: pg.allreduce(sample(0, 12).reshape(3, 4)),
    "other algorithm": lambda pg: pg.allreduce(sample(0, 1 << 20)),
    "other reduction": lambda pg: pg.allreduce(sample(0, 12), "max"),
    "tree": lambda pg: pg.allreduce({"a": sample(0, 12)}),
    "other key": lambda pg: pg.allreduce({"b": sample(0, 12)}),
    "from 0": lambda pg: pg.broadcast(sample(0, 1 << 20), 0),
    "from 1": lambda pg: pg.broadcast(sample(0, 1 << 20), 1),
    "gather": lambda pg: pg.gather(sample(0, 12)),
    "reduce_scatter": lambda pg: pg.reduce_scatter(sample(0, 12)),
    "alltoall": lambda pg: pg.alltoall(sample(0, 12)),
    "allgatherv": lambda pg: pg.allgatherv(sample(0, 12)),
    "object": lambda pg: pg.broadcast_object("x"),
    "barrier": lambda pg: pg.barrier(),
}
NAMES = list(CALLS)
PAIRS = [*itertools.pairwise(NAMES), *(("allreduce", name) for name in NAMES[2:])]


@pytest.mark.parametrize(("usual", "odd"), PAIRS)
async def test_no_rank_succeeds_and_the_minority_is_blamed(usual, odd):
    for size, culprit in [(2, 1), (3, 0), (4, 2)]:
        async with local_groups(size) as groups:
            works = [CALLS[odd if pg.rank == culprit else usual](pg) for pg in groups]
            errors = await asyncio.gather(*works, return_exceptions=True)
            assert [type(error) for error in errors] == [MismatchError] * size
            assert {error.ranks for error in errors} == {(0, 1) if size == 2 else (culprit,)}


async def test_equal_tags_on_different_calls():
    async with local_groups(2) as groups:
        with pytest.raises(MismatchError, match=r"float32\[9\]"):
            await on_all(groups, lambda pg: pg.allreduce(sample(0, 8 + pg.rank), tag="t"))


async def test_ranks_that_disagree_on_the_backend():
    store = MemoryStore()
    joining = [
        init_process_group(store=store, rank=r, world_size=2, backend=b)
        for r, b in enumerate(["auto", "tcp"])
    ]
    groups = await asyncio.gather(*joining)
    for pg, work in [(pg, pg.barrier()) for pg in groups]:
        with pytest.raises(MismatchError, match="same backend"):
            await work
        await pg.close()
