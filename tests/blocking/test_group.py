import asyncio
import concurrent.futures
import gc
import inspect
import queue
import threading
import time
import weakref

import numpy as np
import pytest

import aiocomm
from aiocomm import blocking


def sample(rank, size=6):
    return np.arange(size) * (rank + 1.0) + rank


def results(futures):
    return [future.result(30) for future in list(futures)]


def check_sum(groups):
    total = sum(sample(pg.rank) for pg in groups)
    np.testing.assert_equal(results(pg.allreduce(sample(pg.rank)) for pg in groups), [total] * len(groups))


def test_it_has_the_names_and_arguments_of_the_async_group():
    for name, member in inspect.getmembers(aiocomm.ProcessGroup, lambda member: member is not None):
        if not name.startswith("_"):
            ours = getattr(blocking.ProcessGroup, name)
            if callable(member):
                assert list(inspect.signature(ours).parameters) == list(inspect.signature(member).parameters)


def test_operations(join):
    groups = join(3)
    everyones = np.stack([sample(rank) for rank in range(3)])
    check_sum(groups)
    for call, expected in [
        (lambda pg, x: pg.broadcast(x, 1), [everyones[1]] * 3),
        (lambda pg, x: pg.gather(x, 2), [None, None, everyones]),
        (lambda pg, x: pg.reduce_scatter(x), np.split(everyones.sum(0), 3)),
        (lambda pg, x: pg.allgatherv(x[: pg.rank]), [[everyones[rank, :rank] for rank in range(3)]] * 3),
        (lambda pg, x: pg.allgather_object({"rank": pg.rank}), [[{"rank": rank} for rank in range(3)]] * 3),
    ]:
        np.testing.assert_equal(results(call(pg, sample(pg.rank)) for pg in groups), expected)


def test_futures_describe_their_operation_and_work_with_the_standard_library(join):
    a, b = join(2)
    receiving = b.recv(b.empty(6), tag=("step", 1))
    assert isinstance(receiving, concurrent.futures.Future) and receiving.source is None
    with pytest.raises(TimeoutError):
        receiving.result(0.01)
    futures = [receiving, a.send(sample(0), 1, tag=("step", 1)), a.barrier(), b.barrier(), a.barrier()]
    assert [future.seq for future in futures] == [0, 0, 0, 0, 1]
    futures.append(b.barrier())
    assert set(concurrent.futures.as_completed(futures, 30)) == set(futures)
    assert (receiving.op, receiving.tag, receiving.source) == ("recv", ("step", 1), 0)
    assert receiving.elapsed > 0.005 and receiving.exception() is None
    np.testing.assert_equal(receiving.result(), sample(0))
    with pytest.raises(RuntimeError, match="cannot order a stream"):
        receiving.block_current_stream()


def test_bad_arguments_raise_at_the_call(join):
    groups = join(2)
    for options in [{"op": "mean"}, {"timeout": -1}, {"tag": 1.5}, {"out": np.zeros(1)}]:
        with pytest.raises((TypeError, ValueError)):
            groups[0].allreduce(sample(0), **options)
    with pytest.raises(TypeError, match="without calling it"):
        groups[0].on_error(None)
    with pytest.raises(ValueError, match="error_mode"):
        blocking.init_process_group(error_mode="ignore")
    check_sum(groups)


def test_many_threads_share_a_group(join):
    groups = join(2)

    def train(thread, pg):
        for step in range(40):
            total = pg.allreduce(sample(pg.rank) + 100 * thread + step, tag=thread).result(30)
            np.testing.assert_equal(total, sample(0) + sample(1) + 2 * (100 * thread + step))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results(pool.submit(train, thread, pg) for thread in range(4) for pg in groups)


def test_calls_keep_their_order_without_being_waited_for(join):
    groups = join(2)
    calls = [
        [pg.split(0, -pg.rank), pg.allreduce(sample(pg.rank)), pg.admit(), pg.barrier()] for pg in groups
    ]
    (first, total, membership, _), (second, *_) = map(results, calls)
    with first, second:
        assert (first.rank, second.rank, membership.joined) == (1, 0, ())
        np.testing.assert_equal(total, sample(0) + sample(1))
        check_sum([first, second])


def test_subgroups(join):
    groups = join(3)
    ends = results(pg.new_group(iter([2, 0])) for pg in groups[::2])
    check_sum(ends)
    results(pg.close() for pg in ends)
    assert results(pg.split(None) for pg in groups) == [None] * 3


