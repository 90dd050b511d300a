"""How the members of one generation agree on the next. No I/O, and no clock of its own.

It is single-decree Paxos with numbered views. View `v` is led by rank `v % size`, whether or not
that rank has asked to recover: it gathers every rank's status, proposes a configuration, and commits it
once a quorum has accepted. A follower that stops hearing its leader moves to a later view.

Invariants:

- A rank announces its ballot, which is its view and the latest proposal that it knows, before anything
  that it says or does depends on that ballot.
- A rank is `gone` only once it can never vote again, and whoever counts it gone has adopted its last
  ballot. A refused connection shows neither.
- A quorum is more than half of the ranks that are not gone, or half if it has the lowest of them.
  Only ranks that are ready vote. So two quorums share a rank, or one knows a ballot of the other's.
- A leader proposes the latest configuration that it knows of, and a new one only if there is none.

So at most one configuration is ever committed. Any message may be lost or repeated.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import msgspec

from aiocomm._control.messages import (
    Ballot,
    Commit,
    Dismiss,
    Poll,
    Propose,
    Ready,
    Refusal,
    Relay,
    Status,
    Vote,
)
from aiocomm._control.timeouts import HEARTBEAT, SILENCE
from aiocomm._control.view import Configuration, Newcomer

#: Through how many followers at a time a leader polls a rank that it does not hear.
_RELAYS = 3


Outcome: TypeAlias = Commit | Dismiss | Refusal
#: Makes a configuration from the survivors' progress and the newcomers.
Draft: TypeAlias = Callable[[Mapping[int, int], Sequence[Newcomer]], Configuration]
#: Puts a ballot where it outlives this rank. It gives the ballots found there, or None if it has failed.
Announce: TypeAlias = Callable[[Ballot], Ballot | None]
#: A rank keeps a connection to every other in a group of up to this many, and otherwise to every host.
FULL_MESH = 64
#: The search for the best choice takes exponential time, so a larger tangle is first cut down greedily.
_LARGEST_SEARCH = 24


def is_quorum(voters: Collection[int], electorate: Collection[int]) -> bool:
    votes = sum(rank in electorate for rank in voters)
    return 2 * votes > len(electorate) or (2 * votes == len(electorate) and min(electorate) in voters)


class Agreement:
    """One rank's part. After any calls, `advance` gives the messages to send; call it often."""

    def __init__(self, rank: int, hosts: Sequence[str], draft: Draft, announce: Announce, now: float) -> None:
        self.rank, self.size = rank, len(hosts)
        #: Longer on a slow network.
        self.silence = SILENCE
        self.outcome: Outcome | None = None
        self.gone: set[int] = set()
        self.short_at: int | None = None
        #: On the leader, the ranks that will go on once enough newcomers have come.
        self.survivors: frozenset[int] | None = None
        self._hosts, self._draft, self._announce = hosts, draft, announce
        self._may_relay = len(set(hosts)) > 1
        self._announced = Ballot()
        self._absent: set[int] = set()
        self._heard_directly: dict[int, float] = {}
        self._relayed_by: dict[int, tuple[int, float]] = {}
        self._relays_used = 0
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

    def revise(self, blamed: frozenset[int], unreached: frozenset[int]) -> None:
        if self._ready is not None and (blamed, unreached) != (self._ready.blamed, self._ready.unreached):
            self._ready = msgspec.structs.replace(self._ready, blamed=blamed, unreached=unreached)
            self._owes_status = True

    def set_newcomers(self, newcomers: Iterable[Newcomer]) -> None:
        self._newcomers = tuple(newcomers)
        self._owes_status = True

    def mark_gone(self, ranks: Iterable[int], last: Ballot, now: float) -> None:
        """`last` covers every ballot that `ranks` have announced."""
        if news := set(ranks) - self.gone - {self.rank}:
            self.gone |= news
            self._owes_status |= self._ready is not None
        self._adopt(last, now)

    def mark_absent(self, ranks: Iterable[int]) -> None:
        """They seem dead, with no proof: nobody follows them, and a quorum does not wait for them."""
        self._absent.update(ranks)

    def receive(self, sender: int, vote: Vote, now: float) -> None:
        self._heard_directly[sender] = now
        if isinstance(vote, Relay):
            if vote.target != self.rank:
                return self._outbox.append((vote.target, vote))
            self._relayed_by[vote.source] = (sender, now)
            sender, vote = vote.source, vote.vote
        if self.outcome is not None:
            if isinstance(self.outcome, Commit) and not isinstance(vote, Commit):
                self._send(sender, self.outcome, now)
        elif isinstance(vote, Commit | Refusal):
            if isinstance(vote, Commit) or sender == self.leader:
                self.outcome = vote
        elif isinstance(vote, Dismiss):
            if self._ready is None:
                self.outcome = vote
        elif vote.view < self._view:
            self._send(sender, Poll(self._view), now)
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
            self._stands(now)
        outbox, self._outbox = self._outbox, []
        return outbox

    def _adopt(self, ballot: Ballot, now: float) -> None:
        if ballot.view > self._view:
            self._enter_view(ballot.view, now)
        self._accepted = ballot.merge(Ballot(self._view, self._accepted)).accepted

    def _stands(self, now: float) -> bool:
        """Announce our ballot, and say whether to act on it."""
        ballot = Ballot(self._view, self._accepted)
        if ballot != self._announced:
            if (found := self._announce(ballot)) is None:
                return False
            self._announced = ballot
            self._adopt(found, now)
        return ballot.view == self._view

    def _take(self, sender: int, vote: Status | Poll | Propose, now: float) -> None:
        if isinstance(vote, Status):
            self.mark_gone(vote.gone, Ballot(vote.view, vote.accepted), now)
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
        avoided = self.gone | self._absent | (self._ready.blamed if self._ready else set())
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
            if self.leader in self.gone or self.leader in self._absent:
                self._move_on(1, now)
            elif now - self._heard_leader > self.silence:
                # Doubling crosses a long run of ranks that are cut off in few steps.
                self._move_on(2**self._silent_leaders, now)
                self._silent_leaders += 1
        overdue = self._ready is not None and now - self._reported > 2 * HEARTBEAT
        if self.leader == self.rank:
            self._take(self.rank, self._status(now), now)
        elif self._owes_status or overdue:
            self._send(self.leader, self._status(now), now)
            self._owes_status, self._reported = False, now

    def _lead(self, now: float) -> None:
        if not self._stands(now):
            return
        electorate = set(range(self.size)) - self.gone
        if self._led_since is None:
            self._led_since = now
        ready = {
            rank: status.ready
            for rank, status in self._statuses.items()
            if status.ready is not None and rank in electorate and now - self._heard[rank] <= self.silence
        }
        if self._proposal is None and ready:
            self._consider(ready, electorate, now)
        if self._proposal is not None:
            if not self._stands(now):
                return
            self._count_votes(self._proposal, electorate, now)
        if self.outcome is None and now - self._polled >= HEARTBEAT:
            self._polled = now
            self._dismissed.clear()
            self._tell(electorate, self._proposal or Poll(self._view, self.short_at), now)

    def _consider(self, ready: dict[int, Ready], electorate: set[int], now: float) -> None:
        assert self._led_since is not None
        self.short_at = self.survivors = None
        waiting = False
        quorate = is_quorum(ready, electorate)
        if missing := electorate - ready.keys():
            everyone = now >= min(call.patience for call in ready.values())
            blamed: set[int] = set()
            if now >= min(call.patience_for_blamed for call in ready.values()):
                blamed = blamed.union(*(call.blamed for call in ready.values()))
            for rank in sorted(missing - self._absent if quorate else missing):
                if not (everyone or rank in blamed):
                    waiting = True
                elif now - max(self._heard.get(rank, -math.inf), self._led_since) <= self.silence:
                    waiting = True
                    if rank in self._heard and rank not in self._dismissed:
                        self._dismiss(rank, now)
        if waiting:
            return
        if not quorate:
            self.outcome = Refusal(tuple(sorted(ready)), tuple(sorted(missing)))
            self._tell(ready, self.outcome, now)
        elif config := self._accepted.config if self._accepted else self._new_config(ready, now):
            self._proposal = self._accepted = Propose(self._view, config)
            self._polled, self._proposed = -math.inf, now

    def _new_config(self, ready: dict[int, Ready], now: float) -> Configuration | None:
        broken = [(rank, peer) for rank, call in ready.items() for peer in call.unreached if peer in ready]
        if any(now < ready[rank].patience_for_links for rank, _ in broken):
            return None
        progress = {rank: call.progress for rank, call in ready.items()}
        staying = sorted(largest_connected(progress, broken, self._hosts))
        newcomers = {new.info.id: new for rank in staying for new in self._statuses[rank].newcomers}
        if len(staying) + len(newcomers) < max(call.min_size for call in ready.values()):
            self.short_at, self.survivors = len(staying) + len(newcomers), frozenset(staying)
            return None
        return self._draft({rank: progress[rank] for rank in staying}, [*newcomers.values()])

    def _dismiss(self, rank: int, now: float) -> None:
        self._dismissed.add(rank)
        if rank == self.rank:
            self.outcome = Dismiss()
        else:
            self._send(rank, Dismiss(), now)

    def _count_votes(self, proposal: Propose, electorate: set[int], now: float) -> None:
        self._take(self.rank, self._status(now), now)
        voters = {
            rank
            for rank, status in self._statuses.items()
            if status.ready and status.accepted and status.accepted.view == proposal.view
        }
        if is_quorum(voters, electorate):
            self.outcome = Commit(proposal.config)
            self._tell(electorate, self.outcome, now)
        elif now - self._proposed > 2 * self.silence:
            self._enter_view(self._view + self.size, now)

    def _tell(self, ranks: Iterable[int], vote: Status | Poll | Propose | Outcome, now: float) -> None:
        for rank in sorted(ranks):
            if rank != self.rank:
                self._send(rank, vote, now)

    def _send(self, peer: int, vote: Status | Poll | Propose | Outcome, now: float) -> None:
        self._outbox.append((peer, vote))
        if self._may_relay and peer >= 0:
            relays = self._relay_for(peer, now) or self._relays_to_try(peer, now)
            self._outbox.extend((relay, Relay(self.rank, peer, vote)) for relay in relays)

    def _relay_for(self, peer: int, now: float) -> list[int]:
        """The rank through which `peer` has lately been heard, if any."""
        relay, when = self._relayed_by.get(peer, (peer, -math.inf))
        return [relay] if now - when <= self.silence / 2 else []

    def _relays_to_try(self, peer: int, now: float) -> list[int]:
        since = now - HEARTBEAT
        if self._led_since is None or max(self._led_since, self._heard_directly.get(peer, -math.inf)) > since:
            return []
        relays = sorted(rank for rank, when in self._heard_directly.items() if when > since - HEARTBEAT)
        relays = [rank for rank in relays if rank in self._statuses and rank != peer]
        self._relays_used += 1
        return [relays[(self._relays_used + step) % len(relays)] for step in range(min(_RELAYS, len(relays)))]


