"""Decides whom each subscriber fetches from. It does no I/O and reads no clock.

Subscribers that need the same bytes form a chain from host to host, so each link carries them once. Only
the first on a host uses the network. A subscriber's source always comes before it in one order, so there
are no cycles, and every remedy is a change of that order:

- One that falls silent goes to the end, and so does a host that receives slowly, until it keeps up again.
- The first of a chain has nobody to be compared with. So a few take turns there, until the publisher's
  rate is known. They have all got equally far, so this costs next to nothing.
- If a host is slow twice as a source, it goes behind the healthy ones, as a trial. Its reader's rate then
  tells which of the two is at fault.
- One that would wait long for its source to catch up goes ahead of it.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field

from aiocomm._publishing.messages import ORIGIN

#: Rates are measured over this many seconds.
_WINDOW = 0.4
#: Silence for this long keeps a subscriber from being a source: if it is fetching, and if it is not.
_SILENCE, _IDLE_SILENCE = 0.6, 2.5
#: A rate is slow below this share of the best of so many samples.
_SLOW, _SAMPLES = 0.8, 3
#: A subscriber that is this many seconds behind its source is not keeping up.
_LAG = 0.2
#: One that will be done, or caught up with, in this many seconds is left alone.
_SOON = 0.8
#: A new connection needs about so many round trips to reach its speed. So a change of source is dear on a
#: long path, and there `_WINDOW` and `_LAG` are longer by as much.
_SETTLING = 25
#: After failing to reach so many others, a subscriber is taken to be behind a firewall, for so many seconds.
_MOST_UNREACHABLE, _UNREACHABLE_FOR = 2, 60.0


@dataclass(eq=False)
class HostLink:
    """What has been seen of a host's link during one version."""

    slow_receiver: bool = False
    slow_sender: bool = False
    #: By source, its last rate while that source had more to give.
    rates: dict[str, float] = field(default_factory=dict)
    #: How often others have been slow with it as their source.
    strikes: int = 0


@dataclass(eq=False)
class Leg:
    """One subscriber's fetching, and then holding, of one version."""

    version: int
    #: The version that its deltas start from. None if it needs everything.
    base: int | None
    #: The bytes that the publisher has so far, and the size of a chunk.
    available: int
    chunk: int
    position: int = 0
    complete: bool = False
    #: The source's id. None until it is chosen, and if there is none to be had.
    source: str | None = None
    failed: set[str] = field(default_factory=set)
    #: When the present measurement began, and the position then. The last one gave `rate`.
    since: float = 0.0
    start: int = 0
    rate: float = 0.0
    #: Whether there has been one with this source.
    measured: bool = False
    #: The source from which nothing came during the last one, though it had more.
    stuck_at: str | None = None
    #: The source that it has been taken from, as a trial.
    accused: tuple[str, HostLink] | None = None
    link: HostLink = field(default_factory=HostLink)


@dataclass(eq=False)
class RelayNode:
    id: str
    host: str
    #: Whether it has a listener for other subscribers, and whether that is open to other hosts.
    relays: bool
    exposed: bool
    round_trip: float
    heard: float
    leg: Leg | None = None
    silent: bool = False
    #: Those that it could not connect to, and when.
    unreachable: dict[str, float] = field(default_factory=dict)


