"""The router over simulated links. A healthy link carries the whole version in `COPY` seconds."""

import math
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from aiocomm._publishing.messages import ORIGIN
from aiocomm._publishing.routing import FetchState, RelayNode, Router

RATE, COPY, CHUNK, STEP = 100e6, 6.0, 1 << 20, 0.02
SIZE = int(RATE * COPY)


@dataclass
class Server:
    host: str
    joins: float = 0.0
    #: From `fault_at` on: the shares of RATE at which its host receives and sends, or its end.
    fault_at: float = math.inf
    down: float = 1.0
    up: float = 1.0
    fate: str = ""
    position: float = 0.0
    finished: float | None = None


def simulate(servers, until=4 * COPY):
    """Gives the copies that each host has sent."""
    router, sent = Router("trainer"), Counter()
    nodes = {str(i): RelayNode(str(i), server.host, True, True, 0.0, 0.0) for i, server in enumerate(servers)}
    of = dict(zip(nodes, servers, strict=True))
    for tick in range(int(until / STEP)):
        now = tick * STEP
        faulty = {server.host: server for server in servers if now >= server.fault_at}
        gone = {name for name, server in of.items() if server.fate and now >= server.fault_at}
        for name, node in nodes.items():
            if name in gone and of[name].fate == "dies":
                router.remove(node)
            elif node.fetch is None and now >= of[name].joins:
                node.heard = now
                router.begin(node, FetchState(1, None, SIZE, CHUNK))
        if tick % 5 == 0:
            router.review(now)
        router.assign(now)

        # Flows share a sender's link evenly, and what one cannot use goes to the others.
        wishes, before = {}, {name: server.position for name, server in of.items()} | {ORIGIN: SIZE}
        for name, node in nodes.items():
            if node.fetch and not node.fetch.complete and not gone & {name, node.fetch.source}:
                sender = of[node.fetch.source].host if node.fetch.source else "trainer"
                link = RATE * (
                    20 if sender == node.host else faulty[node.host].down if node.host in faulty else 1
                )
                wish = max(min(link * STEP, before[node.fetch.source] - before[name]), 0)
                wishes.setdefault(sender if sender != node.host else None, []).append((wish, name))
        for sender, flows in wishes.items():
            room = RATE * STEP * (faulty[sender].up if sender in faulty else 1) if sender else math.inf
            for left, (wish, name) in zip(range(len(flows), 0, -1), sorted(flows), strict=True):
                moved = min(wish, room / left)
                room -= moved
                of[name].position += moved
                sent[sender] += moved / SIZE
        for name, node in nodes.items():
            if node.fetch and name not in gone:
                node.heard, node.fetch.position = now, round(of[name].position)
                if node.fetch.position == SIZE and not node.fetch.complete:
                    node.fetch.complete, of[name].finished = True, now
        if all(server.finished or server.fault_at < now for server in servers):
            break
    sent.pop(None, None)
    return sent


def fleet(hosts=8, each=1):
    return [Server(f"host{index % hosts}") for index in range(hosts * each)]


def slowest(servers):
    return max(server.finished or math.inf for server in servers)


@pytest.mark.parametrize("each", [1, 3])
def test_a_healthy_fleet_takes_the_time_of_one_copy_and_each_host_fetches_one(each):
    sent = simulate(servers := fleet(each=each))
    assert slowest(servers) < 1.15 * COPY
    assert sum(sent.values()) == pytest.approx(8, abs=0.01)


FAULTS = [
    {"fate": "dies"},
    {"fate": "freezes"},
    {"down": 0.1, "up": 0.1},
    {"down": 0.6},
    {"up": 0.1},
    {"up": 0.6},
]


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_fault_anywhere_costs_the_others_under_two_seconds(fault):
    for place in range(8):
        for fault_at in 0, 0.3, 2.5:
            servers = fleet()
            vars(servers[place]).update(fault, fault_at=fault_at)
            simulate(servers)
            assert slowest(servers[:place] + servers[place + 1 :]) < COPY + 2, (place, fault_at)


def test_a_slow_host_with_several_servers_holds_up_no_other():
    for host in "host0", "host2":
        servers = fleet(4, 4)
        for server in servers:
            if server.host == host:
                server.fault_at, server.down, server.up = 0, 0.1, 0.1
        simulate(servers)
        assert slowest([server for server in servers if server.host != host]) < COPY + 2


def test_a_newcomer_is_not_stuck_behind_a_slow_server_that_came_first():
    servers = [Server("slow", fault_at=0, down=0.1, up=0.1), Server("late", joins=3)]
    simulate(servers)
    assert servers[1].finished < 3 + COPY + 2


@pytest.mark.parametrize("seed", range(10))
def test_whatever_happens_the_healthy_finish(seed):
    rng, servers = random.Random(seed), fleet()
    for server in servers:
        server.joins = rng.choice([0, 0, rng.uniform(0, COPY)])
    for server in rng.sample(servers, 3):
        vars(server).update(rng.choice(FAULTS), fault_at=rng.uniform(0, COPY))
    simulate(servers)
    for server in servers:
        if server.fault_at == math.inf:
            assert (server.finished or math.inf) - server.joins < 2 * COPY


def test_a_neighbour_is_given_up_only_if_nothing_comes_once_it_has_the_data():
    router = Router("trainer")
    first, second = nodes = [RelayNode(name, "host", True, True, 0.0, 0.0) for name in "ab"]
    for node in nodes:
        router.begin(node, FetchState(1, None, SIZE, CHUNK))
    router.assign(0)
    first.fetch.position, first.fetch.complete = SIZE, True
    for now, source in (0.5, "a"), (1.0, ORIGIN):
        first.heard = second.heard = now
        router.review(now)
        router.assign(now)
        assert second.fetch.source == source
