"""Collectives on CUDA tensors, written by a slow side stream."""

import datetime
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import aiocomm.torch

dist.init_process_group("aiocomm", timeout=datetime.timedelta(seconds=60))
RANK, SIZE = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device((-1 - RANK) % torch.cuda.device_count())
everyones = [torch.arange(4096.0).reshape(64, 64) * (rank + 1) for rank in range(SIZE)]


def late():
    """This rank's tensor, which is right only once the current stream has got past a long kernel."""
    given = everyones[RANK].cuda()
    tensor = torch.zeros_like(given)
    torch.cuda._sleep(50_000_000)
    return tensor.copy_(given)


def same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, check_device=False)


with torch.cuda.stream(torch.cuda.Stream()):
    dist.all_reduce(tensor := late())
    same(tensor, sum(everyones))
    dist.all_reduce(tensor := late().t())
    same(tensor, sum(everyones).t())
    dist.all_reduce(tensor := late(), async_op=True).block_current_stream()
    same(tensor, sum(everyones))
    doubled = dist.all_reduce(late(), async_op=True).get_future().then(lambda done: done.value()[0] * 2)
    same(doubled.wait(), 2 * sum(everyones))
    dist.all_gather(outputs := [torch.empty_like(tensor) for _ in range(SIZE)], late())
    same(outputs, everyones)
    dist.all_to_all(outputs := [torch.empty_like(tensor) for _ in range(SIZE)], [late()] * SIZE)
    same(outputs, everyones)
    rows = [1 + rank for rank in range(SIZE)]
    received = torch.empty((SIZE * rows[RANK], 64), device="cuda")
    dist.all_to_all_single(received, late()[: sum(rows)], [rows[RANK]] * SIZE, rows)
    same(received, torch.cat([each[: sum(rows)].split(rows)[RANK] for each in everyones]))
    sending = dist.isend(late(), (RANK + 1) % SIZE)
    dist.recv(tensor, (RANK - 1) % SIZE)
    sending.wait()
    same(tensor, everyones[RANK - 1])

model = DistributedDataParallel(torch.nn.Linear(4, 4).cuda())
loss = model(torch.ones(4).cuda()).sum()
dist.barrier()
if RANK == 1:
    os.kill(os.getpid(), signal.SIGKILL)
with pytest.raises(RuntimeError, match="rank 1"):
    loss.backward()
with pytest.raises(aiocomm.PeerLostError):
    dist.barrier()
print("all tensors agree")
