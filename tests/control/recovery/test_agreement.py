import itertools
import random

import pytest

from aiocomm._control.messages import Ballot, Commit, Dismiss, Ready, Refusal, Status
from aiocomm._control.recovery import agreement
from aiocomm._control.recovery.agreement import Agreement, is_quorum
from aiocomm._control.view import Configuration
from tests.control.recovery.simulation import Simulation, between, check, info

#: So many links reject that no leader reaches everyone, even through relays.
TANGLED = [85293, 188411, 193741]


def test_at_most_one_group_forms_and_everyone_gets_an_answer():
    assert check([*range(1500), *TANGLED])["one group"] > 750


def test_a_promise_binds_even_after_its_maker_has_died():
    """Ranks 3 and 4 promised a later view, whose leader may count on that."""
    leader = Agreement(0, "abcde", lambda *_: Configuration.first([info(0)]), lambda ballot: ballot, 0)
    leader.become_ready(ready := Ready(0, 1, 600, 600), 0)
    leader.receive(1, Status(0, ready, None, frozenset(), ()), 0)
    leader.mark_gone([3, 4], Ballot(view=2), 0)
    assert [(peer, vote.view) for peer, vote in leader.advance(0)] == [(2, 2)]


class TrustsRefusals(Simulation):
    def refused(self, rank, peer):
        self.ranks[rank].mark_gone([peer], Ballot(), self.now)


class ForgetsTheVotesOfTheDead(Simulation):
    def saw_close(self, witness, rank, last):
        super().saw_close(witness, rank, Ballot())


class HasNoBallotBox(Simulation):
    def announce(self, rank, ballot):
        return ballot if self.on_one_host else super().announce(rank, ballot)


@pytest.mark.parametrize("faulty", [TrustsRefusals, ForgetsTheVotesOfTheDead, HasNoBallotBox])
def test_the_simulation_catches_false_proof_of_death(faulty):
    with pytest.raises(AssertionError, match="two groups"):
        check(range(2000), faulty)


def test_the_simulation_catches_a_weaker_quorum(monkeypatch):
    monkeypatch.setattr(agreement, "is_quorum", lambda voters, everyone: 2 * len(voters) >= len(everyone))
    with pytest.raises(AssertionError, match="two groups"):
        check(range(2000))


@pytest.mark.parametrize("how", ["drop", "reject"])
def test_a_majority_that_can_talk_forms_the_group_and_the_rest_are_refused(how):
    for seed in range(200):
        simulation = Simulation(seed)
        draw, everyone = simulation.random, range(simulation.size)
        sides = [draw.randrange(2) for _ in everyone]
        simulation.cut(between(sides, how))
        dead = set(draw.sample(everyone, draw.randrange(simulation.size)))
        for rank in dead:
            simulation.end(rank)
        for rank in everyone:
            simulation.at(draw.uniform(0, 1), simulation.call, rank, 2.0)
        simulation.run()
        for rank in set(everyone) - dead:
            with_us = {other for other in everyone if sides[other] == sides[rank]}
            living = with_us - dead
            outcome = simulation.ranks[rank].outcome
            if is_quorum(living, living | (set(everyone) - with_us)):
                assert set(outcome.config.membership.previous) == living, seed
            else:
                assert isinstance(outcome, Refusal), seed


@pytest.mark.parametrize("on_one_host", [True, False])
@pytest.mark.parametrize("dead", [{0}, {3}, {0, 1, 2}, set(range(63))])
def test_the_dead_are_dropped_without_waiting(dead, on_one_host):
    simulation = Simulation(0, 64, on_one_host)
    simulation.delay = 0.0001
    for rank in dead:
        simulation.end(rank)
    for rank in range(64):
        simulation.call(rank, 600.0)
    simulation.at(0.1, simulation.cut, between(range(64)))
    simulation.run()
    assert [set(config.membership.lost) for config in simulation.committed.values()] == [dead]


