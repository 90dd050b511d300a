"""A scope fails on every rank, and alone."""

import asyncio
import contextlib
import gc
import math
import random

import numpy as np
import pytest

from aiocomm import AbortedError, CommError, CommTimeoutError, MismatchError, PeerLostError
from aiocomm._engine.p2p.scope import ScopeState
from aiocomm._engine.progress import Progress
from aiocomm._engine.reactor import BATCH
from aiocomm._group.process_group import lifecycle_of
from aiocomm.testing import CHECKS, ArrayKind, kill, local_groups
from tests.group.requests import serve
from tests.helpers import on_all, sample, total, until

LARGE = 3_000_001
SIZES = [8, 100_001]


async def is_healthy(groups):
    async def check(pg):
        assert pg.error is None
        async with pg.scope("afterwards") as scope:
            for size in SIZES:
                assert (await scope.allreduce(sample(pg.rank, size)) == total(len(groups), size)).all()
        await pg.barrier()

    await on_all(groups, check)


async def outcomes(groups, function):
    return await asyncio.gather(*map(function, groups), return_exceptions=True)


@pytest.mark.parametrize(("size", "backend"), [(1, "auto"), (3, "auto"), (2, "tcp")])
async def test_it_has_every_operation(size, backend):
    async def check(pg):
        for name, each in list(CHECKS.items())[:-1]:
            async with pg.scope(name) as scope:
                await each(scope, ArrayKind(), 5)

    async with local_groups(size, backend=backend) as groups:
        await on_all(groups, check)


async def test_scopes_match_by_tag_and_then_in_order_of_entry():
    async def run(pg):
        async with contextlib.AsyncExitStack() as stack:
            order = ["a", "b", "a"] if pg.rank else ["b", "a", "a"]
            scopes = [await stack.enter_async_context(pg.scope(tag)) for tag in order]
            scopes = list(enumerate(sorted(scopes, key=lambda scope: scope.tag)))
            random.Random(pg.rank).shuffle(scopes)
            works = {index: scope.allreduce(np.array([10**index])) for index, scope in scopes}
            await pg.barrier()
            return [(await works[index]).item() for index in range(3)]

    async with local_groups(3) as groups:
        assert await on_all(groups, run) == [[3, 30, 300]] * 3


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("culprit", [0, 2])
async def test_an_exception_fails_it_everywhere_but_spares_what_came_before(culprit, size):
    handled = []

    async def run(pg):
        pg.on_error(handled.append)
        async with pg.scope(7) as scope:
            assert (await scope.allreduce(sample(pg.rank, size)) == total(3, size)).all()
            if pg.rank == culprit:
                raise KeyError("no such model")
            for _ in range(2):
                with pytest.raises(AbortedError, match=r"scope 7 .*no such model") as caught:
                    await scope.allreduce(sample(pg.rank, size))
                assert caught.value.ranks == scope.error.ranks == (culprit,)

    async with local_groups(3) as groups:
        found = await outcomes(groups, run)
        assert isinstance(found.pop(culprit), KeyError) and found == [None, None]
        await is_healthy(groups)
        assert not handled


@pytest.mark.parametrize("how", ["raises", "leaves"])
async def test_a_rank_that_enters_late_is_told(how):
    async with local_groups(2) as (early, late):
        with contextlib.suppress(KeyError):
            async with early.scope("t"):
                if how == "raises":
                    raise KeyError
        await on_all([early, late], lambda pg: pg.barrier())
        async with late.scope("t") as scope:
            for call in (lambda: scope.recv(sample(0), 0), scope.barrier, lambda: scope.send(sample(0), 0)):
                with pytest.raises(AbortedError) as caught:
                    await call()
                assert caught.value.ranks == (0,)
        await is_healthy([early, late])


async def test_a_timeout_names_the_absent_rank_on_all():
    async def run(pg):
        async with pg.scope("t") as scope:
            await scope.allreduce(sample(0), timeout=math.inf if pg.rank else 0.05)

    async with local_groups(3) as groups:
        first = asyncio.create_task(run(groups[1]))
        await asyncio.sleep(0)
        errors = [*await outcomes(groups[:1], run), *await asyncio.gather(first, return_exceptions=True)]
        errors += await outcomes(groups[2:], run)
        assert [(type(error), error.ranks) for error in errors] == [(CommTimeoutError, (2,))] * 3
        await is_healthy(groups)


