"""Tasks and threads that issue untagged collectives in different orders, and programs that only look so."""

import asyncio
import contextlib
import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiocomm
from aiocomm import MismatchError, blocking
from aiocomm.testing import local_groups, run_ranks
from tests.helpers import counting_calls, on_all

CALLS = {
    "allreduce": lambda pg, x, **tag: pg.allreduce(x, **tag),
    "large allreduce": lambda pg, x, **tag: pg.allreduce(np.resize(x, 200_000), **tag),
    "reduce": lambda pg, x, **tag: pg.reduce(x, **tag),
    "broadcast": lambda pg, x, **tag: pg.broadcast(x, **tag),
    "large broadcast": lambda pg, x, **tag: pg.broadcast(np.resize(x, 200_000), **tag),
    "gather": lambda pg, x, **tag: pg.gather(x, **tag),
    "allgather": lambda pg, x, **tag: pg.allgather(x, **tag),
    "allgatherv": lambda pg, x, **tag: pg.allgatherv(x, **tag),
    "scatter": lambda pg, x, **tag: pg.scatter(x * 0, [x] * pg.world_size, **tag),
    "reduce_scatter": lambda pg, x, **tag: pg.reduce_scatter(x, **tag),
    "alltoall": lambda pg, x, **tag: pg.alltoall(x, **tag),
    "alltoallv": lambda pg, x, **tag: pg.alltoallv([x] * pg.world_size, **tag),
    "barrier": lambda pg, x, **tag: pg.barrier(**tag),
    "broadcast_object": lambda pg, x, **tag: pg.broadcast_object(x, **tag),
    "allgather_object": lambda pg, x, **tag: pg.allgather_object(x, **tag),
    "split": lambda pg, x, **tag: pg.split(0, **tag),
    "new_group": lambda pg, x, **tag: pg.new_group(range(pg.world_size), **tag),
}
CROSSED, RIGHT = {}, {}
PLACEMENTS = [(2, "auto"), (5, "tcp")]


def crossed(program):
    CROSSED[program.__name__] = program
    return program


def right(program):
    RIGHT[program.__name__] = program
    return program


def is_odd_one(pg):
    return pg.rank == pg.world_size - 1


class Turns:
    """Has two callers issue in one order on the last rank, and in the other on the rest."""

    def __init__(self, pg, call="allreduce", cross=True, event=asyncio.Event):
        self.pg, self.call, self.taken = pg, CALLS[call], event()
        self.first = int(cross and is_odd_one(pg))

    def issue(self, which, **tag):
        try:
            return self.call(self.pg, np.arange(1.0, 61.0) * 100**which, **tag)
        finally:
            self.taken.set()

    async def take(self, which, **tag):
        if which != self.first:
            await self.taken.wait()
        return await self.issue(which, **tag)

    def take_in_thread(self, which):
        if which != self.first:
            self.taken.wait()
        return self.issue(which).result()


async def weights(pg, turns):
    return await turns.take(0)


async def moments(pg, turns):
    return await turns.take(1)


async def either(pg, turns, which):
    return await turns.take(which)


async def wrapper(coroutine):
    return await coroutine


async def total(pg, value=1.0):
    assert await pg.allreduce(np.array(value * (pg.rank + 1))) == value * sum(range(pg.world_size + 1))


def total_in_thread(pg, value=1.0):
    assert pg.allreduce(np.array(value * (pg.rank + 1))).result() == value * sum(range(pg.world_size + 1))


def both(*awaitables):
    return asyncio.gather(*awaitables, return_exceptions=True)


async def two_coroutines(pg, call):
    turns = Turns(pg, call)
    return await both(weights(pg, turns), moments(pg, turns))


async def one_coroutine(pg, call):
    turns = Turns(pg, call)
    return await both(either(pg, turns, 0), either(pg, turns, 1))


for name in CALLS:
    CROSSED[f"two_coroutines in {name}"] = functools.partial(two_coroutines, call=name)
    CROSSED[f"one_coroutine in {name}"] = functools.partial(one_coroutine, call=name)


@crossed
async def one_wrapper(pg):
    turns = Turns(pg)
    return await both(wrapper(weights(pg, turns)), wrapper(moments(pg, turns)))


@crossed
async def named_tasks(pg):
    turns = Turns(pg)
    return await both(*(asyncio.create_task(either(pg, turns, n), name=f"part {n}") for n in range(2)))


