"""Reads DLPack exports. NumPy's own reader knows neither GPUs nor bfloat16."""

from __future__ import annotations

import ctypes
from typing import Any

import msgspec

from aiocomm._arrays.dtypes import DType, dtype_named
from aiocomm._arrays.view import Shape, dense_strides

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_READ_ONLY, _COPIED = 1, 2
#: Another major version may lay out everything after the version differently.
_MAJOR = 1
_NAMES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat{}",
    5: "complex{}",
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(msgspec.Struct):
    #: Never consumed, so it holds the memory and its own destructor lets go.
    capsule: object
    pointer: int
    device: int | None
    dtype: DType
    shape: Shape
    strides: Shape
    readonly: bool


def export_of(x: Any, **options: object) -> Export:
    """Export `x`. On a GPU, its producer makes it ready on the legacy default stream."""
    kind = type(x).__name__
    try:
        try:
            capsule = x.__dlpack__(max_version=(_MAJOR, 0), **options)
        except TypeError:  # the protocol's way to find that a producer is older
            capsule = x.__dlpack__(**options)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"this {kind} cannot share its memory through DLPack: {error}") from error
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_capsule_pointer(capsule, name))
        major, minor = managed.version
        if major != _MAJOR:
            raise ValueError(
                f"this {kind} gave DLPack {major}.{minor} when asked for {_MAJOR}.x, the only version that "
                "can be read here: convert it to a NumPy or CuPy array"
            )
        # Writes to a copy would never reach the caller.
        tensor, readonly = managed.tensor, bool(managed.flags & (_READ_ONLY | _COPIED))
    elif name == b"dltensor":
        # Before 1.0 there are no flags, and immutable or mapped memory looks like any other.
        tensor, readonly = _Tensor.from_address(_capsule_pointer(capsule, name)), True
    else:
        raise ValueError(f"this {kind} gave a DLPack capsule that was already used")
    if tensor.device_type not in _HOST_DEVICES + _CUDA_DEVICES:
        raise ValueError(f"this {kind} is on neither the CPU nor a CUDA device: move it to one of them")
    if tensor.code not in _NAMES or tensor.lanes != 1 or tensor.bits % 8:
        raise TypeError(f"this {kind} has packed or unknown elements: pass a view of its bytes")
    dtype = dtype_named(_NAMES[tensor.code].format(tensor.bits), tensor.bits // 8)
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    else:
        strides = dense_strides(shape, dtype.itemsize)
    device = tensor.device_id if tensor.device_type in _CUDA_DEVICES else None
    return Export(capsule, tensor.data + tensor.byte_offset, device, dtype, shape, strides, readonly)
