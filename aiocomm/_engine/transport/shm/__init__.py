"""Links within a host, over shared memory."""

from aiocomm._engine.transport.shm.receiver import ShmReceiver
from aiocomm._engine.transport.shm.ring import SUPPORTED, Spares
from aiocomm._engine.transport.shm.sender import ShmSender

__all__ = ["SUPPORTED", "ShmReceiver", "ShmSender", "Spares"]
