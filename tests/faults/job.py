"""Ranks as separate programs that a test can pace, signal and place on hosts of their own."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.namespaces import hosts

PROGRAM = Path(__file__).with_name("ranks.py")
TOKEN = "a token for the tests"
PATIENCE = 45


class Rank:
    def __init__(self, process):
        self.process = process
        self.log = asyncio.ensure_future(process.stderr.read())

    async def hear(self, event):
        """What the rank says next, which must be `event`."""
        line = await asyncio.wait_for(self.process.stdout.readline(), PATIENCE)
        assert line, f"ended before saying {event!r}:\n{(await self.log).decode()}"
        said = json.loads(line)
        assert said["event"] == event, said
        return said

    async def blames(self):
        """The class, the culprits and the text of the error that the rank gets."""
        error = await self.hear("error")
        return error["kind"], error["ranks"], error["text"]

    def proceed(self):
        self.process.stdin.write(b"\n")

    def signal(self, number):
        os.kill(self.process.pid, number)

    async def exits(self):
        """Its status and its standard error."""
        return await asyncio.wait_for(self.process.wait(), PATIENCE), (await self.log).decode()


class Job(list):
    address = None

    async def hear(self, event):
        return [await rank.hear(event) for rank in self]

    def proceed(self):
        for rank in self:
            rank.proceed()

    def without(self, number):
        return Job(rank for index, rank in enumerate(self) if index != number)


@contextlib.asynccontextmanager
async def job(size, scenario, *arguments, network=None, env=None, loop="uvloop", **options):
    """`size` ranks that have joined and are running the function `scenario` of ranks.py."""
    ranks = Job()
    env = {**os.environ, "AIOCOMM_TOKEN": TOKEN, "OPENBLAS_NUM_THREADS": "1", **(env or {})}
    with socket.socket() as reservation, contextlib.ExitStack() as stack:
        if network is None and env.get("STRIPING_LOG"):
            network = stack.enter_context(hosts(size))
        # Bound but not listening, this keeps the port for rank 0.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        ranks.address = f"tcp://{network[0].ip if network else '127.0.0.1'}:{reservation.getsockname()[1]}"
        try:
            for number in range(size):
                joining = {"init_method": ranks.address, "rank": number, "world_size": size, "timeout": 60}
                command = [
                    sys.executable,
                    PROGRAM,
                    json.dumps([loop, scenario, arguments, joining | options]),
                ]
                process = await asyncio.create_subprocess_exec(
                    *(network[number].command(command) if network else command),
                    **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
                    env=env,
                    start_new_session=True,
                )
                ranks.append(Rank(process))
            await ranks.hear("joined")
            yield ranks
        except TimeoutError:
            status = [sys.executable, "-m", "aiocomm", "status", ranks.address]
            await asyncio.to_thread(
                subprocess.run, network[0].command(status) if network else status, env=env
            )
            raise
        finally:
            for rank in ranks:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(rank.process.pid, signal.SIGKILL)
            for rank in ranks:
                rank.process.stdin.close()
                await rank.process.stdout.read()
                print((await rank.exits())[1], file=sys.stderr)
