"""Ranks that die or stop while the group forms."""

import asyncio
import contextlib
import signal
import sys

import pytest

import aiocomm
from aiocomm._control import directory
from tests.control.support import free_port

JOIN = """
import asyncio, sys, aiocomm
asyncio.run(aiocomm.init_process_group(sys.argv[1], rank=int(sys.argv[2]), world_size=4))
"""


@contextlib.asynccontextmanager
async def joining_elsewhere(port, rank):
    """A process that has made its entry and waits for the other ranks."""
    command = (sys.executable, "-c", JOIN, f"tcp://127.0.0.1:{port}", str(rank))
    process = await asyncio.create_subprocess_exec(*command)
    try:
        async with await aiocomm.TCPStore.connect("127.0.0.1", port, timeout=30) as store:
            await store.wait([f"{directory.folder('', 'default')}/0/entries"])
            yield process, store
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def absent_for(port, rank, timeout):
    with pytest.raises(aiocomm.CommTimeoutError) as caught:
        await aiocomm.init_process_group(f"tcp://127.0.0.1:{port}", rank=rank, world_size=4, timeout=timeout)
    return caught.value.ranks


async def test_a_rank_that_stops_after_its_entry_is_the_only_one_named():
    async with await aiocomm.TCPStore.serve() as host, joining_elsewhere(host.port, 2) as (process, _):
        process.send_signal(signal.SIGSTOP)
        waits = (absent_for(host.port, rank, timeout) for rank, timeout in [(0, 3), (1, 1.7), (3, 3)])
        assert await asyncio.gather(*waits) == [(2,)] * 3


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_rank_0_is_named_when_its_store_stops_answering(fault):
    async with joining_elsewhere(port := free_port(), 0) as (process, store):
        key = f"{directory.folder('', 'default')}/0/entries"
        alone = await store.get(key)
        waiting = asyncio.ensure_future(absent_for(port, 1, 1))
        while await store.get(key) == alone:
            await asyncio.sleep(0.005)
        process.send_signal(fault)
        assert await waiting == (0,)
