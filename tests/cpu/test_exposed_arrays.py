"""Ordinary arrays that a peer on the same host reads through the kernel."""

import asyncio
import contextlib
import ctypes
import errno
import mmap
import platform
import socket

import numpy as np
import pytest

from aiocomm import AbortedError, PeerLostError
from aiocomm.arrays.view import host_address
from aiocomm.backends.cpu.shm import direct, sender
from aiocomm.testing import local_groups, start_ranks
from tests.helpers import on_all, sample, until

COUNT = 900_001


def expose_whatever_the_pages(assign=setattr):
    """Gives a list that grows by the size of each read."""
    sizes, read = [], direct.PeerMemory.read

    def counted(self, address, target):
        sizes.extend([len(target)] if len(target) else [])
        return read(self, address, target)

    assign(sender, "on_huge_pages", lambda address, nbytes: True)
    assign(direct.PeerMemory, "read", counted)
    return sizes


@contextlib.contextmanager
def own_memory(mark, expected):
    near, far = socket.socketpair()
    with near, far:
        yield direct.PeerMemory(near, host_address(mark), expected)


@pytest.fixture
def reads(monkeypatch):
    with own_memory(mark := np.array([7]), mark.item()) as memory:
        if not memory.is_readable():
            pytest.skip("process_vm_readv is forbidden here")
    return expose_whatever_the_pages(monkeypatch.setattr)


async def pass_round(pg, x, out):
    size = pg.world_size
    await asyncio.gather(pg.send(x, (pg.rank + 1) % size), pg.recv(out, (pg.rank - 1) % size))
    return out


async def move_everything(pg):
    """The last rank's results are strided."""
    rank, size = pg.rank, pg.world_size

    def blank(*shape):
        return np.zeros((*shape, 2), "f4")[..., 0] if rank == size - 1 else np.zeros(shape, "f4")

    inputs = np.stack([sample(each, size * COUNT).reshape(size, COUNT) for each in range(size)])
    x = inputs[rank]
    assert np.array_equal(await pg.alltoall(x, out=blank(size, COUNT)), inputs[:, rank])
    assert np.array_equal(await pg.allgather(x[0], out=blank(size, COUNT)), inputs[:, 0])
    assert np.array_equal(await pg.broadcast(blank(COUNT) if rank else x[1]), inputs[0, 1])
    assert np.array_equal(await pg.scatter(blank(COUNT), x), inputs[0, rank])
    assert np.array_equal(await pass_round(pg, x, blank(size, COUNT)), inputs[rank - 1])


@pytest.mark.parametrize("size", [2, 3])
async def test_results_are_the_same_once_peers_read_directly(size, reads):
    async with local_groups(size) as groups:
        for _ in range(2):
            await on_all(groups, move_everything)
    assert sum(reads) > 4 * COUNT * size * size


async def test_where_reading_is_forbidden_the_ring_carries_everything(reads, monkeypatch):
    def forbidden(*arguments):
        ctypes.set_errno(errno.EPERM)
        return -1

    monkeypatch.setattr(direct, "_read", forbidden)
    async with local_groups(2) as groups:
        for _ in range(2):
            await on_all(groups, move_everything)
    assert not reads


@pytest.mark.parametrize("op", ["broadcast", "message"])
async def test_an_array_that_changes_after_an_abort_is_never_a_result(op, reads):
    async with local_groups(2) as (owner, reader):
        await on_all([owner, reader], move_everything)
        x, out = sample(0, 200_000), np.zeros(200_000, "f4")
        reads.clear()
        if op == "broadcast":
            giving, taking = owner.broadcast(x), lambda: reader.broadcast(out)
        else:
            giving, receive = owner.send(x, 1), reader.recv(out)
            owner._generation.engine.mailbox.wake()  # it hears that the message is wanted
            taking = lambda: receive  # noqa: E731
        owner._generation.engine.halt()  # what a failure does first, before any notice can arrive
        x[:] = -1
        work = taking()
        await until(lambda: reads)
        owner.abort()
        results = await asyncio.gather(giving, work, return_exceptions=True)
        assert [type(result) for result in results] == [AbortedError] * 2


async def test_a_receive_cancelled_midway_is_left_alone_and_loses_nothing(reads):
    async with local_groups(2) as (first, second):
        await on_all([first, second], move_everything)
        reads.clear()
        sends = [first.send(sample(n, 20 * COUNT), 1) for n in range(2)]
        abandoned = np.zeros(20 * COUNT, "f4")
        interrupted = second.recv(abandoned)
        while not reads:
            await asyncio.sleep(0)
        assert interrupted.cancel()
        abandoned[:] = -1
        for n in range(2):
            assert np.array_equal(await second.recv(np.zeros_like(abandoned)), sample(n, 20 * COUNT))
        await asyncio.gather(*sends)
        assert (abandoned == -1).all()


async def swap_for_ever(pg):
    expose_whatever_the_pages()
    await move_everything(pg)
    await pg.store.set(f"running {pg.rank}", b"")
    x, expected = (sample(rank, 4 * COUNT) for rank in (pg.rank, 1 - pg.rank))
    with pytest.raises(PeerLostError) as caught:
        while True:
            assert np.array_equal((await pg.allgather(x))[1 - pg.rank], expected)
    return caught.value.ranks


async def test_a_rank_that_dies_while_it_is_being_read_is_named():
    async with start_ranks(swap_for_ever, 2) as ranks:
        await ranks.store.wait(["running 0", "running 1"])
        ranks[1].kill()
        assert await ranks[0].result() == (1,)


def test_a_read_fails_if_the_memory_is_gone_or_is_another_process(reads):
    mark, data, out = np.array([7]), np.arange(9, dtype="u1"), np.zeros(9, "u1")
    with own_memory(mark, 7) as memory:
        assert memory.read(host_address(data), out) and out.tolist() == data.tolist()
        assert not memory.read(8, out)
        mark[0] = 8
        assert not memory.read(host_address(data), out)


@pytest.mark.parametrize("advice", [mmap.MADV_HUGEPAGE, mmap.MADV_NOHUGEPAGE])
def test_huge_pages_are_recognised(advice):
    if tuple(map(int, platform.release().split(".")[:2])) < (6, 7):
        pytest.skip("this kernel cannot be asked")

    def huge_bytes():
        with open("/proc/self/smaps_rollup") as lines:
            return next(int(line.split()[1]) << 10 for line in lines if line.startswith("AnonHugePages"))

    memory = mmap.mmap(-1, 16 << 20, mmap.MAP_PRIVATE)
    memory.madvise(advice)
    data, before = np.frombuffer(memory, "u1"), huge_bytes()
    data[:] = 1
    share = (huge_bytes() - before) / data.nbytes
    if 0.2 < share < 0.8:
        pytest.skip("the kernel gave a mixture of pages")
    assert direct.on_huge_pages.__wrapped__(host_address(data), data.nbytes) == (share > 0.5)
