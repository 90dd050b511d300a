"""The only code that calls CUDA, CuPy or NCCL. Importing it loads none of them.

Streams, events and memory are plain integers. Callers reach everything through this module's
attributes (`_cuda.open_device`), so that the tests can put a simulation in its place.
"""

from _cuda.arrays import current_device, device_of, empty, from_dlpack, to_device
from _cuda.description import Description, describe
from _cuda.device import PENDING, Device, Mark, Origin, open_device
from _cuda.kernels import MAX_SEGMENTS, MAX_SOURCES, Kernels, Strided
from _cuda.libraries import CudaUnavailableError
from _cuda.nccl import NCCL_DTYPES, Communicator, connect, unique_id

__all__ = [
    "MAX_SEGMENTS",
    "MAX_SOURCES",
    "NCCL_DTYPES",
    "PENDING",
    "Communicator",
    "CudaUnavailableError",
    "Description",
    "Device",
    "Kernels",
    "Mark",
    "Origin",
    "Strided",
    "connect",
    "current_device",
    "describe",
    "device_of",
    "empty",
    "from_dlpack",
    "open_device",
    "to_device",
    "unique_id",
]
