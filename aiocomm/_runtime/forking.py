"""Keeps a forked child, such as a DataLoader worker, out of its parent's connections.

A child that held our sockets open would hide its parent's death from the peers.
"""

from __future__ import annotations

import os
import stat
from typing import Protocol, TypeVar


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


Socket = TypeVar("Socket", bound=HasDescriptor)

#: This process's id. An object that remembers it can tell, cheaply, that it is now in a child.
pid = os.getpid()

# Descriptor -> inode. Numbers are reused, so the inode says whether it is still our socket.
_sockets: dict[int, int] = {}


def keep_from_children(sock: Socket) -> Socket:
    """Have forked children drop `sock`. Closing it later needs no matching call."""
    keep_descriptor_from_children(sock.fileno())
    return sock


def keep_descriptor_from_children(descriptor: int) -> int:
    """The same for a socket's or a pipe's descriptor."""
    _sockets[descriptor] = os.fstat(descriptor).st_ino
    return descriptor


def _drop_parents_sockets() -> None:
    global pid
    pid = os.getpid()
    # Replacing rather than closing leaves the number taken, so inherited objects that close it
    # later cannot hit one of the child's own files. `shutdown` would cut the parent off too.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor, inode in _sockets.items():
        try:
            status = os.fstat(descriptor)
        except OSError:
            continue
        if stat.S_IFMT(status.st_mode) in (stat.S_IFSOCK, stat.S_IFIFO) and status.st_ino == inode:
            os.dup2(null, descriptor, inheritable=False)
    os.close(null)
    _sockets.clear()


os.register_at_fork(after_in_child=_drop_parents_sockets)
