"""`init_process_group`."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Coroutine, Generator
from datetime import timedelta
from types import TracebackType
from typing import Any

from aiocomm import _control as membership
from aiocomm._group.backend import preload
from aiocomm._group.process_group import ProcessGroup
from aiocomm._group.settings import Accumulate, ErrorMode, Settings, device_index, seconds
from aiocomm._store import Store
from aiocomm.backends.plugins import BUILT_IN, find_plugin

#: The loops that stand in for callers who block.
BLOCKING_LOOPS: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


class Joining(Coroutine[Any, Any, ProcessGroup]):
    """A coroutine that gives the group. `async with` also closes the group afterwards."""

    def __init__(self, joining: Coroutine[Any, Any, ProcessGroup]) -> None:
        self._joining = joining

    def __await__(self) -> Generator[Any, None, ProcessGroup]:
        return self._joining.__await__()

    def send(self, value: Any, /) -> Any:
        return self._joining.send(value)

    def throw(self, *error: Any) -> Any:
        return self._joining.throw(*error)

    def close(self) -> None:
        self._joining.close()

    async def __aenter__(self) -> ProcessGroup:
        self._group = await self._joining
        return self._group

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._group.__aexit__(kind, error, traceback)


def init_process_group(
    init_method: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    store: Store | None = None,
    name: str = "default",
    backend: str = "auto",
    backend_options: object = None,
    device: object = None,
    accumulate: Accumulate = "native",
    timeout: float | timedelta = 600.0,
    error_mode: ErrorMode = "raise",
    token: str | None = None,
    join: bool | None = None,
) -> Joining:
    """Join a group. Await the result, or enter it with `async with`. Cancelling leaves nothing behind.

    - `init_method`: where to meet, as "tcp://host:port", "file:///path" or "etcd://host:port/JOB". By
      default the launcher says, and with no launcher this is a group of one.
    - `store`: a store to meet through, in place of `init_method`.
    - `rank`, `world_size`: this process's number, and how many there are. By default the launcher's.
    - `name`: tells apart groups that meet in one place.
    - `backend`: "auto", "tcp" for no shared memory, "nccl" for no CUDA IPC, or a plug-in's name.
      `backend_options` go to a plug-in.
    - `device`: the group's GPU. By default that of the first GPU array.
    - `accumulate`: with "float32", NCCL adds up half precision in float32, at twice the bytes.
    - `timeout`: seconds or a timedelta. It bounds joining, and is the default for every operation.
    - `error_mode`: with "exit", a failure that no handler recovers from ends the process.
    - `token`: the secret that admits ranks and encrypts their links. By default AIOCOMM_TOKEN.
    - `join`: wait to be let into a group that is already running.
    """
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name, such as {', '.join(map(repr, BUILT_IN))}, not {backend!r}")
    backend = backend.strip().lower()
    if backend == "auto":
        backend = os.environ.get("AIOCOMM_BACKEND", "").strip().lower() or "auto"
    mode: Any = str(error_mode).strip().lower()
    if mode not in ("raise", "exit"):
        raise ValueError(f'error_mode must be "raise" or "exit", not {error_mode!r}')
    if (precision := str(accumulate).strip().lower()) not in ("native", "float32"):
        raise ValueError(f'accumulate must be "native" or "float32", not {accumulate!r}')
    plugin = find_plugin(backend, backend_options)
    settings = Settings(backend, plugin, device_index(device), seconds(timeout), mode, precision == "float32")

    async def meet() -> ProcessGroup:
        settings.blocking = asyncio.get_running_loop() in BLOCKING_LOOPS
        await preload(settings)
        member = await membership.join(
            init_method,
            rank=rank,
            world_size=world_size,
            store=store,
            name=name,
            timeout=settings.timeout,
            token=token,
            join=join,
        )
        try:
            return ProcessGroup(member, settings)
        except BaseException:  # a plug-in failed to start
            await member.leave(0, settings.timeout)
            raise

    return Joining(meet())
