"""Files that live in memory and have no name, and how far a sandbox lets this process use them."""

from __future__ import annotations

import ctypes
import logging
import mmap
import os
import resource
import threading
from typing import NamedTuple

from aiocomm._runtime.descriptors import with_room

log = logging.getLogger("aiocomm.memory")
_unwarned = threading.Lock()
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)
#: Room for the rings and staging buffers of a host's links.
_PROBE_SIZE = 64 << 20


class Obstacles(NamedTuple):
    """What keeps a process from sharing memory, in words. Empty where nothing does."""

    #: To any shared file.
    links: str = ""
    #: To the very large, sparse files that hold `pg.empty` arrays, and that every neighbour maps.
    arrays: str = ""


def create(label: str, size: int) -> int:
    """The descriptor of a new file of `size` bytes."""
    descriptor = with_room(_create, label)
    try:
        os.ftruncate(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def map_whole(descriptor: int, access: int = mmap.ACCESS_WRITE) -> mmap.mmap:
    """The mapping takes a descriptor of its own."""
    return with_room(lambda: mmap.mmap(descriptor, 0, access=access))


def find_obstacles() -> Obstacles:
    limits = {"`ulimit -f`": resource.RLIMIT_FSIZE, "`ulimit -v`": resource.RLIMIT_AS}
    soft = {name: resource.getrlimit(limit)[0] for name, limit in limits.items()}
    soft = {name: size for name, size in soft.items() if size != resource.RLIM_INFINITY}
    limited = " and ".join(f"{name} is {size / 2**20:g} MiB" for name, size in soft.items())
    # Trying would raise SIGXFSZ, which a program may have made fatal again.
    if any(size < _PROBE_SIZE for size in soft.values()):
        return Obstacles(limited, limited)
    try:
        descriptor = create("aiocomm-probe", _PROBE_SIZE)
    except OSError as error:
        return Obstacles(*[f"memfd_create failed: {error.strerror}"] * 2)
    try:
        map_whole(descriptor).close()
    except OSError as error:
        return Obstacles(*[limited or f"mmap failed: {error.strerror}"] * 2)
    finally:
        os.close(descriptor)
    return Obstacles("", limited)


def warn_once(message: str) -> None:
    """One warning is enough for a process, however many groups and arrays do without shared memory."""
    if _unwarned.acquire(blocking=False):
        log.warning("%s", message)


def _create(label: str) -> int:
    """`os.memfd_create`, which a Python built for old systems lacks, such as conda's."""
    descriptor: int = _libc.memfd_create(label.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(error := ctypes.get_errno(), os.strerror(error))
    return descriptor
