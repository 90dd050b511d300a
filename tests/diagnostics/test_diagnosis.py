import itertools
import json
import pickle
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiocomm import _errors as errors
from aiocomm._diagnostics import Absence, Report, Subject, error_for, name_ranks
from aiocomm._diagnostics.evidence import LoopState, OtherGroup, TaskState
from aiocomm._diagnostics.waits import sinks
from tests.diagnostics.scenes import AWAITING, BLOCKED, LOADER, SLEEPING, call, rank, recv, report_on, send
from tests.helpers import counting_calls


def diagnosis(*args, **kwargs):
    report = report_on(*args, **kwargs)
    return report.finding, report.culprits


def test_a_late_rank_reads_as_the_manual_shows():
    report = report_on([rank(0, call()), rank(1, call()), rank(2, loop=BLOCKED), rank(3, call())])
    assert str(report).splitlines() == [
        'allreduce #41 (float32[1024, 768], sum) in group "default" waited 5.0 s for rank 2.',
        "  ranks 0-1, 3   waiting in #41, issued at train.py:88",
        "  rank 2         finished #40; its event loop has been blocked for 5.2 s"
        " at loader.py:17 in next_batch",
    ]
    assert report.culprits == (2,)


def test_a_late_rank_with_a_live_loop_shows_its_tasks():
    assert "a task waits at loader.py:17 in next_batch" in str(
        report_on([rank(0, call()), rank(1, loop=SLEEPING)])
    )


@pytest.mark.parametrize("operation", [call(), call(tag="'a'", seq=0), send(1), recv(1), recv(None)], ids=str)
@pytest.mark.parametrize(
    ("kind", "finding"),
    [("silent", "unresponsive"), ("unreachable", "unresponsive"), ("died", "died"), ("left", "left")],
)
def test_an_absent_rank_is_blamed_for_what_waits_on_it(operation, kind, finding):
    assert diagnosis([rank(0, operation)], absences=[Absence(1, kind)]) == (finding, (1,))


def test_ranks_that_nobody_asked_are_not_blamed_beside_a_known_culprit():
    assert diagnosis([rank(0, call())], absences=[Absence(1, "silent")], size=4) == ("unresponsive", (1,))


def test_ranks_that_nobody_asked_are_blamed_only_if_there_is_no_choice():
    report = report_on([rank(0, call())], size=3)
    assert (report.finding, report.culprits) == ("unresponsive", ())
    assert report.summary.endswith("waited 5.0 s for ranks that could not be asked.")
    assert diagnosis([rank(0, call())], size=2) == ("unresponsive", (1,))


def test_a_bystander_is_not_blamed_for_a_receive():
    assert diagnosis([rank(0, recv(1)), rank(1), rank(2, loop=BLOCKED)]) == ("late", (1,))


def test_a_chain_is_followed_to_its_root():
    report = report_on([rank(0, call()), rank(1, recv(2)), rank(2, send(3)), rank(3, loop=BLOCKED)])
    assert (report.finding, report.culprits) == ("late", (3,))
    report = report_on([rank(0, recv(1)), rank(1, recv(2)), rank(2, send(3)), rank(3, loop=BLOCKED)])
    assert report.summary.endswith("for rank 3, by way of ranks 1 -> 2.")


@pytest.mark.parametrize("loop", [BLOCKED, SLEEPING, LoopState("stopped")])
def test_a_receive_in_the_background_of_a_late_rank_is_no_deadlock(loop):
    assert diagnosis([rank(0, call()), rank(1, recv(0), loop=loop)]) == ("late", (1,))


def test_a_listening_task_does_not_excuse_the_task_that_is_late():
    loop = LoopState(tasks=(TaskState("listen", (LOADER,)), *SLEEPING.tasks))
    assert diagnosis([rank(0, call()), rank(1, recv(0, task="listen"), loop=loop)]) == ("late", (1,))


def test_a_sleeping_side_task_does_not_hide_a_deadlock():
    loop = LoopState(tasks=(*AWAITING.tasks, TaskState("heartbeat", (LOADER,), occupied=True)))
    assert diagnosis([rank(0, call()), rank(1, recv(0), loop=loop)]) == ("deadlock", (0, 1))


DEADLOCKS = {
    "receives": ([recv(1), recv(0), None], (0, 1)),
    "sends": ([send(1), send(2), send(0)], (0, 1, 2)),
    "tags of messages": ([send(1, tag="'a'"), recv(0, tag="'b'")], (0, 1)),
    "tags of collectives": ([call(seq=0, tag="'a'"), call(seq=0, tag="'b'")], (0, 1)),
    "tagged and untagged": ([call(), call(seq=0, tag="1")], (0, 1)),
    "collective and receive": ([call(), call(), recv(1), call()], (1, 2)),
    "any source": ([recv(None), call(), call()], (0, 1, 2)),
    "behind the origin": ([recv(1), recv(2), recv(1)], (1, 2)),
    "alone": ([recv(None)], (0,)),
    "oneself": ([send(0), None], (0,)),
}


