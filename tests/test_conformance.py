"""The conformance suite over every backend and library."""

import ml_dtypes
import numpy as np
import pytest
import uvloop

from aiocomm._group.process_group import lifecycle_of
from aiocomm.testing import ArrayKind, check_conformance, local_groups, run_ranks
from tests.helpers import on_all, pretend_hosts

SIZES = [1, 2, 3, 4, 7]


class NumPy(ArrayKind):
    dtypes = (*ArrayKind.dtypes, ml_dtypes.bfloat16)


class Shared(ArrayKind):
    layouts = ("contiguous", "contiguous", "strided")

    def __init__(self, pg):
        self.pg = pg

    def array(self, values):
        array = self.pg.empty(values.shape, values.dtype)
        array[...] = values
        return array


class Torch(ArrayKind):
    dtypes = ("?", "i1", "u1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", ml_dtypes.bfloat16)
    layouts = ("contiguous", "strided", "transposed")

    def __init__(self, device="cpu"):
        self.device = device

    def array(self, values):
        import torch

        if values.dtype == ml_dtypes.bfloat16:
            return torch.tensor(values.astype("f4"), device=self.device).bfloat16()
        return torch.tensor(values, device=self.device)

    def read(self, array):
        import torch

        if array.dtype == torch.bfloat16:
            return array.float().cpu().numpy().astype(ml_dtypes.bfloat16)
        return array.cpu().numpy()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("backend", ["auto", "tcp"])
async def test_cpu(backend, size):
    async with local_groups(size, backend=backend) as groups:
        await on_all(groups, lambda pg: check_conformance(pg, NumPy(), seed=size + len(backend)))


@pytest.mark.parametrize("hosts", ["ab", "aab", "abab", "aabbcc", "abaabca"])
async def test_shared_memory_and_tcp_mixed(hosts, monkeypatch):
    pretend_hosts(monkeypatch, hosts)
    async with local_groups(len(hosts)) as groups:
        await on_all(groups, lambda pg: check_conformance(pg, NumPy(), seed=20 + len(hosts)))
        links = [
            link
            for pg in groups
            for link in lifecycle_of(pg).communicator.engine.p2p.channel.senders.values()
        ]
        assert {type(link).__name__ for link in links} == {"ShmSender", "TcpSender"}


@pytest.mark.parametrize("size", [2, 3, 4])
async def test_shared_arrays(size):
    async with local_groups(size) as groups:
        await on_all(groups, lambda pg: check_conformance(pg, Shared(pg), seed=30 + size))


@pytest.mark.parametrize("size", [2, 3])
async def test_torch(size):
    async with local_groups(size) as groups:
        await on_all(groups, lambda pg: check_conformance(pg, Torch(), seed=40 + size))


def test_on_uvloop():
    async def main():
        async with local_groups(3) as groups:
            await on_all(groups, lambda pg: check_conformance(pg, seed=60))

    uvloop.run(main())


async def conform(pg, library, seed):
    kind = Shared(pg) if library == "shared" else NumPy()
    await check_conformance(pg, kind, seed)
    return pg.rank


@pytest.mark.parametrize(
    ("size", "backend", "library"),
    [(2, "auto", "numpy"), (2, "auto", "shared"), (2, "tcp", "numpy"), (4, "auto", "shared")],
)
async def test_real_processes(size, backend, library):
    assert await run_ranks(conform, size, library, 70 + size, backend=backend) == list(range(size))


async def test_the_suite_notices_a_wrong_element():
    class Flipping(ArrayKind):
        dtypes = ("i4",)

        def read(self, array):
            return np.flip(array)

    async with local_groups(1) as [pg]:
        with pytest.raises(AssertionError, match="differs at"):
            await check_conformance(pg, Flipping())
