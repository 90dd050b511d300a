"""EtcdStore against etcd as it is run in production: three members, a proxy, TLS, and faults."""

import asyncio
import contextlib
import itertools
import math
import time
import uuid
from base64 import b64decode

import numpy as np
import pytest

import aiocomm
from aiocomm import CommTimeoutError, EtcdStore, RendezvousError, StoreConnectionError
from tests.helpers import until
from tests.store.etcd_cluster import Cluster, Relay, watches_opened
from tests.store.helpers import started, stopped

pytestmark = pytest.mark.xdist_group("etcd")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("etcd"), 3) as cluster:
        yield cluster


@pytest.fixture
def namespace():
    return f"/{uuid.uuid4().hex}"


@pytest.fixture
async def connect(cluster, namespace):
    async with contextlib.AsyncExitStack() as stack:

        async def connect(host=cluster.endpoints, *port, **options):
            store = await EtcdStore.connect(host, *port, **{"namespace": namespace, "timeout": 60, **options})
            return await stack.enter_async_context(store)

        yield connect


async def form_group(address, size=2):
    async def member(rank):
        async with aiocomm.init_process_group(address, rank=rank, world_size=size, timeout=60) as pg:
            assert await pg.allreduce(np.array(rank + 1)) == size * (size + 1) // 2
            return pg.address

    return (await asyncio.gather(*map(member, range(size))))[0]


@pytest.mark.parametrize("through", ["every member", "one member each", "the proxy"])
async def test_no_write_is_lost_or_repeated_through_elections_and_restarts(cluster, connect, through):
    proxy = through == "the proxy" and cluster.start_proxy()
    places = {
        "every member": [cluster.endpoints] * 3,
        "one member each": cluster.endpoints.split(","),
        "the proxy": [f"127.0.0.1:{proxy}"] * 3,
    }
    stores = [await connect(place) for place in places[through]]
    waits = [await started(store, store.get("end", math.inf)) for store in stores]
    totals, written, popped, rounds, stop = [], [], [], [0] * 3, False

    async def work(index, store):
        for turn in itertools.takewhile(lambda _: not stop, itertools.count()):
            totals.append(await store.add("counter", 1))
            await store.append("log", (item := f"{index}-{turn}") + " ")
            await store.queue_push("queue", item)
            popped.append((await store.queue_pop("queue")).decode())
            written.append(item)
            rounds[index] += 1
            await asyncio.sleep(0.005)

    async def everyone_goes_on():
        before = rounds.copy()
        while any(now < then + 2 for now, then in zip(rounds, before, strict=True)):
            await asyncio.sleep(0.01)

    async with asyncio.TaskGroup() as tasks:
        for index, store in enumerate(stores):
            tasks.create_task(work(index, store))
        await everyone_goes_on()
        cluster.kill(leader := await asyncio.to_thread(cluster.leader))
        if through != "one member each":
            await everyone_goes_on()
        cluster.start(leader)
        await everyone_goes_on()
        if proxy:
            cluster.kill("proxy")
            cluster.start_proxy(proxy)
        else:
            for member in range(3):
                cluster.kill(member)
            for member in range(3):
                cluster.start(member)
        await everyone_goes_on()
        stop = True

    assert sorted(totals) == list(range(1, len(written) + 1))
    assert sorted((await stores[0].get("log")).decode().split()) == sorted(popped) == sorted(written)
    await stores[0].set("end", "now")
    assert await asyncio.gather(*waits) == [b"now"] * 3


