"""Raising the limit on file descriptors when a process runs short of them."""

from __future__ import annotations

import errno
import logging
import resource
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from aiocomm._errors import RendezvousError

T = TypeVar("T")
Args = TypeVarTuple("Args")

log = logging.getLogger("aiocomm.net")
# The same limit bounds the descriptors that are on their way through Unix sockets.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS)


def descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_descriptor_limit() -> bool:
    """Double this process's limit, as far as it may. False if it was at the ceiling."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft >= hard:
        return False
    log.debug("raising the limit of %d file descriptors", soft)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2 * soft + 64), hard))
    return True


def make_room(error: OSError) -> None:
    """Raise the descriptor limit after `error`, so that the call can be retried, or say why not."""
    if error.errno not in _SHORTAGES:
        raise error
    if error.errno == errno.ENFILE or not raise_descriptor_limit():
        remedy = "fs.file-max" if error.errno == errno.ENFILE else f"`ulimit -n`, now {descriptor_limit()}"
        raise RendezvousError(f"too few file descriptors ({error.strerror}): raise {remedy}") from error


def with_room(open_descriptors: Callable[[*Args], T], *args: *Args) -> T:
    while True:
        try:
            return open_descriptors(*args)
        except OSError as error:
            make_room(error)
