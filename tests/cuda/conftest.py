import pytest

from aiocomm.backends.cuda import nccl, transfers
from tests.cuda.simulation import simulated_cuda


@pytest.fixture
def gpus():
    with simulated_cuda() as machine:
        yield machine
    assert not machine.leaks()


@pytest.fixture
def small_buckets(monkeypatch):
    """So that arrays of a few hundred bytes cross every boundary."""
    monkeypatch.setattr(transfers, "BUCKET_BYTES", 256)
    monkeypatch.setattr(nccl, "GATHER_BYTES", 64)