@pytest.mark.parametrize("kind", ["timeout", "cancelled", None])
@pytest.mark.parametrize("name", DEADLOCKS)
def test_deadlocks(name, kind):
    operations, culprits = DEADLOCKS[name]
    report = report_on([rank(n, op) if op else rank(n) for n, op in enumerate(operations)], kind)
    assert (report.finding, report.culprits) == ("deadlock", culprits)
    assert "deadlock" in report.summary


def test_any_source_is_no_deadlock_while_somebody_could_send():
    assert diagnosis([rank(0, recv(None)), rank(1, recv(0)), rank(2, loop=SLEEPING)]) == ("late", (2,))


def other(number, *pending, issued=0, **fields):
    return (OtherGroup(number, issued, pending, key="b/0", name="side", **fields),)


def test_a_deadlock_across_groups():
    waiting = other(0, call("barrier", 0, ""), issued=1, members=((0, 3, 2),))
    report = report_on([rank(0, call(), elsewhere=other(1)), rank(1, call()), rank(2, elsewhere=waiting)])
    assert (report.finding, report.culprits) == ("deadlock", (0, 2))
    assert 'waiting in barrier #0 of group "side"' in str(report)


def test_a_chain_through_another_group_with_other_numbers():
    snapshots = [
        rank(0, recv(1)),
        rank(1, elsewhere=other(5, recv(7), peers={7: 2})),
        rank(2, elsewhere=other(7)),
    ]
    assert diagnosis(snapshots) == ("late", (2,))


def test_a_chain_through_another_group_to_a_frozen_member():
    waiting = other(0, call("barrier", 0, ""), issued=1, members=((1, 3, 1),))
    snapshots = [rank(0, recv(1)), rank(1, elsewhere=waiting)]
    assert diagnosis(snapshots, absences=[Absence(2, "silent")]) == ("unresponsive", (2,))


def test_a_chain_that_leaves_the_group_ends_at_its_last_member():
    report = report_on([rank(0, call()), rank(1, elsewhere=other(0, recv(4)))])
    assert report.culprits == (1,)
    assert 'waiting in recv #0 from rank 4 of group "side"' in str(report)


def test_everyone_arrived():
    report = report_on([rank(n, call()) for n in range(3)])
    assert (report.finding, report.culprits) == ("stuck", ())
    assert "nobody was late" in report.summary
    assert diagnosis([rank(0, send(1)), rank(1, recv(None))]) == ("stuck", ())
    assert diagnosis([rank(n, call(), loop=BLOCKED) for n in range(3)]) == ("stuck", ())


def test_a_stuck_transfer_is_traced_to_the_rank_that_sends_nothing():
    snapshots = [rank(0, call(), waiting_for=(1,)), rank(1, call(), waiting_for=(2,)), rank(2, call())]
    assert diagnosis(snapshots) == ("stuck", (2,))


def test_a_rank_that_issued_and_then_blocked_its_loop_is_late():
    assert diagnosis([rank(0, call()), rank(1, call(), loop=BLOCKED)]) == ("late", (1,))
    assert diagnosis([rank(0, send(1)), rank(1, recv(0), loop=BLOCKED)]) == ("late", (1,))


def test_a_rank_that_arrived_just_after_the_deadline_is_late():
    assert diagnosis([rank(0, call()), rank(1, call(age=0.001)), rank(2, call())]) == ("late", (1,))


def test_cancelling_is_the_cancellers_fault_unless_somebody_was_late():
    assert diagnosis([rank(0, call()), rank(1, call())], "cancelled", 1) == ("cancelled", (1,))
    assert diagnosis([rank(0), rank(1, call(age=0.0001))], "cancelled", 1) == ("cancelled", (1,))
    assert diagnosis([rank(0), rank(1, call())], "cancelled", 1) == ("late", (0,))


def test_an_origin_that_has_exited_since_is_not_blamed():
    subject = Subject("allreduce", 41)
    assert diagnosis([rank(1), rank(2, call())], absences=[Absence(0, "died")], subject=subject) == (
        "late",
        (1,),
    )


def mismatched(*texts):
    return report_on(
        [rank(n, call(text=text)) if text else rank(n) for n, text in enumerate(texts)], "mismatch"
    )


def test_a_mismatch_blames_the_minority_and_shows_both_calls():
    report = mismatched("int32[4]", "float32[4]", "float32[4]")
    assert (report.culprits, report.conclusive) == ((0,), True)
    assert "rank 0 called allreduce #41 (int32[4]), but ranks 1-2 called allreduce #41 (float32[4])" in str(
        report
    )
    assert mismatched("a", "b", "c", "b").culprits == (0, 2)


