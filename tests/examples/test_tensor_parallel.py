"""The real server, with real clients that hang up. Its answers must be those of the unsplit model."""

import asyncio
import os
import re
import sys
from pathlib import Path

import pytest

aiohttp = pytest.importorskip("aiohttp")
hub = pytest.importorskip("huggingface_hub")
transformers = pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "tensor_parallel.py"
FILES = ["model.safetensors", "config.json", "tokenizer*.json", "vocab.json", "merges.txt"]
TEXTS = ["Collectives are", "The rank at fault was", "One, two, three,"]
TOKENS, TIMEOUT = 4, 10


def answers_of(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.GPT2LMHeadModel.from_pretrained(folder)
    for text in TEXTS:
        prompt = tokenizer(text, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False, pad_token_id=0)
        yield tokenizer.decode(tokens[0, -TOKENS:])


@pytest.mark.timeout(300)
async def test_clients_that_hang_up_harm_no_others_and_followers_may_idle():
    folder = hub.snapshot_download("distilbert/distilgpt2", allow_patterns=FILES)
    options = ["--model", folder, "--port", "0", "--timeout", str(TIMEOUT)]
    server = await asyncio.create_subprocess_exec(
        *[sys.executable, "-m", "aiocomm", "run", "-n", "2", EXAMPLE, *options],
        stdout=asyncio.subprocess.PIPE,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
    )

    async def line_with(pattern):
        while line := (await server.stdout.readline()).decode():
            if match := re.search(pattern, line):
                return match
        raise AssertionError(f"the server never said {pattern!r}")

    async def ask(text):
        async with http.get(url, params={"text": text, "tokens": TOKENS}) as response:
            return await response.text()

    async def hang_up(bytes_read):
        async with http.get(url, params={"text": "For ever and", "tokens": 1000}) as response:
            await response.content.readexactly(bytes_read)
            response.close()

    try:
        url = f"http://127.0.0.1:{(await line_with(r'serving on port (.*)'))[1]}/generate"
        async with aiohttp.ClientSession() as http:
            found = await asyncio.gather(*map(ask, TEXTS), *map(hang_up, (0, 1, 6)))
            for _ in range(3):
                await line_with(r"\[1\] scope \d+ has failed: rank 0")
            idling = asyncio.sleep(TIMEOUT + 1)
            expected, _ = await asyncio.gather(asyncio.to_thread(list, answers_of(folder)), idling)
            assert found[:3] == expected
            assert await ask(TEXTS[0]) == expected[0]
            assert "give text=" in await ask("")
    finally:
        server.terminate()
        await server.communicate()
    assert server.returncode in (0, 143)
