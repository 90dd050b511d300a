"""Key-value stores, through which processes find each other."""

from aiocomm.store.base import Store
from aiocomm.store.errors import NoStoreError, QueueEmptyError, StoreConnectionError
from aiocomm.store.etcd import EtcdStore
from aiocomm.store.file import FileStore
from aiocomm.store.memory import MemoryStore
from aiocomm.store.prefix import PrefixStore
from aiocomm.store.tcp import TCPStore

__all__ = [
    "EtcdStore",
    "FileStore",
    "MemoryStore",
    "NoStoreError",
    "PrefixStore",
    "QueueEmptyError",
    "Store",
    "StoreConnectionError",
    "TCPStore",
]
