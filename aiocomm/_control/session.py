"""One rank's share of one generation: its links, its first failure, and the events for its group."""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import socket
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

import msgspec

from aiocomm import _diagnostics as diagnostics
from aiocomm._control import endpoint, messages
from aiocomm._control.agreement import Commit
from aiocomm._control.endpoint import Endpoint, Hello, Purpose
from aiocomm._control.exchange import Exchange, PeerGoneError, topic_of
from aiocomm._control.inquiry import Inquiry
from aiocomm._control.link import Link
from aiocomm._control.liveness import Liveness
from aiocomm._control.mailbox import Events, Mailbox
from aiocomm._control.mesh import Mesh, children, neighbours
from aiocomm._control.messages import Fate, Goodbye, Message, Notice
from aiocomm._control.opening import Opening
from aiocomm._control.roster import Lineup, Roster
from aiocomm._control.tasks import Tasks, detached, finished, log
from aiocomm._control.witnesses import Witnesses
from aiocomm._diagnostics import Cause, Place, Recorder, Report, Snapshot, Subject
from aiocomm._errors import AbortedError, Error, RendezvousError
from aiocomm._runtime import monitor

T = TypeVar("T")

#: How long a peer whose data link has closed gets to say why.
_EXPLANATION_SECONDS = 2.0
#: `fail` waits for an abort's notice to leave, in case the process ends on the next line. That takes
#: a tenth of a millisecond unless the host is overloaded.
_NOTICE_SECONDS = 0.05
_LONGEST_DETAIL = 4000

_open: set[Session] = set()
os.register_at_fork(after_in_child=_open.clear)


class Owner(Protocol):
    name: str
    group_id: str
    endpoint: Endpoint
    witnesses: Witnesses

    def committed(self, previous: Lineup, lineup: Lineup) -> None: ...

    def blame(self, lineup: Lineup, report: Report) -> None: ...


