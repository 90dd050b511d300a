"""How the members of one generation agree on the next. No I/O, and no clock of its own.

It is single-decree Paxos with numbered views. View `v` is led by rank `v % size`, whether or not
that rank has asked to recover: it gathers every rank's status, proposes a lineup, and commits it
once a quorum has accepted. A follower that stops hearing its leader moves to a later view.

Invariants:

- A rank is `gone` only once it can never vote again: it is dead, has left, or was dismissed.
- A quorum is more than half of the ranks that are not gone, or half if it has the lowest of them.
  Only ranks that are ready vote. So two quorums share a rank unless one holds a rank that is gone.
- A lineup is committed by a quorum of the ranks that it seats.
- A leader proposes the latest lineup that its quorum has accepted, and a new one only if there is none.

So at most one committed lineup has all its old members alive. Any message may be lost or repeated.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import msgspec

from aiocomm.membership.roster import Lineup, Newcomer

#: Seconds between a leader's polls, and without an answer before a rank counts as silent.
HEARTBEAT, SILENCE = 0.25, 1.0
#: Seconds that a rank already blamed for a timeout gets to become ready.
BLAMED_GRACE = 3.0


class Ready(msgspec.Struct, frozen=True):
    """A rank's call to recover, and how many more seconds it will wait for the others."""

    progress: int
    min_size: int
    patience: float
    patience_for_blamed: float
    blamed: frozenset[int] = frozenset()

    def after(self, seconds: float) -> Ready:
        return msgspec.structs.replace(
            self, patience=self.patience - seconds, patience_for_blamed=self.patience_for_blamed - seconds
        )


class Propose(msgspec.Struct, frozen=True, tag=True):
    view: int
    lineup: Lineup


class Status(msgspec.Struct, frozen=True, tag=True):
    """A follower's promise to ignore earlier views, with all that it knows."""

    view: int
    ready: Ready | None
    accepted: Propose | None
    gone: frozenset[int]
    newcomers: tuple[Newcomer, ...]


class Poll(msgspec.Struct, frozen=True, tag=True):
    view: int
    #: How many ranks and newcomers there are, if only `min_size` stands in the way.
    short_at: int | None = None


class Dismiss(msgspec.Struct, frozen=True, tag=True):
    """Tells a rank whose grace has run out to leave, unless it has become ready since."""


class Commit(msgspec.Struct, frozen=True, tag=True):
    lineup: Lineup


class Refusal(msgspec.Struct, frozen=True, tag=True):
    """This side cannot go on: `ready` are too few against `silent`."""

    ready: tuple[int, ...]
    silent: tuple[int, ...]


Vote: TypeAlias = Status | Poll | Dismiss | Propose | Commit | Refusal
Outcome: TypeAlias = Commit | Dismiss | Refusal
#: Makes a lineup from the survivors' progress and the newcomers.
Draft: TypeAlias = Callable[[Mapping[int, int], Sequence[Newcomer]], Lineup]


def is_quorum(voters: Collection[int], electorate: Collection[int]) -> bool:
    votes = sum(rank in electorate for rank in voters)
    return 2 * votes > len(electorate) or (2 * votes == len(electorate) and min(electorate) in voters)


def carries(lineup: Lineup, voters: Collection[int], electorate: set[int]) -> bool:
    """A voter with no seat in `lineup` will be gone once it is committed, so it only abstains."""
    abstaining = set(voters).difference(lineup.membership.previous)
    return electorate <= abstaining or is_quorum(voters, electorate - abstaining)


