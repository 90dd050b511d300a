"""Collective communication for asyncio."""

import importlib
from types import ModuleType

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
from aiocomm.publishing import Publisher, Subscriber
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
    "Publisher",
    "QueueEmptyError",
    "ReduceOp",
    "RendezvousError",
    "Report",
    "Store",
    "StoreConnectionError",
    "Subscriber",
    "TCPStore",
    "Work",
    "WorkResult",
    "init_process_group",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("blocking", "testing"):  # loaded late, to keep `import aiocomm` quick
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
