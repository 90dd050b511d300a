"""Checks aiocomm on every GPU of this machine, in under 8 minutes, and prints a table.

    python -m benchmarks.check_gpus

It needs a CUDA build of torch and the "gpu-check" extra. The status is 1 if a check fails or cannot
run, and 2 if all pass but a speed target is missed. Each step's output is kept in a file.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

from tabulate import tabulate

import _cuda

ROOT = Path(__file__).parents[1]
CONTRACT, TORCH = "tests/cuda/test_contract.py", "tests/torch_backend/test_backend.py"
NO_JAX = "" if any(re.match("jax.cuda", each.name) for each in metadata.distributions()) else " and not jax"

#: Each step's arguments for pytest, or None for the benchmark, and the seconds that it may take.
STEPS = {
    "doctor and example": ([CONTRACT, "-k", "doctor or example"], 60),
    "GPU tests": (
        [CONTRACT, "tests/cuda/test_real_gpu.py", "-k", f"not doctor and not example{NO_JAX}"],
        190,
    ),
    "DDP and FSDP2": ([TORCH], 90),
    "benchmark": (None, 120),
}


def run(arguments, seconds, log):
    """The exit status, or None if the time ran out."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments], cwd=ROOT, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def tested(name, arguments, seconds, log, selection):
    results = log.with_suffix(".xml")
    workers = min(4, len(os.sched_getaffinity(0)))
    status = run(
        ["pytest", "-m", selection, f"-n{workers}", f"--junitxml={results}", *arguments], seconds, log
    )
    if status is None or not results.exists():
        yield (
            name,
            "FAIL",
            f"no end in {seconds} s" if status is None else f"pytest ended with status {status}",
        )
        return
    cases = list(ElementTree.parse(results).iter("testcase"))
    # A test that was skipped has shown nothing.
    bad = [
        (case.get("name"), part.tag)
        for case in cases
        for part in case
        if part.tag in ("failure", "error", "skipped")
    ]
    yield name, "FAIL" if bad or status else "ok", f"{len(cases) - len(dict(bad))} of {len(cases)} passed"
    yield from ((f"- {case}", "FAIL", outcome) for case, outcome in bad)


def measured(name, seconds, log, options=()):
    status = run(["benchmarks.gpu", "latency", "collectives", "recovery", *options], seconds, log)
    yield (
        name,
        "ok" if status == 0 else "FAIL",
        f"no end in {seconds} s" if status is None else f"status {status}",
    )
    for line in log.read_text(errors="replace").splitlines():
        if line.startswith("target "):
            what, value, limit, unit = json.loads(line.removeprefix("target "))
            yield f"- {what}", "ok" if value <= limit else "MISSED", f"{value:.2f} {unit}; at most {limit}"


def main(steps=STEPS, selection="gpu", options=()):
    machine = _cuda.describe()
    if machine.problems or not machine.devices:
        sys.exit("\n".join(map(": ".join, machine.problems)) or "this machine has no GPU to check")
    print(*machine.devices, f"CUDA {machine.runtime}, NCCL {machine.nccl}, CuPy {machine.cupy}", sep="\n")
    logs, started, rows = Path(tempfile.mkdtemp(prefix="aiocomm-check-")), time.monotonic(), []
    for number, (name, (arguments, seconds)) in enumerate(steps.items()):
        print(f"running: {name}", flush=True)
        log = logs / f"{number}.log"
        rows += (
            measured(name, seconds, log, options)
            if arguments is None
            else tested(name, arguments, seconds, log, selection)
        )
    print(f"\n{tabulate(rows, ('check', 'result', ''))}")
    print(f"\n{time.monotonic() - started:.0f} s. The output of each step is in {logs}")
    results = {result for _, result, _ in rows}
    return 1 if "FAIL" in results else 2 if "MISSED" in results else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--no-namespace",
        action="store_true",
        help="where `unshare` or `ip` is lacking: torch's store then listens on every interface",
    )
    sys.exit(main(options=["--no-namespace"] * parser.parse_args().no_namespace))
