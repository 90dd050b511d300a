"""The tuner against a model of a path, whose figures are like those that Linux gives."""

import math
from dataclasses import dataclass

import pytest

from aiocomm._engine.transport.tuning import MOST_FLOWS, LinkTuner, TcpSample, Uplink

MB = 1e6


@dataclass
class Path:
    rate: float
    round_trip: float = 50e-6
    buffer: int = 4 << 20
    peer_window: int = 32 << 20
    flow_rate: float = math.inf
    reader_rate: float = math.inf
    most_flows: int = 1

    def run(self, seconds):
        """The tuner and the uplink after a backlog of that long, and the rate by then."""
        tuner, now, acked, by_window, by_buffer = LinkTuner(uplink := Uplink()), 0.0, 0, 0.0, 0.0
        while now < seconds:
            flows = tuner.flows
            by_buffers, by_windows = (
                flows * size / self.round_trip for size in (self.buffer, self.peer_window)
            )
            rate = min(self.rate, flows * self.flow_rate, self.reader_rate, by_buffers, by_windows)
            window = 0 if rate == self.reader_rate else flows * self.peer_window
            sample = TcpSample(
                flows * self.buffer, acked, rate, window, by_window, by_buffer, self.round_trip
            )
            sample = sample._replace(queueing=0.01 * (rate == self.rate))
            step, self.most_flows = tuner.look(now, sample, flows), max(self.most_flows, flows)
            now, acked = now + step, acked + int(rate * step)
            by_window += flows * step * (rate in (by_windows, self.reader_rate))
            by_buffer += flows * step * (rate == by_buffers)
        return tuner, uplink, rate


@pytest.mark.parametrize(
    ("path", "seconds"),
    [
        (Path(125 * MB, 0.02, buffer=256 << 10), 1),
        (Path(125 * MB, 0.04), 1),
        (Path(125 * MB, 0.02, peer_window=200 << 10), 1),
        (Path(3000 * MB, flow_rate=600 * MB), 5),
        (Path(20 * MB, 0.04, flow_rate=6 * MB), 9),
    ],
    ids=["small buffer", "long and fast", "small window", "limit on each flow", "long and lossy"],
)
def test_flows_are_added_until_the_link_is_full(path, seconds):
    tuner, _, rate = path.run(seconds)
    assert rate == path.rate and 1 < tuner.flows <= MOST_FLOWS


@pytest.mark.parametrize("path", [Path(12 * MB, 0.04), Path(125 * MB), Path(5000 * MB, reader_rate=50 * MB)])
def test_flows_that_would_not_help_are_not_kept(path):
    assert [path.run(seconds)[0].flows for seconds in (0.5, 9)] == [1, 1]


@pytest.mark.parametrize(
    ("path", "compresses"),
    [
        (Path(125 * MB), True),
        (Path(5000 * MB, 0.1, peer_window=1 << 20), True),
        (Path(3000 * MB), False),
        (Path(5000 * MB, reader_rate=50 * MB), False),
    ],
    ids=["slow link", "small window", "fast link", "slow reader"],
)
def test_only_a_slow_network_earns_time_for_the_codec(path, compresses):
    tuner, uplink, _ = path.run(0.7)
    assert (tuner.slow, uplink.codec_seconds > 0) == (compresses, compresses)


def test_a_long_path_that_is_full_is_spared_the_trial():
    (path := Path(12 * MB, 0.04)).run(30)
    assert path.most_flows == 1


def looks(tuner, rates, others=0, burst=0):
    """Show the tuner a backlog that drains at each rate for 50 ms, while `others` links do the same."""
    acked = 0
    for step, rate in enumerate(rates):
        acked += int(rate * 0.05)
        tuner._uplink.acked += int(others * rate * 0.05)
        sample = TcpSample(1 << 20, acked, rate if step < 2 else max(rate, burst), 1 << 20, round_trip=50e-6)
        tuner.look(step * 0.05, sample, tuner.flows)
        yield tuner


@pytest.mark.parametrize(("first_rate", "flows"), [(10 * MB, 4), (40 * MB, 1)])
def test_a_link_that_competes_is_spared_the_trial_if_it_has_been_faster(first_rate, flows):
    rates = [first_rate] * 2 + [10 * MB] * 40
    assert max(tuner.flows for tuner in looks(LinkTuner(Uplink()), rates, others=3)) == flows


def test_a_slow_link_stays_so_through_bursts_until_it_is_fast():
    rates = [30 * MB] * 4 + [2000 * MB]
    slow = [tuner.slow for tuner in looks(LinkTuner(Uplink()), rates, burst=2000 * MB)]
    assert slow == [False, True, True, True, False]


def test_links_that_wait_at_once_earn_once():
    uplink = Uplink()
    for _ in range(7):
        uplink.waited(1.0, 1.03, 10 * MB)
    assert uplink.codec_seconds == pytest.approx(0.015)


def test_a_kernel_that_gives_no_figures_leaves_the_link_as_it_is():
    tuner = LinkTuner(Uplink())
    assert (tuner.look(1.0, TcpSample(), 1), tuner.flows, tuner.slow) == (None, 1, False)