MISMATCHES = {
    "shape": (lambda scope: scope.allreduce(sample(0, 8 + (scope.rank == 1))), (1,), r"\[9\].*but.*\[8\]"),
    "operation": (
        lambda scope: scope.barrier() if scope.rank else scope.allgather_object(1),
        (0,),
        "rank 0 called allgather_object",
    ),
    "splits": (
        lambda scope: scope.alltoall(
            sample(0, 3), splits=[1, 1, 1], out_splits=[1, 1, 1 + (scope.rank == 0)]
        ),
        (0, 2),
        "expects 2",
    ),
    "message": (
        lambda scope: (
            scope.send(sample(0, 9), 1) if scope.rank == 0 else scope.recv(sample(0), 0, timeout=30)
        ),
        (0, 1),
        "does not match",
    ),
}


@pytest.mark.parametrize("name", MISMATCHES)
async def test_a_mismatch_fails_only_the_scope(name):
    call, ranks, words = MISMATCHES[name]

    async def run(pg):
        async with pg.scope("t") as scope:
            with pytest.raises(MismatchError, match=words) as caught:
                await call(scope)
            assert caught.value.ranks == ranks

    async with local_groups(3) as groups:
        await on_all(groups, run)
        await is_healthy(groups)


async def test_a_cancelled_receive_is_harmless():
    async with local_groups(2) as (a, b), a.scope("t") as sender, b.scope("t") as receiver:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receiver.recv_object(), 0.01)
        outside = b.recv_object()
        assert (await asyncio.gather(sender.send_object("x", 1), receiver.recv_object()))[1] == "x"
        assert outside.cancel()


@pytest.mark.parametrize("operation", ["allreduce", "send"])
async def test_arrays_are_not_touched_once_cancelled_work_is_done(operation):
    async def run(pg, turns):
        x = pg.empty(LARGE)
        x[:] = 1
        async with pg.scope(turns) as scope:
            if operation == "allreduce":
                work = scope.allreduce(x)
            else:
                work = scope.recv(x, 0) if pg.rank else scope.send(x, 1)
            for _ in range(turns):
                await asyncio.sleep(0)
            if pg.rank == 0:
                work.cancel()
            await asyncio.wait([work])
            if not work.cancelled() and work.exception() is None:
                assert (x == 1 + (operation == "allreduce")).all()
            x[:] = -5
        await pg.barrier()
        assert (x == -5).all()

    async with local_groups(2) as groups:
        for turns in range(0, 24, 2):
            await on_all(groups, lambda pg, turns=turns: run(pg, turns))
        await is_healthy(groups)


@pytest.mark.parametrize("size", [8, 20_001, 400_001])
@pytest.mark.usefixtures("only_the_loop_drives")
async def test_a_large_transfer_does_not_hold_up_another_scope(size):
    async def run(pg):
        async with pg.scope("large") as large, pg.scope("small") as small:
            await small.broadcast(sample(0, size))
            x = np.ones(40_000_000, "f4")
            await pg.barrier()
            transfer = large.allreduce(x)
            await until(lambda: x[0] != 1 or x[-1] != 1)
            await small.allreduce(sample(0, size))
            return transfer.done()

    async with local_groups(2, backend="tcp") as groups:
        await on_all(groups, run)  # which makes the links
        assert await on_all(groups, run) == [False, False]


async def test_leaving_waits_for_its_work_and_raises_a_failure_that_nobody_saw():
    async def run(pg, size):
        async with pg.scope("t") as scope:
            scope.recv_object()
            scope.allreduce(x := sample(pg.rank, size))
        with pytest.raises(AbortedError, match="has left"):
            await scope.barrier()
        return x

    async with local_groups(2) as groups:
        assert (await on_all(groups, lambda pg: run(pg, 8)) == total(2)).all()
        errors = await outcomes(groups, lambda pg: run(pg, 8 + pg.rank))
        assert [type(error) for error in errors] == [MismatchError] * 2
        with pytest.raises(RuntimeError, match="not been entered"):
            groups[0].scope("t").barrier()


