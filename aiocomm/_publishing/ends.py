"""The publisher and the subscriber.

Each subscriber shares a group of two with the publisher, so one that dies or stalls delays no other.
It asks for its group by putting a name on a queue in the publisher's store. An empty name has the
publisher delete the keys of those that have gone.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from datetime import timedelta
from typing import Any, Self

from aiocomm import _net as net
from aiocomm._control import directory
from aiocomm._diagnostics import printable
from aiocomm._errors import AbortedError, CommError, Error
from aiocomm._group import ProcessGroup, init_process_group
from aiocomm._group.settings import seconds
from aiocomm._publishing.recycling import Recycler
from aiocomm._store import Store, StoreConnectionError, TCPStore

_log = logging.getLogger("aiocomm")

_QUEUE = "aiocomm/subscribers"
_PUBLISHER, _SUBSCRIBER = 0, 1
_LONGEST_NAME = 200
_RETRY_SECONDS = 0.1


class _End:
    """What both ends have: tasks that keep groups of two, from `async with` until its end."""

    def __init__(self, token: str | None, timeout: float | timedelta, options: dict[str, Any]) -> None:
        self._token, self._timeout = token, seconds(timeout)
        self._options = {"token": token, "timeout": self._timeout, "world_size": 2, "join": False, **options}
        init_process_group(**self._options).close()  # bad options raise now, and not in a task
        self._groups: dict[str, ProcessGroup] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._error: BaseException | None = RuntimeError(f"enter the {type(self).__name__} with `async with`")

    async def __aexit__(self, *_: object) -> None:
        self._end(AbortedError(f"the {type(self).__name__} is closed"))
        for pg in self._groups.values():
            pg.abort(self._error)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._end(error)

        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(ended)

    def _end(self, error: BaseException) -> None:
        self._error = error
        self._changed.set()

    def _healthy(self) -> dict[str, ProcessGroup]:
        if self._error is not None:
            raise self._error
        return {key: pg for key, pg in self._groups.items() if pg.error is None}

    async def _until(self, enough: Callable[[int], bool]) -> dict[str, ProcessGroup]:
        while not enough(len(groups := self._healthy())):
            self._changed.clear()
            await self._changed.wait()
        return groups

    async def _keep_group(self, store: Store, key: str, rank: int) -> None:
        """It ends only by raising."""
        async with init_process_group(store=store, name=key, rank=rank, **self._options) as pg:
            self._groups[key] = pg
            self._changed.set()
            try:
                await pg.recv_object(1 - rank, tag="nothing, until the other end goes", timeout=math.inf)
            finally:
                del self._groups[key]


class Publisher(_End):
    """Listens at `address`, "tcp://host:port", for as long as its `async with` lasts.

    A subscriber that has not taken an object within `timeout` is dropped, and connects again when it
    can. `token` and `options` go to `init_process_group`.
    """

    def __init__(
        self,
        address: str = "tcp://127.0.0.1:0",
        *,
        token: str | None = None,
        timeout: float | timedelta = 60.0,
        **options: Any,
    ) -> None:
        super().__init__(token, timeout, options)
        #: Once entered, it has the real port in place of 0.
        self.address = address
        self._folders: set[str] = set()

    async def __aenter__(self) -> Self:
        self._store = await TCPStore.serve(*net.parse_address(self.address), token=self._token)
        self.address, self._error = net.Address(self._store.host, self._store.port).url, None
        self._start(self._accept())
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await super().__aexit__()
        finally:
            await self._store.close()

    @property
    def subscribers(self) -> list[str]:
        """The names of those that are connected, sorted."""
        return sorted(map(_name_in, self._groups))

    async def wait_for_subscribers(self, count: int = 1) -> None:
        """Return once at least `count` are connected. Cancelling is harmless."""
        await self._until(lambda connected: connected >= count)

    async def publish(self, obj: object, *, allow_pickle: bool = False) -> list[str]:
        """Send `obj` to all who are connected, and give the sorted names of those who got it.

        It takes what `send_object` takes. Its arrays are not copied first, so leave them alone until
        this returns. Cancelling drops the subscribers that do not have it yet, and they connect again.
        """
        sends = {
            key: pg.send_object(obj, _SUBSCRIBER, allow_pickle=allow_pickle)
            for key, pg in self._healthy().items()
        }
        errors = await asyncio.gather(*sends.values(), return_exceptions=True)
        return sorted(_name_in(key) for key, error in zip(sends, errors, strict=True) if error is None)

    async def _accept(self) -> None:
        untidy = False
        while True:
            if key := (await self._store.queue_pop(_QUEUE, timeout=math.inf)).decode(errors="replace"):
                self._folders.add(directory.folder("", key))
                self._start(self._serve(key))
            if (untidy := untidy or not key) and not await self._store.queue_len(_QUEUE):
                keys = await self._store.list_keys()
                # A subscriber queues before it writes, so we now know of all whose keys are listed.
                if not await self._store.queue_len(_QUEUE):
                    await directory.keep_only(self._store, keys, self._folders)
                    untidy = False

    async def _serve(self, key: str) -> None:
        try:
            await self._keep_group(self._store, key, _PUBLISHER)
        except (Error, ValueError) as error:
            _log.log(_level(error), "subscriber %s is gone: %s", printable(_name_in(key)), error)
        self._folders.discard(directory.folder("", key))
        await self._store.queue_push(_QUEUE, "")


class Subscriber(_End):
    """Stays connected to the `Publisher` at `address` for as long as its `async with` lasts.

    It waits for a publisher that is not up yet, or is being restarted. `async for` gives what
    `receive` would. `name`, by default the host and process, is how the publisher refers to it.
    """

    def __init__(
        self,
        address: str,
        *,
        name: str | None = None,
        allow_pickle: bool = False,
        token: str | None = None,
        timeout: float | timedelta = 60.0,
        **options: Any,
    ) -> None:
        super().__init__(token, timeout, options)
        self.name = f"{socket.gethostname()}:{os.getpid()}" if name is None else str(name)
        if len(self.name.encode()) > _LONGEST_NAME:
            raise ValueError(f"name must be at most {_LONGEST_NAME} bytes long")
        self._address = net.parse_address(address)
        self._allow_pickle = allow_pickle
        self._memory = Recycler()

    async def __aenter__(self) -> Self:
        self._error = None
        self._start(self._stay_connected())
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await super().__aexit__()
        finally:
            self._memory.clear()

    async def receive(self) -> Any:
        """The next object, whole and in memory that nothing else uses.

        One that a failure cuts short is never seen. The publisher waits for this call. Cancelling
        loses nothing.
        """
        while True:
            (pg,) = (await self._until(bool)).values()
            pg._settings.new_host_bytes = self._memory.new_bytes
            with contextlib.suppress(CommError):
                return await pg.recv_object(_PUBLISHER, allow_pickle=self._allow_pickle, timeout=math.inf)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    __anext__ = receive

    async def _stay_connected(self) -> None:
        while True:
            key = f"{self.name}#{secrets.token_hex(4)}"
            try:
                store = await TCPStore.connect(*self._address, token=self._token, timeout=self._timeout)
                async with store:
                    await store.queue_push(_QUEUE, key)
                    await self._keep_group(store, key, _SUBSCRIBER)
            except (CommError, StoreConnectionError) as error:
                _log.log(_level(error), "no publisher at %s, trying again: %s", self._address, error)
            await asyncio.sleep(_RETRY_SECONDS)


def _level(error: Exception) -> int:
    """An end that has closed on purpose is no cause for alarm."""
    return logging.INFO if isinstance(error, AbortedError) else logging.WARNING


def _name_in(key: str) -> str:
    return key.rpartition("#")[0]