@pytest.mark.parametrize("on_one_host", [True, False])
def test_deaths_at_any_moment_never_cost_a_survivor_its_place(on_one_host):
    for seed in range(300):
        simulation = Simulation(seed, on_one_host=on_one_host)
        draw, everyone = simulation.random, range(simulation.size)
        dead = set(draw.sample(everyone, draw.randrange(simulation.size)))
        for rank in everyone:
            simulation.call(rank, 600.0)
            if rank in dead:
                simulation.at(draw.uniform(0, 0.03), simulation.end, rank)
        (config,) = simulation.run().committed.values()
        for rank in set(everyone) - dead:
            assert simulation.ranks[rank].outcome == Commit(config), seed
            assert rank in config.membership.previous, seed


@pytest.mark.parametrize("late", [0, 1])
def test_a_late_rank_that_still_answers_steps_aside(late):
    simulation = Simulation(0, 2)
    simulation.call(1 - late, 600.0, blamed=[late])
    simulation.run()
    assert simulation.ranks[late].outcome == Dismiss()
    assert [config.membership.lost for config in simulation.committed.values()] == [(late,)]


def can_talk(ranks, broken):
    return not any(one in ranks and other in ranks for one, other in broken)


def most_that_can_talk(size, broken):
    subsets = (some for count in range(size + 1) for some in itertools.combinations(range(size), count))
    return max(len(some) for some in subsets if can_talk(some, broken))


@pytest.mark.parametrize("how", ["drop", "reject"])
def test_broken_links_cost_the_fewest_ranks_whoever_leads(how):
    for seed in range(100):
        simulation = Simulation(seed, 4 + seed % 3)
        broken = simulation.random.sample(list(itertools.combinations(range(simulation.size), 2)), 2)
        simulation.cut({way: how for pair in broken for way in (pair, pair[::-1])})
        for rank in range(simulation.size):
            simulation.call(rank, 600.0)
        (config,) = simulation.run().committed.values()
        assert can_talk(config.membership.previous, broken), seed
        assert len(config.peers) == most_that_can_talk(simulation.size, broken), seed


def test_the_largest_connected_set_is_that_of_an_exhaustive_search():
    draw = random.Random(0)
    for _ in range(300):
        size, density = draw.randint(1, 8), draw.random() / 2
        broken = [pair for pair in itertools.permutations(range(size), 2) if draw.random() < density]
        progress = {rank: draw.randrange(3) for rank in range(size)}
        kept = agreement.largest_connected(progress, broken, [*map(str, range(size))])
        assert can_talk(kept, broken) and len(kept) == most_that_can_talk(size, broken)


@pytest.mark.parametrize(("progress", "kept"), [({0: 5, 1: 5}, {0}), ({0: -1, 1: 5}, {1})])
def test_a_tie_keeps_the_most_advanced_and_then_the_lowest(progress, kept):
    assert agreement.largest_connected(progress, [(0, 1)], "ab") == kept


def test_in_a_large_group_the_smaller_of_two_hosts_goes():
    hosts = ["a"] * 30 + ["b"] * 20 + ["c"] * 40
    tried = [(rank, peer) for rank in range(90) for peer in agreement.counterparts(hosts, rank)]
    assert {(rank, hosts[peer]) for rank, peer in tried} == {
        (rank, host) for rank in range(90) for host in "abc" if host != hosts[rank]
    }
    broken = [(rank, peer) for rank, peer in tried if {hosts[rank], hosts[peer]} == {"a", "b"}]
    kept = agreement.largest_connected(dict.fromkeys(range(90), 0), broken, hosts)
    assert kept == set(range(90)) - set(range(30, 50))


def test_a_tangle_too_large_to_search_is_still_cured():
    draw = random.Random(0)
    broken = [pair for pair in itertools.combinations(range(64), 2) if draw.random() < 0.08]
    kept = agreement.largest_connected(dict.fromkeys(range(64), 0), broken, [*map(str, range(64))])
    assert can_talk(kept, broken) and len(kept) > 20
