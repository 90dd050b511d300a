import asyncio
import collections
import contextlib
import gc
import os
import shutil
import signal

import pytest
import pytest_asyncio

from aiocomm._engine import progress
from aiocomm._engine.transport.tcp import TcpSender
from aiocomm.testing import local_groups
from tests.helpers import pretend_hosts

# The tests start thousands of processes, and each would compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Tests send SIGINT, which a shell's background job and all its children would ignore.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    if shutil.which("nvidia-smi") is None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest_asyncio.fixture(autouse=True)
async def stray_loop_errors():
    """Fails the test if anything reached the loop's exception handler and is still in this list."""
    caught = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: caught.append(context))
    yield caught
    gc.collect(1)
    assert not caught


@pytest.fixture
def only_the_loop_drives(monkeypatch):
    """For tests that act in mid-transfer. On a busy machine the progress thread could finish it first."""
    monkeypatch.setattr(progress, "STANDBY_SECONDS", 3600)


@pytest.fixture
def on_hosts(monkeypatch):
    """Like `local_groups`, with as many ranks on each host as its letter has: `on_hosts("aab")`."""

    @contextlib.asynccontextmanager
    async def groups_on(hosts):
        pretend_hosts(monkeypatch, hosts)
        async with local_groups(len(hosts), timeout=30) as groups:
            yield groups

    return groups_on


@pytest.fixture
def crossings(monkeypatch):
    """The payload bytes that have gone between hosts, by sender and receiver."""
    counts, put = collections.Counter(), TcpSender.put

    def counting(link, data, *rest):
        if taken := put(link, data, *rest):
            counts[getattr(link.user, "rank", None), link.peer] += data.nbytes
        return taken

    monkeypatch.setattr(TcpSender, "put", counting)
    return counts
