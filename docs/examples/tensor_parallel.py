"""An HTTP server whose language model is split over the ranks, and which streams its answers.

    aiocomm run -n 2 tensor_parallel.py --port 8000
    curl -N '127.0.0.1:8000/generate?text=Collectives+are&tokens=20'

Each rank holds a share of every layer's attention heads and hidden units, so each token takes two
allreduces for each layer. Rank 0 talks to the clients, and the others follow it. Every request runs in a
scope of its own: a client that hangs up ends its request on all ranks, and no other.
"""

import argparse
import asyncio
import itertools
import math
import signal

import torch
import uvloop
from aiohttp import web
from torch.nn import functional
from transformers import AutoTokenizer, GPT2LMHeadModel

import aiocomm


class Shard:
    """This rank's part of a GPT-2. The embeddings and the norms are whole on every rank."""

    def __init__(self, name, rank, world_size):
        self.model = GPT2LMHeadModel.from_pretrained(name).eval().requires_grad_(False)
        config = self.model.config
        width, self.head_width = config.n_embd, config.n_embd // config.n_head
        heads = torch.arange(width).view(config.n_head, -1).tensor_split(world_size)[rank].flatten()
        for block in self.model.transformer.h:
            units = torch.arange(block.mlp.c_fc.nf).tensor_split(world_size)[rank]
            keep_outputs(block.attn.c_attn, torch.cat([heads, heads + width, heads + 2 * width]))
            keep_outputs(block.mlp.c_fc, units)
            block.attn.c_proj.weight.data = block.attn.c_proj.weight[heads]
            block.mlp.c_proj.weight.data = block.mlp.c_proj.weight[units]

    async def generate(self, scope, prompt, count):
        """Yields the likeliest next token, `count` times."""
        body, tokens, position = self.model.transformer, torch.tensor(prompt), 0
        caches = [[] for _ in body.h]
        for _ in range(count):
            x = body.wte(tokens) + body.wpe(torch.arange(position, position + len(tokens)))
            for block, cache in zip(body.h, caches, strict=True):
                part = await asyncio.to_thread(self.attend, block, x, cache)
                x = x + await scope.allreduce(part) + block.attn.c_proj.bias
                part = await asyncio.to_thread(self.feed_forward, block, x)
                x = x + await scope.allreduce(part) + block.mlp.c_proj.bias
            position += len(tokens)
            tokens = torch.zeros(1, dtype=torch.long)
            if scope.rank == 0:
                tokens[0] = (await asyncio.to_thread(self.model.lm_head, body.ln_f(x[-1]))).argmax()
            yield (await scope.broadcast(tokens)).item()

    def attend(self, block, x, cache):
        qkv = block.ln_1(x) @ block.attn.c_attn.weight + block.attn.c_attn.bias
        query, *new = qkv.view(len(x), 3, -1, self.head_width).permute(1, 2, 0, 3)
        cache[:] = [torch.cat(pair, 1) for pair in zip(cache, new, strict=True)] if cache else new
        attended = functional.scaled_dot_product_attention(query, *cache, is_causal=len(x) > 1)
        return attended.transpose(0, 1).flatten(1) @ block.attn.c_proj.weight

    def feed_forward(self, block, x):
        hidden = block.mlp.act(block.ln_2(x) @ block.mlp.c_fc.weight + block.mlp.c_fc.bias)
        return hidden @ block.mlp.c_proj.weight


def keep_outputs(layer, columns):
    layer.weight.data, layer.bias.data = layer.weight[:, columns], layer.bias[columns]


async def lead(pg, shard, options):
    tokenizer, numbers = AutoTokenizer.from_pretrained(options.model), itertools.count()
    longest = shard.model.config.n_positions

    async def tell_followers(order):
        # Cancelling one of the group's own operations would break it, so the shield is needed.
        await asyncio.shield(pg.broadcast_object(order, tag="orders"))

    async def generate(request):
        prompt, count = tokenizer.encode(request.query.get("text", "")), request.query.get("tokens", "20")
        if not (prompt and count.isdecimal() and len(count) < 6 and len(prompt) + int(count) <= longest):
            raise web.HTTPBadRequest(text=f"give text= and tokens=, of at most {longest} tokens together\n")
        number, response = next(numbers), web.StreamResponse(headers={"Content-Type": "text/plain"})
        async with pg.scope(number) as scope:  # first, so that the followers hear of any way out
            await tell_followers((number, prompt, int(count)))
            await response.prepare(request)
            async for token in shard.generate(scope, prompt, int(count)):
                await response.write(tokenizer.decode(token).encode())
        return response

    application = web.Application()
    application.router.add_get("/generate", generate)
    runner = web.AppRunner(application, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, options.host, options.port).start()
    print(f"serving on port {runner.addresses[0][1]}", flush=True)
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    pg.on_error(lambda error: stopping.set())
    await stopping.wait()
    await runner.cleanup()
    await tell_followers(None)


async def follow(pg, shard):
    async def take_part(number, prompt, count):
        try:
            async with pg.scope(number) as scope:
                async for _ in shard.generate(scope, prompt, count):
                    pass
        except aiocomm.CommError as error:
            print(error, flush=True)

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: None)  # rank 0 says when to stop
    async with asyncio.TaskGroup() as requests:
        # An idle server is not a late one, so this wait has no deadline.
        while order := await pg.broadcast_object(tag="orders", timeout=math.inf):
            requests.create_task(take_part(*order))


async def main(options):
    async with aiocomm.init_process_group(timeout=options.timeout) as pg:
        shard = Shard(options.model, pg.rank, pg.world_size)
        await pg.barrier(timeout=600)
        await (follow(pg, shard) if pg.rank else lead(pg, shard, options))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the hub or in a folder")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--timeout", type=float, default=60, help="seconds that one rank waits for another")
    uvloop.run(main(parser.parse_args()))
