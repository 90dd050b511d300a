import math
import random

import pytest

from aiocomm._engine.topology import Topology


def placements():
    shuffler = random.Random(0)
    yield from ([0] * size for size in range(1, 20))
    yield from (
        [shuffler.randrange(hosts) for _ in range(size)] for hosts in (2, 3, 5, 9) for size in (9, 24, 61)
    )
    yield [rank // 8 for rank in range(512)]


@pytest.mark.parametrize("hosts", list(placements()), ids=lambda hosts: f"{len(hosts)}on{len(set(hosts))}")
def test_the_butterfly_counts_every_rank_once(hosts):
    topology = Topology(hosts)
    routes = [topology.butterfly(rank) for rank in range(len(hosts))]
    assert max(map(len, routes)) <= math.log2(len(hosts)) * 2 + 1
    heard, remaining, left = [[rank] for rank in range(len(hosts))], [list(route) for route in routes], {}
    while any(remaining):
        rank, step = next(
            (rank, steps[0])
            for rank, steps in enumerate(remaining)
            if steps and remaining[steps[0].peer] and remaining[steps[0].peer][0].peer == rank
        )
        answer = remaining[step.peer].pop(0)
        remaining[rank].pop(0)
        assert {step.action, answer.action} in ({"swap"}, {"leave", "absorb"}) and step.first != answer.first
        heard[rank] = heard[step.peer] = heard[rank] + heard[step.peer]
        left |= {who: None for who, its in ((rank, step), (step.peer, answer)) if its.action == "leave"}
    assert all(
        sorted(ranks) == list(range(len(hosts))) for rank, ranks in enumerate(heard) if rank not in left
    )
    for rank, route in enumerate(routes):
        crossings = [hosts[step.peer] != hosts[rank] for step in route]
        assert crossings == sorted(crossings), "a host reduces within itself first"


@pytest.mark.parametrize("shape", [Topology.tree, Topology.chain])
@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 13, 64])
def test_trees_reach_every_rank_once(shape, size):
    topology = Topology([rank % 3 for rank in range(size)])
    for root in {0, size // 2, size - 1}:
        assert shape(topology, root, root)[0] is None
        reached = [root]
        for rank in reached:
            for child in shape(topology, rank, root)[1]:
                assert shape(topology, child, root)[0] == rank
                reached.append(child)
        assert sorted(reached) == list(range(size))
