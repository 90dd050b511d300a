"""A member as the monitor thread holds it. Nothing here may be called from another thread.

An `Agent` lasts from joining to leaving, and has a `GenerationAgent` for each generation in turn.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import os
import socket
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Literal, TypeVar

import msgspec

from aiocomm import _diagnostics as diagnostics
from aiocomm import _net as net
from aiocomm._control import directory, launcher, messages, timeouts
from aiocomm._control.directory import Listing, News
from aiocomm._control.events import EventQueue
from aiocomm._control.failure.collector import FirstCause, SnapshotCollector
from aiocomm._control.failure.liveness import Liveness
from aiocomm._control.failure.patience import Patience
from aiocomm._control.mesh.binding import Binding
from aiocomm._control.mesh.collectives import Exchange, PeerGoneError, StartupBarrier, topic_of
from aiocomm._control.mesh.endpoint import ControlLink, Endpoint, Hello, Purpose
from aiocomm._control.mesh.links import Mesh, children, neighbours
from aiocomm._control.messages import (
    Commit,
    FailureNotice,
    Goodbye,
    JoinAccepted,
    MemberState,
    Message,
    PeerStatus,
    StoreAddress,
)
from aiocomm._control.recovery.driver import Recovery, RecoveryCall
from aiocomm._control.recovery.evidence import BallotBox, Witnesses
from aiocomm._control.store_manager import Registrar, StoreManager
from aiocomm._control.view import Configuration, GroupView, Newcomer, PeerInfo
from aiocomm._diagnostics import Cause, RankIdentity, Recorder, Report, Snapshot, Subject, name_ranks
from aiocomm._errors import AbortedError, CommTimeoutError, Error, RendezvousError
from aiocomm._net import trusted_network
from aiocomm._net.tasks import TaskSet, detached, finished, within
from aiocomm._runtime.shielding import shielded

log = logging.getLogger("aiocomm.control")
T = TypeVar("T")


_open: set[GenerationAgent] = set()
os.register_at_fork(after_in_child=_open.clear)


class GenerationAgent:
    """A member's share of one generation: its links, its first failure, and the events for its group."""

    def __init__(
        self, owner: Agent, config: Configuration, rank: int, recorder: Recorder, tentative: bool
    ) -> None:
        self.name, self.config, self.recorder = owner.name, config, recorder
        self.view = GroupView(owner.group_id, config.generation, rank, config.peers)
        processes = tuple(info.process for info in config.peers)
        self.place = RankIdentity(owner.group_id, owner.name, config.generation, rank, processes)
        self.failure = FirstCause()
        self.mesh = Mesh(owner.endpoint, config, rank, Purpose.CONTROL, self)
        self.barrier = StartupBarrier(self.mesh, owner.witnesses.dialled)
        self.liveness = Liveness(self.mesh, self._peer_gone, self._vouched)
        self.statuses = self.liveness.statuses
        blame = functools.partial(owner.blame, config)
        self.collector = SnapshotCollector(
            self.mesh, self.place, self.statuses, self.failure, self.snapshot, blame
        )
        #: The peers that this rank has needed a data link to.
        self.dialled: set[int] = set()
        self._owner, self._tentative = owner, tentative
        self._exchange = Exchange(self.mesh)
        self.events = EventQueue()
        self._tasks = TaskSet()
        self._told: Cause | None = None
        self._when_broken: list[Callable[[], None]] = []
        self._watched = neighbours(rank, self.mesh.size)
        self._settled: dict[int, asyncio.Future[None]] = {}
        self._over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.collector.report.add_done_callback(lambda done: self.events.post("on_report", done.result()))
        _open.add(self)

    @property
    def cause(self) -> Cause | None:
        return self.failure.cause

    @property
    def report(self) -> Report | None:
        return self.collector.report.result() if self.collector.report.done() else None

    def lost(self, peer: int, subject: Subject | None, doomed_from: int | None) -> None:
        self._tasks.start(self._explain_loss(peer, subject, doomed_from))

    def when_broken(self, callback: Callable[[], None]) -> None:
        if self._told:
            return callback()
        self._when_broken.append(callback)

    async def snapshot(self, history: int) -> Snapshot:
        others = [(other.place, other.recorder) for other in _open if other is not self]
        subject = self.cause.subject if self.cause else None
        return await diagnostics.take_snapshot(
            self.recorder, self.place, others, history=history, subject=subject
        )

    async def all_gather(self, key: str, value: bytes, ranks: Sequence[int]) -> list[bytes]:
        ranks = list(ranks)
        for child in children(ranks.index(self.mesh.rank), len(ranks)):
            self.mesh.connect(ranks[child])
        try:
            return await self._unless_over(self._exchange.all_gather(key, value, ranks))
        except PeerGoneError as error:
            await self._explain_loss(error.peer, None, None)
            raise await self._why_over() from None

    async def absent_from(self, key: str, ranks: Sequence[int], seconds: float) -> list[int]:
        """Those of `ranks` that do not say within `seconds` that they are inside this exchange."""
        topic = topic_of(key, ranks)
        asking = {rank: self._tasks.start(self._exchange.is_inside(rank, topic)) for rank in ranks}
        await Patience(seconds).finished(asyncio.gather(*asking.values(), return_exceptions=True))
        return [
            rank for rank, task in asking.items() if task.cancel() or task.cancelled() or not task.result()
        ]

    def starve(self, error: RendezvousError) -> None:
        """This process has no descriptor for a link."""
        self.barrier.obstacle = error
        self.fail(Cause("backend", self.mesh.rank, (self.mesh.rank,), str(error)))

    def accept(self, hello: Hello, sock: socket.socket) -> None:
        if hello.purpose == Purpose.DATA:
            self.events.post("on_link", hello.rank, hello.channel, sock)
        else:
            self.mesh.add(hello.rank, sock)

    async def conclude(self) -> None:
        """Wait for the report, if there is a failure: the others need our answer and our relaying."""
        if self.cause is not None and not self._provisional and not self._over.done():
            self.fail(self.cause)
            await finished(self.collector.report, 1.0)

    async def close(
        self, collectives_done: int | None, last_word: Message | None = None, to: Sequence[int] = ()
    ) -> None:
        """Say goodbye. Even a stopped rank finds `last_word` when it wakes."""
        for peer in to:
            if last_word is not None and peer in self.mesh.links:
                self.mesh.send(peer, last_word)
        await self.conclude()
        if not self._over.done():
            self._over.set_result(None)
            _open.discard(self)
            for part in (self._tasks, self.barrier):
                part.cancel()
            self.collector.close()
            self.liveness.close()
            self.events.close()
            self._when_broken.clear()
            if not self._provisional:
                self.mesh.flood(Goodbye(collectives_done))
        if closing := self.mesh.close():
            await asyncio.wait(closing)

    def link_added(self, link: ControlLink) -> None:
        self.barrier.catch_up(link)
        if self._told is not None:
            link.send(FailureNotice(self._told))
        self.liveness.catch_up(link)
        self.collector.catch_up(link)

    def received(self, link: ControlLink, message: Message) -> None:
        match message:
            case messages.Linked() | messages.Release():
                self.barrier.received(link, message)
            case FailureNotice(cause):
                self.fail(cause, link)
            case messages.PeerStatuses(statuses):
                self.liveness.learn(statuses)
            case Goodbye(collectives_done):
                self.liveness.said_goodbye(link.peer, collectives_done)
            case (
                messages.SnapshotRequest()
                | messages.SnapshotReply()
                | messages.ReportNotice()
                | messages.Delay()
            ):
                self.collector.received(link, message)
            case messages.GatherValues() | messages.GatherProbe() | messages.GatherProbeReply():
                self._exchange.received(link.peer, message)
            case Commit(config):
                self._owner.committed(self.config, config)

    def link_ended(self, link: ControlLink) -> None:
        if link.ending == "corrupt":
            cause = Cause("corrupt", self.mesh.rank, (link.peer, self.mesh.rank), link.corruption)
            self.fail(cause)
            # The other way may be sound, and a close with no goodbye would look like our death.
            link.send(FailureNotice(self._told or cause))
            link.send(Goodbye(None))
            self.mesh.connect(link.peer)  # Both ends are alive, and the report needs their answers.
        else:
            self.liveness.link_ended(link)

    def dial_failed(self, peer: int, error: Exception) -> None:
        if isinstance(error, RendezvousError):
            self.starve(error)
        else:
            self.liveness.dial_failed(peer, error, may_have_left=self.barrier.released is not None)

    @property
    def _provisional(self) -> bool:
        """While the first generation may still be given up, a failure only sends ranks to a new round."""
        return self._tentative and self.barrier.released is None

    def _vouched(self, peer: int) -> bool:
        # A first round's entries may be those of ranks long dead, whose hosts refuse as a matter of course.
        info, owner = self.config.peers[peer], self._owner
        return self._provisional or info.host == owner.endpoint.info.host or owner.witnesses.saw_end(info)

    def fail(self, cause: Cause, source: ControlLink | None = None) -> None:
        """Break the generation, and tell the peers."""
        if self._over.done():
            return self.collector.close()
        if (cause := self.failure.adopt(cause)) == self._told:
            return
        first, self._told = self._told is None, cause
        self.mesh.flood(FailureNotice(cause))
        self.barrier.give_up()
        if self._provisional:
            return
        if first:
            self.collector.open(cause, ours=source is None)
            self.liveness.repair()
        # The snapshot, which `open` has scheduled, must see the operations before they are failed.
        asyncio.get_running_loop().call_soon(self.events.post, "on_cause", cause)
        while self._when_broken:
            try:
                self._when_broken.pop(0)()
            except Exception:
                log.exception("a backend failed while aborting")

    def _peer_gone(self, status: PeerStatus) -> None:
        if status.kind == "left":
            if status.rank in self._watched:
                self.events.post("on_left", status.rank, status.collectives_done)
        elif self._told is None:
            self.fail(Cause(status.kind, self.mesh.rank, (status.rank,), status.detail))
        self._exchange.peer_gone(status.rank)
        self.collector.peer_gone(status.rank)
        if (settled := self._settled.get(status.rank)) and not settled.done():
            settled.set_result(None)

    def _is_gone(self, peer: int) -> bool:
        return peer in self.statuses and peer not in self.mesh.links

    def watch(self, peer: int) -> None:
        if peer not in self._watched and peer != self.mesh.rank:
            self._watched.add(peer)
            if self._is_gone(peer):
                self._peer_gone(self.statuses[peer])
            elif peer not in self.statuses:
                self.mesh.connect(peer)

    async def _explain_loss(self, peer: int, subject: Subject | None, doomed_from: int | None) -> None:
        if self._told is None and not self._is_gone(peer):
            self.watch(peer)
            settled = self._settled.setdefault(peer, asyncio.get_running_loop().create_future())
            self._when_broken.append(lambda: None if settled.done() else settled.set_result(None))
            await Patience(timeouts.EXPLANATION).finished(settled)
        status = self.statuses.get(peer) or PeerStatus(peer, "unreachable", "a data link with it closed")
        self.fail(Cause(status.kind, self.mesh.rank, (peer,), status.detail, subject, doomed_from))

    async def dial(
        self, peer: int, channel: int, local: bool, result: concurrent.futures.Future[socket.socket]
    ) -> None:
        hello = Hello(Purpose.DATA, self.config.id, self.config.generation, self.mesh.rank, channel)
        self.dialled.add(peer)
        dialling = self._owner.endpoint.dial(self.config.peers[peer], hello, tcp=not local)
        try:
            sock = await self._unless_over(dialling, even_broken=True)
        except (OSError, Error) as error:
            if isinstance(error, RendezvousError):
                self.starve(error)
            if result.set_running_or_notify_cancel():
                result.set_exception(ConnectionError(f"cannot reach rank {peer}: {error}"))
        else:
            if result.set_running_or_notify_cancel():
                result.set_result(sock)
            else:
                sock.close()

    async def _unless_over(self, coroutine: Coroutine[Any, Any, T], even_broken: bool = False) -> T:
        task = asyncio.ensure_future(coroutine)
        try:
            ends: list[asyncio.Future[Any]] = [
                task,
                self._over,
                *([] if even_broken else [self.collector.report]),
            ]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
        finally:
            task.cancel()
        raise await self._why_over()

    async def _why_over(self) -> Exception:
        if self._told is None:
            return AbortedError(f"generation {self.config.generation} of group {self.name!r} is over")
        return diagnostics.error_for(await shielded(self.collector.report))

    async def diagnose(self) -> Report:
        if self._told is None:
            survey = await self.collector.survey()
            if self._told is None:
                return survey
        return await shielded(self.collector.report)


