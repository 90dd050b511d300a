import pytest

from aiocomm.backends.cuda import nccl, transfers
from tests.cuda.machines import open_machine
from tests.cuda.simulation import simulated_cuda


@pytest.fixture
def gpus(request):
    """A simulated machine, as `@pytest.mark.hardware(...)` describes it."""
    options = {
        key: value for mark in request.node.iter_markers("hardware") for key, value in mark.kwargs.items()
    }
    with simulated_cuda(**options) as machine:
        yield machine
        assert not machine.leaks()


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def machine(request):
    """GPUs for ranks that are processes."""
    with open_machine(request.param) as opened:
        yield opened


@pytest.fixture
def small_buckets(monkeypatch):
    """So that arrays of a few hundred bytes cross every boundary."""
    monkeypatch.setattr(transfers, "BUCKET_BYTES", 256)
    monkeypatch.setattr(nccl, "GATHER_BYTES", 64)