async def test_leaving_raises_for_a_call_that_fell_with_the_group():
    async with local_groups(2) as (pg, peer):
        pg.on_error(lambda error: None)
        with pytest.raises(AbortedError, match="a drill"):
            async with pg.scope("t") as scope:
                work = scope.allreduce(sample(0))
                peer.abort("a drill")
                await until(work.done)


MANY = 10 * BATCH + 7
UNMATCHED = {
    "receives": lambda on: on.recv(np.zeros(1), 1),
    "sends": lambda on: on.send(np.zeros(1), 1),
    "collectives": lambda on: on.barrier(),
}


@pytest.mark.parametrize("call", UNMATCHED)
@pytest.mark.parametrize("event", ["raises", "leaves", "peer raises", "close", "admit"])
async def test_many_calls_end_over_several_turns(event, call, monkeypatch):
    monkeypatch.setattr(Progress, "_work", Progress._stand_by)  # so that only the loop ends them
    async with local_groups(2) as (pg, peer):
        scope, theirs = [await each.scope("t").__aenter__() for each in (pg, peer)]
        works = [UNMATCHED[call](scope) for _ in range(MANY)]
        ending = asyncio.gather(
            *{
                "raises": lambda: [scope.__aexit__(KeyError, KeyError(), None)],
                "leaves": lambda: [each.__aexit__(None, None, None) for each in (scope, theirs)],
                "peer raises": lambda: [theirs.__aexit__(KeyError, KeyError(), None)],
                "close": lambda: [pg.close(timeout=0.01)],
                "admit": lambda: [pg.admit(), peer.leave()],
            }[event](),
            return_exceptions=True,
        )
        counts = [0]
        while counts[-1] < MANY:
            await asyncio.sleep(0)
            counts.append(sum(work.done() for work in works))
        await ending
        assert np.diff(counts).max() < MANY / 2
        assert all(isinstance(work.exception(), CommError) for work in works)
        assert pg.error is None


@pytest.mark.parametrize("event", ["raises", "leaves", "closes"])
async def test_no_receive_gets_anothers_message_while_many_are_ending(event):
    async with local_groups(2) as (pg, peer):
        scope, theirs = [await each.scope("t").__aenter__() for each in (pg, peer)]
        await on_all([scope, theirs], lambda each: each.barrier())
        receives = [scope.recv(np.array([-1]), 1) for _ in range(3 * MANY)]
        ending = {
            "raises": lambda: scope.__aexit__(KeyError, KeyError(), None),
            "leaves": lambda: scope.__aexit__(None, None, None),
            "closes": pg.close,
        }[event]
        ended = asyncio.ensure_future(ending())
        await asyncio.wait([receives[0], receives[-1]], return_when=asyncio.FIRST_COMPLETED)
        sends = [theirs.send(np.array([index]), 0) for index in range(3 * MANY)]
        await asyncio.wait([*receives, ended])
        await theirs.__aexit__(KeyError, KeyError(), None)
        await asyncio.gather(*sends, ended, return_exceptions=True)
        assert all(work.exception() or work.result() == index for index, work in enumerate(receives))


async def test_many_sends_that_waited_for_their_receiver_keep_their_order():
    async with local_groups(2) as (pg, peer), pg.scope("t") as scope:
        for index in range(MANY):
            scope.send(np.array([index]), 1)
        async with peer.scope("t") as theirs:
            for index in range(2 * MANY):
                assert await theirs.recv(np.array([-1]), 0) == index
                if index < MANY:
                    scope.send(np.array([MANY + index]), 1)


@pytest.fixture
def one_call_a_turn(monkeypatch):
    """Leaves time for things to happen while `MANY` calls are ending."""
    monkeypatch.setattr(Progress, "_work", Progress._stand_by)
    for module in ("_engine.p2p.scope", "_engine.p2p.engine", "_group.communicator"):
        monkeypatch.setattr(f"aiocomm.{module}.BATCH", 1)


def raise_in(scope):
    return asyncio.ensure_future(scope.__aexit__(KeyError, KeyError(), None))


