"""Chooses a lane's link from where its ranks' GPUs are."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from pathlib import Path

import msgspec

import _cuda
from aiocomm.backends.cuda.ipc import IpcLink, IpcUnavailableError
from aiocomm.backends.cuda.link import CommGroup, CudaLink
from aiocomm.backends.cuda.local import LocalLink
from aiocomm.backends.cuda.messages import MessageLink, Pairs
from aiocomm.backends.cuda.nccl import CollectiveLink
from aiocomm.backends.cuda.stager import Stager


class CudaOptions(msgspec.Struct, frozen=True):
    allow_ipc: bool = True
    #: Whether NCCL adds up half precision in float32.
    widen: bool = False


class RankInfo(msgspec.Struct, frozen=True):
    gpu: str
    host: str
    options: CudaOptions


def nccl_host_id() -> str:
    """As NCCL tells hosts apart. It takes processes that differ in this for strangers, even on one GPU."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    boot = boot_id.read_text() if boot_id.exists() else ""
    return os.environ.get("NCCL_HOSTID") or f"{socket.gethostname()}/{boot}"


def open_link(group: CommGroup, stager: Stager, options: CudaOptions, pairs: Pairs) -> CudaLink:
    """Blocks until all the lane's ranks have come. They all choose alike, or all raise RuntimeError."""
    if group.size == 1:
        return LocalLink(group, stager)
    ranks = group.meet("placement", RankInfo(stager.device.identity(), nccl_host_id(), options))
    if len(widens := {each.options.widen: rank for rank, each in zip(group.members, ranks, strict=True)}) > 1:
        raise RuntimeError(
            f'rank {widens[True]} joined with accumulate="float32" and rank {widens[False]} without it: '
            "give every rank the same"
        )
    sharing = _sharing(ranks, group.members)
    one_gpu = len({each.gpu for each in ranks}) == 1
    if not all(each.options.allow_ipc for each in ranks):
        remedy = 'give each rank its own GPU, or use backend="auto" on all of them, which has CUDA IPC'
    elif len(ranks) > _cuda.MAX_SOURCES:
        remedy = f"give each rank its own GPU, as CUDA IPC joins at most {_cuda.MAX_SOURCES} ranks"
    elif not (one_gpu or len({each.host for each in ranks}) == 1):
        remedy = (
            "CUDA IPC needs all the ranks of a collective on one host, so give each rank its own GPU, "
            "or use send and recv, or subgroups from pg.split"
        )
    elif one_gpu or sharing or group.is_message:
        try:
            return IpcLink(group, stager)
        except IpcUnavailableError as error:
            remedy = str(error)
    if sharing:
        raise RuntimeError(f"{sharing}, which NCCL refuses: {remedy}")
    stager.device.kernels()  # loading them later could wait for a kernel that waits for us
    if group.is_message:
        return MessageLink(group, stager, pairs)
    return CollectiveLink(group, stager, widen=options.widen)


def _sharing(ranks: Sequence[RankInfo], members: Sequence[int]) -> str | None:
    taken: dict[tuple[str, str], int] = {}
    for each, rank in zip(ranks, members, strict=True):
        if (other := taken.setdefault((each.gpu, each.host), rank)) != rank:
            return f"ranks {other} and {rank} share {each.gpu}"
    return None
