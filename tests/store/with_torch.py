"""Tests beside torch. test_torch.py runs them in a network namespace of their own."""

import asyncio
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from aiocomm._errors import RendezvousError
from aiocomm._store import PrefixStore, StoreConnectionError, TCPStore
from tests.store.helpers import server_process, started
from tests.store.test_conformance import *  # noqa: F403

PATIENCE = timedelta(seconds=30)


def torch_server(**options):
    return dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=PATIENCE, **options)


@pytest.fixture(params=["libuv", "legacy"])
async def store(request):
    if request.param == "legacy" and "queue" in request.node.name:
        pytest.skip("torch's legacy server has no queues")
    server = torch_server(use_libuv=request.param == "libuv")
    async with await TCPStore.connect("127.0.0.1", server.port, timeout=30) as store:
        yield store


@pytest.fixture(scope="module")
def our_port():
    # Some of torch's calls keep the GIL, so the server cannot be in this process.
    with server_process() as (_, port):
        yield port


@pytest.fixture
def theirs(our_port):
    return dist.TCPStore("127.0.0.1", our_port, timeout=PATIENCE)


async def test_adding_to_text_is_refused_and_harmless(store):
    await store.set("n", "text")
    with pytest.raises(StoreConnectionError, match="torch's server also hangs up"):
        await store.add("n", 1)


async def test_a_token_is_never_dropped_silently(store):
    with pytest.raises(RendezvousError, match="has no token"):
        await TCPStore.connect("127.0.0.1", store.port, token="secret")
    async with await TCPStore.connect(
        "127.0.0.1", store.port, token="secret", allow_tokenless=True
    ) as client:
        reading = await started(client, client.get("a"))
        await store.set("a", "1")
        assert (await reading, client.authenticated) == (b"1", False)


async def test_we_count_among_a_torch_hosts_workers(unused_port):
    hosting = asyncio.create_task(
        asyncio.to_thread(dist.TCPStore, "127.0.0.1", unused_port, 2, True, PATIENCE)
    )
    async with await TCPStore.connect("127.0.0.1", unused_port) as store:
        await started(store, hosting)
        await store.count_as_worker()
        (await hosting).set("a", "from torch")
        assert await store.get("a") == b"from torch"
        assert await store.list_keys() == ["a"]


async def test_barriers_meet_torchs(store, our_port):
    for port in (store.port, our_port):
        theirs, name = dist.TCPStore("127.0.0.1", port, timeout=PATIENCE), f"barrier{store.port}"
        async with await TCPStore.connect("127.0.0.1", port) as ours:
            for mine, other in [(ours, theirs), (PrefixStore("p", ours), dist.PrefixStore("p", theirs))]:
                early = await started(ours, asyncio.to_thread(other.barrier, name, 2))
                await asyncio.gather(mine.barrier(name, 2), early)


def test_torchs_own_check_of_a_store(theirs):
    torch._C._distributed_c10d._test_python_store(dist.PrefixStore("own", theirs))
    assert theirs.check(["own/key"])


def test_torchs_client_on_our_server(theirs):
    before = theirs.num_keys()
    theirs.multi_set(["x", "y"], ["1", ""])
    theirs.append("y", "z" * (8 << 20))
    theirs.append("y", "!")
    assert theirs.multi_get(["y", "x"]) == [b"z" * (8 << 20) + b"!", b"1"]
    assert theirs.add("x", -3) == -2
    assert [theirs.compare_set("c", old, "new") for old in ("no", "", "no")] == [b"no", b"new", b"new"]
    assert theirs.num_keys() == before + 3
    assert {"x", "y", "c"} <= set(theirs.list_keys())
    assert [theirs.delete_key("c"), theirs.delete_key("c"), theirs.check(["c"])] == [True, False, False]
    with pytest.raises(dist.DistStoreError):
        theirs.wait(["c"], timedelta(milliseconds=10))
    theirs.queue_push("q", "a")
    theirs.clone().queue_push("r", "b")
    assert [theirs.queue_len("q"), theirs.queue_pop("q"), theirs.queue_pop("r")] == [1, b"a", b"b"]
    with pytest.raises(dist.QueueEmptyError):
        theirs.queue_pop("q", block=False)


async def test_gloo_meets_through_our_server(theirs):
    def rank(number):
        group = dist.ProcessGroupGloo(dist.PrefixStore("gloo", theirs.clone()), number, 2, PATIENCE)
        tensor = torch.arange(3) * (number + 1)
        group.allreduce([tensor]).wait()
        return tensor.tolist()

    assert await asyncio.gather(*(asyncio.to_thread(rank, number) for number in (0, 1))) == [[0, 3, 6]] * 2
