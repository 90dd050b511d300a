"""The only code that calls CUDA, CuPy or NCCL. Importing it loads none of them.

Streams, events and memory are plain integers.
"""

from _cuda.arrays import empty, from_dlpack, to_device
from _cuda.description import Description, describe
from _cuda.device import Device, Mark, Origin, open_device, preload
from _cuda.driver import PENDING, current_device, device_of, error_text, installed
from _cuda.kernels import MAX_SEGMENTS, MAX_SOURCES, Kernels, Strided
from _cuda.libraries import CudaUnavailableError
from _cuda.locks import call_holding
from _cuda.nccl import NCCL_DTYPES, ClosedError, NcclCommunicator, connect, unique_id

__all__ = [
    "MAX_SEGMENTS",
    "MAX_SOURCES",
    "NCCL_DTYPES",
    "PENDING",
    "ClosedError",
    "CudaUnavailableError",
    "Description",
    "Device",
    "Kernels",
    "Mark",
    "NcclCommunicator",
    "Origin",
    "Strided",
    "call_holding",
    "connect",
    "current_device",
    "describe",
    "device_of",
    "empty",
    "error_text",
    "from_dlpack",
    "installed",
    "open_device",
    "preload",
    "to_device",
    "unique_id",
]
