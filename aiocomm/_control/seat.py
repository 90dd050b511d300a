"""A member as the monitor thread holds it: one endpoint, through all the group's generations."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Sequence
from typing import Literal

from aiocomm._control import directory, messages
from aiocomm._control.agreement import Commit
from aiocomm._control.ballot_box import BallotBox
from aiocomm._control.directory import Listing, News
from aiocomm._control.endpoint import Endpoint, Hello, Purpose
from aiocomm._control.keeper import Keeper
from aiocomm._control.link import Link
from aiocomm._control.messages import Fate, Goodbye, Message, Presence, StoreAddress, Welcome
from aiocomm._control.recovery import Call, Recovery
from aiocomm._control.roster import Card, Lineup, Newcomer
from aiocomm._control.session import Session
from aiocomm._control.tasks import Tasks, detached, finished
from aiocomm._control.venue import Venue
from aiocomm._control.witnesses import Witnesses
from aiocomm._diagnostics import Cause, Recorder, Report
from aiocomm._errors import RendezvousError

#: How long the store, or a member that has just stopped, may hold up a new generation.
_STORE_SECONDS, _OPENING_SECONDS = 1.0, 3.0


class Seat:
    def __init__(
        self, name: str, folder: str, venue: Venue, salt: bytes, ip: str, *, top_level: bool
    ) -> None:
        self.name, self.folder, self.venue, self.salt = name, folder, venue, salt
        self.endpoint = Endpoint(ip, directory.secret_of(venue.token, salt), self._connected, self._starved)
        self.card = self.endpoint.card
        try:
            self.ballot_box = BallotBox(self.card, self.endpoint.secret)
        except BaseException:
            self.endpoint.close()
            raise
        self.witnesses = Witnesses(self.endpoint, self._proved_gone)
        self.group_id = ""
        self.session: Session | None = None
        self.newcomers: dict[Link, Newcomer] = {}
        #: Why this member is out of the group, if it did not leave by choice.
        self.exclusion: RendezvousError | None = None
        self._top_level = top_level
        self._previous_lineup = ""
        self._recovery: Recovery | None = None
        self._early: list[tuple[Hello, socket.socket]] = []
        self._guests: set[Link] = set()
        self._tasks = Tasks()
        self._keeper = Keeper(venue, folder, self.card, self._listing)
        self._parting: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    def install(
        self, group_id: str, lineup: Lineup, recorder: Recorder, *, tentative: bool = False
    ) -> Session:
        rank = lineup.rank_of(self.card)
        assert rank is not None
        self.group_id = group_id
        self.ballot_box.collect(lineup.generation)
        self.witnesses.install(lineup, rank)
        self.session = Session(self, lineup, rank, recorder, tentative)
        early, self._early = self._early, []
        for hello, sock in early:
            self._connected(hello, sock)
        return self.session

    async def open(self) -> None:
        """Pass the first generation's barrier, or see it break. Cancelling ends only the wait."""
        assert self.session is not None
        opening = self.session.opening
        opening.arrive(StoreAddress(self.venue.url, self.card.id) if self.venue.hosting else None)
        await asyncio.shield(opening.settled)
        if opening.released is not None:
            self.venue.meet(opening.store, self.card)
            if self.session.roster.rank == 0:
                await finished(self._keeper.publish(), _STORE_SECONDS)

    async def reopen(self) -> None:
        """The same for a later generation, whose lowest survivor sees to the store."""
        assert self.session is not None
        session, lineup = self.session, self.session.lineup
        keeper = next(rank for rank, old in enumerate(lineup.membership.previous) if old is not None)
        address = None
        if session.roster.rank == keeper:
            await finished(self.keep_store(lineup.cards, lineup.left_out), _STORE_SECONDS)
            address = StoreAddress(self.venue.url, self.venue.host)
        opening = session.opening
        opening.arrive(address)
        opening.settled.add_done_callback(lambda _: self.venue.follow(opening.store))
        await finished(opening.settled, _OPENING_SECONDS)

    def keep_store(self, living: Sequence[Card], left_out: Sequence[str]) -> asyncio.Task[None]:
        """List the group in its store, hosting a new one if that has gone, and tell the launcher."""
        keeping = self._keeper.keep(living)
        keeping.add_done_callback(lambda _: self._post("left_out", left_out if self._top_level else ()))
        return keeping

    async def recover(self, call: Call) -> None:
        """Install the next generation. Cancelling ends only the wait."""
        if self.exclusion is not None or self._closing is not None:
            raise self.exclusion or RendezvousError(f"group {self.name!r} is closed")
        await asyncio.shield(self._recovering().enter(call))

    def amend(self, progress: int, min_size: int, grace: float | None) -> None:
        if self._recovery is not None:
            self._recovery.amend(progress, min_size, grace)

    def committed(self, previous: Lineup, lineup: Lineup) -> None:
        if self.session is not None and previous is self.session.lineup and self._closing is None:
            self._recovering().received(None, Commit(lineup))

    def move_to(self, lineup: Lineup, recorder: Recorder) -> None:
        assert self.session is not None
        self._previous_lineup, self._recovery = self.session.lineup.id, None
        self._parting = detached.start(self.session.close(None, Commit(lineup), lineup.membership.lost))
        self.install(self.group_id, lineup, recorder)
        for link, newcomer in list(self.newcomers.items()):
            self._knocked(link, newcomer)

    def exclude(self, error: RendezvousError) -> None:
        """Leave at once, which is how the others know that this rank will not vote."""
        assert self.session is not None
        self.exclusion = error
        rank = self.session.roster.rank
        if self.session.cause is None:
            self.session.fail(Cause("abort", rank, (rank,), "it was left out of the group"))
        self.close(None)

    def blame(self, lineup: Lineup, report: Report) -> None:
        self._post("blamed", [lineup.cards[rank].worker for rank in report.culprits])

    def close(self, collectives_done: int | None) -> asyncio.Task[None]:
        """Leave, in well under two seconds. The venue stays open."""
        if self._closing is None:
            self._closing = detached.start(self._close(collectives_done))
            if self._recovery is not None:
                self._recovery.abandon(self.exclusion or RendezvousError(f"group {self.name!r} is closed"))
            # Refusing calls says "gone", which must not get ahead of a goodbye or of a failure's notice.
            if self.exclusion is not None or self.session is None:
                self.endpoint.close()
        return self._closing

    async def _close(self, collectives_done: int | None) -> None:
        self._tasks.cancel()
        if self.session is not None:
            await self.session.conclude()
        self.endpoint.close()
        self.ballot_box.close()
        for _, sock in self._early:
            sock.close()
        for guest in self._guests:
            guest.close()
        self.newcomers.clear()
        if self.session is not None:
            await self.session.close(collectives_done)
            # A top-level group's listing stays, to tell a restarted rank that the group has ended.
            if not self._top_level and self.exclusion is None:
                lineup, lost = self.session.lineup, sum(f.kind != "left" for f in self.session.fates.values())
                self._keeper.sign_out(lineup.generation, len(lineup.cards) - lost)
        endings = [self._parting, *self._keeper.close(), *(guest.closed for guest in self._guests)]
        endings += self.witnesses.close()
        if unfinished := [ending for ending in endings if ending is not None]:
            await asyncio.wait(unfinished, timeout=0.5)

    def _recovering(self) -> Recovery:
        assert self.session is not None
        if self._recovery is None:
            self._recovery = Recovery(self, self.session)
        return self._recovery

    def _connected(self, hello: Hello, sock: socket.socket) -> None:
        session = self.session
        if hello.purpose in (Purpose.VISIT, Purpose.KNOCK):
            link = Link(sock, self._guest_said, self._guest_left)
            self._guests.add(link)
            opened = session is not None and (session.opening.released or session.lineup.generation)
            link.send(Presence("broken" if session and session.cause else "healthy" if opened else "joining"))
        elif hello.purpose == Purpose.WITNESS:
            self.witnesses.accept(sock)
        elif session is None or hello.generation > session.lineup.generation:
            self._early.append((hello, sock))
        elif hello.lineup == session.lineup.id and 0 <= hello.rank < session.mesh.size:
            if hello.purpose != Purpose.AGREE:
                session.accept(hello, sock)
            elif self._closing is None:
                self._recovering().mesh.add(hello.rank, sock)
            else:
                sock.close()
        elif hello.purpose == Purpose.DATA:
            sock.close()
        else:
            link = Link(sock, lambda *_: None, lambda _: None)
            if hello.lineup == self._previous_lineup:
                link.send(Commit(session.lineup))
            link.send(Goodbye(None))
            link.close()

    def _proved_gone(self) -> None:
        if self._recovery is not None:
            self._recovery.advance_soon()

    def _starved(self, error: RendezvousError) -> None:
        if self.session is not None:
            self.session.starve(error)

    def _guest_said(self, link: Link, message: Message) -> None:
        session = self.session
        if session is None:
            link.close()
            self._guests.discard(link)
        elif isinstance(message, messages.Knock):
            self._knocked(link, message.newcomer)
        elif isinstance(message, messages.Inspect):
            self._tasks.start(self._inspected(link, session, message.history))
        elif isinstance(message, messages.Obituary):
            ranks = [rank for rank, card in enumerate(session.lineup.cards) if card.worker == message.worker]
            session.liveness.learn(Fate(rank, "died", message.detail) for rank in ranks)

    def _guest_left(self, link: Link) -> None:
        self._guests.discard(link)
        if self.newcomers.pop(link, None) and self._recovery is not None:
            self._recovery.newcomers_changed()

    def _knocked(self, link: Link, newcomer: Newcomer) -> None:
        assert self.session is not None
        if self.session.lineup.rank_of(newcomer.card) is None:
            self.newcomers[link] = newcomer
            if self._recovery is not None:
                self._recovery.newcomers_changed()
        else:
            self.newcomers.pop(link, None)
            link.send(Welcome(self.session.lineup))

    async def _inspected(self, link: Link, session: Session, history: int) -> None:
        snapshot = await session.snapshot(history)
        link.send(messages.Inspection(session.lineup.generation, session.cause, snapshot))

    def _post(self, kind: Literal["left_out", "blamed"], workers: Sequence[str]) -> None:
        if any(workers):
            self._keeper.post(News(kind, self.name, tuple(filter(None, workers))))

    def _listing(self) -> Listing:
        assert self.session is not None
        seal = directory.seal_of(self.endpoint.secret)
        return Listing(self.name, self.group_id, self.salt, seal, self.session.lineup)
