"""The simulated GPU beneath real groups."""

import asyncio
import contextlib
import time

import numpy as np
import pytest

import aiocomm
from aiocomm.backends.cuda.link import CudaLink
from aiocomm.testing import local_groups

pytestmark = pytest.mark.parametrize(
    "devices",
    [
        pytest.param((1, 2, 3), id="three hosts", marks=pytest.mark.hardware(gpus_per_host=1)),
        pytest.param((1, 1, 1), id="one GPU"),
        pytest.param((1, 2, 2), id="mixed"),
    ],
)


async def test_recovery_after_a_timeout_rebuilds_and_leaks_nothing(gpus, devices):
    async with local_groups(3) as groups:
        for generation in range(2):
            arrays = [gpus.array(np.arange(5.0) * (rank + 1), device) for rank, device in enumerate(devices)]
            await asyncio.gather(*(pg.allreduce(x) for pg, x in zip(groups, arrays, strict=True)))
            assert list(arrays[2].get()) == [0, 6, 12, 18, 24]
            stuck = [groups[rank].allreduce(arrays[rank], timeout=0.02) for rank in (0, 1)]
            for error in await asyncio.gather(*stuck, return_exceptions=True):
                assert isinstance(error, aiocomm.CommTimeoutError) and error.ranks == (2,)
            await asyncio.gather(*(pg.recover() for pg in groups))
            assert groups[0].generation == generation + 1 and not gpus.leaks()
        totals = groups[0].stats()["operations"]["allreduce"]
        assert (totals["count"], totals["bytes"]) == (2, 80)


async def test_a_frozen_loop_is_freed_at_the_deadline(gpus, devices):
    async with local_groups(2) as groups:
        arrays = [gpus.array(np.ones(2), device) for device in devices[:2]]
        await asyncio.gather(*(pg.allreduce(x) for pg, x in zip(groups, arrays, strict=True)))
        work = groups[0].allreduce(arrays[0], timeout=0.02)
        with contextlib.suppress(RuntimeError):  # IPC launches nothing until the peer has come
            work.block_current_stream()
        arrays[0].get()
        with pytest.raises(aiocomm.CommTimeoutError) as caught:
            await work
        assert caught.value.ranks == (1,) and caught.value.work is work


async def test_polling_a_receive_loses_no_message(gpus, devices):
    async with local_groups(2) as (sender, receiver):

        async def send():
            for index in range(20):
                await sender.send(gpus.array(np.arange(3) + index, devices[0]), 1)

        sending, x = asyncio.create_task(send()), gpus.array(np.zeros(3, int), devices[1])
        received, turns = [], 0
        while len(received) < 20:
            work, turns = receiver.recv(x), (turns + 1) % 9
            for _ in range(turns):
                await asyncio.sleep(0)
            if turns == 8:
                await asyncio.wait([work])
            if not work.cancel():
                received.append(int((await work).get()[2]))
        await sending
        assert received == list(range(2, 22))


async def test_an_object_whose_only_gpu_array_is_empty(gpus, devices):
    async with local_groups(2) as (first, second):
        gpus.cupy.cuda.Device(devices[0]).use()
        sent = [gpus.array(np.zeros((0, 3)), devices[1])]
        [received], _ = await asyncio.gather(first.recv_object(1), second.send_object(sent, 0))
        assert received.shape == (0, 3) and received.device.id == devices[0]


async def test_a_message_slower_than_the_polling_still_arrives(gpus, devices, monkeypatch):
    run = CudaLink.run
    monkeypatch.setattr(CudaLink, "run", lambda *arguments: (time.sleep(0.01), run(*arguments), None)[2])
    async with local_groups(2) as (sender, receiver), asyncio.timeout(10):
        send = sender.send(gpus.array(np.arange(3), devices[0]), 1)
        x = gpus.array(np.zeros(3, int), devices[1])
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(receiver.recv(x), 0.002)
                break
        await send
        assert list(x.get()) == [0, 1, 2]