def test_a_tied_mismatch_blames_all_involved_and_waits_for_the_rest():
    assert (mismatched("a", "b").culprits, mismatched("a", "b").conclusive) == ((0, 1), True)
    assert (mismatched("a", "b", None).culprits, mismatched("a", "b", None).conclusive) == ((0, 1), False)
    assert mismatched("a", "b", "b", "b", None).conclusive


def mismatched_as_told_by(answering, texts, origin):
    snapshots = [rank(n, call(text=texts[n])) for n in answering]
    return report_on(snapshots, "mismatch", origin, size=len(texts), subject=Subject("allreduce", 41))


@pytest.mark.parametrize("texts", ["ab", "aab", "abc", "aabb", "aabc", "aaabb", "aaaab"])
def test_missing_answers_never_add_a_culprit_to_a_mismatch(texts):
    ranks, whole = range(len(texts)), mismatched(*texts)
    for origin, count in itertools.product(ranks, ranks):
        for answering in itertools.combinations(ranks, count):
            assert set(mismatched_as_told_by(answering, texts, origin).culprits) <= set(whole.culprits)


@pytest.mark.parametrize(
    ("texts", "answering", "culprits"),
    [
        ("ab", [0], (0, 1)),
        ("aab", [0, 1], (2,)),
        ("aaab", [0, 1, 3], (3,)),
        ("aab", [0, 2], ()),
        ("aab", [0], ()),
    ],
)
def test_a_mismatch_blames_whom_the_answers_that_came_can_prove(texts, answering, culprits):
    report = mismatched_as_told_by(answering, texts, 0)
    assert report.culprits == culprits
    assert culprits or (not report.conclusive and "too few ranks answered" in report.summary)


def test_a_mismatch_counts_calls_that_have_ended():
    ended = rank(2, recent=(call(text="b", state="aborted"), call(seq=42, text="a", state="aborted")))
    assert diagnosis([rank(0, call(text="a")), rank(1, call(text="b")), ended], "mismatch") == (
        "mismatch",
        (0,),
    )


def test_a_mismatched_message_blames_both_ends():
    report = report_on([rank(0, call("recv", 0, "int8[9]", peer=2)), rank(1), rank(2, send(0))], "mismatch")
    assert report.culprits == (0, 2)
    assert "int8[9]" in report.summary and "float32[3]" in report.summary


def test_a_mismatch_that_digests_cannot_show_quotes_the_cause():
    report = report_on([rank(n, call()) for n in range(3)], "mismatch", ranks=(0, 2), detail="use tag=")
    assert report.culprits == (0, 2)
    assert report.summary.endswith("use tag=")


@pytest.mark.parametrize(
    ("kind", "error"),
    [
        ("timeout", errors.CommTimeoutError),
        ("cancelled", errors.CommTimeoutError),
        ("died", errors.PeerLostError),
        ("unreachable", errors.PeerLostError),
        ("left", errors.PeerLostError),
        ("mismatch", errors.MismatchError),
        ("abort", errors.AbortedError),
        ("exception", errors.AbortedError),
        ("backend", errors.CommError),
    ],
)
def test_errors_carry_the_report_and_survive_pickling(kind, error):
    report = report_on([rank(0, call()), rank(1, call())], kind, ranks=(2,), size=3)
    copy = pickle.loads(pickle.dumps(error_for(report)))
    assert (type(copy), copy.ranks, copy.report, str(copy)) == (error, (2,), report, str(report))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(report), type=Report) == report
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False)) == report.to_dict()


def test_a_rank_that_went_down_after_the_first_is_a_relay():
    absences = [Absence(1, "died", "exited with status 1"), Absence(2, "died", "was killed by SIGKILL")]
    report = report_on([rank(0, call())], "died", absences=absences, ranks=(2,), detail="connection closed")
    assert report.culprits == (2,)
    assert report.summary.endswith("rank 2 died: killed by SIGKILL")


def test_reasons_are_quoted_as_text():
    report = report_on([rank(0), rank(1)], "abort", 1, detail="bad {x} données\x1b[2J\n\u202e" + "x" * 10**6)
    assert report.culprits == (1,)
    assert r"rank 1 aborted the group: bad {x} données\x1b[2J\n\u202e" in report.summary
    assert len(str(report)) < 2000


def test_a_working_group():
    assert diagnosis([rank(0), rank(1, loop=BLOCKED)], None) == ("healthy", ())
    assert diagnosis([rank(0, call()), rank(1, call())], None) == ("healthy", ())
    assert diagnosis([rank(0, recv(None)), rank(1)], None) == ("healthy", ())
    assert diagnosis([rank(0)], None, absences=[Absence(1, "left")]) == ("healthy", ())
    assert diagnosis([rank(0)], None, absences=[Absence(1, "silent")]) == ("unresponsive", (1,))
    assert "has waited 5.0 s for rank 1" in report_on([rank(0, call()), rank(1)], None).summary


