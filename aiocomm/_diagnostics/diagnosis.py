"""Whose fault it is: a pure function of the first cause and of what the ranks said about themselves."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from aiocomm._diagnostics.cause import Cause, Subject
from aiocomm._diagnostics.evidence import Absence, OperationRecord, Snapshot
from aiocomm._diagnostics.recorder import State
from aiocomm._diagnostics.report import Finding
from aiocomm._diagnostics.waits import HERE, Node, Wait, WaitGraph, shortest_path, sinks

#: Nobody can be late for an operation that was cancelled within this many seconds of its call.
_AT_ONCE = 0.005
#: Snapshots are not simultaneous, so differences in time below this many seconds show nothing.
_SKEW = 0.1
#: In a working group, a wait shows that somebody is late only once it has lasted this many seconds.
PATIENCE = 0.1
#: A straggler waits at most half as much as is usual among the ranks, and this share of the time less.
_STRAGGLER_GAP = 0.15
_SHORTEST_PACE = 1.0


class Diagnosis(msgspec.Struct, frozen=True):
    finding: Finding
    culprits: tuple[int, ...] = ()
    #: The operation to speak of.
    wait: Wait | None = None
    #: The ranks between it and the culprits, or those of a deadlock: each waits for the next.
    chain: tuple[int, ...] = ()
    #: Each rank's side of a mismatch.
    calls: Mapping[int, OperationRecord] = {}
    conclusive: bool = True


class FaultAnalysis:
    """The evidence, and the diagnosis that follows from it."""

    def __init__(
        self, world_size: int, cause: Cause | None, snapshots: Iterable[Snapshot], absences: Iterable[Absence]
    ) -> None:
        self.world_size = world_size
        self.cause = cause
        self.snapshots = {each.rank: each for each in sorted(snapshots, key=lambda each: each.rank)}
        self.absences = {absence.rank: absence for absence in absences}
        self._failed = self._find(cause.origin, cause.subject) if cause and cause.subject else None
        self.graph = WaitGraph(world_size, self.snapshots, self._failed)

    def diagnosis(self) -> Diagnosis:
        cause = self.cause
        if cause is None:
            return self._while_working()
        if cause.kind == "mismatch":
            return self._mismatch(cause)
        if cause.kind in ("timeout", "cancelled"):
            diagnosis = self._overdue(cause)
            return msgspec.structs.replace(diagnosis, culprits=_sorted(cause.ranks or diagnosis.culprits))
        finding: Finding = "unresponsive" if cause.kind == "unreachable" else cause.kind
        # A backend often learns of a death first, and calls it an error of its own.
        dead = self._absent("died") if cause.kind == "backend" else []
        return Diagnosis(
            finding, _sorted(cause.ranks or dead or [cause.origin]), self._failed or self._longest()
        )

    def _absent(self, *kinds: str) -> list[int]:
        return [
            rank for rank, why in self.absences.items() if why.kind in kinds and rank not in self.snapshots
        ]

    def _operations(self, rank: int) -> Sequence[OperationRecord]:
        snapshot = self.snapshots.get(rank)
        return (*snapshot.pending, *snapshot.recent[::-1]) if snapshot else ()

    def _find(self, rank: int, subject: Subject) -> Wait:
        for op in self._operations(rank):
            if (op.op, op.seq, op.tag, op.peer) == (subject.op, subject.seq, subject.tag, subject.peer):
                return Wait(rank, op)
        return Wait(
            rank,
            OperationRecord(subject.op, subject.seq, State.FAILED, 0, 0, tag=subject.tag, peer=subject.peer),
        )

    def _waits(self) -> list[Wait]:
        """All the waits in this group, longest first."""
        waits = [wait for rank in self.snapshots for wait in self.graph.waits_of(rank) if wait.group == HERE]
        return sorted(waits, key=lambda wait: -wait.operation.age)

    def _longest(self) -> Wait | None:
        waits = self._waits()
        return min(waits, key=lambda wait: wait.operation.direction != "collective") if waits else None

    def _sides_of(self, wait: Wait) -> dict[int, OperationRecord]:
        """Each rank's call that goes with the operation, its own included."""
        own = wait.operation
        if own.direction == "collective":
            return {
                rank: op
                for rank in self.snapshots
                for op in self._operations(rank)
                if (op.direction, op.seq, op.tag) == ("collective", own.seq, own.tag)
            }
        opposite = "send" if own.direction == "recv" else "recv"
        for rank in self.snapshots if own.peer is None else [own.peer]:
            for op in self._operations(rank):
                faces_us = op.direction == opposite and op.peer in (wait.rank, None)
                if faces_us and op.tag == own.tag and op.state != "succeeded":
                    return {rank: op, wait.rank: own}
        return {wait.rank: own}

    def _mismatch(self, cause: Cause) -> Diagnosis:
        failed = self._failed
        if failed is None:
            return Diagnosis("mismatch", _sorted(cause.ranks or [cause.origin]))
        calls = self._sides_of(failed)
        if failed.operation.direction != "collective":
            ends = {*calls, failed.operation.peer} - {None}
            return Diagnosis("mismatch", _sorted(cause.ranks or ends), failed, calls=calls)  # type: ignore[arg-type]
        by_digest: dict[int, list[int]] = defaultdict(list)
        for rank, call in calls.items():
            by_digest[call.digest].append(rank)
        camps = sorted(by_digest.values(), key=len, reverse=True)
        unheard = [rank for rank in range(self.world_size) if rank not in self.snapshots]
        if len(camps) < 2 and (cause.ranks or not unheard):
            return Diagnosis("mismatch", _sorted(cause.ranks or {cause.origin, *calls}), failed, calls=calls)
        if len(camps) == len(unheard) == 1:  # nobody else can have made the other call
            camps, unheard = [*camps, unheard], []
        largest, second, *_ = [*map(len, camps), 0, 0]
        # A camp is at fault if it would not be the majority even with all who have not answered.
        culprits = [
            rank
            for camp in camps
            if len(camp) + len(unheard) <= (second if camp is camps[0] else largest)
            for rank in camp
        ]
        unknown = self.world_size - sum(map(len, camps))
        conclusive = bool(culprits) and (not unknown or largest - second > unknown)
        return Diagnosis("mismatch", _sorted(culprits), failed, calls=calls, conclusive=conclusive)

    def _overdue(self, cause: Cause) -> Diagnosis:
        wait = self._failed or next(iter(self.graph.waits_of(cause.origin)), None)
        canceller = Diagnosis("cancelled", (cause.origin,), wait)
        if wait is None:
            return canceller if cause.kind == "cancelled" else Diagnosis("stuck")
        waited = wait.operation.elapsed
        at_once = wait.operation.site is not None and waited < _AT_ONCE
        if cause.kind == "cancelled" and (at_once or not (self.snapshots or self.absences)):
            return canceller
        if diagnosis := self._follow([wait]):
            return diagnosis
        sides = self._sides_of(wait)
        if late := [rank for rank, op in sides.items() if op.age < min(waited / 2, waited - _SKEW)]:
            return Diagnosis("late", _sorted(late), wait)
        if cause.kind == "cancelled":
            return canceller
        # A rank that others await data from, and that awaits none itself, is where the transfer stopped.
        awaiting = {
            rank: self.snapshots[rank].waiting_for
            for rank, op in sides.items()
            if rank in self.snapshots and op.state != "succeeded"
        }
        awaited = {peer for peers in awaiting.values() for peer in peers}
        return Diagnosis("stuck", _sorted(peer for peer in awaited if awaiting.get(peer) == ()), wait)

    def _while_working(self) -> Diagnosis:
        waits = self._waits()
        # A receive from any rank is how a server idles: it is only a problem if nobody can ever send.
        definite = [w for w in waits if w.operation.direction == "collective" or w.operation.peer is not None]
        old = [wait for wait in definite if wait.operation.age >= PATIENCE]
        if diagnosis := self._follow(old):
            return diagnosis
        if (diagnosis := self._follow(waits)) and diagnosis.finding == "deadlock":
            return diagnosis
        if missing := self._absent("died", "silent", "unreachable"):
            return Diagnosis(self._state_of(missing), _sorted(missing))
        return Diagnosis("healthy", wait=next(iter(old), None), conclusive=not self._follow(definite))

    def stragglers(self) -> tuple[int, ...]:
        """Those who steadily arrive last, and so wait least."""
        shares = {
            rank: pace.steady_waiting
            for rank, snapshot in self.snapshots.items()
            if (pace := snapshot.pace) and pace.steady_waiting is not None and pace.seconds >= _SHORTEST_PACE
        }
        if self.cause is not None or not shares:
            return ()
        usual = statistics.median_high(shares.values())
        return _sorted(
            rank for rank, share in shares.items() if share <= min(usual / 2, usual - _STRAGGLER_GAP)
        )

    def _follow(self, waits: list[Wait]) -> Diagnosis | None:
        """The diagnosis of the ranks at which the chains from `waits` end, if they lead anywhere."""
        edges = self.graph.edges
        starts: list[Node] = [wait for wait in waits if edges(wait)]
        ends = sinks(starts, edges)
        components = [end for end in ends if len(end) > 1]
        ranks = [node for end in ends for node in end if isinstance(node, int)]
        # A rank that left in good order is blamed only for want of another.
        suspects = {*self.snapshots, *self._absent("died", "silent", "unreachable")}
        known = suspects.intersection(ranks) or self.absences.keys() & ranks
        if not known and len(ranks) > 1:  # none of them was asked, and most may be waiting too
            return Diagnosis("unresponsive", wait=waits[0], conclusive=False)
        culprits = _sorted(known or ranks)
        if not culprits:
            return None
        blamed = set(culprits)
        path = next(filter(None, (shortest_path(some, blamed, edges) for some in (starts[:1], starts))))
        assert isinstance(path[0], Wait)
        if components and (free := self._free_to_act(components[0])):
            return self._late_among(free, starts, path[0])
        if components and self._is_settled(components[0]):
            first = min(node for node in components[0] if isinstance(node, int))
            cycle = [first, *_ranks_on(shortest_path(edges(first), {first}, edges))]
            return Diagnosis("deadlock", culprits, path[0], tuple(cycle))
        return Diagnosis(self._state_of(culprits), culprits, path[0], _ranks_on(path[:-1]))

    def _late_among(self, free: list[int], starts: list[Node], wait: Wait) -> Diagnosis:
        others = [rank for rank in free if rank != wait.rank]
        if not others and self.cause is not None and self.cause.kind == "cancelled":
            return Diagnosis("cancelled", (self.cause.origin,), wait)
        path = shortest_path(starts, set(others or free), self.graph.edges)
        assert isinstance(path[0], Wait)
        return Diagnosis("late", _sorted(others or free), path[0], _ranks_on(path[:-1]))

    def _free_to_act(self, component: set[Node]) -> list[int]:
        """The ranks on a cycle where only a side task waits, so that another may yet make the missing call.

        A task is no side task if it is the main one, or if another rank on the cycle waits in the same one.
        A cancellation comes too early to show that the other tasks would never have gone on.
        """
        waiting: dict[int, set[str]] = defaultdict(set)
        for node in component:
            if isinstance(node, Wait) and node.rank in self.snapshots:
                waiting[node.rank].add(node.operation.task)
        ranks_in = Counter(task for tasks in waiting.values() for task in tasks)
        cancelled = self.cause is not None and self.cause.kind == "cancelled"
        free = []
        for rank, tasks in waiting.items():
            loop = self.snapshots[rank].loop
            aside = loop.main and loop.main not in tasks and all(ranks_in[task] == 1 for task in tasks)
            if aside and (cancelled or any(task.occupied for task in loop.tasks)):
                free.append(rank)
        return free

    def _is_settled(self, component: set[Node]) -> bool:
        """Whether a cycle is real, and no artefact of catching a busy group at different moments."""
        if self.cause is not None:
            return True
        ranks = [node for node in component if isinstance(node, int)]
        return all(
            self.snapshots[rank].complete
            and any(isinstance(wait, Wait) and wait.operation.age >= _SKEW for wait in self.graph.edges(rank))
            for rank in ranks
        )

    def _state_of(self, culprits: Sequence[int]) -> Finding:
        if any(rank in self.snapshots for rank in culprits):
            return "late"
        kinds = {self.absences[rank].kind for rank in culprits if rank in self.absences}
        return "died" if kinds == {"died"} else "left" if kinds == {"left"} else "unresponsive"


def _sorted(ranks: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(set(ranks)))


def _ranks_on(path: list[Node]) -> tuple[int, ...]:
    return tuple(node for node in path if isinstance(node, int))
