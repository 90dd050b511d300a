"""Key-value stores, through which processes find each other."""

from aiocomm._store.base import NoStoreError, PrefixStore, QueueEmptyError, Store, StoreConnectionError
from aiocomm._store.etcd import EtcdStore
from aiocomm._store.file import FileStore
from aiocomm._store.memory import MemoryStore
from aiocomm._store.tcp import TCPStore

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
