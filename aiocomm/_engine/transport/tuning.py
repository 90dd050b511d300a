"""What limits a TCP link, by the kernel's figures, and what to do about it: compress, or add flows.

A *flow* is one of a link's connections. Only time in which a link had a backlog says anything of it.
"""

from __future__ import annotations

import math
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from aiocomm._net import tcp_info

MOST_FLOWS = 16
_ESTABLISHED = 1
#: Less than this may only be waiting for a delayed acknowledgement.
_BACKLOG = 16 << 10
_SHORTEST_LOOK, _LONGEST_LOOK = 0.001, 0.05
#: Bytes a second. A core packs floats about three times as fast, and has the link to serve as well.
_SLOW = 700e6
#: The codec may have this share of the time spent waiting for the network, and save up so many seconds.
_CODEC_SHARE, _MOST_SAVED = 1 / 2, 0.05
#: Flows whose windows are the limit are made enough to have this much in flight.
_LEAST_WINDOW = 4 << 20
_LONG_PATH = 0.002
#: More flows stay after a trial if the rate has grown by this share of their own growth.
_WORTHWHILE = 0.15
#: A link that has less than this share of a rate has competitors. A best rate fades so much in each epoch.
_SHARING, _FADING = 0.8, 0.99


def unsent_bytes(sock: socket.socket) -> int:
    """What the kernel is still going to send, which is nothing once the connection has broken."""
    info = tcp_info(sock)
    return info.notsent_bytes if info.state == _ESTABLISHED else 0


class TcpSample(NamedTuple):
    """The sums over a link's flows, but the least round trip. A kernel that lacks a figure gives 0."""

    queued: int = 0
    acked: int = 0
    delivery_rate: int = 0
    peer_window: int = 0
    #: Seconds for which the peer's window, or our send buffer, has held the sending back.
    window_limited: float = 0.0
    buffer_limited: float = 0.0
    round_trip: float = 0.0
    #: The most that queues on the way have lately added to it.
    queueing: float = 0.0

    @classmethod
    def of(cls, socks: Iterable[socket.socket]) -> Self:
        rows, round_trip, queueing = [], math.inf, 0.0
        for info in map(tcp_info, socks):
            # One short segment is counted as a whole one, and on loopback that would pass for a backlog.
            queued = info.notsent_bytes + max(info.unacked - 1, 0) * info.snd_mss
            limited = info.rwnd_limited_us / 1e6, info.sndbuf_limited_us / 1e6
            rows.append((queued, info.bytes_acked, info.delivery_rate, info.snd_wnd, *limited))
            round_trip = min(round_trip, info.min_rtt_us / 1e6)
            queueing = max(queueing, (info.rtt_us - info.min_rtt_us) / 1e6)
        return cls._make([*map(sum, zip(*rows, strict=True)), round_trip, queueing])


class Uplink:
    """What one rank's links have in common: a way out of the host, and a processor."""

    def __init__(self) -> None:
        #: Bytes that peers have acknowledged while links had a backlog.
        self.acked = 0
        #: Seconds that the codec may take. Only waiting for a slow link earns them, so a fast one never pays.
        self.codec_seconds = 0.0
        self._earned_until = 0.0

    def waited(self, since: float, until: float, rate: float) -> bool:
        """A link has drained a backlog at `rate`. Says whether the codec would have kept up with ease."""
        slow = rate < _SLOW
        if slow:
            earned = _CODEC_SHARE * (until - max(since, self._earned_until))
            self.codec_seconds, self._earned_until = min(self.codec_seconds + earned, _MOST_SAVED), until
        return slow


@dataclass
class _Period:
    """Totals over some time with a backlog."""

    seconds: float = 0.0
    acked: int = 0
    uplink_acked: int = 0
    window_limited: float = 0.0
    buffer_limited: float = 0.0
    most_queued: int = 0
    most_queueing: float = 0.0


