"""Real FSDP2 on CPU tensors, whose works behave as those of CUDA tensors that are still under way."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import aiocomm.torch
from aiocomm.torch import overlap, process_group

dist.init_process_group("aiocomm")
issued, checked, unchecked, failing = [], [], [], set()


class AsOnGpu(process_group.Work):
    def __init__(self, parts, steps, outputs, device, *rest):
        super().__init__(parts, steps, outputs, torch.device("cuda"), *rest)
        self.number = len(issued)
        issued.append(self.number)
        unchecked.append(len(issued) - len(checked))

    def block_current_stream(self):
        for part in self._parts:
            part.result()

    def _arrived(self):
        return False

    def _error(self):
        checked.append(self.number)
        return aiocomm.CommError("it failed on the GPU") if self.number in failing else super()._error()


class Recomputed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


def sharded(kind):
    model = kind(*(nn.Linear(4, 4) for _ in range(8)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


mesh, x = init_device_mesh("cpu", (dist.get_world_size(),)), torch.ones(2, 4)
process_group.Work = AsOnGpu
process_group.has_succeeded = lambda part: False  # no kernel ends inside its call

for model in (sharded(nn.Sequential), sharded(Recomputed)):
    hooks = len(model._forward_hooks)
    for _ in range(2):
        unchecked.clear()
        loss = model(x).sum()
        assert checked == issued and max(unchecked) == overlap.RUN_AHEAD + 1, unchecked
        unchecked.clear()
        loss.backward()
        assert checked == issued and max(unchecked) == overlap.RUN_AHEAD + 1, unchecked
    assert len(model._forward_hooks) == hooks


def users_own(*_):
    dist.all_reduce(torch.ones(1))
    assert checked[-1] == issued[-1]


model = sharded(nn.Sequential)
model[3].register_forward_hook(users_own)
model[3].register_full_backward_hook(users_own)
model(x).sum().backward()
model[0].unshard()
assert sorted(checked) == issued

# The last collective of each pass, which no later one could report
failing.add(len(issued) + 7)
with pytest.raises(aiocomm.CommError, match="it failed"):
    sharded(nn.Sequential)(x)
loss = sharded(nn.Sequential)(x).sum()
failing.add(len(issued) + 15)
with pytest.raises(aiocomm.CommError, match="it failed"):
    loss.backward()
assert failing <= set(checked) and max(failing) == issued[-1]

dist.destroy_process_group()
print("no pass ended unchecked")
