"""What every store does. with_torch.py runs these against torch's servers too."""

import asyncio
import contextlib
import math
import random
import uuid
from datetime import timedelta

import pytest
import uvloop

from aiocomm import init_process_group
from aiocomm._errors import CommTimeoutError
from aiocomm._store import (
    EtcdStore,
    FileStore,
    MemoryStore,
    PrefixStore,
    QueueEmptyError,
    StoreConnectionError,
    TCPStore,
)
from tests.store.helpers import open_sockets, started


@pytest.fixture(params=["memory", "file", "tcp host", "tcp client", "tcp token", "prefix", "etcd", "group"])
async def store(request, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        match request.param:
            case "memory":
                store = MemoryStore()
            case "file":
                store = FileStore(tmp_path / "store")
            case "tcp host":
                store = await TCPStore.serve()
            case "tcp client" | "tcp token":
                token = "secret" if request.param == "tcp token" else None
                host = await stack.enter_async_context(await TCPStore.serve(token=token))
                store = await TCPStore.connect("127.0.0.1", host.port, token=token)
            case "prefix":
                host = await stack.enter_async_context(await TCPStore.serve())
                await host.multi_set(["a", "outer/a", "outer/inner"], ["not", "ours", "either"])
                store = await PrefixStore("inner", PrefixStore("outer", host)).clone()
            case "etcd":
                port = request.getfixturevalue("etcd_port")
                store = await EtcdStore.connect("127.0.0.1", port, namespace=uuid.uuid4().hex, timeout=30)
            case "group":
                store = (await stack.enter_async_context(init_process_group())).store
                for key in await store.list_keys():
                    await store.delete_key(key)
        store.timeout = 30
        yield await stack.enter_async_context(store)


async def test_values_come_back_as_bytes(store):
    large = random.Random(0).randbytes(1_000_000)
    for key, value, stored in [
        ("a", b"\x00\xff", b"\x00\xff"),
        ("a", "né", "né".encode()),
        ("", b"", b""),
        ("k\x00é/", bytearray(b"xy"), b"xy"),
        (b"\xff", memoryview(b"abcdef")[::2], b"ace"),
        ("large", large, large),
    ]:
        await store.set(key, value)
        got = await store.get(key)
        assert (type(got), got) == (bytes, stored)
    assert await store.num_keys() == 5
    assert sorted(await store.list_keys()) == ["", "a", "k\x00é/", "large", "\udcff"]
    assert await store.get("\udcff") == b"ace"


async def test_check_delete_and_append(store):
    assert await store.check([]) is True
    await store.append("a", "x")
    await store.append("a", "yz")
    assert await store.get("a") == b"xyz"
    await store.append("a", "!")
    assert await store.get("a") == b"xyz!"
    assert [await store.check(keys) for keys in (["a"], ["a", "b"])] == [True, False]
    assert [await store.delete_key("a"), await store.delete_key("a")] == [True, False]
    assert not await store.check(["a"])


async def test_counters_are_decimal_text(store):
    assert [await store.add("n", amount) for amount in (0, 5, -7)] == [0, 5, -2]
    assert await store.get("n") == b"-2"
    for text, total in [(" 12abc", 13), ("+3", 4), ("007", 8), ("1.9", 2), (str(2**63 - 1), -(2**63))]:
        await store.set("n", text)
        assert await store.add("n", 1) == total


async def test_adding_to_text_is_refused_and_harmless(store):
    for text in (b"", b"abc", b"9" * 19, b"1" * 5000):
        await store.set("n", text)
        with pytest.raises(ValueError, match="not a 64-bit decimal"):
            await store.add("n", 1)
        assert await store.get("n") == text


async def test_compare_set(store):
    assert await store.compare_set("a", "old", "new") == b"old"
    assert not await store.check(["a"])
    assert await store.compare_set("a", "", "one") == b"one"
    assert await store.compare_set("a", "", "two") == b"one"
    assert await store.compare_set("a", "one", "three") == b"three"
    assert await store.get("a") == b"three"


async def test_updates_from_several_clients_are_atomic(store):
    async with await store.clone() as one, await store.clone() as two:
        clients = [store, one, two] * 8
        totals = await asyncio.gather(*(client.add("n", 1) for client in clients))
        winners = await asyncio.gather(*(c.compare_set("w", "", str(i)) for i, c in enumerate(clients)))
        await asyncio.gather(*(client.append("s", bytes([i])) for i, client in enumerate(clients)))
    assert sorted(totals) == list(range(1, 25))
    assert len(set(winners)) == 1
    assert sorted(await store.get("s")) == list(range(24))


async def test_many_keys_at_once(store):
    keys, values = [f"k{i}" for i in range(2100)], [b"%d" % (i * i) for i in range(2100)]
    reading = await started(store, store.multi_get([*reversed(keys), "k7"]))
    await store.multi_set(["k0", *keys], ["overwritten", *values])
    assert await reading == [*reversed(values), b"49"]
    assert await store.multi_get([]) == []
    await store.multi_set([], [])
    await store.wait([])


@pytest.mark.parametrize(
    ("write", "arguments"),
    [("set", ["7"]), ("add", [7]), ("append", ["7"]), ("compare_set", ["", "7"])],
)
async def test_every_write_ends_a_wait(store, write, arguments):
    async with await store.clone() as other:
        reading = await started(store, store.get("a", timeout=math.inf))
        await other.compare_set("a", "not there", "so not stored")
        await getattr(other, write)("a", *arguments)
        assert await reading == b"7"


async def test_a_wait_needs_all_its_keys(store):
    waiting = await started(store, store.multi_get(["a", "b", "a"]))
    await store.set("a", "stale")
    await store.delete_key("a")
    await store.set("b", "2")
    await started(store, waiting)
    await store.set("a", "1")
    assert await waiting == [b"1", b"2", b"1"]


async def test_timeouts_name_the_key_and_leave_the_store_usable(store):
    await store.set("here", "1")
    assert await store.get("here", timeout=0) == b"1"
    await store.wait(["here"], timeout=0)
    with pytest.raises(CommTimeoutError, match=r"get waited 0.01 s for 'gone\\x1b'"):
        await store.get("gone\x1b", timeout=0.01)
    with pytest.raises(CommTimeoutError):
        await store.wait(["here", "gone"], timedelta(milliseconds=10))
    store.timeout = 0.01
    with pytest.raises(CommTimeoutError):
        await store.multi_get(["gone"])
    assert await store.get("here", timeout=30) == b"1"


async def test_many_tasks_wait_and_cancel_through_a_few_sockets(store):
    await store.check(["connected"])
    before = open_sockets()
    tasks = [asyncio.create_task(store.get(f"k{i}")) for i in range(150)]
    await started(store, tasks[-1])
    assert open_sockets() - before <= 16  # Both ends of each are in this process.
    for task in tasks[::3]:
        task.cancel()
    await store.multi_set([f"k{i}" for i in range(150)], [f"v{i}" for i in range(150)])
    results = await asyncio.gather(*tasks, return_exceptions=True)
    for i, result in enumerate(results):
        assert result == b"v%d" % i if i % 3 else isinstance(result, asyncio.CancelledError)


async def test_barrier(store):
    early = [await started(store, store.barrier("b", 12)) for _ in range(11)]
    assert not any(task.done() for task in early)
    await asyncio.gather(store.barrier("b", 12), *early)
    await store.barrier("b", 12, timeout=0)
    await store.barrier("alone", 1, timeout=0)
    with pytest.raises(CommTimeoutError, match="only 1 of its 2 callers"):
        await store.barrier("short", 2, timeout=0.01)


async def test_queue_order(store):
    with pytest.raises(QueueEmptyError):
        await store.queue_pop("q", block=False)
    with pytest.raises(CommTimeoutError):
        await store.queue_pop("q", timeout=0.01)
    for item in ("c", "", "a"):
        await store.queue_push("q", item)
    await store.queue_push("q/other", "elsewhere")
    assert (await store.queue_len("q"), await store.check(["q"]), await store.num_keys()) == (3, True, 0)
    popped = [
        await store.queue_pop("q"),
        await store.queue_pop("q", False),
        await store.queue_pop("q", timeout=0),
    ]
    assert popped == [b"c", b"", b"a"]
    assert (await store.queue_len("q"), await store.check(["q"])) == (0, False)


async def test_queue_gives_each_item_to_one_consumer(store):
    await store.set("q", "a key of the same name")
    async with await store.clone() as other:
        consumers = [await started(store, client.queue_pop("q")) for client in [store, other] * 5]
        for i in range(10):
            await store.queue_push("q", bytes([i]))
        assert sorted(b"".join(await asyncio.gather(*consumers))) == list(range(10))


async def test_queue_loses_nothing_to_cancelling(store):
    received = []
    for turns in range(16):
        await store.queue_push("q", bytes([turns]))
        popping = asyncio.create_task(store.queue_pop("q", block=turns % 2 == 0))
        for _ in range(turns):
            await asyncio.sleep(0)
        popping.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            received.append(await popping)
    received += [await store.queue_pop("q") for _ in range(16 - len(received))]
    assert sorted(b"".join(received)) == list(range(16))


async def test_a_clone_works_on_another_loop(store):
    async def elsewhere():
        async with await store.clone() as twin:
            await twin.set("pong", await twin.get("ping") + b"!")

    thread = asyncio.create_task(asyncio.to_thread(uvloop.run, elsewhere()))
    await store.set("ping", "hello")
    assert await store.get("pong") == b"hello!"
    await thread


async def test_closing_fails_waits_and_later_calls(store):
    waits = [await started(store, call) for call in (store.get("never"), store.barrier("b", 2))]
    await store.close()
    await store.close()
    for call in (*waits, store.set("a", "b"), store.get("a"), store.clone()):
        with pytest.raises(StoreConnectionError, match="closed"):
            await call


async def test_bad_arguments_are_refused_before_anything_is_sent(store):
    for call, error, message in [
        (store.set(1, "a"), TypeError, "key must be"),
        (store.set("a", 1), TypeError, "value must be"),
        (store.set("k" * 8193, ""), ValueError, "8,192 bytes"),
        (store.set("a", bytes((8 << 20) + 1)), ValueError, "8,388,608 bytes"),
        (store.multi_set(["a"], []), ValueError, "1 keys and 0 values"),
        (store.multi_set(list("abcdefghi"), [bytes(8 << 20)] * 9), ValueError, "67,108,864 bytes"),
        (store.add("a", 1.5), TypeError, "integer"),
        (store.add("a", 2**63), ValueError, "64-bit"),
        (store.wait("key"), TypeError, "must be a list"),
        (store.get("a", timeout=-1), ValueError, "timeout"),
        (store.get("a", timeout=math.nan), ValueError, "timeout"),
        (store.get("a", timeout="1"), TypeError, "timeout"),
        (store.barrier("b", 0), ValueError, "at least 1"),
    ]:
        with pytest.raises(error, match=message):
            await call
    assert await store.num_keys() == 0
