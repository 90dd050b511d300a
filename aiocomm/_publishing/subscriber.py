"""`Subscriber`, and the part of `receive` that runs on the caller's thread."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any, Self

from aiocomm import _net as net
from aiocomm._arrays import current_place
from aiocomm._group.settings import device_index
from aiocomm._publishing.background import BackgroundCall
from aiocomm._publishing.endpoint import SyncEndpoint
from aiocomm._publishing.fetcher import SubscriberEnd, Update
from aiocomm._publishing.recycling import Recycler
from aiocomm._publishing.replica import CallersTree, Destination, NewObject

_LONGEST_NAME = 200


class SubscriberBase(SyncEndpoint[SubscriberEnd]):
    """What `Subscriber` and `blocking.Subscriber` share."""

    def __init__(
        self,
        address: str,
        *,
        name: str | None = None,
        allow_pickle: bool = False,
        token: str | None = None,
        timeout: float | timedelta = 60.0,
        device: object = None,
        **options: Any,
    ) -> None:
        """
        Args:
            address: The publisher's "tcp://host:port". It need not be up yet.
            name: How the publisher refers to this subscriber. By default, the host and the process.
            allow_pickle: Whether to accept pickled objects, which can run any code.
            token: The publisher's secret, by default AIOCOMM_TOKEN.
            timeout: After how many seconds without a publisher a warning is logged. It goes on trying.
            device: The GPU for arrays that were published from one. By default, the current one.
            options: Any other options of `init_process_group` are checked, and change nothing.
        """
        super().__init__("Subscriber", token, timeout, options)
        self.name = f"{socket.gethostname()}:{os.getpid()}" if name is None else str(name)
        if len(self.name.encode()) > _LONGEST_NAME:
            raise ValueError(f"name must be at most {_LONGEST_NAME} bytes long")
        self._address = net.parse_address(address)
        self._device, self._allow_pickle = device_index(device), allow_pickle
        self._memory = Recycler()

    @property
    def version(self) -> int | None:
        """The number of the last version received. Any thread may read it.

        It is None before the first, and while the arrays of a `receive(into=)` hold parts of two.
        """
        return None if self._end is None else self._end.version

    async def _open(self) -> None:
        self._check_not_open()
        end = self._end = SubscriberEnd(self._address, self.name, self._credentials, self._timeout)
        self._entered = True
        end.run(end.open)

    async def _close(self) -> None:
        try:
            await super()._close()
        finally:
            self._memory.clear()

    def _ready(self) -> BackgroundCall[None]:
        end = self._opened()
        return end.run(end.ready)

    def _destination(self, into: object) -> Destination:
        """On the caller's thread, whose GPU and streams it notes."""
        self._opened()
        if into is None:
            return NewObject(self._memory, current_place(self._device), self._allow_pickle)
        self._memory.clear()
        return CallersTree(into)

    async def _receive(self, destination: Destination) -> Any:
        end = self._opened()
        call: BackgroundCall[Update] = end.run(end.receive, destination)
        try:
            update = await call.wait()
        except asyncio.CancelledError:
            if not call.outcome.cancelled() and call.outcome.exception() is None:
                end.run(end.give_back, call.outcome.result())
            raise
        received = update.destination.hand_over(update.rebuilt)
        end.version = update.version
        return received


class Subscriber(SubscriberBase):
    """Receives what a `Publisher` publishes, and passes it on to other subscribers.

    It stays connected for as long as its `async with` lasts, and waits for a publisher that is not up
    yet or is being restarted. `async for` gives what `receive` would.
    """

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()

    async def ready(self) -> None:
        """Return once there is a version that this subscriber has not had. Cancelling is harmless."""
        await self._ready().wait()

    async def receive(self, into: object = None) -> Any:
        """The newest version that this subscriber has not had, checked bit for bit.

        If the publisher goes, this waits for the next one. Cancelling loses nothing, but may leave `into`
        with parts of two versions: `version` is then None until a later call completes it.

        Args:
            into: Arrays to write the version into, in dicts, lists and tuples like those published, with
                the same shapes and dtypes. It is returned. By default the version comes in new memory.
        """
        destination = self._destination(into)
        if isinstance(destination, CallersTree):
            for _ in destination.describe():
                await asyncio.sleep(0)
        return await self._receive(destination)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        return await self.receive()
