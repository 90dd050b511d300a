"""The one path that every failure of a generation takes.

Record the cause and tell the peers; stop the backends; once the report has named the culprits, fail
the pending work; then tell the group, which runs the handlers and applies the error mode.
"""

from __future__ import annotations

import asyncio
import copy
import itertools
import logging
import threading
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from aiocomm._control import ControlClient
from aiocomm._diagnostics import Cause, CauseKind, Report, Subject, diagnose, error_for
from aiocomm._diagnostics.recorder import State
from aiocomm._diagnostics.text import duration
from aiocomm._engine.op import Op
from aiocomm._engine.reactor import BATCH
from aiocomm._errors import CommError
from aiocomm._group.state import Health

_log = logging.getLogger("aiocomm")

# A rank may finish a collective and then die or abort while its peers are still finishing the same
# one. They get this long, or longer where the cause shows that the collective can be finished.
_GRACE = 0.04
_GRACE_IF_FINISHABLE = 0.3
#: A signal handler's exception can end any callback on the way to settling, so we look again this often.
_LOOK_AGAIN = 0.5


class PendingOps(Protocol):
    """The operations that a failure ends."""

    pending: dict[Op, None]
    lock: threading.RLock

    def under_way(self) -> tuple[Op | None, Op | None]:
        """The untagged and the tagged collective that the engine is working on."""

    def halt(self) -> None: ...

    def stop(self) -> None: ...

    def on_loop(self, function: Callable[[], object]) -> None: ...

    def fail(self, op: Op, error: BaseException, state: State) -> None: ...


