"""What outlasts a group's generations: the totals of `stats()`, and a line of log for each change."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from time import monotonic
from typing import Any

from aiocomm._control import Membership
from aiocomm._diagnostics import name_ranks, printable
from aiocomm._diagnostics.stats import Stats
from aiocomm._diagnostics.text import duration
from aiocomm._group.communicator import Communicator

_log = logging.getLogger("aiocomm")

_WIRE = {
    "bytes_sent": "sent",
    "bytes_received": "received",
    "payload_bytes_sent": "payload_sent",
    "payload_bytes_received": "payload_received",
}
_MOST_ADDRESSES = 4


class GroupHistory:
    def __init__(self) -> None:
        self.stats = Stats()
        #: The generation, and the counts of all before it. Other threads must see the two change together.
        self._latest: tuple[Communicator, dict[str, int]] | None = None

    def begin(self, communicator: Communicator) -> None:
        self._latest = communicator, {} if self._latest is None else _counts(*self._latest)

    def to_dict(self, *, closed: bool) -> dict[str, Any]:
        """Any thread."""
        assert self._latest is not None
        communicator, before = self._latest
        control, counts = communicator.control, _counts(communicator, before)
        return {
            "group": control.name,
            "rank": communicator.rank,
            "world_size": communicator.size,
            "generation": control.view.generation,
            "healthy": control.cause is None and not closed,
            **self.stats.to_dict(control.recorder),
            "failures": counts["failures"],
            "wire": {key: counts[key] for key in _WIRE},
        }

    def changed(
        self, old: Communicator, new: Communicator, change: Membership, leaving: Sequence[int], began: float
    ) -> None:
        """`new` has replaced `old`. If that was no recovery, it `began` at that time."""
        error, view = old.failure.error, new.control.view
        self.stats.recoveries += error is not None
        self.stats.ranks_lost += len(change.lost)
        self.stats.ranks_joined += len(change.joined)
        reasons = defaultdict(list)
        known: dict[int, str] = dict.fromkeys(leaving, "left")
        if error is not None and error.report is not None:
            known |= dict.fromkeys(error.ranks, error.report.finding)
        for rank in change.lost:
            reasons[known.get(rank, "gone or left out")].append(rank)
        parts = [f"lost {name_ranks(ranks)} ({why})" for why, ranks in reasons.items()]
        if change.joined:
            addresses = sorted({view.peers[rank].ip for rank in change.joined})
            where = ", ".join(addresses[:_MOST_ADDRESSES]) + ", ..." * (len(addresses) > _MOST_ADDRESSES)
            parts.append(f"gained {name_ranks(change.joined)} (at {printable(where)})")
        _log.warning(
            'group "%s" %s in %s and %s; rank %d is now rank %d of %d, in generation %d',
            printable(new.control.name, 100),
            "was changed" if error is None else f"recovered from {type(error).__name__}",
            duration(monotonic() - (old.failure.stopped_at or began)),
            " and ".join(parts) or "kept its members",
            old.rank,
            new.rank,
            new.size,
            view.generation,
        )

    def could_not_change(self, old: Communicator, error: Exception, began: float) -> None:
        _log.warning(
            'group "%s" could not %s on rank %d, after %s: %s',
            printable(old.control.name, 100),
            "change its members" if old.failure.error is None else "recover",
            old.rank,
            duration(monotonic() - began),
            printable(str(error).partition("\n")[0]),
        )


def _counts(communicator: Communicator, before: dict[str, int]) -> dict[str, int]:
    counts = {key: getattr(communicator.traffic, name) for key, name in _WIRE.items()}
    counts["failures"] = int(communicator.control.cause is not None)
    return {key: count + before.get(key, 0) for key, count in counts.items()}
