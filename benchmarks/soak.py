"""A seeded random soak of the engine, in real processes.

Each seed runs these at once: untagged collectives, tagged ones, streams of messages whose receives are
cancelled, and scopes, some of which fail. Meanwhile the loop is blocked at random. Every value is checked,
and so is that no array changes once its work is done. A seed fixes the calls, but not the timing.

    python benchmarks/soak.py --seeds 50 --ranks 3 --backend tcp
"""

import argparse
import asyncio
import random
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np

import aiocomm
from aiocomm.testing import run_ranks

COLLECTIVES = (
    *["allreduce"] * 4,
    *["reduce", "broadcast", "allgather", "gather", "scatter", "reduce_scatter", "alltoall", "barrier"],
    *["allgatherv", "alltoallv", "broadcast_object", "allgather_object"],
)
FAULTS = {
    None: (),
    "raise": (aiocomm.AbortedError, ZeroDivisionError),
    "leave early": aiocomm.AbortedError,
    "cancel the task": (aiocomm.AbortedError, TimeoutError),
    "cancel the work": (aiocomm.AbortedError, asyncio.CancelledError),
    "time out": aiocomm.CommTimeoutError,
    "mismatch": aiocomm.MismatchError,
}
POISON = -7


@dataclass
class Call:
    """What all ranks agree on about one operation."""

    name: str
    length: int
    dtype: str
    root: int
    memory: str
    salt: int

    @classmethod
    def draw(cls, plan, names, world_size):
        length = plan.randrange(plan.choice([4, 100, 100, 5_000, 40_000, 300_000]))
        dtype = plan.choice(["float32", "float64", "int32", "int64"])
        memory = plan.choice(["plain", "plain", "shared", "strided"])
        return cls(
            plan.choice(names), length, dtype, plan.randrange(world_size), memory, plan.randrange(9973)
        )

    def values(self, rank, block=0, extra=0):
        """Small whole numbers, whose sums are exact in every dtype."""
        start = self.salt + 101 * rank + 13 * block
        return (np.arange(start, start + self.length + extra) % 9973).astype(self.dtype)

    def object(self, rank):
        return {"from": rank, "salt": self.salt, "values": self.values(rank)}


def check(got, wanted, call):
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys(), call
        check([got[key] for key in wanted], list(wanted.values()), call)
    elif isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            check(*pair, call)
    else:
        assert np.array_equal(got, wanted), f"{call} gave {got}, and not {wanted}"


