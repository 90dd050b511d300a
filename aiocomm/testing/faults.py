"""Faults for a rank that shares its process with its peers, as those of `local_groups` do.

They act on the rank's real connections, so the peers take the path that a real fault would.
"""

from __future__ import annotations

from aiocomm._group.process_group import ProcessGroup, lifecycle_of


def kill(pg: ProcessGroup) -> None:
    """Drop this rank's connections without a goodbye, as its death would.

    The peers get a `PeerLostError`. The rank's own work fails with an `AbortedError`, which ends the
    tasks that play it, and the handlers of its `pg.on_error` do not run. Its subgroups live on.
    """
    life = lifecycle_of(pg)
    life.play_dead(f"rank {pg.rank} was killed by the test")
    life.member.kill()
    life.communicator.close_engine()


def freeze(pg: ProcessGroup) -> None:
    """Have the rank `pg` answer nothing and keep its connections open, as a stopped process would.

    The peers time out waiting for it. For the rank itself it is the same as `kill`, which may follow.
    """
    life = lifecycle_of(pg)
    life.play_dead(f"rank {pg.rank} was frozen by the test")
    life.member.freeze()
