"""Train a small character-level language model with data-parallel SGD.

    aiocomm run -n 2 train.py
    aiocomm run -n 2 train.py --text book.txt --device cuda

Every rank holds the whole model and takes its share of each batch. One allreduce adds up the
ranks' gradients, so any number of ranks follows the path that one process would.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import uvloop

import aiocomm

CONTEXT = 8  # characters that the model sees before the one it predicts
EMBEDDING = 16
HIDDEN = 192
ALPHABET = 256  # the most frequent characters; the rest share one more symbol
MOMENTUM = 0.9


class Corpus:
    """A text as numbers, one for each character."""

    def __init__(self, text):
        points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        counts = np.bincount(points)
        common = np.argsort(-counts, kind="stable")[: min(ALPHABET, np.count_nonzero(counts))]
        table = np.full(len(counts), len(common), np.int16)
        table[common] = range(len(common))
        self.symbols = [*map(chr, common), "?"]
        self.codes = table[points]

    def batch(self, step, size):
        """Windows of CONTEXT + 1 characters. They depend on the step alone, so all ranks draw the same."""
        starts = np.random.default_rng(step).integers(len(self.codes) - CONTEXT, size=size)
        return self.codes[starts[:, None] + np.arange(CONTEXT + 1)]


def initial_weights(xp, symbols):
    rng = np.random.default_rng(0)
    weights = {
        "embedding": rng.normal(size=(symbols, EMBEDDING)),
        "hidden": rng.normal(size=(CONTEXT * EMBEDDING, HIDDEN), scale=(CONTEXT * EMBEDDING) ** -0.5),
        "hidden_bias": np.zeros(HIDDEN),
        "output": rng.normal(size=(HIDDEN, symbols), scale=0.01),
        "output_bias": np.zeros(symbols),
    }
    return {name: xp.asarray(value, dtype="float32") for name, value in weights.items()}


def forward(xp, weights, contexts):
    """Each layer's input, and the log-probability of every next character."""
    inputs = weights["embedding"][contexts].reshape(len(contexts), CONTEXT * EMBEDDING)
    hidden = xp.tanh(inputs @ weights["hidden"] + weights["hidden_bias"])
    logits = hidden @ weights["output"] + weights["output_bias"]
    logits -= logits.max(axis=1, keepdims=True)
    return inputs, hidden, logits - xp.log(xp.exp(logits).sum(axis=1, keepdims=True))


def loss_and_gradients(xp, weights, windows, batch_size):
    """What `windows` contribute to the mean loss of a batch of `batch_size`, and to its gradient."""
    contexts = windows[:, :-1]
    one_hot = xp.eye(len(weights["embedding"]), dtype="float32")
    targets = one_hot[windows[:, -1]]
    inputs, hidden, log_probabilities = forward(xp, weights, contexts)
    loss = -(log_probabilities * targets).sum(keepdims=True) / batch_size

    d_logits = (xp.exp(log_probabilities) - targets) / batch_size
    d_hidden = d_logits @ weights["output"].T * (1 - hidden**2)
    d_inputs = d_hidden @ weights["hidden"].T
    return loss, {
        "embedding": one_hot[contexts.ravel()].T @ d_inputs.reshape(contexts.size, EMBEDDING),
        "hidden": inputs.T @ d_hidden,
        "hidden_bias": d_hidden.sum(axis=0),
        "output": hidden.T @ d_logits,
        "output_bias": d_logits.sum(axis=0),
    }


async def train(pg, xp, corpus, args):
    weights = initial_weights(xp, len(corpus.symbols))
    velocity = {name: xp.zeros_like(value) for name, value in weights.items()}
    started, losses = time.monotonic(), []
    for step in range(1, args.steps + 1):
        share = xp.asarray(corpus.batch(step, args.batch_size)[pg.rank :: pg.world_size])
        loss, gradients = loss_and_gradients(xp, weights, share, args.batch_size)

        await pg.allreduce([loss, gradients], compress=args.compress)  # one fused operation, in place

        rate = args.learning_rate * (1 - (step - 1) / args.steps)
        for name, gradient in gradients.items():
            velocity[name] = MOMENTUM * velocity[name] + gradient
            weights[name] -= rate * velocity[name]

        losses.append(loss.item())
        if pg.rank == 0 and (step in (1, args.steps) or step % max(args.steps // 10, 1) == 0):
            elapsed = time.monotonic() - started
            print(f"step {step:5}/{args.steps}  loss {np.mean(losses):.3f}  {elapsed:5.1f} s", flush=True)
            losses.clear()
    return weights


def sample(weights, corpus, length=200):
    """Text that the model makes up."""
    rng = np.random.default_rng(0)
    codes = list(corpus.codes[:CONTEXT])
    for _ in range(length):
        *_, scores = forward(np, weights, np.array([codes[-CONTEXT:]]))
        codes.append(np.argmax(scores[0] + 0.6 * rng.gumbel(size=len(corpus.symbols))))
    return "".join(corpus.symbols[code] for code in codes)


def read_text(path):
    if path is None:
        return "\n".join(topics.values())  # the language reference behind help()
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    if len(text) <= CONTEXT:
        sys.exit(f"{path} has {len(text)} characters; training needs at least {CONTEXT + 1}")
    if lost := text.count("\N{REPLACEMENT CHARACTER}"):
        print(f"{path} is not all UTF-8: {lost:,} characters are lost; iconv converts it")
    return text


def array_library(device):
    if device == "cpu":
        return np
    try:
        import cupy
    except ImportError:
        sys.exit('--device cuda needs CuPy: in the checkout, run pip install ".[cuda12]" or ".[cuda13]"')
    cupy.cuda.Device(int(os.environ.get("LOCAL_RANK", 0)) % cupy.cuda.runtime.getDeviceCount()).use()
    return cupy


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's reference)")
    parser.add_argument("--device", type=str.lower, choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=3000, help="default: %(default)s")
    parser.add_argument("--batch-size", type=int, default=192, help="over all ranks (default: %(default)s)")
    parser.add_argument("--learning-rate", type=float, default=0.2, help="default: %(default)s")
    parser.add_argument(
        "--compress", type=str.lower, choices=["bfloat16", "int8"], help="round gradients between hosts"
    )
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the final weights here, as .npz")
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.learning_rate) <= 0:
        parser.error("--steps, --batch-size and --learning-rate must be positive")
    if args.save and not args.save.parent.is_dir():
        parser.error(f"--save: there is no directory {args.save.parent}")
    return args


async def main():
    args = parse_arguments()
    xp = array_library(args.device)
    corpus = Corpus(read_text(args.text))
    async with aiocomm.init_process_group() as pg:
        if pg.rank == 0:
            print(f"training on {len(corpus.codes):,} characters, {pg.world_size} rank(s), {args.device}")
        weights = await train(pg, xp, corpus, args)
    if pg.rank == 0:
        weights = {name: value if xp is np else value.get() for name, value in weights.items()}
        if args.save:
            np.savez(args.save, **weights)
        print(f"sample: {sample(weights, corpus)!r}")


if __name__ == "__main__":
    uvloop.run(main())
