"""Each kind of fault, in real processes, must give every other rank the right error and culprit."""

import re
import signal

import pytest

from tests.faults.job import job
from tests.namespaces import hosts

pytestmark = pytest.mark.usefixtures("each_link")

# Rank 0 hosts the store, so it takes its turn as the culprit too.
EVERY_OPERATION = pytest.mark.parametrize(
    ("operation", "culprit"), [("allreduce", 1), ("tagged", 0), ("send", 2), ("recv", 0)]
)
SHORT = 0.4


async def assert_all_blame(ranks, kind, culprits, *phrases):
    for rank in ranks:
        got, blamed, text = await rank.blames()
        assert (got, blamed) == (kind, culprits), text
        assert [phrase for phrase in phrases if phrase not in text] == [], text
    for rank in ranks:
        status, log = await rank.exits()
        assert status == 0 and re.fullmatch(rf"{kind} on rank \d+ after [\d.]+ m?s: .*\n", log), log


async def issue(ranks):
    ranks.proceed()
    await ranks.hear("issued")


async def issue_on_rank_0_last(ranks):
    """Only it has a short timeout."""
    await issue(ranks.without(0))
    ranks[0].proceed()
    await ranks[0].hear("issued")


@EVERY_OPERATION
async def test_killed(operation, culprit):
    async with job(3, "one_fails", operation, culprit, "sleep", None) as ranks:
        await ranks.hear("ready")
        await issue(others := ranks.without(culprit))
        ranks[culprit].signal(signal.SIGKILL)
        await assert_all_blame(others, "PeerLostError", [culprit], f"rank {culprit} died")


@EVERY_OPERATION
async def test_frozen(operation, culprit):
    async with job(3, "one_fails", operation, culprit, "sleep", SHORT) as ranks:
        await ranks.hear("ready")
        ranks[culprit].signal(signal.SIGSTOP)
        await issue(others := ranks.without(culprit))
        await assert_all_blame(others, "CommTimeoutError", [culprit], "does not answer")


@pytest.mark.parametrize(
    ("number", "timeout", "kind", "phrase"),
    [
        (signal.SIGKILL, None, "PeerLostError", "rank 1 died"),
        (signal.SIGSTOP, 1.0, "CommTimeoutError", "does not answer"),
    ],
    ids=["killed", "frozen"],
)
async def test_in_the_middle_of_large_transfers(number, timeout, kind, phrase):
    async with job(3, "streams", timeout) as ranks:
        await ranks.hear("streaming")
        ranks[1].signal(number)
        await assert_all_blame(ranks.without(1), kind, [1], phrase)


@EVERY_OPERATION
async def test_blocked_loop(operation, culprit):
    loop = "asyncio" if culprit else "uvloop"
    async with job(3, "one_fails", operation, culprit, "block", SHORT, loop=loop) as ranks:
        await ranks.hear("ready")
        ranks[culprit].proceed()
        await ranks[culprit].hear("blocking")
        await issue(others := ranks.without(culprit))
        await assert_all_blame(others, "CommTimeoutError", [culprit], "has been blocked for", "in next_batch")


@EVERY_OPERATION
async def test_skipped_and_busy_with_something_else(operation, culprit):
    async with job(3, "one_fails", operation, culprit, "sleep", SHORT) as ranks:
        await ranks.hear("ready")
        ranks[culprit].proceed()
        await ranks[culprit].hear("dawdling")
        await issue(others := ranks.without(culprit))
        await assert_all_blame(others, "CommTimeoutError", [culprit], "a task waits at ranks.py", "in dawdle")


@EVERY_OPERATION
@pytest.mark.parametrize(
    ("conduct", "kind", "phrase"),
    [
        ("raise", "AbortedError", r"ValueError: loss is \x1b[31mnan"),
        ("return", "PeerLostError", "left the group"),
    ],
    ids=["exception", "return"],
)
async def test_left(operation, culprit, conduct, kind, phrase):
    async with job(3, "one_fails", operation, culprit, conduct, None) as ranks:
        await ranks.hear("ready")
        await issue(others := ranks.without(culprit))
        ranks[culprit].proceed()
        await assert_all_blame(others, kind, [culprit], phrase)
        assert (await ranks[culprit].exits())[0] == (1 if conduct == "raise" else 0)


