"""What ranks tell each other about themselves. It crosses the wire and is saved, so only add fields."""

from __future__ import annotations

import functools
import os
from typing import Literal, TypeAlias

import msgspec

from aiocomm._diagnostics.recorder import State

Direction: TypeAlias = Literal["send", "recv", "collective"]


@functools.lru_cache
def direction_of(op: str) -> Direction:
    return "send" if op.startswith("send") else "recv" if op.startswith("recv") else "collective"


class RankIdentity(msgspec.Struct, frozen=True):
    """Where a recorder belongs."""

    group_id: str
    name: str
    generation: int
    rank: int
    processes: tuple[str, ...]  # the process id of each rank


class Absence(msgspec.Struct, frozen=True):
    """Why a rank gave no snapshot."""

    rank: int
    kind: Literal["died", "left", "silent", "unreachable"]
    detail: str = ""


class StackFrame(msgspec.Struct, frozen=True):
    file: str
    line: int
    function: str

    @property
    def location(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def __str__(self) -> str:
        return f"{self.location} in {self.function}"


class OperationRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A recorder's entry, as it stood when the snapshot was taken."""

    op: str
    seq: int
    state: State
    age: float  # seconds since it was issued
    elapsed: float  # seconds from then to its end, or to the snapshot
    site: StackFrame | None = None
    text: str = ""
    digest: int = 0
    tag: str | None = None  # the tag's repr
    peer: int | None = None
    timeout: float | None = None
    task: str = ""
    dtype: str = ""
    shapes: tuple[tuple[int, ...], ...] = ()
    elements_in: int = 0
    elements_out: int = 0

    @property
    def direction(self) -> Direction:
        return direction_of(self.op)

    @property
    def label(self) -> str:
        """Such as "allreduce #41" or "recv #0 from rank 2, tag 'loss'"."""
        peer = "any rank" if self.peer is None else f"rank {self.peer}"
        route = {"send": f" to {peer}", "recv": f" from {peer}", "collective": ""}[self.direction]
        return f"{self.op} #{self.seq}{route}" + ("" if self.tag is None else f" tagged {self.tag}")

    def __str__(self) -> str:
        return f"{self.label} ({self.text})" if self.text else self.label


class TaskState(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a task waits; or where the user's thread is, if the loop has a thread of its own."""

    name: str
    stack: tuple[StackFrame, ...]  # innermost first
    #: It plainly waits for something other than a peer: a sleep, a thread or a stream.
    occupied: bool = False
    thread: bool = False


class LoopState(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the event loop of a rank is doing."""

    state: Literal["running", "blocked", "stopped"] = "running"
    blocked_for: float = 0.0
    stack: tuple[StackFrame, ...] = ()  # of its thread, innermost first, unless it is running
    tasks: tuple[TaskState, ...] = ()
    #: The name that the main task or thread has in `OperationRecord.task`, if that is known.
    main: str = ""


class GroupProgress(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far a process has come in one group."""

    rank: int
    issued: int = 0  # untagged collectives
    #: Unfinished, or ended by the failure; oldest first. A long queue keeps only its ends.
    pending: tuple[OperationRecord, ...] = ()
    #: False if there were too many queues to keep them all.
    complete: bool = True


class OtherGroup(GroupProgress, frozen=True, omit_defaults=True):
    """The same process's progress in another group, whose numbering `rank` and the operations use."""

    key: str = ""
    name: str = ""
    #: The peers of its sends and receives that are in the snapshot's group, and their ranks there.
    peers: dict[int, int] = {}
    #: Its members' ranks in the snapshot's group, as (start, stop, step), while a collective waits.
    members: tuple[tuple[int, int, int], ...] = ()


class Pace(msgspec.Struct, frozen=True):
    """What a rank has done in the last `seconds`."""

    seconds: float
    operations: int
    bytes: int
    #: The share of that time, from 0 to 1, in which it waited for peers.
    waiting: float
    #: The same without its longest waits and its shortest. None if it has issued no collective.
    steady_waiting: float | None = None


class Snapshot(GroupProgress, frozen=True, omit_defaults=True):
    """One rank's state in one group."""

    host: str = ""
    pid: int = 0
    taken: float = 0.0  # time.time()
    recent: tuple[OperationRecord, ...] = ()  # finished, oldest first
    waiting_for: tuple[int, ...] = ()
    elsewhere: tuple[OtherGroup, ...] = ()
    loop: LoopState = LoopState()
    pace: Pace | None = None
