"""Train a small transformer on ranks that may be killed, preempted or added at any moment.

    aiocomm run -n 2 --nnodes 1:4 --on-failure respawn elastic.py [--device cuda]

While it runs:

- Kill any of the processes that it lists. The others go on at once, and a replacement joins them.
- Run the same command in another terminal, as if on another host. Two more ranks join.
- Send SIGTERM to a process or a launcher. Its ranks finish their step and leave.

A batch does not depend on who shares it, so the result is that of an undisturbed run. With --checkpoint,
the last rank to leave saves, and the next run goes on from there.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

import aiocomm.torch

CONTEXT = 32  # bytes that the model sees
BATCH_SIZE = 24


class Transformer(nn.Module):
    """Predicts each next byte of a text."""

    def __init__(self, width, layers):
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width) * 0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        self.embedding.weight = self.head.weight
        self.register_buffer(
            "mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT), persistent=False
        )

    def forward(self, text):
        x = self.embedding(text) + self.positions
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(self.norm(x))


def batch(corpus, step):
    """Windows of CONTEXT + 1 bytes. They depend on the step alone, so all ranks draw the same."""
    starts = torch.randint(
        len(corpus) - CONTEXT, (BATCH_SIZE, 1), generator=torch.Generator().manual_seed(step)
    )
    return corpus[starts + torch.arange(CONTEXT + 1)].long()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=3000, help="default: %(default)s")
    parser.add_argument("--width", type=int, default=64, help="a multiple of 4 (default: %(default)s)")
    parser.add_argument("--layers", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own help topics")
    parser.add_argument("--checkpoint", type=Path, metavar="FILE", help="resume from here, and save here")
    return parser.parse_args()


def main():
    args = parse_arguments()
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    corpus = torch.frombuffer(bytearray(text), dtype=torch.uint8)

    torch.manual_seed(0)
    model = Transformer(args.width, args.layers).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    # The timeout is how long a frozen rank can hold up the rest, and how long joining may take.
    with aiocomm.torch.Elastic(model, optimizer, scheduler, timeout=60) as job:
        print(f"process {os.getpid()} is rank {job.rank} of {job.world_size}")
        if args.checkpoint and args.checkpoint.exists():
            job.load_state_dict(torch.load(args.checkpoint, map_location="cpu"))
        for step in job.steps(args.steps):
            windows = batch(corpus, step)[job.share(BATCH_SIZE)].to(args.device)
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
            loss.backward()
            if job.sync(loss):
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                if job.rank == 0 and step % 50 == 0:
                    print(f"step {step:5}/{args.steps}  loss {loss.item():.3f}  {job.world_size} rank(s)")
        print(f"{'left' if job.stopped else 'finished'} after {job.step} steps")
        if job.should_save and args.checkpoint:
            # A kill in mid-write must not destroy the earlier checkpoint.
            torch.save(job.state_dict(), draft := args.checkpoint.with_suffix(f".{os.getpid()}"))
            draft.replace(args.checkpoint)


if __name__ == "__main__":
    main()