def test_a_busy_group_caught_at_different_moments_is_no_deadlock():
    assert report_on([rank(0, recv(1, age=0.001)), rank(1, recv(0, age=0.2))], None).finding == "late"


def test_ranges():
    assert name_ranks([3, 0, 1]) == "ranks 0-1, 3"
    assert name_ranks(range(0, 4000, 2)) == "ranks 0, 2, 4, ... 3998 (2000 in all)"


CROWDS = {
    "late": lambda n, size: rank(n, loop=BLOCKED) if n == 77 else rank(n, call(age=5 + n / size)),
    "scattered": lambda n, size: rank(n, loop=BLOCKED) if n % 2 else rank(n, call()),
    "ring": lambda n, size: rank(n, recv((n + 1) % size)),
    "chain": lambda n, size: rank(n, recv(n + 1)) if n + 1 < size else rank(n, loop=SLEEPING),
    "any source": lambda n, size: rank(n, recv(None)),
    "a tag each": lambda n, size: rank(n, call(seq=0, tag=str(n))),
    "a shape each": lambda n, size: rank(n, call(text=f"float32[{n}]")),
}
BLAMED = {"late": [77], "scattered": range(1, 4000, 2), "chain": [3999]}


def judge_crowd(name, size):
    """The report, and the number of function calls that it took."""
    snapshots = [CROWDS[name](n, size) for n in range(size)]
    with counting_calls() as calls:
        return report_on(snapshots, "mismatch" if name == "a shape each" else "timeout"), calls[0]


@pytest.mark.parametrize("name", CROWDS)
def test_four_thousand_ranks_fit_on_a_screen(name):
    snapshots = [CROWDS[name](n, 4000) for n in range(4000)]
    report = report_on(snapshots, "mismatch" if name == "a shape each" else "timeout")
    assert report.culprits == tuple(BLAMED.get(name, range(4000)))
    assert sorted(n for row in report.rows for n in row.ranks) == list(range(4000))
    assert len(str(report).splitlines()) <= 12 and len(str(report)) < 1500
    assert len(msgspec.msgpack.encode(report)) < 40_000


@pytest.mark.parametrize("name", CROWDS)
def test_the_work_grows_linearly(name):
    assert judge_crowd(name, 800)[1] < 10 * judge_crowd(name, 100)[1]


@pytest.mark.parametrize("seed", range(20))
def test_sinks_agree_with_plain_reachability(seed):
    generator = random.Random(seed)
    edges = {node: generator.sample(range(25), generator.choice([0, 1, 1, 1, 2, 2])) for node in range(25)}
    reach = {node: {node} for node in edges}
    for _ in edges:
        reach = {node: reach[node].union(*(reach[each] for each in edges[node])) for node in edges}
    ends = {frozenset(reach[n]) for n in reach[0] | reach[1] if all(n in reach[each] for each in reach[n])}
    assert set(map(frozenset, sinks([0, 1], edges.__getitem__))) == ends


PEERS = st.integers(0, 3)
TAGS = st.sampled_from([None, "1"])
OPERATIONS = st.one_of(
    st.builds(call, seq=st.integers(41, 42), text=st.sampled_from("ab"), tag=TAGS),
    st.builds(send, PEERS, tag=TAGS),
    st.builds(recv, st.none() | PEERS, tag=TAGS),
)
RANKS = st.sampled_from(["silent", "left", "died", None]) | st.tuples(
    st.lists(OPERATIONS, max_size=3),
    st.sampled_from([AWAITING, BLOCKED, SLEEPING]),
    st.lists(OPERATIONS, max_size=2),
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(RANKS, min_size=4, max_size=4),
    st.sampled_from([None, "timeout", "cancelled", "mismatch", "died"]),
)
def test_any_evidence_in_any_order_gives_one_report_on_every_rank(states, kind):
    absences = [Absence(n, state) for n, state in enumerate(states) if isinstance(state, str)]
    snapshots = [
        rank(n, *state[0], loop=state[1], elsewhere=other(n, *state[2], peers={0: 0, 1: 1}))
        for n, state in enumerate(states)
        if isinstance(state, tuple)
    ]
    report = report_on(snapshots, kind, absences=absences, size=4)
    assert report == report_on(snapshots[::-1], kind, absences=absences[::-1], size=4)
    assert sorted(n for row in report.rows for n in row.ranks) == [0, 1, 2, 3]
    assert set(report.culprits) <= {0, 1, 2, 3}
