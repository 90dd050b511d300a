"""Arrays on a GPU: describing, allocating and cutting them. Nothing here reads their memory."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import _cuda
from aiocomm._arrays.dlpack import Export
from aiocomm._arrays.dtypes import UINT8, DType, dtype_of
from aiocomm._arrays.view import Library, Shape, View, dense_strides

_DEFAULT_STREAM = 1  # the legacy one, in CUDA's and DLPack's numbering


class Place(NamedTuple):
    """A GPU, and a thread's current streams there. None is a library's default stream.

    A result that is allocated after the call, on the loop, must still be allocated under the caller's
    streams: a pool reuses memory in the order of the stream that it was allocated on.
    """

    device: int
    torch_stream: Any = None
    cupy_stream: Any = None


def current_place(device: int | None) -> Place | None:
    """This thread's place on that GPU, or else on its current one if it has one. It starts no CUDA."""
    if (current := _cuda.current_device()) is None:
        return None if device is None else Place(device)
    device = current if device is None else device
    torch, cupy = _torch_on_gpu(), sys.modules.get("cupy")
    return Place(
        device, torch and torch.cuda.current_stream(device), cupy and cupy.cuda.get_current_stream(device)
    )


def cupy_place(device: int) -> Place:
    return Place(device, None, _cuda.open_device(device).current_stream("cupy")[1])


def _torch_on_gpu() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


@contextlib.contextmanager
def _on(device: int, torch: Any = None) -> Iterator[None]:
    """Libraries refuse DLPack, or start GPU 0, unless the array's GPU is current. torch has its own say."""
    with (
        _cuda.open_device(device).current(),
        torch.cuda.device(device) if torch else contextlib.nullcontext(),
    ):
        yield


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
    """Describe a CuPy array, from attributes that cost less than its interface does."""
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
        device = _cuda.device_of(pointer)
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
    view.stream = _DEFAULT_STREAM
    return view


def strided_layout(view: View) -> _cuda.Strided:
    """A GPU array as the copying kernel takes it."""
    bits = view.dtype.itemsize * 8
    last_sign = 1 << bits - 1
    flip = last_sign if view.conjugate else 0
    if view.negative:
        flip ^= last_sign | (1 << bits // 2 - 1 if view.dtype.category == "complex" else 0)
    return _cuda.Strided(view.pointer, view.shape, view.strides, view.dtype.itemsize, flip)


def allocate(shape: Shape, dtype: np.dtype[Any], place: Place) -> View:
    """An uninitialised CuPy array."""
    view = cupy_view(_cuda.empty(shape, dtype, place.device, place.cupy_stream))
    view.stream, view.export = (place.cupy_stream and place.cupy_stream.ptr) or _DEFAULT_STREAM, place
    return view


def allocate_tensor(torch: Any, shape: Shape, dtype: DType, torch_dtype: object, place: Place) -> View:
    with _on(place.device, torch):
        stream = place.torch_stream or torch.cuda.default_stream(place.device)
        with torch.cuda.stream(stream):
            tensor = torch.empty(shape, dtype=torch_dtype, device=place.device)
    view = tensor_view(tensor, dtype, None, True)
    view.stream = stream.cuda_stream or _DEFAULT_STREAM
    return view


def allocate_bytes(nbytes: int, place: Place) -> View:
    """Uninitialised uint8 memory, from torch if that uses the GPU.

    A pool reuses memory in the order of its own library's streams, so tensors are safest in torch's.
    It also spares a torch program the import of CuPy.
    """
    if torch := _torch_on_gpu():
        return allocate_tensor(torch, (nbytes,), UINT8, torch.uint8, place)
    return allocate((nbytes,), UINT8.storage, place)


def carve(blob: View, offset: int, nbytes: int, dtype: np.dtype[Any], shape: Shape) -> Any:
    """A CuPy array that shares part of the memory from `allocate_bytes`."""
    assert blob.device is not None
    part = blob.owner[offset : offset + nbytes]
    if blob.library == "torch":
        with _on(blob.device, sys.modules["torch"]):
            part = _cuda.from_dlpack(part)
    return part.view(dtype).reshape(shape)


def carve_tensor(torch: Any, blob: View, offset: int, nbytes: int, dtype: object, shape: Shape) -> Any:
    """The same as a tensor, whose storage is only its own part."""
    assert blob.device is not None
    with _on(blob.device, torch):
        if nbytes == 0:
            return torch.empty(shape, dtype=dtype, device=blob.device)
        return torch.from_dlpack(blob.owner[offset : offset + nbytes]).view(dtype).view(shape)


def to_jax(jax: Any, array: Any, dtype: np.dtype[Any], stream: int | None) -> Any:
    """A JAX array of `dtype` with the bits of a CuPy array, whose memory was allocated on `stream`."""
    with _on(array.data.device_id):
        if dtype.name == "bfloat16":  # CuPy can export it, and a view in JAX would compile a kernel
            array = array.view(dtype)
        # XLA lets go of borrowed memory once its last use is enqueued, and the pool would reuse it too
        # soon. So JAX gets a copy, and the export of that orders the pool's stream after the copying.
        borrowed = jax.dlpack.from_dlpack(array)
        result = jax.device_put(borrowed, may_alias=False)
        result.__dlpack__(stream=stream)
    return result if result.dtype == dtype else result.view(dtype)