class Agreement:
    """One rank's part. After any calls, `advance` gives the messages to send; call it often."""

    def __init__(self, rank: int, size: int, draft: Draft, now: float) -> None:
        self.rank, self.size = rank, size
        self.outcome: Outcome | None = None
        self.gone: set[int] = set()
        self.short_at: int | None = None
        #: On the leader, the ranks that will go on once enough newcomers have come.
        self.survivors: frozenset[int] | None = None
        self._draft = draft
        self._ready: Ready | None = None  # its patience counts from time 0
        self._newcomers: tuple[Newcomer, ...] = ()
        self._accepted: Propose | None = None
        self._outbox: list[tuple[int, Vote]] = []
        self._silent_leaders = 0
        self._advanced = now
        self._led_since: float | None = None
        self._enter_view(0, now)

    @property
    def leader(self) -> int:
        return self._view % self.size

    def become_ready(self, ready: Ready, now: float) -> None:
        first = self._ready is None
        self._ready = ready.after(-now)
        self._owes_status = True
        if first:
            self._heard_leader = now
            # Waiting for a blamed leader to prove silent would only add to its grace.
            if self.leader in ready.blamed and self.leader != self.rank:
                self._move_on(1, now)

    def blame(self, ranks: frozenset[int]) -> None:
        if self._ready is not None and ranks != self._ready.blamed:
            self._ready = msgspec.structs.replace(self._ready, blamed=ranks)
            self._owes_status = True

    def set_newcomers(self, newcomers: Iterable[Newcomer]) -> None:
        self._newcomers = tuple(newcomers)
        self._owes_status = True

    def mark_gone(self, ranks: Iterable[int]) -> None:
        self.gone.update(rank for rank in ranks if rank != self.rank)

    def receive(self, sender: int, vote: Vote, now: float) -> None:
        if self.outcome is not None:
            if isinstance(self.outcome, Commit) and not isinstance(vote, Commit):
                self._outbox.append((sender, self.outcome))
        elif isinstance(vote, Commit | Refusal):
            if isinstance(vote, Commit) or sender == self.leader:
                self.outcome = vote
        elif isinstance(vote, Dismiss):
            if self._ready is None:
                self.outcome = vote
        elif vote.view < self._view:
            self._outbox.append((sender, Poll(self._view)))
        else:
            if vote.view > self._view:
                self._enter_view(vote.view, now)
            self._take(sender, vote, now)

    def advance(self, now: float) -> list[tuple[int, Vote]]:
        if now - self._advanced > SILENCE / 2:
            # This process was the silent one, and answers may be waiting unread.
            self._heard_leader, self._led_since = now, None
        self._advanced = now
        if self.outcome is None:
            self._follow(now)
            if self.leader == self.rank:
                self._lead(now)
        outbox, self._outbox = self._outbox, []
        return outbox

    def _take(self, sender: int, vote: Status | Poll | Propose, now: float) -> None:
        if isinstance(vote, Status):
            self.mark_gone(vote.gone)
            ready = vote.ready and vote.ready.after(-now)
            self._statuses[sender] = msgspec.structs.replace(vote, ready=ready)
            self._heard[sender] = now
        elif sender == self.leader:
            self._heard_leader, self._silent_leaders, self._owes_status = now, 0, True
            if isinstance(vote, Poll):
                self.short_at = vote.short_at
            elif self._ready is not None:
                self._accepted = vote

    def _enter_view(self, view: int, now: float) -> None:
        self._view, self.survivors = view, None
        self._heard_leader = now
        self._owes_status = True
        self._led_since = None
        self._polled = self._reported = -math.inf
        self._statuses: dict[int, Status] = {}  # their patience counts from time 0
        self._heard: dict[int, float] = {}
        self._proposal: Propose | None = None
        self._dismissed: set[int] = set()
        self._proposed = math.inf

    def _move_on(self, steps: int, now: float) -> None:
        avoided = self.gone | (self._ready.blamed if self._ready else set())
        view = self._view
        while steps:
            view += 1
            if view % self.size == self.rank:
                break
            steps -= view % self.size not in avoided
        self._enter_view(view, now)

    def _status(self, now: float) -> Status:
        ready = self._ready and self._ready.after(now)
        return Status(self._view, ready, self._accepted, frozenset(self.gone), self._newcomers)

    def _follow(self, now: float) -> None:
        if self._ready is not None and self.leader != self.rank:
            if self.leader in self.gone:
                self._move_on(1, now)
            elif now - self._heard_leader > SILENCE:
                # Doubling crosses a long run of ranks that are cut off in few steps.
                self._move_on(2**self._silent_leaders, now)
                self._silent_leaders += 1
        overdue = self._ready is not None and now - self._reported > 2 * HEARTBEAT
        if self.leader == self.rank:
            self._take(self.rank, self._status(now), now)
        elif self._owes_status or overdue:
            self._outbox.append((self.leader, self._status(now)))
            self._owes_status, self._reported = False, now

    def _lead(self, now: float) -> None:
        electorate = set(range(self.size)) - self.gone
        if self._led_since is None:
            self._led_since = now
        ready = {
            rank: status.ready
            for rank, status in self._statuses.items()
            if status.ready is not None and rank in electorate and now - self._heard[rank] <= SILENCE
        }
        if self._proposal is None and ready:
            self._consider(ready, electorate, now)
        if self._proposal is not None:
            self._count_votes(self._proposal, electorate, now)
        if self.outcome is None and now - self._polled >= HEARTBEAT:
            self._polled = now
            self._dismissed.clear()
            self._tell(electorate, self._proposal or Poll(self._view, self.short_at))

    def _consider(self, ready: dict[int, Ready], electorate: set[int], now: float) -> None:
        assert self._led_since is not None
        self.short_at = self.survivors = None
        waiting = False
        if missing := electorate - ready.keys():
            everyone = now >= min(call.patience for call in ready.values())
            blamed: set[int] = set()
            if now >= min(call.patience_for_blamed for call in ready.values()):
                blamed = blamed.union(*(call.blamed for call in ready.values()))
            for rank in sorted(missing):
                if not (everyone or rank in blamed):
                    waiting = True
                elif now - max(self._heard.get(rank, -math.inf), self._led_since) <= SILENCE:
                    waiting = True
                    if rank in self._heard and rank not in self._dismissed:
                        self._dismiss(rank)
        if waiting:
            return
        accepted = [status.accepted for status in self._statuses.values() if status.accepted]
        lineup = max(accepted, key=lambda proposal: proposal.view).lineup if accepted else None
        if not is_quorum(ready, electorate) or (lineup and not carries(lineup, ready, electorate)):
            self.outcome = Refusal(tuple(sorted(ready)), tuple(sorted(missing)))
            self._tell(ready, self.outcome)
            return
        if lineup is None:
            newcomers = {new.card.id: new for rank in sorted(ready) for new in self._statuses[rank].newcomers}
            if len(ready) + len(newcomers) < max(call.min_size for call in ready.values()):
                self.short_at, self.survivors = len(ready) + len(newcomers), frozenset(ready)
                return
            lineup = self._draft({rank: call.progress for rank, call in ready.items()}, [*newcomers.values()])
        self._proposal = Propose(self._view, lineup)
        self._polled, self._proposed = -math.inf, now

    def _dismiss(self, rank: int) -> None:
        self._dismissed.add(rank)
        if rank == self.rank:
            self.outcome = Dismiss()
        else:
            self._outbox.append((rank, Dismiss()))

    def _count_votes(self, proposal: Propose, electorate: set[int], now: float) -> None:
        voters = {
            rank
            for rank, status in self._statuses.items()
            if status.accepted and status.accepted.view == proposal.view
        }
        if self._ready is not None:
            self._accepted = proposal
            voters.add(self.rank)
        if carries(proposal.lineup, voters, electorate):
            self.outcome = Commit(proposal.lineup)
            self._tell(electorate, self.outcome)
        elif now - self._proposed > 2 * SILENCE:
            self._enter_view(self._view + self.size, now)

    def _tell(self, ranks: Iterable[int], vote: Vote) -> None:
        self._outbox.extend((rank, vote) for rank in sorted(ranks) if rank != self.rank)
