"""Drives one generation's agreement on the next: its links, its clock, and what follows from its end."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from aiocomm._control import timeouts
from aiocomm._control.mesh.endpoint import ControlLink, Endpoint, GoneError, Purpose
from aiocomm._control.mesh.links import Mesh, neighbours, round_trip
from aiocomm._control.messages import (
    Ballot,
    Commit,
    Dismiss,
    Goodbye,
    Message,
    PeerStatus,
    Ready,
    Refusal,
    Vote,
)
from aiocomm._control.recovery.agreement import Agreement, counterparts
from aiocomm._control.recovery.evidence import BallotBox, Probes, Witnesses
from aiocomm._control.timeouts import BLAMED_GRACE, LINK_GRACE, SILENCE
from aiocomm._control.view import Configuration, Newcomer, PeerInfo, assign_ranks
from aiocomm._diagnostics import Recorder, Report, name_ranks
from aiocomm._errors import CommTimeoutError, RendezvousError
from aiocomm._net.tasks import detached

_REJOIN = "To take part again, close the group and call init_process_group(..., join=True)"


class RecoveryCall(NamedTuple):
    """A call to `recover` or `admit`, and the recorder for the generation that it leads to."""

    progress: int
    min_size: int
    grace: float | None
    recorder: Recorder
    #: The ranks that have said that they are leaving, whose goodbyes may still be on their way.
    leaving: frozenset[int] = frozenset()


class RecoveryTimeoutError(CommTimeoutError, RendezvousError):
    """Too few ranks came in time. The recovery stays open, and `recover()` can wait for it again."""


class RecoveryHost(Protocol):
    """The member on whose behalf a recovery runs."""

    name: str
    info: PeerInfo
    timeout: float
    endpoint: Endpoint
    witnesses: Witnesses
    ballot_box: BallotBox
    newcomers: dict[ControlLink, Newcomer]

    def keep_store(self, living: Sequence[PeerInfo], left_out: Sequence[str]) -> object: ...

    def move_to(self, config: Configuration, recorder: Recorder) -> None: ...

    async def reopen(self) -> None: ...

    def exclude(self, error: RendezvousError) -> None: ...


class Recovery:
    def __init__(
        self,
        agent: RecoveryHost,
        control: Mesh,
        statuses: Mapping[int, PeerStatus],
        dialled: set[int],
        report: asyncio.Future[Report],
    ) -> None:
        """The arguments after `agent` are those of the generation that is ending."""
        self._agent, self._config, self._statuses, self._report = agent, control.config, statuses, report
        self._loop = asyncio.get_running_loop()
        rank = control.rank
        self.mesh = Mesh(agent.endpoint, self._config, rank, Purpose.AGREE, self)
        self._on_one_host = self._config.on_one_host
        hosts = [info.host for info in self._config.peers]
        self._agreement = Agreement(rank, hosts, self._draft, self._announce, self._loop.time())
        # A handshake takes three round trips, and each may have to be repeated.
        self._agreement.silence += 6 * round_trip(control)
        peers = counterparts(hosts, rank) | neighbours(rank, len(hosts)) | dialled
        afar = {peer: self._config.peers[peer] for peer in peers if hosts[peer] != hosts[rank]}
        self._probes = Probes(agent.endpoint, afar, self.advance_soon)
        self._agreement.set_newcomers(agent.newcomers.values())
        agent.ballot_box.collect(self._config.generation)  # Anyone on the host can fill it with rubbish.
        self._call: RecoveryCall | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.Handle | None = None
        self._called = 0.0
        self._calling_for: frozenset[int] | None = None
        self._unreachable: set[int] = set()
        self._refused: set[int] = set()
        self._over = False

    def enter(self, call: RecoveryCall) -> asyncio.Future[None]:
        """The future is done once the next generation is installed and open."""
        timeout, self._called = self._agent.timeout, self._loop.time()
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
            self.enter(self._call._replace(progress=progress, min_size=min_size, grace=grace))

    def newcomers_changed(self) -> None:
        self._agreement.set_newcomers(self._agent.newcomers.values())
        self.advance_soon()

    def abandon(self, error: Exception) -> None:
        self._stop()
        self._answer(error)

    def link_added(self, link: ControlLink) -> None:
        pass

    def received(self, link: ControlLink | None, message: Message) -> None:
        if isinstance(message, Goodbye):
            if self._agreement.outcome is None:
                self._exclude("the others have gone on without it")
        elif isinstance(message, Vote):
            self._agreement.receive(-1 if link is None else link.peer, message, self._loop.time())
            self.advance_soon()

    def link_ended(self, link: ControlLink) -> None:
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
            self._agent.witnesses.announce(ballot)
        elif self._agreement.leader == self.mesh.rank:
            others = (info for info in self._config.peers if info.id != self._agent.info.id)
            return self._agent.ballot_box.exchange(others, self._config.generation, ballot)
        return ballot

    def _find_gone(self, now: float) -> None:
        ended = {status.rank for status in self._statuses.values() if status.kind != "unreachable"}
        if self._on_one_host:
            # The ballot box makes up for the ballots that are not known here.
            return self._agreement.mark_gone(ended | self._refused, Ballot(), now)
        self._agreement.mark_absent(ended & self._refused)
        for rank, info in enumerate(self._config.peers):
            if (ballot := self._agent.witnesses.last_ballot(info, self._config.generation)) is not None:
                self._agreement.mark_gone([rank], ballot, now)

    def _draft(self, progress: Mapping[int, int], newcomers: Sequence[Newcomer]) -> Configuration:
        members, membership = assign_ranks(self._config.peers, progress, newcomers)
        return Configuration(
            secrets.token_hex(8), self._config.generation + 1, members, membership, self._left_out(members)
        )

    def _left_out(self, members: Sequence[PeerInfo]) -> tuple[str, ...]:
        """Workers for a launcher to end: not one that closed the group, or still holds another rank."""
        closed = {rank for rank, status in self._statuses.items() if status.kind == "left"}
        closed.update(self._call.leaving if self._call else ())
        workers = {info.worker for rank, info in enumerate(self._config.peers) if rank not in closed}
        return tuple(sorted(workers - {info.worker for info in members} - {""}))

    def _blamed(self) -> frozenset[int]:
        """The ranks that have been waited for already."""
        blamed = {rank for rank, status in self._statuses.items() if status.kind == "unreachable"}
        report = self._report.result() if self._report.done() else None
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
                self._schedule(self._loop.call_later(timeouts.AGREEMENT_TICK, self._advance))
                self._wait_on(now)
            case Commit(config):
                self._commit(config)
            case Dismiss():
                self._exclude("it did not call recover() in time, and the others went on without it")
            case Refusal(ready, silent):
                self._exclude(
                    f"{name_ranks(ready)} cannot go on without a majority. Nothing proves "
                    f"{name_ranks(silent)} dead, and ranks that are only stopped or cut off by a network "
                    "partition may form the group themselves"
                )

    def _wait_on(self, now: float) -> None:
        agreement, timeout = self._agreement, self._agent.timeout
        short_at = agreement.short_at
        if agreement.survivors not in (None, self._calling_for):
            # Newcomers need a store to find the group by, and a launcher starts them only for ranks left out.
            self._calling_for = agreement.survivors
            staying = [self._config.peers[rank] for rank in agreement.survivors or ()]
            self._agent.keep_store(staying, self._left_out(staying))
        if self._call is None or now - self._called < timeout:
            return
        waited = f"the recovery of group {self._agent.name!r} waited {now - self._called:.1f} s"
        if short_at is not None:
            message = f"{waited} for newcomers: it has {short_at} of the ranks that min_size asks for"
            self._answer(RecoveryTimeoutError(message, ranks=agreement.gone | self._statuses.keys()))
        elif now - self._called > timeout + (self._call.grace or timeout) + 10 * SILENCE:
            self._answer(RecoveryTimeoutError(f"{waited}, and its ranks cannot all reach each other"))

    def _commit(self, config: Configuration) -> None:
        if self._call is None or config.rank_of(self._agent.info) is None:
            reason = f"the others formed generation {config.generation} without it"
            if apart := sorted(self._probes.unreached.keys() & set(config.membership.previous)):
                reason += f", and it cannot connect to {name_ranks(apart)}: check the network between them"
            return self._exclude(reason)
        self._stop()
        self._agent.move_to(config, self._call.recorder)
        detached.start(self._agent.reopen()).add_done_callback(lambda _: self._answer(None))

    def _exclude(self, reason: str) -> None:
        who = f"rank {self.mesh.rank} was left out of group {self._agent.name!r}"
        self._agent.exclude(RendezvousError(f"{who}: {reason}. {_REJOIN}."))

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
