"""The one path that every failure of a generation takes.

Record the cause and tell the peers; stop the backends; once the report has named the culprits, fail
the pending work; then tell the group, which runs the handlers and applies the error mode.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable
from typing import Any, Protocol

from aiocomm._control import Session
from aiocomm._diagnostics import Cause, CauseKind, Report, Subject, error_for, judge
from aiocomm._errors import CommError
from aiocomm._work import Work

# A rank may finish a collective and then die or abort while its peers are still finishing the same
# one. They get this long, or longer where the cause shows that the collective can be finished.
_GRACE = 0.04
_GRACE_IF_FINISHABLE = 0.3
#: A signal handler's exception can end any callback on the way to settling, so we look again this often.
_LOOK_AGAIN = 0.5


class Operations(Protocol):
    """The operations that a failure ends."""

    pending: dict[Work[Any], None]

    def under_way(self) -> tuple[Work[Any] | None, Work[Any] | None]:
        """The untagged and the tagged collective that the CPU is working on."""

    def stop(self) -> None: ...

    def fail(self, work: Work[Any], error: BaseException, state: Any) -> None: ...


class Failure:
    """Healthy while `session.cause` is None."""

    def __init__(
        self, session: Session, operations: Operations, on_settled: Callable[[CommError], None]
    ) -> None:
        #: Set once the user may know of the failure. Its culprits are final when `settled` is set.
        self.error: CommError | None = None
        self.settled = asyncio.Event()
        self.seen = False
        self._session = session
        self._operations = operations
        self._on_settled = on_settled
        self._loop = session.recorder.loop
        self._first: Work[Any] | None = None
        self._report: Report | None = None
        self._provisional: list[CommError] = []
        self._grace: asyncio.TimerHandle | None = None
        self._stopped = False
        self._next_look: asyncio.TimerHandle | None = None
        self._finished = False

    def cause(
        self, kind: CauseKind, work: Work[Any] | None, ranks: tuple[int, ...] = (), detail: str = ""
    ) -> Cause:
        """Any thread."""
        return Cause(
            kind, self._session.roster.rank, ranks, detail, subject_of(work), self._first_unfinished()
        )

    def blame(self, cause: Cause, work: Work[Any] | None) -> None:
        """This rank has found a failure. Any thread."""
        self._first = self._first or work
        self._session.fail(cause)

    def raise_(self, cause: Cause, work: Work[Any] | None) -> None:
        """The same on the loop, where nothing may go on meanwhile."""
        self.blame(cause, work)
        self.stop()

    def raise_at_once(self, cause: Cause, work: Work[Any] | None) -> None:
        """The user has broken the group, and so finds it broken without waiting for the report."""
        self.seen = True
        self.raise_(cause, work)
        if self.error is None:
            roster, session = self._session.roster, self._session
            report = judge(session.name, roster.generation, len(roster.cards), session.cause, [], [])
            self.error = self._error_from(report)
            self._provisional.append(self.error)

    def lost(self, work: Work[Any], peer: int) -> None:
        self._first = self._first or work
        self._session.lost(peer, subject_of(work), self._first_unfinished())
        self.stop()

    def on_cause(self, cause: Cause) -> None:
        if self._stopped:
            return
        if not self._may_still_finish(cause):
            self.stop()
        elif self._grace is None:
            delay = (
                _GRACE
                if cause.doomed_from is None or self._operations.under_way()[1]
                else _GRACE_IF_FINISHABLE
            )
            self._grace = self._loop.call_later(delay, self.stop)

    def on_report(self, report: Report) -> None:
        self._report = report
        self._look_later()
        self._settle()

    def reconsider(self, cause: Cause) -> None:
        """An operation has finished in the time of grace."""
        self._loop.call_soon(self.on_cause, cause)

    def stop(self) -> None:
        if not self._stopped:
            self._look_later()
            if self._grace is not None:
                self._grace.cancel()
            self._operations.stop()
            self._stopped = True
            self._loop.call_soon(self._settle)

    def fail(self, work: Work[Any]) -> None:
        """Fail `work` with this generation's error, or with one that fell with it."""
        assert self.error is not None
        first = self.error.work
        if work is first:
            timed_out = (cause := self._session.cause) is not None and cause.kind == "timeout"
            return self._operations.fail(work, self.error, "timeout" if timed_out else "failed")
        error = copy.copy(self.error)
        error.work = first or work
        if first is not None:
            error.__notes__ = [
                f"{work.op} #{work.seq} fell with {first.op} #{first.seq}, which failed first."
            ]
        if not self.settled.is_set():
            self._provisional.append(error)
        return self._operations.fail(work, error, "aborted")

    def fail_pending(self) -> None:
        for work in list(self._operations.pending):
            self.fail(work)

    def _look_later(self) -> None:
        if self._next_look is None:
            self._next_look = self._loop.call_later(_LOOK_AGAIN, self._look_again)

    def _look_again(self) -> None:
        self._next_look = None
        self._report = self._report or self._session.report
        if self._report is not None:
            self.stop()
            self._settle()
        elif self._operations.pending:
            self._look_later()

    def _settle(self) -> None:
        if self._report is None or not self._stopped or self._finished:
            return
        final = self._error_from(self._report)
        for error in self._provisional:
            if type(error) is type(final):
                error.args, error.ranks, error.report = final.args, final.ranks, final.report
        self._provisional.clear()
        if self.error is None or type(self.error) is not type(final):
            self.error = final
        self.settled.set()
        self.fail_pending()
        self._finished = True
        if self._next_look is not None:
            self._next_look.cancel()
        self._on_settled(self.error)

    def _error_from(self, report: Report) -> CommError:
        error = error_for(report)
        # Where another rank failed first, the same collective did here, or else our oldest work.
        subject = report.cause and report.cause.subject
        pending = self._operations.pending
        same = (work for work in pending if subject_of(work) == subject)
        error.work = self._first = self._first or next(same, None) or next(iter(pending), None)
        return error

    def _may_still_finish(self, cause: Cause) -> bool:
        untagged, tagged = self._operations.under_way()
        if tagged is not None and (cause.subject is None or cause.subject.tag is None):
            return True
        return untagged is not None and (cause.doomed_from is None or untagged.seq < cause.doomed_from)

    def _first_unfinished(self) -> int:
        untagged, _ = self._operations.under_way()
        return self._session.recorder.issued if untagged is None else untagged.seq


def subject_of(work: Work[Any] | None) -> Subject | None:
    if work is None:
        return None
    entry = work._entry
    return Subject(entry.signature.op, entry.seq, None if entry.tag is None else repr(entry.tag), entry.peer)
