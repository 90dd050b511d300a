"""Teaches a language model one sentence under FSDP2, and streams its weights to every server.py at each step.

aiocomm run -n 2 trainer.py
"""

import argparse
import contextlib
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import aiocomm.blocking
import aiocomm.torch


def full_weights(model):
    """Gathers one tensor at a time, so no rank needs room for them all. Every rank must run it."""
    for name, shard in model.named_parameters():
        yield name, shard.detach().bfloat16().full_tensor()


def main(args):
    dist.init_process_group("aiocomm")
    model = AutoModelForCausalLM.from_pretrained(args.model).eval()  # no dropout, like the servers
    tokens = AutoTokenizer.from_pretrained(args.model)(args.text, return_tensors="pt").input_ids
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.SGD(model.parameters(), lr=args.learning_rate)

    with (
        aiocomm.blocking.Publisher(args.address)
        if dist.get_rank() == 0
        else contextlib.nullcontext() as publisher
    ):
        if publisher:
            print("waiting for servers at", publisher.address, flush=True)
            publisher.wait_for_subscribers(args.servers).result()
        for _ in range(args.steps):
            started = time.perf_counter()
            if publisher:
                reached = publisher.publish(full_weights(model)).result()
                pushed = f"pushed in {time.perf_counter() - started:.3f} s to {reached}"
            else:
                for _ in full_weights(model):
                    pass
            loss = model(tokens, labels=tokens).loss
            if publisher:
                print(f"version {publisher.version} has loss {loss.item():.6f}, {pushed}", flush=True)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    dist.destroy_process_group()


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
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the hub, or its folder")
    main(parser.parse_args())