class Session:
    """The methods down to `diagnose` are for the group, on any thread. The rest run on the monitor."""

    def __init__(self, owner: Owner, lineup: Lineup, rank: int, recorder: Recorder, tentative: bool) -> None:
        self.name, self.lineup, self.recorder = owner.name, lineup, recorder
        self.roster = Roster(owner.group_id, lineup.generation, rank, lineup.cards)
        processes = tuple(card.process for card in lineup.cards)
        self.place = Place(owner.group_id, owner.name, lineup.generation, rank, processes)
        self.cause: Cause | None = None
        self.mesh = Mesh(owner.endpoint, lineup, rank, Purpose.CONTROL, self)
        self.opening = Opening(self.mesh, owner.witnesses)
        self.inquiry = Inquiry(self, lambda report: owner.blame(lineup, report))
        self.liveness = Liveness(self.mesh, self._meet_fate, self._vouched)
        self.fates = self.liveness.fates
        #: The peers that this rank has needed a data link to.
        self.dialled: set[int] = set()
        self._owner, self._tentative = owner, tentative
        self._exchange = Exchange(self.mesh)
        self._mailbox = Mailbox(recorder.loop)
        self._tasks = Tasks()
        self._first_cause = threading.RLock()  # A signal handler may abort the group.
        self._told: Cause | None = None
        self._when_broken: list[Callable[[], None]] = []
        self._watched = neighbours(rank, self.mesh.size)
        self._settled: dict[int, asyncio.Future[None]] = {}
        self._over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.inquiry.report.add_done_callback(lambda done: self._mailbox.post("on_report", done.result()))
        _open.add(self)

    @property
    def report(self) -> Report | None:
        """The failure's report, once there is one."""
        return self.inquiry.report.result() if self.inquiry.report.done() else None

    def attach(self, events: Events) -> None:
        """Deliver events on the group's loop from now on, starting with those that came before."""
        self._mailbox.attach(events)

    def dial(self, peer: int, channel: int, local: bool) -> concurrent.futures.Future[socket.socket]:
        """A data link, or ConnectionError. Once the future is done, the socket is the caller's to close."""
        result: concurrent.futures.Future[socket.socket] = concurrent.futures.Future()
        monitor.call(lambda: detached.start(self._dial(peer, channel, local, result)))
        return result

    def watch(self, peer: int) -> None:
        """Make sure that the peer's death or departure gives an event, even if it is already gone."""
        monitor.call(self._watch, peer)

    def lost(self, peer: int, subject: Subject | None, doomed_from: int | None) -> None:
        """Break the group because a data link with `peer` has closed, once it is known why."""
        monitor.call(lambda: self._tasks.start(self._lost(peer, subject, doomed_from)))

    def fail(self, cause: Cause) -> None:
        """Break the group on every rank. After the first cause, only a lower `doomed_from` counts."""
        cause = msgspec.structs.replace(cause, detail=diagnostics.printable(cause.detail, _LONGEST_DETAIL))
        self._adopt(cause)
        sent = threading.Event()
        monitor.call(self._break, cause, None)
        if cause.kind in ("abort", "exception"):
            monitor.call(sent.set)
            sent.wait(_NOTICE_SECONDS)

    def when_broken(self, callback: Callable[[], None]) -> None:
        """Call `callback` on the monitor thread once the peers have been told of a failure."""
        monitor.call(lambda: callback() if self._told else self._when_broken.append(callback))

    def exchange(
        self, key: str, value: bytes, ranks: Sequence[int] | None = None
    ) -> concurrent.futures.Future[list[bytes]]:
        """Gather a small value from each of `ranks`. It fails when the group breaks."""
        return monitor.submit(self.all_gather(key, value, range(self.mesh.size) if ranks is None else ranks))

    async def diagnose(self) -> Report:
        """The failure's report or, if there is none, one on the ranks now. Cancelling is harmless."""
        return await monitor.run(self._diagnose())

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
            await self._lost(error.peer, None, None)
            raise await self._why_over() from None

    async def absent_from(self, key: str, ranks: Sequence[int], seconds: float) -> list[int]:
        """Those of `ranks` that do not say within `seconds` that they are inside this exchange."""
        topic = topic_of(key, ranks)
        asking = {rank: self._tasks.start(self._exchange.is_inside(rank, topic)) for rank in ranks}
        await asyncio.wait(asking.values(), timeout=seconds)
        return [
            rank for rank, task in asking.items() if task.cancel() or task.cancelled() or not task.result()
        ]

    def awaits_launcher(self) -> bool:
        """Whether a launcher is about to say how a dead rank ended."""
        cards = self.lineup.cards
        return any(f.kind == "died" and not f.detail and cards[f.rank].worker for f in self.fates.values())

    def starve(self, error: RendezvousError) -> None:
        """This process has no descriptor for a link."""
        self.opening.obstacle = error
        self._break(Cause("backend", self.mesh.rank, (self.mesh.rank,), str(error)), None)

    def accept(self, hello: Hello, sock: socket.socket) -> None:
        if hello.purpose == Purpose.DATA:
            self._mailbox.post("on_link", hello.rank, hello.channel, sock)
        else:
            self.mesh.add(hello.rank, sock)

    async def conclude(self) -> None:
        """Wait for the report, if there is a failure: the others need our answer and our relaying."""
        if self.cause is not None and not self._provisional and not self._over.done():
            self._break(self.cause, None)
            await finished(self.inquiry.report, 1.0)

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
            for part in (self._tasks, self.opening):
                part.cancel()
            self.inquiry.close()
            self.liveness.close()
            self._mailbox.close()
            self._when_broken.clear()
            if not self._provisional:
                self.mesh.flood(Goodbye(collectives_done))
        if closing := self.mesh.close():
            await asyncio.wait(closing)

    def link_added(self, link: Link) -> None:
        self.opening.catch_up(link)
        if self._told is not None:
            link.send(Notice(self._told))
        self.liveness.catch_up(link)
        self.inquiry.catch_up(link)

    def received(self, link: Link, message: Message) -> None:
        match message:
            case messages.Linked() | messages.Release():
                self.opening.received(link, message)
            case Notice(cause):
                self._break(cause, link)
            case messages.Fates(fates):
                self.liveness.learn(fates)
            case Goodbye(collectives_done):
                self.liveness.said_goodbye(link.peer, collectives_done)
            case messages.Summons() | messages.Testimony() | messages.Verdict() | messages.Delay():
                self.inquiry.received(link, message)
            case messages.Share() | messages.Question() | messages.Reply():
                self._exchange.received(link.peer, message)
            case Commit(lineup):
                self._owner.committed(self.lineup, lineup)

    def link_ended(self, link: Link) -> None:
        self.liveness.link_ended(link)

    def dial_failed(self, peer: int, error: Exception) -> None:
        if isinstance(error, RendezvousError):
            self.starve(error)
        else:
            self.liveness.dial_failed(peer, error, may_have_left=self.opening.released is not None)

    @property
    def _provisional(self) -> bool:
        """While the first generation may still be given up, a failure only sends ranks to a new round."""
        return self._tentative and self.opening.released is None

    def _vouched(self, peer: int) -> bool:
        # A first round's entries may be those of ranks long dead, whose hosts refuse as a matter of course.
        card, owner = self.lineup.cards[peer], self._owner
        return self._provisional or card.host == owner.endpoint.card.host or owner.witnesses.saw_end(card)

    def _adopt(self, cause: Cause) -> Cause:
        with self._first_cause:
            known = self.cause or cause
            if cause.doomed_from is not None and cause.doomed_from < _or_never(known.doomed_from):
                known = msgspec.structs.replace(known, doomed_from=cause.doomed_from)
            self.cause = known
            return known

    def _break(self, cause: Cause, source: Link | None) -> None:
        if self._over.done():
            return self.inquiry.close()
        if (cause := self._adopt(cause)) == self._told:
            return
        first, self._told = self._told is None, cause
        self.mesh.flood(Notice(cause))
        self.opening.give_up()
        if self._provisional:
            return
        if first:
            self.inquiry.open(cause, ours=source is None)
            self.liveness.repair()
        # The snapshot, which `open` has scheduled, must see the operations before they are failed.
        asyncio.get_running_loop().call_soon(self._mailbox.post, "on_cause", cause)
        while self._when_broken:
            try:
                self._when_broken.pop(0)()
            except Exception:
                log.exception("a backend failed while aborting")

    def _meet_fate(self, fate: Fate) -> None:
        if fate.kind == "left":
            if fate.rank in self._watched:
                self._mailbox.post("on_left", fate.rank, fate.collectives_done)
        elif self._told is None:
            self._break(Cause(fate.kind, self.mesh.rank, (fate.rank,), fate.detail), None)
        self._exchange.peer_gone(fate.rank)
        self.inquiry.fate_known(fate.rank)
        if (settled := self._settled.get(fate.rank)) and not settled.done():
            settled.set_result(None)

    def _is_gone(self, peer: int) -> bool:
        return peer in self.fates and peer not in self.mesh.links

    def _watch(self, peer: int) -> None:
        if peer not in self._watched and peer != self.mesh.rank:
            self._watched.add(peer)
            if self._is_gone(peer):
                self._meet_fate(self.fates[peer])
            elif peer not in self.fates:
                self.mesh.connect(peer)

    async def _lost(self, peer: int, subject: Subject | None, doomed_from: int | None) -> None:
        if self._told is None and not self._is_gone(peer):
            self._watch(peer)
            settled = self._settled.setdefault(peer, asyncio.get_running_loop().create_future())
            self._when_broken.append(lambda: None if settled.done() else settled.set_result(None))
            await finished(settled, _EXPLANATION_SECONDS)
        fate = self.fates.get(peer) or Fate(peer, "unreachable", "a data link with it closed")
        self._break(Cause(fate.kind, self.mesh.rank, (peer,), fate.detail, subject, doomed_from), None)

    async def _dial(
        self, peer: int, channel: int, local: bool, result: concurrent.futures.Future[socket.socket]
    ) -> None:
        hello = Hello(Purpose.DATA, self.lineup.id, self.lineup.generation, self.mesh.rank, channel)
        self.dialled.add(peer)
        card, secret = self.lineup.cards[peer], self._owner.endpoint.secret
        try:
            sock = await self._unless_over(endpoint.dial(card, secret, hello, local=local), even_broken=True)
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
                *([] if even_broken else [self.inquiry.report]),
            ]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
        finally:
            task.cancel()
        raise await self._why_over()

    async def _why_over(self) -> Exception:
        if self._told is None:
            return AbortedError(f"generation {self.lineup.generation} of group {self.name!r} is over")
        return diagnostics.error_for(await asyncio.shield(self.inquiry.report))

    async def _diagnose(self) -> Report:
        if self._told is None:
            survey = await self.inquiry.survey()
            if self._told is None:
                return survey
        return await asyncio.shield(self.inquiry.report)


def _or_never(seq: int | None) -> float:
    return float("inf") if seq is None else seq
