"""Results that are allocated after the call go to the caller's GPU and stream, and never to GPU 0."""

import asyncio
import concurrent.futures
import sys
import types

import numpy as np
import pytest

from aiocomm import blocking
from aiocomm._arrays import Place, device
from aiocomm._store import MemoryStore
from tests.cuda.ranks import on_own_loops
from tests.cuda.simulation.tensors import cuda_tensors


def on_blocking_ranks(gpus, devices, function):
    store = MemoryStore()

    def run(rank):
        gpus.cupy.cuda.Device(devices[rank]).use()
        with blocking.init_process_group(store=store, rank=rank, world_size=len(devices), timeout=30) as pg:
            return function(pg, devices[rank])

    with concurrent.futures.ThreadPoolExecutor() as threads:
        return list(threads.map(run, range(len(devices))))


def test_blocking_callers_get_objects_on_the_gpu_that_their_thread_chose(gpus):
    def main(pg, gpu):
        got = pg.broadcast_object({"w": gpus.array([1, 2], gpu)} if pg.rank == 0 else None).result()["w"]
        return got.device.id, got.tolist()

    assert on_blocking_ranks(gpus, [3, 5, 7], main) == [(3, [1, 2]), (5, [1, 2]), (7, [1, 2])]
    assert not gpus.gpus[0].started


def test_tensors_and_cupy_arrays_arrive_together_on_a_gpu_that_the_loop_never_chose(gpus):
    def main(pg, gpu):
        sent = [tensor([1.0, 2.0 + pg.rank], gpu), gpus.array([3, 4], gpu), tensor(np.ones(0), gpu)]
        ours, theirs, empty = pg.allgather_object(sent).result()[1]
        rows = pg.allgatherv(tensor([7] * (pg.rank + 1), gpu)).result()[1]
        assert ours.get_device() == theirs.device.id == empty.get_device() == rows.get_device() == gpu
        return ours.host.tolist(), theirs.tolist(), rows.host.tolist()

    with cuda_tensors(gpus) as tensor:
        assert on_blocking_ranks(gpus, [2, 4], main) == [([1, 3], [3, 4], [7, 7])] * 2
    assert not gpus.gpus[0].started


@pytest.mark.parametrize("call", ["recv_object", "broadcast_object", "allgather_object", "allgatherv"])
def test_a_result_that_is_dropped_outlives_the_kernels_on_the_callers_stream(gpus, call):
    async def main(pg, gpu):
        x, stream, seen = gpus.array(np.arange(8.0), gpu), gpus.stream(gpu), []
        with stream:
            if call == "recv_object":
                works = [pg.recv_object(1 - pg.rank), pg.send_object(x, 1 - pg.rank)]
            else:
                works = [getattr(pg, call)(x)]
        result = (await asyncio.gather(*works))[0]
        result = result[1] if isinstance(result, list) else result
        pointer, release = result.data.ptr, stream.hold()
        stream.launch(lambda: seen.extend(gpus.memory(pointer, 64).view("f8")))
        del result, works
        await pg.barrier()
        await asyncio.sleep(0)
        gpus.run()
        release()
        return seen

    assert on_own_loops(gpus, [1, 2], main) == [list(range(8))] * 2


def test_a_jax_result_is_safe_from_cupys_pool(gpus, monkeypatch):
    """XLA lets go of borrowed memory as soon as its last use has been enqueued."""
    xla = gpus.stream(1)

    class Array:
        def __init__(self, memory, ready=None):
            self.memory, self.dtype, self.ready = memory, memory.dtype, ready

        def read_into(self, target):
            pointer = self.memory.data.ptr
            xla.launch(lambda: np.copyto(target, gpus.memory(pointer, target.nbytes).view(target.dtype)))

        def __dlpack__(self, stream):
            gpus.stream_at(stream).wait(self.ready)

    def device_put(array, may_alias):
        if may_alias:
            return array
        array.read_into((copy := gpus.array(np.zeros(4), 1)).host)
        kept.append(copy)  # XLA frees its own memory in its own stream's order
        return Array(copy, xla.record())

    kept, seen = [], np.zeros(4)
    jax = types.SimpleNamespace(dlpack=types.SimpleNamespace(from_dlpack=Array), device_put=device_put)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    view = device.allocate((4,), np.dtype("f8"), Place(1))
    gpus.run()
    view.owner.host[:] = [1, 2, 3, 4]
    release = xla.hold()
    device.to_jax(jax, view.owner, np.dtype("f8"), view.stream).read_into(seen)
    del view
    gpus.run()
    release()
    assert list(seen) == [1, 2, 3, 4]


def test_an_array_of_another_library_names_its_own_stream(gpus):
    async def main(pg, gpu):
        x, stream = gpus.array(np.zeros(3), gpu), gpus.stream(gpu)
        release = stream.hold()
        stream.launch(lambda: x.host.fill(pg.rank + 1))
        interface = {**x.__cuda_array_interface__, "stream": stream.ptr}
        work = pg.allreduce(types.SimpleNamespace(__cuda_array_interface__=interface))
        await pg.barrier(tag="issued")
        release()
        await work
        return x.tolist()

    assert on_own_loops(gpus, [1, 2], main, choose=False) == [[3, 3, 3]] * 2
