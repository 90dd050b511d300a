"""Which of a host's failed processes decides the launcher's exit status. It does no I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from aiocomm._cli.launch.hosts import Failure


class Ledger:
    """The failures that the launcher saw, and what the ranks' groups said of them.

    If `forgiving`, a failure does not count once the job has got over it.
    """

    def __init__(self, *, forgiving: bool) -> None:
        self._forgiving = forgiving
        self._failures: dict[str, Failure] = {}
        self._replacements: dict[str, str] = {}
        self._news: defaultdict[str, set[str]] = defaultdict(set)

    def failed(self, worker: str, failure: Failure) -> None:
        self._failures[worker] = failure

    def replaced(self, worker: str, replacement: str) -> None:
        self._replacements[worker] = replacement

    def heard(self, kind: str, workers: Iterable[str]) -> None:
        self._news[kind].update(workers)

    @property
    def restarts(self) -> int:
        return len(self._replacements)

    @property
    def has_failures(self) -> bool:
        return bool(self._failures)

    def left_out(self, worker: str) -> bool:
        """Whether the group recovered without `worker`."""
        return worker in self._news["left_out"]

    def turned_away(self, worker: str) -> bool:
        """Whether `worker` was a replacement that found no group left to join."""
        return worker in self._news["turned_away"]

    def is_victim(self, worker: str) -> bool:
        """Whether a group has failed, and blames others for it."""
        return bool(self._news["blamed"]) and worker not in self._news["blamed"]

    def first_failure(self, elsewhere: Failure | None = None) -> Failure | None:
        """The first failure that counts, given the one that ended the job from `elsewhere`.

        A rank that raises takes its peers down, and they may exit before it does, so one that its
        group blames comes first.
        """
        standing = [worker for worker in self._failures if not (self._forgiving and self._overcome(worker))]
        for worker in standing:
            if worker in self._news["blamed"]:
                return self._failures[worker]
        return elsewhere or (self._failures[standing[0]] if standing else None)

    def _overcome(self, worker: str) -> bool:
        if self.left_out(worker) or self.turned_away(worker):
            return True
        return worker in self._replacements and not self.turned_away(self._replacements[worker])
