"""Chooses a lane's link from where its ranks' GPUs are."""

from __future__ import annotations

import os
from collections.abc import Sequence

import msgspec

import _cuda
from aiocomm.backends.cuda.ipc import IpcLink
from aiocomm.backends.cuda.link import Link, Party
from aiocomm.backends.cuda.local import LocalLink
from aiocomm.backends.cuda.mover import Mover
from aiocomm.backends.cuda.nccl import NcclLink


class Seat(msgspec.Struct, frozen=True):
    gpu: str
    #: NCCL takes processes that differ in this for different hosts, even on one GPU.
    posing_as: str
    allow_ipc: bool


def choose_link(party: Party, mover: Mover, *, allow_ipc: bool, sends: bool) -> Link:
    """Blocks until all the lane's ranks have come. They all choose alike, or all raise RuntimeError."""
    if party.size == 1:
        return LocalLink(party, mover)
    seats = party.meet("seat", Seat(mover.device.identity(), os.environ.get("NCCL_HOSTID", ""), allow_ipc))
    return IpcLink(party, mover, sends=sends) if uses_ipc(seats, party.members) else NcclLink(party, mover)


def uses_ipc(seats: Sequence[Seat], ranks: Sequence[int]) -> bool:
    one_gpu = len({seat.gpu for seat in seats}) == 1
    if one_gpu and all(seat.allow_ipc for seat in seats):
        if len(seats) > _cuda.MAX_SOURCES:
            raise RuntimeError(f"{len(seats)} ranks share one GPU, and at most {_cuda.MAX_SOURCES} can")
        return True
    taken: dict[tuple[str, str], int] = {}
    for seat, rank in zip(seats, ranks, strict=True):
        if (other := taken.setdefault((seat.gpu, seat.posing_as), rank)) != rank:
            remedy = (
                'give each rank its own GPU, or use backend="auto" on all of them, which has CUDA IPC'
                if one_gpu
                else "CUDA IPC needs all the ranks of a collective on one GPU, so give each rank its own, "
                "or use send and recv, or subgroups from pg.split"
            )
            raise RuntimeError(f"ranks {other} and {rank} share {seat.gpu}, which NCCL refuses: {remedy}")
    return False
