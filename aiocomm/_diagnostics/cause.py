"""Why a group broke, as the rank that noticed first saw it."""

from __future__ import annotations

from typing import Literal, TypeAlias

import msgspec

CauseKind: TypeAlias = Literal[
    "timeout",  # CommTimeoutError
    "cancelled",  # CommTimeoutError
    "died",  # PeerLostError: a closed or refused connection, or the launcher's word
    "unreachable",  # PeerLostError: silence, which proves nothing
    "left",  # PeerLostError: closed the group before doing its part
    "mismatch",  # MismatchError
    "abort",  # AbortedError
    "exception",  # AbortedError: an exception left `async with`
    "corrupt",  # CommError: a link did not deliver what was sent; `ranks` is its sender, then its receiver
    "backend",  # CommError: CUDA, NCCL or a plug-in failed
]


class Subject(msgspec.Struct, frozen=True):
    """Which operation of the origin's failed. The fields are those of its recorder entry."""

    op: str
    seq: int
    tag: str | None = None  # the tag's repr
    peer: int | None = None


class Cause(msgspec.Struct, frozen=True):
    """The first failure. It is relayed unchanged, so a rank that passes it on is never blamed."""

    kind: CauseKind
    origin: int
    #: The culprits, where the origin knows them. Empty leaves it to the diagnosis.
    ranks: tuple[int, ...] = ()
    #: The abort's reason, the exception, the exit status, or a mismatch that digests cannot show.
    detail: str = ""
    subject: Subject | None = None
    #: The first untagged collective known to be beyond finishing. Earlier ones may still succeed.
    doomed_from: int | None = None
