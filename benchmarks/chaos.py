"""Kills and stops ranks at random while they train, and checks that nothing hangs, lies or leaks.

    python -m benchmarks.chaos --faults 200

Every rank checks every sum and compares its weights with the others' at every step. Dead ranks are
respawned. Any rank may be hit, the store's host included, but one witness is never killed: its
descriptors, threads and memory are measured after each fault.
"""

import argparse
import asyncio
import collections
import contextlib
import os
import random
import secrets
import socket
import statistics
import time
import zlib
from pathlib import Path

import msgspec
import numpy as np
import psutil
import uvloop
from tabulate import tabulate

import aiocomm
from aiocomm.testing import start_ranks

RANKS, WITNESS = 4, 2
LENGTHS = (1, 1000, 100_000)
#: Seconds that a step may take, that a rank gets to call recover(), and that count as a hang.
STEP_TIMEOUT, GRACE, HANG = 0.5, 1.5, 60
FAULTS = {"kill": 8, "kill two": 4, "kill a newcomer": 2, "pause": 4, "freeze": 2, "freeze and kill": 1}


class Bulletin(msgspec.Struct):
    """What the witness posts every few steps."""

    step: int
    generation: int
    address: str
    pids: list[int]


def gradient(step, rank):
    return np.arange(LENGTHS[step % len(LENGTHS)], dtype=np.float64) * (rank + 1) + step


async def take_step(pg, state, stopping):
    """Gives the ranks' process ids, and whether any of them has been told to stop."""
    step = state["step"]
    total = await pg.allreduce(gradient(step, pg.rank))
    assert np.array_equal(total, sum(gradient(step, rank) for rank in range(pg.world_size))), "a wrong sum"
    state.update(step=step + 1, weights=np.sin(state["weights"] + np.resize(total, 1000)))
    rows = await pg.allgather(np.array([zlib.crc32(state["weights"]), os.getpid(), stopping]))
    assert len(set(rows[:, 0])) == 1, "the replicas differ"
    return rows[:, 1].tolist(), rows[:, 2].any()


async def train(pg, board_port):
    witness = (pg.generation, pg.rank) == (0, WITNESS)
    state, restored = {"step": -1 if pg.generation else 0, "weights": np.zeros(1000)}, 0
    async with await aiocomm.TCPStore.connect("127.0.0.1", board_port) as board:
        stop = asyncio.ensure_future(board.wait(["stop"], timeout=float("inf")))
        while True:
            try:
                async with asyncio.timeout(STEP_TIMEOUT):
                    if restored != pg.generation:
                        state = await pg.broadcast_object(state, root=pg.membership.most_advanced)
                        restored = pg.generation
                    pids, stopping = await take_step(pg, state, stop.done())
                    if stopping:
                        stop.cancel()
                        return state["step"], state["weights"].tobytes()
                    await pg.admit(progress=state["step"])
            except (aiocomm.CommError, TimeoutError):
                await pg.recover(progress=state["step"], grace=GRACE)
                continue
            if witness and state["step"] % 8 == 0:
                bulletin = Bulletin(state["step"], pg.generation, pg.address, pids)
                await board.set("bulletin", msgspec.json.encode(bulletin))
            await asyncio.sleep(0.002)  # leaves the cores to ranks that are starting


