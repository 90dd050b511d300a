"""Forming a group's first generation through its store, in numbered rounds.

Each rank adds an entry to the current round, and whoever fills it, or finds a conflict in it, writes
its outcome. A store may hold the entries of ranks long dead, so a full round counts only once all
its members have answered on their control links. Otherwise the living meet in the next round.
A round costs each rank about ten store calls, whatever the size of the group.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from aiocomm import _net as net
from aiocomm._control import directory, endpoint, messages
from aiocomm._control.endpoint import visit
from aiocomm._control.roster import Card, Lineup, deal
from aiocomm._control.rounds import (
    Entry,
    Outcome,
    duplicate,
    find_conflict,
    loopback_only,
    other_user,
    wrong_token,
)
from aiocomm._control.seat import Seat
from aiocomm._control.session import Session
from aiocomm._control.tasks import log
from aiocomm._control.venue import Venue
from aiocomm._diagnostics import Recorder, name_ranks, printable
from aiocomm._errors import CommTimeoutError, Error, PeerLostError, RendezvousError
from aiocomm._store import Store, StoreConnectionError
from aiocomm._store.base import within

#: How long the holder of a disputed rank gets to answer, or to finish closing.
_PROBE_SECONDS = 2.0
_PARTING_SECONDS = 0.5
#: A roll call takes a socket for each rank, so in a larger group each knows only of its neighbours.
_LARGEST_ROLL_CALL = 256


@dataclass(frozen=True)
class Request:
    """What a process asks for when it joins."""

    name: str
    folder: str
    rank: int | None
    world_size: int | None
    deadline: float
    recorder: Recorder
    #: True to host the store unless one answers; None to do so only if its address is ours.
    hosts: bool | None = False
    #: A launcher that knows of every rank's death started exactly these ranks.
    supervised: bool = False
    #: If the store is silent, rank 0 is the one to name.
    rank_0_hosts: bool = False

    @property
    def remaining(self) -> float:
        return max(self.deadline - time.monotonic(), 0)


class Rendezvous:
    def __init__(self, request: Request, venue: Venue) -> None:
        assert request.world_size is not None
        self.seat: Seat | None = None
        self._request, self._venue, self._size = request, venue, request.world_size
        self._round: int | None = None
        self._absent: set[int] | None = None
        self._elsewhere: list[Card] = []
        self._rounds_on_loopback = self._rounds_out_of_reach = 0
        self._own_cards: set[str] = set()
        self._user = None if venue.token or net.trusted_network() else os.geteuid()

    async def run(self) -> Seat:
        """The venue must be open. Cancelling gives the round up, so that the others start another."""
        try:
            while True:
                try:
                    async with within(self._request.remaining):
                        while not await self._take_part():
                            await self._vacate()
                    assert self.seat is not None
                    return self.seat
                except StoreConnectionError as error:
                    if not self._venue.is_tcp or self._venue.given is not None:
                        raise
                    log.debug("starting over: %s", error)
                    await self._vacate()
                    await self._venue.open(self._request.remaining, host=self._request.hosts)
        except TimeoutError:
            raise await self._time_out() from None
        except BaseException as error:
            await self._give_up(None)
            if isinstance(error, Error):
                await self._venue.let_clients_go(_PARTING_SECONDS)
            raise

    @property
    def _store(self) -> Store:
        return self._venue.store

    def _key(self, leaf: str, number: int | str | None = None) -> str:
        return f"{self._request.folder}/{self._round if number is None else number}/{leaf}"

    async def _take_part(self) -> bool:
        request, store = self._request, self._store
        salt = await store.compare_set(directory.salt_key(request.folder), b"", os.urandom(32))
        ip = self._venue.local_ip(self._elsewhere)
        seat = self.seat = Seat(request.name, request.folder, self._venue, salt, ip, top_level=True)
        self._seal = directory.seal_of(seat.endpoint.secret)
        self._own_cards.add(seat.card.id)
        number = await store.add(f"{request.folder}/round", 0)
        if number and request.rank is not None:
            await self._check_rank_is_free(seat, number - 1)
        mine = Entry(messages.PROTOCOL_VERSION, self._seal, request.rank, self._size, seat.card, self._user)
        log.debug("joining group %r as rank %s in round %d", request.name, request.rank, number)
        await store.append(self._key("entries", number), messages.encode(mine))
        entries = await self._read_entries(number)
        await self._check_token(entries[: entries.index(mine)])
        self._round = number
        entries = self._ours(entries)
        if conflict := find_conflict(entries, request.name):
            alive = [await self._is_alive(entry.card) for entry in conflict[1:]]
            outcome = await self._settle(Outcome(conflict=conflict[0] if all(alive) else ""))
        elif len(entries) >= entries[0].world_size:
            outcome = await self._settle(Outcome(full=True))
        else:
            outcome = await self._await_outcome()
        if outcome.conflict:
            raise RendezvousError(printable(outcome.conflict))
        if outcome.absent is not None:
            self._absent = set(outcome.absent)
        if not outcome.full:
            return False
        if len(entries) < entries[0].world_size:
            entries = self._ours(await self._read_entries(number))
        self._round = self._absent = None
        entries = entries[: entries[0].world_size]
        return mine in entries and await self._link(seat, deal([(e.rank, e.card) for e in entries]))

    async def _link(self, seat: Seat, cards: list[Card]) -> bool:
        elsewhere = [card for card in cards if card.host != seat.card.host]
        if elsewhere and any(net.is_loopback(card.ip) for card in cards):
            self._rounds_on_loopback += 1
            if (self._elsewhere and net.is_loopback(seat.card.ip)) or self._rounds_on_loopback > 4:
                raise loopback_only(self._request.name)
            # Stale entries are no reason to listen more widely, and they do not come twice.
            self._elsewhere = elsewhere if self._rounds_on_loopback > 1 else []
            return False
        lineup = Lineup.first(cards)
        session = seat.install(lineup.id, lineup, self._request.recorder, tentative=True)
        await seat.open()
        if session.opening.released is not None:
            return True
        if session.opening.obstacle is not None:
            raise session.opening.obstacle
        self._absent = await self._silent_in(lineup)
        cause = session.cause
        if cause is not None and cause.kind == "unreachable":
            self._rounds_out_of_reach += 1
            if self._rounds_out_of_reach == 1:  # It may be the stale entry of a host that is gone.
                return False
            raise RendezvousError(
                f"rank {cause.origin} of group {seat.name!r} cannot reach {name_ranks(cause.ranks)} at "
                f"{cards[cause.ranks[0]].ip} ({cause.detail or 'no answer'}): check the firewall, "
                "or set AIOCOMM_SOCKET_IFNAME to an interface that all hosts share"
            )
        return False

    async def _read_entries(self, number: int) -> list[Entry]:
        data = bytearray(await self._store.get(self._key("entries", number)))
        try:
            return [directory.parse(body, Entry) for body in messages.split(data)]
        except messages.ProtocolError as error:
            raise RendezvousError(f"the store holds something else under our keys: {error}") from None

    def _ours(self, entries: Sequence[Entry]) -> list[Entry]:
        host = endpoint.this_host()
        # One person may have different ids on different hosts.
        return [e for e in entries if e.seal == self._seal and (e.user == self._user or e.card.host != host)]

    async def _settle(self, outcome: Outcome) -> Outcome:
        """The round's outcome, which is `outcome` if it has none yet."""
        assert self._round is not None
        key = self._key("outcome")
        data = await self._store.compare_set(key, b"", msgspec.msgpack.encode(outcome))
        await self._advance()
        await self._store.set(key, data)  # torch's older server wakes nobody for compare_set.
        return directory.parse(data, Outcome)

    async def _advance(self) -> None:
        assert self._round is not None
        await self._store.compare_set(f"{self._request.folder}/round", str(self._round), str(self._round + 1))

    async def _await_outcome(self) -> Outcome:
        store, key = self._store, self._key("outcome")
        if self._request.supervised:
            waits = [asyncio.ensure_future(store.wait([k], math.inf)) for k in (key, directory.LOST_RANK)]
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()
                await asyncio.gather(*waits, return_exceptions=True)
            if not await store.check([key]):
                lost = directory.parse(await store.get(directory.LOST_RANK), directory.LostRank)
                message = f"group {self._request.name!r} cannot form: rank {lost.rank} {lost.detail}."
                raise PeerLostError(printable(message), ranks=[lost.rank])
        outcome = directory.parse(await store.get(key, math.inf), Outcome)
        if not outcome.full and not outcome.conflict:
            await self._advance()
        return outcome

    async def _is_alive(self, card: Card, seconds: float = _PROBE_SECONDS) -> bool:
        assert self.seat is not None
        with contextlib.suppress(OSError):
            async with within(seconds), visit(card, self.seat.endpoint.secret):
                return True
        return False

    async def _check_token(self, earlier: Sequence[Entry]) -> None:
        """The latecomer is the one refused, and the others pass over its entry."""
        if earlier and not self._ours(earlier):
            for entry in earlier:
                with contextlib.suppress(OSError):
                    async with within(_PROBE_SECONDS):
                        (await endpoint.connect(entry.card, entry.card.host == endpoint.this_host())).close()
                    raise (other_user if entry.seal == self._seal else wrong_token)(self._request.name)

    async def _check_rank_is_free(self, seat: Seat, previous: int) -> None:
        for entry in self._ours(await self._read_entries(previous)):
            if entry.rank == self._request.rank and entry.card.id not in self._own_cards:
                presence = None
                with contextlib.suppress(OSError):
                    async with within(_PROBE_SECONDS), visit(entry.card, seat.endpoint.secret) as holder:
                        presence = await holder.receive()
                        if presence != messages.Presence("broken"):
                            await holder.receive()
                        presence = None
                if presence is not None:
                    raise RendezvousError(duplicate(seat.name, entry, seat.card))

    async def _vacate(self) -> None:
        seat, self.seat, self._round = self.seat, None, None
        if seat is not None:
            await asyncio.shield(seat.close(0))

    async def _give_up(self, absent: tuple[int, ...] | None) -> None:
        with contextlib.suppress(Error, OSError):
            async with within(_PARTING_SECONDS):
                if self._round is not None:
                    await self._settle(Outcome(absent=absent))
        await self._vacate()

    async def _silent_in(self, lineup: Lineup) -> set[int] | None:
        """What a rank that gave `lineup` up found in its roll call."""
        key = self._key("silent", lineup.id)
        if not await self._store.check([key]):
            return None
        return directory.parse(await self._store.get(key), set[int])

    async def _call_roll(self, session: Session) -> set[int]:
        """Who holds up a full round. It is noted for the others, lest they blame this rank for going."""
        lineup, silent = session.lineup, set(session.opening.awaited())
        if len(lineup.cards) <= _LARGEST_ROLL_CALL:
            alive = await asyncio.gather(*(self._is_alive(card, _PARTING_SECONDS) for card in lineup.cards))
            silent = {rank for rank, answered in enumerate(alive) if not answered}
        with contextlib.suppress(Error, OSError):
            async with within(_PARTING_SECONDS):
                key, ours = self._key("silent", lineup.id), msgspec.msgpack.encode(silent)
                return directory.parse(await self._store.compare_set(key, b"", ours), set[int])
        return silent

    async def _find_absent(self) -> set[int]:
        if self.seat is not None and self.seat.session is not None:
            return await self._call_roll(self.seat.session)
        known = self._absent or set()
        try:
            async with within(_PARTING_SECONDS):
                if self._round is None:
                    await self._store.check([])
                    return known
                entries = self._ours(await self._read_entries(self._round))
        except (Error, OSError):
            return known or ({0} if self._request.rank_0_hosts else set())
        free = sorted(set(range(self._size)) - {entry.rank for entry in entries})
        missing = set(free[sum(entry.rank is None for entry in entries) :])
        # Ranks that have timed out before this one did come.
        return missing & known or missing

    async def _time_out(self) -> CommTimeoutError:
        request, size, ranks = self._request, self._size, tuple(sorted(await self._find_absent()))
        await self._give_up(ranks)
        await self._venue.let_clients_go(_PARTING_SECONDS / 2)
        return CommTimeoutError(
            f"joining group {request.name!r} of {size} ranks at {self._venue.url or 'its store'} waited "
            f"{self._venue.timeout:g} s for {name_ranks(ranks) if ranks else 'the others'}. "
            "Check that every rank has started, with the same address, name and world size.",
            ranks=ranks,
        )
