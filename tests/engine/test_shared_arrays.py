"""`pg.empty` arrays, which peers on the host read in place."""

import asyncio
import random

import numpy as np
import pytest

from aiocomm import AbortedError, CommError
from aiocomm._engine.transport.arena import Arena
from aiocomm.testing import local_groups, start_ranks
from tests.helpers import on_all, sample, total

COUNT = 1_000_001


def shared(pg, values):
    array = pg.empty(values.shape, values.dtype)
    array[...] = values
    return array


@pytest.fixture
def references(monkeypatch):
    """For each piece that a link considered sending by reference, whether it could."""
    found, locate = [], Arena.locate
    monkeypatch.setattr(Arena, "locate", lambda *args: found.append(bool(locate(*args))) or locate(*args))
    return found


PLACES = {
    "shared": shared,
    "private": lambda pg, values: values,
    "off the page": lambda pg, values: shared(pg, np.append(np.float32(0), values))[1:],
    "strided": lambda pg, values: shared(pg, np.repeat(values, 2))[::2],
}


@pytest.mark.parametrize("count", [60_000, COUNT])
@pytest.mark.parametrize("other", PLACES)
async def test_the_ranks_arrays_may_lie_anywhere(other, count):
    async def run(pg):
        await pg.barrier()
        place = PLACES[other if pg.rank else "shared"]
        x, tree = place(pg, sample(pg.rank, count)), [sample(pg.rank), place(pg, sample(pg.rank, count))]
        await asyncio.gather(pg.allreduce(x, "avg"), pg.allreduce(tree))
        np.testing.assert_array_equal(x, total(2, count) / 2)
        np.testing.assert_array_equal(tree[1], total(2, count))

    async with local_groups(2) as groups:
        await on_all(groups, run)


async def test_an_array_that_its_owner_took_back_is_no_result(references):
    async with local_groups(2) as (owner, peer):
        arrays = [shared(pg, sample(pg.rank, 100_000)) for pg in (owner, peer)]
        await on_all([owner, peer], lambda pg: pg.barrier())
        work = owner.broadcast(arrays[0])
        owner.abort()
        arrays[0][:] = 7
        assert any(references) and isinstance(work.exception(), AbortedError)
        with pytest.raises(CommError):
            await peer.broadcast(arrays[1])


async def reduce_until_stuck(pg):
    x = shared(pg, np.zeros(8 * COUNT, "f4"))
    await pg.allreduce(x)
    await pg.store.set(f"running {pg.rank}", b"")
    with pytest.raises(TimeoutError):
        while True:
            await pg.allreduce(x, timeout=1 if pg.rank == 0 else None)
    x[:] = 7
    await pg.store.set(f"failed {pg.rank}", b"")
    await pg.store.wait(["failed 0", "failed 1"])
    return bool((x == 7).all())


async def test_an_array_is_not_touched_after_its_peer_is_stopped_and_continued():
    async with start_ranks(reduce_until_stuck, 2) as ranks:
        await ranks.store.wait(["running 0", "running 1"])
        await asyncio.sleep(random.random() / 50)
        ranks[1].freeze()
        await ranks.store.wait(["failed 0"])
        ranks[1].thaw()
        assert await ranks.results() == [True, True]


async def test_memory_is_shared_under_a_python_that_lacks_memfd_create(references, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    async with local_groups(2) as groups:
        await on_all(groups, lambda pg: pg.barrier())
        results = await on_all(groups, lambda pg: pg.broadcast(shared(pg, sample(pg.rank, COUNT))))
    assert any(references) and all(np.array_equal(result, sample(0, COUNT)) for result in results)
