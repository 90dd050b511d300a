"""Several ranks on the running loop, and faults for them.

The faults act on a rank's real connections, so its peers take the path that a real fault would.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from aiocomm._errors import CommError
from aiocomm._group import ProcessGroup, init_process_group
from aiocomm._group.process_group import lifecycle_of
from aiocomm._store import MemoryStore


@contextlib.asynccontextmanager
async def local_groups(n: int, **options: Any) -> AsyncIterator[list[ProcessGroup]]:
    """`n` connected ranks, in order. `options` go to `init_process_group`.

    Leaving the block closes them all. A test that breaks the group sees the failure on the ranks it
    cares about, so it is raised here only if no rank saw it.
    """
    if n < 1:
        raise ValueError(f"a group needs at least one rank, not {n}")
    if "init_method" not in options:
        options.setdefault("store", MemoryStore())
    joining = [init_process_group(rank=rank, world_size=n, **options) for rank in range(n)]
    joined = await asyncio.gather(*joining, return_exceptions=True)
    groups = [group for group in joined if isinstance(group, ProcessGroup)]
    try:
        for outcome in joined:
            if isinstance(outcome, BaseException):
                raise outcome
        yield list(groups)
    except BaseException as error:
        for group in groups:
            group.abort(f"the test raised {error!r}")
        raise
    finally:
        closed = await asyncio.gather(*(group.close() for group in groups), return_exceptions=True)
    errors = [outcome for outcome in closed if outcome is not None]
    for failure in errors:
        if len(errors) == n or not isinstance(failure, CommError):
            raise failure


def kill(pg: ProcessGroup) -> None:
    """Drop the connections of the rank `pg` without a goodbye, as its death would.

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