WRITES = {
    "add": (lambda store: store.add("key", 2), 3, b"3"),
    "append": (lambda store: store.append("key", "2"), None, b"12"),
    "compare_set": (lambda store: store.compare_set("key", "1", "2"), b"2", b"2"),
    "set": (lambda store: store.set("key", "2"), None, b"2"),
    "delete_key": (lambda store: store.delete_key("key"), True, None),
    "queue_push": (lambda store: store.queue_push("queue", "c"), None, b"1"),
    "queue_pop": (lambda store: store.queue_pop("queue"), b"a", b"1"),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("fault", ["its reply is lost", "it arrives after its retry"])
async def test_a_write_takes_effect_once(cluster, connect, name, fault):
    write, result, value = WRITES[name]
    other = await connect()
    await other.set("key", "1")
    for item in "ab":
        await other.queue_push("queue", item)

    async def check_and_overwrite():
        assert (await other.get("key") if await other.check(["key"]) else None) == value
        await other.set("key", "1")  # Now a second copy would find its condition true again.

    async with Relay(cluster.ports[0]) as relay, await connect("127.0.0.1", relay.port) as store:
        trap, writing = relay.trap(), asyncio.ensure_future(write(store))
        deliver, hang_up = await trap
        if fault == "its reply is lost":
            await deliver()
            await check_and_overwrite()
            hang_up()
            assert await writing == result
        else:
            hang_up()
            assert await writing == result
            await check_and_overwrite()
            await deliver()
    assert await other.get("key") == b"1"
    assert await other.queue_len("queue") == {"queue_push": 3, "queue_pop": 1}.get(name, 2)


async def test_a_write_whose_receipt_has_gone_is_not_guessed_at(cluster, connect, namespace):
    async with Relay(cluster.ports[0]) as relay, await connect("127.0.0.1", relay.port) as store:
        trap, adding = relay.trap(), asyncio.ensure_future(store.add("n", 1))
        deliver, hang_up = await trap
        await deliver()
        (receipt,) = cluster.pairs(f"{namespace}/receipts").values()
        cluster.ask("lease/revoke", ID=receipt["lease"])
        hang_up()
        with pytest.raises(StoreConnectionError, match="whether it landed"):
            await adding
        assert await store.add("n", 1) == 2
        # With no write in doubt, losing the lease is harmless.
        (receipt,) = cluster.pairs(f"{namespace}/receipts").values()
        cluster.ask("lease/revoke", ID=receipt["lease"])
        assert await store.add("n", 1) == 3


async def test_a_frozen_member_holds_nobody_up(cluster, connect, unused_port):
    frozen = (await asyncio.to_thread(cluster.leader) + 1) % 3
    # The second endpoint opens late, so the wait begins on the member that will freeze.
    store = await connect([f"127.0.0.1:{cluster.ports[frozen]}", f"127.0.0.1:{unused_port}"])
    reading = await started(store, store.get("key"))
    async with Relay(cluster.ports[frozen - 1], unused_port), stopped(cluster.processes[frozen]):
        await store.set("key", "value")
        assert await reading == b"value"


async def test_without_a_quorum_a_call_says_why_it_failed(cluster, connect):
    store = await connect()
    await store.set("key", "value")
    cluster.kill(0), cluster.kill(1)
    try:
        store.timeout = 2.5
        with pytest.raises(StoreConnectionError, match=r"out of reach.*127.0.0.1:\d+: "):
            await store.add("n", 1)
    finally:
        cluster.start(0), cluster.start(1)
    assert await store.get("key", timeout=60) == b"value"


async def test_a_group_forms_through_the_proxy_and_past_a_dead_endpoint(cluster, namespace, unused_port):
    address = f"etcd://127.0.0.1:{unused_port},127.0.0.1:{cluster.start_proxy()}{namespace}"
    assert await form_group(address.replace(",", ", ")) == address


async def test_a_wait_through_the_proxy_is_a_watch_that_stays_open(cluster, connect):
    store = await connect("127.0.0.1", cluster.start_proxy())
    reading = await started(store, store.get("key"))
    await until(lambda: watches_opened(store.port))
    began, before = time.monotonic(), watches_opened(store.port)
    await asyncio.sleep(0.5)  # Polling would open ten streams meanwhile.
    await store.set("key", "value")
    assert await reading == b"value"
    assert watches_opened(store.port) - before < 3 + (time.monotonic() - began) / 5


async def test_history_grows_with_what_is_appended(cluster, connect, namespace):
    store, count, size = await connect(), 40, 1000
    first = int(cluster.ask("kv/range", key=b"any")["header"]["revision"])
    await asyncio.gather(*(store.append("log", bytes([index]) * size) for index in range(count)))
    last = int(cluster.ask("kv/range", key=b"any")["header"]["revision"])
    versions = [
        pair
        for revision in range(first, last + 1)
        for pair in cluster.pairs(namespace, revision=revision, min_mod_revision=revision).values()
    ]
    assert (
        count * size <= sum(len(b64decode(pair.get("value", ""))) for pair in versions) < 1.1 * count * size
    )
    assert sorted((await store.get("log"))[::size]) == list(range(count))
    await store.set("log", "short")
    assert not cluster.pairs(f"{namespace}/appended")


async def test_a_groups_keys_are_under_a_lease_and_the_users_are_not(cluster, connect, namespace):
    await form_group(f"etcd://{cluster.endpoints}{namespace}", 3)
    async with await connect() as store:
        await store.set("models/aiocomm/best", "mine")
    leases = {key: pair.get("lease") for key, pair in cluster.pairs(namespace).items()}
    assert [key for key, lease in leases.items() if not lease] == ["/keys/models/aiocomm/best"]
    cluster.ask("lease/revoke", ID=leases["/keys/aiocomm/groups"])
    await form_group(f"etcd://{cluster.endpoints}{namespace}", 3)


async def test_with_a_ttl_keys_last_as_long_as_any_client(cluster, connect, namespace):
    async def until_empty(namespace):
        while cluster.pairs(namespace):
            await asyncio.sleep(0.1)

    reader = await connect(ttl=3)
    for each in namespace, f"{namespace}-unwatched":
        async with await connect(ttl=3, namespace=each) as writer:
            await writer.append("log", "a")
            await writer.append("log", "b")
            await writer.queue_push("queue", "c")
    await until_empty(f"{namespace}-unwatched")
    assert (await reader.get("log", timeout=0), await reader.queue_len("queue")) == (b"ab", 1)


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """An etcd that demands a client's certificate, and the folder of everyone's files."""
    trustme, folder = pytest.importorskip("trustme"), tmp_path_factory.mktemp("tls files")
    ours, theirs = trustme.CA(), trustme.CA()
    for name, authority in ("ca", ours), ("other-ca", theirs):
        authority.cert_pem.write_to_path(folder / name)
    for name, authority in ("server", ours), ("client", ours), ("stranger", theirs):
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / name)
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
        issued.private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.both")
    files = {"cert_file": "server", "key_file": "server.key", "trusted_ca_file": "ca"}
    options = {option: folder / name for option, name in files.items()}
    with Cluster(folder, 1, "https", client_cert_auth="true", **options) as cluster:
        yield cluster.ports[0], folder