class Agent:
    """One endpoint, through all of a group's generations."""

    def __init__(
        self, name: str, folder: str, stores: StoreManager, salt: bytes, binding: Binding, *, top_level: bool
    ) -> None:
        self.name, self.folder, self.stores, self.salt = name, folder, stores, salt
        self.endpoint = Endpoint(
            binding, directory.secret_of(stores.token, salt), self._connected, self._starved
        )
        self.info, self.timeout = self.endpoint.info, stores.timeout
        try:
            self.ballot_box = BallotBox(self.info, self.endpoint.secret)
        except BaseException:
            self.endpoint.close()
            raise
        self.witnesses = Witnesses(self.endpoint, self._proved_gone)
        self.group_id = ""
        self.current: GenerationAgent | None = None
        self.newcomers: dict[ControlLink, Newcomer] = {}
        #: Why this member is out of the group, if it did not leave by choice.
        self.exclusion: RendezvousError | None = None
        self._top_level = top_level
        self._updates_launcher = False
        self._previous_config = ""
        self._recovery: Recovery | None = None
        self._early: list[tuple[Hello, socket.socket]] = []
        self._visitors: set[ControlLink] = set()
        self._tasks = TaskSet()
        self._registrar = Registrar(stores, folder, self.endpoint, self._listing)
        self._parting: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    def install(
        self, group_id: str, config: Configuration, recorder: Recorder, *, tentative: bool = False
    ) -> GenerationAgent:
        rank = config.rank_of(self.info)
        assert rank is not None
        self.group_id = group_id
        self.ballot_box.collect(config.generation)
        self.witnesses.install(config, rank)
        self.current = GenerationAgent(self, config, rank, recorder, tentative)
        early, self._early = self._early, []
        for hello, sock in early:
            self._connected(hello, sock)
        return self.current

    async def open(self) -> None:
        """Pass the first generation's barrier, or see it break. Cancelling ends only the wait."""
        assert self.current is not None
        barrier = self.current.barrier
        barrier.arrive(StoreAddress(self.stores.url, self.info.id) if self.stores.hosting else None)
        await shielded(barrier.settled)
        if barrier.released is not None:
            self.stores.meet(barrier.store, self.info)
            if self.current.view.rank == 0:
                await finished(self._registrar.publish(), timeouts.REGISTRATION)

    async def reopen(self) -> None:
        """The same for a later generation, whose lowest survivor sees to the store."""
        assert self.current is not None
        current, config = self.current, self.current.config
        lowest = next(rank for rank, old in enumerate(config.membership.previous) if old is not None)
        address = None
        if current.view.rank == lowest:
            await finished(self.keep_store(config.peers, config.left_out), timeouts.REGISTRATION)
            address = StoreAddress(self.stores.url, self.stores.host)
        barrier = current.barrier
        barrier.arrive(address)
        barrier.settled.add_done_callback(
            lambda _: self.stores.follow(barrier.store, config.peers, self.endpoint)
        )
        await finished(barrier.settled, timeouts.LATER_BARRIER)
        if self._updates_launcher:
            await self.update_launcher()

    async def update_launcher(self) -> None:
        """Tell `aiocomm run` this member's rank, now and in each later generation. Cancelling is harmless."""
        assert self.current is not None
        self._updates_launcher = True
        update = launcher.RankUpdate(self.info.worker, self.current.view.rank, self.folder, self._listing())
        await launcher.send_update(update)

    def keep_store(self, living: Sequence[PeerInfo], left_out: Sequence[str]) -> asyncio.Task[None]:
        """List the group in its store, hosting a new one if that has gone, and tell the launcher."""
        keeping = self._registrar.keep(living)
        keeping.add_done_callback(lambda _: self._post("left_out", left_out if self._top_level else ()))
        return keeping

    async def recover(self, call: RecoveryCall) -> None:
        """Install the next generation. Cancelling ends only the wait."""
        if self.exclusion is not None or self._closing is not None:
            raise self.exclusion or RendezvousError(f"group {self.name!r} is closed")
        await shielded(self._recovering().enter(call))

    def amend(self, progress: int, min_size: int, grace: float | None) -> None:
        if self._recovery is not None:
            self._recovery.amend(progress, min_size, grace)

    def committed(self, previous: Configuration, config: Configuration) -> None:
        if self.current is not None and previous is self.current.config and self._closing is None:
            self._recovering().received(None, Commit(config))

    def move_to(self, config: Configuration, recorder: Recorder) -> None:
        assert self.current is not None
        self._previous_config, self._recovery = self.current.config.id, None
        self._parting = detached.start(self.current.close(None, Commit(config), config.membership.lost))
        self.install(self.group_id, config, recorder)
        for link, newcomer in list(self.newcomers.items()):
            self._join_requested(link, newcomer)

    def exclude(self, error: RendezvousError) -> None:
        """Leave at once, which is how the others know that this rank will not vote."""
        assert self.current is not None
        self.exclusion = error
        rank = self.current.view.rank
        if self.current.cause is None:
            self.current.fail(Cause("abort", rank, (rank,), "it was left out of the group"))
        self.close(None)

    def blame(self, config: Configuration, report: Report) -> None:
        self._post("blamed", [config.peers[rank].worker for rank in report.culprits])

    def close(self, collectives_done: int | None) -> asyncio.Task[None]:
        """Leave, in well under two seconds. The store manager stays open."""
        if self._closing is None:
            self._closing = detached.start(self._close(collectives_done))
            if self._recovery is not None:
                self._recovery.abandon(self.exclusion or RendezvousError(f"group {self.name!r} is closed"))
            # Refusing calls says "gone", which must not get ahead of a goodbye or of a failure's notice.
            if self.exclusion is not None or self.current is None:
                self.endpoint.close()
        return self._closing

    async def subgroup(
        self, current: GenerationAgent, ranks: list[int], key: str, timeout: float, recorder: Recorder
    ) -> Agent:
        """The agent of a new group of `ranks` of `current`. Cancelling leaves nothing open."""
        name = f"{self.name}/{key}"
        # Groups made under one key, as by a split, differ in their first rank.
        folder = f"{self.folder}/{directory.folder(str(ranks[0]), key)}"
        agent = Agent(name, folder, self.stores.share(), self.salt, self.endpoint.binding, top_level=False)
        gathering = asyncio.ensure_future(current.all_gather(key, msgspec.msgpack.encode(agent.info), ranks))
        try:
            if not await finished(gathering, timeout):
                absent = await current.absent_from(key, ranks, timeouts.ROLL_CALL)
                if not await finished(gathering, timeouts.ROLL_CALL):
                    raise CommTimeoutError(
                        f"forming a subgroup of group {self.name!r} waited {timeout:g} s for "
                        f"{name_ranks(absent) if absent else 'the others'}. "
                        f"All of {name_ranks(ranks)} must ask for it, with the same ranks in the same order.",
                        ranks=absent,
                    )
            config = Configuration.first([directory.parse(info, PeerInfo) for info in gathering.result()])
            agent.install(config.id, config, recorder)
            with contextlib.suppress(TimeoutError):
                # A rank that stops just now is the new group's to find.
                async with within(timeout):
                    await agent.open()
            return agent
        except BaseException:
            gathering.cancel()
            await agent.discard()
            raise

    async def vacate(self, collectives_done: int, timeout: float) -> None:
        """Leave, and keep a hosted store up for the others until they have too, or for `timeout`."""
        await self.close(collectives_done)
        current = self.current
        assert current is not None
        gone = {*current.statuses, *(current.report.culprits if current.report else ())}
        if current.cause is not None:
            timeout = min(timeout, timeouts.STORE_AFTER_FAILURE)
        if current.view.rank not in gone and self.exclusion is None:
            peers = enumerate(current.config.peers)
            staying = [info for rank, info in peers if rank not in gone and info.process != self.info.process]
            await self.stores.serve_on(staying, self.endpoint.secret, timeout)
        self.stores.close()
        # A hosted store frees its port in the next turn of the loop.
        await asyncio.sleep(0)

    async def discard(self) -> None:
        """Close an agent that nobody has been given. Cancelling ends only the wait."""
        closing = self.close(0)
        closing.add_done_callback(lambda _: self.stores.close())
        await shielded(closing)

    def hang_up(self) -> None:
        """Close every connection with no goodbye, as this process's death would."""
        assert self.current is not None
        self.endpoint.close()
        self.ballot_box.close()
        self.witnesses.close()
        self.current.mesh.close()
        for visitor in self._visitors:
            visitor.close()
        if self._recovery is not None:
            self._recovery.mesh.close()

    async def stop_reading(self) -> None:
        """Answer nothing and keep the connections open, as a stopped process would."""
        assert self.current is not None
        await self.current.mesh.dialled()
        self.endpoint.stop_reading()
        for links in self.current.mesh.links.values():
            for link in links:
                link.stop_reading()

    async def _close(self, collectives_done: int | None) -> None:
        self._tasks.cancel()
        if self.current is not None:
            await self.current.conclude()
        self.endpoint.close()
        self.ballot_box.close()
        for _, sock in self._early:
            sock.close()
        for visitor in self._visitors:
            visitor.close()
        self.newcomers.clear()
        if self.current is not None:
            await self.current.close(collectives_done)
            # A top-level group's listing stays, to tell a restarted rank that the group has ended.
            if not self._top_level and self.exclusion is None:
                config, lost = (
                    self.current.config,
                    sum(f.kind != "left" for f in self.current.statuses.values()),
                )
                self._registrar.sign_out(config.generation, len(config.peers) - lost)
            elif self.exclusion is None and self.current.view.rank == 0 and self._reachable_from_afar():
                self._registrar.mark_closed(self.current.config.id)
        endings = [self._parting, *self._registrar.close(), *(visitor.closed for visitor in self._visitors)]
        endings += self.witnesses.close()
        if unfinished := [ending for ending in endings if ending is not None]:
            await asyncio.wait(unfinished, timeout=0.5)

    def _reachable_from_afar(self) -> bool:
        """Whether this member is in a group that has formed, and that other hosts may try to join."""
        assert self.current is not None
        formed = self.current.barrier.released is not None or self.current.config.generation > 0
        return formed and not net.is_loopback(self.info.ip)

    def _recovering(self) -> Recovery:
        assert self.current is not None
        if self._recovery is None:
            old = self.current
            self._recovery = Recovery(self, old.mesh, old.statuses, old.dialled, old.collector.report)
        return self._recovery

    def _connected(self, hello: Hello, sock: socket.socket) -> None:
        current = self.current
        if hello.purpose in (Purpose.VISIT, Purpose.JOIN):
            link = ControlLink(sock, self._visitor_said, self._visitor_left)
            self._visitors.add(link)
            opened = current is not None and (current.barrier.released or current.config.generation)
            link.send(
                MemberState("broken" if current and current.cause else "healthy" if opened else "joining")
            )
        elif hello.purpose == Purpose.WITNESS:
            self.witnesses.accept(sock)
        elif current is None or hello.generation > current.config.generation:
            self._early.append((hello, sock))
        elif hello.config == current.config.id and 0 <= hello.rank < current.mesh.size:
            if hello.purpose != Purpose.AGREE:
                current.accept(hello, sock)
            elif self._closing is None:
                self._recovering().mesh.add(hello.rank, sock)
            else:
                sock.close()
        elif hello.purpose == Purpose.DATA:
            sock.close()
        else:
            link = ControlLink(sock, lambda *_: None, lambda _: None)
            if hello.config == self._previous_config:
                link.send(Commit(current.config))
            link.send(Goodbye(None))
            link.close()

    def _proved_gone(self) -> None:
        if self._recovery is not None:
            self._recovery.advance_soon()

    def _starved(self, error: RendezvousError) -> None:
        if self.current is not None:
            self.current.starve(error)

    def _visitor_said(self, link: ControlLink, message: Message) -> None:
        current = self.current
        if current is None:
            link.close()
            self._visitors.discard(link)
        elif isinstance(message, messages.JoinRequest):
            self._join_requested(link, message.newcomer)
        elif isinstance(message, messages.CallBack):
            self._tasks.start(self._call_back(link, message.info))
        elif isinstance(message, messages.Inspect):
            self._tasks.start(self._inspected(link, current, message.history))
        elif isinstance(message, messages.WorkerExited):
            ranks = [rank for rank, info in enumerate(current.config.peers) if info.worker == message.worker]
            current.liveness.learn(PeerStatus(rank, "died", message.detail) for rank in ranks)

    def _visitor_left(self, link: ControlLink) -> None:
        self._visitors.discard(link)
        if self.newcomers.pop(link, None) and self._recovery is not None:
            self._recovery.newcomers_changed()

    def _join_requested(self, link: ControlLink, newcomer: Newcomer) -> None:
        assert self.current is not None
        if self.current.config.rank_of(newcomer.info) is None:
            self.newcomers[link] = newcomer
            if self._recovery is not None:
                self._recovery.newcomers_changed()
        else:
            self.newcomers.pop(link, None)
            link.send(JoinAccepted(self.current.config))

    async def _call_back(self, link: ControlLink, info: PeerInfo) -> None:
        with contextlib.suppress(
            RendezvousError
        ):  # No descriptor is left, which is no fault of the caller's.
            link.send(messages.CallBackResult(await self.endpoint.probe(info, timeouts.REACH)))

    async def _inspected(self, link: ControlLink, current: GenerationAgent, history: int) -> None:
        snapshot = await current.snapshot(history)
        link.send(messages.Inspection(current.config.generation, current.cause, snapshot))

    def _post(self, kind: Literal["left_out", "blamed"], workers: Sequence[str]) -> None:
        if any(workers):
            self._registrar.post(News(kind, self.name, tuple(filter(None, workers))))

    def _listing(self) -> Listing:
        assert self.current is not None
        fingerprint = directory.fingerprint_of(self.endpoint.secret)
        return Listing(
            name=self.name,
            group_id=self.group_id,
            salt=self.salt,
            fingerprint=fingerprint,
            config=self.current.config,
            trusted_network=trusted_network(),
        )
