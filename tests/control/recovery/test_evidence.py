"""Proof of death among members that believe themselves to be on different hosts."""

import asyncio
import itertools
import socket

import pytest

from aiocomm import _net as net
from aiocomm._control import join
from aiocomm._control.mesh import binding
from aiocomm._runtime import monitor
from tests.control.support import agent_of, crash, group
from tests.helpers import until


@pytest.fixture(autouse=True)
def separate_hosts(monkeypatch):
    numbers = itertools.count()
    monkeypatch.setattr(binding, "this_host", lambda: f"host {next(numbers)}")
    monkeypatch.setattr(net, "is_loopback", lambda _: False)


async def test_a_connection_that_a_proxy_closes_proves_no_death():
    async with group(2, token="secret") as members:
        witnesses = agent_of(members[1]).witnesses
        await until(lambda: any(witnesses._hearing.values()))
        (first,) = witnesses._hearing
        for link in agent_of(members[0]).witnesses._telling.values():
            monitor.call(link._sock.shutdown, socket.SHUT_WR)
        await until(first.closed.done)
        await until(
            lambda: not witnesses.saw_end(agent_of(members[0]).info) and any(witnesses._hearing.values())
        )
        await asyncio.gather(*(member.recover(0) for member in members[::-1]))
        assert members[1].membership.previous == (0, 1)


async def test_deaths_are_proved_in_every_generation_and_for_newcomers():
    async with group(3, token="secret") as members:
        survivor = members[2]
        for member in members[:2]:
            await crash(member)
        for _ in range(3):
            recovering = asyncio.ensure_future(survivor.recover(0, min_size=3))
            joining = (join(survivor.address, join=True, token="secret", timeout=20) for _ in range(2))
            members += await asyncio.gather(*joining)
            await recovering
            assert survivor.membership.previous == (None, None, 2)
            for member in members[-2:]:
                await crash(member)
        await survivor.recover(0)
        assert survivor.membership.previous == (2,)
        assert not agent_of(survivor).witnesses._hearing and not agent_of(survivor).witnesses._ended
