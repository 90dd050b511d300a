import asyncio
import contextlib
import itertools
import sys

import numpy as np

from aiocomm._control.bootstrap import negotiation
from aiocomm._control.mesh import endpoint


async def on_all(groups, function):
    """Run `function(pg)` for every rank of a local group at once."""
    return await asyncio.gather(*(function(pg) for pg in groups))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


@contextlib.contextmanager
def counting_calls():
    """Yields `[count]`, this thread's calls and returns. Unlike time, it is the same on a busy host."""
    calls = [0]
    previous = sys.getprofile()
    sys.setprofile(lambda *_: calls.__setitem__(0, calls[0] + 1))
    try:
        yield calls
    finally:
        sys.setprofile(previous)


def sample(rank, size=8, dtype="f4"):
    return (np.arange(size) % 101 * (rank + 1)).astype(dtype)


def total(ranks, size=8, dtype="f4"):
    return sum(sample(rank, size, dtype) for rank in range(ranks))


def pretend_hosts(monkeypatch, hosts):
    """The next ranks to join in this process say that they are on these hosts, one letter each."""
    names, peer_info = itertools.cycle(hosts), endpoint.PeerInfo
    monkeypatch.setattr(endpoint, "PeerInfo", lambda id, _, *rest: peer_info(id, next(names), *rest))
    # Their addresses stay on loopback, which would not do between real hosts.
    monkeypatch.setattr(negotiation.Negotiation, "check", lambda *_: asyncio.sleep(0))
