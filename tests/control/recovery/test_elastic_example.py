import os
import signal
import sys
from pathlib import Path

import numpy as np

from tests.cli.command import AIOCOMM, Launch, environment

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "elastic.py"


def test_killing_ranks_does_not_change_the_weights(tmp_path):
    options = {"env": environment(tmp_path, OMP_NUM_THREADS="1")}
    arguments = [EXAMPLE, "--steps", 1200, "--save"]
    launcher = [*AIOCOMM, "run", "-n", 3, "--on-failure", "respawn"]
    with Launch([*launcher, *arguments, tmp_path / "disturbed.npz"], **options) as job:
        pids = dict(job.line_with("process ").split()[2:6:3][::-1] for _ in range(3))
        job.line_with("loss")
        os.kill(int(pids["0"]), signal.SIGKILL)
        job.line_with("lost (0,)")
        job.line_with("of generation")
        job.line_with("3 rank(s)")
        os.kill(int(pids["2"]), signal.SIGKILL)
        assert job.finish().returncode == 0, job.err
    with Launch([sys.executable, *arguments, tmp_path / "alone.npz"], **options) as job:
        assert job.finish().returncode == 0, job.err
    with np.load(tmp_path / "disturbed.npz") as disturbed, np.load(tmp_path / "alone.npz") as alone:
        assert abs(alone["output_bias"]).max() > 0.1  # It began at zero.
        for name in alone:
            np.testing.assert_allclose(disturbed[name], alone[name], atol=1e-3)
