"""Drives one generation's agreement on the next: its links, its clock, and what follows from its end."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from aiocomm._control.agreement import (
    BLAMED_GRACE,
    LINK_GRACE,
    SILENCE,
    Agreement,
    Ballot,
    Commit,
    Dismiss,
    Ready,
    Refusal,
    Vote,
)
from aiocomm._control.connectivity import counterparts
from aiocomm._control.endpoint import GoneError, Purpose
from aiocomm._control.lag import round_trip
from aiocomm._control.link import Link
from aiocomm._control.mesh import Mesh, neighbours
from aiocomm._control.messages import Goodbye, Message
from aiocomm._control.probes import Probes
from aiocomm._control.roster import Card, Lineup, Newcomer, reseat
from aiocomm._control.session import Session
from aiocomm._control.tasks import detached
from aiocomm._diagnostics import Recorder, name_ranks
from aiocomm._errors import CommTimeoutError, RendezvousError

if TYPE_CHECKING:
    from aiocomm._control.seat import Seat

_TICK_SECONDS = 0.05
_REJOIN = "To take part again, close the group and call init_process_group(..., join=True)"


class Call(NamedTuple):
    """A call to `recover` or `admit`, and the recorder for the generation that it leads to."""

    progress: int
    min_size: int
    grace: float | None
    recorder: Recorder


class RecoveryTimeoutError(CommTimeoutError, RendezvousError):
    """Too few ranks came in time. The recovery stays open, and `recover()` can wait for it again."""


class Recovery:
    def __init__(self, seat: Seat, session: Session) -> None:
        self._seat, self._session, self._lineup = seat, session, session.lineup
        self._loop = asyncio.get_running_loop()
        rank = session.roster.rank
        self.mesh = Mesh(seat.endpoint, self._lineup, rank, Purpose.AGREE, self)
        self._on_one_host = self._lineup.on_one_host
        hosts = [card.host for card in self._lineup.cards]
        self._agreement = Agreement(rank, hosts, self._draft, self._announce, self._loop.time())
        # A handshake takes three round trips, and each may have to be repeated.
        self._agreement.silence += 6 * round_trip(session.mesh)
        peers = counterparts(hosts, rank) | neighbours(rank, len(hosts)) | session.dialled
        afar = {peer: self._lineup.cards[peer] for peer in peers if hosts[peer] != hosts[rank]}
        self._probes = Probes(afar, self.advance_soon)
        self._agreement.set_newcomers(seat.newcomers.values())
        seat.ballot_box.collect(self._lineup.generation)  # Anyone on the host can fill it with rubbish.
        self._call: Call | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.Handle | None = None
        self._called = 0.0
        self._calling_for: frozenset[int] | None = None
        self._unreachable: set[int] = set()
        self._refused: set[int] = set()
        self._over = False

    def enter(self, call: Call) -> asyncio.Future[None]:
        """The future is done once the next generation is installed and open."""
        timeout, self._called = self._seat.venue.timeout, self._loop.time()
        patience = (timeout, min(timeout, BLAMED_GRACE)) if call.grace is None else (call.grace, call.grace)
        self._call = call
        if self._waiter is None or self._waiter.done():
            self._waiter = self._loop.create_future()
        links = frozenset(self._probes.unreached), LINK_GRACE + self._agreement.silence - SILENCE
        self._agreement.become_ready(
            Ready(call.progress, call.min_size, *patience, self._blamed(), *links), self._called
        )
        waiter = self._waiter
        self._advance()
        return waiter

    def amend(self, progress: int, min_size: int, grace: float | None) -> None:
        if self._call is not None:
            self.enter(Call(progress, min_size, grace, self._call.recorder))

    def newcomers_changed(self) -> None:
        self._agreement.set_newcomers(self._seat.newcomers.values())
        self.advance_soon()

    def abandon(self, error: Exception) -> None:
        self._stop()
        self._answer(error)

    def link_added(self, link: Link) -> None:
        pass

    def received(self, link: Link | None, message: Message) -> None:
        if isinstance(message, Goodbye):
            if self._agreement.outcome is None:
                self._exclude("the others have gone on without it")
        elif isinstance(message, Vote):
            self._agreement.receive(-1 if link is None else link.peer, message, self._loop.time())
            self.advance_soon()

    def link_ended(self, link: Link) -> None:
        # A refusal will tell more than the end did.
        self.mesh.connect(link.peer)

    def dial_failed(self, peer: int, error: Exception) -> None:
        if isinstance(error, GoneError):
            self._refused.add(peer)
            self.advance_soon()
        if isinstance(error, OSError):
            self._unreachable.add(peer)

    def _announce(self, ballot: Ballot) -> Ballot | None:
        if not self._on_one_host:
            self._seat.witnesses.announce(ballot)
        elif self._agreement.leader == self.mesh.rank:
            others = (card for card in self._lineup.cards if card.id != self._seat.card.id)
            return self._seat.ballot_box.exchange(others, self._lineup.generation, ballot)
        return ballot

    def _find_gone(self, now: float) -> None:
        ended = {fate.rank for fate in self._session.fates.values() if fate.kind != "unreachable"}
        if self._on_one_host:
            # The ballot box makes up for the ballots that are not known here.
            return self._agreement.mark_gone(ended | self._refused, Ballot(), now)
        self._agreement.mark_absent(ended & self._refused)
        for rank, card in enumerate(self._lineup.cards):
            if (ballot := self._seat.witnesses.last_ballot(card, self._lineup.generation)) is not None:
                self._agreement.mark_gone([rank], ballot, now)

    def _draft(self, progress: Mapping[int, int], newcomers: Sequence[Newcomer]) -> Lineup:
        seated, membership = reseat(self._lineup.cards, progress, newcomers)
        return Lineup(
            secrets.token_hex(8), self._lineup.generation + 1, seated, membership, self._left_out(seated)
        )

    def _left_out(self, seated: Sequence[Card]) -> tuple[str, ...]:
        """Workers for a launcher to end: not one that closed the group, or still holds another rank."""
        closed = {rank for rank, fate in self._session.fates.items() if fate.kind == "left"}
        workers = {card.worker for rank, card in enumerate(self._lineup.cards) if rank not in closed}
        return tuple(sorted(workers - {card.worker for card in seated} - {""}))

    def _blamed(self) -> frozenset[int]:
        """The ranks that have been waited for already."""
        blamed = {rank for rank, fate in self._session.fates.items() if fate.kind == "unreachable"}
        report = self._session.report
        if report and report.cause and report.cause.kind in ("timeout", "cancelled", "unreachable"):
            blamed.update(report.culprits)
        return frozenset(blamed | self._unreachable)

    def advance_soon(self) -> None:
        """Take in everything that has arrived in this turn of the loop before acting on any of it."""
        self._schedule(self._loop.call_soon(self._advance))

    def _schedule(self, timer: asyncio.Handle | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = timer

    def _advance(self) -> None:
        if self._over:
            return
        agreement, now = self._agreement, self._loop.time()
        self._find_gone(now)
        agreement.revise(self._blamed(), frozenset(self._probes.unreached))
        for peer, vote in agreement.advance(now):
            if peer >= 0:
                self.mesh.send(peer, vote, replace=True)
        match agreement.outcome:
            case None:
                self._schedule(self._loop.call_later(_TICK_SECONDS, self._advance))
                self._wait_on(now)
            case Commit(lineup):
                self._commit(lineup)
            case Dismiss():
                self._exclude("it did not call recover() in time, and the others went on without it")
            case Refusal(ready, silent):
                self._exclude(
                    f"{name_ranks(ready)} cannot go on without a majority. Nothing proves "
                    f"{name_ranks(silent)} dead, and ranks that are only stopped or cut off by a network "
                    "partition may form the group themselves"
                )

    def _wait_on(self, now: float) -> None:
        agreement, timeout = self._agreement, self._seat.venue.timeout
        short_at = agreement.short_at
        if agreement.survivors not in (None, self._calling_for):
            # Newcomers need a store to find the group by, and a launcher starts them only for ranks left out.
            self._calling_for = agreement.survivors
            staying = [self._lineup.cards[rank] for rank in agreement.survivors or ()]
            self._seat.keep_store(staying, self._left_out(staying))
        if self._call is None or now - self._called < timeout:
            return
        waited = f"the recovery of group {self._seat.name!r} waited {now - self._called:.1f} s"
        if short_at is not None:
            message = f"{waited} for newcomers: it has {short_at} of the ranks that min_size asks for"
            self._answer(RecoveryTimeoutError(message, ranks=agreement.gone | self._session.fates.keys()))
        elif now - self._called > timeout + (self._call.grace or timeout) + 10 * SILENCE:
            self._answer(RecoveryTimeoutError(f"{waited}, and its ranks cannot all reach each other"))

    def _commit(self, lineup: Lineup) -> None:
        if self._call is None or lineup.rank_of(self._seat.card) is None:
            reason = f"the others formed generation {lineup.generation} without it"
            if apart := sorted(self._probes.unreached.keys() & set(lineup.membership.previous)):
                reason += f", and it cannot connect to {name_ranks(apart)}: check the network between them"
            return self._exclude(reason)
        self._stop()
        self._seat.move_to(lineup, self._call.recorder)
        detached.start(self._seat.reopen()).add_done_callback(lambda _: self._answer(None))

    def _exclude(self, reason: str) -> None:
        who = f"rank {self.mesh.rank} was left out of group {self._seat.name!r}"
        self._seat.exclude(RendezvousError(f"{who}: {reason}. {_REJOIN}."))

    def _answer(self, error: Exception | None) -> None:
        if self._waiter is not None and not self._waiter.done():
            if error is None:
                self._waiter.set_result(None)
            else:
                self._waiter.set_exception(error)

    def _stop(self) -> None:
        self._over = True
        self._schedule(None)
        self._probes.close()
        self.mesh.close()
