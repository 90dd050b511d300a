"""Files that live in memory and have no name."""

from __future__ import annotations

import ctypes
import os

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def create(label: str) -> int:
    """`os.memfd_create`, which a Python built for old systems lacks, such as conda's."""
    descriptor: int = _libc.memfd_create(label.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(error := ctypes.get_errno(), os.strerror(error))
    return descriptor
