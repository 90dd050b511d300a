"""Links within a host, over shared memory."""

from aiocomm.backends.cpu.shm.receiver import ShmReceiver
from aiocomm.backends.cpu.shm.ring import SUPPORTED, Spares
from aiocomm.backends.cpu.shm.sender import ShmSender

__all__ = ["SUPPORTED", "ShmReceiver", "ShmSender", "Spares"]
