"""Runs the agreement under seeded schedules of deaths, exits, freezes, delays, losses and cuts.

A cut drops or rejects, and may divide the group, run one way, or break single links. To check
that no schedule lets two groups go on or leaves a rank without an answer:

    python -m tests.control.recovery.simulation --seeds 100000
"""

import argparse
import collections
import heapq
import itertools
import random

from aiocomm._control.messages import Ballot, Commit, Ready
from aiocomm._control.recovery.agreement import Agreement
from aiocomm._control.view import Configuration, Newcomer, PeerInfo, assign_ranks

TICK = 0.2
#: Faults stop by then, and every rank that asked to recover must have its answer by the end.
CALM, END = 6.0, 60.0


def info(name):
    return PeerInfo(str(name), "host", "process", "127.0.0.1", 0)


def between(sides, how="drop"):
    """The cuts that divide ranks by their `sides`."""
    return {(a, b): how for a, b in itertools.permutations(range(len(sides)), 2) if sides[a] != sides[b]}


class Simulation:
    """Each rank has a host of its own, unless they are all `on_one_host`."""

    def __init__(self, seed, size=None, on_one_host=False):
        self.random = random.Random(seed)
        self.size = size or self.random.randint(2, 7)
        self.on_one_host = on_one_host
        self.now = 0.0
        self.peers = [info(rank) for rank in range(self.size)]
        hosts = ["host" if on_one_host else str(rank) for rank in range(self.size)]
        self.ranks = [
            Agreement(rank, hosts, self._draft, lambda ballot, rank=rank: self.announce(rank, ballot), 0.0)
            for rank in range(self.size)
        ]
        self.ended, self.called = set(), set()
        self.frozen_until = [0.0] * self.size
        #: What happens to packets, by their source and target.
        self.cuts = {}
        self.delay, self.loss = 0.005, 0.0
        #: The chance that a rank which has gone on finishes its program soon after.
        self.exits = 0.0
        self.committed = {}
        #: The connections from a rank to a witness that are still whole.
        self.witnessed = set(itertools.permutations(range(self.size), 2))
        self._announced, self._boxes = [Ballot()] * self.size, [Ballot()] * self.size
        self._blamed = [frozenset()] * self.size
        self._unreached = [frozenset(() if on_one_host else range(self.size)) - {r} for r in range(self.size)]
        self._awake, self._decided, self._events, self._serials = set(), set(), [], itertools.count()

    def at(self, time, action, *args):
        heapq.heappush(self._events, (time, next(self._serials), action, args))

    def call(self, rank, patience, blamed=(), progress=None):
        def become_ready():
            self.called.add(rank)
            self._blamed[rank] = frozenset(blamed)
            step = self.random.randrange(3) if progress is None else progress
            ready = Ready(step, 1, patience, min(patience, 1.0), frozenset(blamed))
            self.ranks[rank].become_ready(ready, self.now)

        self._run_on(rank, become_ready)

    def end(self, rank):
        """Its process dies or exits, and its kernel closes its connections."""
        if rank not in self.ended:
            self.ended.add(rank)
            for witness in range(self.size):
                if not self.on_one_host:
                    self.at(self.now + self.random.uniform(0, self.delay), self._close, rank, witness)

    def freeze(self, rank, seconds):
        self.frozen_until[rank] = self.now + seconds

    def cut(self, cuts):
        self.cuts = cuts

    def calm(self):
        self.delay, self.loss = 0.005, 0.0
        # TCP needs both ways, so a cut that lasts ends up stopping both.
        self.cuts = {(b, a): how for (a, b), how in self.cuts.items()} | self.cuts

    def add_random_faults(self):
        draw, ranks = self.random, range(self.size)
        self.delay, self.loss = draw.choice([0.005, 0.1, 0.7, 1.5]), draw.choice([0, 0, 0.1, 0.4])
        self.exits, deaths = draw.choice([0, 0.5, 1]), draw.choice([0.1, 0.2, 0.5])
        if draw.random() < 0.3:  # As in a large group.
            self.witnessed = {pair for pair in sorted(self.witnessed) if draw.random() < 0.5}
        horizon = draw.choice([4 * self.delay, 3.0, CALM])
        for rank in ranks:
            if draw.random() < 0.85:
                blamed = draw.sample(ranks, draw.randrange(2))
                start = draw.uniform(0, horizon / 2 if draw.random() < 0.8 else CALM + 2)
                self.at(start, self.call, rank, draw.choice([0, 0.5, 3]), blamed)
            if draw.random() < deaths:
                self.at(draw.uniform(0, horizon), self.end, rank)
            if draw.random() < 0.2:
                self.at(draw.uniform(0, horizon), self.freeze, rank, draw.uniform(0, 4))
            if draw.random() < 0.2:
                self.ranks[rank].set_newcomers([Newcomer(info(f"new{draw.randrange(2)}"))])
        for _ in range(0 if self.on_one_host else draw.randrange(4)):
            self.at(draw.choice([0, draw.uniform(0, horizon)]), self.cut, self._random_cuts())
        if draw.random() < 0.5:
            self.at(CALM, self.cut, {})
        self.at(CALM, self.calm)

    def undecided(self):
        return [rank for rank in self.called - self.ended if self.ranks[rank].outcome is None]

    def run(self):
        while self._events and self.now < END and (self.now < CALM + 4 or self.undecided()):
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
            assert len(self.committed) < 2, "two groups in one generation"
        return self

    # What a rank's driver does. A test can put a faulty one in their place.

    def announce(self, rank, ballot):
        if not self.on_one_host:
            self._announced[rank] = ballot
            self.witnessed -= {pair for pair, how in self.cuts.items() if how == "reject" and pair[0] == rank}
        elif self.ranks[rank].leader == rank:
            for other in range(self.size):
                if self.random.random() < self.loss / self.size:
                    return None
                self._boxes[other] = self._boxes[other].merge(ballot)
            return self._boxes[rank]
        return ballot

    def refused(self, rank, peer):
        if self.on_one_host:
            self.ranks[rank].mark_gone([peer], Ballot(), self.now)
        elif peer in self.ended:
            self.ranks[rank].mark_absent([peer])

    def saw_close(self, witness, rank, last):
        self.ranks[witness].mark_gone([rank], last, self.now)

    def _random_cuts(self):
        draw, how = self.random, self.random.choice(["drop", "reject"])
        cuts = between([draw.randrange(2) for _ in range(self.size)], how)
        pairs = [pair for pair in itertools.combinations(range(self.size), 2) if draw.random() < 0.3]
        one_way = [tuple(draw.sample(pair, 2)) for pair in pairs]
        partial = [way for pair in pairs for way in (pair, pair[::-1])]
        return draw.choice([cuts, cuts, dict.fromkeys(one_way, how), dict.fromkeys(partial, how)])

    def _draft(self, progress, newcomers):
        return Configuration(str(next(self._serials)), 1, *assign_ranks(self.peers, progress, newcomers))

    def _close(self, rank, witness):
        if (rank, witness) not in self.witnessed or self.cuts.get((rank, witness)) == "reject":
            return
        if (rank, witness) in self.cuts:
            self.at(self.now + 1, self._close, rank, witness)
        else:
            self._run_on(witness, self.saw_close, witness, rank, self._announced[rank])

    def _probe(self, rank):
        cuts = self.cuts
        self._unreached[rank] = frozenset(
            peer for peer in self._unreached[rank] if (rank, peer) in cuts or (peer, rank) in cuts
        )
        self.ranks[rank].revise(self._blamed[rank], self._unreached[rank])

    def _run_on(self, rank, action, *args):
        if rank in self.ended:
            return
        if self.now < self.frozen_until[rank]:
            return self.at(self.frozen_until[rank], self._run_on, rank, action, *args)
        agreement = self.ranks[rank]
        action(*args)
        self._probe(rank)
        for peer, vote in agreement.advance(self.now):
            if self.cuts.get((rank, peer)) == "reject":
                self.at(self.now + TICK / 4, self._run_on, rank, self.refused, rank, peer)
            else:
                self._transmit(rank, peer, self._deliver, rank, peer, vote)
        if agreement.outcome is None:
            if rank not in self._awake:
                self._awake.add(rank)
                self.at(self.now + TICK, self._run_on, rank, self._awake.discard, rank)
        elif rank not in self._decided:
            self._decide(rank, agreement.outcome)

    def _decide(self, rank, outcome):
        self._decided.add(rank)
        if isinstance(outcome, Commit):
            self.committed[outcome.config.id] = outcome.config
        if not isinstance(outcome, Commit) or rank not in outcome.config.membership.previous:
            self.end(rank)
        elif self.random.random() < self.exits:
            self.at(self.now + self.random.choice([0, self.random.random()]), self.end, rank)

    def _transmit(self, source, target, action, *args):
        if (source, target) not in self.cuts and self.random.random() >= self.loss:
            self.at(self.now + self.random.uniform(0, self.delay), action, *args)

    def _deliver(self, sender, rank, vote):
        if rank in self.ended:
            self._transmit(rank, sender, self._run_on, sender, self.refused, sender, rank)
        else:
            self._run_on(rank, lambda: self.ranks[rank].receive(sender, vote, self.now))


def check(seeds, kind=Simulation):
    """Run a random schedule for each seed, and count those in which a group went on."""
    tally = collections.Counter()
    for seed in seeds:
        simulation = kind(seed, on_one_host=seed % 5 == 0)
        simulation.add_random_faults()
        try:
            assert not simulation.run().undecided(), "a rank got no answer"
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        tally["one group" if simulation.committed else "no group"] += 1
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    print(dict(check(range(options.first, options.first + options.seeds))))
