"""The same groups for code with no event loop. Each call returns a `concurrent.futures.Future`."""

from aiocomm.blocking.future import Future, Work
from aiocomm.blocking.group import ProcessGroup, Scope, init_process_group
from aiocomm.blocking.publishing import Publisher, Subscriber
from aiocomm.blocking.store import Store

__all__ = [
    "Future",
    "ProcessGroup",
    "Publisher",
    "Scope",
    "Store",
    "Subscriber",
    "Work",
    "init_process_group",
]
