"""Teaches a language model one sentence, and pushes its weights to every server.py at each step."""

import argparse
import asyncio
import time

import torch
import uvloop
from transformers import AutoModelForCausalLM, AutoTokenizer

import aiocomm


async def main(args):
    model = AutoModelForCausalLM.from_pretrained(args.model).eval()  # no dropout, like the servers
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text, return_tensors="pt").input_ids
    optimizer = torch.optim.SGD(model.parameters(), lr=args.learning_rate)

    def learn():
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    async with aiocomm.Publisher(args.address) as publisher:
        print("waiting for servers at", publisher.address, flush=True)
        await publisher.wait_for_subscribers(args.servers)
        for version in range(args.steps):
            started = time.perf_counter()
            reached = await publisher.publish((version, model.state_dict()))
            pushed = f"pushed in {time.perf_counter() - started:.3f} s to {reached}"
            # In a thread, so that the loop can let in a restarted server meanwhile.
            loss = await asyncio.to_thread(learn)
            print(f"version {version} has loss {loss:.6f}, {pushed}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--address", default="tcp://127.0.0.1:29600", help="where the servers find it")
    parser.add_argument("--servers", type=int, default=2, help="how many to wait for before the first step")
    parser.add_argument("--steps", type=int, default=100, help="how many versions to push")
    parser.add_argument(
        "--text", default="Collectives are just futures that you await.", help="what to learn"
    )
    parser.add_argument("--learning-rate", type=float, default=2e-4, help="for plain SGD")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    uvloop.run(main(parser.parse_args()))