class Failure:
    """The generation is healthy while `control.cause` is None. Methods run on the loop, unless they say."""

    def __init__(
        self, control: ControlClient, operations: PendingOps, on_settled: Callable[[CommError], None]
    ) -> None:
        #: Set once the user may know of the failure. Its culprits are final when `settled` is set.
        self.error: CommError | None = None
        self.settled = asyncio.Event()
        self.seen = False
        #: When this rank's work stopped, by `time.monotonic()`.
        self.stopped_at = 0.0
        #: Whether any operation of this rank has failed with it.
        self.failed_work = False
        self._health = Health.RUNNING
        self._control = control
        self._operations = operations
        self._on_settled = on_settled
        self._loop = control.recorder.loop
        self._first: Op | None = None
        self._report: Report | None = None
        self._provisional: list[CommError] = []
        self._grace: asyncio.TimerHandle | None = None
        self._next_look: asyncio.TimerHandle | None = None

    def cause(self, kind: CauseKind, op: Op | None, ranks: tuple[int, ...] = (), detail: str = "") -> Cause:
        """Any thread."""
        return Cause(kind, self._control.view.rank, ranks, detail, subject_of(op), self._first_unfinished())

    def blame(self, cause: Cause, op: Op | None) -> None:
        """This rank has found a failure. Any thread."""
        self._first = self._first or op
        self._control.fail(cause)

    def raise_(self, cause: Cause, op: Op | None) -> None:
        """The same where the engine must not go on meanwhile. Any thread."""
        self.blame(cause, op)
        self._halt()

    def _halt(self) -> None:
        with self._operations.lock:
            self._operations.halt()
            self._operations.on_loop(self.stop)

    def raise_at_once(self, cause: Cause, op: Op | None) -> None:
        """The user has broken the group, and so finds it broken without waiting for the report."""
        self.seen = True
        self.blame(cause, op)
        self.stop()
        if self.error is None:
            view, control = self._control.view, self._control
            report = diagnose(control.name, view.generation, len(view.peers), control.cause, [], [])
            self.error = self._error_from(report)
            self._provisional.append(self.error)

    def lost(self, op: Op, peer: int) -> None:
        self._first = self._first or op
        self._control.lost(peer, subject_of(op), self._first_unfinished())
        self._halt()

    def on_cause(self, cause: Cause) -> None:
        if self._health is not Health.RUNNING:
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
        if self._health is Health.RUNNING:
            self.stopped_at = monotonic()
            self._look_later()
            if self._grace is not None:
                self._grace.cancel()
            self._operations.stop()
            self._health = self._health.to(Health.STOPPED)
            self._loop.call_soon(self._settle)

    def fail(self, op: Op) -> None:
        """Fail `op` with this generation's error, or with one that fell with it. Any thread."""
        assert self.error is not None
        first, self.failed_work = self._first, True
        if op is first:
            self.error.work = op.future
            timed_out = (cause := self._control.cause) is not None and cause.kind == "timeout"
            return self._operations.fail(op, self.error, State.TIMEOUT if timed_out else State.FAILED)
        error = copy.copy(self.error)
        error.work = (first and first.future) or op.future
        if first is not None:
            error.__notes__ = [f"{_name_of(op)} fell with {_name_of(first)}, which failed first."]
        if self._health in (Health.RUNNING, Health.STOPPED):
            self._provisional.append(error)
        return self._operations.fail(op, error, State.ABORTED)

    def fail_pending(self) -> bool:
        """Fail a batch of what is pending, and say whether that was all."""
        with self._operations.lock:
            for op in list(itertools.islice(self._operations.pending, BATCH)):
                self.fail(op)
            return not self._operations.pending

    def _look_later(self) -> None:
        if self._next_look is None:
            self._next_look = self._loop.call_later(_LOOK_AGAIN, self._look_again)

    def _look_again(self) -> None:
        self._next_look = None
        self._report = self._report or self._control.report
        if self._report is not None:
            self.stop()
            self._settle()
        elif self._operations.pending:
            self._look_later()

    def _settle(self) -> None:
        if self._report is not None and self._health is Health.STOPPED:
            final = self._error_from(self._report)
            with self._operations.lock:
                for error in self._provisional:
                    if type(error) is type(final):
                        error.args, error.ranks, error.report = final.args, final.ranks, final.report
                self._provisional.clear()
                if self.error is None or type(self.error) is not type(final):
                    self.error = final
                self._health = self._health.to(Health.FAILING)
            self._warn(final, self._report)
        if self._health is not Health.FAILING:
            return
        if not self.fail_pending():
            self._loop.call_soon(self._settle)
            return
        self.settled.set()
        self._health = self._health.to(Health.SETTLED)
        if self._next_look is not None:
            self._next_look.cancel()
        assert self.error is not None
        self._on_settled(self.error)

    def _warn(self, error: CommError, report: Report) -> None:
        began = self.stopped_at if self._first is None else self._first.entry.started
        rank, time = self._control.view.rank, duration(monotonic() - began)
        _log.warning("%s on rank %d after %s: %s", type(error).__name__, rank, time, report.summary)

    def _error_from(self, report: Report) -> CommError:
        error = error_for(report)
        if self._first is None:
            # Where another rank failed first, the same collective did here, or else our oldest operation.
            subject, pending = report.cause and report.cause.subject, list(self._operations.pending)
            same = (
                op for op in pending if subject and op.entry.seq == subject.seq and subject_of(op) == subject
            )
            self._first = next(same, None) or next(iter(pending), None)
        error.work = None if self._first is None else self._first.future
        return error

    def _may_still_finish(self, cause: Cause) -> bool:
        untagged, tagged = self._operations.under_way()
        if tagged is not None and (cause.subject is None or cause.subject.tag is None):
            return True
        return untagged is not None and (cause.doomed_from is None or untagged.entry.seq < cause.doomed_from)

    def _first_unfinished(self) -> int:
        untagged, _ = self._operations.under_way()
        return self._control.recorder.issued if untagged is None else untagged.entry.seq


def subject_of(op: Op | None) -> Subject | None:
    if op is None:
        return None
    entry = op.entry
    return Subject(entry.signature.op, entry.seq, None if entry.tag is None else repr(entry.tag), entry.peer)


def _name_of(op: Op) -> str:
    return f"{op.signature.op} #{op.entry.seq}"
