"""Keeping a group findable: its listing in the store, and a store to hold that listing.

A group works without any of this, so nothing here raises.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from aiocomm import _net as net
from aiocomm._control import directory
from aiocomm._control.directory import Listing, News
from aiocomm._control.roster import Card
from aiocomm._control.tasks import detached, log
from aiocomm._control.venue import Venue
from aiocomm._errors import Error
from aiocomm._store import StoreConnectionError
from aiocomm._store.base import pauses

_NEVER_SET = "aiocomm/never"


class Keeper:
    """One member's errands to the store. `listing` describes the group as it is now."""

    def __init__(self, venue: Venue, folder: str, card: Card, listing: Callable[[], Listing]) -> None:
        self._venue, self._folder, self._card, self._listing = venue, folder, card, listing
        self._errands: set[asyncio.Task[None]] = set()
        self._signpost: asyncio.Task[None] | None = None
        self._closed = False

    def publish(self) -> asyncio.Task[None]:
        return self._run(self._publish(self._venue))

    def keep(self, living: Sequence[Card]) -> asyncio.Task[None]:
        """Publish, hosting a new store if the old one is gone or its host is not among `living`."""
        return self._run(self._keep(living))

    def post(self, news: News) -> None:
        async def post() -> None:
            await directory.post(await self._venue.connected(), news)

        self._run(post())

    def sign_out(self, generation: int, expected: int) -> None:
        """Count this member as gone. The last of `expected` removes the listing."""
        earlier = list(self._errands)

        async def sign_out() -> None:
            if earlier:
                await asyncio.wait(earlier)  # One of them may be about to list the group.
            await directory.sign_out(await self._venue.connected(), self._folder, generation, expected)

        self._run(sign_out())

    def close(self) -> list[asyncio.Task[None]]:
        """Gives the errands that are still under way."""
        self._closed = True
        if self._signpost is not None:
            self._signpost.cancel()
        return list(self._errands)

    def _run(self, errand: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def run() -> None:
            try:
                await errand
            except (Error, OSError) as error:
                log.info("group %r goes on without its store: %s", self._listing().name, error)

        return self._start(run())

    def _start(self, errand: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = detached.start(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)
        return task

    async def _publish(self, venue: Venue) -> None:
        await directory.publish(await venue.connected(), self._folder, self._listing())

    async def _keep(self, living: Sequence[Card]) -> None:
        venue = self._venue
        if venue.hosting:
            venue.host = self._card.id
        if not venue.is_tcp:
            return await self._publish(venue)
        if not await self._publish_in_place(living) and not self._closed:
            await venue.take_over(self._card)
            await self._publish(venue)
        if self._signpost is not None:
            self._signpost.cancel()
        if venue.first_url not in (None, venue.url) and not self._closed:
            self._signpost = self._start(self._stay_listed_at_first_address())

    async def _publish_in_place(self, living: Sequence[Card]) -> bool:
        venue = self._venue
        if venue.host is None or any(card.id == venue.host for card in living):
            for _ in ("on the old connection", "on a new one"):
                with contextlib.suppress(StoreConnectionError):
                    await self._publish(venue)
                    return True
                venue.disconnect()
        return False

    async def _stay_listed_at_first_address(self) -> None:
        """A restarted script knows no other. Its port was held, as by a stopped rank or another group."""
        first = Venue(self._venue.first_url, self._venue.token, self._venue.timeout)
        with contextlib.closing(first):
            for pause in pauses(0.02, 0.5):
                try:
                    await first.open(math.inf, host=True)
                    await self._publish(first)
                    await first.store.wait([_NEVER_SET], math.inf)
                except (net.AddressNotLocalError, net.AuthenticationError):
                    return
                except (Error, OSError) as error:
                    log.debug("no store at %s to list the group in: %s", first.url, error)
                await asyncio.sleep(pause)