class Soak:
    """One rank's part in one seed. A `plan` gives the same numbers on every rank, and `luck` does not."""

    def __init__(self, pg, seed):
        self.pg, self.seed = pg, seed
        self.luck = random.Random(f"{seed} rank {pg.rank}")
        self.counts = Counter()
        self.poisoned = []

    def plan(self, *name):
        return random.Random(f"{self.seed} {name}")

    def block(self):
        """Keep the loop from running, for long enough that the progress thread may take over."""
        seconds = self.luck.uniform(0, 0.004)
        if self.luck.random() < 0.5:
            time.sleep(seconds)
        else:
            until, matrix = time.monotonic() + seconds, np.ones((150, 150))
            while time.monotonic() < until:
                matrix @ matrix
        self.counts["blocks"] += 1

    async def dawdle(self):
        if (roll := self.luck.random()) < 0.15:
            self.block()
        elif roll < 0.4:
            await asyncio.sleep(self.luck.choice([0, 0.001, 0.003]))

    def array(self, call, values):
        if call.memory == "shared":
            array = self.pg.empty(values.shape, values.dtype)
        elif call.memory == "strided":
            array = np.empty((*values.shape, 2), values.dtype)[..., 0]
        else:
            array = np.empty_like(values)
        array[...] = values
        return array

    def poison(self, array):
        """A late read of it now gives a peer wrong values, and a late write shows at the end."""
        array[...] = POISON
        self.poisoned.append(array)

    def start(self, group, call, **options):
        """Issue `call`. Gives its work, the array that it uses, and the result that it must have."""
        me, ranks, root, name = group.rank, range(group.world_size), call.root, call.name
        each = [call.values(rank) for rank in ranks]
        if name in ("scatter", "reduce_scatter", "alltoall", "alltoallv"):
            x = self.array(call, np.stack([call.values(me, block) for block in ranks]))
            mine = [call.values(rank, me) for rank in ranks]
        else:
            x = self.array(call, call.values(me, extra=me if name == "allgatherv" else 0))
        match name:
            case "allreduce":
                return group.allreduce(x, **options), x, sum(each)
            case "reduce":
                return group.reduce(x, root, **options), x, sum(each) if me == root else each[me]
            case "broadcast":
                return group.broadcast(x, root, **options), x, each[root]
            case "allgather":
                return group.allgather(x, **options), x, each
            case "gather":
                return group.gather(x, root, **options), x, each if me == root else None
            case "scatter":
                return group.scatter(np.empty_like(each[0]), x, root, **options), x, mine[root]
            case "reduce_scatter":
                return group.reduce_scatter(x, **options), x, [sum(mine)]
            case "alltoall":
                return group.alltoall(x, **options), x, mine
            case "barrier":
                return group.barrier(**options), x, None
            case "allgatherv":
                return group.allgatherv(x, **options), x, [call.values(rank, extra=rank) for rank in ranks]
            case "alltoallv":
                blocks = [x[rank, rank:] for rank in ranks]
                return group.alltoallv(blocks, **options), x, [block[me:] for block in mine]
            case "broadcast_object":
                return group.broadcast_object(call.object(me), root, **options), x, call.object(root)
            case "allgather_object":
                return group.allgather_object(call.object(me), **options), x, [*map(call.object, ranks)]

    async def collective(self, group, call, cancel=False, **options):
        work, x, wanted = self.start(group, call, **options)
        try:
            await self.dawdle()
            if cancel:
                work.cancel()
            check(await work, wanted, call)
            self.counts["collectives"] += 1
        finally:
            if work.done():
                self.poison(x)

    async def collectives(self, tag):
        plan = self.plan("collectives", tag)
        for _ in range(plan.randrange(3, 8)):
            await self.collective(self.pg, Call.draw(plan, COLLECTIVES, self.pg.world_size), tag=tag)

    async def send(self, group, calls, dst, tag):
        """All at once, so that they queue."""
        sends = []
        for call in calls:
            if call.name == "object":
                sends.append((group.send_object(call.object(group.rank), dst, tag=tag), np.empty(0)))
            else:
                x = self.array(call, call.values(group.rank))
                sends.append((group.send(x, dst, tag=tag), x))
            await self.dawdle()
        for work, x in sends:
            await work
            self.poison(x)

    async def receive(self, group, calls, src, tag):
        for call in calls:
            while not await self.try_to_receive(group, call, src, tag):
                self.counts["cancelled receives"] += 1
            self.counts["messages"] += 1

    async def try_to_receive(self, group, call, src, tag):
        x = self.array(call, np.zeros(call.length, call.dtype))
        # Once all peers have left, a receive from anyone waits only 2 ms for this rank's own send.
        source = src if src == group.rank else self.luck.choice([src, None])
        work = group.recv_object(source, tag=tag) if call.name == "object" else group.recv(x, source, tag=tag)
        await self.dawdle()
        how, patience = (
            self.luck.choice(["wait", "cancel", "timeout", "wait_for"]),
            self.luck.uniform(0, 0.002),
        )
        if how == "cancel" and work.cancel():
            self.poison(x)
            return False
        try:
            async with asyncio.timeout(patience if how == "timeout" else None) as deadline:
                got = await (asyncio.wait_for(work, patience) if how == "wait_for" else work)
        except TimeoutError as error:
            if isinstance(error, aiocomm.CommError) or not (how == "wait_for" or deadline.expired()):
                raise
            self.poison(x)
            return False
        check(got, call.object(src) if call.name == "object" else call.values(src), call)
        assert work.source == src, call
        self.poison(x)
        return True

    async def messages(self, group, plan, tag):
        """Every rank sends to the one a certain distance away, which may be itself."""
        size, distance = group.world_size, plan.randrange(group.world_size)
        calls = [Call.draw(plan, ["array", "object"], size) for _ in range(plan.randrange(1, 5))]
        sending = asyncio.create_task(self.send(group, calls, (group.rank + distance) % size, tag))
        try:
            await self.receive(group, calls, (group.rank - distance) % size, tag)
            await sending
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    async def request(self, plan, tag):
        size = self.pg.world_size
        steps = plan.randrange(1, 5)
        fault, culprit, when = (
            plan.choice([*FAULTS, *[None] * 5]),
            plan.randrange(size),
            plan.randrange(steps),
        )
        own_fault = fault if culprit == self.pg.rank else None
        plan = random.Random(plan.random())  # a failed request draws fewer numbers on some ranks
        try:
            async with asyncio.timeout(None) as deadline, self.pg.scope(tag) as scope:
                for step in range(steps):
                    now = own_fault if step == when else None
                    call = Call.draw(plan, COLLECTIVES, size)
                    if now == "raise":
                        raise ZeroDivisionError
                    if now == "leave early":
                        break
                    if now == "mismatch":
                        await scope.allreduce(np.zeros(3, np.int8))
                    if now == "cancel the task":
                        deadline.reschedule(asyncio.get_running_loop().time() + self.luck.uniform(0, 0.01))
                    timeout = self.luck.uniform(0.0001, 0.005) if now == "time out" else None
                    await self.collective(scope, call, now == "cancel the work", timeout=timeout)
                    if plan.random() < 0.3:
                        await self.messages(scope, plan, step)
        except FAULTS[fault] as error:
            if asyncio.current_task().cancelling():
                raise
            if isinstance(error, aiocomm.AbortedError):
                assert culprit in error.ranks, (fault, culprit, error)
            self.counts["failed scopes"] += 1
        else:
            assert fault not in ("raise", "mismatch"), f"a scope passed in spite of its {fault}"
            self.counts["scopes"] += 1

    async def requests(self, tag):
        """They have one tag, so they match by their order."""
        plan = self.plan("requests", tag)
        for _ in range(plan.randrange(1, 5)):
            await self.dawdle()
            await self.request(plan, tag)

    async def keep_blocking(self):
        while True:
            await asyncio.sleep(self.luck.uniform(0, 0.02))
            self.block()


