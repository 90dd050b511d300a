"""What a launcher says about this process: its rank, the size of the job, and where to meet.

Launchers nest and the outer one's variables are inherited, so all values come from one family:
the innermost, which is torchrun or `aiocomm run`, then an MPI launcher, then the scheduler.
"""

from __future__ import annotations

import re
import socket
import zlib
from dataclasses import dataclass, field
from typing import Literal

from aiocomm._control.bootstrap import pmi, slurm
from aiocomm._errors import RendezvousError
from aiocomm._net import Address, bare_host, parse_address
from aiocomm._runtime.variables import flag, integer, text

Launcher = Literal["aiocomm", "torchrun", "openmpi", "hydra", "pmix", "slurm", "kubeflow", "other", "manual"]

_LOOPBACK = "127.0.0.1"
# Below the kernel's ephemeral range, so that no outgoing connection holds one by chance.
_DERIVED_PORTS = range(20000, 32768)
_JOB_VARIABLES: dict[Launcher, tuple[str, ...]] = {
    "openmpi": ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    "pmix": ("PMIX_NAMESPACE",),
    "slurm": ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
}
#: The variables with the rank and the size, for launchers that say no more.
_OTHER_LAUNCHERS = {
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",
    "HOROVOD_RANK": "HOROVOD_SIZE",
    "JSM_NAMESPACE_RANK": "JSM_NAMESPACE_SIZE",
    "FLUX_TASK_RANK": "FLUX_JOB_SIZE",
}
_RANKS_WITHOUT_A_SIZE = ("PALS_RANKID", "ALPS_APP_PE", "PMI_ID")
_OTHER_JOB_IDS = ("PALS_APID", "ALPS_APP_ID", "PMI_JOBID", "FLUX_JOB_ID", "PMIX_NAMESPACE")
_TORCHRUN_PORT = 29500


