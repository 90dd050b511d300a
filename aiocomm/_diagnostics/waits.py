"""Who waits for whom, as a graph drawn from the snapshots.

A rank points to its waits, and a wait to the ranks that have yet to do their part. Collectives
synchronise, so one waits for exactly the ranks that have not issued it. Sets of ranks are shared
`Span` nodes, which keeps the graph near linear in the number of ranks whatever they wait for.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

import msgspec

from aiocomm._diagnostics.evidence import GroupProgress, OperationRecord, OtherGroup, Snapshot

HERE = ""  # the key of the group being diagnosed

#: A loop must be blocked for this many seconds before it is blamed for holding up a transfer.
_STALLED = 0.1


class Wait(msgspec.Struct, frozen=True):
    rank: int
    operation: OperationRecord
    group: str = HERE


class CollectiveNode(msgspec.Struct, frozen=True):
    """One collective, as all of its ranks see it."""

    group: str
    tag: str | None
    seq: int


class Span(msgspec.Struct, frozen=True):
    """A slice of a group's members."""

    group: str
    start: int
    stop: int


Node: TypeAlias = int | Wait | CollectiveNode | Span


class WaitGraph:
    """Every rank here is numbered as in the group being diagnosed, whichever group it waits in."""

    def __init__(self, world_size: int, snapshots: Mapping[int, Snapshot], failed: Wait | None) -> None:
        self._snapshots = snapshots
        self._failed = failed
        self._edges: dict[Node, Sequence[Node]] = {}
        self._progress: dict[str, dict[int, GroupProgress]] = defaultdict(dict, {HERE: dict(snapshots)})
        #: (group, tag) -> rank -> the last such collective that it has issued
        self._reached: dict[tuple[str, str | None], dict[int, int]] = defaultdict(dict)
        #: (group, rank, direction, tag) -> the peers that its sends or receives name
        self._offers: dict[tuple[str, int, str, str | None], set[int | None]] = defaultdict(set)
        #: (group, rank in that group, tag) for each send that is on its way there
        self._incoming: set[tuple[str, int | None, str | None]] = set()
        ranges: dict[str, tuple[tuple[int, int, int], ...]] = {}
        for rank, snapshot in snapshots.items():
            self._index(HERE, rank, snapshot)
            for operation in snapshot.recent:
                if operation.direction == "collective":
                    self._note(Wait(rank, operation))
            for other in snapshot.elsewhere:
                self._progress[other.key][rank] = other
                self._index(other.key, rank, other)
                ranges[other.key] = ranges.get(other.key) or other.members
        if failed:
            self._note(failed)
        self._members: dict[str, Sequence[int]] = {HERE: range(world_size)}
        for key, spans in ranges.items():
            listed = (rank for span in spans for rank in range(*span))
            self._members[key] = sorted({*listed, *self._progress[key]})
        self._positions = {
            key: {rank: index for index, rank in enumerate(members)} for key, members in self._members.items()
        }

    def _index(self, group: str, rank: int, progress: GroupProgress) -> None:
        self._reached[group, None][rank] = progress.issued - 1
        for operation in progress.pending:
            self._note(Wait(rank, operation, group))

    def _note(self, wait: Wait) -> None:
        operation = wait.operation
        if operation.direction == "collective":
            reached = self._reached[wait.group, operation.tag]
            reached[wait.rank] = max(reached.get(wait.rank, -1), operation.seq)
            return
        self._offers[wait.group, wait.rank, operation.direction, operation.tag].add(operation.peer)
        if operation.direction == "send":
            self._incoming.add((wait.group, operation.peer, operation.tag))

    def waits_of(self, rank: int) -> list[Wait]:
        """The first of each of the rank's queues, in all its groups: this group's first, oldest first."""
        firsts: dict[object, Wait] = {}
        if self._failed and self._failed.rank == rank:
            firsts[None] = self._failed
        if snapshot := self._snapshots.get(rank):
            for group, progress in [(HERE, snapshot), *((other.key, other) for other in snapshot.elsewhere)]:
                for op in progress.pending:
                    firsts.setdefault((group, op.direction, op.peer, op.tag), Wait(rank, op, group))
        return list(firsts.values())

    def edges(self, node: Node) -> Sequence[Node]:
        if node not in self._edges:
            self._edges[node] = self._draw(node)
        return self._edges[node]

    def _draw(self, node: Node) -> Sequence[Node]:
        if isinstance(node, int):
            waits = self.waits_of(node)
            return [] if self._is_free(node, waits) else [wait for wait in waits if self._leads_on(wait)]
        if isinstance(node, CollectiveNode):
            return self._absent_from(node)
        if isinstance(node, Span):
            if node.stop - node.start == 1:
                return [self._members[node.group][node.start]]
            middle = (node.start + node.stop) // 2
            return [Span(node.group, node.start, middle), Span(node.group, middle, node.stop)]
        if node.operation.direction == "collective":
            collective = CollectiveNode(node.group, node.operation.tag, node.operation.seq)
            return [collective] if self.edges(collective) else []
        return self._other_end(node)

    def _leads_on(self, wait: Wait) -> bool:
        return bool(self.edges(wait))

    def _is_free(self, rank: int, waits: list[Wait]) -> bool:
        """Whether something other than its operations holds the rank up: they may be in the background."""
        if (self._failed and self._failed.rank == rank) or rank not in self._snapshots:
            return False
        if any(wait.operation.state in ("timeout", "cancelled") for wait in waits):
            return False  # it waited to the end, whatever it has gone on to do
        loop = self._snapshots[rank].loop
        if loop.state != "running":
            return True
        # The task that matters is the one that would issue the missing call, if the ranks run one program.
        counterpart = self._failed.operation.task if self._failed else ""
        issuers = {wait.operation.task for wait in waits}
        tasks = (
            [task for task in loop.tasks if task.name == counterpart]
            or [task for task in loop.tasks if task.name in issuers]
            or loop.tasks
        )
        return bool(tasks) and all(task.occupied for task in tasks)

    def _is_stalled(self, rank: int) -> bool:
        """CPU transfers advance only while the loop runs."""
        snapshot = self._snapshots.get(rank)
        return snapshot is None or snapshot.loop.state == "stopped" or snapshot.loop.blocked_for >= _STALLED

    def _absent_from(self, collective: CollectiveNode) -> Sequence[Node]:
        group, positions = collective.group, self._positions[collective.group]
        arrived = [
            rank for rank, seq in self._reached[group, collective.tag].items() if seq >= collective.seq
        ]
        if len(arrived) < len(positions):
            return list(_gaps(group, sorted(positions[rank] for rank in arrived), len(positions)))
        stalled = [
            rank
            for rank, progress in self._progress[group].items()
            if self._is_stalled(rank) and any(op.direction == "collective" for op in progress.pending)
        ]
        # If all are blocked, they are waiting for the transfer: in a GPU synchronise, say.
        return stalled if len(stalled) < len(positions) else []

    def _other_end(self, wait: Wait) -> Sequence[Node]:
        group, operation = wait.group, wait.operation
        progress = self._progress[group].get(wait.rank)
        known_as = progress.rank if progress else wait.rank
        if operation.peer is None:
            if (group, known_as, operation.tag) in self._incoming:
                return []
            anyone: list[Node] = [
                *_gaps(group, [self._positions[group][wait.rank]], len(self._members[group]))
            ]
            return anyone or ([wait.rank] if group == HERE else [])
        peer = progress.peers.get(operation.peer) if isinstance(progress, OtherGroup) else operation.peer
        if peer is None:
            return []
        opposite = "send" if operation.direction == "recv" else "recv"
        offers = self._offers.get((group, peer, opposite, operation.tag), ())
        matched = known_as in offers or None in offers
        return [] if matched and not self._is_stalled(peer) else [peer]


