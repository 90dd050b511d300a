import os

import pytest

from aiocomm.membership import agreement
from aiocomm.membership.agreement import Commit, Dismiss, Refusal, is_quorum
from tests.membership.simulation import Simulation

SCHEDULES = int(os.environ.get("AIOCOMM_TEST_SCHEDULES", 2500))
VOTER_WITHOUT_A_SEAT = 46934


def chaotic(seed):
    simulation = Simulation(seed)
    simulation.add_random_faults()
    return simulation.run()


def test_at_most_one_group_forms_its_members_agree_and_everyone_gets_an_answer():
    formed = 0
    for seed in [*range(SCHEDULES), VOTER_WITHOUT_A_SEAT]:
        simulation = chaotic(seed)
        assert not simulation.undecided(), seed
        for lineup in simulation.working():
            formed += 1
            for old in set(lineup.membership.previous) - {None}:
                assert simulation.ranks[old].outcome == Commit(lineup), seed
    assert formed > SCHEDULES / 3


def test_the_simulation_catches_a_weaker_quorum(monkeypatch):
    monkeypatch.setattr(agreement, "is_quorum", lambda voters, everyone: 2 * len(voters) >= len(everyone))
    with pytest.raises(AssertionError, match="two groups"):
        for seed in range(2000):
            chaotic(seed)


def test_a_majority_that_can_talk_forms_the_group_and_the_rest_are_refused():
    for seed in range(500):
        simulation = Simulation(seed)
        draw, everyone = simulation.random, range(simulation.size)
        sides = simulation.side = [draw.randrange(2) for _ in everyone]
        simulation.crashed = set(draw.sample(everyone, draw.randrange(simulation.size)))
        for rank in everyone:
            simulation.at(draw.uniform(0, 1), simulation.call, rank, 2.0)
        simulation.run()
        for rank in set(everyone) - simulation.crashed:
            with_us = {other for other in everyone if sides[other] == sides[rank]}
            living = with_us - simulation.crashed
            outcome = simulation.ranks[rank].outcome
            if is_quorum(living, living | (set(everyone) - with_us)):
                assert set(outcome.lineup.membership.previous) == living, seed
            else:
                assert isinstance(outcome, Refusal), seed


@pytest.mark.parametrize("dead", [{0}, {3}, {0, 1, 2}, set(range(63))])
def test_the_dead_are_dropped_without_waiting(dead):
    simulation = Simulation(0, 64)
    simulation.crashed, simulation.delay = dead, 0.0001
    for rank in range(64):
        simulation.call(rank, 600.0)
    simulation.at(0.1, simulation.partition, list(range(64)))
    simulation.run()
    assert [set(lineup.membership.lost) for lineup in simulation.working()] == [dead]


@pytest.mark.parametrize("late", [0, 1])
def test_a_late_rank_that_still_answers_steps_aside(late):
    simulation = Simulation(0, 2)
    simulation.call(1 - late, 600.0, blamed=[late])
    simulation.run()
    assert simulation.ranks[late].outcome == Dismiss()
    assert [lineup.membership.lost for lineup in simulation.working()] == [(late,)]
