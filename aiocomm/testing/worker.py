"""The program of one process of `start_ranks`. Its arguments are its job's folder and its lifeline."""

from __future__ import annotations

import asyncio
import functools
import importlib.util
import os
import pickle
import select
import sys
from pathlib import Path
from typing import Any

import uvloop

from aiocomm._group import init_process_group
from aiocomm._runtime.lifeline import kill_on_hangup
from aiocomm.testing import processes


def _end_with_parent(lifeline: int) -> None:
    os.setpgid(0, 0)
    kill_on_hangup(lifeline, os.getpid())
    closed = select.poll()
    closed.register(lifeline)
    if closed.poll(0):
        sys.exit("the process that started this rank has gone")


def _load(module_name: str, package: str | None, file: str, qualified_name: str) -> Any:
    # By file, since test runners import modules under names that nothing else can find.
    own_name = processes.MAIN if module_name == "__main__" else module_name
    spec = importlib.util.spec_from_file_location(own_name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = sys.modules[own_name] = importlib.util.module_from_spec(spec)
    if package and module_name == "__main__":
        module.__package__, module.__spec__ = package, None  # as under `python -m`, for relative imports
    processes.importing = True
    spec.loader.exec_module(module)
    processes.importing = False
    return functools.reduce(getattr, qualified_name.split("."), module)


def _portable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__qualname__}: {error}")
    return error


def main(files: Path) -> None:
    (sys.path[:], *place), job = pickle.loads((files / "job").read_bytes())

    async def run() -> Any:
        async with init_process_group(**options) as group:
            return await function(group, *args)

    try:
        function = _load(*place)
        args, options, use_uvloop = pickle.loads(job)
        outcome = pickle.dumps((uvloop.run(run()) if use_uvloop else asyncio.run(run()), None))
    except Exception as error:
        (files / "outcome").write_bytes(pickle.dumps((None, _portable(error))))
        raise
    (files / "outcome").write_bytes(outcome)


if __name__ == "__main__":
    _end_with_parent(int(sys.argv[2]))
    main(Path(sys.argv[1]))
