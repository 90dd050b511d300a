"""The `aiocomm` command.

Each command is a module with `add_arguments(parser)` and `run(args) -> int`, whose docstring is its
help. It reports a failure by raising `aiocomm.Error` or `OSError`.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from aiocomm import Error, __version__

_COMMANDS = {
    "run": "start a script as several ranks, on one host or many",
    "status": "show what each rank of a running job is doing",
    "trace": "write the ranks' recent operations as a timeline for Perfetto",
    "bench": "measure the collectives on this host or cluster",
    "doctor": "check this installation, and say how to fix what is wrong",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the command line, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="aiocomm",
        description="Collective communication for asyncio.",
        epilog="`aiocomm COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action="version", version=f"aiocomm {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
    args = parser.parse_args(words or ["--help"])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names need not fit the locale.
    try:
        status: int = module.run(args)
        print(end="", flush=True)
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as `head` does. The flush at exit must not complain of it again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Error, OSError) as error:
        print(f"aiocomm {args.command}: {error}", file=sys.stderr)
        return 1