def _gaps(group: str, present: list[int], size: int) -> Iterator[Span]:
    """Spans that cover the positions not in `present`, aligned so that different waits share them."""
    start = 0
    for stop in [*present, size]:
        while start < stop:
            length = 1 << ((stop - start).bit_length() - 1)
            length = min(length, start & -start or length)
            yield Span(group, start, start + length)
            start += length
        start = stop + 1


_N = TypeVar("_N", bound=Hashable)


def sinks(starts: Iterable[_N], edges: Callable[[_N], Sequence[_N]]) -> list[set[_N]]:
    """The strongly connected components that `starts` reach and that no edge leaves.

    This is Tarjan's algorithm without recursion, as chains have thousands of links.
    """
    order: dict[_N, int] = {}
    lowest: dict[_N, int] = {}  # of the nodes whose component is still open
    open_nodes: list[_N] = []
    found = []
    for start in starts:
        path = [] if start in order else [(start, iter(edges(start)))]
        while path:
            node, successors = path[-1]
            if node not in order:
                order[node] = lowest[node] = len(order)
                open_nodes.append(node)
            if (unseen := next((each for each in successors if each not in order), None)) is not None:
                path.append((unseen, iter(edges(unseen))))
                continue
            path.pop()
            lowest[node] = min([lowest[node], *(lowest[each] for each in edges(node) if each in lowest)])
            if lowest[node] == order[node]:
                component: set[_N] = set()
                while node not in component:
                    del lowest[open_nodes[-1]]
                    component.add(open_nodes.pop())
                if all(each in component for member in component for each in edges(member)):
                    found.append(component)
    return found


def shortest_path(
    starts: Iterable[_N], goals: Container[_N], edges: Callable[[_N], Sequence[_N]]
) -> list[_N]:
    """From one of `starts` to one of `goals`, both included. Empty if there is no way."""
    previous: dict[_N, _N | None] = dict.fromkeys(starts)
    queue = deque(previous)
    while queue:
        node = queue.popleft()
        if node in goals:
            path = [node]
            while (before := previous[path[-1]]) is not None:
                path.append(before)
            return path[::-1]
        for each in edges(node):
            if each not in previous:
                previous[each] = node
                queue.append(each)
    return []
