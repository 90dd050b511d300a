"""Keeps a job open to new hosts and restarted ranks once its store has been lost with host 0.

Each launcher that is left then lists the job in two stores: the one at the job's address, which a
replacement for host 0 will serve, and the one at the same port of its own host. It serves either
itself if nobody else does and the address is its own.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from aiocomm._cli.launch.rendezvous import HostGroup, JobContext, open_store
from aiocomm._control import directory
from aiocomm._control.directory import Listing
from aiocomm._errors import Error
from aiocomm._net import Address
from aiocomm._net.tasks import TaskSet, within
from aiocomm._store import Store, TCPStore

#: An attempt and a pause must fit in the time that a new host 0 waits before it starts a job of its own.
_ATTEMPT_SECONDS, _PAUSE_SECONDS = 1.0, 0.1


class StoreFailover:
    """`follow` is run on each store that the job is listed in, and returns when that store is lost."""

    def __init__(self, context: JobContext, follow: Callable[[Store], Coroutine[Any, Any, None]]) -> None:
        #: The store through which this host's next rank will join.
        self.address, self.store = context.address, context.store
        self._context, self._follow = context, follow
        self._listings: dict[str, Listing] = {}
        self._enrolled: dict[TCPStore, HostGroup] = {}
        self._vacated = False
        self._tasks = TaskSet()

    def note(self, folder: str, listing: Listing) -> None:
        """Take in a group's listing, as one of this host's ranks has it."""
        if _supersedes(listing, self._listings.get(folder)):
            self._listings[folder] = listing
            for store in self._enrolled:
                self._tasks.start(self._publish(store))

    def start(self) -> None:
        """The job's first store has been lost."""
        if not self._vacated:
            self.address = self.address._replace(host=self.store.local_address)
            for address in {self._context.address, self.address}:
                self._tasks.start(self._stay_listed_at(address))

    async def vacate(self) -> None:
        """Give up this host's place in every store. If cancelled, it may stay taken in some."""
        self._vacated = True
        await asyncio.gather(*(hosts.vacate() for hosts in self._enrolled.values()), return_exceptions=True)

    def close(self) -> None:
        self._tasks.cancel()

    async def _stay_listed_at(self, address: Address) -> None:
        context = self._context
        while not self._vacated:
            with contextlib.suppress(Error, OSError):
                async with within(_ATTEMPT_SECONDS):
                    store = await open_store(context.options, address, context.token, designated=False)
                async with store:
                    await self._stay_listed_in(store, address)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _stay_listed_in(self, store: TCPStore, address: Address) -> None:
        with contextlib.closing(self._context.hosts.in_store(store)) as hosts:
            if not await hosts.enrol():
                return await hosts.outlast_store()
            self._enrolled[store] = hosts
            if address == self.address:
                self.store = store
            try:
                await self._publish(store)
                await self._follow(store)
            finally:
                del self._enrolled[store]

    async def _publish(self, store: Store) -> None:
        with contextlib.suppress(Error, OSError):
            for folder, listing in list(self._listings.items()):
                listed = await directory.is_listed(store, folder)
                if _supersedes(listing, await directory.read_listing(store, folder, 0) if listed else None):
                    await directory.publish(store, folder, listing)


def _supersedes(new: Listing, old: Listing | None) -> bool:
    return old is None or new.group_id != old.group_id or new.config.generation > old.config.generation
