"""Made-up snapshots, for putting situations to the diagnosis."""

import zlib

from aiocomm._diagnostics import Cause, Snapshot, Subject, diagnose
from aiocomm._diagnostics.evidence import LoopState, OperationRecord, StackFrame, TaskState

TRAIN = StackFrame("/job/train.py", 88, "main")
LOADER = StackFrame("/job/loader.py", 17, "next_batch")
BLOCKED = LoopState("blocked", 5.2, (LOADER,))
SLEEPING = LoopState(tasks=(TaskState("main", (LOADER,), occupied=True),))
AWAITING = LoopState(tasks=(TaskState("main", (TRAIN,)),))


def call(op="allreduce", seq=41, text="float32[1024, 768], sum", state="pending", age=5.0, **fields):
    digest = zlib.crc32(f"{op}{text}".encode())
    return OperationRecord(op, seq, state, age, age, TRAIN, text, digest, **{"task": "main", **fields})


def send(peer, **fields):
    return call("send", 0, "float32[3]", peer=peer, **fields)


def recv(peer, **fields):
    return call("recv", 0, "float32[3]", peer=peer, **fields)


def rank(number, *pending, loop=AWAITING, **fields):
    """A rank that finished #40 and has issued `pending`."""
    untagged = [op.seq + 1 for op in pending if op.direction == "collective" and op.tag is None]
    fields = {"issued": max(untagged, default=41), "recent": (call(seq=40, state="succeeded"),), **fields}
    return Snapshot(number, pending=pending, loop=loop, **fields)


def report_on(snapshots, kind="timeout", origin=0, absences=(), size=None, **fields):
    """The report when the first pending operation of `origin` fails, or with `kind=None` when none has."""
    cause = None
    if kind is not None:
        first = next((each.pending[0] for each in snapshots if each.rank == origin and each.pending), None)
        subject = first and Subject(first.op, first.seq, first.tag, first.peer)
        cause = Cause(kind, origin, **{"subject": subject, **fields})
    return diagnose("default", 0, size or len(snapshots) + len(absences), cause, snapshots, absences)
