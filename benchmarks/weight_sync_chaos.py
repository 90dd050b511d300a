"""Kills, stops and adds servers and restarts the trainer at random, and checks every bit that arrives.

    python -m benchmarks.weight_sync_chaos --faults 200 [--mbit 200]

The weights follow from a seed and a step, which are published with them, so each server computes what it
should have got. After every fault, each server that is running must get a later version. With --mbit, which
needs root, the processes are spread over hosts behind links of that rate.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import os
import random
import secrets
import signal
import sys
import time
from pathlib import Path

import numpy as np

import aiocomm

FAULTS = ("kill", "stop", "add", "restart the trainer")
_DENSE_EVERY, _HOSTS, _PATIENCE = 4, 4, 60


def weights_at(seed, step, size):
    """Everything changes at every fourth step, and 1.5% at the others."""
    rng = np.random.default_rng([seed, step // _DENSE_EVERY])
    flat = np.frombuffer(rng.bytes(2 * size), np.uint16).copy()
    for _ in range(step % _DENSE_EVERY):
        flat[rng.integers(size, size=size * 3 // 200)] += 1
    return {
        "stamp": np.array([seed, step]),
        "bias": flat[:33],
        "up": flat[33 : size // 3],
        "down": flat[size // 3 :],
    }


async def train(address, seed, size):
    rng = random.Random(seed)
    async with aiocomm.Publisher(address, timeout=2) as publisher:
        print(publisher.address, flush=True)
        for step in itertools.count(1):
            weights = weights_at(seed, step, size)
            await publisher.publish(
                rng.choice([weights, weights.items()]), wait=rng.choice([None, None, 0, 1])
            )
            await asyncio.sleep(0.02)


async def serve(address, seed, size):
    """Even seeds receive in place. Now and then it is interrupted, or spoils its own copy."""
    rng, into = random.Random(seed), None if seed % 2 else weights_at(0, 0, size)
    async with aiocomm.Subscriber(address) as subscriber:
        while True:
            await subscriber.ready()
            try:
                async with asyncio.timeout(rng.uniform(0, 0.02) if rng.random() < 0.1 else None):
                    received = await subscriber.receive(into=into)
            except TimeoutError:
                continue
            run, step = received["stamp"].tolist()
            expected = weights_at(run, step, size)
            right = subscriber.version == step and all(
                np.array_equal(received[k], x) for k, x in expected.items()
            )
            print(run, step, int(right), flush=True)
            if rng.random() < 0.1:
                received["down"][rng.randrange(len(received["down"]))] ^= 1


class Fleet:
    def __init__(self, stack, hosts, size):
        self.servers, self.counts = {}, collections.Counter()
        self._stack, self._hosts, self._size = stack, hosts, size
        self._seeds, self._token = itertools.count(1), secrets.token_hex(16)
        self._address = f"tcp://{hosts[0].ip if hosts else '127.0.0.1'}:0"
        self._trainer, self._newest = None, (0, 0)

    async def _spawn(self, role, place):
        command = [
            sys.executable,
            "-m",
            __spec__.name,
            "--role",
            role,
            self._address,
            next(self._seeds),
            self._size,
        ]
        process = await asyncio.create_subprocess_exec(
            *(self._hosts[place].command(command) if self._hosts else map(str, command)),
            stdout=asyncio.subprocess.PIPE,
            cwd=Path(__file__).parents[1],
            env={**os.environ, "AIOCOMM_TOKEN": self._token},
        )
        self._stack.push_async_callback(self.kill, process)
        return process

    async def kill(self, process):
        self.servers.pop(process, None)
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()

    async def restart_trainer(self):
        if self._trainer:
            await self.kill(self._trainer)
        self._trainer = await self._spawn("train", 0)
        self._address = (await self._trainer.stdout.readline()).decode().strip()

    async def add(self, place):
        process = await self._spawn("serve", place)
        self.servers[process] = (0, 0)
        self._stack.callback(asyncio.create_task(self._listen(process)).cancel)

    async def _listen(self, process):
        async for line in process.stdout:
            *version, right = map(int, line.split())
            if process in self.servers:
                in_order = tuple(version) > self.servers[process]
                self.counts["updates" if right and in_order else "wrong"] += 1
                self.servers[process] = tuple(version)
                self._newest = max(self._newest, tuple(version))

    async def advance(self, stopped=None):
        """Wait until every running server has a version that none has now."""
        newest, deadline = self._newest, time.monotonic() + _PATIENCE
        while any(version <= newest for process, version in self.servers.items() if process is not stopped):
            if any(process.returncode is not None for process in (self._trainer, *self.servers)):
                raise AssertionError("a process has ended by itself")
            if time.monotonic() > deadline:
                raise AssertionError(f"servers are stuck at {list(self.servers.values())}, behind {newest}")
            await asyncio.sleep(0.01)


async def run(faults, seed, servers=4, size=2_000_000, hosts=()):
    """Gives how many faults of each kind there were, and how many updates were right and wrong."""
    rng = random.Random(seed)
    async with contextlib.AsyncExitStack() as stack:
        fleet = Fleet(stack, hosts, size)
        await fleet.restart_trainer()
        for index in range(servers):
            await fleet.add(index % _HOSTS)
        await fleet.advance()
        kinds = itertools.chain.from_iterable(rng.sample(FAULTS, len(FAULTS)) for _ in itertools.count())
        for fault in itertools.islice(kinds, faults):
            await asyncio.sleep(rng.uniform(0, 0.2))
            victim = rng.choice(list(fleet.servers))
            if fault == "kill":
                await fleet.kill(victim)
            elif fault == "stop":
                victim.send_signal(signal.SIGSTOP)
                await fleet.advance(stopped=victim)
                await fleet.advance(stopped=victim)
                victim.send_signal(signal.SIGCONT)
            elif fault == "add":
                await fleet.add(rng.randrange(_HOSTS))
            else:
                await fleet.restart_trainer()
            await fleet.advance()
            fleet.counts[fault] += 1
        return fleet.counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--servers", type=int, default=6)
    parser.add_argument("--mbit", type=float)
    parser.add_argument("--role", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role:
        role, address, seed, size = args.role
        return asyncio.run({"train": train, "serve": serve}[role](address, int(seed), int(size)))
    with contextlib.ExitStack() as stack:
        hosts = ()
        if args.mbit:
            sys.path.insert(0, str(Path(__file__).parent))
            import shaped

            hosts = stack.enter_context(shaped.hosts(_HOSTS, args.mbit))
        counts = asyncio.run(run(args.faults, args.seed, args.servers, hosts=hosts))
    print(dict(counts))
    return sys.exit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