@dataclass(frozen=True)
class Position:
    """Where a process stands in its job. A value is None if the launcher does not give it."""

    launcher: Launcher
    rank: int | None
    world_size: int | None
    #: Why the size is unknown, though there may be other ranks. Going on alone would split the job.
    doubt: str = field(default="", kw_only=True)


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
    #: Whether this process hosts the store, where that is not up to rank 0.
    hosts: bool | None = None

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
    if text("PMI_PORT") and text("PMI_ID"):
        return _without_size("hydra", "PMI_ID")
    for rank_name, size_name in _OTHER_LAUNCHERS.items():
        if text(rank_name):
            return _read_position("other", rank_name, size_name)
    # srun speaks PMIx too. Under prterun, any Slurm variables are those of its daemons.
    if text("PMIX_RANK") and not (in_slurm_step and (text("PMIX_NAMESPACE") or "slurm").startswith("slurm")):
        return _without_size("pmix", "PMIX_RANK")
    if (in_slurm_step or integer("SLURM_PROCID", 0)) and not slurm.typed_at_a_prompt():
        size = "SLURM_STEP_NUM_TASKS" if text("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
        return _read_position("slurm", "SLURM_PROCID", size)
    for rank_name in filter(text, _RANKS_WITHOUT_A_SIZE):
        return _without_size("other", rank_name)
    if text("WORLD_SIZE"):
        return Position("manual", None, integer("WORLD_SIZE", 1))
    if text("PET_NNODES") or text("PET_NPROC_PER_NODE"):
        return _kubeflow_position()
    if text("AWS_BATCH_JOB_NUM_NODES") and text("AWS_BATCH_JOB_NODE_INDEX"):
        return _read_position("other", "AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES")
    return None


def on_one_host() -> bool:
    """Whether the launcher says that all its ranks are here."""
    return text("LOCAL_WORLD_SIZE") is not None and text("LOCAL_WORLD_SIZE") == text("WORLD_SIZE")


def launcher_store(port: int | None = None) -> Address | None:
    """The store of `aiocomm run`, if that started this process and serves `port`, by default MASTER_PORT.

    A script or library that picks another port expects its rank 0 to host a store there.
    """
    if not text("RANK") or _owner_of_rank_variable() != "aiocomm":
        return None
    host, master_port = _master_address("aiocomm")
    url = text("AIOCOMM_LAUNCHER")
    store = parse_address(url) if url else Address(host, master_port) if host and master_port else None
    return store if store is not None and store.port == (port or master_port) else None


async def locate(*, will_meet: bool = False) -> Position | None:
    """The `position`, with the size from mpiexec if it must be asked. Cancelling stops only the wait.

    `will_meet` says that mpiexec will be asked for the meeting place too.
    """
    place = position()
    if place is not None and place.launcher == "hydra" and place.world_size is None:
        job = await pmi.describe_job(will_meet=will_meet)
        return Position("hydra", int(job["rank"]), int(job["size"]))
    return place


async def detect(world_size: int | None = None) -> Environment | None:
    """Where this process stands and where its job meets, or None if it has nobody to meet.

    `world_size` counts only where the launcher gives none. Under Hydra the first call waits until every
    rank has made one. Cancelling stops only the wait.
    """
    has_address = text("MASTER_ADDR") and text("MASTER_PORT")
    place = await locate(will_meet=not has_address) or Position("manual", None, None)
    launcher, rank, size = place.launcher, place.rank, place.world_size
    if place.doubt and (size := world_size) is None:
        raise RendezvousError(place.doubt)
    host, port = _master_address(launcher)
    job = _derived_job(launcher)
    if host and port:
        serves = flag("TORCHELASTIC_USE_AGENT_STORE")
        if (store := launcher_store(port)) is not None:
            host, serves = store.host, True
        return Environment(launcher, rank, size, host, port, serves, job)
    if size is None or size == 1:
        return None
    if launcher == "hydra" and pmi.available():
        if integer("MPI_LOCALNRANKS", 1) == size:
            host = host or _LOOPBACK
        host, port, token = await pmi.meeting_place(leads=rank == 0, host=host, port=port)
        return Environment(launcher, rank, size, host, port, token=None if text("AIOCOMM_TOKEN") else token)
    hosts = None
    if launcher == "slurm" and text("SLURM_STEP_NODELIST") and not host:
        node, alone = slurm.first_node()
        host, hosts = (_LOOPBACK, None) if alone else (node, slurm.hosts_store(node))
    elif launcher == "openmpi" and integer("OMPI_COMM_WORLD_LOCAL_SIZE", 1) == size:
        host = host or _LOOPBACK
    if launcher in _JOB_VARIABLES:
        port = port or _DERIVED_PORTS[zlib.crc32(job.encode()) % len(_DERIVED_PORTS)]
    if not (host and port):
        missing = " and ".join(name for name, v in (("MASTER_ADDR", host), ("MASTER_PORT", port)) if not v)
        how = {"openmpi": " (mpirun -x NAME=VALUE)", "pmix": " (prterun -x NAME=VALUE)"}.get(launcher, "")
        raise RendezvousError(
            f"this process is one of {size} ranks, but nothing says where they meet: "
            f"set {missing} for rank 0's host{how}, or pass init_method"
        )
    return Environment(launcher, rank, size, host, port, job=job, hosts=hosts)


async def job_id(launcher: Launcher) -> str:
    """What all ranks of this job share, and no other that runs at once. Empty if there is no such thing.

    Cancelling stops only the wait.
    """
    if launcher == "aiocomm":
        return text("AIOCOMM_RUN_ID") or ""
    if launcher in _JOB_VARIABLES:
        return _derived_job(launcher)
    if launcher == "hydra" and pmi.available():
        return (await pmi.describe_job())["kvsname"]
    if launcher in ("hydra", "other") and (found := next(filter(None, map(text, _OTHER_JOB_IDS)), None)):
        return found
    # torchrun's id is "none" by default, and often copied from an example, so its address counts too.
    parts = [text("TORCHELASTIC_RUN_ID"), *_master_address(launcher)]
    if launcher == "torchrun" and integer("GROUP_WORLD_SIZE", 1) == 1:
        parts.append(socket.gethostname())  # The address may be loopback.
    return "/".join(str(part) for part in parts if part)


def _derived_job(launcher: Launcher) -> str:
    return "/".join(text(name) or "" for name in _JOB_VARIABLES.get(launcher, ()))


def _master_address(launcher: Launcher) -> tuple[str | None, int | None]:
    name, port = "MASTER_ADDR", integer("MASTER_PORT", 1, 65535)
    if launcher == "kubeflow" and not text(name):
        name = "PET_MASTER_ADDR"
    value = text(name)
    if value and (value.count(":") == 1 or re.search(r"[\s/,]|\]:", value)):
        raise RendezvousError(f"{name} is {value!r}; set it to one host, and the port in MASTER_PORT")
    if launcher == "kubeflow":
        port = port or integer("PET_MASTER_PORT", 1, 65535) or _TORCHRUN_PORT
    return value and bare_host(value), port


def _without_size(launcher: Launcher, rank_name: str) -> Position:
    if text("WORLD_SIZE"):
        return _read_position(launcher, rank_name, "WORLD_SIZE")
    doubt = (
        f"{rank_name} is set, so a launcher started this process, but it does not say how many ranks there "
        "are: set WORLD_SIZE, or pass world_size (1 for a process that works alone)"
    )
    return Position(launcher, integer(rank_name, 0), None, doubt=doubt)


def _kubeflow_position() -> Position | None:
    """The settings are meant for a launcher in each pod. A pod that is to have one rank needs none."""
    pods, each = text("PET_NNODES") or "1", (text("PET_NPROC_PER_NODE") or "1").lower()
    if pods in ("1", "1:1") and each in ("1", "auto", "cpu", "gpu"):
        return None
    if each != "1" or ":" in pods:
        doubt = (
            f"PET_NNODES is {pods} and PET_NPROC_PER_NODE is {each}, but no launcher has started those "
            "ranks: run this program with `aiocomm run` or torchrun, or pass world_size=1 to work alone"
        )
        return Position("kubeflow", None, None, doubt=doubt)
    return _read_position("kubeflow", "PET_NODE_RANK", "PET_NNODES")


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
