import asyncio
import math
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import uvloop

from aiocomm._diagnostics import Entry, RankIdentity, Recorder, Signature, Snapshot, Subject, take_snapshot
from aiocomm._runtime import monitor

PLACE = RankIdentity("a", "default", 0, 1, ("p0", "p1", "p2", "p3", "p4"))
LOOPS = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


def record(recorder, op="allreduce", seq=0, tag=None, peer=None, state="pending", ended=None):
    caller = sys._getframe(1)
    signature = Signature(op, "float32[2, 3], sum", 7, "float32", ((2, 3),), 6, 6)
    entry = Entry(
        signature, seq, tag, peer, math.inf, caller.f_code, caller.f_lasti, "main", time.monotonic()
    )
    recorder.recent.append(entry)
    if state == "pending":
        recorder.pending[id(entry)] = entry
    else:
        entry.state, entry.ended = state, ended or time.monotonic()
    return entry


def look(recorder, others=(), history=0, **options):
    return monitor.submit(take_snapshot(recorder, PLACE, others, history=history, **options))


async def snapshot_of(*args, **options):
    snapshot = await asyncio.wrap_future(look(*args, **options))
    assert msgspec.json.decode(msgspec.json.encode(snapshot), type=Snapshot) == snapshot
    return snapshot


async def test_an_entry_keeps_its_fields_and_finds_its_line():
    recorder = Recorder()
    record(recorder, "send", 3, ("loss", 1), 2)
    line = sys._getframe().f_lineno - 1
    (op,) = (await snapshot_of(recorder)).pending
    assert str(op) == "send #3 to rank 2 tagged ('loss', 1) (float32[2, 3], sum)"
    assert (op.site.location, op.shapes, op.elements_in) == (f"test_snapshot.py:{line}", ((2, 3),), 6)
    assert op.timeout is None


async def test_size_is_bounded_but_the_subject_is_kept():
    recorder = Recorder()
    for index in range(5000):
        record(recorder, seq=index)
        record(recorder, tag=index)
    snapshot = await snapshot_of(recorder, subject=Subject("allreduce", 0, "3000"))
    assert len(msgspec.msgpack.encode(snapshot)) < 32_000
    assert not snapshot.complete
    assert {(0, None), (4999, None), (0, "3000")} <= {(op.seq, op.tag) for op in snapshot.pending}


async def test_history_and_withdrawn_receives_are_not_waits():
    recorder = Recorder()
    for index in range(50):
        record(recorder, seq=index, state="succeeded")
    record(recorder, "recv", peer=0, state="cancelled")
    record(recorder, seq=50, state="aborted")
    snapshot = await snapshot_of(recorder, history=10)
    assert [op.seq for op in snapshot.pending] == [50]
    assert [op.seq for op in snapshot.recent] == [*range(41, 50), 0]


async def test_other_groups_are_translated_to_our_ranks():
    recorder, side = Recorder(), Recorder()
    record(side, "recv", peer=0)
    record(side, "send", peer=3)
    record(side, "barrier")
    record(side, "barrier", tag="old", state="aborted", ended=time.monotonic() - 60)
    others = [(PLACE, recorder), (RankIdentity("b", "side", 2, 1, ("p3", "p1", "p0", "q")), side)]
    (other,) = (await snapshot_of(recorder, others)).elsewhere
    assert (other.name, other.rank, other.peers, len(other.pending)) == ("side", 1, {0: 3}, 3)
    assert [rank for span in other.members for rank in range(*span)] == [0, 1, 3]
    neighbour = (msgspec.structs.replace(PLACE, rank=2), Recorder())
    assert (await snapshot_of(recorder, [*others, neighbour])).elsewhere == ()


async def test_ranks_that_share_a_loop_cannot_claim_its_sleeping_tasks():
    recorder, sleeper = Recorder(), asyncio.create_task(nap())
    await asyncio.sleep(0)
    alone = await snapshot_of(recorder)
    shared = await snapshot_of(recorder, [(msgspec.structs.replace(PLACE, rank=2), Recorder())])
    sleeper.cancel()
    assert [any(task.occupied for task in each.loop.tasks) for each in (alone, shared)] == [True, False]


async def nap():
    await asyncio.sleep(60)


def next_batch(recorder):
    time.sleep(0.15)
    return look(recorder).result()


@LOOPS
@pytest.mark.parametrize("in_task", [True, False], ids=["task", "callback"])
def test_a_blocked_loop_says_where_and_for_how_long(run, in_task):
    async def main():
        recorder, loop = Recorder(), asyncio.get_running_loop()
        await asyncio.sleep(0.1)
        began, result = time.monotonic(), loop.create_future()
        await asyncio.sleep(0)
        if in_task:
            result.set_result(next_batch(recorder))
        else:
            loop.call_soon(lambda: result.set_result(next_batch(recorder)))
        return (await result).loop, time.monotonic() - began

    loop, at_most = run(main())
    assert loop.state == "blocked"
    assert 0.14 < loop.blocked_for < at_most + 0.02
    assert [frame.function for frame in loop.stack] == ["next_batch", "main" if in_task else "<lambda>"]


@LOOPS
def test_a_live_loop_says_where_its_tasks_wait(run):
    async def worker():
        await nap()

    async def main():
        recorder = Recorder()
        workers = [asyncio.create_task(worker()) for _ in range(500)]
        all_wait = threading.Event()
        asyncio.get_running_loop().call_soon(all_wait.set)
        loop = await asyncio.to_thread(lambda: all_wait.wait() and look(recorder).result().loop)
        return loop, workers

    loop, _ = run(main())
    assert loop.state == "running"
    stacks = sorted([frame.function for frame in task.stack] for task in loop.tasks)
    assert stacks == [["main"], ["nap", "worker"]]
    assert all(task.occupied for task in loop.tasks)


@LOOPS
def test_a_loop_that_has_ended(run):
    async def main():
        return Recorder()

    loop = look(run(main())).result().loop
    assert (loop.state, loop.stack[0].function) == ("stopped", "test_a_loop_that_has_ended")


@pytest.mark.parametrize("from_worker", [False, True])
def test_a_loop_on_its_own_thread_shows_the_users_thread(from_worker):
    def work(recorder):
        recorder.caller = threading.get_ident()
        return next_batch(recorder)

    async def main():
        return Recorder()

    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        recorder = asyncio.run_coroutine_threadsafe(main(), loop).result()
        with ThreadPoolExecutor() as pool:
            (task,) = (
                pool.submit(work, recorder).result() if from_worker else next_batch(recorder)
            ).loop.tasks
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
    assert task.thread and "next_batch" in [frame.function for frame in task.stack]