@crossed
async def tasks_that_began_in_step(pg):
    turns = Turns(pg)

    async def loop(which):
        await total(pg)
        return await turns.take(which)

    return await both(loop(0), loop(1))


@crossed
async def tasks_that_call_through_wait_for(pg):
    turns = Turns(pg)

    async def issue(which):
        return await turns.issue(which)

    async def guarded(which):
        if which != turns.first:
            await turns.taken.wait()
        return await asyncio.wait_for(issue(which), 30)

    return await both(guarded(0), guarded(1))


@crossed
async def tasks_that_take_a_lock(pg):
    turns, done = Turns(pg), asyncio.Event()

    async def locked(which):
        if which != turns.first:
            await done.wait()
        try:
            return await turns.issue(which)
        finally:
            done.set()

    return await both(locked(0), locked(1))


@crossed
async def the_other_coroutine_is_not_started_yet(pg):
    turns = Turns(pg)
    return await both((weights, moments)[turns.first](pg, turns))


@crossed
async def the_other_instance_is_not_started_yet(pg):
    turns = Turns(pg)
    tasks = [asyncio.create_task(either(pg, turns, n)) for n in range(1 + turns.first)]
    return await both(*tasks)


@crossed
async def background_task_and_main_task(pg):
    turns = Turns(pg)
    background = asyncio.create_task(either(pg, turns, 0))
    try:
        own = await either(pg, turns, 1)
    except MismatchError as error:
        own = error
    return [own, *await both(background)]


@right
async def tags(pg):
    for call in CALLS:
        turns = Turns(pg, call)
        got = await asyncio.gather(turns.take(0, tag="a"), turns.take(1, tag=("b", 1)))
        if call in ("split", "new_group"):
            for which, made in enumerate(got):
                async with made:
                    assert await made.allgather_object(which) == [which] * pg.world_size
            assert got[0].name != got[1].name


@right
async def a_task_faces_the_main_task_in_every_collective(pg):
    async def issue(call, **tag):
        result = await CALLS[call](pg, np.arange(60.0) + pg.rank, **tag)
        if isinstance(result, aiocomm.ProcessGroup):
            async with result:
                return await result.allgather_object(pg.rank)
        return result

    for call in CALLS:
        got = await (asyncio.create_task(issue(call)) if is_odd_one(pg) else issue(call))
        np.testing.assert_equal(got, await issue(call, tag="to compare"))


@right
async def a_task_on_the_leader_and_inline_elsewhere(pg):
    async def train():
        for step in range(20):
            await (asyncio.gather(total(pg, step)) if pg.rank == step % pg.world_size else total(pg, step))

    await train()
    await asyncio.create_task(train())


@right
async def many_tasks_in_order(pg):
    await asyncio.gather(*(total(pg, n) for n in range(100)))
    await asyncio.gather(*(asyncio.create_task(total(pg, n), name=f"{pg.rank}: {n}") for n in range(10)))


@right
async def steps_in_wait_for(pg):
    async def lead():
        await total(pg)

    for step in range(10):
        await asyncio.wait_for(lead() if is_odd_one(pg) else total(pg), 30)
        await asyncio.wait_for(total(pg, step), 30)


@right
async def a_server_task_faces_a_followers_main_task(pg):
    async def serve():
        for _ in range(5):
            works = [pg.allreduce(np.array(n * 1.0)) for n in range(4)]
            assert await asyncio.gather(*works) == [n * pg.world_size for n in range(4)]

    if is_odd_one(pg):
        await asyncio.create_task(serve())
    else:
        for n in [0, 1, 2, 3] * 5:
            assert await pg.allreduce(np.array(n * 1.0)) == n * pg.world_size


@right
async def one_rank_has_other_tasks_of_the_same_wrapper(pg):
    done = asyncio.Event()
    saving = [asyncio.create_task(wrapper(done.wait()))] if is_odd_one(pg) else []
    for step in range(10):
        await asyncio.gather(wrapper(total(pg, step)), wrapper(total(pg, -step)))
    done.set()
    await asyncio.gather(*saving)


@right
async def a_task_that_never_issues_ends_late_on_one_rank(pg):
    issued = asyncio.Event()

    async def part(n):
        if n == 1:
            work = pg.allreduce(np.array(1.0))
            issued.set()
            assert await work == pg.world_size
        elif (n == 0) == is_odd_one(pg):
            await issued.wait()
            await pg.diagnose()

    await asyncio.gather(*map(part, range(3)))