class LinkTuner:
    """Give it samples, each when it asks. It does no I/O."""

    def __init__(self, uplink: Uplink) -> None:
        #: How many flows the link should use.
        self.flows = 1
        #: Whether the link was slower than the codec when it last had a backlog.
        self.slow = False
        #: No sample is of use before this time.
        self.resting_until = 0.0
        self._uplink = uplink
        self._last: tuple[float, TcpSample, int, int] | None = None
        self._rest = 0.0
        self._widest_window = 2 * _BACKLOG
        self._window_bound = False
        #: The best rate that one flow has lately kept up for a period.
        self._fastest = 0.0
        self._period, self._epoch = _Period(), _Period()
        self._epochs_to_wait, self._patience = 3, 32
        #: During a trial, the flows and the uplink's rate from before it.
        self._before_trial: tuple[int, float] | None = None

    def look(self, now: float, sample: TcpSample, flows: int) -> float | None:
        """`flows` are in use. Gives the seconds until the next look, or None to wait for more data."""
        last, self._last = self._last, None
        if sample.queued < _BACKLOG:
            self._rest = min(2 * self._rest + _SHORTEST_LOOK / 4, _LONGEST_LOOK)
            self.resting_until = now + self._rest
            return None
        self._widest_window = max(self._widest_window, sample.peer_window // flows)
        if last is not None and last[2] == flows:
            since, before, _, uplink_acked = last
            self._uplink.acked += sample.acked - before.acked
            self._backlogged(since, now, before, sample, flows, self._uplink.acked - uplink_acked)
        self._last = now, sample, flows, self._uplink.acked
        # The next look should find half of this backlog still there.
        half_drained = sample.queued / max(sample.delivery_rate, 1) / 2
        return min(max(half_drained, _SHORTEST_LOOK), _LONGEST_LOOK)

    def _backlogged(
        self, since: float, now: float, before: TcpSample, after: TcpSample, flows: int, uplink_acked: int
    ) -> None:
        seconds, acked = now - since, after.acked - before.acked
        window_limited = after.window_limited - before.window_limited
        if flows == self.flows:
            period = self._period
            period.seconds += seconds
            period.acked += acked
            period.window_limited += window_limited
            period.buffer_limited += after.buffer_limited - before.buffer_limited
            period.most_queued = max(period.most_queued, after.queued)
            if period.seconds >= max(0.03, 3 * after.round_trip):
                self._period = _Period()
                self._fastest = max(self._fastest, period.acked / period.seconds / flows)
                self._check_windows(period, after.round_trip)
        if not self._window_bound and (window_limited or after.peer_window < _BACKLOG):
            return  # The peer is slow to read, which is no fault of the network's.
        waited = self._uplink.waited(since, now, max(acked / seconds, after.delivery_rate))
        # A slow link lets short bursts through at any speed, and the kernel's figure may be of one.
        self.slow = waited or (self.slow and acked / seconds < _SLOW)
        if self.slow:
            self._rest = 0.0
        if flows == self.flows:
            self._epoch.seconds += seconds
            self._epoch.acked += acked
            self._epoch.uplink_acked += uplink_acked
            self._epoch.most_queueing = max(self._epoch.most_queueing, after.queueing)
            if self._epoch.seconds >= max(0.25, 30 * after.round_trip):
                epoch, self._epoch = self._epoch, _Period()
                self._try_more_flows(epoch, after.round_trip)

    def _check_windows(self, period: _Period, round_trip: float) -> None:
        """A window is the limit if the kernel says so, and much of it is delivered in each round trip."""
        in_flight, flow_seconds = period.acked / period.seconds * round_trip, self.flows * period.seconds
        by_buffer = period.buffer_limited > flow_seconds / 4 and in_flight > period.most_queued / 4
        by_peer = (
            period.window_limited > flow_seconds / 5 and in_flight > self.flows * self._widest_window / 2
        )
        # While a flow starts, the peer's window is still growing.
        if by_buffer or (by_peer and self._window_bound):
            self._before_trial = None
            # New flows are slow at first, so one long step is better than several.
            self._add_flows(int(self.flows * _LEAST_WINDOW / in_flight))
        self._window_bound = by_buffer or by_peer

    def _try_more_flows(self, epoch: _Period, round_trip: float) -> None:
        """A provider's limit on each flow looks like a full link. Only a trial tells them apart."""
        rate = epoch.uplink_acked / epoch.seconds
        # On a long path a trial costs seconds, so there a queue on the way is taken to mean a full link.
        hopeful = round_trip < _LONG_PATH or epoch.most_queueing < round_trip / 10
        # A flow that shares the uplink, and has been much faster, is held back by the others.
        if epoch.acked < _SHARING * epoch.uplink_acked:
            hopeful = hopeful and epoch.acked / epoch.seconds / self.flows > _SHARING * self._fastest
        self._fastest *= _FADING
        if self._epochs_to_wait:
            self._epochs_to_wait -= 1
        elif self._before_trial is not None:
            (flows, earlier), self._before_trial = self._before_trial, None
            if rate < earlier * (1 + _WORTHWHILE * (self.flows / flows - 1)):
                self.flows, self._epochs_to_wait, self._patience = flows, self._patience, 4 * self._patience
        elif hopeful and self.flows < MOST_FLOWS:
            self._before_trial = self.flows, rate
            self._add_flows()

    def _add_flows(self, least: int = 0) -> None:
        self.flows = min(max(2 * self.flows, 4, least), MOST_FLOWS)
        self._epoch, self._epochs_to_wait = _Period(), 1  # They take a while to reach their speed.