class Supervisor:
    def __init__(self, ranks, board, address, seed):
        self.ranks, self.board, self.random = ranks, board, random.Random(seed)
        self.witness = ranks[WITNESS]
        #: The living, with the address that each was given.
        self.living = dict.fromkeys(ranks, address)
        self.bulletin = Bulletin(-1, 0, address, [])

    async def read_bulletin(self):
        await asyncio.sleep(0.01)
        for rank in self.living:
            if psutil.pid_exists(rank.pid):
                continue
            await rank.result()
            raise AssertionError(f"a rank ended by itself:\n{rank.output}")
        if await self.board.check(["bulletin"]):
            self.bulletin = msgspec.json.decode(await self.board.get("bulletin"), type=Bulletin)

    async def kill(self, rank):
        rank.kill()
        del self.living[rank]
        await rank.wait()

    async def respawn(self):
        rank = await self.ranks.start(0, join=True, init_method=self.bulletin.address)
        self.living[rank] = self.bulletin.address
        return rank

    async def make_whole(self):
        """Return once all the ranks are there and have taken steps together."""
        since = self.bulletin.step
        while self.bulletin.step <= since or set(self.bulletin.pids) != {rank.pid for rank in self.living}:
            for rank, address in list(self.living.items()):
                if address != self.bulletin.address and rank.pid not in self.bulletin.pids:
                    await self.kill(rank)  # It is looking for a store that has moved.
            while len(self.living) < RANKS:
                await self.respawn()
            await self.read_bulletin()

    async def inflict(self, fault):
        await asyncio.sleep(self.random.uniform(0, 0.01))
        first, second = self.random.sample([rank for rank in self.living if rank is not self.witness], 2)
        if fault == "pause":
            paused = self.random.choice(list(self.living))
            paused.freeze()
            await asyncio.sleep(self.random.uniform(0, 1.5 * STEP_TIMEOUT))
            paused.thaw()
        elif fault.startswith("freeze"):
            first.freeze()
            if fault == "freeze and kill":
                await asyncio.sleep(self.random.uniform(0, STEP_TIMEOUT + GRACE))
                await self.kill(second)
            while first.pid in self.bulletin.pids:
                await self.read_bulletin()
            del self.living[first]
            first.thaw()
            with contextlib.suppress(aiocomm.RendezvousError):
                await first.result()
                raise AssertionError("a rank that was left out went on")
        elif fault == "kill two":
            killing = asyncio.ensure_future(self.kill(first))
            await asyncio.sleep(self.random.uniform(0, 0.02))
            await asyncio.gather(killing, self.kill(second))
        else:
            await self.kill(first)
            if fault == "kill a newcomer":
                newcomer = await self.respawn()
                await asyncio.sleep(self.random.uniform(0.1, 0.5))
                await self.kill(newcomer)

    async def measure(self):
        """Medians, since a slow step may start a recovery at any moment, and that closes the links."""
        process, samples = psutil.Process(self.witness.pid), []
        for _ in range(5):
            await self.make_whole()
            samples.append((process.num_fds(), own_threads(process.pid), process.memory_info().rss / 2**20))
        return tuple(map(statistics.median, zip(*samples, strict=True)))


def own_threads(pid):
    """Not the kernel's workers, which come and go because libuv changes its epoll set through io_uring."""
    count = 0
    for name in Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            count += not name.read_text().startswith("iou-")
    return count


async def run(faults, seed):
    """Inflict each of `faults` in turn. Gives the last bulletin, and the witness's resources after each."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        address, token = f"tcp://127.0.0.1:{reserved.getsockname()[1]}", secrets.token_hex(16)
    async with (
        await aiocomm.TCPStore.serve(token=token) as board,
        start_ranks(train, RANKS, board.port, init_method=address, token=token, timeout=HANG) as ranks,
    ):
        supervisor, resources = Supervisor(ranks, board, address, seed), []
        async with asyncio.timeout(HANG):
            await supervisor.make_whole()
        for number, fault in enumerate(faults):
            try:
                async with asyncio.timeout(HANG):
                    await supervisor.inflict(fault)
                    resources.append(await supervisor.measure())
            except Exception as error:
                error.add_note(f"At fault {number} ({fault}), with {supervisor.bulletin}.")
                raise
        await board.set("stop", b"")
        async with asyncio.timeout(HANG):
            finals = await asyncio.gather(*(rank.result() for rank in supervisor.living))
        assert len(set(finals)) == 1, "the replicas differ"
        assert not [rank.output for rank in ranks if "monitor thread failed" in rank.output]
        return supervisor.bulletin, resources


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=200, help="at least 8 (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    faults = random.Random(args.seed).choices(list(FAULTS), list(FAULTS.values()), k=max(args.faults, 8))
    started = time.monotonic()
    last, resources = uvloop.run(run(faults, args.seed))
    print(f"{len(faults)} faults in {time.monotonic() - started:.0f} s:", dict(collections.Counter(faults)))
    print(f"{last.step} steps in {last.generation + 1} generations; every sum right, replicas identical")
    quarter = len(resources) // 4
    rows = [
        [index + 1, *map(statistics.median, zip(*resources[index * quarter :][:quarter], strict=True))]
        for index in range(4)
    ]
    print(tabulate(rows, ["quarter", "descriptors", "threads", "resident MiB"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
