"""Faults for a rank that shares its process with its peers, as those of `local_groups` do.

They act on the rank's real connections, so the peers take the path that a real fault would.
"""

from __future__ import annotations

from aiocomm._errors import AbortedError
from aiocomm._group import ProcessGroup


def kill(pg: ProcessGroup) -> None:
    """Drop this rank's connections without a goodbye, as its death would.

    The peers get a `PeerLostError`. The rank's own work fails with an `AbortedError`, which ends the
    tasks that play it, and the handlers of its `pg.on_error` do not run. Its subgroups live on.
    """
    _stop(pg, "killed")
    pg._life.member.kill()
    pg._life.generation.engine.close()


def freeze(pg: ProcessGroup) -> None:
    """Have this rank answer nothing and keep its connections open, as a stopped process would.

    The peers time out waiting for it. For the rank itself it is the same as `kill`, which may follow.
    """
    _stop(pg, "frozen")
    pg._life.member.freeze()


def _stop(pg: ProcessGroup, state: str) -> None:
    life = pg._life
    life.home.check()
    life._mark_left()
    life.generation.gate = lambda: "this rank has been killed or frozen"
    life.generation.retire(AbortedError(f"rank {pg.rank} was {state} by the test"))
