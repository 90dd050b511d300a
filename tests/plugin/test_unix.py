"""A separate package moves the data, and gets everything else from the group."""

import asyncio
import signal

import ml_dtypes
import numpy as np
import psutil
import pytest

import aiocomm
from aiocomm.testing import ArrayKind, check_conformance, local_groups, run_ranks, start_ranks
from tests.cuda.simulation import simulated_cuda
from tests.group.requests import serve
from tests.helpers import on_all, sample, total, until

pytestmark = pytest.mark.usefixtures("unix")


class WithBfloat16(ArrayKind):
    dtypes = ("f2", ml_dtypes.bfloat16, "f4")


async def conform(pg):
    await check_conformance(pg)


async def test_its_operations_are_counted():
    async with local_groups(2, backend="unix") as groups:
        await on_all(groups, lambda pg: pg.allreduce(sample(pg.rank, 10)))
        totals = groups[0].stats()["operations"]["allreduce"]
    assert (totals["count"], totals["bytes"]) == (1, 40)


async def test_conformance_in_real_processes():
    await run_ranks(conform, 2, backend="unix")


@pytest.mark.parametrize(("n", "kind", "seed"), [(1, None, 1), (3, None, 2), (4, WithBfloat16(), 3)])
async def test_conformance_on_one_loop(n, kind, seed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    async with local_groups(n, backend="unix", backend_options={"directory": str(folder)}) as groups:
        await on_all(groups, lambda pg: check_conformance(pg, kind, seed))
    assert not list(folder.iterdir())


async def test_scopes_fail_alone():
    async with local_groups(3, backend="unix") as groups:
        assert min(await on_all(groups, lambda pg: serve(pg, range(80), sizes=(8, 70_001)))) > 3


async def test_the_data_comes_from_the_plugin(unix, monkeypatch):
    send = unix.UnixPipe.send
    monkeypatch.setattr(unix.UnixPipe, "send", lambda pipe, data: send(pipe, data[::-1]))
    async with local_groups(2, backend="unix") as groups:
        _, received = await on_all(groups, lambda pg: pg.broadcast(bytearray(b"???" if pg.rank else b"abc")))
    assert received == b"cba"


async def test_options_arrive_typed(unix, monkeypatch):
    seen, connect = [], unix.UnixBackend.connect
    monkeypatch.setattr(unix.UnixBackend, "connect", lambda b, *to: seen.append(b.options) or connect(b, *to))
    wanted = unix.UnixBackend.Options(buffer_bytes=4096)
    for options in ({"buffer_bytes": 4096}, wanted):
        async with local_groups(2, backend=" Unix ", backend_options=options) as groups:
            results = await on_all(groups, lambda pg: pg.allreduce(sample(pg.rank, 50_000)))
        np.testing.assert_array_equal(results[0], total(2, 50_000))
    assert seen == [wanted] * 4


async def test_a_timeout_names_the_late_rank_and_runs_the_handlers():
    async with local_groups(3, backend="unix") as groups:
        handled = asyncio.Queue()
        for pg in groups:
            pg.on_error(handled.put)
        works = [pg.allreduce(sample(pg.rank), timeout=0.1) for pg in groups[:2]]
        for _ in groups:
            error = await handled.get()
            assert isinstance(error, aiocomm.CommTimeoutError)
            assert error.ranks == error.report.culprits == (2,)
            assert "allreduce #0 (float32[8], sum)" in str(error.report)
        assert [await work.outcome() for work in works] == [aiocomm.WorkResult.TIMEOUT] * 2

        await on_all(groups, lambda pg: pg.recover())
        for result in await on_all(groups, lambda pg: pg.allreduce(sample(pg.rank))):
            np.testing.assert_array_equal(result, total(3))


async def test_sizes_that_differ_are_a_mismatch():
    async with local_groups(3, backend="unix") as groups:
        for work in [pg.allreduce(sample(pg.rank, 9 if pg.rank == 1 else 600_000)) for pg in groups]:
            with pytest.raises(aiocomm.MismatchError) as caught:
                await work
            assert caught.value.ranks == (1,)


async def outlive(pg):
    await pg.allreduce(sample(pg.rank))
    if pg.rank == 1:
        asyncio.get_running_loop().call_later(0.01, signal.raise_signal, signal.SIGKILL)
    try:
        while True:
            await pg.allreduce(sample(pg.rank, 1 << 20))
    except aiocomm.PeerLostError as error:
        await pg.recover()
        return error.ranks, await pg.allreduce(sample(pg.rank))


async def test_a_death_is_blamed_on_the_dead_and_not_on_the_broken_pipes():
    async with start_ranks(outlive, 3, backend="unix") as ranks:
        for rank in (0, 2):
            culprits, result = await ranks[rank].result()
            assert culprits == (1,)
            np.testing.assert_array_equal(result, total(2))


async def test_a_failure_of_the_plugin_is_reported_everywhere(tmp_path):
    options = {"directory": str(tmp_path / "absent")}
    async with local_groups(2, backend="unix", backend_options=options) as groups:
        for work in [pg.allreduce(sample(pg.rank)) for pg in groups]:
            with pytest.raises(aiocomm.CommError, match="FileNotFoundError"):
                await work


async def test_a_receive_cancelled_midway_loses_nothing():
    message = sample(0, 8 << 20) + 1
    first, second = np.zeros_like(message), np.zeros_like(message)
    async with local_groups(2, backend="unix") as (sender, receiver):
        sending, receiving = sender.send(message, 1), receiver.recv(first, 0)
        while not first[0]:
            await asyncio.sleep(0)
        assert receiving.cancel()
        written = np.count_nonzero(first)
        await asyncio.gather(sending, receiver.recv(second, 0))
    assert np.count_nonzero(first) == written < first.size
    np.testing.assert_array_equal(second, message)


async def test_gpu_arrays_are_refused_at_the_call():
    with simulated_cuda() as gpus:
        async with local_groups(1, backend="unix") as (pg,):
            with pytest.raises(TypeError, match="UnixBackend moves only CPU arrays"):
                pg.allreduce(gpus.array(sample(0), 1))
            await pg.barrier()


async def test_closing_frees_the_pipes():
    async def once():
        async with local_groups(3, backend="unix") as groups:
            await on_all(groups, lambda pg: pg.allreduce(sample(pg.rank)))

    await once()
    before = psutil.Process().num_fds()
    await once()
    await until(lambda: psutil.Process().num_fds() <= before)
