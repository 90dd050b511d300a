"""Starts a benchmark's ranks under each library, confined to loopback, and collects what they report."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.offline import offline  # noqa: E402

_MARK = "RESULT "
#: Debian's Open MPI, or the one installed under this prefix, such as a conda environment.
_PREFIX = os.environ.get("OPEN_MPI_PREFIX")
_OPEN_MPI = Path(_PREFIX, "bin/mpirun") if _PREFIX else shutil.which("mpirun.openmpi")
_LIBMPI = Path(_PREFIX, "lib/libmpi.so.40") if _PREFIX else "libmpi.so.40"


def launcher(library, ranks):
    """The command that starts `ranks` Python processes for a library."""
    if library == "mpich":
        return [Path(sys.executable).with_name("mpiexec"), "-n", ranks, sys.executable]
    if library == "openmpi":
        flags = ["--allow-run-as-root", "--oversubscribe", "-x", f"MPI4PY_LIBMPI={_LIBMPI}"]
        return [_OPEN_MPI, *flags, "-n", ranks, sys.executable]
    if library == "gloo":
        torchrun = [sys.executable, "-m", "torch.distributed.run"]
        return [*torchrun, "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", 29500]
    return [sys.executable, "-m", "aiocomm", "run", "-n", ranks]


def installed(library):
    return library != "openmpi" or _OPEN_MPI is not None


def run(library, ranks, script, *args):
    """Run `script` on every rank, and return the values that they gave to `report`."""
    command = offline([*launcher(library, ranks), script, *args])
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{library} failed:\n{done.stdout}{done.stderr}")
    return reported(done.stdout)


def reported(output):
    return [json.loads(line.partition(_MARK)[2]) for line in output.splitlines() if _MARK in line]


def report(value):
    print(_MARK + json.dumps(value), flush=True)


def hardware():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(
        (line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine()
    )
    return f"{model}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}"


def size_label(nbytes):
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if nbytes >= 1 << shift:
            return f"{nbytes / (1 << shift):.3g} {unit}"
    return f"{nbytes} B"
