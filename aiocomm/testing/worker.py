"""The program of one process of `start_ranks`. Its argument is the folder that holds its job."""

from __future__ import annotations

import asyncio
import functools
import importlib.util
import pickle
import sys
from pathlib import Path
from typing import Any

import uvloop

from aiocomm.group import init_process_group


def _load(module_name: str, file: str, qualified_name: str) -> Any:
    # By file, since test runners import modules under names that nothing else can find.
    spec = importlib.util.spec_from_file_location(
        "__rank__" if module_name == "__main__" else module_name, file
    )
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return functools.reduce(getattr, qualified_name.split("."), module)


def main(files: Path) -> None:
    (sys.path[:], *place), job = pickle.loads((files / "job").read_bytes())
    function = _load(*place)
    args, options, use_uvloop = pickle.loads(job)

    async def run() -> Any:
        async with init_process_group(**options) as group:
            return await function(group, *args)

    try:
        result = uvloop.run(run()) if use_uvloop else asyncio.run(run())
    except Exception as error:
        (files / "outcome").write_bytes(pickle.dumps((None, error)))
        raise
    (files / "outcome").write_bytes(pickle.dumps((result, None)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