@EVERY_OPERATION
async def test_interrupted(operation, culprit):
    async with job(3, "one_fails", operation, culprit, "sleep", None) as ranks:
        await ranks.hear("ready")
        await issue(others := ranks.without(culprit))
        ranks[culprit].signal(signal.SIGINT)
        await assert_all_blame(others, "AbortedError", [culprit], "Ctrl-C")
        status, log = await ranks[culprit].exits()
        assert status == -signal.SIGINT and "KeyboardInterrupt" in log


@pytest.mark.parametrize("operation", ["allreduce", "send", "recv"])
async def test_interrupted_while_waiting_for_another(operation):
    async with job(3, "one_fails", operation, 1, "sleep", None) as ranks:
        await ranks.hear("ready")
        await issue(ranks.without(1))
        ranks[0].signal(signal.SIGINT)
        await assert_all_blame([ranks[2]], "AbortedError", [0], "Ctrl-C")


async def test_aborted():
    async with job(3, "one_fails", "allreduce", 2, "abort", None) as ranks:
        await ranks.hear("ready")
        await issue(others := ranks.without(2))
        ranks[2].proceed()
        await assert_all_blame(others, "AbortedError", [2], "rank 2 aborted the group: out of disk")


@EVERY_OPERATION
async def test_cut_off(operation, culprit):
    with hosts(3) as network:
        async with job(3, "one_fails", operation, culprit, "sleep", SHORT, network=network) as ranks:
            await ranks.hear("ready")
            network.cut([culprit])
            await issue(others := ranks.without(culprit))
            await assert_all_blame(others, "CommTimeoutError", [culprit], "does not answer")


async def test_one_cut_link_is_a_stuck_transfer():
    with hosts(3) as network:
        async with job(3, "everyone_arrives", 1.0, network=network) as ranks:
            await ranks.hear("ready")
            network.cut([0], [1])
            ranks.proceed()
            await assert_all_blame(ranks, "CommTimeoutError", [], "the transfer is stuck")


async def test_a_skipped_collective_meets_the_next_one():
    async with job(3, "skips_a_step") as ranks:
        await assert_all_blame(ranks, "MismatchError", [1], "barrier #1", "allreduce #1")


@pytest.mark.parametrize("odd_one", [0, 3])
async def test_the_minority_is_blamed_for_a_mismatch(odd_one):
    async with job(4, "disagrees", odd_one) as ranks:
        await issue(ranks)
        await assert_all_blame(ranks, "MismatchError", [odd_one], "float32[6]", "float32[7]")


async def test_a_mismatched_message_blames_its_two_ends():
    async with job(3, "sends_the_wrong_shape") as ranks:
        await assert_all_blame(ranks, "MismatchError", [0, 1], "float32[6]", "float32[7]")


async def test_cancelling_at_once_is_the_cancellers_fault():
    async with job(3, "cancels") as ranks:
        await (others := ranks.without(1)).hear("issued")
        ranks[1].proceed()
        await assert_all_blame(others, "CommTimeoutError", [1], "cancelled by rank 1")


async def test_giving_up_on_a_late_rank_blames_that_rank():
    async with job(3, "gives_up") as ranks:
        await ranks.without(0).hear("ready")
        ranks[0].proceed()
        await assert_all_blame([ranks[1]], "CommTimeoutError", [2], "rank 0 cancelled it", "in dawdle")


@pytest.mark.parametrize(
    ("shape", "culprits"),
    [("receives", [0, 1, 2]), ("sends", [0, 1, 2]), ("tags", [0, 1, 2]), ("mixed", [1, 2])],
)
async def test_deadlock(shape, culprits):
    async with job(3, "deadlocks", shape) as ranks:
        await ranks.hear("ready")
        await issue_on_rank_0_last(ranks)
        await assert_all_blame(ranks, "CommTimeoutError", culprits, "deadlock")


async def test_deadlock_across_groups():
    async with job(3, "deadlocks", "groups") as ranks:
        await ranks.hear("ready")
        await issue_on_rank_0_last(ranks)
        await assert_all_blame([ranks[0]], "CommTimeoutError", [1, 2], "deadlock", "barrier #0 of group")
