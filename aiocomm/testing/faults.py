"""Faults for a rank that shares its process with its peers, as those of `local_groups` do.

They act on the rank's real connections, so the peers take the path that a real fault would.
"""

from __future__ import annotations

import asyncio

from aiocomm._control.member import Member, discard
from aiocomm._control.tasks import detached
from aiocomm._errors import AbortedError
from aiocomm._group import ProcessGroup
from aiocomm._runtime import monitor


def kill(pg: ProcessGroup) -> None:
    """Drop this rank's connections without a goodbye, as its death would.

    The peers get a `PeerLostError`. The rank's own work fails with an `AbortedError`, which ends the
    tasks that play it, and the handlers of its `pg.on_error` do not run. Its subgroups live on.
    """
    _stop(pg, "killed")
    monitor.submit(_hang_up(pg._life.member)).result()
    pg._life.generation.engine.close()


def freeze(pg: ProcessGroup) -> None:
    """Have this rank answer nothing and keep its connections open, as a stopped process would.

    The peers time out waiting for it. For the rank itself it is the same as `kill`, which may follow.
    """
    _stop(pg, "frozen")
    monitor.submit(_stop_listening(pg._life.member)).result()


def _stop(pg: ProcessGroup, state: str) -> None:
    life = pg._life
    life.home.check()
    life._mark_left()
    life.generation.gate = lambda: "this rank has been killed or frozen"
    life.generation.retire(AbortedError(f"rank {pg.rank} was {state} by the test"))


async def _hang_up(member: Member) -> None:
    seat = member._seat
    assert seat.session is not None
    seat.endpoint.close()
    seat.witnesses.close()
    seat.session.mesh.close()
    detached.start(discard(seat))  # with no links left, its goodbye reaches nobody


async def _stop_listening(member: Member) -> None:
    seat, loop = member._seat, asyncio.get_running_loop()
    assert seat.session is not None
    mesh = seat.session.mesh
    await mesh.dialled()
    links = [link._sock for links in mesh.links.values() for link in links]
    for sock in (*seat.endpoint._listeners, *seat.endpoint._unproven, *links):
        loop.remove_reader(sock.fileno())
