"""The exceptions. The type says what went wrong, and `ranks` says whose fault it is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aiocomm._diagnostics.report import Report
    from aiocomm._group.work import Work


class Error(Exception):
    """The base of every error that aiocomm defines."""


class CommError(Error):
    """Communication failed, and the group is broken on every rank until it recovers.

    `ranks` are the culprits, `work` is the operation that failed first on this rank (if any was
    under way), and `report` says what every rank was doing.
    """

    def __init__(
        self,
        message: str = "",
        *,
        ranks: Iterable[int] = (),
        work: Work[Any] | None = None,
        report: Report | None = None,
    ) -> None:
        super().__init__(message)
        self.ranks = tuple(sorted(ranks))
        self.work = work
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        # A future cannot be pickled, and process pools and Ray pickle the errors they relay.
        return type(self), self.args, {**vars(self), "work": None}


class CommTimeoutError(CommError, TimeoutError):
    """An operation passed its deadline, or was cancelled, on this rank or another."""


class PeerLostError(CommError):
    """A rank died, or left before doing its part."""


class MismatchError(CommError):
    """Ranks disagree on the operation, shape, dtype, root or reduction."""


class AbortedError(CommError):
    """A rank called `abort` or raised an exception, or the group is closed."""


class RendezvousError(Error):
    """Joining, or joining again after a failure, was refused."""
