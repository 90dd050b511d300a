import asyncio
import contextlib
import math
import re
import socket
import subprocess
import sys
import threading

import msgspec
import psutil
import pytest

from aiocomm import _net as net
from aiocomm._control import directory, join, messages, outside
from aiocomm._control.bootstrap.rendezvous import RoundEntry
from aiocomm._control.store_manager import StoreManager
from aiocomm._control.view import PeerInfo
from aiocomm._errors import CommTimeoutError, PeerLostError, RendezvousError
from aiocomm._runtime import monitor
from aiocomm._store import MemoryStore, PrefixStore, TCPStore
from tests.control.support import free_address, free_port, group, leave

FOLDER = directory.folder("", "default")


def joining(address, rank, size, **options):
    return asyncio.ensure_future(join(address, rank=rank, world_size=size, **{"timeout": 20, **options}))


async def failures(*joins):
    errors = await asyncio.gather(*joins, return_exceptions=True)
    assert all(isinstance(error, Exception) for error in errors), errors
    return errors


async def until_entered(store, count, number=0):
    key = f"{FOLDER}/{number}/entries"
    while len(list(net.split_frames(bytearray(await store.get(key))))) < count:
        await asyncio.sleep(0.005)


async def leave_stale_entry(store, rank, size, version=messages.PROTOCOL_VERSION):
    fingerprint = directory.fingerprint_of(
        directory.secret_of("", await store.compare_set(f"{FOLDER}/salt", b"", b"salt"))
    )
    info = PeerInfo(f"{rank or 0:016x}", "a host", "1/gone", "127.0.0.1", free_port())
    await store.append(
        f"{FOLDER}/0/entries", messages.encode(RoundEntry(version, fingerprint, rank, size, info))
    )


def assert_one_group(members):
    rosters = [member.control.view for member in members]
    assert sorted(roster.rank for roster in rosters) == list(range(len(members)))
    assert len({(roster.group_id, roster.peers) for roster in rosters}) == 1


@pytest.fixture
async def store():
    async with await TCPStore.serve() as served:
        yield served


@pytest.mark.parametrize(
    "form", ["tcp://127.0.0.1:{}", " TCP://LocalHost:{}/\n", "tcp://[::1]:{}", "file://{}"]
)
async def test_the_same_name_and_address_work_again_at_once(form, tmp_path):
    address = form.format(tmp_path / "meeting" if "file" in form else free_port())
    seen = set()
    for size in (3, 3, 2, 4):
        async with group(size, address) as members:
            assert_one_group(members)
            seen.add(members[0].control.view.group_id)
            await members[0].store.set("size", str(size))
            assert await members[1].store.get("size") == b"%d" % size
    assert len(seen) == 4


async def test_a_given_store_is_used_as_it_is_and_left_open():
    given = PrefixStore("job", MemoryStore())
    async with group(3, store=given) as members:
        assert_one_group(members)
        assert (members[2].store, members[2].address) == (given, None)
    assert await given.num_keys()


async def test_a_group_of_one_has_a_store_and_frees_its_port():
    member = await join()
    async with await TCPStore.connect(*net.parse_address(member.address)) as client:
        await member.store.set("key", "value")
        assert await client.get("key") == b"value"
        await asyncio.gather(member.store.barrier("both", 2), client.barrier("both", 2))
    await member.leave(0, 5)
    with pytest.raises(ConnectionError):
        await member.store.get("key")


async def test_ranks_are_dealt_when_not_given():
    address = free_address()
    members = await asyncio.gather(*(joining(address, None, 5) for _ in range(5)))
    assert_one_group(members)
    await leave(members)


async def test_groups_on_several_loops_share_a_hosted_store():
    address = free_address()

    async def one_group(name):
        async with group(2, address, name=name) as members:
            assert_one_group(members)
            return members[0].control.view.group_id

    ids = await asyncio.gather(
        *(asyncio.to_thread(asyncio.run, one_group(name)) for name in ("a", "a/0", "é b"))
    )
    assert len(set(ids)) == 3


async def test_the_store_outlasts_its_host_until_the_last_rank_leaves():
    async with group(3) as members:
        await leave(members[:2])
        await members[2].store.set("key", "value")
        assert await members[2].store.get("key") == b"value"


@pytest.mark.parametrize(
    "stale", [[(0, 3)], [(2, 3), (1, 3)], [(0, 3), (1, 3), (2, 3)], [(1, 7)], [(None, 3)]]
)
async def test_entries_of_dead_ranks_are_passed_over(store, stale):
    for rank, size in stale:
        await leave_stale_entry(store, rank, size)
    async with group(3, store.url) as members:
        assert_one_group(members)