@right
async def a_task_for_each_pair_of_ranks(pg):
    pairs = [sorted({pg.rank, peer}) for peer in range(pg.world_size) if peer != pg.rank]
    groups, finished = await asyncio.gather(*map(pg.new_group, pairs)), asyncio.Barrier(len(pairs))

    async def exchange(pair):
        async with pair:
            await total(pair)
            await finished.wait()

    await asyncio.gather(*map(exchange, groups))


def in_threads(*functions):
    """Each runs in a thread of its own, and gives its result or its error."""
    outcomes = [None] * len(functions)

    def run(index):
        try:
            outcomes[index] = functions[index]()
        except MismatchError as error:
            outcomes[index] = error

    threads = [threading.Thread(target=run, args=(index,)) for index in range(len(functions))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return outcomes


def threads_of_one_function(pg, call):
    turns = Turns(pg, call, event=threading.Event)
    return in_threads(*(functools.partial(turns.take_in_thread, which) for which in range(2)))


for name in ("allreduce", "broadcast", "broadcast_object", "split", "new_group"):
    CROSSED[f"threads_of_one_function in {name}"] = functools.partial(threads_of_one_function, call=name)


@crossed
def threads_of_two_functions(pg):
    turns = Turns(pg, event=threading.Event)
    with ThreadPoolExecutor() as pool:
        job = pool.submit(turns.take_in_thread, 1) if is_odd_one(pg) else pool.submit(lambda: turns.issue(0))
        return [job.exception() or job.result().exception()]


@crossed
def jobs_of_a_pool_that_has_worked_before(pg):
    turns = Turns(pg, event=threading.Event)
    together = threading.Barrier(2)

    def job(which):
        together.wait()
        return turns.take_in_thread(which)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: together.wait(), range(2)))
        pool.submit(total_in_thread, pg).result()
        return [each.exception() for each in [pool.submit(job, which) for which in range(2)]]


@crossed
def background_thread_and_main_thread(pg):
    turns, begun = Turns(pg, event=threading.Event), threading.Event()

    def background():
        begun.set()
        return turns.take_in_thread(0)

    with ThreadPoolExecutor() as pool:
        job = pool.submit(background)
        begun.wait()
        with pytest.raises(MismatchError) as caught:
            turns.take_in_thread(1)
        return [caught.value, job.exception()]


@crossed
def handlers_of_a_blocking_group(pg):
    turns, together = Turns(pg, event=threading.Event), threading.Barrier(2)

    def handler(which):
        together.wait()
        return turns.take_in_thread(which)

    chains = [pg.broadcast_object(which).then(handler) for which in range(2)]
    return [chain.exception() for chain in chains]


@crossed
def tasks_on_a_blocking_group(pg):
    return asyncio.run(one_coroutine(pg, "allreduce"))


@right
def steps_in_to_thread(pg):
    async def train():
        for step in range(30):
            await asyncio.gather(*(asyncio.to_thread(int) for _ in range((step + pg.rank) % 4)))
            await asyncio.to_thread(total_in_thread, pg, step)

    asyncio.run(train())


@right
def jobs_that_overlap_but_keep_their_order(pg):
    turns = [threading.Event() for _ in range(21)]

    def job(n):
        turns[n].wait()
        total_in_thread(pg, n)
        turns[n + 1].set()

    with ThreadPoolExecutor(2 + pg.rank) as pool:
        turns[0].set()
        list(pool.map(job, range(20)))


@right
def a_thread_faces_the_main_thread_and_callbacks(pg):
    for step in range(10):
        if pg.rank == step % pg.world_size:
            assert in_threads(functools.partial(total_in_thread, pg, step)) == [None]
        else:
            total_in_thread(pg, step)
        pg.barrier().then(lambda _: total_in_thread(pg)).result()
        pg.admit().result()


@right
def tagged_subgroups_of_threads(pg):
    for call in ("split", "new_group"):
        turns = Turns(pg, call, event=threading.Event)
        made = {which: turns.issue(which, tag=which) for which in (turns.first, 1 - turns.first)}
        for which in range(2):
            with made[which].result() as group:
                assert group.allgather_object(which).result() == [which] * pg.world_size


def outcome_of(results):
    return [(type(each), str(each), getattr(each, "ranks", None)) for each in results or ()]


