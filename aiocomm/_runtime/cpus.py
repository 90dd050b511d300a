"""The CPUs that this process may use: its affinity mask, its cgroups' quotas, and Slurm's allocation."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from aiocomm._runtime import variables

_V1_FILES, _V2_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",)


class CpuQuota(NamedTuple):
    cores: float
    #: Equal for all the processes of a host that share the quota, even from inside different containers.
    owner: str


def affinity() -> bytes:
    """The main thread's mask, little-endian. Our own threads keep the one that they were started with."""
    mask = sum(1 << cpu for cpu in os.sched_getaffinity(os.getpid()))
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def usable_cores(root: Path = Path("/")) -> int:
    """How many whole cores this process and its children can keep busy. At least 1."""
    allocation = _slurm_task() or _slurm_node()
    limits = [quota.cores for quota in (*_cgroup_quotas(root), allocation) if quota]
    return max(1, int(min([len(os.sched_getaffinity(os.getpid())), *limits])))


def quotas(root: Path = Path("/")) -> tuple[CpuQuota, ...]:
    """Every quota that this process is under, the most widely shared first."""
    # Under mpirun, every rank inherits the variables of one task, and has the node's allocation.
    if node := _slurm_node():
        return node, *_cgroup_quotas(root)
    return tuple(filter(None, (*_cgroup_quotas(root), _slurm_task())))


def _slurm_task() -> CpuQuota | None:
    return _slurm_quota("SLURM_CPUS_PER_TASK", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID")


def _slurm_node() -> CpuQuota | None:
    return _slurm_quota("SLURM_CPUS_ON_NODE", "SLURM_JOB_ID")


def _slurm_quota(count: str, *owner: str) -> CpuQuota | None:
    cores = variables.integer(count, 1)
    return CpuQuota(cores, "/".join(variables.text(name) or "" for name in owner)) if cores else None


def _cgroup_quotas(root: Path) -> list[CpuQuota]:
    found: dict[CpuQuota, None] = {}
    for folder, files in _cgroups(root):
        # A cgroup without the controller has no such files, and one with no limit says "max" or -1.
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
            if quota > 0 and period > 0:
                found[CpuQuota(quota / period, str(folder.stat().st_ino))] = None
    return list(found)


def _cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Each folder that may be this process's cgroup or one above it, from the top down."""
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for mount_point, top in _mounts(root, controllers):
            # A container may be told its path on the host, and find its own cgroup at the top of the mount.
            own = PurePosixPath(path)
            own = own.relative_to(top if own.is_relative_to(top) else "/")
            for level in (*reversed(own.parents), own):
                yield root / mount_point.lstrip("/") / level, _V1_FILES if controllers else _V2_FILES


def _mounts(root: Path, controllers: str) -> Iterator[tuple[str, str]]:
    """Where the hierarchy is mounted, and which cgroup is at the top there. The usual places come last."""
    for line in _lines(root / "proc/self/mountinfo"):
        fields = line.split()
        kind, options = fields[-3], fields[-1].split(",")
        if (kind == "cgroup" and "cpu" in options) if controllers else kind == "cgroup2":
            yield fields[4], fields[3]
    for name in ("cpu", controllers) if controllers else ("",):
        yield f"/sys/fs/cgroup/{name}", "/"


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:  # A sandbox may have no cgroups.
        return []
