"""Collective communication for asyncio."""

from aiocomm.arrays import ReduceOp
from aiocomm.diagnostics import Report
from aiocomm.errors import (
    AbortedError,
    CommError,
    CommTimeoutError,
    Error,
    MismatchError,
    PeerLostError,
    RendezvousError,
)
from aiocomm.group import ProcessGroup, init_process_group
from aiocomm.membership import Membership
from aiocomm.store import (
    EtcdStore,
    FileStore,
    MemoryStore,
    NoStoreError,
    PrefixStore,
    QueueEmptyError,
    Store,
    StoreConnectionError,
    TCPStore,
)
from aiocomm.work import Work, WorkResult

__version__ = "0.1.0"

__all__ = [
    "AbortedError",
    "CommError",
    "CommTimeoutError",
    "Error",
    "EtcdStore",
    "FileStore",
    "Membership",
    "MemoryStore",
    "MismatchError",
    "NoStoreError",
    "PeerLostError",
    "PrefixStore",
    "ProcessGroup",
    "QueueEmptyError",
    "ReduceOp",
    "RendezvousError",
    "Report",
    "Store",
    "StoreConnectionError",
    "TCPStore",
    "Work",
    "WorkResult",
    "init_process_group",
]
