"""NVIDIA's driver, called directly.

CuPy's binding lacks most of these calls, and takes 50 ms to import. It also makes some with the GIL
held, and one that blocked behind a stuck kernel would stop the thread that aborts it.
"""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from _cuda.libraries import CudaUnavailableError

#: What a query gives for an event that has not happened. 0 is done; the rest are errors.
PENDING = 600
PEER_ACCESS_ALREADY_ENABLED = 704

EVENT_DISABLE_TIMING = 2
STREAM_NON_BLOCKING = 1
CAPTURE_MODE_RELAXED = 2
IPC_LAZY_PEER_ACCESS = 1
POINTER_DEVICE_ORDINAL = 9
COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


#: The arguments of each function, as in cuda.h. All return a status.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_int,),
    "cuDriverGetVersion": (c_void_p,),
    "cuGetErrorName": (c_int, c_void_p),
    "cuGetErrorString": (c_int, c_void_p),
    "cuDeviceGetCount": (c_void_p,),
    "cuDeviceGetName": (c_void_p, c_int, c_int),
    "cuDeviceGetUuid_v2": (c_void_p, c_int),
    "cuDeviceGetAttribute": (c_void_p, c_int, c_int),
    "cuDeviceTotalMem_v2": (c_void_p, c_int),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuCtxGetCurrent": (c_void_p,),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxGetDevice": (c_void_p,),
    "cuCtxEnablePeerAccess": (c_void_p, c_int),
    "cuThreadExchangeStreamCaptureMode": (c_void_p,),
    "cuStreamCreate": (c_void_p, c_int),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuStreamIsCapturing": (c_void_p, c_void_p),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_int),
    "cuEventCreate": (c_void_p, c_int),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventQuery": (c_void_p,),
    "cuPointerGetAttribute": (c_void_p, c_int, c_void_p),
    "cuMemAlloc_v2": (c_void_p, c_size_t),
    "cuMemFree_v2": (c_void_p,),
    "cuMemAllocAsync": (c_void_p, c_size_t, c_void_p),
    "cuMemFreeAsync": (c_void_p, c_void_p),
    "cuMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_void_p, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_void_p, c_size_t, c_void_p),
    "cuIpcGetMemHandle": (c_void_p, c_void_p),
    "cuIpcOpenMemHandle_v2": (c_void_p, IpcHandle, c_int),
    "cuIpcCloseMemHandle": (c_void_p,),
}


@functools.cache
def installed() -> ctypes.CDLL | None:
    """The driver, if this machine has one. Loading it does not start CUDA."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@functools.cache
def libcuda() -> ctypes.CDLL:
    if (loaded := installed()) is None:
        raise CudaUnavailableError(
            "GPU arrays need NVIDIA's driver, and libcuda.so.1 did not load: install the driver, "
            "or start the container with --gpus"
        )
    for name, arguments in SIGNATURES.items():
        if not hasattr(loaded, name):
            raise CudaUnavailableError(f"NVIDIA's driver lacks {name}: install one for CUDA 12 or later")
        getattr(loaded, name).argtypes = arguments
    return loaded


def error_text(status: int) -> str:
    name, text = c_char_p(), c_char_p()
    libcuda().cuGetErrorName(status, byref(name))
    libcuda().cuGetErrorString(status, byref(text))
    return (
        f"{name.value.decode()}: {text.value.decode()}"
        if name.value and text.value
        else f"CUDA error {status}"
    )


def check(status: int) -> None:
    if status:
        raise RuntimeError(error_text(status))


def call(name: str, *arguments: object) -> None:
    check(getattr(libcuda(), name)(*arguments))


def fetch(kind: Any, name: str, *arguments: object) -> int:
    """Call a function whose first argument receives a number of that C type."""
    result = kind()
    call(name, byref(result), *arguments)
    return result.value or 0


def version() -> int:
    """The newest CUDA that the driver supports, such as 12080."""
    return fetch(c_int, "cuDriverGetVersion")


def current_device() -> int | None:
    """The GPU that this thread chose, through any library. It starts nothing."""
    index = c_int()
    if (loaded := installed()) is None or loaded.cuCtxGetDevice(byref(index)):
        return None
    return index.value


def device_of(pointer: int) -> int:
    """The GPU that holds that address. An empty array, which has none, is on the current one."""
    if not pointer:
        return current_device() or 0
    return fetch(c_int, "cuPointerGetAttribute", POINTER_DEVICE_ORDINAL, pointer)