class Router:
    def __init__(self, origin_host: str) -> None:
        self._origin_host = origin_host
        self._order: list[RelayNode] = []
        #: By id, the nodes that have a leg, each with it.
        self._legs: dict[str, tuple[RelayNode, Leg]] = {}
        #: For each kind of transfer, the rates of the last few that only their own path held back.
        self._samples: dict[tuple[bool, bool], deque[tuple[str, float]]] = {}

    @property
    def order(self) -> list[RelayNode]:
        return list(self._order)

    def begin(self, node: RelayNode, leg: Leg) -> None:
        self.remove(node)
        for other, theirs in self._legs.values():
            if (other.host, theirs.version) == (node.host, leg.version):
                leg.link = theirs.link
        node.unreachable = {
            other: at for other, at in node.unreachable.items() if node.heard - at < _UNREACHABLE_FOR
        }
        node.leg, self._legs[node.id] = leg, (node, leg)
        self._order.append(node)

    def remove(self, node: RelayNode) -> None:
        if node.leg is not None:
            node.leg = None
            del self._legs[node.id]
            self._order.remove(node)

    def fail(self, node: RelayNode, source: str, unreachable: bool) -> None:
        """`node` cannot get its version from `source`."""
        leg = self._legs[node.id][1]
        leg.failed.add(source)
        if source in self._legs:
            if unreachable:
                node.unreachable[source] = node.heard
            if leg.source == source:
                culprit = self._legs[source][0]
                # Its neighbours go with it, or one of them would start to fetch the same bytes.
                host = [other for other in self._order if other.host == culprit.host]
                self._move([culprit] if node in host else host, behind=[node, *self._followers(node)])

    def assign(self, now: float) -> list[RelayNode]:
        """Choose every source, and give the nodes that have a new one, or none."""

        def rank(node: RelayNode) -> tuple[bool, ...]:
            leg = self._legs[node.id][1]
            # Whoever needs everything can fetch from one that takes deltas, but not the other way round.
            return node.silent, leg.base is None, leg.link.slow_receiver, leg.link.slow_sender

        self._order.sort(key=rank)
        legs = [self._legs[node.id] for node in self._order]
        holders = [(node, leg) for node, leg in legs if leg.complete]
        load: defaultdict[str | None, float] = defaultdict(float)
        changed = []
        for node, leg in legs:
            if leg.complete:
                continue
            source = self._choose(node, leg, holders, load)
            if source is None or source != leg.source:
                leg.source, leg.measured = source, False
                leg.start, leg.since = leg.position, now + _SETTLING * node.round_trip
                changed.append(node)
            if source is not None:
                holders.append((node, leg))
                if not (node.silent or self._is_local(node, source)):
                    sender = None if source == ORIGIN else self._legs[source][0].host
                    load[sender] += 0.25 if leg.link.slow_receiver else 1
        return changed

    def review(self, now: float) -> bool:
        """Look for what holds others up. True if `assign` should follow."""
        changed = False
        for node, leg in self._legs.values():
            patience = (_IDLE_SILENCE if leg.complete else _SILENCE) + 2 * node.round_trip
            changed |= node.silent != (now - node.heard > patience)
            node.silent = now - node.heard > patience
            if now < leg.since:
                leg.start = leg.position
        for node, leg in [self._legs[node.id] for node in self._order]:
            # A position is as old as its report, so it is timed by that.
            elapsed = node.heard - leg.since
            if changed or node.silent or leg.complete or elapsed < _WINDOW + _SETTLING * node.round_trip:
                continue
            leg.rate, leg.since, leg.start = (leg.position - leg.start) / elapsed, node.heard, leg.position
            leg.measured = True
            if leg.source == ORIGIN or leg.source in self._legs:
                changed = (
                    self._end_trial(leg) or self._overtake(node, leg) or self._judge(node, leg, leg.source)
                )
        return changed

    def _is_local(self, node: RelayNode, source: str) -> bool:
        return node.host == (self._origin_host if source == ORIGIN else self._legs[source][0].host)

    def _choose(
        self, node: RelayNode, leg: Leg, holders: list[tuple[RelayNode, Leg]], load: dict[str | None, float]
    ) -> str | None:
        # The publisher's neighbours have no link of their own to use or to offer.
        stays_home = (
            node.host == self._origin_host
            or len(node.unreachable.keys() & self._legs.keys()) >= _MOST_UNREACHABLE
        )
        local: list[tuple[bool, bool, int, str]] = []
        remote = [] if ORIGIN in leg.failed else [(load[None], leg.source != ORIGIN, -1, ORIGIN)]
        for place, (other, theirs) in enumerate(holders):
            if theirs.version != leg.version or other.silent or not other.relays:
                continue
            if other.id in leg.failed or other.id in node.unreachable:
                continue
            has_deltas, is_new = leg.base in (None, theirs.base), leg.source != other.id
            if other.host == node.host:
                if has_deltas or theirs.complete:
                    local.append((not has_deltas, is_new, -place, other.id))
            elif has_deltas and other.exposed and not stays_home and other.host != self._origin_host:
                burden = load[other.host] + 0.6 * theirs.link.slow_sender + 0.4 * theirs.link.slow_receiver
                remote.append((burden, is_new, place, other.id))
        return min(local)[-1] if local else min(remote)[-1] if remote else None

    def _fetching_source(self, leg: Leg) -> tuple[RelayNode, Leg] | None:
        source = self._legs.get(leg.source or ORIGIN)
        return source if source and not source[1].complete else None

    def _lags(self, leg: Leg) -> bool:
        """Whether its source has much that it has not."""
        if (source := self._fetching_source(leg)) is None:
            return leg.available > leg.position
        sender, theirs = source
        seconds = _LAG + _SETTLING * sender.round_trip
        return theirs.position - leg.position > 2 * leg.chunk + seconds * max(leg.rate, theirs.rate)

    def _followers(self, node: RelayNode) -> list[RelayNode]:
        """Those that fetch through `node` and keep up with it."""
        found = {node.id: node}
        for other in self._order:
            leg = self._legs[other.id][1]
            if leg.source in found and not (leg.complete or other.silent or self._lags(leg)):
                found[other.id] = other
        return list(found.values())[1:]

    def _move(self, nodes: list[RelayNode], behind: list[RelayNode]) -> None:
        last = max(map(self._order.index, (*nodes, *behind)))
        self._order[: last + 1] = [other for other in self._order[: last + 1] if other not in nodes] + nodes

    def _overtake(self, node: RelayNode, leg: Leg) -> bool:
        """Move `node` ahead of those that it fetches through, if it would wait long for them."""
        place, reader = self._order.index(node), leg
        while source := self._fetching_source(reader):
            other, theirs = source
            if not theirs.measured or leg.position - theirs.position <= 2 * leg.chunk + _SOON * theirs.rate:
                break
            place, reader = min(place, self._order.index(other)), theirs
        if reader is leg or leg.link.slow_sender:
            return False
        leg.link.slow_receiver &= reader.link.slow_receiver
        self._order.remove(node)
        self._order.insert(place, node)
        return True

    def _end_trial(self, leg: Leg) -> bool:
        if leg.accused is None:
            return False
        (source, suspect), leg.accused = leg.accused, None
        if leg.link.rates[source] < _SLOW * leg.rate:
            leg.link.rates[source] = math.inf  # It says nothing of this host.
            return False
        suspect.slow_sender, suspect.strikes = False, 0
        leg.link.slow_receiver = True
        leg.failed.discard(source)
        return True

    def _judge(self, node: RelayNode, leg: Leg, source: str) -> bool:
        """Act on a new measurement."""
        link, local = leg.link, self._is_local(node, source)
        lags, was_stuck = self._lags(leg), leg.stuck_at == source
        leg.stuck_at = source if lags and source != ORIGIN and not leg.rate else None
        if not lags:
            return not local and self._clear(link)
        if leg.stuck_at:  # The first time, the source may only just have got what it has.
            if was_stuck:
                leg.failed.add(source)
            return was_stuck
        samples = self._samples.setdefault((leg.base is None, local), deque(maxlen=_SAMPLES))
        if local or source == ORIGIN:
            if samples and samples[-1][0] == node.id:
                samples.pop()
            samples.append((node.id, leg.rate))
        if leg.available - leg.position < _SOON * leg.rate:
            return False
        sender = self._fetching_source(leg)
        usual = max([*(rate for _, rate in samples), sender[1].rate if sender and not local else 0])
        slow = leg.rate < _SLOW * usual
        # Only to learn the usual rate, a change of source may cost a tenth of the time that is left.
        cheap = 10 * _SETTLING * node.round_trip * leg.rate < leg.available - leg.position
        unproven = cheap and len(samples) < _SAMPLES
        if not local:
            link.rates[source] = leg.rate
        if local or source == ORIGIN:
            if not local and slow != link.slow_receiver:
                link.slow_receiver = slow
                return self._step_back(node, local) or True
            return (slow or (unproven and not self._awaiting_judgement())) and self._step_back(node, local)
        if slow:
            return self._blame(node, leg, source, usual)
        if unproven and sender and sender[1].source == ORIGIN and not self._followers(sender[0]):
            # The only one to have fetched from the publisher may be slow, and has nobody to take turns with.
            return len(link.rates) == 1 and self._accuse(leg, source)
        return self._clear(link)

    def _clear(self, link: HostLink) -> bool:
        was_slow, link.slow_receiver = link.slow_receiver, False
        return was_slow

    def _awaiting_judgement(self) -> bool:
        """Whether some relay's reader lags, whose measurement a change of source would start again."""
        return any(
            leg.source in self._legs
            and leg.source not in leg.link.rates
            and not (leg.complete or node.silent or self._is_local(node, leg.source))
            and self._lags(leg)
            for node, leg in self._legs.values()
        )

    def _step_back(self, node: RelayNode, local: bool) -> bool:
        followers = self._followers(node)
        # Its neighbours share its link, so they go with it.
        neighbours = [] if local else [other for other in followers if other.host == node.host]
        self._move([*neighbours, node], behind=followers)
        return bool(followers)

    def _blame(self, node: RelayNode, leg: Leg, source: str, usual: float) -> bool:
        """`node` is slow with another host's subscriber as its source."""
        link, theirs = leg.link, self._legs[source][1].link
        slow_elsewhere = any(rate < _SLOW * usual for other, rate in link.rates.items() if other != source)
        if not slow_elsewhere:
            theirs.strikes += 1
            if theirs.strikes > 1 or theirs.slow_receiver or theirs.slow_sender:
                return self._accuse(leg, source)
        was_slow, link.slow_receiver = link.slow_receiver, True
        return self._step_back(node, False) or not was_slow

    def _accuse(self, leg: Leg, source: str) -> bool:
        suspect = self._legs[source][1].link
        leg.accused, suspect.slow_sender, leg.link.slow_receiver = (source, suspect), True, False
        leg.failed.add(source)
        return True
