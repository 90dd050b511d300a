"""What a generation does with the news from its engine, its backend and its session."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING, Any

from aiocomm._diagnostics import Cause, quote
from aiocomm._engine.lane import Program
from aiocomm._engine.receiving import Receive
from aiocomm._group.failure import subject_of
from aiocomm._group.order import Call, run_on_lane
from aiocomm._work import Work
from aiocomm.backends.protocol import Operation

if TYPE_CHECKING:
    from aiocomm._group.generation import Generation


class Events:
    def __init__(self, generation: Generation) -> None:
        #: The peers known to have closed the group, and how many untagged collectives each had done.
        self.left: dict[int, int] = {}
        self.finished = generation.finished
        self.on_cause = generation.failure.on_cause
        self.on_report = generation.failure.on_report
        self._generation = generation
        self._failure = generation.failure
        self._session = generation.session
        self._rank = generation.session.roster.rank

    # From the engine

    def matched(self, work: Work[Any], peer: int) -> None:
        work._entry.peer = peer

    def starting(self, work: Work[Any]) -> None:
        operation = work._request.operation
        operation.peer = work._entry.peer
        if operation.prepared is None:
            self._generation.host.prepare(operation)
        self._generation.start_backend(work, "message")

    def mismatched(self, work: Work[Any] | None, peer: int, detail: str = "") -> None:
        ranks = tuple(sorted({peer, self._rank})) if detail else ()
        self._failure.raise_(self._failure.cause("mismatch", work, ranks, detail), work)

    def lost(self, work: Work[Any], peer: int) -> None:
        if peer in self.left:
            self.blame_leaver(work, peer)
        else:
            self._failure.lost(work, peer)

    def crashed(self, work: Work[Any] | None, error: BaseException) -> None:
        ours = isinstance(error, Exception)
        cause = self._failure.cause("backend" if ours else "exception", work, (self._rank,), quote(error))
        self._failure.raise_(cause, work)

    def disputed(self, work: Work[Any]) -> Program:
        entry, lane = work._entry, self._generation.engine.ordered
        members, deadline = range(lane.size), entry.started + entry.timeout
        call = Call(work._request.issuer, entry.seq, work._group, members, entry.code, entry.offset, deadline)
        return run_on_lane(self._generation.order.check(call), lane)

    def crossed(self, work: Work[Any] | None, culprits: tuple[int, ...], detail: str) -> None:
        self._failure.raise_(self._failure.cause("mismatch", work, culprits, detail), work)

    def waiting(self) -> None:
        self._session.recorder.waiting_for = self._generation.engine.waiting_for()

    # From the backend

    def backend_succeeded(self, operation: Operation) -> None:
        work = operation.ticket
        if work.done() or self._session.cause is not None:
            return
        request = work._request
        if isinstance(request.message, Receive):
            request.parts -= 1
            self._generation.engine.receiving.backend_done(request.message)
        else:
            self.finished(work)

    def backend_failed(self, operation: Operation | None, reason: str, timed_out: bool) -> None:
        """Any thread."""
        work = None if operation is None else operation.ticket
        ranks = () if timed_out else (self._rank,)
        self._failure.blame(
            self._failure.cause("timeout" if timed_out else "backend", work, ranks, reason), work
        )

    # From the session

    def on_link(self, peer: int, channel: int, sock: socket.socket) -> None:
        self._generation.engine.accept(peer, channel, sock)

    def on_left(self, peer: int, collectives_done: int) -> None:
        self.left[peer] = collectives_done
        engine = self._generation.engine
        if self._session.cause is not None or engine.mailbox.halted:
            return
        engine.peer_left(peer)
        for work in self._generation.pending:
            if work.tag is None and work._request.message is None and work.seq >= collectives_done:
                self.blame_leaver(work, peer)
                return

    def blame_leaver(self, work: Work[Any], peer: int | None = None) -> None:
        """`work` needs `peer`, by default the rank that left earliest."""
        if peer is None:
            peer = min(self.left, key=self.left.__getitem__)
        self._failure.blame(Cause("left", self._rank, (peer,), "", subject_of(work), self.left[peer]), work)
