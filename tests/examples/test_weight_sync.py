"""The real trainer, model and servers. A mixture of two versions would give the loss of neither."""

import asyncio
import contextlib
import os
import re
import signal
import sys
from pathlib import Path

import pytest

aiohttp = pytest.importorskip("aiohttp")
hub = pytest.importorskip("huggingface_hub")

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "weight_sync"
TEXT = "Collectives are just futures."
FILES = ["model.safetensors", "config.json", "tokenizer*.json", "vocab.json", "merges.txt"]


class Program:
    @classmethod
    async def start(cls, stack, script, *args, launcher=()):
        self = cls()
        self.ending = signal.SIGTERM if launcher else signal.SIGKILL
        self.process = await asyncio.create_subprocess_exec(
            *map(str, [sys.executable, *launcher, EXAMPLE / script, *args]),
            stdout=asyncio.subprocess.PIPE,
            env={**os.environ, "OMP_NUM_THREADS": "1", "AIOCOMM_TOKEN": "secret"},
        )
        stack.push_async_callback(self.kill)
        return self

    async def line(self, pattern):
        line = (await self.process.stdout.readline()).decode()
        match = re.search(pattern, line)
        assert match, f"unexpected output: {line!r}"
        return match.groups()

    async def kill(self):
        if self.process.returncode is None:
            self.process.send_signal(self.ending)
        await self.process.communicate()


@pytest.mark.timeout(300)
async def test_servers_answer_with_whole_versions_while_one_is_killed_and_restarted(unused_tcp_port):
    model = hub.snapshot_download("distilbert/distilgpt2", allow_patterns=FILES)
    address = f"tcp://127.0.0.1:{unused_tcp_port}"
    losses, answers = {}, []

    async def ask(url):
        while True:
            async with http.get(f"{url}/score", params={"text": TEXT}) as response:
                if response.status != 503 or versions(url):  # unavailable only until its first weights
                    response.raise_for_status()
                    answers.append({"url": url, **await response.json()})
            await asyncio.sleep(0.3)  # leaves the cores to a server that is starting

    def versions(url):
        return [answer["version"] for answer in answers if answer["url"] == url]

    async def step():
        loss, reached = await trainer.line(rf"version {len(losses) + 1} has loss (\S+), .* to (.*)")
        losses[len(losses) + 1] = float(loss)
        return reached

    async def start_server():
        return await Program.start(stack, "server.py", "--model", model, "--trainer", address)

    async with contextlib.AsyncExitStack() as stack:
        http = await stack.enter_async_context(aiohttp.ClientSession())
        servers = [await start_server(), await start_server()]
        options = ["--model", model, "--address", address, "--text", TEXT, "--steps", 1000]
        trainer = await Program.start(
            stack, "trainer.py", *options, launcher=["-m", "aiocomm", "run", "-n", 2]
        )
        (steady,), (doomed,) = [await server.line(r"serving at (\S+)") for server in servers]
        await trainer.line("waiting for servers")
        clients = await stack.enter_async_context(asyncio.TaskGroup())
        asking = [clients.create_task(ask(url)) for url in (steady, doomed)]
        while len(set(versions(doomed))) < 2:
            assert await step() == str(sorted([steady, doomed]))

        asking.pop().cancel()
        await servers[1].kill()
        starting = clients.create_task((await start_server()).line(r"serving at (\S+)"))
        while not starting.done():
            assert steady in await step()
        (restarted,) = starting.result()
        asking.append(clients.create_task(ask(restarted)))
        while not versions(restarted):
            assert steady in await step()

        async with http.get(f"{restarted}/generate", params={"text": "Collectives are"}) as response:
            assert re.fullmatch(r"Collectives are.+", (await response.json())["text"], re.DOTALL)
        for task in asking:
            task.cancel()
        while len(losses) < max(answer["version"] for answer in answers):
            await step()

    assert losses[1] - losses[2] > 0.01  # so the comparison below can tell versions apart
    for answer in answers:
        assert answer["loss"] == pytest.approx(losses[answer["version"]], abs=1e-4)
    assert versions(steady) == sorted(versions(steady))
    assert min(versions(restarted)) >= max(versions(doomed))
    assert max(versions(steady)) > max(versions(doomed))
