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
    slow_readers: int = 0


@dataclass(eq=False)
class FetchState:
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
    trial: tuple[str, HostLink] | None = None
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
    fetch: FetchState | None = None
    silent: bool = False
    #: Those that it could not connect to, and when.
    unreachable: dict[str, float] = field(default_factory=dict)


class Router:
    def __init__(self, origin_host: str) -> None:
        self._origin_host = origin_host
        self._order: list[RelayNode] = []
        #: By id, the nodes that have a fetch, each with it.
        self._fetches: dict[str, tuple[RelayNode, FetchState]] = {}
        #: For each kind of transfer, the rates of the last few that only their own path held back.
        self._samples: dict[tuple[bool, bool], deque[tuple[str, float]]] = {}

    @property
    def order(self) -> list[RelayNode]:
        return list(self._order)

    def begin(self, node: RelayNode, fetch: FetchState) -> None:
        self.remove(node)
        for other, theirs in self._fetches.values():
            if (other.host, theirs.version) == (node.host, fetch.version):
                fetch.link = theirs.link
        node.unreachable = {
            other: at for other, at in node.unreachable.items() if node.heard - at < _UNREACHABLE_FOR
        }
        node.fetch, self._fetches[node.id] = fetch, (node, fetch)
        self._order.append(node)

    def remove(self, node: RelayNode) -> None:
        if node.fetch is not None:
            node.fetch = None
            del self._fetches[node.id]
            self._order.remove(node)

    def fail(self, node: RelayNode, source: str, unreachable: bool) -> None:
        """`node` cannot get its version from `source`."""
        fetch = self._fetches[node.id][1]
        fetch.failed.add(source)
        if source in self._fetches:
            if unreachable:
                node.unreachable[source] = node.heard
            if fetch.source == source:
                failed = self._fetches[source][0]
                # Its neighbours go with it, or one of them would start to fetch the same bytes.
                host = [other for other in self._order if other.host == failed.host]
                self._move([failed] if node in host else host, behind=[node, *self._followers(node)])

    def assign(self, now: float) -> list[RelayNode]:
        """Choose every source, and give the nodes that have a new one, or none."""

        def rank(node: RelayNode) -> tuple[bool, ...]:
            fetch = self._fetches[node.id][1]
            # Whoever needs everything can fetch from one that takes deltas, but not the other way round.
            return node.silent, fetch.base is None, fetch.link.slow_receiver, fetch.link.slow_sender

        self._order.sort(key=rank)
        fetches = [self._fetches[node.id] for node in self._order]
        holders = [(node, fetch) for node, fetch in fetches if fetch.complete]
        load: defaultdict[str | None, float] = defaultdict(float)
        changed = []
        for node, fetch in fetches:
            if fetch.complete:
                continue
            source = self._choose(node, fetch, holders, load)
            if source is None or source != fetch.source:
                fetch.source, fetch.measured = source, False
                fetch.start, fetch.since = fetch.position, now + _SETTLING * node.round_trip
                changed.append(node)
            if source is not None:
                holders.append((node, fetch))
                if not (node.silent or self._is_local(node, source)):
                    sender = None if source == ORIGIN else self._fetches[source][0].host
                    load[sender] += 0.25 if fetch.link.slow_receiver else 1
        return changed

    def review(self, now: float) -> bool:
        """Look for what holds others up. True if `assign` should follow."""
        changed = False
        for node, fetch in self._fetches.values():
            patience = (_IDLE_SILENCE if fetch.complete else _SILENCE) + 2 * node.round_trip
            changed |= node.silent != (now - node.heard > patience)
            node.silent = now - node.heard > patience
            if now < fetch.since:
                fetch.start = fetch.position
        for node, fetch in [self._fetches[node.id] for node in self._order]:
            # A position is as old as its report, so it is timed by that.
            elapsed = node.heard - fetch.since
            if changed or node.silent or fetch.complete or elapsed < _WINDOW + _SETTLING * node.round_trip:
                continue
            fetch.rate = (fetch.position - fetch.start) / elapsed
            fetch.since, fetch.start, fetch.measured = node.heard, fetch.position, True
            if fetch.source == ORIGIN or fetch.source in self._fetches:
                changed = (
                    self._end_trial(fetch)
                    or self._overtake(node, fetch)
                    or self._act_on_rate(node, fetch, fetch.source)
                )
        return changed

    def _is_local(self, node: RelayNode, source: str) -> bool:
        return node.host == (self._origin_host if source == ORIGIN else self._fetches[source][0].host)

    def _choose(
        self,
        node: RelayNode,
        fetch: FetchState,
        holders: list[tuple[RelayNode, FetchState]],
        load: dict[str | None, float],
    ) -> str | None:
        # The publisher's neighbours have no link of their own to use or to offer.
        stays_home = (
            node.host == self._origin_host
            or len(node.unreachable.keys() & self._fetches.keys()) >= _MOST_UNREACHABLE
        )
        local: list[tuple[bool, bool, int, str]] = []
        remote = [] if ORIGIN in fetch.failed else [(load[None], fetch.source != ORIGIN, -1, ORIGIN)]
        for place, (other, theirs) in enumerate(holders):
            if theirs.version != fetch.version or other.silent or not other.relays:
                continue
            if other.id in fetch.failed or other.id in node.unreachable:
                continue
            has_deltas, is_new = fetch.base in (None, theirs.base), fetch.source != other.id
            if other.host == node.host:
                if has_deltas or theirs.complete:
                    local.append((not has_deltas, is_new, -place, other.id))
            elif has_deltas and other.exposed and not stays_home and other.host != self._origin_host:
                burden = load[other.host] + 0.6 * theirs.link.slow_sender + 0.4 * theirs.link.slow_receiver
                remote.append((burden, is_new, place, other.id))
        return min(local)[-1] if local else min(remote)[-1] if remote else None

    def _fetching_source(self, fetch: FetchState) -> tuple[RelayNode, FetchState] | None:
        source = self._fetches.get(fetch.source or ORIGIN)
        return source if source and not source[1].complete else None

    def _lags(self, fetch: FetchState) -> bool:
        """Whether its source has much that it has not."""
        if (source := self._fetching_source(fetch)) is None:
            return fetch.available > fetch.position
        sender, theirs = source
        seconds = _LAG + _SETTLING * sender.round_trip
        return theirs.position - fetch.position > 2 * fetch.chunk + seconds * max(fetch.rate, theirs.rate)

    def _followers(self, node: RelayNode) -> list[RelayNode]:
        """Those that fetch through `node` and keep up with it."""
        found = {node.id: node}
        for other in self._order:
            fetch = self._fetches[other.id][1]
            if fetch.source in found and not (fetch.complete or other.silent or self._lags(fetch)):
                found[other.id] = other
        return list(found.values())[1:]

    def _move(self, nodes: list[RelayNode], behind: list[RelayNode]) -> None:
        last = max(map(self._order.index, (*nodes, *behind)))
        self._order[: last + 1] = [other for other in self._order[: last + 1] if other not in nodes] + nodes

    def _overtake(self, node: RelayNode, fetch: FetchState) -> bool:
        """Move `node` ahead of those that it fetches through, if it would wait long for them."""
        place, reader = self._order.index(node), fetch
        while source := self._fetching_source(reader):
            other, theirs = source
            lead = fetch.position - theirs.position
            if not theirs.measured or lead <= 2 * fetch.chunk + _SOON * theirs.rate:
                break
            place, reader = min(place, self._order.index(other)), theirs
        if reader is fetch or fetch.link.slow_sender:
            return False
        fetch.link.slow_receiver &= reader.link.slow_receiver
        self._order.remove(node)
        self._order.insert(place, node)
        return True

    def _end_trial(self, fetch: FetchState) -> bool:
        if fetch.trial is None:
            return False
        (source, suspect), fetch.trial = fetch.trial, None
        if fetch.link.rates[source] < _SLOW * fetch.rate:
            fetch.link.rates[source] = math.inf  # It says nothing of this host.
            return False
        suspect.slow_sender, suspect.slow_readers = False, 0
        fetch.link.slow_receiver = True
        fetch.failed.discard(source)
        return True

    def _act_on_rate(self, node: RelayNode, fetch: FetchState, source: str) -> bool:
        """Act on a new measurement."""
        link, local = fetch.link, self._is_local(node, source)
        lags, was_stuck = self._lags(fetch), fetch.stuck_at == source
        fetch.stuck_at = source if lags and source != ORIGIN and not fetch.rate else None
        if not lags:
            return not local and self._clear(link)
        if fetch.stuck_at:  # The first time, the source may only just have got what it has.
            if was_stuck:
                fetch.failed.add(source)
            return was_stuck
        samples = self._samples.setdefault((fetch.base is None, local), deque(maxlen=_SAMPLES))
        if local or source == ORIGIN:
            if samples and samples[-1][0] == node.id:
                samples.pop()
            samples.append((node.id, fetch.rate))
        if fetch.available - fetch.position < _SOON * fetch.rate:
            return False
        sender = self._fetching_source(fetch)
        usual = max([*(rate for _, rate in samples), sender[1].rate if sender and not local else 0])
        slow = fetch.rate < _SLOW * usual
        # Only to learn the usual rate, a change of source may cost a tenth of the time that is left.
        cheap = 10 * _SETTLING * node.round_trip * fetch.rate < fetch.available - fetch.position
        unproven = cheap and len(samples) < _SAMPLES
        if not local:
            link.rates[source] = fetch.rate
        if local or source == ORIGIN:
            if not local and slow != link.slow_receiver:
                link.slow_receiver = slow
                return self._step_back(node, local) or True
            return (slow or (unproven and not self._awaiting_measurement())) and self._step_back(node, local)
        if slow:
            return self._act_on_slow_relay(node, fetch, source, usual)
        if unproven and sender and sender[1].source == ORIGIN and not self._followers(sender[0]):
            # The only one to have fetched from the publisher may be slow, and has nobody to take turns with.
            return len(link.rates) == 1 and self._start_trial(fetch, source)
        return self._clear(link)

    def _clear(self, link: HostLink) -> bool:
        was_slow, link.slow_receiver = link.slow_receiver, False
        return was_slow

    def _awaiting_measurement(self) -> bool:
        """Whether some relay's reader lags, whose measurement a change of source would start again."""
        return any(
            fetch.source in self._fetches
            and fetch.source not in fetch.link.rates
            and not (fetch.complete or node.silent or self._is_local(node, fetch.source))
            and self._lags(fetch)
            for node, fetch in self._fetches.values()
        )

    def _step_back(self, node: RelayNode, local: bool) -> bool:
        followers = self._followers(node)
        # Its neighbours share its link, so they go with it.
        neighbours = [] if local else [other for other in followers if other.host == node.host]
        self._move([*neighbours, node], behind=followers)
        return bool(followers)

    def _act_on_slow_relay(self, node: RelayNode, fetch: FetchState, source: str, usual: float) -> bool:
        """`node` is slow with another host's subscriber as its source."""
        link, theirs = fetch.link, self._fetches[source][1].link
        slow_elsewhere = any(rate < _SLOW * usual for other, rate in link.rates.items() if other != source)
        if not slow_elsewhere:
            theirs.slow_readers += 1
            if theirs.slow_readers > 1 or theirs.slow_receiver or theirs.slow_sender:
                return self._start_trial(fetch, source)
        was_slow, link.slow_receiver = link.slow_receiver, True
        return self._step_back(node, False) or not was_slow

    def _start_trial(self, fetch: FetchState, source: str) -> bool:
        suspect = self._fetches[source][1].link
        fetch.trial, suspect.slow_sender, fetch.link.slow_receiver = (source, suspect), True, False
        fetch.failed.add(source)
        return True