@pytest.mark.parametrize("entry", ["before", "afterwards"])
@pytest.mark.parametrize("call", ["allreduce", "recv"])
async def test_a_call_that_the_failure_has_yet_to_reach_does_not_succeed(call, entry, one_call_a_turn):
    async with local_groups(2) as (pg, peer):
        await is_healthy([pg, peer])
        scope, theirs, array = await pg.scope("t").__aenter__(), peer.scope("t"), np.ones(1)
        if entry == "before":
            await theirs.__aenter__()
            await on_all([scope, theirs], lambda each: each.barrier())
        oldest = scope.allreduce(array) if call == "allreduce" else scope.recv(array, 1)
        for _ in range(MANY):
            scope.recv(np.zeros(1), 1)
        newest = scope.barrier(tag="cancelled")
        if entry == "afterwards":
            newest.cancel()
            await theirs.__aenter__()
        match = theirs.allreduce(np.full(1, 2.0)) if call == "allreduce" else theirs.send(np.full(1, 2.0), 0)
        newest.cancel()
        await asyncio.gather(raise_in(scope), asyncio.wait([match]))
        await raise_in(theirs)
        assert isinstance(oldest.exception(), AbortedError) and array == 1
        if entry == "afterwards" or call == "recv":
            assert isinstance(match.exception(), AbortedError)


async def test_a_send_fails_with_its_overdue_receive_among_many(one_call_a_turn):
    async with local_groups(2) as (pg, peer):
        scope, theirs = [await each.scope("t").__aenter__() for each in (pg, peer)]
        await on_all([scope, theirs], lambda each: each.barrier())
        receive = scope.recv(np.zeros(200_000), 1)
        for _ in range(MANY):
            scope.recv(np.zeros(1), 1, tag="other")
        send, communicator = theirs.send(np.ones(200_000), 0), lifecycle_of(pg).communicator
        op = next(iter(communicator.pending))
        while op.message is None:
            communicator.engine.p2p.look()
        communicator.expire(op)
        await asyncio.gather(raise_in(scope), asyncio.wait([send]))
        await raise_in(theirs)
        assert isinstance(receive.exception(), CommTimeoutError)
        assert isinstance(send.exception(), CommTimeoutError)


@pytest.mark.parametrize("error", [None, KeyError()])
async def test_a_peer_may_close_while_many_calls_are_ending(error, one_call_a_turn):
    async with local_groups(2) as (pg, peer):
        scope, theirs = [await each.scope("t").__aenter__() for each in (pg, peer)]
        await on_all([scope, theirs], lambda each: each.barrier())
        sends = [scope.send(np.zeros(1), 1) for _ in range(5 * MANY)]
        await theirs.__aexit__(error and type(error), error, None)
        await peer.close()
        await asyncio.wait(sends[:1])
        await raise_in(scope)
        assert pg.error is None and {type(send.exception()) for send in sends} == {AbortedError}


async def test_a_rank_that_cancels_the_rest_and_closes_still_ends_its_scope(one_call_a_turn):
    async with local_groups(2) as (pg, peer):
        scope, theirs = [await each.scope("t").__aenter__() for each in (pg, peer)]
        await on_all([scope, theirs], lambda each: each.barrier())
        receives = [scope.recv(np.zeros(1), 1) for _ in range(5 * MANY)]
        waiting = theirs.recv(np.zeros(1), 0)
        scope.barrier().cancel()
        for receive in receives:
            receive.cancel()
        await raise_in(scope)
        await pg.close()
        await asyncio.wait([waiting])
        await raise_in(theirs)
        assert peer.error is None and "cancelled barrier" in str(waiting.exception())


@pytest.mark.parametrize("event", ["cancel", "close"])
async def test_calls_that_a_change_of_members_has_yet_to_end_do_not_break_the_group(event, one_call_a_turn):
    async with local_groups(2) as (pg, peer):
        sends = [pg.send(np.zeros(1), 1) for _ in range(10 * MANY)]
        admitted = asyncio.gather(pg.admit(), peer.leave(), return_exceptions=True)
        await asyncio.wait(sends[:1])
        if event == "cancel":  # as a task group does when its first task fails
            sends[-1].cancel()
        else:
            await pg.close(timeout=0.001)
        assert pg.error is None
        outcomes = await admitted
        assert event == "close" or not any(isinstance(each, Exception) for each in outcomes)
        assert all(send.cancelled() or isinstance(send.exception(), AbortedError) for send in sends)