async def soak(pg, seed):
    """Run one seed on this rank. Gives counts of what was checked, and raises if anything is wrong."""
    run = Soak(pg, seed)
    async with asyncio.TaskGroup() as tasks:
        blocker = tasks.create_task(run.keep_blocking())
        jobs = [run.collectives(("collectives", seed, n)) for n in range(2)]
        jobs += [run.messages(pg, run.plan("messages", n), ("messages", seed, n)) for n in range(3)]
        jobs += [run.requests(n) for n in range(4)]
        run.luck.shuffle(jobs)
        started = [tasks.create_task(job) for job in jobs]
        await run.collectives(None)
        await asyncio.wait(started)
        blocker.cancel()
    await pg.barrier()
    assert pg.error is None, pg.error
    assert all((array == POISON).all() for array in run.poisoned), "an array changed after its work was done"
    return run.counts


async def soak_each(pg, seeds):
    counts = Counter()
    for seed in seeds:
        try:
            counts += await soak(pg, seed)
        except ExceptionGroup as errors:  # `run_ranks` prefers a rank's own error to its peers' echoes
            error = min(errors.exceptions, key=lambda error: isinstance(error, aiocomm.CommError))
            error.add_note(f"The seed was {seed}.")
            raise error from None
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=50, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--backend", choices=["auto", "tcp"], default="auto", help="auto is shared memory")
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.seeds)
    counts = asyncio.run(run_ranks(soak_each, args.ranks, seeds, backend=args.backend, timeout=20))
    totals = ", ".join(f"{count} {name}" for name, count in sorted(sum(counts, Counter()).items()))
    print(f"{args.seeds} seeds passed on {args.ranks} ranks ({args.backend}). Over all ranks: {totals}")


if __name__ == "__main__":
    main()
