import pytest

from aiocomm.errors import CommTimeoutError
from aiocomm.store import EtcdStore, StoreConnectionError
from tests.store.helpers import running_etcd, started


async def test_a_value_over_etcds_limit(etcd_port):
    async with EtcdStore("127.0.0.1", etcd_port, timeout=30) as store:
        for size in (1600_000, 4 << 20):
            with pytest.raises(ValueError, match="max-request-bytes"):
                await store.set("large", bytes(size))
        assert not await store.check(["large"])


async def test_no_etcd(unused_port):
    pytest.importorskip("aetcd")
    with pytest.raises(CommTimeoutError, match="no etcd answered"):
        await EtcdStore.connect("127.0.0.1", unused_port, timeout=0.1)


async def test_etcds_death_ends_a_wait(tmp_path):
    with running_etcd(tmp_path) as (process, port):
        async with await EtcdStore.connect("127.0.0.1", port, timeout=30) as store:
            reading = await started(store, store.get("a"))
            process.kill()
            with pytest.raises(StoreConnectionError):
                await reading


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"aiocomm\[etcd\]"):
        EtcdStore()
