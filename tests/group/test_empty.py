"""The memory of `pg.empty` arrays: across forks, and over many sizes."""

import gc
import os
import random

import numpy as np
import psutil

from aiocomm.testing import local_groups, run_ranks
from tests.helpers import on_all, sample, total

COUNT = 100_000


def filled(pg, seed):
    array = pg.empty(COUNT, "f4")
    array[:] = sample(seed, COUNT)
    return array


def fork(check):
    """Run `check()` in a child once the function that is returned is called. That gives its verdict."""
    cue, give_cue = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(cue, 1)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)

    def finish():
        os.write(give_cue, b"!")
        os.close(cue)
        os.close(give_cue)
        return os.waitpid(child, 0)[1] == 0

    return finish


async def fork_and_go_on(pg):
    arrays = {name: filled(pg, pg.rank) for name in ("dropped", "replaced", "reduced", "left alone")}

    def as_at_the_fork():
        same = all(np.array_equal(array, sample(pg.rank, COUNT)) for array in arrays.values())
        for array in arrays.values():
            array[:] = -1
        return same and fork(lambda: (arrays["dropped"] == -1).all())()

    children = [fork(as_at_the_fork), fork(as_at_the_fork)]
    del arrays["replaced"]
    arrays["replaced"] = filled(pg, 7)
    del arrays["dropped"]
    await pg.allreduce(arrays["reduced"])
    assert [finish() for finish in children] == [True, True]
    np.testing.assert_array_equal(arrays["replaced"], sample(7, COUNT))
    np.testing.assert_array_equal(arrays["reduced"], total(2, COUNT))
    np.testing.assert_array_equal(await pg.allreduce(arrays["left alone"]), total(2, COUNT))


async def test_a_forked_child_and_its_parent_each_keep_their_own_values():
    await run_ranks(fork_and_go_on, 2)


async def fork_beside_a_sparse_array(pg):
    array, process = pg.empty(1 << 30, "u1"), psutil.Process()
    array[12345], array[-1] = 1, 2
    before = process.memory_info()
    assert fork(
        lambda: (array[12345], array[-1]) == (1, 2) and psutil.Process().memory_info().rss < 1 << 29
    )()
    after = process.memory_info()
    assert after.rss - before.rss < 1 << 25 and after.vms - before.vms < 1 << 29


async def test_a_fork_copies_no_untouched_page_and_leaves_no_copy_in_the_parent():
    await run_ranks(fork_beside_a_sparse_array, 1)


def held():
    gc.collect()
    process = psutil.Process()
    return np.array([process.num_fds(), process.memory_info().vms >> 30])


async def test_arrays_of_ever_new_sizes_reuse_memory_and_never_overlap():
    sizes = random.Random(0)
    async with local_groups(2) as groups:
        await on_all(groups, lambda pg: pg.allreduce(filled(pg, 0)))
        before, alive = held(), {}
        for number in range(1500):
            array = alive[number] = groups[0].empty(sizes.randrange(1 << 13, 1 << 25))
            assert not any(
                np.may_share_memory(array, other) for other in alive.values() if other is not array
            )
            array[0] = array[-1] = number
            if len(alive) > 20:
                old = sizes.choice(list(alive))
                assert alive.pop(old)[[0, -1]].tolist() == [old, old]
        assert (held() - before <= 1).all()


async def test_nothing_is_held_once_the_arrays_are_gone():
    async with local_groups(1) as [pg]:
        before = held()
        arrays = [pg.empty(1 << 28, "u1") for _ in range(200)]
        assert held()[1] - before[1] >= 50
        del arrays
        assert (held() - before <= [0, 1]).all()
