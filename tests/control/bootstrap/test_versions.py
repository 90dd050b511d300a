"""Processes that cannot work together are told why, and their stale records are passed over."""

import asyncio
import contextlib
import socket

import msgspec
import pytest

import aiocomm
from aiocomm._control import directory, messages
from aiocomm._control.bootstrap.rendezvous import RoundEntry, RoundOutcome
from aiocomm._control.view import PeerInfo
from aiocomm._store import MemoryStore
from aiocomm.testing import local_groups
from tests.control.bootstrap.test_rendezvous import FOLDER, failures, until_entered


def joining(store, rank, **options):
    return asyncio.ensure_future(
        aiocomm.init_process_group(store=store, rank=rank, world_size=2, timeout=30, **options)
    )


@contextlib.contextmanager
def other_version():
    """A member on another host, which accepts connections and says nothing that we understand."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield PeerInfo("0" * 16, "elsewhere", "1/old", *listener.getsockname())


@pytest.mark.parametrize("token", ["", "secret"])
@pytest.mark.parametrize("first_trusts", [True, False])
async def test_ranks_that_disagree_on_trusting_the_network(token, first_trusts, monkeypatch):
    store = MemoryStore()
    monkeypatch.setenv("AIOCOMM_TRUSTED_NETWORK", str(first_trusts))
    first = joining(store, 0, token=token)
    await until_entered(store, 1)
    monkeypatch.setenv("AIOCOMM_TRUSTED_NETWORK", str(not first_trusts))
    for error in await failures(first, joining(store, 1, token=token)):
        assert isinstance(error, aiocomm.RendezvousError) and "AIOCOMM_TRUSTED_NETWORK" in str(error)


async def test_a_newcomer_that_disagrees_on_trusting_the_network(monkeypatch):
    async with local_groups(2, store=(store := MemoryStore()), token="secret") as groups:
        await directory.read_listing(store, FOLDER, 30)
        monkeypatch.setenv("AIOCOMM_TRUSTED_NETWORK", "1")
        with pytest.raises(aiocomm.RendezvousError, match="AIOCOMM_TRUSTED_NETWORK"):
            await aiocomm.init_process_group(store=store, join=True, token="secret")
        assert [pg.error for pg in groups] == [None, None]


async def test_an_earlier_version_that_takes_us_for_dead_is_told_in_the_next_round(monkeypatch):
    monkeypatch.setattr("aiocomm._control.timeouts.RANK_PROBE", 20)
    ours = joining(store := MemoryStore(), 0, token="secret")
    await until_entered(store, 1)
    fingerprint = directory.fingerprint_of(directory.secret_of("secret", await store.get(f"{FOLDER}/salt")))
    with other_version() as info:
        entry = messages.encode(RoundEntry(1, fingerprint, 1, 2, info))
        await store.append(f"{FOLDER}/0/entries", entry)
        await store.set(f"{FOLDER}/0/outcome", msgspec.msgpack.encode(RoundOutcome()))
        await store.append(f"{FOLDER}/1/entries", entry)
        with pytest.raises(aiocomm.RendezvousError, match="protocol versions 1 and"):
            await ours
    assert "same version" in directory.parse(await store.get(f"{FOLDER}/1/outcome"), RoundOutcome).conflict


async def test_a_listing_of_another_version_is_an_error_only_while_its_group_runs():
    async with local_groups(1, store=(store := MemoryStore())):
        listing = await directory.read_listing(store, FOLDER, 30)
    with other_version() as info:
        config = msgspec.structs.replace(listing.config, peers=(info,))
        listing = msgspec.structs.replace(listing, version=1, config=config)
        await directory.publish(store, FOLDER, listing)
        with pytest.raises(aiocomm.RendezvousError, match="protocol version 1"):
            await aiocomm.init_process_group(store=store, join=True)
    await listing.check_version()
