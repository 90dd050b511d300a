"""The programs that the fault tests run, one process for each rank. They use the public interface only."""

import asyncio
import itertools
import json
import os
import sys
import time

import numpy as np
import uvloop

import aiocomm

#: Over striped links, enough to be compressed and to go in several pieces.
SIZE = 3001 if os.environ.get("STRIPING_LOG") else 6


def say(event, **facts):
    print(json.dumps({"event": event, **facts}), flush=True)


def say_error(error):
    say("error", kind=type(error).__name__, ranks=error.ranks, text=str(error), report=error.report.to_dict())


async def cue():
    """Wait for the test, with the loop running."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(0, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(0)
    os.set_blocking(0, True)  # uvloop has switched it
    os.read(0, 1)


def values(pg, size=SIZE):
    return np.arange(size, dtype=np.float32) + pg.rank


async def check_sum(pg):
    size = pg.world_size
    assert list(await pg.allreduce(values(pg))) == [size * index + sum(range(size)) for index in range(SIZE)]


def next_batch():
    say("blocking")
    os.read(0, 1)


async def dawdle():
    await asyncio.sleep(600)


async def one_fails(pg, operation, culprit, conduct, timeout):
    """The others need `culprit`: in a collective, or one for a message and the last through that one."""
    await check_sum(pg)
    say("ready")
    await cue()
    if pg.rank == culprit:
        if conduct == "block":
            next_batch()
        elif conduct == "raise":
            raise ValueError("loss is \x1b[31mnan")
        elif conduct == "abort":
            pg.abort("out of disk")
        elif conduct == "sleep":
            say("dawdling")
            await dawdle()
        return
    first = min({0, 1} - {culprit})
    if operation == "allreduce":
        work = pg.allreduce(values(pg), timeout=timeout)
    elif operation == "tagged":
        work = pg.allreduce(values(pg), tag="loss", timeout=timeout)
    elif pg.rank == first:
        work = getattr(pg, operation)(values(pg), culprit, timeout=timeout)
    else:
        work = pg.recv(values(pg), first, timeout=timeout)
    say("issued")
    await work


async def streams(pg, timeout):
    """Large sums without end, each checked."""
    base = np.arange(200_003, dtype=np.float32)
    total = base * pg.world_size + sum(range(pg.world_size))
    for step in itertools.count():
        assert np.array_equal(
            await pg.allreduce(base + pg.rank, timeout=timeout if step > 3 else None), total
        )
        if step == 4:
            say("streaming")


async def everyone_arrives(pg, timeout):
    await check_sum(pg)
    say("ready")
    await cue()
    x = values(pg)
    calls = [lambda: pg.send(x, 1, timeout=timeout), lambda: pg.recv(x, 0), lambda: pg.recv(x)]
    await calls[pg.rank]()


async def skips_a_step(pg):
    await check_sum(pg)
    if pg.rank != 1:
        await pg.allreduce(values(pg))
    await pg.barrier()


async def disagrees(pg, odd_one):
    await check_sum(pg)
    await cue()
    work = pg.allreduce(values(pg, 7 if pg.rank == odd_one else 6))
    say("issued")
    await work


async def sends_the_wrong_shape(pg):
    await check_sum(pg)
    calls = [lambda: pg.send(values(pg, 7), 1), lambda: pg.recv(values(pg, 6), 0), pg.barrier]
    await calls[pg.rank]()


async def cancels(pg):
    await check_sum(pg)
    if pg.rank == 1:
        await cue()
        pg.allreduce(values(pg)).cancel()
        await cue()
    else:
        work = pg.recv(values(pg), 1)
        say("issued")
        await work


async def gives_up(pg):
    await check_sum(pg)
    if pg.rank == 0:
        await cue()
        try:
            await asyncio.wait_for(pg.allreduce(values(pg)), 0.3)
        except TimeoutError:
            return
    waiting = dawdle() if pg.rank == 2 else pg.allreduce(values(pg))
    say("ready")
    await waiting


async def deadlocks(pg, shape):
    x, rank, timeout = values(pg), pg.rank, None if pg.rank else 0.5
    side = await pg.new_group([1, 2]) if shape == "groups" and rank else None
    await check_sum(pg)
    say("ready")
    await cue()
    calls = {
        "receives": lambda: pg.recv(x, (rank + 1) % 3, timeout=timeout),
        "sends": lambda: pg.send(x, (rank + 1) % 3, timeout=timeout),
        "mixed": lambda: pg.recv(x, 2, timeout=timeout) if rank == 1 else pg.allreduce(x, timeout=timeout),
        "tags": lambda: pg.allreduce(x, tag=rank, timeout=timeout),
        "groups": lambda: side.barrier() if rank == 2 else pg.allreduce(x, timeout=timeout),
    }
    work = calls[shape]()
    say("issued")
    await work


async def blocks_and_returns(pg):
    await check_sum(pg)
    if pg.rank == 0:
        next_batch()
        await check_sum(pg)
    else:
        summing = asyncio.create_task(check_sum(pg))
        await cue()
        report = await pg.diagnose()
        say("diagnosed", culprits=report.culprits, text=str(report))
        await summing
    await pg.barrier()
    say("done", healthy=pg.error is None)
    await cue()


async def forks(pg):
    await check_sum(pg)
    if pg.rank == 0:
        if (child := os.fork()) == 0:
            try:
                pg.barrier()
            except RuntimeError:
                sys.exit(7)  # through `async with`, the finalizers and atexit
            os._exit(1)
        say(
            "child ended",
            status=os.waitstatus_to_exitcode((await asyncio.to_thread(os.waitpid, child, 0))[1]),
        )
        if os.fork() == 0:
            time.sleep(600)
    await check_sum(pg)
    say("ready")
    await (dawdle() if pg.rank == 0 else pg.barrier())


async def has_handlers(pg, recover):
    @pg.on_error
    async def broken_handler(error):
        raise OSError("disk full")

    @pg.on_error
    async def save(error):
        await asyncio.sleep(0.05)
        if recover:
            await pg.recover()
            await check_sum(pg)
        say("handled", ranks=error.ranks)

    await check_sum(pg)
    say("ready")
    await cue()
    say("survived", size=pg.world_size)


async def trains(pg):
    for _ in range(20):
        await check_sum(pg)
    if pg.rank == 1:
        next_batch()
    work = pg.allreduce(values(pg))
    say("issued")
    await work


async def straggles(pg):
    say("started")
    while True:
        await asyncio.sleep(0.05 if pg.rank == 1 else 0)
        await check_sum(pg)


async def ends_without_closing(options, state):
    pg = await aiocomm.init_process_group(**options)
    say("joined")
    await check_sum(pg)
    say("ready")
    await cue()
    if state == "pending":
        pg.allreduce(values(pg, 1 << 20))
        pg.recv(values(pg))
    return pg


async def main(scenario, arguments, options):
    if scenario is ends_without_closing:
        return await scenario(options, *arguments)
    try:
        async with aiocomm.init_process_group(**options) as pg:
            say("joined")
            await scenario(pg, *arguments)
    except aiocomm.CommError as error:
        say_error(error)


if __name__ == "__main__":
    loop, name, arguments, options = json.loads(sys.argv[1])
    kept_until_exit = (uvloop.run if loop == "uvloop" else asyncio.run)(
        main(globals()[name], arguments, options)
    )
