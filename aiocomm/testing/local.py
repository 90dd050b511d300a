"""Several ranks on the running loop."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from aiocomm._errors import CommError
from aiocomm._group import ProcessGroup, init_process_group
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
