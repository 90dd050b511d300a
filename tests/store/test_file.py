import asyncio
import contextlib
import fcntl

import pytest

from aiocomm.errors import CommTimeoutError, RendezvousError
from aiocomm.store import FileStore, StoreConnectionError
from tests.store.helpers import python

ADDER = """
import asyncio, sys
from aiocomm.store import FileStore

async def main():
    async with FileStore(sys.argv[1]) as store:
        await store.barrier("start", 4)
        for _ in range(100):
            await store.append("totals", f"{await store.add('n', 1)} ")
        await store.barrier("end", 4)

asyncio.run(main())
"""


@pytest.fixture
async def store(tmp_path):
    async with FileStore(tmp_path / "store", timeout=30) as store:
        await store.set("a", "1")
        yield store


async def test_processes_share_one_history(store, tmp_path):
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(python(ADDER, store.path))
        await store.barrier("start", 4)
        await store.barrier("end", 4)
    assert sorted(map(int, (await store.get("totals")).split())) == list(range(1, 301))
    assert (tmp_path / "store").stat().st_mode & 0o077 == 0


async def test_a_held_lock_blocks_neither_the_loop_nor_a_timeout(store):
    with open(store.path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        writing = asyncio.create_task(store.set("b", "2"))
        with pytest.raises(CommTimeoutError):
            await store.get("a", timeout=0.01)
        assert not writing.done()
    await writing
    assert await store.get("b") == b"2"


async def test_a_write_cut_short_at_any_byte_is_dropped(store, tmp_path):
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


async def test_a_missing_directory(tmp_path):
    async with FileStore(tmp_path / "absent" / "store") as store:
        with pytest.raises(StoreConnectionError, match="No such file"):
            await store.set("a", "1")
