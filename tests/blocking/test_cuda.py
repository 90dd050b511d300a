"""On the simulated GPU, whose current streams are per thread as the real ones are."""

import concurrent.futures

import numpy as np
import pytest

from tests.cuda.simulation import simulated_cuda


@pytest.fixture
def gpus():
    with simulated_cuda() as machine:
        yield machine


@pytest.mark.parametrize("devices", [(1, 2), (1, 1)], ids=["nccl", "ipc"])
def test_an_operation_follows_the_callers_stream(gpus, join, devices):
    a, b = join(2)
    late, prompt = (gpus.array(np.arange(4.0), device) for device in devices)
    for future in [
        a.allreduce(late),
        b.allreduce(prompt),
    ]:  # connecting would take long enough to hide a fault
        future.result(30)
    with gpus.stream(1) as stream:
        release = stream.hold()
        stream.launch(lambda: late.host.fill(10))
        futures = [a.allreduce(late)]
    futures.append(b.allreduce(prompt))
    assert not concurrent.futures.wait(futures, 0.05).done
    release()
    assert list(futures[1].result(30).host) == [10, 12, 14, 16]


def test_the_callers_stream_can_follow_an_operation(gpus, join):
    a, b = join(2)
    ours, theirs = (gpus.array(np.arange(4.0), device) for device in (1, 2))
    seen = []
    for future in [a.allreduce(gpus.array(np.ones(4), 1)), b.allreduce(gpus.array(np.ones(4), 2))]:
        future.result(30)  # loading the kernels would wait for the stream that is held
    with gpus.stream(2) as slow:
        release = slow.hold()
        b.allreduce(theirs)
    with gpus.stream(1) as stream:
        a.allreduce(ours).block_current_stream()
        stream.launch(lambda: seen.extend(ours.host))
    release()
    stream.synchronize()
    assert seen == [0, 2, 4, 6]
