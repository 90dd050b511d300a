import os
import runpy
import signal
import socket
import sys
from pathlib import Path

import torch

from tests.cli.command import AIOCOMM, Launch, environment

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "elastic.py"


def test_the_transformer_is_extended_killed_preempted_and_resumed(tmp_path, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        hosts = ["--nnodes", "1:2", "--master-port", probe.getsockname()[1]]
    arguments = [EXAMPLE, "--width", 8, "--layers", 1, "--checkpoint", tmp_path / "saved.pt"]
    command = [*AIOCOMM, "run", *hosts, *arguments, "--steps", 10**6]
    options = {"env": environment(tmp_path, OMP_NUM_THREADS="1")}
    with Launch(command, **options) as first:
        pid = int(first.line_with("process ").split()[2])
        with Launch(command, **options) as second:
            first.line_with("2 rank(s)")
            os.kill(pid, signal.SIGKILL)
            assert second.line_with("1 rank(s)").startswith("[0] step")
            second.terminate()
            assert second.finish().returncode == 143, second.err
            assert first.finish().returncode == 0, first.err
    saved = torch.load(tmp_path / "saved.pt")
    assert f"left after {saved['step']} steps" in second.out
    assert saved["objects"][2]["last_epoch"] == saved["step"] >= 50

    monkeypatch.setattr(sys, "argv", [*map(str, arguments), "--steps", str(saved["step"] + 50)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    (progress,) = (line.split() for line in capsys.readouterr().out.splitlines() if "loss" in line)
    assert float(progress[3]) < 4  # It starts above 5.5.
    assert torch.load(tmp_path / "saved.pt")["step"] == saved["step"] + 50
