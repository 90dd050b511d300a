"""Which ranks watch each other across hosts, and which to leave out when some cannot talk. No I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

#: A rank keeps a connection to every other in a group of up to this many, and otherwise to every host.
FULL_MESH = 64
#: The search for the best choice takes exponential time, so a larger tangle is first cut down greedily.
_LARGEST_SEARCH = 24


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
