"""CUDA tensors for the CPU build of torch: tensors in simulated memory, under the real ones' rules.

They can be viewed and communicated, but not computed with. torch and CuPy share their current streams here.
"""

import contextlib
import functools
import math
from unittest import mock

import numpy as np
import torch


@contextlib.contextmanager
def cuda_tensors(machine):
    """Gives a function of (values, device) that makes one."""
    cpu_empty = torch.empty

    def current_index():
        return getattr(getattr(machine.thread, "gpu", None), "index", 0)

    @functools.cache
    def class_on(index):
        class CudaTensor(torch.Tensor):
            is_cuda, is_cpu, device = True, False, torch.device("cuda", index)

            def get_device(self):
                return index

            def exported(self):
                if current_index() != index:
                    raise BufferError("Can't export tensors on a different CUDA device index")
                return self.host

            @property
            def host(self):
                return self.as_subclass(torch.Tensor).numpy()

        return CudaTensor

    def over(memory, index):
        return torch.from_numpy(memory).as_subclass(class_on(index))

    def gpu_of(device):
        return machine.gpus[current_index() if device is None else torch.device(device).index]

    def empty(shape, *, dtype=None, device=None):
        if device is None or torch.device(device if device == "cpu" else as_cuda(device)).type == "cpu":
            return cpu_empty(shape, dtype=dtype)
        gpu, nbytes = gpu_of(as_cuda(device)).start(), math.prod(shape) * dtype.itemsize
        return over(machine.lease(nbytes, gpu.current_stream())[:nbytes], gpu.index).view(dtype).view(shape)

    def as_cuda(device):
        return f"cuda:{device}" if isinstance(device, int) else device

    def from_dlpack(array):
        machine.runtime_gpu()
        return (
            over(array.exported(), array.get_device())
            if torch.is_tensor(array)
            else over(array.host, array.device.id)
        )

    def as_torchs(stream):
        stream.cuda_stream = stream.ptr
        return stream

    @contextlib.contextmanager
    def on_device(index):
        previous, machine.thread.gpu = getattr(machine.thread, "gpu", None), machine.gpus[index].start()
        yield
        machine.thread.gpu = previous

    @contextlib.contextmanager
    def on_stream(stream):
        machine.runtime_gpu()  # it goes back to the current GPU's stream afterwards
        with stream:
            yield

    cuda = {
        "is_initialized": lambda: True,
        "current_stream": lambda device=None: as_torchs(gpu_of(as_cuda(device)).current_stream()),
        "default_stream": lambda device: as_torchs(machine.gpus[device].default_stream),
        "device": on_device,
        "stream": on_stream,
    }
    with (
        mock.patch.multiple(torch, empty=empty, from_dlpack=from_dlpack),
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(
            torch._C, "_cuda_getCurrentRawStream", lambda i: machine.gpus[i].current_stream().ptr, create=True
        ),
    ):
        yield lambda values, device: over(machine.array(np.asarray(values), device).host, device)