async def run_all(pg, backend):
    """Each program gets a group of its own."""

    def run_blocking(name, program):
        with blocking.init_process_group(name=name, backend=backend, **place) as group:
            return program(group)

    outcomes, place = {}, {"store": pg.store, "rank": pg.rank, "world_size": pg.world_size, "timeout": 30}
    for name, program in (CROSSED | RIGHT).items():
        try:
            if asyncio.iscoroutinefunction(program):
                async with await pg.split(0) as group:
                    outcomes[name] = outcome_of(await program(group))
            else:
                outcomes[name] = outcome_of(await asyncio.to_thread(run_blocking, name, program))
        except Exception as error:
            outcomes[name] = repr(error)
    return outcomes


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(each, id=str(each), marks=pytest.mark.xdist_group(f"crossed{each[0]}{each[1]}"))
        for each in PLACEMENTS
    ],
)
def outcomes(request):
    size, backend = request.param
    options = {"backend": backend, "timeout": 30, "use_uvloop": backend == "tcp"}
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, run_ranks(run_all, size, backend, **options)).result()


def assert_refused(outcomes):
    size = len(outcomes)
    for outcome in outcomes:
        assert outcome and isinstance(outcome, list), outcome
        for kind, text, ranks in outcome:
            assert kind is MismatchError, text
            assert ranks == ((0, 1) if size == 2 else (size - 1,)), text
            assert text.splitlines()[0].count(" at test_crossed.py:") == 2 and "tag=" in text, text


@pytest.mark.parametrize("name", CROSSED)
def test_crossed_callers_get_an_error_and_no_result(outcomes, name):
    assert_refused([each[name] for each in outcomes])


@pytest.mark.parametrize("name", RIGHT)
def test_right_programs_work(outcomes, name):
    assert [each[name] for each in outcomes] == [[]] * len(outcomes)


def test_the_error_names_both_coroutines(outcomes):
    _, text, _ = outcomes[0]["two_coroutines in broadcast"][0]
    assert "task weights() at" in text and "task moments() at" in text


@pytest.mark.parametrize("program", [two_coroutines, one_coroutine])
@pytest.mark.parametrize("size", [2, 3, 4, 7])
async def test_crossed_tasks_of_local_groups(size, program):
    async with local_groups(size) as groups:
        assert_refused(list(map(outcome_of, await on_all(groups, lambda pg: program(pg, "broadcast")))))


async def test_ranks_that_never_trade_frames_still_compare_their_tasks():
    async def follow(pg):
        await pg.allreduce(np.arange(1.0, 61.0))

    async def rank(pg):
        if pg.rank in (1, 2):
            return await both(follow(pg))
        turns = Turns(pg)
        return await both(weights(pg, turns), moments(pg, turns))

    async with local_groups(4) as groups:
        for errors in await on_all(groups, rank):
            assert {(type(error), error.ranks) for error in errors} == {(MismatchError, (0, 3))}


async def test_local_groups_may_run_different_coroutines_in_any_order():
    async def trainer(pg):
        await total(pg)

    async with local_groups(3) as (a, b, c):
        await asyncio.gather(trainer(a), total(b), trainer(c))
        await asyncio.gather(total(c), trainer(b), total(a))
        await asyncio.gather(*(total(pg, n) for pg in (c, a, b) for n in range(20)))


async def test_a_task_for_each_call_takes_linear_time():
    async def work_for(count):
        with counting_calls() as calls:
            await asyncio.gather(*(total(pg, n) for pg in groups for n in range(count)))
        return calls[0]

    async with local_groups(2) as groups:
        few = await work_for(250)
        assert await work_for(2500) < 15 * few


SCRIPT = """
import asyncio, sys, numpy as np, aiocomm
async def {0}(pg):
    print(await pg.allreduce(np.array(1)))
async def main():
    async with aiocomm.init_process_group(sys.argv[1], world_size=2, timeout=30) as pg:
        await asyncio.create_task({0}(pg))
asyncio.run(main())
"""


async def test_different_scripts_may_use_different_coroutines(tmp_path):
    async with await aiocomm.TCPStore.serve() as store, contextlib.AsyncExitStack() as stack:
        ranks = []
        for role in ("train", "serve"):
            (script := tmp_path / role / "main.py").parent.mkdir()
            script.write_text(SCRIPT.format(role))
            command = sys.executable, script, store.url
            ranks.append(await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE))
            stack.push_async_callback(ranks[-1].wait)
        assert [await rank.stdout.read() for rank in ranks] == [b"2\n"] * 2
