"""GPU arrays at both ends, on simulated GPUs."""

import asyncio

import numpy as np
import pytest
import torch

from aiocomm import Publisher, Subscriber
from tests.cuda.simulation import simulated_cuda
from tests.cuda.simulation.tensors import cuda_tensors
from tests.publishing.helpers import assert_equal, blank, connected, sync, train, weights


@pytest.fixture
def gpus():
    with simulated_cuda() as machine:
        yield machine
        assert not machine.leaks()
        assert not machine.gpus[0].started


def read(gpus, tree):
    gpus.run()
    return {name: array.host for name, array in tree.items()}


@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize("retain", [True, False])
async def test_weights_go_from_gpu_to_gpu_in_place(gpus, library, retain):
    values = weights(size=204_800) | {"empty": np.empty(0, "u1")}
    with cuda_tensors(gpus) as tensor:
        make = tensor if library == "torch" else gpus.array
        into = {name: make(array, 2) for name, array in blank(values).items()}
        into["matrix"] = make(np.zeros_like(values["matrix"].T, order="C"), 2).T
        async with connected(retain=retain) as (publisher, subscriber, proxy):
            for step in range(2):
                proxy.news()
                train(values, step)
                sent = {name: make(array, 1) for name, array in values.items()}
                sent["matrix"] = make(values["matrix"].T.copy(), 1).T
                await sync(publisher, subscriber, sent.items() if library == "torch" else sent, into)
                assert_equal(read(gpus, into), values)
            assert (proxy.news() < 20_000) == retain


async def test_new_arrays_are_on_the_subscribers_gpu_and_into_may_be_on_the_host(gpus):
    values = weights(size=204_800)
    with cuda_tensors(gpus) as tensor:
        async with (
            Publisher() as publisher,
            Subscriber(publisher.address, device=3) as on_gpu,
            Subscriber(publisher.address) as on_host,
        ):
            for step in range(2):
                train(values, step)
                await publisher.publish({name: tensor(array, 1) for name, array in values.items()}, wait=0)
                received = await on_gpu.receive()
                assert {x.device for x in received.values()} == {torch.device("cuda", 3)}
                assert_equal(read(gpus, received), values)
                assert_equal(await on_host.receive(into=blank(values)), values)


async def test_copies_follow_the_work_on_the_callers_streams(gpus):
    sent, into = gpus.array(np.zeros(100), 1), gpus.array(np.zeros(100), 1)
    gpus.cupy.cuda.Device(1).use()
    async with connected() as (publisher, subscriber, _):
        for call, array, value in (publisher.publish, sent, 5), (subscriber.receive, into, -1):
            with gpus.stream(1) as stream:
                release = stream.hold()
                array.fill(value)
                task = asyncio.create_task(call(array, 0) if array is sent else call(array))
                assert not (await asyncio.wait([task], timeout=0.2))[0]
            release()
            await task
    gpus.run()
    assert into.host.tolist() == [5] * 100
