"""A bad argument raises at the call, sends nothing and leaves the group healthy."""

import asyncio
import math
import os
from datetime import timedelta

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import local_groups, run_ranks
from tests.helpers import on_all, sample, total


def frozen():
    array = sample(0)
    array.flags.writeable = False
    return array


def shifted(call):
    array = np.zeros(9, "f4")
    return call(array[:8], array[1:])


BAD_CALLS = {
    "avg of integers": (TypeError, "avg", lambda pg: pg.allreduce(sample(0, dtype="i4"), "avg")),
    "unknown op": (ValueError, "one of", lambda pg: pg.allreduce(sample(0), "mean")),
    "not an array": (TypeError, "object", lambda pg: pg.allreduce("text")),
    "read-only": (ValueError, "read-only", lambda pg: pg.allreduce(frozen())),
    "read-only receiver": (ValueError, "read-only", lambda pg: pg.broadcast(frozen(), 1)),
    "overlaps itself": (ValueError, "overlaps", lambda pg: pg.allreduce(np.broadcast_to(sample(0), (2, 8)))),
    "out overlaps": (ValueError, "overlaps", lambda pg: shifted(lambda x, out: pg.allreduce(x, out=out))),
    "tree out overlaps": (ValueError, "overlap", lambda pg: shifted(lambda x, o: pg.allreduce([x], out=[o]))),
    "tree out differs": (ValueError, "structure", lambda pg: pg.allreduce([sample(0)], out=sample(0))),
    "alltoall in place": (ValueError, "overlaps", lambda pg: pg.alltoall(x := sample(0), out=x)),
    "out dtype": (TypeError, "float32", lambda pg: pg.allreduce(sample(0), out=np.zeros(8))),
    "out shape": (ValueError, r"\[2, 8\]", lambda pg: pg.allgather(sample(0), out=np.zeros(16, "f4"))),
    "root too high": (ValueError, "0 to 1", lambda pg: pg.broadcast(sample(0), 2)),
    "negative rank": (ValueError, "0 to 1", lambda pg: pg.send(sample(0), -1)),
    "root not a number": (TypeError, "root", lambda pg: pg.gather(sample(0), None)),
    "indivisible": (ValueError, "splits=", lambda pg: pg.reduce_scatter(sample(0, 7))),
    "splits": (ValueError, "add up", lambda pg: pg.reduce_scatter(sample(0), splits=[3, 4])),
    "0-d alltoall": (ValueError, "first axis", lambda pg: pg.alltoall(np.array(1.0))),
    "no src": (ValueError, "src", lambda pg: pg.scatter(sample(0))),
    "short list": (ValueError, "each of the 2", lambda pg: pg.alltoallv([sample(0)])),
    "mixed list": (ValueError, "one dtype", lambda pg: pg.alltoallv([sample(0), np.zeros(8)])),
    "tag": (TypeError, "tag", lambda pg: pg.barrier(tag=1.5)),
    "huge tag": (ValueError, "1024", lambda pg: pg.barrier(tag="x" * 1025)),
    "huge tuple tag": (ValueError, "1024", lambda pg: pg.barrier(tag=("x" * 1020, 12345))),
    "many empty tags": (ValueError, "1024", lambda pg: pg.barrier(tag=("",) * 1025)),
    "long int tag": (ValueError, "1024", lambda pg: pg.barrier(tag=10**1024)),
    "huge int tag": (ValueError, "1024", lambda pg: pg.barrier(tag=1 << 100_000)),
    "huge int in a tag": (ValueError, "1024", lambda pg: pg.recv(sample(0), tag=("a", -1 << 100_000))),
    "timeout": (ValueError, "above zero", lambda pg: pg.barrier(timeout=math.nan)),
    "timeout type": (TypeError, "seconds", lambda pg: pg.barrier(timeout="5")),
    "needs pickle": (TypeError, "allow_pickle", lambda pg: pg.broadcast_object(range(3))),
    "object array": (TypeError, "objects", lambda pg: pg.empty(3, object)),
}


@pytest.mark.parametrize("name", BAD_CALLS)
async def test_bad_call(name):
    kind, message, call = BAD_CALLS[name]
    async with local_groups(2) as groups:
        await on_all(groups, lambda pg: pg.allreduce(sample(pg.rank)))  # a cached plan must not skip checks
        with pytest.raises(kind, match=message):
            call(groups[0])
        works = [pg.allreduce(sample(pg.rank)) for pg in groups]
        assert [work.seq for work in works] == [1, 1]
        for result in await asyncio.gather(*works):
            np.testing.assert_array_equal(result, total(2))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"backend": "gloo"}, ValueError, "no backend 'gloo'"),
        ({"error_mode": "ignore"}, ValueError, "raise"),
        ({"timeout": -1}, ValueError, "above zero"),
        ({"device": "tpu"}, ValueError, "cuda:0"),
    ],
)
def test_bad_settings(options, kind, message):
    with pytest.raises(kind, match=message):
        aiocomm.init_process_group(**options)


async def test_settings_as_people_type_them():
    options = {"backend": " TCP ", "error_mode": "Raise", "timeout": timedelta(minutes=1), "device": "cuda:1"}
    async with local_groups(2, **options) as groups:
        results = await on_all(groups, lambda pg: pg.allreduce(sample(pg.rank), " Max", timeout=math.inf))
        np.testing.assert_array_equal(results[0], sample(1))
        assert groups[0].timeout == 60


LONGEST_TAGS = ["x" * 1024, "\n'é\U000e0001" * 256, 10**1023, ("x" * 1020, 1234)]


@pytest.mark.parametrize("tag", LONGEST_TAGS, ids=["letters", "escapes", "int", "tuple"])
async def test_the_longest_tags_work_and_can_be_reported(tag):
    async with local_groups(2) as (first, second):
        work = first.allgather_object("first", tag=tag)
        assert (await second.diagnose()).culprits == (1,)
        assert await second.allgather_object("second", tag=tag) == await work == ["first", "second"]


async def test_equal_tags_match_however_they_are_spelt():
    async with local_groups(2) as (first, second):
        works = first.barrier(tag=("a", 1)), second.barrier(tag=(np.str_("a"), np.int64(1)))
        assert await asyncio.gather(*works) == [None, None]


async def test_another_thread_is_refused():
    async with local_groups(1) as [pg]:
        with pytest.raises(RuntimeError, match="event loop"):
            await asyncio.to_thread(pg.barrier)
        assert pg.error is None


def test_calls_work_while_the_loop_is_paused():
    with asyncio.Runner() as runner:
        pg = runner.run(aiocomm.init_process_group())
        assert runner.get_loop().run_until_complete(pg.allgather_object("x")) == ["x"]
        runner.run(pg.close())


async def call_in_child(pg):
    shared = pg.empty(1 << 16, "f4")
    shared[:] = 7
    if (child := os.fork()) == 0:
        del shared
        try:
            pg.barrier()
        except RuntimeError as error:
            os._exit(3 if "forked" in str(error) else 4)
        os._exit(5)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status, float((await pg.allreduce(shared)).min())


async def test_a_forked_child_is_refused_and_harmless():
    assert await run_ranks(call_in_child, 2) == [(3, 14.0)] * 2
