"""Arrays of other libraries, as a group's operations see them."""

import ctypes
import resource

import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from aiocomm.testing import local_groups, run_ranks
from tests.helpers import on_all, sample, total


class Unversioned:
    """An immutable array that exports itself as producers did before DLPack 1.0."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


class IgnoresTheVersion(Unversioned):
    def __dlpack__(self, **options):
        return self._array.__dlpack__()


class FromTheFuture(Unversioned):
    def __dlpack__(self, **options):
        capsule = self._array.__dlpack__(**options)
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        ctypes.c_uint32.from_address(pointer_of(capsule, b"dltensor_versioned")).value = 2
        return capsule


@pytest.mark.parametrize("producer", [Unversioned, IgnoresTheVersion])
async def test_an_unversioned_dlpack_export_is_read_but_never_written(producer):
    async def use(pg):
        x = producer(memory := sample(pg.rank))
        for write in (
            pg.allreduce,
            pg.recv,
            lambda x: pg.allreduce([x]),
            lambda x: pg.allreduce(memory, out=x),
        ):
            with pytest.raises(ValueError, match=r"read-only.*DLPack before 1\.0"):
                write(x)
        assert (await pg.allreduce(x, out=np.empty(8, "f4")) == total(2)).all()
        assert (memory == sample(pg.rank)).all()

    async with local_groups(2) as groups:
        await on_all(groups, use)


async def test_another_major_version_of_dlpack_is_refused():
    async with local_groups(1) as (pg,):
        with pytest.raises(ValueError, match=r"DLPack 2\."):
            pg.allgather(FromTheFuture(sample(0)))


@pytest.mark.parametrize("leaves", [2, 100])
async def test_a_jax_array_in_two_places_is_not_tied(leaves):
    def state(rank):
        fresh = jnp.arange(3.0)
        return [fresh + index if rank == 0 else fresh for index in range(leaves)]

    async def use(pg):
        copied, summed = await pg.broadcast(state(pg.rank)), await pg.allreduce(state(pg.rank))
        assert np.array_equal(copied, state(0))
        assert np.array_equal(summed, np.add(state(0), state(1)))

    async with local_groups(2) as groups:
        await on_all(groups, use)


async def test_equal_bytes_are_not_tied():
    async with local_groups(2) as (a, b):
        sent = a.send([b"ab"] * 2, 1)
        assert await b.recv([bytearray(2), bytearray(2)], 0) == [b"ab", b"ab"]
        await sent


async def receive_with_room_for_one_copy(pg):
    size = 200 << 20
    await pg.barrier()
    if pg.rank == 0:
        return await pg.broadcast_object(bytes(size)) and await pg.barrier()
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + size * 3 // 2, most))
    with pytest.raises(MemoryError, match="ran out of memory"):
        await pg.broadcast_object(None)
    return await pg.barrier()


async def test_running_out_of_memory_is_not_blamed_on_the_object():
    await run_ranks(receive_with_room_for_one_copy, 2)
