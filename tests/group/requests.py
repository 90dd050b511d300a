"""Requests in scopes, of which about a tenth are cancelled or raise on some rank."""

import asyncio
import random

import numpy as np

from aiocomm import AbortedError
from aiocomm.testing import ArrayKind
from tests.helpers import sample, total


async def request(pg, number, kind, sizes):
    """Every value that it sees is checked."""
    shared, own = random.Random(number), random.Random(f"{number} {pg.rank}")
    ranks, fate, salt = pg.world_size, own.random() * pg.world_size, number % 1000
    for _ in range(own.randrange(4)):
        await asyncio.sleep(0)
    async with pg.scope(number) as scope:
        if fate < 0.1:
            asyncio.get_running_loop().call_later(own.random() / 100, asyncio.current_task().cancel)
        for step in range(4):
            operation, size = shared.randrange(4), shared.choice(sizes)
            if 0.1 < fate < 0.13 and step == number % 4:
                raise KeyError
            x = kind.array(sample(pg.rank, size) + salt)
            if operation < 2:
                assert (kind.read(await scope.allreduce(x)) == total(ranks, size) + ranks * salt).all()
            elif operation == 2:
                found = await scope.allgather_object((number, x))
                assert {each for each, _ in found} == {number}
                assert (kind.read(found[-1][1]) == sample(ranks - 1, size) + salt).all()
            else:
                before, got = (pg.rank - 1) % ranks, kind.array(np.zeros(size, "f4"))
                await asyncio.gather(scope.send(x, (pg.rank + 1) % ranks), scope.recv(got, before))
                assert (kind.read(got) == sample(before, size) + salt).all()


async def serve(pg, numbers, kind=None, sizes=(1, 8, 8, 999, 70_001, 200_001)):
    """Run them at once. Only those that a rank gave up on may fail. Gives how many that was."""
    tasks = [asyncio.create_task(request(pg, number, kind or ArrayKind(), sizes)) for number in numbers]
    found = await asyncio.gather(*tasks, return_exceptions=True)
    gave_up = await pg.allreduce(
        np.array([isinstance(x, (KeyError, asyncio.CancelledError)) for x in found]), "max"
    )
    for outcome, excused in zip(found, gave_up, strict=True):
        if outcome is not None and not (
            excused and type(outcome) in (KeyError, asyncio.CancelledError, AbortedError)
        ):
            raise outcome
    return gave_up.sum()
