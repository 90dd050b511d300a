"""Joining a group that is already running: knocking at a few of its members until one says welcome."""

from __future__ import annotations

import asyncio
import contextlib
import math

from aiocomm import _net as net
from aiocomm._control import directory, endpoint
from aiocomm._control.directory import Listing, News
from aiocomm._control.endpoint import GoneError, Hello, Purpose
from aiocomm._control.link import Conversation
from aiocomm._control.messages import Knock, Welcome
from aiocomm._control.rendezvous import Request
from aiocomm._control.roster import Card, Lineup, Newcomer
from aiocomm._control.rounds import loopback_only, other_user, wrong_token
from aiocomm._control.seat import Seat
from aiocomm._control.tasks import Tasks, finished
from aiocomm._control.venue import Venue
from aiocomm._errors import CommTimeoutError, RendezvousError
from aiocomm._store import StoreConnectionError
from aiocomm._store.base import within

#: Knocking at this many outlasts a member or two dying.
_SPONSORS = 3
_ANSWER_SECONDS, _REFRESH_SECONDS = 0.5, 0.1
#: How long a listing may name only the dead before the group is taken to have ended.
_MOURNING_SECONDS = 1.0


class Admission:
    """With `replacement`, the group's end is an error. Otherwise another may yet take its name."""

    def __init__(self, request: Request, venue: Venue, *, replacement: bool) -> None:
        self._request, self._venue, self._replacement = request, venue, replacement
        self._loop = asyncio.get_running_loop()
        self._welcome: asyncio.Future[Lineup] = self._loop.create_future()
        self._seat: Seat | None = None
        self._listing: Listing | None = None
        self._knocks = Tasks()
        #: For each member being tried, until when it counts as a sponsor.
        self._trying: dict[str, float] = {}
        self._gone: set[str] = set()

    async def run(self) -> Seat:
        """The venue must be open. Cancelling withdraws the request."""
        following = asyncio.ensure_future(self._follow_listing())
        try:
            async with within(self._request.remaining):
                await self._knock_until_welcome(following)
            following.cancel()
            lineup, seat = self._welcome.result(), self._seat
            assert seat is not None and self._listing is not None
            seat.install(self._listing.group_id, lineup, self._request.recorder)
            await seat.reopen()
            return seat
        except BaseException as error:
            if self._seat is not None:
                await asyncio.shield(self._seat.close(0))
            if isinstance(error, TimeoutError):
                raise self._timed_out() from None
            raise
        finally:
            following.cancel()
            self._knocks.cancel()

    async def _knock_until_welcome(self, following: asyncio.Task[None]) -> None:
        alive_at = self._loop.time()
        while not await finished(self._welcome, _REFRESH_SECONDS):
            if following.done():
                following.result()
            self._find_sponsors()
            if self._listing is None or any(card.id not in self._gone for card in self._listing.lineup.cards):
                alive_at = self._loop.time()
            elif self._replacement and self._loop.time() - alive_at > _MOURNING_SECONDS:
                if self._seat is not None and (worker := self._seat.card.worker):
                    await directory.post(
                        self._venue.store, News("turned_away", self._request.name, (worker,))
                    )
                raise RendezvousError(f"group {self._request.name!r} has ended: all its ranks are gone")

    async def _follow_listing(self) -> None:
        while True:
            try:
                listing = await directory.read_listing(self._venue.store, self._request.folder, math.inf)
            except StoreConnectionError:
                if not self._venue.is_tcp:
                    raise
                # A survivor may host it again at the same address.
                self._venue.given = None
                await self._venue.open(math.inf)
                continue
            if self._listing is None or listing.group_id != self._listing.group_id:
                self._take_seat(listing)
            self._listing = listing
            self._find_sponsors()
            await asyncio.sleep(_REFRESH_SECONDS if len(self._trying) < _SPONSORS else 10 * _REFRESH_SECONDS)

    def _take_seat(self, listing: Listing) -> None:
        request, venue = self._request, self._venue
        if listing.seal != directory.seal_of(directory.secret_of(venue.token, listing.salt)):
            raise wrong_token(request.name)
        host = endpoint.this_host()
        elsewhere = [card for card in listing.lineup.cards if card.host != host]
        ip = venue.local_ip(elsewhere)
        if elsewhere and any(map(net.is_loopback, [ip, *(card.ip for card in elsewhere)])):
            raise loopback_only(request.name)
        self._knocks.cancel()
        if self._seat is not None:
            self._seat.close(0)
        self._seat = Seat(request.name, request.folder, venue, listing.salt, ip, top_level=True)

    def _find_sponsors(self) -> None:
        if self._listing is None or self._seat is None:
            return
        now = self._loop.time()
        wanted = _SPONSORS - sum(until > now for until in self._trying.values())
        for card in self._listing.lineup.cards:
            if (
                wanted > 0
                and card.id not in (*self._trying, self._seat.card.id)
                and card.id not in self._gone
            ):
                wanted -= 1
                self._trying[card.id] = now + _ANSWER_SECONDS
                self._knocks.start(self._knock(self._seat, card))

    async def _knock(self, seat: Seat, card: Card) -> None:
        try:
            with contextlib.suppress(OSError, RendezvousError):
                try:
                    sock = await seat.endpoint.dial(card, Hello(Purpose.KNOCK))
                except GoneError:
                    self._gone.add(card.id)
                    self._loop.call_soon(self._find_sponsors)
                    raise
                except net.OtherUserError:
                    if not self._welcome.done():
                        self._welcome.set_exception(other_user(self._request.name))
                    raise
                self._trying[card.id] = math.inf
                with Conversation(sock) as sponsor:
                    # Without a witness, a death just after the welcome could not be proved.
                    await seat.witnesses.add_now(card)
                    sponsor.send(Knock(Newcomer(seat.card, self._request.rank)))
                    while message := await sponsor.receive():
                        if isinstance(message, Welcome) and not self._welcome.done():
                            self._welcome.set_result(message.lineup)
        finally:
            del self._trying[card.id]

    def _timed_out(self) -> CommTimeoutError:
        waited = f"waited {self._venue.timeout:g} s to be let into group {self._request.name!r}"
        if any(math.isinf(until) for until in self._trying.values()):
            return CommTimeoutError(f"{waited}, whose ranks did not call admit() or recover().")
        return CommTimeoutError(
            f"{waited}, but no such group is running at {self._venue.url or 'its store'}."
        )