async def test_joining_starts_over_when_the_old_store_goes_away(store):
    waiting = joining(store.url, 1, 2)
    await until_entered(store, 1)
    await store.close()
    members = await asyncio.gather(joining(store.url, 0, 2), waiting)
    assert_one_group(members)
    await leave(members)


async def test_a_cancelled_join_leaves_nothing_and_holds_up_nobody(store):
    patient = joining(store.url, 0, 3)
    await until_entered(store, 1)
    impatient = joining(store.url, 1, 3)
    await until_entered(store, 2)
    impatient.cancel()
    await asyncio.wait([impatient])
    members = await asyncio.gather(patient, joining(store.url, 1, 3), joining(store.url, 2, 3))
    assert_one_group(members)
    await leave(members)


async def test_cancelling_at_any_moment_leaks_no_descriptor():
    async def cancel_after(delay):
        address = free_address()
        joins = [joining(address, rank, 3) for rank in range(3)]
        await asyncio.sleep(delay)
        for each in joins:
            each.cancel()
        await asyncio.wait(joins)
        await leave([each.result() for each in joins if not each.cancelled()])

    await cancel_after(0.05)
    before = psutil.Process().num_fds()
    for step in range(12):
        await cancel_after(step / 1500)
    async with asyncio.timeout(5):
        while psutil.Process().num_fds() > before:
            await asyncio.sleep(0.01)


async def test_a_timeout_lists_the_absent_ranks_on_every_rank():
    address = free_address()
    joins = [joining(address, rank, 6, timeout=timeout) for rank, timeout in ((0, 0.7), (2, 0.7), (5, 1.1))]
    for error in await failures(*joins):
        assert isinstance(error, CommTimeoutError)
        assert error.ranks == (1, 3, 4)
        assert "ranks 1, 3-4" in str(error)


async def test_a_timeout_with_no_store_blames_its_host():
    with pytest.raises(CommTimeoutError, match="rank 0") as caught:
        await joining(free_address(), 1, 2, timeout=0.1)
    assert caught.value.ranks == (0,)


@pytest.mark.parametrize(
    ("claims", "words"),
    [
        ([(0, 3), (1, 3), (1, 3)], "duplicate rank"),
        ([(0, 3), (0, 3)], "duplicate rank"),
        ([(0, 3), (1, 2)], "world size"),
    ],
)
async def test_a_conflict_fails_every_rank_and_a_new_attempt_works(claims, words):
    address = free_address()
    async with await TCPStore.serve(*net.parse_address(address)) as store:
        joins = []
        for rank, size in claims:
            joins.append(joining(address, rank, size))
            await until_entered(store, len(joins))
        for error in await failures(*joins):
            assert isinstance(error, RendezvousError)
            assert words in str(error)
        async with group(3, address) as members:
            assert_one_group(members)


async def test_a_duplicate_that_comes_late_is_refused_alone(monkeypatch):
    monkeypatch.setattr("aiocomm._control.timeouts.RANK_PROBE", 0.3)
    async with group(2) as members:
        with pytest.raises(RendezvousError, match="duplicate rank"):
            await joining(members[0].address, 1, 2)
        assert members[1].control.cause is None


async def test_differing_protocol_versions_are_named(store, monkeypatch):
    first = joining(store.url, 0, 2)
    await until_entered(store, 1)
    version = messages.PROTOCOL_VERSION
    monkeypatch.setattr(messages, "PROTOCOL_VERSION", 99)
    for error in await failures(first, joining(store.url, 1, 2)):
        assert f"protocol versions {version} and 99" in str(error)


async def test_an_entry_of_unknown_layout_is_taken_for_another_version(store):
    await store.append(f"{FOLDER}/0/entries", messages.encode(msgspec.defstruct("Future", ["x"])(1)))
    with pytest.raises(RendezvousError, match="protocol version"):
        await joining(store.url, 0, 2)


@pytest.mark.parametrize("kind", ["tcp", "file"])
async def test_a_wrong_token_is_refused_and_disturbs_nobody(kind, tmp_path):
    address = free_address() if kind == "tcp" else f"file://{tmp_path}/meeting"
    first = joining(address, 0, 2, token="right-secret")

    async def until_first_has_entered():
        with contextlib.closing(StoreManager(address, "right-secret", 20)) as stores:
            await stores.open(20)
            await until_entered(stores.store, 1)

    await monitor.run(until_first_has_entered())
    with pytest.raises(RendezvousError, match="token") as caught:
        await joining(address, 1, 2, token="wrong-secret")
    assert "-secret" not in str(caught.value)
    members = await asyncio.gather(first, joining(address, 1, 2, token="right-secret\n"))
    assert_one_group(members)
    with pytest.raises(RendezvousError, match="token"):
        await join(address, join=True, token="wrong-secret", timeout=10)
    await leave(members)