async def test_closing_spares_no_receive_that_is_newer_than_one_it_withdraws(one_call_a_turn):
    async with local_groups(2) as (pg, peer):
        await asyncio.gather(peer.send(np.zeros(1), 0), pg.recv(np.zeros(1), 1))
        receives = [pg.recv(np.zeros(LARGE, "i1"), 1)] + [pg.recv(np.array([-1]), 1) for _ in range(MANY)]
        first = peer.send(np.zeros(LARGE, "i1"), 0)
        closed = asyncio.ensure_future(pg.close())
        await asyncio.wait([first, receives[1]])
        assert receives[-1].done()
        await closed


async def test_a_change_of_members_fails_open_scopes():
    async with local_groups(2) as (pg, peer), pg.scope("t") as scope:
        await asyncio.gather(pg.admit(), peer.leave())
        with pytest.raises(AbortedError, match=r"scope 't' has failed: admit"):
            await scope.barrier()


async def test_closing_ends_the_work_of_every_scope():
    async with local_groups(2) as (pg, peer), contextlib.AsyncExitStack() as stack:
        works = [(await stack.enter_async_context(pg.scope(tag))).barrier() for tag in range(5)]
        await asyncio.gather(pg.close(0.01), peer.close(0.01))
        assert all(isinstance(work.exception(), CommError) for work in works)


async def test_ranks_that_both_leave_a_send_unmatched_do_not_wait_for_each_other():
    async def run(pg):
        async with pg.scope("t") as scope:
            scope.send(sample(0), 1 - pg.rank)

    async with local_groups(2) as groups:
        assert [type(error) for error in await outcomes(groups, run)] == [AbortedError] * 2


async def test_a_receive_from_anyone_gets_this_ranks_own_message_after_the_peers_have_left():
    async with local_groups(2) as (pg, peer), pg.scope("t") as scope:
        async with peer.scope("t"):
            pass
        await on_all([pg, peer], lambda pg: pg.barrier())
        assert (await asyncio.gather(scope.send_object("own", 0), scope.recv_object()))[1] == "own"


async def test_a_failed_scope_is_no_wait_in_later_reports():
    async with local_groups(2) as (pg, _):
        async with pg.scope("old") as scope:
            await scope.barrier(timeout=0.01).outcome()
        assert "waiting in" not in str(await pg.diagnose())


async def test_a_death_breaks_the_group_and_scopes_work_after_recovery():
    async with local_groups(3) as groups:
        async with groups[0].scope("t") as scope:
            work = scope.barrier()
            kill(groups[2])
            with pytest.raises(PeerLostError):
                await work
        await on_all(groups[:2], lambda pg: pg.recover())
        await is_healthy(groups[:2])


@pytest.mark.parametrize(("size", "backend"), [(2, "auto"), (3, "auto"), (3, "tcp")])
async def test_requests_that_fail_at_random_harm_no_others(size, backend):
    async with local_groups(size, backend=backend) as groups:
        for first in range(0, 200, 20):
            await on_all(groups, lambda pg, first=first: serve(pg, range(first, first + 20)))
        await is_healthy(groups)


async def test_nothing_is_kept_even_of_scopes_that_a_peer_never_enters():
    async def abandon(pg, numbers):
        for number in numbers:
            with contextlib.suppress(CommError, KeyError):
                async with pg.scope(number) as scope:
                    scope.allreduce(sample(0, 2000))
                    scope.send(sample(0, 2000), 1 - pg.rank)
                    await asyncio.sleep(0)
                    raise KeyError

    def kept():
        gc.collect()
        engines = [lifecycle_of(pg).communicator.engine for pg in groups]
        messages = [message for engine in engines for message in engine.receiving.matcher.messages()]
        return len(messages) + sum(type(each) is ScopeState for each in gc.get_objects())

    async with local_groups(2, timeout=1) as groups:
        before = kept()
        await abandon(groups[0], range(300))  # the peer reads nothing
        assert kept() > before
        await until(lambda: kept() <= before)
        await on_all(groups, lambda pg: abandon(pg, range(1000, 1300)))
        await abandon(groups[0], range(2000, 2300))
        await until(lambda: kept() <= before)
        await is_healthy(groups)
