"""Run as a script, this is one rank, on a host of its own."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import namespaces
from tests.torch_backend.test_backend import python


def test_ddp_with_compressed_gradients():
    def run(rank):
        job = {"MASTER_ADDR": network[0].ip, "MASTER_PORT": "29500", "AIOCOMM_TOKEN": "t" * 32}
        return python("-m", __name__, confine=network[rank].command, RANK=str(rank), WORLD_SIZE="2", **job)

    with namespaces.hosts(2) as network, ThreadPoolExecutor() as threads:
        assert all("the hooks agree" in output for output in threads.map(run, range(2)))


def main():
    import torch
    import torch.distributed as dist
    from torch import nn

    import aiocomm.torch

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(9, 101, sparse=True)
            self.loud, self.quiet = nn.Linear(101, 101), nn.Linear(101, 101)
            self.image = nn.Conv2d(5, 30, 3).to(memory_format=torch.channels_last)

        def forward(self, x):
            image = self.image(x[:, :80].reshape(-1, 5, 4, 4)).square().sum()
            x = x + self.words(torch.arange(len(x)))
            return 1e4 * self.loud(x).square().sum() + 1e-4 * self.quiet(x).square().sum() + image

    def gradients(hook, group=None):
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(original))
        if hook:
            model.register_comm_hook(group, hook)
        for _ in range(2):  # the buckets are rebuilt after the first
            model.zero_grad()
            model(x).backward()
        return [parameter.grad.to_dense() for parameter in model.parameters()]

    dist.init_process_group("aiocomm")
    torch.manual_seed(dist.get_rank())
    original, x = Model(), torch.randn(8, 101)
    exact = gradients(None)
    for compress, group in ("int8", None), ("bfloat16", dist.group.WORLD):
        rounded = gradients(aiocomm.torch.compression_hook(compress), group)
        errors = [float((a - b).norm() / b.norm()) for a, b in zip(rounded, exact, strict=True)]
        assert 1e-4 < max(errors) < 0.02, errors
        everyones = [None, None]
        dist.all_gather_object(everyones, rounded)
        assert all(map(torch.equal, *everyones))
    with pytest.raises(ValueError, match="compress must be"):
        aiocomm.torch.compression_hook("int4")
    with pytest.raises(TypeError, match="needs a process group of aiocomm's"):
        aiocomm.torch.compression_hook("int8")("a state", None)
    dist.destroy_process_group()
    print("the hooks agree")


if __name__ == "__main__":
    main()