async def test_a_port_in_use_is_named():
    with socket.socket() as squatter:
        squatter.bind(("127.0.0.1", 0))
        with pytest.raises(RendezvousError, match="in use"):
            await joining(f"tcp://127.0.0.1:{squatter.getsockname()[1]}", 0, 2)


@pytest.mark.parametrize("rank", [0, 1])
async def test_something_else_listening_is_named(rank):
    def greet(_, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1") as server:
        with pytest.raises(RendezvousError, match="something else"):
            await joining(f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}", rank, 2)


def test_too_few_descriptors_are_named_whichever_is_the_first_missing():
    script = """
import asyncio, os, resource, aiocomm, numpy
async def main(spare):
    limit = len(os.listdir("/proc/self/fd")) + spare
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    store = aiocomm.MemoryStore()
    async def rank():
        async with aiocomm.init_process_group(store=store, world_size=2, timeout=20) as pg:
            await pg.barrier()
    try:
        await asyncio.gather(rank(), rank())
        print("worked", flush=True)
    except Exception as error:
        print(repr(error), flush=True)
    os._exit(0)
for spare in range(0, 22):
    if not os.fork():
        asyncio.run(main(spare))
    os.wait()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    lines = ended.stdout.splitlines()
    assert len(lines) == 22, ended.stderr
    assert [
        line for line in lines if not re.search("too few file descriptors|Too many open files|^worked", line)
    ] == []
    assert lines[0].startswith("RendezvousError")


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"init_method": "tcp://127.0.0.1:1", "rank": 2, "world_size": 2}, ValueError, "from 0 to 1"),
        ({"init_method": "tcp://127.0.0.1:1", "rank": 0}, ValueError, "world_size is missing"),
        ({"init_method": "http://127.0.0.1:1"}, ValueError, "must begin"),
        ({"init_method": "file://relative"}, ValueError, "absolute"),
        ({"init_method": "tcp://127.0.0.1:1", "store": MemoryStore()}, ValueError, "not both"),
        ({"world_size": 2, "rank": 0}, ValueError, "where the ranks meet"),
        ({"join": True}, ValueError, "where the ranks meet"),
        ({"world_size": 0}, ValueError, "from 1"),
        ({"rank": "0"}, TypeError, "integer"),
        ({"store": {}}, TypeError, "Store"),
        ({"name": 3}, TypeError, "string"),
    ],
)
async def test_bad_arguments_are_explained(arguments, error, words):
    with pytest.raises(error, match=words):
        await join(**arguments, timeout=1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("WORLD_SIZE", "two"),
        ("AIOCOMM_JOIN", "maybe"),
        ("AIOCOMM_SOCKET_IFNAME", "none0"),
        ("AIOCOMM_PORT_RANGE", "9-3"),
        ("AIOCOMM_ADVERTISE_ADDR", "a:b"),
        ("AIOCOMM_ADVERTISE_ADDR", "10.0.0.1:80"),
        ("AIOCOMM_ADVERTISE_ADDR", "localhost"),
    ],
)
async def test_a_malformed_variable_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(RendezvousError, match=name):
        await join()


async def test_the_launchers_word_fails_a_join_that_waits_for_the_dead(store, monkeypatch):
    variables = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": store.host, "MASTER_PORT": store.port}
    for name, value in {**variables, "AIOCOMM_RUN_ID": "job"}.items():
        monkeypatch.setenv(name, str(value))
    waiting = asyncio.ensure_future(join(timeout=20))
    await outside.announce_death(store, "", "worker", 1, "exited with status 3", replaced=False)
    with pytest.raises(PeerLostError, match="rank 1 exited with status 3"):
        await waiting


async def test_64_ranks_join_with_few_sockets_and_store_calls(monkeypatch):
    calls, execute = [], MemoryStore._execute
    monkeypatch.setattr(MemoryStore, "_execute", lambda *args: calls.append(args[1]) or execute(*args))
    monitor.loop()
    before, threads = psutil.Process().num_fds(), threading.active_count()
    async with group(64, store=MemoryStore(), timeout=60) as members:
        assert_one_group(members)
        assert (psutil.Process().num_fds() - before) / 64 <= 2 * math.log2(64) + 2
        assert len(calls) / 64 < 10
        assert threading.active_count() <= threads


async def test_a_group_of_one_inside_a_larger_job_keeps_to_itself(store, monkeypatch):
    for name, value in {
        "RANK": 1,
        "WORLD_SIZE": 2,
        "MASTER_ADDR": store.host,
        "MASTER_PORT": store.port,
    }.items():
        monkeypatch.setenv(name, str(value))
    members = [await join(world_size=1), await join(rank=0, world_size=1)]
    assert len({store.url, *(member.address for member in members)}) == 3
    await leave(members)
