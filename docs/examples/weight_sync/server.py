"""Serves a language model over HTTP, and updates its weights in place as trainer.py publishes them.

python server.py --port 8001
curl '127.0.0.1:8001/generate?text=Collectives+are'
"""

import argparse
import asyncio
import contextlib

import torch
import uvloop
from aiohttp import web
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import aiocomm

NEW_TOKENS = 8
LONGEST_UPDATE = 30


class Model:
    """Requests and updates take turns with the lock, so a request sees one version throughout."""

    def __init__(self, name):
        self.version = None
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        config = AutoConfig.from_pretrained(name)  # every weight comes from the trainer
        self._network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        self._lock = asyncio.Lock()

    async def run(self, method, *args):
        async with self._lock:
            return await asyncio.to_thread(method, *args)

    async def follow(self, subscriber):
        weights = dict(self._network.named_parameters())
        while True:
            await subscriber.ready()
            async with self._lock:
                # If the trainer dies in mid-update, requests get an error and do not wait for the next one.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(subscriber.receive(into=weights), LONGEST_UPDATE)
                self.version = subscriber.version  # None if the weights are half written

    @torch.inference_mode()
    def score(self, text):
        tokens = self._tokens(text, 2)
        return {"version": self.version, "loss": self._network(tokens, labels=tokens).loss.item()}

    @torch.inference_mode()
    def generate(self, text):
        tokens = self._tokens(text, 1)
        tokens = self._network.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=NEW_TOKENS,
            pad_token_id=self._tokenizer.eos_token_id,
        )
        return {"version": self.version, "text": self._tokenizer.decode(tokens[0])}

    def _tokens(self, text, fewest):
        if self.version is None:
            raise web.HTTPServiceUnavailable(text="waiting for weights from the trainer")
        tokens = self._tokenizer(text, return_tensors="pt").input_ids
        most = self._network.config.max_position_embeddings - NEW_TOKENS
        if not fewest <= tokens.numel() <= most:
            raise web.HTTPBadRequest(text=f"text must have {fewest} to {most} tokens, not {tokens.numel()}")
        return tokens


async def listen(model, port):
    def answer_with(method):
        async def answer(request):
            return web.json_response(await model.run(method, request.query.get("text", "")))

        return answer

    async def version(request):
        return web.json_response({"version": model.version})

    app = web.Application()
    app.router.add_get("/generate", answer_with(model.generate))
    app.router.add_get("/score", answer_with(model.score))
    app.router.add_get("/version", version)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    return "http://{}:{}".format(*runner.addresses[0])


async def main(args):
    model = Model(args.model)
    url = await listen(model, args.port)
    print("serving at", url, flush=True)
    async with aiocomm.Subscriber(args.trainer, name=url) as subscriber:
        await model.follow(subscriber)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=0, help="the HTTP port (default: a free one)")
    parser.add_argument("--trainer", default="tcp://127.0.0.1:29600", help="the trainer's --address")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    uvloop.run(main(parser.parse_args()))
