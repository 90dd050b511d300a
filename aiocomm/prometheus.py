"""Exposes groups and publishers to Prometheus. It needs the `prometheus` extra."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector as _Collector
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "aiocomm.prometheus needs prometheus_client: install aiocomm's `prometheus` extra", name=error.name
    ) from None

__all__ = ["Collector"]


@runtime_checkable
class _GroupLike(Protocol):
    def stats(self) -> dict[str, Any]: ...


class _PublisherLike(Protocol):
    @property
    def address(self) -> str: ...
    @property
    def version(self) -> int | None: ...
    @property
    def versions(self) -> dict[str, int | None]: ...


_RANK = ("group", "rank")
_OPERATION = (*_RANK, "operation")
_WIRE = (*_RANK, "direction")
_SUBSCRIBER = ("publisher", "subscriber")

#: Each metric's labels and meaning. As is usual, the counters are those that end in "_total".
_METRICS = {
    "operations_total": (_OPERATION, "Operations that have succeeded"),
    "operation_bytes_total": (_OPERATION, "Size of the arrays and objects given to them"),
    "operation_seconds_total": (_OPERATION, "Time from their calls to their ends"),
    "waiting_seconds_total": (_OPERATION, "Time that operations have waited for peers to arrive"),
    "wire_bytes_total": (_WIRE, "Bytes that have crossed TCP data links"),
    "wire_payload_bytes_total": (_WIRE, "The same before lossless compression and encryption"),
    "failures_total": (_RANK, "Times that the group has broken"),
    "recoveries_total": (_RANK, "Times that it has recovered"),
    "ranks_lost_total": (_RANK, "Members that have died, left or been left out"),
    "ranks_joined_total": (_RANK, "Newcomers that have been let in"),
    "healthy": (_RANK, "1 while the group is open and works"),
    "generation": (_RANK, "How many times the members have changed or recovered"),
    "world_size": (_RANK, "How many ranks there are"),
    "publisher_version": (("publisher",), "The last version published, or 0"),
    "publisher_subscribers": (("publisher",), "How many subscribers are connected"),
    "subscriber_version": (_SUBSCRIBER, "The last version that a subscriber has, or 0"),
    "subscriber_lag_versions": (_SUBSCRIBER, "How many versions it is behind"),
}

_Sample = tuple[str, tuple[str, ...], float]


class Collector(_Collector):
    """Reads its sources at each scrape. Register one: `prometheus_client.REGISTRY.register(collector)`.

    `sources` are groups and publishers, of either interface. It does not keep them alive.
    """

    def __init__(self, *sources: _GroupLike | _PublisherLike) -> None:
        self._sources: list[weakref.ref[_GroupLike | _PublisherLike]] = []
        for source in sources:
            self.add(source)

    def add(self, source: _GroupLike | _PublisherLike) -> None:
        """Expose one more group or publisher, `source`. It replaces an earlier one with the same labels."""
        if not (isinstance(source, _GroupLike) or hasattr(type(source), "versions")):
            raise TypeError(
                f"expected a group or a Publisher, not a {type(source).__name__}: under torch.distributed "
                "pass dist.group.WORLD.group"
            )
        self._sources = [*(each for each in self._sources if each() is not None), weakref.ref(source)]

    def describe(self) -> Iterator[Metric]:
        """The metrics, without samples."""
        return map(_family, _METRICS)

    def collect(self) -> Iterator[Metric]:
        """The metrics, as they stand now."""
        latest: dict[tuple[str, ...], list[_Sample]] = {}
        for reference in self._sources:
            if (source := reference()) is not None:
                samples = list(_of_group(source) if isinstance(source, _GroupLike) else _of_publisher(source))
                latest[samples[0][1]] = samples  # by the labels that all of them begin with
        families = {name: _family(name) for name in _METRICS}
        for samples in latest.values():
            for name, labels, value in samples:
                families[name].add_metric(labels, value)
        return (family for family in families.values() if family.samples)


def _family(name: str) -> CounterMetricFamily | GaugeMetricFamily:
    labels, meaning = _METRICS[name]
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"aiocomm_{name}", meaning, labels=labels)


def _of_group(group: _GroupLike) -> Iterator[_Sample]:
    stats = group.stats()
    rank = (stats["group"], str(stats["rank"]))
    for name in ("healthy", "generation", "world_size"):
        yield name, rank, int(stats[name])
    for name in ("failures", "recoveries", "ranks_lost", "ranks_joined"):
        yield f"{name}_total", rank, stats[name]
    for operation, totals in stats["operations"].items():
        yield "operations_total", (*rank, operation), totals["count"]
        yield "operation_bytes_total", (*rank, operation), totals["bytes"]
        yield "operation_seconds_total", (*rank, operation), totals["seconds"]
        yield "waiting_seconds_total", (*rank, operation), totals["waiting_seconds"]
    for direction in ("sent", "received"):
        yield "wire_bytes_total", (*rank, direction), stats["wire"][f"bytes_{direction}"]
        yield "wire_payload_bytes_total", (*rank, direction), stats["wire"][f"payload_bytes_{direction}"]


def _of_publisher(publisher: _PublisherLike) -> Iterator[_Sample]:
    address, versions, newest = publisher.address, publisher.versions, publisher.version or 0
    yield "publisher_version", (address,), newest
    yield "publisher_subscribers", (address,), len(versions)
    for name, version in versions.items():
        yield "subscriber_version", (address, name), version or 0
        yield "subscriber_lag_versions", (address, name), newest - (version or 0)