async def test_tls_with_a_client_certificate(secured, monkeypatch):
    port, folder = secured
    monkeypatch.chdir(folder)
    address = await form_group(f"etcd://127.0.0.1:{port}/job?cacert=ca&cert=client&key=client.key")
    monkeypatch.chdir("/")
    async with await EtcdStore.connect_url(address, timeout=60) as store:
        await store.set("key", "value")
    files = {"cacert": folder / "ca", "cert": folder / "client.both"}
    async with (
        EtcdStore(f"https://127.0.0.1:{port}", namespace="/job", **files) as store,
        aiocomm.init_process_group(store=store, rank=0, world_size=1) as pg,
    ):
        assert await pg.store.get("key") == b"value"


@pytest.mark.parametrize(
    ("host", "files", "message"),
    [
        ("127.0.0.1", {"cacert": "other-ca", "cert": "client.both"}, "give cacert="),
        ("localhost", {"cacert": "ca", "cert": "client.both"}, "a name that its certificate lists"),
        ("127.0.0.1", {"cacert": "ca"}, "give cert= and key="),
        ("127.0.0.1", {"cacert": "ca", "cert": "stranger.both"}, "give cert= and key="),
        ("127.0.0.1", {"cacert": "absent"}, "absent for TLS.*No such file"),
        ("127.0.0.1", {"cacert": "ca", "cert": "client", "key": "server.key"}, "key that of cert"),
    ],
)
async def test_a_fault_of_tls_is_named_without_waiting(secured, host, files, message):
    port, folder = secured
    with pytest.raises(RendezvousError, match=message):
        await EtcdStore.connect(host, port, timeout=600, **{k: folder / name for k, name in files.items()})


async def test_forgetting_tls_is_hinted_at(secured):
    with pytest.raises(CommTimeoutError, match="whether it expects TLS"):
        await EtcdStore.connect("127.0.0.1", secured[0], timeout=0.1)