def test_work_goes_on_while_the_caller_never_waits(join):
    futures = [pg.allreduce(sample(pg.rank, 200_000)) for pg in join(2)]
    while not all(future.done() for future in futures):
        pass
    np.testing.assert_equal(futures[0].result(), sample(0, 200_000) + sample(1, 200_000))


async def test_a_blocking_rank_and_an_async_one_share_a_group():
    options = {"store": aiocomm.MemoryStore(), "world_size": 2, "timeout": 30}
    ours, theirs = await asyncio.gather(
        aiocomm.init_process_group(rank=0, **options),
        asyncio.to_thread(blocking.init_process_group, rank=1, **options),
    )
    totals = await asyncio.gather(ours.allreduce(sample(0)), asyncio.wrap_future(theirs.allreduce(sample(1))))
    np.testing.assert_equal(totals, [sample(0) + sample(1)] * 2)
    await asyncio.gather(ours.close(), asyncio.wrap_future(theirs.close()))


def test_callbacks_run_in_order_and_may_wait_for_other_collectives(join):
    a, b = join(2)
    seen = queue.SimpleQueue()

    def callback(future):
        nested = threading.Event()
        waiting = a.barrier(tag="nested")
        waiting.add_done_callback(lambda _: nested.set())
        b.barrier(tag="nested").result(30)
        seen.put((future.seq, nested.wait(30)))

    for _ in range(5):
        a.barrier().add_done_callback(callback)
    results(b.barrier() for _ in range(5))
    assert [seen.get(timeout=30) for _ in range(5)] == [(seq, True) for seq in range(5)]


def test_a_callback_that_raises_is_logged_and_stops_no_other(join, caplog):
    a, b = join(2)
    future, called = a.barrier(), threading.Event()
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda _: called.set())
    b.barrier()
    assert called.wait(30) and "ZeroDivisionError" in caplog.text


def test_a_cancelled_receive_loses_nothing(join):
    a, b = join(2)
    receiving = b.recv_object(0)
    assert receiving.cancel() and receiving.cancelled()
    assert concurrent.futures.wait([receiving], 30).done
    with pytest.raises(concurrent.futures.CancelledError):
        receiving.result()
    sending, receiving = a.send_object("kept", 1), b.recv_object(0)
    assert results([sending, receiving]) == [None, "kept"]
    assert not receiving.cancel() and b.error is None


def test_cancelling_a_collective_breaks_the_group_and_recovery_mends_it(join):
    a, b = groups = join(2)
    receiving, future = b.recv_object(), a.barrier()
    assert future.cancel()
    assert future.outcome().result(30) is aiocomm.WorkResult.ABORTED
    assert isinstance(receiving.exception(30), aiocomm.CommTimeoutError)
    assert [
        membership.most_advanced for membership in results(pg.recover(progress=pg.rank) for pg in groups)
    ] == [1, 1]
    assert (a.generation, a.error) == (1, None)
    check_sum(groups)


def test_a_call_described_for_one_generation_is_not_issued_on_the_next(join):
    a, b = groups = join(2)

    class Slow:
        def __index__(self):
            results(pg.recover() for pg in groups)
            return 0

    with pytest.raises(aiocomm.AbortedError):
        a.broadcast(sample(0), Slow()).result(30)
    assert b.error is None
    check_sum(groups)


def test_reports_name_the_callers_line_and_the_late_ranks(join):
    a, b = join(2)
    future, line = a.barrier(), inspect.currentframe().f_lineno
    future.seq  # noqa: B018
    assert f"issued at test_group.py:{line}" in str(b.diagnose().result(30))
    results([future, b.barrier()])
    error = a.barrier(timeout=0.1).exception(30)
    assert error.ranks == (1,) and "thread is at test_group.py" in str(error)


def test_close_raises_a_failure_only_if_nobody_has_seen_it(join):
    a, b = join(2)
    unseen, seen = a.allreduce(np.zeros(1)), b.allreduce(np.zeros(2))
    concurrent.futures.wait([unseen, seen], 30)
    with pytest.raises(aiocomm.MismatchError):
        seen.result()
    assert isinstance(a.close().exception(30), aiocomm.MismatchError)
    assert results([a.close(), b.close()]) == [None, None]
    assert isinstance(b.barrier().exception(30), aiocomm.CommError)


