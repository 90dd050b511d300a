import asyncio
import contextlib
import fcntl
import os
import shutil
import struct
from pathlib import Path

import pytest

from aiocomm._errors import CommTimeoutError, RendezvousError
from aiocomm._store import FileStore, StoreConnectionError
from tests.store.helpers import python

ADDER = """
import asyncio, fcntl, sys
from aiocomm._store import FileStore

if sys.argv[2] == "local":
    fcntl.flock = fcntl.lockf = fcntl.fcntl = lambda *_: 0

async def main():
    async with FileStore(sys.argv[1]) as store:
        await store.barrier("start", 4)
        for _ in range(500):
            await store.append("totals", f"{await store.add('n', 1)} ")
        await store.barrier("end", 4)

asyncio.run(main())
"""


@pytest.fixture
async def store(tmp_path):
    async with FileStore(tmp_path / "store", timeout=30) as store:
        await store.set("a", "1")
        yield store


@pytest.mark.parametrize("locks", ["shared", "local"])
async def test_processes_share_one_history(store, tmp_path, locks):
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(python(ADDER, store.path, locks))
        await store.barrier("start", 4)
        await store.barrier("end", 4)
    assert sorted(map(int, (await store.get("totals")).split())) == list(range(1, 1501))
    assert (tmp_path / "store").stat().st_mode & 0o077 == 0


async def test_a_held_lock_blocks_neither_the_loop_nor_a_timeout(store):
    with open(store.path, "a") as file:
        # Unlike lockf, this kind of lock holds against our own process.
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
        writing = asyncio.create_task(store.set("b", "2"))
        with pytest.raises(CommTimeoutError):
            await store.get("a", timeout=0.01)
        assert not writing.done()
    await writing
    assert await store.get("b") == b"2"


async def test_a_write_cut_short_at_any_byte_is_dropped(store, tmp_path, monkeypatch):
    monkeypatch.setattr("aiocomm._store.file._TORN_SECONDS", 0.001)
    path = tmp_path / "store"
    before = len(path.read_bytes())
    await store.set("torn", "xyz")
    whole = path.read_bytes()
    for size in range(before, len(whole)):
        path.write_bytes(whole[:size])
        async with FileStore(path) as writer, FileStore(path) as reader:
            await writer.set("b", "2")
            assert sorted(await reader.list_keys()) == ["a", "b"]


async def test_damage_at_any_byte_is_reported_and_the_file_left_alone(store, tmp_path):
    path = tmp_path / "store"
    whole = path.read_bytes()
    for at in [0, *range(32, len(whole))]:
        damaged = whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :]
        path.write_bytes(damaged)
        async with FileStore(path) as other:
            with pytest.raises(RendezvousError, match="damaged" if at else "something else"):
                await other.set("b", "2")
        assert path.read_bytes() == damaged


async def test_a_new_file_at_the_same_path_is_a_new_store(store, tmp_path):
    (tmp_path / "store").unlink()
    async with FileStore(store.path) as other:
        await other.set("b", "long enough to pass the old end of the file")
    assert await store.list_keys() == ["b"]


async def test_a_file_of_format_1_opens_whole(tmp_path):
    """Release 0.1.0 wrote the file."""
    path = shutil.copy(Path(__file__).with_name("file-store-v1.bin"), tmp_path)
    async with FileStore(path) as store:
        assert {key: await store.get(key) for key in await store.list_keys()} == {
            "text": "né".encode(),
            "empty": b"",
            "\udcff": bytes(range(256)),
            "n": b"-2",
            "log": b"abcd",
            "winner": b"first",
            "b/num_members": b"1",
            "b/last_member": b"1",
        }
        assert [await store.queue_pop("q") for _ in range(await store.queue_len("q"))] == [b"b", b"c"]
        assert await store.add("n", 3) == 1


async def test_a_write_that_slips_past_the_lock_counts(store, tmp_path, monkeypatch):
    async with FileStore(tmp_path / "other") as other:
        await other.add("n", 10)
    intruder, write = (
        (tmp_path / "other").read_bytes(),
        os.write,
    )  # With its header, as after a race to begin.

    def write_second(descriptor, data):
        if os.path.sameopenfile(descriptor, file.fileno()):
            write(descriptor, intruder)
        return write(descriptor, data)

    with open(store.path) as file, monkeypatch.context() as patch:
        patch.setattr(os, "write", write_second)
        assert await store.add("n", 1) == 11
    async with FileStore(store.path) as reader:
        assert await reader.get("n") == b"11"


async def test_a_file_that_loses_its_end_is_reported(store, tmp_path):
    before = (tmp_path / "store").stat().st_size
    await store.add("n", 1)
    os.truncate(store.path, before)
    with pytest.raises(RendezvousError, match="cut off"):
        await store.add("n", 1)


@pytest.mark.parametrize("option", ["nolock", "local_lock=all"])
async def test_an_nfs_mount_with_local_locks_is_refused(tmp_path, monkeypatch, option):
    device, mounts = tmp_path.stat().st_dev, tmp_path / "mountinfo"
    mounts.write_text(f"9 1 {os.major(device)}:{os.minor(device)} / /mnt rw - nfs host:/ rw,{option},hard\n")
    monkeypatch.setattr("aiocomm._store.file._MOUNTS", mounts)
    async with FileStore(tmp_path / "store") as store:
        with pytest.raises(RendezvousError, match=f"mounted with {option}"):
            await store.add("n", 1)


async def test_a_missing_directory(tmp_path):
    async with FileStore(tmp_path / "absent" / "store") as store:
        with pytest.raises(StoreConnectionError, match="No such file"):
            await store.set("a", "1")
