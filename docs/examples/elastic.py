"""The model of train.py, trained by ranks that may be killed at any moment. There is no checkpoint file.

    aiocomm run -n 3 --on-failure respawn elastic.py

Kill any of the processes that it lists. The others go on at once, and the replacement is let in
between two steps. A batch does not depend on who shares it, so the result is that of an undisturbed run.
"""

import argparse
import os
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
BATCH_SIZE = 192
LEARNING_RATE = 0.2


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


def initial_weights(symbols):
    rng = np.random.default_rng(0)
    weights = {
        "embedding": rng.normal(size=(symbols, EMBEDDING)),
        "hidden": rng.normal(size=(CONTEXT * EMBEDDING, HIDDEN), scale=(CONTEXT * EMBEDDING) ** -0.5),
        "hidden_bias": np.zeros(HIDDEN),
        "output": rng.normal(size=(HIDDEN, symbols), scale=0.01),
        "output_bias": np.zeros(symbols),
    }
    return {name: value.astype(np.float32) for name, value in weights.items()}


def forward(weights, contexts):
    """Each layer's input, and the log-probability of every next character."""
    inputs = weights["embedding"][contexts].reshape(len(contexts), CONTEXT * EMBEDDING)
    hidden = np.tanh(inputs @ weights["hidden"] + weights["hidden_bias"])
    logits = hidden @ weights["output"] + weights["output_bias"]
    logits -= logits.max(axis=1, keepdims=True)
    return inputs, hidden, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def loss_and_gradients(weights, windows, batch_size):
    """What `windows` contribute to the mean loss of a batch of `batch_size`, and to its gradient."""
    contexts = windows[:, :-1]
    one_hot = np.eye(len(weights["embedding"]), dtype="float32")
    targets = one_hot[windows[:, -1]]
    inputs, hidden, log_probabilities = forward(weights, contexts)
    loss = -(log_probabilities * targets).sum(keepdims=True) / batch_size

    d_logits = (np.exp(log_probabilities) - targets) / batch_size
    d_hidden = d_logits @ weights["output"].T * (1 - hidden**2)
    d_inputs = d_hidden @ weights["hidden"].T
    return loss, {
        "embedding": one_hot[contexts.ravel()].T @ d_inputs.reshape(contexts.size, EMBEDDING),
        "hidden": inputs.T @ d_hidden,
        "hidden_bias": d_hidden.sum(axis=0),
        "output": hidden.T @ d_logits,
        "output_bias": d_logits.sum(axis=0),
    }


async def take_step(pg, corpus, state, steps):
    """Changes `state` only after the allreduce has succeeded, so a failure leaves it valid."""
    step, weights, velocity = state["step"] + 1, state["weights"], state["velocity"]
    share = corpus.batch(step, BATCH_SIZE)[pg.rank :: pg.world_size]
    loss, gradients = loss_and_gradients(weights, share, BATCH_SIZE)

    await pg.allreduce([loss, gradients])

    for name, gradient in gradients.items():
        velocity[name] = MOMENTUM * velocity[name] + gradient
        weights[name] -= LEARNING_RATE * (1 - (step - 1) / steps) * velocity[name]
    state["step"] = step
    if pg.rank == 0 and (step == 1 or step % max(steps // 20, 1) == 0):
        print(f"step {step:5}/{steps}  loss {loss.item():.3f}  {pg.world_size} rank(s)", flush=True)


async def train(pg, corpus, state, steps):
    """All the recovery code is here."""
    restored = None
    while state["step"] < steps:
        try:
            if restored != pg.generation:
                state = await pg.broadcast_object(state, root=pg.membership.most_advanced)
                restored = pg.generation
            else:
                await take_step(pg, corpus, state, steps)
                await pg.admit(progress=state["step"])
        except aiocomm.CommError:
            membership = await pg.recover(progress=state["step"])
            print(f"lost {membership.lost} at step {state['step']}; this is now rank {pg.rank}", flush=True)
    return state["weights"]


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the final weights here, as .npz")
    args = parser.parse_args()
    corpus = Corpus("\n".join(topics.values()))
    weights = initial_weights(len(corpus.symbols))
    state = {"step": 0, "weights": weights, "velocity": {k: np.zeros_like(w) for k, w in weights.items()}}
    # The timeout is how long a frozen rank can hold up the rest, and how long the first join may take.
    async with aiocomm.init_process_group(timeout=30) as pg:
        print(f"process {os.getpid()} is rank {pg.rank} of generation {pg.generation}", flush=True)
        weights = await train(pg, corpus, state, args.steps)
    if pg.rank == 0 and args.save:
        np.savez(args.save, **weights)


if __name__ == "__main__":
    uvloop.run(main())
