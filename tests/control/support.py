"""Members of a group in this process, with no process group above them."""

import asyncio
import contextlib
import socket

from aiocomm import _control as membership
from aiocomm._control.store_manager import hosted
from aiocomm._net import parse_address
from aiocomm._runtime import monitor


class Events:
    """Queues a session's events by kind."""

    def __init__(self, session):
        self.links, self.causes, self.reports, self.departures = (asyncio.Queue() for _ in range(4))
        post = asyncio.get_running_loop().call_soon_threadsafe  # They come on the monitor thread.
        self.on_link = lambda *link: post(self.links.put_nowait, link)
        self.on_left = lambda *departure: post(self.departures.put_nowait, departure)
        self.on_cause = lambda cause: post(self.causes.put_nowait, cause)
        self.on_report = lambda report: post(self.reports.put_nowait, report)
        session.attach(self)


def free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


def free_address():
    return f"tcp://127.0.0.1:{free_port()}"


async def leave(members):
    await asyncio.gather(*(member.leave(0, 5) for member in members))


@contextlib.asynccontextmanager
async def group(size, address=None, *, timeout=20, **options):
    if "store" not in options:
        address = address or free_address()
    joins = (
        membership.join(address, rank=r, world_size=size, timeout=timeout, **options) for r in range(size)
    )
    members = await asyncio.gather(*joins)
    try:
        yield members
    finally:
        await leave(members)


def agent_of(member):
    """The monitor thread's side of a member, which only tests have reason to look into."""
    return member._agent


async def crash(member):
    """What the others see of a death: every socket closes, with no goodbye."""

    async def drop():
        agent = agent_of(member)
        agent.hang_up()
        if agent.stores.hosting and agent.stores.host == agent.info.id:
            hosted[parse_address(agent.stores.url)].close()

    await monitor.run(drop())
