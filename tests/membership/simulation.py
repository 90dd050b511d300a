"""Runs the agreement under a seeded schedule of crashes, freezes, delays, losses and partitions."""

import heapq
import itertools
import random

from aiocomm.membership.agreement import Agreement, Commit, Ready
from aiocomm.membership.roster import Card, Lineup, Newcomer, reseat

TICK = 0.2
#: Faults stop by then, and every rank that asked to recover must have its answer by the end.
CALM, END = 6.0, 40.0


def card(name):
    return Card(str(name), "host", "process", "127.0.0.1", 0)


class Simulation:
    def __init__(self, seed, size=None):
        self.random = random.Random(seed)
        self.size = size or self.random.randint(2, 7)
        self.now = 0.0
        self.cards = [card(rank) for rank in range(self.size)]
        self.ranks = [Agreement(rank, self.size, self._draft, 0.0) for rank in range(self.size)]
        self.crashed, self.called = set(), set()
        self.frozen_until = [0.0] * self.size
        self.side = [0] * self.size
        self.delay, self.loss = 0.005, 0.0
        self.committed = {}
        self._awake, self._events, self._serials = set(), [], itertools.count()

    def at(self, time, action, *args):
        heapq.heappush(self._events, (time, next(self._serials), action, args))

    def call(self, rank, patience, blamed=()):
        def become_ready():
            self.called.add(rank)
            ready = Ready(self.random.randrange(3), 1, patience, min(patience, 1.0), frozenset(blamed))
            self.ranks[rank].become_ready(ready, self.now)

        self._run_on(rank, become_ready)

    def freeze(self, rank, seconds):
        self.frozen_until[rank] = self.now + seconds

    def partition(self, sides):
        self.side = sides

    def calm(self):
        self.delay, self.loss = 0.005, 0.0

    def add_random_faults(self):
        draw, ranks = self.random, range(self.size)
        self.delay, self.loss = draw.choice([0.005, 0.1, 0.7, 1.5]), draw.choice([0, 0, 0.1, 0.4])
        horizon = draw.choice([4 * self.delay, 3.0, CALM])
        for rank in ranks:
            if draw.random() < 0.85:
                blamed = draw.sample(ranks, draw.randrange(2))
                self.at(draw.uniform(0, horizon / 2), self.call, rank, draw.choice([0, 0.5, 3]), blamed)
            if draw.random() < 0.2:
                self.at(draw.uniform(0, horizon), self.crashed.add, rank)
            if draw.random() < 0.2:
                self.at(draw.uniform(0, horizon), self.freeze, rank, draw.uniform(0, 4))
            if draw.random() < 0.2:
                self.ranks[rank].set_newcomers([Newcomer(card(f"new{draw.randrange(2)}"))])
        for _ in range(draw.randrange(4)):
            self.at(draw.uniform(0, horizon), self.partition, [draw.randrange(2) for _ in ranks])
        if draw.random() < 0.5:
            self.at(CALM, self.partition, [0] * self.size)
        self.at(CALM, self.calm)

    def is_gone(self, rank):
        """A rank that is out of the group stops listening, just as a dead one does."""
        outcome = self.ranks[rank].outcome
        seated = isinstance(outcome, Commit) and rank in outcome.lineup.membership.previous
        return rank in self.crashed or (outcome is not None and not seated)

    def working(self):
        """The committed lineups that have all their old members, and so could complete a collective."""
        return [
            lineup
            for lineup in self.committed.values()
            if not any(old is not None and self.is_gone(old) for old in lineup.membership.previous)
        ]

    def undecided(self):
        return [rank for rank in self.called - self.crashed if self.ranks[rank].outcome is None]

    def run(self):
        while self._events and self.now < END and (self.now < CALM + 4 or self.undecided()):
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
            assert len(self.committed) < 2 or len(self.working()) < 2, "two groups in one generation"
        return self

    def _draft(self, progress, newcomers):
        return Lineup(str(next(self._serials)), 1, *reseat(self.cards, progress, newcomers))

    def _run_on(self, rank, action, *args):
        if self.is_gone(rank):
            return
        if self.now < self.frozen_until[rank]:
            return self.at(self.frozen_until[rank], self._run_on, rank, action, *args)
        agreement = self.ranks[rank]
        action(*args)
        for peer, vote in agreement.advance(self.now):
            self._transmit(rank, peer, self._deliver, rank, peer, vote)
        if isinstance(agreement.outcome, Commit):
            self.committed[agreement.outcome.lineup.id] = agreement.outcome.lineup
        if rank not in self._awake and agreement.outcome is None:
            self._awake.add(rank)
            self.at(self.now + TICK, self._run_on, rank, self._awake.discard, rank)

    def _transmit(self, source, target, action, *args):
        if self.side[source] == self.side[target] and self.random.random() >= self.loss:
            self.at(self.now + self.random.uniform(0, self.delay), action, *args)

    def _deliver(self, sender, rank, vote):
        if self.is_gone(rank):
            self._transmit(rank, sender, self._run_on, sender, self.ranks[sender].mark_gone, [rank])
        else:
            self._run_on(rank, lambda: self.ranks[rank].receive(sender, vote, self.now))
