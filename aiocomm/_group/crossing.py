"""Whether the tasks or threads that met in one collective have crossed: a pure function of what ranks say.

Ranks may well issue a collective from different callers: a server's task may face a follower's main
task. The callers have crossed if a rank has a *rival*: another caller, which is the true counterpart of
the one that it met. A rival that only exists may be about to end, or may never issue anything. So the
ranks hold the result back and look again, until the rival issues, or goes, or their patience ends.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import combinations, permutations

import msgspec

from aiocomm._diagnostics import name_ranks


class Doubt(enum.IntEnum):
    NONE = 0
    #: Worth one wait for each function. If nothing more shows, the call succeeds.
    POSSIBLE = 1
    #: Unless it clears up during the wait, the call fails.
    LIKELY = 2
    CERTAIN = 3


#: For how many seconds the ranks look again.
PATIENCE = {Doubt.POSSIBLE: 1.0, Doubt.LIKELY: 2.0}


class Identity(msgspec.Struct, frozen=True, array_like=True):
    """Who issued the call on one rank."""

    #: "" if that is not known.
    function: str
    is_task: bool
    site: str
    #: Whether it is the task or thread that joined the group.
    joined: bool
    #: The number of its first call, unless that is this one.
    first: int | None
    #: Stands for the program, if that program's joiner still runs and this caller was started directly.
    script: int | None
    labels: tuple[str, ...]
    #: At a first call, it stands for the caller's place among those of its function.
    place: int

    def __str__(self) -> str:
        if self.joined:
            return f"the {'task' if self.is_task else 'thread'} that joined"
        return f"task {self.function}()" if self.is_task else f"thread {self.function}"


class Siblings(msgspec.Struct, frozen=True, array_like=True):
    """The other callers of the same function that had yet to issue, at a caller's first call."""

    older: int
    younger: int
    #: Of the older, those that have issued since.
    overtaken: int
    #: Whether some of them plainly have other business.
    preoccupied: bool


class Evidence(msgspec.Struct, frozen=True, array_like=True):
    """What one rank finds, once it knows who issued the call on the others."""

    #: For the position of each distinct identity that has a rival here, how strong a rival that is.
    rivals: tuple[tuple[int, Doubt], ...] = ()
    #: The other ranks' functions that this caller is running inline.
    inline: tuple[str, ...] = ()
    siblings: Siblings | None = None
    #: The strongest doubt that this rank has waited long enough for.
    outwaited: Doubt = Doubt.NONE


class Finding(msgspec.Struct, frozen=True):
    doubt: Doubt = Doubt.NONE
    functions: frozenset[str] = frozenset()
    culprits: tuple[int, ...] = ()
    text: str = ""


class _Side(msgspec.Struct, eq=False):
    """The ranks that said the same."""

    position: int
    identity: Identity
    evidence: Evidence
    ranks: list[int]


_Suspicion = tuple[Doubt, _Side, _Side]


def distinct(identities: Sequence[Identity]) -> list[Identity]:
    return list(dict.fromkeys(identities))


def find_crossing(
    members: Sequence[int], identities: Sequence[Identity], evidence: Sequence[Evidence]
) -> Finding:
    """The strongest doubt about any two of the ranks in `members`."""
    positions = {identity: position for position, identity in enumerate(distinct(identities))}
    ranks: dict[tuple[Identity, Evidence], list[int]] = defaultdict(list)
    for rank, identity, found in zip(members, identities, evidence, strict=True):
        ranks[identity, found].append(rank)
    sides = [_Side(positions[identity], identity, found, who) for (identity, found), who in ranks.items()]
    suspicions = [*_different_functions(sides), *_rivals(sides), *_different_ages(sides)]
    if not suspicions:
        return Finding()
    doubt, one, other = max(suspicions, key=lambda suspicion: suspicion[0])
    one, other = sorted((_camp_of(one, sides), _camp_of(other, sides)), key=lambda side: side.ranks)
    lead = len(one.ranks) - len(other.ranks)
    culprits = {*(one.ranks if lead <= 0 else ()), *(other.ranks if lead >= 0 else ())}
    functions = frozenset(side.identity.function for side in (one, other))
    return Finding(doubt, functions, tuple(sorted(culprits)), _explain(one, other))


def _camp_of(side: _Side, sides: list[_Side]) -> _Side:
    """`side`, with all the ranks that issued from its counterparts."""

    def key(identity: Identity) -> object:
        return identity.joined or (identity.function, identity.first, identity.place)

    ranks = [rank for each in sides if key(each.identity) == key(side.identity) for rank in each.ranks]
    return msgspec.structs.replace(side, ranks=sorted(ranks))


def _one_of_each(sides: Iterable[_Side], key: Callable[[_Side], Hashable]) -> list[_Side]:
    """Labels may differ on each of thousands of ranks, which must not all be compared in pairs."""
    return list({key(side): side for side in sides}.values())


def _different_functions(sides: list[_Side]) -> Iterator[_Suspicion]:
    """One script starts the same callers on every rank, so the rival need not exist yet."""
    started = (side for side in sides if side.identity.script is not None)
    kinds = _one_of_each(started, lambda s: (s.identity.function, s.identity.script, s.evidence.inline))
    for one, other in combinations(kinds, 2):
        a, b = one.identity, other.identity
        inline = a.function in other.evidence.inline or b.function in one.evidence.inline
        if a.script == b.script and a.function != b.function and not inline:
            yield Doubt.CERTAIN, one, other


def _rivals(sides: list[_Side]) -> Iterator[_Suspicion]:
    at: dict[int, list[_Side]] = defaultdict(list)
    for side in sides:
        at[side.position].append(side)
    for one in sides:
        for position, here in one.evidence.rivals:
            for other in at[position]:
                there = dict(other.evidence.rivals).get(one.position, Doubt.NONE)
                a, b = one.identity, other.identity
                if both := min(here, there):
                    yield both, one, other
                # Among callers of one function the other rank's rival may not have been started yet.
                alike = a.function == b.function and not (a.joined or b.joined)
                if alike and (b.first is not None or a.first is None):
                    yield (here if here is Doubt.CERTAIN else Doubt.POSSIBLE), one, other


def _different_ages(sides: list[_Side]) -> Iterator[_Suspicion]:
    counted = (side for side in sides if side.evidence.siblings is not None)
    kinds = _one_of_each(counted, lambda side: (side.identity.function, side.evidence.siblings))
    for one, other in permutations(kinds, 2):
        a, b = one.evidence.siblings, other.evidence.siblings
        assert a is not None and b is not None
        if one.identity.function != other.identity.function or a.older >= b.older:
            continue
        if b.overtaken > a.older:
            yield Doubt.CERTAIN, one, other
        elif a.older + a.younger == b.older + b.younger and not (a.preoccupied or b.preoccupied):
            yield Doubt.LIKELY, one, other
        else:
            yield Doubt.POSSIBLE, one, other


def _explain(one: _Side, other: _Side) -> str:
    a, b = one.identity, other.identity
    another = "another " if str(a) == str(b) else ""
    kind = "task" if a.is_task else "thread"
    return (
        f"{a} at {a.site} on {name_ranks(one.ranks)} met {another}{b} at {b.site} on "
        f"{name_ranks(other.ranks)}. Calls without a tag match in order, and {kind}s do not run in the "
        f"same order on every rank: give each {kind}'s calls their own tag=, or their own group"
    )
