"""Check this installation: versions, GPUs and NCCL, network interfaces, limits, and a self-test
on two ranks over loopback. Anything wrong comes with its fix, and makes the exit status 1."""

from __future__ import annotations

import argparse
import asyncio
import os
import platform
import resource
import socket
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Literal, NamedTuple

from tabulate import tabulate

import _cuda
import aiocomm
from aiocomm import _net as net
from aiocomm._cli import selftest
from aiocomm._control import environment
from aiocomm._errors import RendezvousError
from aiocomm._runtime import cpus, memfd, variables
from aiocomm.backends.plugins import BUILT_IN, plugin_class

_FEWEST_DESCRIPTORS = 1024
_SELF_TEST_SECONDS = 90


class CheckResult(NamedTuple):
    """One line of the report. A note is something that matters only to some jobs."""

    subject: str
    detail: str
    status: Literal["ok", "note", "FAIL"] = "ok"
    fix: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "On a cluster, run it on every host, with the environment that jobs get there."
    parser.add_argument("--no-self-test", action="store_true", help="only look: start no ranks")


def run(args: argparse.Namespace) -> int:
    gpus = _cuda.describe()
    loopback = _loopback()
    findings = [*_versions(), *_gpus(gpus), *_network(), loopback, *_limits(), *_variables()]
    if loopback.status == "ok" and not args.no_self_test:
        findings += _self_tests(with_gpu=bool(gpus.devices) and not gpus.problems)
    rows = [
        (each.status, each.subject, each.detail + (f"\nfix: {each.fix}" if each.fix else ""))
        for each in findings
    ]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
    failed = sum(each.status == "FAIL" for each in findings)
    print(f"\n{failed} of {len(findings)} checks failed." if failed else "\nNothing is wrong.")
    return 1 if failed else 0


def _versions() -> Iterator[CheckResult]:
    yield CheckResult("system", f"{platform.system()} {platform.release()} on {platform.machine()}")
    yield CheckResult("python", f"{platform.python_version()} at {sys.executable}")
    yield CheckResult("aiocomm", f"{aiocomm.__version__} at {os.path.dirname(aiocomm.__file__)}")
    for package in ("numpy", "uvloop", "msgspec", "numkong", "torch", "jax"):
        for found in list(metadata.distributions(name=package))[:1]:
            yield CheckResult(package, found.version)


def _gpus(gpus: _cuda.Description) -> Iterator[CheckResult]:
    for index, device in enumerate(gpus.devices):
        yield CheckResult(f"GPU {index}", device)
    versions = {
        "CUDA driver": gpus.driver,
        "CUDA runtime": gpus.runtime,
        "CuPy": gpus.cupy,
        "NCCL": gpus.nccl,
    }
    yield from (CheckResult(name, version) for name, version in versions.items() if version)
    yield from (CheckResult("GPU", what, "FAIL", fix) for what, fix in gpus.problems)
    if not gpus.devices and not gpus.problems:
        yield CheckResult("GPU", "none, so CUDA and NCCL are not needed")


def _network() -> Iterator[CheckResult]:
    for name, ips in net.interfaces().items():
        yield CheckResult(f"interface {name}", ", ".join(ips) or "no address")
    host = socket.gethostname()
    fix = "for several hosts, give host 0's IP address as --master-addr or MASTER_ADDR"
    try:
        addresses = asyncio.run(net.resolve(host))
    except RendezvousError:
        yield CheckResult("host name", f"{host} does not resolve", "note", fix)
        return
    finding = CheckResult("host name", f"{host} is {', '.join(addresses)}")
    yield finding._replace(status="note", fix=fix) if all(map(net.is_loopback, addresses)) else finding


def _loopback() -> CheckResult:
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            socket.create_connection(listener.getsockname(), timeout=5).close()
    except OSError as error:
        fix = "bring it up (ip link set lo up), and open it in the firewall"
        return CheckResult("loopback", f"{error}, so no self-test can run", "FAIL", fix)
    return CheckResult("loopback", "accepts connections")


def _limits() -> Iterator[CheckResult]:
    yield CheckResult("cores", f"{cpus.usable_cores()} usable of {os.cpu_count()}")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    finding = CheckResult("open files", f"{soft}, raised up to {hard} as needed")
    fix = f"raise the hard limit to {_FEWEST_DESCRIPTORS} or more: limits.conf, or docker run --ulimit nofile"
    yield finding._replace(status="FAIL", fix=fix) if hard < _FEWEST_DESCRIPTORS else finding
    obstacles, fix = memfd.find_obstacles(), "lift that restriction, for more speed"
    if obstacles.links:
        yield CheckResult("shared memory", f"{obstacles.links}, so ranks use TCP", "note", fix)
    elif obstacles.arrays:
        yield CheckResult("shared memory", f"{obstacles.arrays}, so pg.empty arrays are copied", "note", fix)
    else:
        yield CheckResult("shared memory", "memfd, which the size of /dev/shm does not limit")


def _variables() -> Iterator[CheckResult]:
    checks = (
        environment.position,
        lambda: variables.integer("MASTER_PORT", 1, 65535),
        lambda: variables.flag("AIOCOMM_JOIN"),
        net.trusted_network,
        net.chosen_interface_address,
        net.port_range,
        net.advertised,
    )
    for check in checks:
        try:
            check()
        except RendezvousError as error:
            yield CheckResult("environment", str(error), "FAIL")
    if (backend := (variables.text("AIOCOMM_BACKEND") or "auto").lower()) not in BUILT_IN:
        try:
            plugin_class(backend)
        except ValueError as error:
            yield CheckResult("environment", f"AIOCOMM_BACKEND: {error}", "FAIL")
    for name in sorted(name for name in os.environ if name.startswith("AIOCOMM_")):
        yield CheckResult("environment", f"{name} is {'set' if 'TOKEN' in name else repr(os.environ[name])}")


def _self_tests(*, with_gpu: bool) -> Iterator[CheckResult]:
    command = [sys.executable, "-m", "aiocomm", "run", "-n", "2", "-m", selftest.__name__]
    paths = [path for path in selftest.PATHS if with_gpu or path != "GPU"]
    # This tests the installation, whatever is wrong with the variables that are reported above.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AIOCOMM_")}
    try:
        done = subprocess.run(
            [*command, *paths],
            env=inherited,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SELF_TEST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        lines, errors = [], [f"no answer in {_SELF_TEST_SECONDS} s"]
    else:
        lines, errors = done.stdout.splitlines(), done.stderr.splitlines()
        errors = [line for line in errors if line.startswith("[")] or errors
    for path in paths:
        if not all(f"[{rank}] {path}: passed" in lines for rank in range(2)):
            fix = f"mend the error above, which `aiocomm run -n 2 -m {selftest.__name__}` shows in full"
            yield CheckResult("self-test", "\n".join([f"{path} failed", *errors[-3:]]), "FAIL", fix)
            return
        yield CheckResult("self-test", f"{path}: two ranks got the right results")