def counterparts(hosts: Sequence[str], rank: int) -> set[int]:
    """Every other rank of a small group; one on each other host of a larger; none if hosts are many."""
    if len(hosts) <= FULL_MESH:
        return set(range(len(hosts))) - {rank}
    residents = _classes(range(len(hosts)), dict(enumerate(hosts)))
    if len(residents) > FULL_MESH:
        return set()
    index = next(ranks.index(rank) for ranks in residents if rank in ranks)
    return {ranks[index % len(ranks)] for ranks in residents} - {rank}


def largest_connected(
    progress: Mapping[int, int], broken: Collection[tuple[int, int]], hosts: Sequence[str]
) -> set[int]:
    """The most ranks of `progress` with no broken link among them.

    Of equally many it prefers the most advanced, and then the lowest. A large group tries only some of
    the links between two hosts, so there one broken link stands for them all.
    """
    if not broken:
        return set(progress)
    unit: dict[int, Hashable] = {rank: rank if len(hosts) <= FULL_MESH else hosts[rank] for rank in progress}
    apart: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
    for one, other in broken:
        apart[unit[one]].add(unit[other])
        apart[unit[other]].add(unit[one])
    # Ranks that miss the same peers, as those of a host do, stay or go together.
    teams = _classes(sorted(progress), {rank: frozenset(apart[unit[rank]]) for rank in progress})
    team_of = {unit[rank]: index for index, team in enumerate(teams) for rank in team}
    rivals = [{team_of[each] for each in apart[unit[team[0]]]} for team in teams]
    size, best = len(hosts), max(progress.values())
    weights = [
        sum(((size + 1 + (progress[rank] == best)) << size) + (1 << size - 1 - rank) for rank in team)
        for team in teams
    ]
    return {rank for index in _heaviest(set(range(len(teams))), rivals, weights) for rank in teams[index]}


def _classes(ranks: Iterable[int], keys: Mapping[int, Hashable]) -> list[list[int]]:
    classes: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank in ranks:
        classes[keys[rank]].append(rank)
    return list(classes.values())


def _heaviest(nodes: set[int], rivals: Sequence[set[int]], weights: Sequence[int]) -> set[int]:
    """An independent set of the greatest weight."""
    chosen: set[int] = set()
    nodes = set(nodes)
    while nodes:
        tangle = _component(nodes, rivals)
        pivot = max(tangle, key=lambda node: (len(rivals[node] & tangle), -weights[node]))
        if len(tangle) > _LARGEST_SEARCH:
            nodes.remove(pivot)
            continue
        nodes -= tangle
        rest = tangle - {pivot}
        choices = _heaviest(rest, rivals, weights), {pivot} | _heaviest(rest - rivals[pivot], rivals, weights)
        chosen |= max(choices, key=lambda choice: sum(weights[node] for node in choice))
    return chosen


def _component(nodes: set[int], rivals: Sequence[set[int]]) -> set[int]:
    found, frontier = set[int](), {min(nodes)}
    while frontier:
        found |= frontier
        frontier = {rival for node in frontier for rival in rivals[node] & nodes} - found
    return found
