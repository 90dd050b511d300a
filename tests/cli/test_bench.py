import json
import subprocess
import sys

import numpy as np
import pytest

from aiocomm._cli.bench import sweep

AIOCOMM = [sys.executable, "-m", "aiocomm"]
QUICK = ["-b", "8", "-e", " 1KiB", "-f", "128", "--seconds", "0.002"]


def run(*words):
    return subprocess.run([*AIOCOMM, *words], capture_output=True, text=True)


def test_every_operation_is_timed_and_checked():
    done = run("bench", "-n", "3", "--op", "ALL", "--device", "shared", "--json", *QUICK)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert {row["op"] for row in report["results"]} == set(sweep.BUS_FACTORS)
    assert {row["wrong"] for row in report["results"]} == {0}
    row = report["results"][1]
    assert (report["world_size"], row["op"], row["size"], row["count"]) == (3, "allreduce", 1024, 256)
    assert row["algbw"] == pytest.approx(1024 / row["time_us"] / 1e3)
    assert row["busbw"] == pytest.approx(row["algbw"] * 4 / 3)


def test_under_a_launcher_one_rank_prints_the_table():
    done = run("run", "-n", "2", "-m", "aiocomm", "bench", "--dtype", "bfloat16", *QUICK)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (done.stdout.count("busbw (GB/s)"), done.stdout.count("bfloat16")) == (1, 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [(["-b", "1X"], "64K"), (["-b", "2M", "-e", "1M"], "swap"), (["--backend", "gloo"], "no backend")],
)
def test_bad_options(words, message):
    done = run("bench", *words)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr


def test_wrong_elements_are_counted():
    case = sweep.make_case("allreduce", 400, np.dtype("f4"), 0, 2)
    result = case.expected.copy()
    result[[3, 50]] += 1
    assert sweep.count_wrong(case, result, np.asarray) == 2
