import socket

import pytest

from aiocomm._store import TCPStore
from tests.store.helpers import running_etcd


@pytest.fixture(autouse=True)
def no_ambient_trust(monkeypatch):
    monkeypatch.delenv("AIOCOMM_TOKEN", raising=False)
    monkeypatch.delenv("AIOCOMM_TRUSTED_NETWORK", raising=False)


@pytest.fixture
async def host():
    async with await TCPStore.serve(timeout=30) as store:
        yield store


@pytest.fixture
def unused_port():
    """Refuses connections. It stays bound, so only a listener of ours that asks for it gets it."""
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]


@pytest.fixture(scope="session")
def etcd_port(tmp_path_factory):
    with running_etcd(tmp_path_factory.mktemp("etcd")) as (_, port):
        yield port
