"""The CPUs that this process may use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class CpuQuota(NamedTuple):
    cores: float
    #: The inode of the cgroup that sets it, which is the same from inside any container.
    cgroup: int


def affinity() -> bytes:
    """The main thread's mask, little-endian. Our own threads keep the one that they were started with."""
    mask = sum(1 << cpu for cpu in os.sched_getaffinity(os.getpid()))
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def cgroup_quota(root: Path = Path("/")) -> CpuQuota | None:
    """The tightest quota of this process's cgroup and those above it, if any has one."""
    quotas = []
    for folder, files in _cgroups(root):
        # A cgroup without the controller has no such files, and one with no limit says "max" or -1.
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
            if quota > 0:
                quotas.append(CpuQuota(quota / period, folder.stat().st_ino))
    return min(quotas, default=None)


def _cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:  # The kernel has no cgroups.
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        # A container may be told its path on the host, and find its own cgroup at the top of the mount.
        own = PurePosixPath(path.lstrip("/"))
        for level in (own, *own.parents):
            if not controllers:
                yield root / "sys/fs/cgroup" / level, ("cpu.max",)
            elif "cpu" in controllers.split(","):
                yield root / "sys/fs/cgroup/cpu" / level, ("cpu.cfs_quota_us", "cpu.cfs_period_us")
