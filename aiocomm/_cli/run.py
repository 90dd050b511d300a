"""Start a script as several ranks, and look after them until all have ended.

Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and
its output appears with its rank in front. The exit status is that of the first failure."""

from __future__ import annotations

import argparse
import functools
import math
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any, Literal

from aiocomm._cli.arguments import whole_number
from aiocomm._cli.launch import supervisor
from aiocomm._cli.launch.rendezvous import HostRange, LaunchOptions
from aiocomm._control.bootstrap import slurm
from aiocomm._net import Address, bare_host, parse_address
from aiocomm._runtime import cpus, variables

_EXAMPLES = """\
examples:
  aiocomm run -n 4 train.py --steps 100
  aiocomm run -n 4 --on-failure respawn -m package.module
  AIOCOMM_TOKEN=SECRET aiocomm run -n 8 --nnodes 2 --node-rank 0 --master-addr node0 train.py
  AIOCOMM_TOKEN=SECRET aiocomm run -n 8 --nnodes 2:16 --master-addr node0 train.py

Options go before the script. As in torchrun, their names may be written with underscores,
and PET_NNODES and the like give the defaults of those that describe the hosts."""

_DEFAULT_PORT = 29500
_DEFAULT_ENDPOINT_PORT = 29400
_MOST_LOCAL_RANKS = 4096
#: As for torchrun, PET_NNODES and so on give their defaults. That is how Kubeflow describes a job.
_FROM_VARIABLES = (
    "nnodes",
    "nproc_per_node",
    "node_rank",
    "master_addr",
    "master_port",
    "rdzv_endpoint",
    "rdzv_id",
    "rdzv_backend",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [-m] SCRIPT [ARGS ...]"
    parser.epilog = _EXAMPLES
    readers: dict[str, Callable[[str], object]] = {}
    parser.set_defaults(refuse=parser.error, readers=readers)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="what ranks run")

    def option(section: argparse._ActionsContainer, *names: str, help: str, **details: Any) -> None:
        action = section.add_argument(*names, help=help, **details)
        if action.dest in _FROM_VARIABLES:
            readers[action.dest] = details["type"]
        if "-" in names[-1][2:]:
            section.add_argument(f"--{action.dest}", help=argparse.SUPPRESS, **details)

    ranks = parser.add_argument_group("ranks")
    option(
        ranks,
        "-n",
        "--nproc-per-node",
        type=_local_size,
        metavar="N",
        help="ranks on this host, or cpu, gpu or auto for one on each (default: 1)",
    )
    kind = ranks.add_mutually_exclusive_group()
    option(kind, "-m", "--module", action="store_true", help="SCRIPT is a module, as for python -m")
    option(kind, "--no-python", action="store_true", help="SCRIPT is a program to run by itself")

    failures = parser.add_argument_group("failures")
    option(
        failures,
        "--on-failure",
        type=_word,
        choices=["stop", "continue", "respawn"],
        help="end the job, let the survivors go on, or also restart the failed rank "
        "(default: stop, or continue with --nnodes MIN:MAX)",
    )
    option(
        failures,
        "--max-restarts",
        type=whole_number(0),
        metavar="N",
        help="the most ranks that respawn restarts on this host (default: 3)",
    )
    option(
        failures,
        "--grace",
        type=_seconds,
        default=3.0,
        metavar="SECONDS",
        help="time for survivors to end by themselves before SIGTERM (default: 3)",
    )
    option(
        failures,
        "--shutdown-timeout",
        type=_seconds,
        default=10.0,
        metavar="SECONDS",
        help="time from SIGTERM or Ctrl-C to SIGKILL (default: 10)",
    )

    hosts = parser.add_argument_group("several hosts")
    option(
        hosts,
        "--nnodes",
        type=_host_range,
        metavar="N|MIN:MAX",
        help="number of hosts, or how many start the job and how many it may grow to (default: 1)",
    )
    option(
        hosts,
        "--node-rank",
        type=whole_number(0),
        metavar="I",
        help="this host's number, 0 where the store is (default: by arrival)",
    )
    option(hosts, "--master-addr", type=bare_host, metavar="HOST", help="host 0 (default: 127.0.0.1)")
    option(
        hosts,
        "--master-port",
        type=whole_number(0, 65535),
        metavar="PORT",
        help=f"the store's port (default: a free one, or {_DEFAULT_PORT} with several hosts)",
    )
    option(
        hosts,
        "--rdzv-endpoint",
        type=_endpoint,
        metavar="HOST[:PORT]",
        help=f"both of those at once (default port: {_DEFAULT_ENDPOINT_PORT})",
    )
    option(
        hosts,
        "--rdzv-id",
        type=str.strip,
        metavar="NAME",
        help="hosts with different names do not meet",
    )
    option(
        hosts,
        "--timeout",
        type=_seconds,
        default=600.0,
        metavar="SECONDS",
        help="time to wait for the other hosts, at the start and the end (default: 600)",
    )
    option(hosts, "--rdzv-backend", type=_backend, metavar="{static,c10d}", help="as in torchrun; no effect")
    option(hosts, "--standalone", action="store_true", help="one host on a free port, whatever else is given")


