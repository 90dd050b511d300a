import asyncio

import pytest

from aiocomm._control import join, outside
from aiocomm._control.directory import News
from aiocomm._diagnostics import Cause
from aiocomm._errors import RendezvousError
from aiocomm._store import TCPStore
from tests.control.support import Events, crash, group, leave


@pytest.fixture
async def store():
    async with await TCPStore.serve(token="secret") as served:
        yield served


@pytest.fixture
async def workers(store, monkeypatch):
    """Three members, each taken for a launcher's worker of its own."""
    names = (f"worker{number}" for number in range(99))
    monkeypatch.setattr("aiocomm._control.mesh.endpoint.this_worker", lambda: next(names))
    async with group(3, store.url, token="secret") as members:
        yield members


def worker_of(member):
    return member.control.view.peers[member.control.view.rank].worker


async def test_observe_lists_the_open_groups_with_their_snapshots(store):
    async with group(2, store.url, token="secret", name="closed"):
        pass
    async with group(3, store.url, token="secret", name="open") as members:
        pair = await asyncio.gather(*(member.subgroup([0, 1], "pair", 10) for member in members[:2]))
        await members[2].leave(0, 5)
        seen = await outside.observe(store.url, "secret", history=10)
        await leave(pair)
    summary = [
        (each.name, [s.rank for s in each.snapshots], [a.rank for a in each.absences]) for each in seen
    ]
    assert summary == [("open", [0, 1], [2]), ("open/pair", [0, 1], [])]
    with pytest.raises(RendezvousError, match="token"):
        await outside.observe(store.url, "another")


async def test_the_launchers_word_breaks_the_group_and_is_quoted(store, workers):
    events = Events(workers[2].control)
    await outside.announce_death(
        store, "secret", worker_of(workers[1]), 1, "was killed by SIGKILL", replaced=True
    )
    report = await events.reports.get()
    assert report.culprits == (1,)
    assert "SIGKILL" in str(report)


async def test_the_launcher_learns_who_was_blamed_and_left_out(store, workers):
    victim, news = (worker_of(workers[0]),), outside.news(store)
    await crash(workers[0])
    assert await anext(news) == News("blamed", "default", victim)
    await asyncio.gather(*(member.recover(0) for member in workers[1:]))
    async for item in news:
        if item.kind != "blamed":
            break
    await news.aclose()
    assert item == News("left_out", "default", victim) == (await outside.news_so_far(store))[-1]


async def test_a_rank_that_closed_is_not_reported_as_left_out(store, workers):
    events = Events(workers[0].control)
    await workers[2].leave(0, 5)
    await events.departures.get()
    workers[1].control.fail(Cause("abort", 1, (1,)))
    await asyncio.gather(*(member.recover(0) for member in workers[:2]))
    await leave(workers)
    assert {item.kind for item in await outside.news_so_far(store)} == {"blamed"}


@pytest.fixture
def respawned(store, monkeypatch):
    variables = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": store.host, "MASTER_PORT": store.port}
    for name, value in {
        **variables,
        "AIOCOMM_RUN_ID": "job",
        "AIOCOMM_JOIN": 1,
        "AIOCOMM_PROCESS_ID": "new",
    }.items():
        monkeypatch.setenv(name, str(value))
    return lambda: join(token="secret", timeout=20)


async def test_a_replacement_helps_form_a_group_that_never_formed(store, respawned):
    members = await asyncio.gather(
        join(store.url, rank=0, world_size=2, token="secret", join=False), respawned()
    )
    assert (members[1].control.view.generation, members[1].control.view.rank) == (0, 1)
    await leave(members)


async def test_a_replacement_is_turned_away_from_a_group_that_has_ended(store, respawned):
    async with group(2, store.url, token="secret", join=False):
        pass
    with pytest.raises(RendezvousError, match="has ended"):
        await respawned()
    assert await outside.news_so_far(store) == [News("turned_away", "default", ("new",))]


async def test_the_launcher_hears_of_an_absentee_while_min_size_waits_for_its_replacement(store, workers):
    workers[0].control.fail(Cause("abort", 0))
    recovering = asyncio.gather(*(member.recover(0, min_size=3, grace=0) for member in workers[::2]))
    while News("left_out", "default", (worker_of(workers[1]),)) not in await outside.news_so_far(store):
        await asyncio.sleep(0.01)
    workers.append(await join(store.url, join=True, token="secret"))
    await recovering
    assert workers[-1].membership.joined == (1,)
