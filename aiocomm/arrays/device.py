"""Arrays on a GPU: describing, allocating and cutting them. Nothing here reads their memory."""

from __future__ import annotations

import importlib
import math
import sys
from typing import Any

import numpy as np

from aiocomm.arrays.dlpack import Export
from aiocomm.arrays.dtypes import UINT8, DType, dtype_of
from aiocomm.arrays.view import ALIGNMENT, Library, Shape, View, dense_strides


def _describe(
    owner: object, library: Library, dtype: DType, shape: Shape, strides: Shape, pointer: int, device: int
) -> View:
    size = math.prod(shape)
    dense = dense_strides(shape, dtype.itemsize)
    contiguous = strides == dense or all(
        length == 1 or stride == wanted for length, stride, wanted in zip(shape, strides, dense, strict=True)
    )
    plain = size == 0 or (contiguous and pointer % dtype.storage.alignment == 0)
    return View(
        owner, library, dtype, shape, size, size * dtype.itemsize, None, plain, pointer, device, strides
    )


def tensor_view(tensor: Any, dtype: DType, storage: object, plain: bool) -> View:
    """Describe a CUDA tensor, leaving its lazy bits to the caller."""
    itemsize = dtype.itemsize
    size = tensor.numel()
    return View(
        tensor,
        "torch",
        dtype,
        tuple(tensor.shape),
        size,
        size * itemsize,
        None,
        plain,
        tensor.data_ptr(),
        tensor.get_device(),
        tuple([stride * itemsize for stride in tensor.stride()]),
        storage,
    )


def _native_dtype(dtype: np.dtype[Any]) -> DType:
    if not dtype.isnative:
        raise ValueError(f"a GPU array must be in native byte order, not {dtype}")
    return dtype_of(dtype)


def cupy_view(x: Any) -> View:
    """Describe a real CuPy array, from attributes that cost less than its interface does."""
    dtype, memory = _native_dtype(x.dtype), x.data
    pointer, size = memory.ptr, x.size
    plain = x.flags.c_contiguous and pointer % dtype.storage.alignment == 0
    return View(
        x,
        "cupy",
        dtype,
        x.shape,
        size,
        size * dtype.itemsize,
        None,
        plain,
        pointer,
        memory.device_id,
        x.strides,
    )


def interface_view(x: Any) -> View:
    """Describe anything with `__cuda_array_interface__`."""
    interface = x.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("a masked GPU array would lose its mask: pass the data and the mask as two arrays")
    # The interface's type string cannot name bfloat16, so an array's own dtype comes first.
    declared = getattr(x, "dtype", None)
    dtype = _native_dtype(declared if isinstance(declared, np.dtype) else np.dtype(interface["typestr"]))
    shape = tuple(interface["shape"])
    strides = tuple(interface.get("strides") or dense_strides(shape, dtype.itemsize))
    pointer, readonly = interface["data"]
    device = getattr(getattr(x, "device", None), "id", None)
    if device is None:
        device = importlib.import_module("_cuda").device_of(pointer)
    view = _describe(x, "cupy", dtype, shape, strides, pointer, device)
    view.readonly, view.stream = readonly, interface.get("stream")
    return view


def export_view(owner: object, library: Library, export: Export) -> View:
    """Describe a DLPack export from a GPU."""
    assert export.device is not None
    view = _describe(
        owner, library, export.dtype, export.shape, export.strides, export.pointer, export.device
    )
    view.export, view.readonly = export.capsule, export.readonly
    view.stream = 1  # the legacy default stream, in CUDA's and DLPack's numbering
    return view


def allocate(shape: Shape, dtype: np.dtype[Any], device: int) -> View:
    """An uninitialised CuPy array."""
    array = importlib.import_module("_cuda").empty(shape, dtype, device)
    return cupy_view(array) if type(array).__module__ == "cupy" else interface_view(array)


def allocate_bytes(nbytes: int, device: int) -> View:
    """Uninitialised uint8 memory, from torch if that uses the GPU.

    A pool reuses memory in the order of its own library's streams, so tensors are safest in torch's.
    It also spares a torch program the import of CuPy.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return allocate((nbytes,), UINT8.storage, device)
    return tensor_view(torch.empty(nbytes, dtype=torch.uint8, device=device), UINT8, None, True)


def carve(blob: View, offset: int, nbytes: int, dtype: np.dtype[Any], shape: Shape) -> Any:
    """A CuPy array that shares part of the memory from `allocate_bytes`."""
    part = blob.owner[offset : offset + nbytes]
    if blob.library == "torch":
        part = importlib.import_module("_cuda").from_dlpack(part)
    return part.view(dtype).reshape(shape)


def carve_tensor(torch: Any, blob: View, offset: int, nbytes: int, dtype: object, shape: Shape) -> Any:
    """The same as a tensor, whose storage is only its own part."""
    if nbytes == 0:
        return torch.empty(shape, dtype=dtype, device=blob.device)
    return torch.from_dlpack(blob.owner[offset : offset + nbytes]).view(dtype).view(shape)


def to_jax(jax: Any, array: Any, dtype: np.dtype[Any]) -> Any:
    """A JAX array of `dtype` with the bits of a CuPy array."""
    if array.data.ptr % ALIGNMENT:  # XLA's kernels assume it, and rows of a result may start anywhere
        array = array.copy()
    if dtype.name == "bfloat16":  # CuPy can export it, and a view in JAX would compile a kernel
        array = array.view(dtype)
    result = jax.dlpack.from_dlpack(array)
    return result if result.dtype == dtype else result.view(dtype)
