"""Turns a rank's live recorders into a snapshot of bounded size."""

from __future__ import annotations

import functools
import math
import os
import socket
import time
from collections.abc import Sequence
from itertools import islice
from operator import attrgetter
from types import CodeType

from aiocomm._diagnostics.cause import Subject
from aiocomm._diagnostics.evidence import (
    OperationRecord,
    OtherGroup,
    RankIdentity,
    Snapshot,
    StackFrame,
    direction_of,
)
from aiocomm._diagnostics.recorder import Entry, Recorder
from aiocomm._diagnostics.stacks import frame_at, inspect_loop
from aiocomm._diagnostics.stats import pace_of
from aiocomm._diagnostics.text import printable

_MOST_QUEUES = 64
_MOST_QUEUES_ELSEWHERE = 8
_MOST_GROUPS = 32
_MOST_MEMBER_RANGES = 16
_LEAST_HISTORY = 4
#: The groups of a deadlock time out together, so a wait that failed this recently still counts.
_JUST_FAILED = 1.0

_started = attrgetter("started")


async def take_snapshot(
    recorder: Recorder,
    place: RankIdentity,
    others: Sequence[tuple[RankIdentity, Recorder]],
    *,
    history: int,
    subject: Subject | None = None,
) -> Snapshot:
    """This rank's state, with its last `history` operations and whatever it knows of `subject`.

    The records are copied before the first await. Cancelling is harmless.
    """
    now, taken, issued = time.monotonic(), time.time(), recorder.issued
    unfinished, finished = _entries(recorder)
    pending, complete = _ends_of_queues(unfinished, _MOST_QUEUES)
    recent = finished[-max(history, _LEAST_HISTORY) :]
    pending += unfinished[: history // 2]
    if subject is not None:
        pending += islice((entry for entry in unfinished if _concerns(entry, subject, place.rank)), 4)
        recent += [entry for entry in finished if _concerns(entry, subject, place.rank)][-4:]
    # Where ranks share a process, nothing says which of them holds which of the other groups.
    shared = any(other.group_id == place.group_id and other.rank != place.rank for other, _ in others)
    return Snapshot(
        rank=place.rank,
        issued=issued,
        pending=_operations(pending, now),
        complete=complete,
        host=printable(socket.gethostname()),
        pid=os.getpid(),
        taken=taken,
        recent=_operations(recent, now),
        waiting_for=recorder.waiting_for[:_MOST_QUEUES],
        elsewhere=() if shared else _other_groups(place, others, now),
        pace=pace_of(finished + _distinct(pending), now),
        loop=await inspect_loop(recorder, {entry.task for entry in pending + recent}, shared=shared),
    )


def _entries(recorder: Recorder) -> tuple[list[Entry], list[Entry]]:
    """Those still waiting or ended by the failure, and the rest."""
    # Each copy is one call into C, which the user's thread cannot interrupt.
    held, recent = recorder.pending.copy(), recorder.recent.copy()
    # There may be thousands, and the loop waits for the GIL meanwhile, so these passes call no Python.
    unfinished = [entry for entry in held.values() if not (entry.state == "succeeded" or entry.failed_alone)]
    finished = []
    for entry in recent:
        if entry.state == "succeeded" or entry.failed_alone:
            finished.append(entry)
        elif id(entry) not in held:
            withdrawn = entry.state in ("cancelled", "aborted") and direction_of(entry.signature.op) == "recv"
            (finished if withdrawn else unfinished).append(entry)
    unfinished.sort(key=_started)
    return unfinished, finished


def _ends_of_queues(entries: list[Entry], most: int) -> tuple[list[Entry], bool]:
    """The first and last of each line of operations that match in order, and whether all lines fitted."""
    ends: dict[object, list[Entry]] = {}
    complete = True
    for entry in entries:
        if (line := (direction_of(entry.signature.op), entry.peer, entry.tag)) in ends:
            ends[line][1] = entry
        elif len(ends) < most:
            ends[line] = [entry, entry]
        else:
            complete = False
    return [entry for pair in ends.values() for entry in pair], complete


def _tag_of(entry: Entry) -> str | None:
    return None if entry.tag is None else repr(entry.tag)


def _concerns(entry: Entry, subject: Subject, rank: int) -> bool:
    direction = direction_of(entry.signature.op)
    if direction == direction_of(subject.op):
        related = entry.seq == subject.seq and entry.peer == subject.peer
    else:
        related = "collective" not in (direction, direction_of(subject.op)) and subject.peer in (rank, None)
    return related and _tag_of(entry) == subject.tag


@functools.lru_cache(maxsize=256)
def call_site(code: CodeType, offset: int, file: str) -> StackFrame:
    # `file` is part of the key because code objects from different files can be equal.
    return frame_at(code, next((line for start, end, line in code.co_lines() if start <= offset < end), None))


def _operations(entries: list[Entry], now: float) -> tuple[OperationRecord, ...]:
    return tuple(_operation(entry, now) for entry in _distinct(entries))


def _distinct(entries: list[Entry]) -> list[Entry]:
    return sorted({id(entry): entry for entry in entries}.values(), key=_started)


def _operation(entry: Entry, now: float) -> OperationRecord:
    signature = entry.signature
    return OperationRecord(
        op=signature.op,
        seq=entry.seq,
        state=entry.state,
        age=max(now - entry.started, 0.0),
        elapsed=max((entry.ended or now) - entry.started, 0.0),
        site=call_site(entry.code, entry.offset, entry.code.co_filename),
        text=printable(signature.text, 300),
        digest=signature.digest,
        tag=_tag_of(entry),
        peer=entry.peer,
        timeout=entry.timeout if math.isfinite(entry.timeout) else None,
        task=printable(entry.task, 100),
        dtype=signature.dtype,
        shapes=signature.shapes,
        elements_in=signature.elements_in,
        elements_out=signature.elements_out,
    )


def _other_groups(
    place: RankIdentity, others: Sequence[tuple[RankIdentity, Recorder]], now: float
) -> tuple[OtherGroup, ...]:
    others = [pair for pair in others if pair[0].group_id != place.group_id]
    others.sort(key=lambda pair: not pair[1].pending)
    rank_here = {process: rank for rank, process in enumerate(place.processes)} if others else {}
    return tuple(_other_group(other, recorder, rank_here, now) for other, recorder in others[:_MOST_GROUPS])


def _other_group(
    place: RankIdentity, recorder: Recorder, rank_here: dict[str, int], now: float
) -> OtherGroup:
    live = [entry for entry in _entries(recorder)[0] if not entry.ended or now - entry.ended < _JUST_FAILED]
    entries, complete = _ends_of_queues(live, _MOST_QUEUES_ELSEWHERE)
    pending = _operations(entries, now)
    peers = {op.peer: place.processes[op.peer] for op in pending if op.peer is not None}
    members = place.processes if any(op.peer is None for op in pending) else ()
    return OtherGroup(
        rank=place.rank,
        issued=recorder.issued,
        pending=pending,
        complete=complete,
        key=f"{place.group_id}/{place.generation}",
        name=printable(place.name, 100),
        peers={peer: rank_here[process] for peer, process in peers.items() if process in rank_here},
        members=_as_ranges(sorted(rank_here[process] for process in members if process in rank_here)),
    )


def _as_ranges(ranks: list[int]) -> tuple[tuple[int, int, int], ...]:
    ranges: list[tuple[int, int, int]] = []
    for rank in ranks:
        if ranges:
            start, stop, step = ranges[-1]
            gap = rank - (stop - 1)
            if gap and (gap == step or stop - start == 1):
                ranges[-1] = (start, rank + 1, gap)
                continue
        ranges.append((rank, rank + 1, 1))
    return tuple(ranges[:_MOST_MEMBER_RANGES])