def test_an_exception_in_the_block_reaches_the_peers(join):
    a, b = join(2)
    future = b.barrier()
    with pytest.raises(KeyError), a:
        raise KeyError("no such batch")
    with pytest.raises(aiocomm.AbortedError, match="no such batch"):
        future.result(30)


def test_handlers_may_recover_and_communicate_while_the_group_is_closing(join):
    groups = join(2)
    started, closing, totals = threading.Barrier(3), threading.Event(), queue.SimpleQueue()
    for pg in groups:

        @pg.on_error
        def mend(error, pg=pg):
            started.wait(30)
            closing.wait(30)
            pg.recover().result()
            totals.put(pg.allreduce(sample(pg.rank)).result())

    groups[0].abort("drill")
    started.wait(30)
    closed = [pg.close() for pg in groups]
    closing.set()
    results(closed)
    np.testing.assert_equal([totals.get_nowait() for _ in groups], [sample(0) + sample(1)] * 2)


def test_chained_functions_may_block_and_handlers_may_close(join):
    a, b = join(2)
    twice = [pg.allreduce(sample(pg.rank)).then(lambda x, pg=pg: pg.allreduce(x).result()) for pg in (a, b)]
    np.testing.assert_equal(results(twice), [2 * (sample(0) + sample(1))] * 2)

    async def give_up(error):
        await asyncio.wrap_future(a.close())
        return error.ranks

    handled = a.barrier().then(print).on_error(give_up)
    b.abort("drill")
    assert handled.result(10) == (1,)
    with pytest.raises(RuntimeError, match="error_mode"):
        b.barrier().on_error(exit_thread).result(30)


def exit_thread(_):
    raise SystemExit(1)


def test_stores(join):
    with blocking.Store.serve() as host, blocking.Store.connect("127.0.0.1", host.port) as client:
        a, b = join(2, store=client)
        waiting = a.store.get("key")
        b.store.set("key", "value")
        with host.clone().result(30) as clone:
            assert results([waiting, clone.get("key")]) == [b"value"] * 2
        assert client.get("absent").cancel()
        results([a.close(), b.close()])


def test_finished_work_holds_no_array_and_an_unclosed_group_warns():
    pg, array = blocking.init_process_group(), sample(0)
    alive = weakref.ref(array)
    pg.allreduce(array).result()
    blocking.Store(aiocomm.MemoryStore()).num_keys().result()  # by now the loop has let go of the call before
    del array
    assert alive() is None
    with pytest.warns(ResourceWarning, match="unclosed group"):
        del pg
        gc.collect()


def test_a_callback_may_run_on_another_thread_on_each_rank(join):
    groups = join(2)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for step in range(4):
            works = []
            for pg in groups:
                ready = concurrent.futures.Future()
                ready.add_done_callback(
                    lambda _, pg=pg, works=works: works.append(pg.allreduce(sample(pg.rank)))
                )
                if pg.rank == step % 2:
                    ready.set_result(None)
                else:
                    pool.submit(ready.set_result, None).result()
            np.testing.assert_equal(results(works), [sample(0) + sample(1)] * 2)


def test_a_handler_written_for_a_loop_works_unchanged(join):
    def retrying(pg):
        async def retry(error):
            await pg.recover()
            return await pg.allreduce(sample(pg.rank))

        return pg.barrier().on_error(retry).then(pg.allreduce)

    groups = join(2)
    groups[0].abort("a drill")
    np.testing.assert_equal(results(map(retrying, groups)), [2 * (sample(0) + sample(1))] * 2)


def test_closing_with_no_time_does_not_wait(join):
    first, second = join(2)
    unanswered = first.barrier()
    first.close(timeout=0).exception(30)
    assert isinstance(unanswered.exception(30), aiocomm.CommError)
    assert isinstance(second.barrier().exception(30), aiocomm.CommError)


def test_work_issued_just_after_a_callback_was_added_advances_with_nobody_waiting(join):
    a, b = join(2)
    for _ in range(30):
        listener, receiving = a.recv_object(tag="never"), b.recv(np.empty(4))
        listener.add_done_callback(id)
        time.sleep(0)
        sending, deadline = a.send(np.ones(4), 1), time.monotonic() + 20
        while not (sending.done() and receiving.done()):
            assert time.monotonic() < deadline
            time.sleep(0.001)
        assert listener.cancel()
