"""The torch backend's classes on simulated CUDA tensors."""

import threading

import numpy as np
import pytest
import torch

import aiocomm.torch
from aiocomm.torch.process_group import ProcessGroup
from tests.cuda.simulation.tensors import cuda_tensors
from tests.cuda.test_placement import on_blocking_ranks


def test_all_to_all_single_with_splits_is_one_launch_into_the_callers_buffer(gpus):
    def main(pg, gpu):
        group = ProcessGroup(pg, None, aiocomm.torch.Options())
        for scale in (1, 3):
            given, wanted = ([scale * (a + 2 * b) for a, b in pairs] for pairs in rows_of(pg.rank))
            source = tensor(np.repeat(np.arange(3) + 10 * pg.rank, given), gpu)
            output = tensor(np.zeros(sum(wanted), int), gpu)
            group.all_to_all_single(output, source, wanted, given).wait()
            assert output.host.tolist() == np.repeat(10 * np.arange(3) + pg.rank, wanted).tolist()
        (communicator,) = (each for each in gpus.communicators if each.gpu.index == gpu)
        _connecting, _first, second = communicator.launches
        assert min(pointer for _, pointer, _ in second.receives) == output.data_ptr()
        assert min(pointer for _, pointer, _ in second.sends) == source.data_ptr()

    def rows_of(rank):
        return [(rank, peer) for peer in range(3)], [(peer, rank) for peer in range(3)]

    with cuda_tensors(gpus) as tensor:
        on_blocking_ranks(gpus, [1, 2, 3], main)


def test_fsdp2s_wait_returns_before_the_peers_come_and_its_pass_raises_if_they_never_do(gpus):
    as_fsdp2 = {"__name__": "torch.distributed.fsdp._fully_shard._fsdp_collectives"}
    exec("def wait(work): work.wait()", as_fsdp2)
    ran_ahead = threading.Event()

    def main(pg, gpu):
        group = ProcessGroup(pg, None, aiocomm.torch.Options())
        x = tensor([1.0], gpu)
        group.allreduce([x]).wait()
        if pg.rank == 1:
            ran_ahead.wait(30)
            return pg.abort("on purpose")

        def gather_parameters(*_):
            with gpus.stream(gpu) as stream:
                as_fsdp2["wait"](group.allreduce([x]))
            gpus.run()
            assert stream.busy
            ran_ahead.set()

        model = torch.nn.Identity()
        model.register_forward_pre_hook(gather_parameters)
        with pytest.raises(aiocomm.AbortedError, match="on purpose"):
            model(0)

    with cuda_tensors(gpus) as tensor:
        on_blocking_ranks(gpus, [1, 2], main)
