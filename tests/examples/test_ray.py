import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.offline import offline

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "ray_actors.py"


def test_actors_train_together_and_outlive_the_host_of_their_store():
    pytest.importorskip("ray")
    with tempfile.TemporaryDirectory() as folder:  # short, since Ray puts its sockets there
        environment = {**os.environ, "RAY_TMPDIR": folder}
        done = subprocess.run(
            offline([sys.executable, EXAMPLE]), env=environment, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr

    def weights(label):
        line = re.search(f"{label}:(.*)", done.stdout)[1]
        return np.array([text.split() for text in re.findall(r"\[(.*?)\]", line)], float)

    early, late = weights("after 10 steps"), weights("after 110 steps")
    assert len(early) == 3 and (early == early[0]).all() and not np.allclose(early, [3, -2], atol=0.1)
    assert done.stdout.count("lost ranks: (0,)") == 2
    assert "ranks left: 2 2" in done.stdout
    np.testing.assert_allclose(late, [[3, -2]] * 2, atol=0.01)
