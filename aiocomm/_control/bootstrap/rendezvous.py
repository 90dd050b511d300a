"""Forming a group's first generation through its store, in numbered rounds.

Each rank adds an entry to the current round, and whoever fills it, or finds a conflict in it, writes
its outcome. A store may hold the entries of ranks long dead, so a full round counts only once all
its members have answered on their control links. Otherwise the living meet in the next round.
A round costs each rank about ten store calls, whatever the size of the group.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from aiocomm import _net as net
from aiocomm._control import directory, messages, timeouts
from aiocomm._control.agent import Agent
from aiocomm._control.bootstrap import environment
from aiocomm._control.bootstrap.negotiation import LinkFailure, Negotiation, Standing, remedy
from aiocomm._control.directory import wrong_token
from aiocomm._control.mesh import binding, endpoint
from aiocomm._control.mesh.endpoint import visit
from aiocomm._control.store_manager import StoreManager
from aiocomm._control.view import Configuration, PeerInfo, assign_first_ranks
from aiocomm._diagnostics import Cause, Recorder, name_ranks, printable
from aiocomm._errors import CommTimeoutError, Error, PeerLostError, RendezvousError
from aiocomm._net import SHARE_A_TOKEN
from aiocomm._net.tasks import within
from aiocomm._runtime.shielding import shielded
from aiocomm._store import Store, StoreConnectionError

#: A roll call takes a socket for each rank, so in a larger group each knows only of its neighbours.
_LARGEST_ROLL_CALL = 256

log = logging.getLogger("aiocomm.control")


class RoundEntry(msgspec.Struct, frozen=True, rename={"fingerprint": "seal", "info": "card"}):
    """Stores outlive versions, so the fields keep the keys that they were first stored under."""

    version: int
    fingerprint: bytes
    rank: int | None
    world_size: int
    info: PeerInfo
    #: With no token, the only user of its host that it will link with.
    user: int | None = None
    standing: Standing = Standing()
    trusted_network: bool = False


class RoundOutcome(msgspec.Struct, frozen=True):
    """The round is full, or is refused for `conflict`, or else was given up."""

    full: bool = False
    conflict: str = ""
    #: Who had not come, if a rank gave the round up because its time ran out.
    absent: tuple[int, ...] | None = None


def find_conflict(entries: Sequence[RoundEntry], name: str) -> tuple[str, RoundEntry, RoundEntry] | None:
    """The first disagreement among the entries that would make up the group."""
    first, holders = entries[0], dict[int, RoundEntry]()
    for entry in entries[: first.world_size]:
        if entry.version != first.version:
            problem = (
                f"speak protocol versions {first.version} and {entry.version}: {directory.ANOTHER_VERSION}"
            )
            return f"the ranks of group {name!r} {problem}", first, entry
        if entry.trusted_network != first.trusted_network:
            trusting, wary = (first, entry) if first.trusted_network else (entry, first)
            problem = f"{_whose(trusting.info)} trusts the network, and {_whose(wary.info)} does not"
            return f"in group {name!r}, {problem}: {directory.SAME_TRUST}", first, entry
        if entry.world_size != first.world_size:
            return _disputed_size(name, first, entry), first, entry
        if entry.rank is not None and (holder := holders.setdefault(entry.rank, entry)) is not entry:
            return duplicate(name, holder, entry.info), holder, entry
    return None


def _whose(info: PeerInfo) -> str:
    return printable(f"pid {info.process.partition('/')[0]} at {info.ip}")


def _disputed_size(name: str, first: RoundEntry, second: RoundEntry) -> str:
    return (
        f"the world size of group {name!r} is disputed: {_whose(first.info)} says {first.world_size}, and "
        f"{_whose(second.info)} says {second.world_size}. Give every rank the same world_size"
    )


def duplicate(name: str, holder: RoundEntry, info: PeerInfo) -> str:
    return (
        f"duplicate rank: {_whose(holder.info)} and {_whose(info)} both claim rank {holder.rank} of group "
        f"{name!r}. Give each process its own rank, and each group that is open at once its own name="
    )


def _still_open(name: str) -> str:
    return (
        f"this process still has group {name!r} open, and joining again would make a duplicate rank. Close "
        "it first with pg.close(), as before running a notebook's cell again, or give this one another name="
    )


def other_user(name: str) -> RendezvousError:
    return RendezvousError(f"group {name!r} belongs to another user: {SHARE_A_TOKEN}")


def _broken_link(cause: Cause | None, config: Configuration) -> LinkFailure:
    if cause is None:
        return LinkFailure("their links closed")
    rank, detail = cause.ranks[0], cause.detail or "it closed"
    addresses = ", ".join(map(str, config.peers[rank].addresses))
    return LinkFailure(f"rank {cause.origin} lost its link with rank {rank} at {addresses} ({detail})")


@dataclass(frozen=True)
class JoinOptions:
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
    def __init__(self, options: JoinOptions, stores: StoreManager) -> None:
        assert options.world_size is not None
        self.agent: Agent | None = None
        self._options, self._stores, self._size = options, stores, options.world_size
        self._round: int | None = None
        self._absent: set[int] | None = None
        self._config: Configuration | None = None
        self._store_is_silent = False
        self._own_ids: set[str] = set()
        self._user = None if stores.token or net.trusted_network() else os.geteuid()

    async def run(self) -> Agent:
        """The store manager must be open. Cancelling gives the round up, so that the others start another."""
        self._negotiation = Negotiation(self._options.name, self._stores)
        try:
            while True:
                try:
                    async with within(self._options.remaining):
                        while not await self._take_part():
                            await self._withdraw()
                    assert self.agent is not None
                    return self.agent
                except StoreConnectionError as error:
                    if not self._stores.is_tcp or self._stores.given is not None:
                        raise
                    if self._negotiation.exhausted:  # Its host has come to the same verdict.
                        raise self._negotiation.error() from None
                    log.debug("starting over: %s", error)
                    await self._withdraw()
                    await self._stores.open(self._options.remaining, host=self._options.hosts)
        except TimeoutError:
            raise await self._time_out() from None
        except BaseException as error:
            await self._give_up(None)
            if isinstance(error, Error):
                await self._stores.let_clients_go(timeouts.GIVING_UP)
            raise
        finally:
            self._negotiation.close()

    @property
    def _store(self) -> Store:
        return self._stores.store

    def _key(self, leaf: str, number: int | str | None = None) -> str:
        return f"{self._options.folder}/{self._round if number is None else number}/{leaf}"

    async def _take_part(self) -> bool:
        options, store = self._options, self._store
        salt = await store.compare_set(directory.salt_key(options.folder), b"", os.urandom(32))
        place = await self._negotiation.binding(options.remaining - timeouts.GIVING_UP)
        agent = self.agent = Agent(options.name, options.folder, self._stores, salt, place, top_level=True)
        self._fingerprint = directory.fingerprint_of(agent.endpoint.secret)
        self._own_ids.add(agent.info.id)
        number = await store.add(f"{options.folder}/round", 0)
        if number:
            previous = self._ours(await self._read_entries(number - 1))
            await self._let_earlier_versions_go_first(previous, number)
            await self._check_rank_is_free(
                agent, [e for e in previous if e.version == messages.PROTOCOL_VERSION]
            )
        mine = RoundEntry(
            messages.PROTOCOL_VERSION,
            self._fingerprint,
            options.rank,
            self._size,
            agent.info,
            self._user,
            self._negotiation.standing,
            net.trusted_network(),
        )
        log.debug("joining group %r as rank %s in round %d", options.name, options.rank, number)
        await store.append(self._key("entries", number), messages.encode(mine))
        entries = await self._read_entries(number)
        await self._check_token(entries[: entries.index(mine)])
        self._round = number
        entries = self._ours(entries)
        if conflict := find_conflict(entries, options.name):
            alive = [
                await self._is_alive(entry.info)
                if entry.version == mine.version
                else await endpoint.is_running(entry.info, timeouts.RANK_PROBE)
                for entry in conflict[1:]
            ]
            outcome = await self._settle(RoundOutcome(conflict=conflict[0] if all(alive) else ""))
        elif len(entries) >= entries[0].world_size:
            outcome = await self._settle(RoundOutcome(full=True))
        else:
            with self._stores.following_address(directory.salt_key(options.folder), salt, options.hosts):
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
        return mine in entries and await self._link(agent, entries)

    async def _link(self, agent: Agent, entries: Sequence[RoundEntry]) -> bool:
        negotiation, members = self._negotiation, [(entry.standing, entry.info) for entry in entries]
        if not negotiation.proceed(members):
            return False
        config = self._config = Configuration.first(assign_first_ranks([(e.rank, e.info) for e in entries]))
        failure = await negotiation.check(agent.endpoint, members, config.peers)
        if failure is None:
            current = agent.install(config.id, config, self._options.recorder, tentative=True)
            await agent.open()
            if current.barrier.released is not None:
                return True
            if current.barrier.obstacle is not None:
                raise current.barrier.obstacle
            failure = _broken_link(current.cause, config)
        # It is noted before this rank withdraws, which would make others fail too.
        noted = await self._store.compare_set(
            self._key("failure", config.id), b"", msgspec.msgpack.encode(failure)
        )
        negotiation.failed(directory.parse(noted, LinkFailure))
        self._absent = await self._silent_in(config)
        return False

    async def _read_entries(self, number: int) -> list[RoundEntry]:
        data = bytearray(await self._store.get(self._key("entries", number)))
        try:
            return [directory.parse(body, RoundEntry) for body in net.split_frames(data)]
        except net.ProtocolError as error:
            raise RendezvousError(f"the store holds something else under our keys: {error}") from None

    def _ours(self, entries: Sequence[RoundEntry]) -> list[RoundEntry]:
        host = binding.this_host()
        # One person may have different ids on different hosts. If only one names a user, that is a conflict.
        return [
            e
            for e in entries
            if e.fingerprint == self._fingerprint
            and (
                e.user == self._user or None in (e.user, self._user) or not binding.may_be_here(e.info, host)
            )
        ]

    async def _settle(self, outcome: RoundOutcome) -> RoundOutcome:
        """The round's outcome, which is `outcome` if it has none yet."""
        assert self._round is not None
        key = self._key("outcome")
        data = await self._store.compare_set(key, b"", msgspec.msgpack.encode(outcome))
        await self._advance()
        await self._store.set(key, data)  # torch's older server wakes nobody for compare_set.
        return directory.parse(data, RoundOutcome)

    async def _advance(self) -> None:
        assert self._round is not None
        await self._store.compare_set(f"{self._options.folder}/round", str(self._round), str(self._round + 1))

    async def _await_outcome(self) -> RoundOutcome:
        store, key = self._store, self._key("outcome")
        if self._options.supervised:
            waits = [asyncio.ensure_future(store.wait([k], math.inf)) for k in (key, directory.LOST_RANK)]
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()
                await asyncio.gather(*waits, return_exceptions=True)
            if not await store.check([key]):
                lost = directory.parse(await store.get(directory.LOST_RANK), directory.LostRank)
                message = f"group {self._options.name!r} cannot form: rank {lost.rank} {lost.detail}."
                raise PeerLostError(printable(message), ranks=[lost.rank])
        outcome = directory.parse(await store.get(key, math.inf), RoundOutcome)
        if not outcome.full and not outcome.conflict:
            await self._advance()
        return outcome

    async def _is_alive(self, info: PeerInfo, seconds: float = timeouts.RANK_PROBE) -> bool:
        assert self.agent is not None
        with contextlib.suppress(OSError):
            async with within(seconds), visit(info, self.agent.endpoint.secret):
                return True
        return False

    async def _check_token(self, earlier: Sequence[RoundEntry]) -> None:
        """The latecomer is the one refused, and the others pass over its entry."""
        if earlier and not self._ours(earlier):
            for entry in earlier:
                if await endpoint.is_running(entry.info, timeouts.RANK_PROBE):
                    raise (other_user if entry.fingerprint == self._fingerprint else wrong_token)(
                        self._options.name
                    )

    async def _let_earlier_versions_go_first(self, previous: Sequence[RoundEntry], number: int) -> None:
        """The later of two ranks tells both of their conflict, but version 1 would take us for dead."""
        met = any(entry.info.id in self._own_ids for entry in previous)
        if met and any(entry.version < messages.PROTOCOL_VERSION for entry in previous):
            with contextlib.suppress(CommTimeoutError):
                await self._store.wait([self._key("entries", number)], timeouts.RANK_PROBE)

    async def _check_rank_is_free(self, agent: Agent, previous: Sequence[RoundEntry]) -> None:
        for entry in previous:
            rank, ours = self._options.rank, entry.info.process == agent.info.process
            if (ours if rank is None else entry.rank == rank) and entry.info.id not in self._own_ids:
                state = None
                with contextlib.suppress(OSError):
                    async with (
                        within(timeouts.RANK_PROBE),
                        visit(entry.info, agent.endpoint.secret) as holder,
                    ):
                        state = await holder.receive()
                        if state != messages.MemberState("broken"):
                            await holder.receive()
                        state = None
                if state is not None:
                    raise RendezvousError(
                        _still_open(agent.name) if ours else duplicate(agent.name, entry, agent.info)
                    )

    async def _withdraw(self) -> None:
        agent, self.agent, self._round = self.agent, None, None
        self._config = None
        if agent is not None:
            await shielded(agent.close(0))

    async def _give_up(self, absent: tuple[int, ...] | None) -> None:
        with contextlib.suppress(Error, OSError):
            async with within(timeouts.GIVING_UP):
                if self._round is not None:
                    await self._settle(RoundOutcome(absent=absent))
        await self._withdraw()

    async def _silent_in(self, config: Configuration) -> set[int] | None:
        """What a rank that gave `config` up found in its roll call."""
        key = self._key("silent", config.id)
        if not await self._store.check([key]):
            return None
        return directory.parse(await self._store.get(key), set[int])

    async def _call_roll(self, config: Configuration) -> set[int]:
        """Who holds up a full round. It is noted for the others, lest they blame this rank for going."""
        current = self.agent and self.agent.current
        silent = set(current.barrier.awaited() if current else ())
        if len(config.peers) <= _LARGEST_ROLL_CALL:
            alive = await asyncio.gather(*(self._is_alive(info, timeouts.GIVING_UP) for info in config.peers))
            silent = {rank for rank, answered in enumerate(alive) if not answered}
        with contextlib.suppress(Error, OSError):
            async with within(timeouts.GIVING_UP):
                key, ours = self._key("silent", config.id), msgspec.msgpack.encode(silent)
                return directory.parse(await self._store.compare_set(key, b"", ours), set[int])
        return silent

    async def _find_absent(self) -> set[int]:
        if self._config is not None:
            return await self._call_roll(self._config)
        # Across hosts, a rank that others could not reach is named among the silent.
        known = (self._absent or set()) - ({self._options.rank} if self._negotiation.across_hosts else set())
        try:
            async with within(timeouts.GIVING_UP):
                if self._round is None:
                    await self._store.check([self._options.folder])  # any key: for none, etcd is not asked
                    return known
                entries = self._ours(await self._read_entries(self._round))
        except (Error, OSError):
            self._store_is_silent = True
            return known or ({0} if self._options.rank_0_hosts else set())
        free = sorted(set(range(self._size)) - {entry.rank for entry in entries})
        missing = set(free[sum(entry.rank is None for entry in entries) :])
        # Ranks that have timed out before this one did come.
        return missing & known or missing

    async def _time_out(self) -> CommTimeoutError:
        options, size, ranks = self._options, self._size, tuple(sorted(await self._find_absent()))
        advice = await self._advice(ranks)
        await self._give_up(ranks)
        await self._stores.let_clients_go(timeouts.GIVING_UP / 2)
        return CommTimeoutError(
            f"joining group {options.name!r} of {size} ranks at {self._stores.url or 'its store'} waited "
            f"{self._stores.timeout:g} s for {name_ranks(ranks) if ranks else 'the others'}. {advice}",
            ranks=ranks,
        )

    async def _advice(self, absent: Sequence[int]) -> str:
        config, failure = self._config, self._negotiation.failure
        if config is not None and absent and not config.on_one_host:
            addresses = printable(", ".join(map(str, config.peers[absent[0]].addresses)), 2000)
            return (
                f"Rank {absent[0]} came to the store, but does not answer at {addresses}: it is stopped, "
                f"gone, or out of reach. {remedy(self._stores)}"
            )
        if failure is not None and not failure.untried and self._negotiation.across_hosts:
            return (
                f"All had come to the store, but {printable(failure.reason, 2000)}: it is gone, or out of "
                f"reach. {remedy(self._stores)}"
            )
        if self._store_is_silent:
            return "The store has stopped answering: check that it is running, and can be reached."
        advice = "Check that every rank has started, with the same address, name and world size."
        return advice if environment.on_one_host() else advice + await self._stores.why_unreachable()
