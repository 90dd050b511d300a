"""What a store raises beyond CommTimeoutError and RendezvousError."""

from aiocomm._errors import Error, RendezvousError


class StoreConnectionError(RendezvousError, ConnectionError):
    """The store is out of reach: its connection was lost, or it has been closed."""


class NoStoreError(StoreConnectionError):
    """Nothing listens at the address."""


class QueueEmptyError(Error):
    """`queue_pop(block=False)` found no item."""
