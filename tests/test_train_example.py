import contextlib
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import namespaces
from tests.cli.command import AIOCOMM, Launch, environment

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "train.py"


def train(directory, ranks, *arguments, **variables):
    launcher = [*AIOCOMM, "run", "-n", ranks] if ranks else [sys.executable]
    variables = environment(directory, OMP_NUM_THREADS="1", **variables)
    with Launch([*launcher, EXAMPLE, *arguments], env=variables) as job:
        return job.finish()


def losses(job):
    assert (job.returncode, job.err) == (0, "")
    return [float(loss) for loss in re.findall(r"loss (\S+)", job.out)]


def weights(directory, ranks, *arguments, **variables):
    path = directory / "weights.npz"
    # No number of ranks here divides the batch, so their shares differ in size.
    losses(
        train(directory, ranks, "--steps", 40, "--batch-size", 49, "--save", path, *arguments, **variables)
    )
    with np.load(path) as saved:
        return dict(saved)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4)


def test_the_loss_falls(tmp_path):
    shown = losses(train(tmp_path, 2, "--steps", 400))
    assert len(shown) == 11
    assert shown[-1] < min(shown[:5]) and shown[-1] < shown[0] / 2


def test_several_ranks_reach_the_weights_of_one_process(tmp_path):
    alone = weights(tmp_path, None)
    assert abs(alone["output_bias"]).max() > 0.1  # It began at zero.
    for ranks in (2, 3):
        assert_same(weights(tmp_path, ranks), alone)


def test_compressed_gradients_reach_the_same_loss(tmp_path):
    def between_hosts(*arguments):
        command = [sys.executable, EXAMPLE, "--steps", 300, "--save", tmp_path / "weights.npz", *arguments]
        shared = {"MASTER_ADDR": network[0].ip, "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
        shared |= {"AIOCOMM_TOKEN": "t" * 32, "OMP_NUM_THREADS": "1"}
        with contextlib.ExitStack() as stack:
            jobs = [
                stack.enter_context(
                    Launch(host.command(command), env=environment(tmp_path, RANK=str(rank), **shared))
                )
                for rank, host in enumerate(network)
            ]
            shown, _ = [losses(job.finish()) for job in jobs]
        with np.load(tmp_path / "weights.npz") as saved:
            return shown, saved["hidden"]

    with namespaces.hosts(2) as network:
        exact, exact_weights = between_hosts()
        rounded, rounded_weights = between_hosts("--compress", "int8")
    assert rounded == pytest.approx(exact, rel=0.005)
    assert not np.array_equal(rounded_weights, exact_weights)


def test_the_gradients_are_those_of_the_loss():
    example, rng = runpy.run_path(str(EXAMPLE)), np.random.default_rng(0)
    start = {
        name: rng.normal(size=w.shape, scale=0.1) for name, w in example["initial_weights"](np, 7).items()
    }
    windows = rng.integers(7, size=(5, example["CONTEXT"] + 1))

    def evaluate(**changes):
        return example["loss_and_gradients"](np, start | changes, windows, 5)

    for name, gradient in evaluate()[1].items():
        step = rng.normal(size=gradient.shape, scale=1e-6)
        rise = evaluate(**{name: start[name] + step})[0] - evaluate(**{name: start[name] - step})[0]
        assert rise.item() == pytest.approx(2 * (gradient * step).sum(), rel=1e-4)


@pytest.mark.parametrize(
    "data",
    [
        "\ufeff".encode() + "".join(map(chr, range(0x4E00, 0x5200))).encode() + b"\r\n\x1b[2J" * 50,
        "déjà vu, ça ira\n".encode("latin-1"),
    ],
    ids=["many characters", "short and not UTF-8"],
)
def test_any_text_will_do_and_a_rank_may_have_no_share(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    job = train(tmp_path, 2, "--text", tmp_path / "text", "--steps", 20, "--batch-size", 1)
    assert np.isfinite(losses(job)).all()
    assert "sample: " in job.out and "\x1b" not in job.out
    assert ("not all UTF-8" in job.out) == (data.decode(errors="ignore").encode() != data)


@pytest.mark.parametrize(("name", "message"), [("absent", "cannot read"), ("empty", "needs at least 9")])
def test_an_unusable_text_is_explained(tmp_path, name, message):
    (tmp_path / "empty").touch()
    job = train(tmp_path, None, "--text", tmp_path / name)
    assert job.returncode == 1
    assert message in job.err and "Traceback" not in job.err
