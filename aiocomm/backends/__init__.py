"""What a third-party backend is written with. The built-in backends, in the subpackages, are private."""

from aiocomm._arrays import DType, Kernel, ReduceOp, Stream, View, kernel_for, stream_of
from aiocomm.backends.piped import Pipe, PipeBackend
from aiocomm.backends.protocol import (
    PROTOCOL_VERSION,
    Backend,
    BackendContext,
    Channel,
    Operation,
    Primitive,
)

__all__ = [
    "PROTOCOL_VERSION",
    "Backend",
    "BackendContext",
    "Channel",
    "DType",
    "Kernel",
    "Operation",
    "Pipe",
    "PipeBackend",
    "Primitive",
    "ReduceOp",
    "Stream",
    "View",
    "kernel_for",
    "stream_of",
]