def run(args: argparse.Namespace) -> int:
    try:
        options = _launch_options(args)
    except ValueError as error:
        args.refuse(str(error))
    return supervisor.guarded(functools.partial(supervisor.supervise, options))


def _launch_options(args: argparse.Namespace) -> LaunchOptions:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise ValueError("name the script to run, as in: aiocomm run -n 2 train.py")
    _read_variables(args)
    if args.nnodes is None and not args.standalone:
        _check_alone()
    hosts = HostRange(1, 1) if args.standalone or args.nnodes is None else args.nnodes
    node_rank = 0 if args.standalone else args.node_rank
    if node_rank is not None and node_rank >= hosts.most:
        raise ValueError(
            f"--node-rank is {node_rank}, but with --nnodes {hosts} the highest is {hosts.most - 1}"
        )
    host, port = _address(args, hosts.most)
    return LaunchOptions(
        command=_command(args, words),
        program=words[0],
        local_size=args.nproc_per_node or 1,
        hosts=hosts,
        node_rank=0 if hosts.most == 1 else node_rank,
        host=host,
        port=port,
        job=args.rdzv_id or "",
        on_failure=args.on_failure or _default_policy(hosts, args.max_restarts),
        max_restarts=3 if args.max_restarts is None else args.max_restarts,
        grace=args.grace,
        shutdown_timeout=args.shutdown_timeout,
        timeout=args.timeout,
    )


def _default_policy(hosts: HostRange, max_restarts: int | None) -> Literal["stop", "continue", "respawn"]:
    if hosts.elastic:
        return "respawn" if max_restarts else "continue"
    if max_restarts:
        raise ValueError(
            "--max-restarts needs --on-failure respawn, which restarts only the rank that failed"
        )
    return "stop"


def _read_variables(args: argparse.Namespace) -> None:
    for option, read in args.readers.items():
        name = f"PET_{option.upper()}"
        wanted = option == "nproc_per_node" or not args.standalone
        if wanted and getattr(args, option) is None and (value := variables.text(name)):
            try:
                setattr(args, option, read(value))
            except (argparse.ArgumentTypeError, ValueError) as error:
                raise ValueError(f"{name}: {error}") from None


def _check_alone() -> None:
    """One launcher on each host, none told of the others, would make as many separate jobs."""
    hosts = variables.text("SLURM_STEP_NUM_NODES") or "1"
    # Under `srun --pty bash` the variables describe tasks that do not run this.
    if hosts != "1" and not slurm.typed_at_a_prompt():
        raise ValueError(
            f"srun has started this on {hosts} hosts: add --nnodes {hosts} and --master-addr to make one job "
            "of them, or --standalone for a job on each"
        )


def _command(args: argparse.Namespace, words: list[str]) -> list[str]:
    if args.no_python:
        if shutil.which(words[0]) is None:
            raise ValueError(f"there is no program {words[0]!r} to run")
        return words
    if args.module:
        return [sys.executable, "-m", *words]
    if not os.path.exists(words[0]):
        hint = "; to run a program that is not a script, add --no-python" if shutil.which(words[0]) else ""
        raise ValueError(f"there is no script {words[0]!r}{hint}")
    return [sys.executable, "--", *words]


def _address(args: argparse.Namespace, hosts: int) -> Address:
    if args.standalone:
        return Address("127.0.0.1", 0)
    port = args.master_port
    if port is None:
        port = 0 if hosts == 1 else _DEFAULT_PORT
    address: Address = args.rdzv_endpoint or Address(args.master_addr or "127.0.0.1", port)
    if hosts > 1 and address.port == 0:
        raise ValueError("several hosts need a port that all of them know, not 0")
    return address


def _word(text: str) -> str:
    return text.strip().lower()


def _backend(text: str) -> str:
    if _word(text) not in ("static", "c10d"):
        raise argparse.ArgumentTypeError(f"invalid choice: {text!r} (choose from static, c10d)")
    return _word(text)


def _local_size(text: str) -> int:
    word = _word(text)
    if word in ("gpu", "auto"):
        import _cuda

        if count := len(_cuda.describe().devices):
            return count
        if word == "gpu":
            raise argparse.ArgumentTypeError("no GPU was found; `aiocomm doctor` says why")
    return cpus.usable_cores() if word in ("cpu", "auto") else whole_number(1, _MOST_LOCAL_RANKS)(text)


def _host_range(text: str) -> HostRange:
    counts = list(map(whole_number(1), text.split(":", 1)))
    if counts[0] > counts[-1]:
        raise argparse.ArgumentTypeError(f"{text!r} is not MIN:MAX: put the smaller number first")
    return HostRange(counts[0], counts[-1])


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, such as 30 or inf")
    return seconds


def _endpoint(text: str) -> Address:
    try:
        return parse_address(text, default_port=_DEFAULT_ENDPOINT_PORT)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
