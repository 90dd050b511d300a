"""Gathering every rank's snapshot over the control links, and spreading the report on a failure.

A request floods the mesh, and each answer goes back the way its request came. Of the ranks that
start to collect for one failure, the lowest carries on. If its report does not come, the others take
over. In the end a rank writes a report by itself, so one always comes.

A rank that does not answer in time can be blamed. So a rank does not count the time in which it was
paused itself, and one that finds its links slow has everyone wait longer.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any

import msgspec

from aiocomm import _diagnostics as diagnostics
from aiocomm._compat import RLock
from aiocomm._control import timeouts
from aiocomm._control.failure.patience import Patience
from aiocomm._control.mesh.endpoint import ControlLink
from aiocomm._control.mesh.links import LagMeter, Mesh, neighbours
from aiocomm._control.messages import Delay, PeerStatus, ReportNotice, SnapshotReply, SnapshotRequest
from aiocomm._diagnostics import Absence, Cause, RankIdentity, Report, Snapshot
from aiocomm._net.tasks import TaskSet
from aiocomm._runtime.shielding import shielded

_MOST_ROUTES = 256
_TAKEOVERS = 2
#: A delay is worth passing on if it is longer than this many seconds, and than the last by this factor.
_LEAST_DELAY, _LONGER = 0.03, 1.25


def _names_culprits(cause: Cause) -> bool:
    return cause.kind in ("died", "left", "abort", "exception")


def _blames_silence(cause: Cause) -> bool:
    """Whether an answer that comes too late can change who is blamed."""
    return cause.kind in ("timeout", "cancelled", "mismatch")


class FirstCause:
    """Why a generation broke. Any thread may use it."""

    def __init__(self) -> None:
        self.cause: Cause | None = None
        self._lock = RLock()  # A signal handler may abort the group.

    def adopt(self, cause: Cause) -> Cause:
        """After the first cause, only a lower `doomed_from` counts."""
        with self._lock:
            known, doomed = self.cause or cause, cause.doomed_from
            if doomed is not None and (known.doomed_from is None or doomed < known.doomed_from):
                known = msgspec.structs.replace(known, doomed_from=doomed)
            self.cause = known
            return known


class SnapshotCollector:
    """One rank's part in all the collections of snapshots of one generation."""

    def __init__(
        self,
        mesh: Mesh,
        place: RankIdentity,
        statuses: Mapping[int, PeerStatus],
        failure: FirstCause,
        snapshot: Callable[[int], Coroutine[Any, Any, Snapshot]],
        on_report: Callable[[Report], None],
    ) -> None:
        self._mesh, self._place, self._statuses, self._failure = mesh, place, statuses, failure
        self._snapshot, self._on_report = snapshot, on_report
        self._loop = asyncio.get_running_loop()
        self.report: asyncio.Future[Report] = self._loop.create_future()
        self._tasks, self._gathering = TaskSet(), TaskSet()
        self._serials = itertools.count()
        self._routes: dict[tuple[int, int], ControlLink | None] = {}
        self._answers: dict[int, tuple[dict[int, Snapshot], asyncio.Event]] = {}
        self._leading: SnapshotRequest | None = None
        self._delay = 0.0
        self._first_snapshot: asyncio.Task[Snapshot] | None = None

    def open(self, cause: Cause, *, ours: bool) -> None:
        """Call it once, on first learning of the failure."""
        history = diagnostics.history_to_save(self._mesh.size)
        self._first_snapshot = self._tasks.start(self._snapshot(history))
        self._tasks.start(self._await_report(cause, self._first_snapshot))
        if _blames_silence(cause):
            self._watch_network(self.report.done)
        if ours or self._is_first_witness(cause):
            self._gathering.start(self._volunteer(cause))

    def close(self) -> None:
        """A failure that is still open gets the report that this rank can write alone."""
        self._tasks.cancel()
        self._gathering.cancel()
        if self._failure.cause is not None and not self.report.done():
            self.report.set_result(self._judge(self._failure.cause, {}, []))

    def catch_up(self, link: ControlLink) -> None:
        if self.report.done():
            link.send(ReportNotice(self.report.result()))
        elif self._leading is not None:
            link.send(self._leading)
        if self._delay:
            link.send(Delay(self._delay))

    def peer_gone(self, rank: int) -> None:
        for _, changed in self._answers.values():
            changed.set()
        cause, leading = self._failure.cause, self._leading
        if cause and leading and leading.origin == rank and rank not in self._mesh.links:
            self._gathering.start(self._gather(cause, self._attempt + 1))

    def received(
        self, link: ControlLink | None, message: SnapshotRequest | SnapshotReply | ReportNotice | Delay
    ) -> None:
        if isinstance(message, Delay):
            if message.seconds > max(_LEAST_DELAY, _LONGER * self._delay):
                self._delay = message.seconds
                self._mesh.flood(message, link)
        elif isinstance(message, ReportNotice):
            self._conclude(message.report, link)
        elif isinstance(message, SnapshotRequest):
            self._requested(link, message)
        elif route := self._routes.get((message.origin, message.serial)):
            route.send(message)
        elif message.origin == self._mesh.rank and message.serial in self._answers:
            answers, changed = self._answers[message.serial]
            answers[message.rank] = message.snapshot
            changed.set()

    async def survey(self) -> Report:
        """The report on a group that works. Cancelling is harmless."""
        if (report := await self._survey()).conclusive:
            return report
        await asyncio.sleep(diagnostics.PATIENCE)  # a wait that has just begun may be the usual jitter
        return await self._survey()

    async def _survey(self) -> Report:
        with self._requesting(None) as (answers, changed):
            patience = Patience(timeouts.SNAPSHOTS, lambda: self._delay)
            await _wait(changed, lambda: self._heard_all(answers), patience)
        return self._judge(None, answers, self._absences(None, answers, blame_silence=True))

    def _requested(self, link: ControlLink | None, request: SnapshotRequest) -> None:
        if (request.origin, request.serial) in self._routes:
            return
        if request.attempt is not None:
            if self.report.done() or (self._leading and _precedence(request) < _precedence(self._leading)):
                return
            self._leading = request
            if link is not None:
                self._gathering.cancel()
        self._routes[request.origin, request.serial] = link
        if len(self._routes) > _MOST_ROUTES:
            del self._routes[next(iter(self._routes))]
        self._mesh.flood(request, link)
        self._tasks.start(self._reply(request))
        if request.attempt is None:
            until = self._loop.time() + timeouts.SNAPSHOTS
            self._watch_network(lambda: self._loop.time() > until + self._delay)

    def _watch_network(self, enough: Callable[[], bool]) -> None:
        async def watch() -> None:
            meter = LagMeter(self._mesh)
            while not enough():
                self.received(None, Delay(meter.measure()))
                await asyncio.sleep(timeouts.LAG_PERIOD)

        if not self._mesh.config.on_one_host:
            self._tasks.start(watch())

    async def _reply(self, request: SnapshotRequest) -> None:
        first = self._first_snapshot
        if first and request.attempt is not None and request.serial < 0:
            snapshot = await shielded(first)
        else:
            snapshot = await self._snapshot(request.history)
        if request.attempt is None or request is self._leading:
            self.received(None, SnapshotReply(request.origin, request.serial, self._mesh.rank, snapshot))

    @contextlib.contextmanager
    def _requesting(
        self, attempt: int | None, *, fresh: bool = True
    ) -> Iterator[tuple[dict[int, Snapshot], asyncio.Event]]:
        # A negative serial asks for the snapshot that each rank took when it heard of the failure.
        serial = next(self._serials) if fresh else ~next(self._serials)
        history = 0 if attempt is None else diagnostics.history_to_save(self._mesh.size)
        self._answers[serial] = ({}, asyncio.Event())
        try:
            self._requested(None, SnapshotRequest(self._mesh.rank, serial, attempt, history))
            yield self._answers[serial]
        finally:
            del self._answers[serial]

    @property
    def _attempt(self) -> int:
        return (self._leading and self._leading.attempt) or 0

    def _delay_for(self, cause: Cause) -> float:
        return self._delay if _blames_silence(cause) else 0.0

    def _awaits_launcher(self) -> bool:
        """Whether a launcher is about to say how a dead rank ended."""
        peers = self._mesh.config.peers
        return any(
            s.kind == "died" and not s.detail and peers[s.rank].worker for s in self._statuses.values()
        )

    def _heard_all(self, answers: dict[int, Snapshot]) -> bool:
        return len(answers) + sum(rank not in answers for rank in self._statuses) >= self._mesh.size

    def _is_first_witness(self, cause: Cause) -> bool:
        """All of a rank's neighbours see it die, and each request costs a flood and N answers."""
        if cause.kind != "died" or not cause.ranks:
            return False
        witnesses = neighbours(cause.ranks[0], self._mesh.size) - self._statuses.keys()
        return self._mesh.rank == min(witnesses, default=self._mesh.rank)

    async def _volunteer(self, cause: Cause) -> None:
        if cause.kind == "died" and not self._is_first_witness(cause):
            await asyncio.sleep(timeouts.COLLECTOR_BACKOFF)
        if self._leading is None:
            await self._gather(cause, 0)

    async def _gather(self, cause: Cause, attempt: int) -> None:
        if self._leading and _precedence(self._leading) >= (attempt, -self._mesh.rank):
            return
        snapshots: dict[int, Snapshot] = {}
        seconds = timeouts.BRIEF_SNAPSHOTS if _names_culprits(cause) else timeouts.SNAPSHOTS
        patience, for_launcher = (
            Patience(seconds, lambda: self._delay_for(cause)),
            Patience(timeouts.EXIT_STATUS),
        )
        while not self.report.done():
            with self._requesting(attempt, fresh=bool(snapshots)) as (answers, changed):
                await _wait(changed, lambda: self._heard_all(answers), patience)
                await _wait(changed, lambda: not self._awaits_launcher(), for_launcher)
            snapshots |= answers
            absences = self._absences(cause, snapshots, blame_silence=not _names_culprits(cause))
            report = self._judge(cause, snapshots, absences)
            if cause.kind == "mismatch" and not report.conclusive and not self._heard_all(snapshots):
                self.received(None, Delay(timeouts.DECIDING_SNAPSHOTS))
            if report.conclusive or patience.left() < 2 * timeouts.SNAPSHOT_RETRY:
                diagnostics.save_report(report, snapshots.values(), absences)
                self._on_report(report)
                return self._conclude(report, None)
            await asyncio.sleep(timeouts.SNAPSHOT_RETRY)

    async def _await_report(self, cause: Cause, own: asyncio.Task[Snapshot]) -> None:
        seconds = timeouts.BRIEF_REPORT if _names_culprits(cause) else timeouts.REPORT
        # Where the culprit follows from the snapshots, one rank's own would not show it.
        for takeovers_left in range(_TAKEOVERS if _blames_silence(cause) else 0, -1, -1):
            attempt = self._attempt
            if await Patience(seconds, lambda: 1.5 * self._delay_for(cause)).finished(self.report):
                return
            ours = self._leading is not None and self._leading.origin == self._mesh.rank
            if takeovers_left and self._attempt == attempt and not ours:
                self._gathering.start(self._gather(cause, attempt + 1))
            seconds *= 2  # A large group may need longer, and each takeover starts afresh.
        snapshots = {self._mesh.rank: own.result()} if own.done() and not own.exception() else {}
        report = self._judge(cause, {}, [])
        try:
            report = self._judge(cause, snapshots, self._absences(cause, snapshots))
        finally:
            # The collector's report may yet reach the others, so this one is not passed on.
            self.report.set_result(report)

    def _absences(
        self, cause: Cause | None, snapshots: dict[int, Snapshot], *, blame_silence: bool = False
    ) -> list[Absence]:
        statuses, named = self._statuses, cause.ranks if cause else ()
        # A rank that answered and then went is a witness like any other.
        absences = [
            Absence(r, f.kind, f.detail) for r, f in statuses.items() if r in named or r not in snapshots
        ]
        if blame_silence:
            unheard = set(range(self._mesh.size)) - statuses.keys() - snapshots.keys()
            absences += [Absence(rank, "silent") for rank in sorted(unheard)]
        return absences

    def _judge(self, cause: Cause | None, snapshots: dict[int, Snapshot], absences: list[Absence]) -> Report:
        return diagnostics.diagnose(
            self._place.name, self._place.generation, self._mesh.size, cause, snapshots.values(), absences
        )

    def _conclude(self, report: Report, source: ControlLink | None) -> None:
        if not self.report.done():
            self._mesh.flood(ReportNotice(report), source)
            self.report.set_result(report)
            if source is not None:
                self._gathering.cancel()


async def _wait(changed: asyncio.Event, enough: Callable[[], bool], patience: Patience) -> None:
    for seconds in patience.steps():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not enough():
                    await changed.wait()
                    changed.clear()
                return


def _precedence(request: SnapshotRequest) -> tuple[int, int]:
    return request.attempt or 0, -request.origin
