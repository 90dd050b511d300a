"""A small transformer trained in parallel must end with the parameters that one process gets.

The argument is the device. On "cuda" each rank has its own GPU, as far as they go.
"""

import datetime
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import aiocomm.torch

DEVICE = torch.device(sys.argv[1])
if DEVICE.type == "cuda":
    DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
WORDS, WIDTH, STEPS = 37, 16, 3

dist.init_process_group(
    "aiocomm",
    timeout=datetime.timedelta(seconds=90),
    device_id=DEVICE if DEVICE.type == "cuda" else None,
    pg_options=aiocomm.torch.Options(wait_on_stream="--wait-on-stream" in sys.argv),
)
RANK, SIZE = dist.get_rank(), dist.get_world_size()
if DEVICE.type == "cuda":
    torch.cuda.set_device(DEVICE)


def transformer(seed=0):
    torch.manual_seed(seed)
    layers = [nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS)).to(DEVICE)


def train(model, share):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for step in range(STEPS):
        text = torch.randint(WORDS, (2 * SIZE, 9), generator=torch.Generator().manual_seed(step))
        text = text[share].to(DEVICE)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def check(model):
    torch.testing.assert_close(train(model, slice(RANK, None, SIZE)), EXPECTED, rtol=1e-4, atol=1e-5)


def sharded(mesh):
    model = transformer()
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


EXPECTED = train(transformer(), slice(None))
# Each rank starts from other weights, which DDP must replace with rank 0's.
check(DistributedDataParallel(transformer(RANK), bucket_cap_mb=0.004))
hooked = DistributedDataParallel(transformer(RANK), find_unused_parameters=True, gradient_as_bucket_view=True)
hooked.register_comm_hook(None, allreduce_hook)
check(hooked)
check(sharded(init_device_mesh(DEVICE.type, (SIZE,))))
grid = init_device_mesh(DEVICE.type, (2, SIZE // 2), mesh_dim_names=("replicas", "shards"))
check(sharded(grid))

matrix = torch.arange(35.0, device=DEVICE).reshape(5, 7)
spread = distribute_tensor(matrix + RANK, grid, [Shard(0), Shard(1)])
torch.testing.assert_close((spread @ spread.T).full_tensor(), matrix @ matrix.T)
torch.testing.assert_close(spread.redistribute(grid, [Replicate(), Shard(0)]).full_tensor(), matrix)

dist.destroy_process_group()
print("all models agree")
