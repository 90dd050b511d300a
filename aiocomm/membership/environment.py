"""What a launcher says about this process: its rank, the size of the job, and where to meet.

Launchers nest and the outer one's variables are inherited, so all values come from one family:
the innermost, which is torchrun or `aiocomm run`, then Open MPI, then Hydra, then Slurm.
"""

from __future__ import annotations

import os
import re
import zlib
from dataclasses import dataclass
from typing import Literal

from aiocomm.errors import RendezvousError
from aiocomm.net import bare_host
from aiocomm.runtime.variables import flag, integer, text

Launcher = Literal["aiocomm", "torchrun", "openmpi", "hydra", "slurm", "manual"]

_LOOPBACK = "127.0.0.1"
# Below the kernel's ephemeral range, so that no outgoing connection holds one by chance.
_DERIVED_PORTS = range(20000, 32768)
_JOB_VARIABLES: dict[Launcher, tuple[str, ...]] = {
    "openmpi": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    "slurm": ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
}
_SLURM_HOST = r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


@dataclass(frozen=True)
class Position:
    """Where a process stands in its job. Only hand-set variables can leave a value out."""

    launcher: Launcher
    rank: int | None
    world_size: int | None


@dataclass(frozen=True)
class Environment(Position):
    """A position, and the address of the job's store."""

    host: str
    port: int
    #: The launcher serves the store, so every rank is a client. Otherwise rank 0 hosts it.
    launcher_serves: bool = False
    #: Tells apart jobs whose derived ports collide. It is the same in every attempt of a torchrun job.
    job: str = ""
    #: A secret that the ranks shared through the launcher. `AIOCOMM_TOKEN` is not repeated here.
    token: str | None = None

    def __repr__(self) -> str:
        return f"<{self.launcher} rank {self.rank} of {self.world_size} at {self.host} port {self.port}>"


def position() -> Position | None:
    """This process's rank and world size, or None if nothing in the environment gives either."""
    if text("RANK"):
        return _read_position(_owner_of_rank_variable(), "RANK", "WORLD_SIZE")
    if text("OMPI_COMM_WORLD_RANK"):
        return _read_position("openmpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    # A batch script has SLURM_PROCID too, but only srun starts the peers and names a step's hosts.
    in_slurm_step = text("SLURM_PROCID") and text("SLURM_STEP_NODELIST")
    if text("PMI_RANK") and (text("MPI_LOCALRANKID") or not in_slurm_step):
        return _read_position("hydra", "PMI_RANK", "PMI_SIZE")
    if in_slurm_step:
        size = "SLURM_STEP_NUM_TASKS" if text("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
        return _read_position("slurm", "SLURM_PROCID", size)
    if text("WORLD_SIZE"):
        return Position("manual", None, integer("WORLD_SIZE", 1))
    return None


async def detect() -> Environment | None:
    """Where this process stands and where its job meets, or None if it has nobody to meet.

    Under Hydra the first call waits until every rank has made one. Cancelling stops only the wait.
    """
    place = position() or Position("manual", None, None)
    launcher, rank, size = place.launcher, place.rank, place.world_size
    host, port = _master_address(), integer("MASTER_PORT", 1, 65535)
    job = "/".join(text(name) or "" for name in _JOB_VARIABLES.get(launcher, ()))
    if host and port:
        serves = launcher == "aiocomm" or flag("TORCHELASTIC_USE_AGENT_STORE")
        return Environment(launcher, rank, size, host, port, serves, job)
    if size is None or size == 1:
        return None
    if launcher == "hydra" and (descriptor := integer("PMI_FD", 0)) is not None:
        from aiocomm.membership import pmi

        if integer("MPI_LOCALNRANKS", 1) == size:
            host = host or _LOOPBACK
        host, port, token = await pmi.meeting_place(descriptor, leads=rank == 0, host=host, port=port)
        return Environment(launcher, rank, size, host, port, token=None if text("AIOCOMM_TOKEN") else token)
    if launcher == "slurm":
        host = host or _first_slurm_host()
    elif launcher == "openmpi" and integer("OMPI_COMM_WORLD_LOCAL_SIZE", 1) == size:
        host = host or _LOOPBACK
    if launcher in _JOB_VARIABLES:
        port = port or _DERIVED_PORTS[zlib.crc32(job.encode()) % len(_DERIVED_PORTS)]
    if not (host and port):
        missing = " and ".join(name for name, v in (("MASTER_ADDR", host), ("MASTER_PORT", port)) if not v)
        how = " (mpirun -x NAME=VALUE)" if launcher == "openmpi" else ""
        raise RendezvousError(
            f"this process is one of {size} ranks, but nothing says where they meet: "
            f"set {missing} for rank 0's host{how}, or pass init_method"
        )
    return Environment(launcher, rank, size, host, port, job=job)


def _master_address() -> str | None:
    value = text("MASTER_ADDR")
    if value and (value.count(":") == 1 or re.search(r"[\s/,]|\]:", value)):
        raise RendezvousError(f"MASTER_ADDR is {value!r}; set it to one host, and the port in MASTER_PORT")
    return value and bare_host(value)


def _owner_of_rank_variable() -> Launcher:
    # `aiocomm run` drops an outer torchrun's variables, so where both show, torchrun is the inner one.
    if text("TORCHELASTIC_RUN_ID"):
        return "torchrun"
    return "aiocomm" if text("AIOCOMM_RUN_ID") else "manual"


def _read_position(launcher: Launcher, rank_name: str, size_name: str) -> Position:
    size = integer(size_name, 1)
    if size is None:
        raise RendezvousError(f"{rank_name} is set but {size_name} is not; set both, or neither")
    rank = integer(rank_name, 0)
    if rank is not None and rank >= size:
        raise RendezvousError(
            f"{rank_name} is {rank} but {size_name} is {size}; ranks run from 0 to {size - 1}"
        )
    return Position(launcher, rank, size)


def _first_slurm_host() -> str:
    """The first host of a list such as `node[001,007-015],other`, or loopback if it is the only one."""
    hosts = re.sub(r"\s", "", os.environ["SLURM_STEP_NODELIST"])
    match = re.fullmatch(f"({_SLURM_HOST})(,{_SLURM_HOST})*", hosts)
    if match is None:
        raise RendezvousError(
            f"SLURM_STEP_NODELIST is {hosts!r}, not a host list such as node[01-04]; "
            "set MASTER_ADDR to rank 0's host"
        )
    if not re.search(r",|\[\d+-", hosts):
        return _LOOPBACK
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", match[1])
