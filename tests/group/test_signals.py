"""A signal handler raises at each point of an operation's way through the group's code. Nothing may hang."""

import asyncio
import contextlib
import inspect
import traceback
from unittest import mock

import pytest
import uvloop

from aiocomm import CommError
from aiocomm._control import ControlClient
from aiocomm.testing import local_groups
from tests.helpers import on_all, sample, total
from tests.signals import Alarm, Interruption, in_modules

ours = in_modules("aiocomm.")
FEWEST_POINTS = 10


async def collective(pg):
    await asyncio.sleep(0.002 * pg.rank)  # so that rank 0 mostly sleeps
    assert (await pg.allreduce(sample(pg.rank)) == total(2)).all()


async def message(pg):
    await asyncio.sleep(0.002 * pg.rank)
    if pg.rank:
        await pg.send(sample(3), 0)
    else:
        assert (await pg.recv(sample(0)) == sample(3)).all()


async def in_a_scope(pg):
    async with pg.scope("request") as scope:
        assert (await scope.allreduce(sample(pg.rank)) == total(2)).all()


async def deadline(pg):
    if pg.rank == 0:
        await pg.barrier(timeout=0.005)


async def twice(operation, pg):
    try:
        await operation(pg)
        await operation(pg)
    except Alarm:
        pg.abort("a watchdog")
    except CommError:
        pass


def in_finishing(frame):
    return any(each.f_code.co_name == "finished" and ours(each) for each, _ in traceback.walk_stack(frame))


def entering_the_failure(frame):
    is_entry = frame.f_lineno == frame.f_code.co_firstlineno
    return is_entry and in_modules("aiocomm._group.deadlines", "aiocomm._group.failure")(frame)


async def sweep(operation, where):
    asyncio.get_running_loop().set_exception_handler(lambda *_: None)
    tried = set()

    def is_new(frame):
        place = (frame.f_code, frame.f_lasti)
        # A generator that is being thrown away cannot raise.
        if place in tried or not where(frame) or frame.f_code.co_flags & inspect.CO_GENERATOR:
            return False
        tried.add(place)
        return True

    quiet = 0
    # In a slow round the progress thread, which takes no signals, does the work.
    while quiet < (3 if len(tried) > FEWEST_POINTS else 100):
        with contextlib.suppress(CommError):
            async with local_groups(2, timeout=60) as groups:
                await on_all(groups, collective)
                await on_all(groups, message)
                interruption = Interruption(0, is_new)
                with interruption.armed():
                    ranks = [asyncio.create_task(twice(operation, pg)) for pg in groups]
                    _, stuck = await asyncio.wait(ranks, timeout=20)
                assert not stuck, interruption.fired
                await asyncio.gather(*ranks)
        quiet = 0 if interruption.fired else quiet + 1
    return len(tried)


@pytest.mark.parametrize(
    ("operation", "where", "run"),
    [
        (collective, ours, asyncio.run),
        (
            message,
            in_modules("aiocomm._group", "aiocomm._engine.p2p.rec", "aiocomm._engine.progress"),
            uvloop.run,
        ),
        (message, in_finishing, asyncio.run),
        (in_a_scope, in_modules("aiocomm._group.communicator", "aiocomm._group.work"), asyncio.run),
        (deadline, entering_the_failure, uvloop.run),
    ],
    ids=["collective", "message", "waking the waiter", "scope", "deadline"],
)
def test_the_work_and_the_group_end(operation, where, run):
    assert run(sweep(operation, where)) > FEWEST_POINTS


async def test_a_peer_is_watched_though_the_first_attempt_was_cut_short(monkeypatch):
    async with local_groups(2) as groups:
        monkeypatch.setattr(ControlClient, "watch", watch := mock.Mock(side_effect=Alarm))
        with pytest.raises(Alarm):
            await in_a_scope(groups[0])
        watch.reset_mock(side_effect=True)
        await on_all(groups, in_a_scope)
        watch.assert_any_call(1)
