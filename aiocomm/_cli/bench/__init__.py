"""Time the collectives over a range of sizes, checking every result.

Alone, it starts ranks on this host. On a cluster, run it as the program of any launcher:

  aiocomm bench -n 4 --op allreduce allgather
  aiocomm run --nnodes 2 --nproc-per-node 8 ... -m aiocomm bench --device cuda
  srun python -m aiocomm bench --json

The columns are those of nccl-tests. algbw is size over time, and busbw scales it to what crosses one
rank's link, so that it can be compared with the hardware's limit.
"""

from __future__ import annotations

import argparse
import asyncio
import functools
import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import uvloop
from tabulate import tabulate

from aiocomm._arrays.dtypes import Array, extension_dtype
from aiocomm._cli.arguments import whole_number
from aiocomm._cli.bench import sweep
from aiocomm._control import environment
from aiocomm._errors import Error
from aiocomm._group import ProcessGroup, init_process_group
from aiocomm._runtime import variables
from aiocomm.testing import run_ranks

_COLUMNS = {
    "op": "operation",
    "size": "size (B)",
    "count": "count",
    "dtype": "type",
    "time_us": "time (us)",
    "algbw": "algbw (GB/s)",
    "busbw": "busbw (GB/s)",
    "wrong": "#wrong",
}
_UNITS = {"": 0, "k": 10, "m": 20, "g": 30}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    operations = [*sweep.BUS_FACTORS, "all"]
    add("-n", type=whole_number(1), default=2, help="ranks to start, when no launcher has (default 2)")
    add("--op", nargs="+", type=str.lower, choices=operations, default=["allreduce"], metavar="OP",
        help=f"any of {', '.join(operations)} (default allreduce)")  # fmt: skip
    add("-b", "--min-bytes", type=_size, default=8, help="the first size, such as 4K (default 8)")
    add("-e", "--max-bytes", type=_size, default=128 << 20, help="the last size (default 128M)")
    add("-f", "--factor", type=whole_number(2), default=4, help="from one size to the next (default 4)")
    add("--dtype", type=_dtype, default=np.dtype("float32"), help="default float32")
    add("--device", type=str.lower, choices=["cpu", "shared", "cuda"], default="cpu",
        help="NumPy arrays, pg.empty arrays, or CuPy arrays (default cpu)")  # fmt: skip
    add("--backend", default="auto", help="as for init_process_group")
    add("--seconds", type=float, default=0.2, help="time to spend on each size (default 0.2)")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    if args.min_bytes > args.max_bytes:
        raise Error(f"--min-bytes {args.min_bytes} is above --max-bytes {args.max_bytes}: swap them")
    try:
        ranks, rows = uvloop.run(_gather_rows(args))
    except (ValueError, TypeError, ImportError) as error:
        raise Error(str(error)) from error
    if rows and args.json:
        print(json.dumps({"version": 1, "world_size": ranks, "device": args.device, "results": rows}))
    elif rows:
        print(tabulate(rows, headers=_COLUMNS, floatfmt=".2f"))
    return 1 if any(row["wrong"] for row in rows) else 0


async def _gather_rows(args: argparse.Namespace) -> tuple[int, list[dict[str, Any]]]:
    if environment.position() is None:
        return args.n, (await run_ranks(measure, args.n, args, backend=args.backend))[0]
    async with init_process_group(backend=args.backend) as pg:
        rows = await measure(pg, args)
        return pg.world_size, rows if pg.rank == 0 else []


async def measure(pg: ProcessGroup, args: argparse.Namespace) -> list[dict[str, Any]]:
    place, read = await _memory(pg, args.device)
    sizes = [args.min_bytes]
    while sizes[-1] * args.factor <= args.max_bytes:
        sizes.append(sizes[-1] * args.factor)
    rows = []
    for op in sweep.BUS_FACTORS if "all" in args.op else args.op:
        for size in sizes[:1] if op == "barrier" else sizes:
            case = sweep.make_case(op, size, args.dtype, pg.rank, pg.world_size)
            call, result = await sweep.rehearse(pg, case, place)
            wrong = await pg.allreduce(np.array(sweep.count_wrong(case, result, read)))
            slowest = functools.partial(sweep.slowest_of, pg)
            seconds = await sweep.time_calls(sweep.repeating(call), slowest, args.seconds)
            algbw = case.size / seconds / 1e9
            busbw = algbw * sweep.BUS_FACTORS[op](pg.world_size)
            count = case.size // args.dtype.itemsize
            row = op, case.size, count, args.dtype.name, seconds * 1e6, algbw, busbw
            rows.append(dict(zip(_COLUMNS, (*row, int(wrong)), strict=True)))
    return rows


async def _memory(pg: ProcessGroup, device: str) -> tuple[Callable[[Array], Any], Callable[[Any], Array]]:
    """How to put values where the benchmark wants them, and how to read them back."""
    if device == "cuda":
        import _cuda

        gpus = len((await asyncio.to_thread(_cuda.describe)).devices) or 1
        index = (variables.integer("LOCAL_RANK", 0) or pg.rank) % gpus
        return functools.partial(_cuda.to_device, device=index), lambda array: array.get()
    return functools.partial(shared_copy, pg) if device == "shared" else np.asarray, np.asarray


def shared_copy(pg: ProcessGroup, values: Array) -> Array:
    array = pg.empty(values.shape, values.dtype)
    array[...] = values
    return array


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"\s*([1-9]\d*)\s*([kmg]?)(?:i?b)?\s*", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 64K or 128M")
    return int(match[1]) << _UNITS[match[2]]


def _dtype(text: str) -> np.dtype[Any]:
    name = text.strip().lower()
    return extension_dtype(name) if name == "bfloat16" else np.dtype(name)
