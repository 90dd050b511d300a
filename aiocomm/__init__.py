"""Collective communication for asyncio."""

import importlib
from typing import TYPE_CHECKING

from aiocomm._errors import (
    AbortedError,
    CommError,
    CommTimeoutError,
    Error,
    MismatchError,
    PeerLostError,
    RendezvousError,
)

if TYPE_CHECKING:
    from aiocomm._arrays import ReduceOp
    from aiocomm._control import Membership
    from aiocomm._diagnostics import Report
    from aiocomm._group import ProcessGroup, Scope, Work, WorkResult, init_process_group
    from aiocomm._publishing import Publisher, Subscriber
    from aiocomm._store import (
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
    "Scope",
    "Store",
    "StoreConnectionError",
    "Subscriber",
    "TCPStore",
    "Work",
    "WorkResult",
    "init_process_group",
]


# The rest is loaded on first use, so that importing aiocomm costs little where it may not be needed.
_LATE = {
    "ReduceOp": "_arrays",
    "Report": "_diagnostics",
    "ProcessGroup": "_group",
    "Scope": "_group",
    "Work": "_group",
    "WorkResult": "_group",
    "init_process_group": "_group",
    "Membership": "_control",
    "Publisher": "_publishing",
    "Subscriber": "_publishing",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("blocking", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_LATE.get(name, '_store')}")
        return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
