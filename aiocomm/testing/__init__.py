"""Test your own collective code and handlers: groups on one loop or in real processes, and faults."""

from aiocomm.testing.conformance import CHECKS, check_conformance
from aiocomm.testing.local import freeze, kill, local_groups
from aiocomm.testing.processes import Rank, Ranks, run_ranks, start_ranks
from aiocomm.testing.samples import ArrayKind

__all__ = [
    "CHECKS",
    "ArrayKind",
    "Rank",
    "Ranks",
    "check_conformance",
    "freeze",
    "kill",
    "local_groups",
    "run_ranks",
    "start_ranks",
]
