"""Locking and appending to a file that one user's processes share, perhaps over a network."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from aiocomm import _net as net
from aiocomm._errors import RendezvousError
from aiocomm._runtime import forking

_MOUNTS = Path("/proc/self/mountinfo")
#: With these, NFS hosts overwrite each other's appends, and nothing in the file shows it.
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=posix"}


# The kernel's lock is the whole process's, and closing any descriptor of the file drops it.
_in_use: dict[tuple[int, str], object] = {}


@contextlib.contextmanager
def locked(path: str) -> Iterator[int]:
    """Open or create the file. BlockingIOError means that another client has the lock."""
    key, claim = (forking.pid, os.path.realpath(path)), object()
    if _in_use.setdefault(key, claim) is not claim:
        raise BlockingIOError
    try:
        # Opening it each time is what makes NFS show us the others' writes.
        with open(path, "a+b", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise RendezvousError("it is not a regular file")
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # On GPFS, flock would stay on this host.
            except PermissionError:  # POSIX allows either error for a lock that is held.
                raise BlockingIOError from None
            yield file.fileno()
    finally:
        del _in_use[key]


def append(descriptor: int, data: bytes) -> int:
    """Write at the end, wherever that is by now, and give the position at which `data` begins."""
    if os.write(descriptor, data) < len(data):
        raise OSError("a write was cut short: check the free space and the quota")
    return os.lseek(descriptor, 0, os.SEEK_CUR) - len(data)


def check(descriptor: int, path: str) -> None:
    """Refuse another user's file, and one on a mount that would lose writes."""
    status = os.fstat(descriptor)
    device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}"
    for mount in map(str.split, _MOUNTS.read_text(errors="replace").splitlines()):
        if mount[2] == device and (options := _LOCAL_LOCKS.intersection(mount[-1].split(","))):
            raise RendezvousError(
                f"its file system is mounted with {min(options)}, so hosts would overwrite each other. "
                "Use a path on another file system, or a tcp:// store"
            )
    if not net.trusted_network() and status.st_uid != os.geteuid() and status.st_uid != _our_id_beside(path):
        raise RendezvousError(f"it belongs to another user (uid {status.st_uid}). Give a path of your own")


def make_private(descriptor: int) -> None:
    """It may have been made beforehand, as by `touch`."""
    mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
    if mode & 0o077 and not net.trusted_network():
        with contextlib.suppress(PermissionError):  # The mount's options fix the modes of all its files.
            os.fchmod(descriptor, mode & 0o700)


def _our_id_beside(path: str) -> int | None:
    """A network file system may give our files another owner, as NFS does root's."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=Path(path).resolve().parent) as file:
        return os.fstat(file.fileno()).st_uid
    return None
