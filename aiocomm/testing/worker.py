"""The program of one process of `start_ranks`. Its arguments are its job's folder and its lifeline."""

from __future__ import annotations

import asyncio
import copy
import functools
import importlib.util
import inspect
import io
import os
import pickle
import pkgutil
import select
import signal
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


class _OutcomePickler(pickle.Pickler):
    """Names a notebook's classes instead of sending their copies back, which would overwrite them."""

    def reducer_override(self, obj: Any) -> Any:
        if (inspect.isclass(obj) or inspect.isfunction(obj)) and obj.__module__ == "__main__":
            if "<" in obj.__qualname__:
                raise pickle.PicklingError(f"cannot pickle the local {obj!r}")
            return pkgutil.resolve_name, (f"__main__:{obj.__qualname__}",)
        return NotImplemented


def _pickled(result: Any, error: Exception | None) -> bytes:
    buffer = io.BytesIO()
    _OutcomePickler(buffer).dump((result, error))
    return buffer.getvalue()


def _portable(error: Exception) -> Exception:
    try:
        _pickled(None, error)
        copy.deepcopy(error)  # It is rebuilt as unpickling would, which fails for some constructors.
    except Exception:
        return RuntimeError(f"{type(error).__qualname__}: {error}")
    return error


def main(files: Path) -> None:
    sys.path[:], place, job = pickle.loads((files / "job").read_bytes())

    async def run() -> Any:
        async with init_process_group(**options) as group:
            return await function(group, *args)

    try:
        imported = place and _load(*place)
        function, args, options, use_uvloop = pickle.loads(job)
        function = function or imported
        outcome = _pickled(uvloop.run(run()) if use_uvloop else asyncio.run(run()), None)
    except Exception as error:
        (files / "outcome").write_bytes(_pickled(None, _portable(error)))
        raise
    (files / "outcome").write_bytes(outcome)


if __name__ == "__main__":
    _end_with_parent(int(sys.argv[2]))
    # A shell's background job inherits SIGINT as ignored, and `Rank.interrupt` would do nothing.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    main(Path(sys.argv[1]))
