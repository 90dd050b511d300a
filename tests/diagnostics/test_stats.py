"""Waiting, paces and stragglers, from made-up entries."""

import pytest

from aiocomm._diagnostics import Entry, Signature
from aiocomm._diagnostics.recorder import State
from aiocomm._diagnostics.stats import OperationTotals, pace_of
from tests.diagnostics.scenes import call, rank, report_on

NOW = 1000.0


def entry(started, ended, op="allreduce", nbytes=8, **fields):
    signature = Signature(op, "", 0, "", (), 0, 0, nbytes)
    state = State.SUCCEEDED if ended else State.PENDING
    return Entry(signature, 0, None, None, 60, entry.__code__, 0, "", started, ended, state, **fields)


def pace(waits, step=0.1):
    """Of a rank whose latest steps each ended in one collective, which waited that long."""
    entries, time = [], NOW
    for wait in reversed(waits):
        entries.insert(0, entry(time - wait, time, waited=wait))
        time -= max(step, wait)
    return pace_of([entry(time, time), *entries], NOW)


def stragglers(*waits, step=0.1):
    return report_on([rank(n, pace=pace(each, step)) for n, each in enumerate(waits)], None).stragglers


@pytest.mark.parametrize(
    ("nbytes", "pauses", "waited"),
    [
        (8, [0.01, 0.02], 0.03),
        (1 << 24, [0.002, 0.03, *[0.002] * 100], 0.03),
        (1 << 24, [0.2, 0.002, 0.1], 0.3),
    ],
)
def test_the_gaps_of_a_large_transfer_are_not_waiting(nbytes, pauses, waited):
    transfer = entry(1.0, 0.0, nbytes=nbytes)
    for pause in pauses:
        transfer.paused_since = NOW
        transfer.resume(NOW + pause)
    assert transfer.waited == pytest.approx(waited)


def test_messages_wait_until_they_are_matched_and_together_count_once():
    totals = OperationTotals()
    for _ in range(10):
        totals.add_waiting(entry(1.0, 5.0, "recv", matched=3.0))
    assert totals.waiting_seconds == 2.0


def test_a_pace_covers_only_the_last_half_minute():
    recent = pace([0.09] * 1000 + [0.02] * 300)
    assert (recent.seconds, recent.bytes) == (30, 8 * recent.operations)
    assert (recent.operations, recent.waiting) == pytest.approx((300, 0.2), rel=0.02)


def test_an_idle_listener_does_not_hide_the_collectives():
    entries = [entry(NOW - 100, 0.0, "recv"), entry(NOW - 10, NOW - 9, waited=1.0)]
    assert pace_of(entries, NOW).waiting == pytest.approx(0.1)
    assert pace_of(entries[:1], NOW).waiting == 1


def test_who_is_a_straggler():
    fast, slow = [0.06] * 50, [0.002] * 50
    assert stragglers(fast, slow) == (1,)
    assert stragglers(slow, fast, fast, slow) == (0, 3)
    assert stragglers(fast, fast) == stragglers(slow, slow) == stragglers([0.01] * 50, slow) == ()
    assert stragglers([0.06, 0] * 25, [0, 0.06] * 25) == ()  # they take turns
    assert stragglers([*slow, 5.0, *slow], slow) == ()  # one checkpoint
    assert stragglers(fast[:5], slow[:5]) == ()  # too early to say
    assert stragglers([0.0005] * 2000, [0] * 2000, step=0.001) == ()


def test_a_straggler_is_named_beside_the_wait_of_the_moment():
    waiting, slow = pace([0.06] * 50), pace([0] * 50)
    for age, finding in [(0.004, "healthy"), (0.5, "late")]:
        report = report_on([rank(0, call(age=age), pace=waiting), rank(1, pace=slow)], None)
        assert (report.finding, bool(report.culprits)) == (finding, finding == "late")
        assert "rank 1 is a straggler: it waits 0% of the time, and the others 60%." in report.summary
