"""libcuda's entry points. Each takes its arguments as 64-bit words, and returns a status or None."""

import ctypes
import os
from ctypes import c_int, c_uint64

import numpy as np
import psutil

from tests.cuda.simulation.machine import ILLEGAL_ADDRESS, INVALID_CONTEXT, INVALID_HANDLE, CudaError, Stream

_INVALID_VALUE, _NOT_INITIALIZED, _INVALID_DEVICE, _NO_PEER_ACCESS = 1, 3, 101, 217
_NOT_READY, _ALREADY_ENABLED, _CAPTURE_UNSUPPORTED = 600, 704, 900
_RELAXED, _FIRST_CONTEXT = 2, 100
_WITHOUT_INIT = ("cuInit", "cuDriverGetVersion", "cuGetErrorName", "cuGetErrorString")
_TEXTS = {
    _NOT_INITIALIZED: (b"CUDA_ERROR_NOT_INITIALIZED", b"initialization error"),
    _NO_PEER_ACCESS: (b"CUDA_ERROR_PEER_ACCESS_UNSUPPORTED", b"peer access is not supported"),
    INVALID_CONTEXT: (b"CUDA_ERROR_INVALID_CONTEXT", b"invalid device context"),
    INVALID_HANDLE: (b"CUDA_ERROR_INVALID_HANDLE", b"invalid resource handle"),
    ILLEGAL_ADDRESS: (b"CUDA_ERROR_ILLEGAL_ADDRESS", b"an illegal memory access was encountered"),
}


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def int32(word):
    return c_int(word).value


class Driver:
    version = 12090

    def __init__(self, machine, kernels):
        self.machine, self._kernels = machine, kernels
        self._events = {}  # the GPU, and the launch that it stands for
        self._functions = {}
        self._files = {}

    def entry_point(self, name):
        if not self.machine.initialised and name not in _WITHOUT_INIT:
            raise CudaError(_NOT_INITIALIZED)
        return getattr(self, name)

    def _gpu(self, index):
        if not 0 <= int32(index) < len(self.machine.gpus):
            raise CudaError(_INVALID_DEVICE)
        return self.machine.gpus[int32(index)]

    # The machine

    def cuInit(self):
        if not self.machine.initialised:
            self.machine.may_block("starting CUDA")
        self.machine.initialised = True

    def cuDriverGetVersion(self, result):
        put(result, self.version, c_int)

    def cuGetErrorName(self, status, result):
        put(result, _TEXTS.get(int32(status), (None, None))[0], ctypes.c_char_p)

    def cuGetErrorString(self, status, result):
        put(result, _TEXTS.get(int32(status), (None, None))[1], ctypes.c_char_p)

    def cuGetExportTable(self):
        return _INVALID_VALUE  # NVRTC asks, for a cache that it can do without

    def cuDeviceGetCount(self, result):
        put(result, len(self.machine.gpus), c_int)

    def cuDeviceGetName(self, result, _, index):
        ctypes.memmove(result, b"Simulated GPU\0", 14)

    def cuDeviceGetUuid_v2(self, result, index):
        ctypes.memmove(result, self._gpu(index).index.to_bytes(16), 16)

    def cuDeviceGetAttribute(self, result, attribute, index):
        put(result, {75: 9, 76: 0}[int32(attribute)], c_int)

    def cuDeviceTotalMem_v2(self, result, index):
        put(result, 80 << 30)

    # Contexts

    def cuDevicePrimaryCtxRetain(self, result, index):
        if not self._gpu(index).started:
            self.machine.may_block("starting a GPU")
        put(result, _FIRST_CONTEXT + self._gpu(index).start().index)

    def cuCtxGetCurrent(self, result):
        gpu = getattr(self.machine.thread, "gpu", None)
        put(result, 0 if gpu is None else _FIRST_CONTEXT + gpu.index)

    def cuCtxSetCurrent(self, context):
        self.machine.thread.gpu = self.machine.gpus[context - _FIRST_CONTEXT] if context else None

    def cuCtxGetDevice(self, result):
        put(result, self.machine.current().index, c_int)

    def cuCtxEnablePeerAccess(self, context):
        peers = self.machine.current().peers
        if not self.machine.peer_access or context in peers:
            return _ALREADY_ENABLED if context in peers else _NO_PEER_ACCESS
        return peers.add(context)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        previous = getattr(self.machine.thread, "capture_mode", 0)
        self.machine.thread.capture_mode = c_int.from_address(mode).value
        put(mode, previous, c_int)

    # Streams and events

    def cuStreamCreate(self, result, flags):
        assert int32(flags) == 1, "the default stream would wait for a blocking one"
        stream = Stream(self.machine.current())
        self.machine.held[stream.handle] = "a stream"
        put(result, stream.handle)

    def cuStreamDestroy_v2(self, handle):
        del self.machine.held[handle]
        self.machine.stream_at(handle)  # what it still has to do goes on
        del self.machine.streams[handle]

    def cuStreamIsCapturing(self, handle, result):
        put(result, self.machine.stream_at(handle).capturing, c_int)

    def cuStreamWaitEvent(self, handle, event):
        self.machine.stream_at(handle).wait(self._events[event][1])

    def cuEventCreate(self, result):
        gpu, event = self.machine.current(), next(self.machine.numbers)
        gpu.events += 1
        self._events[event] = gpu, None
        put(result, event)

    def cuEventRecord(self, event, handle):
        stream = self.machine.stream_at(handle)
        if self._events[event][0] is not stream.gpu:
            raise CudaError(INVALID_HANDLE)
        self._events[event] = stream.gpu, stream.record()

    def cuEventQuery(self, event):
        machine, (gpu, launch) = self.machine, self._events[event]
        gpu.answers.wait()
        gpu.queries += 1
        relaxed = getattr(machine.thread, "capture_mode", 0) == _RELAXED
        if not relaxed and any(stream.capturing for stream in list(machine.streams.values())):
            machine.fault("a query spoiled a graph capture")
            return _CAPTURE_UNSUPPORTED
        machine.run()
        return gpu.error or (0 if launch is None or launch.done else _NOT_READY)

    # Memory

    def cuPointerGetAttribute(self, result, _, pointer):
        put(result, self.machine.block_at(pointer).gpu.index, c_int)

    def cuMemAllocAsync(self, result, nbytes, handle):
        self.machine.may_block("allocating")
        block = self.machine.take(nbytes, self.machine.stream_at(handle))
        self.machine.held[block.start] = f"{nbytes} bytes"
        put(result, block.start)

    def cuMemFreeAsync(self, pointer, handle):
        del self.machine.held[pointer]
        self.machine.give(self.machine.block_at(pointer), self.machine.stream_at(handle))

    def cuMemcpyAsync(self, target, source, nbytes, handle):
        memory = self.machine.memory
        self.machine.stream_at(handle).copy(lambda: np.copyto(memory(target, nbytes), memory(source, nbytes)))

    def cuMemcpyHtoDAsync_v2(self, target, host, nbytes, handle):
        self.machine.may_block("copying from pageable memory")
        staged, memory = _host_memory(host, nbytes).copy(), self.machine.memory
        self.machine.stream_at(handle).copy(lambda: np.copyto(memory(target, nbytes), staged))

    def cuMemcpyDtoHAsync_v2(self, host, source, nbytes, handle):
        self.machine.may_block("copying to pageable memory")
        target, memory = _host_memory(host, nbytes), self.machine.memory
        self.machine.stream_at(handle).copy(lambda: np.copyto(target, memory(source, nbytes)))

    def cuMemAlloc_v2(self, result, nbytes):
        gpu = self.machine.current()
        path = self.machine.directory / f"memory-{gpu.index}-{os.getpid()}-{next(self.machine.numbers)}"
        put(result, self._map(path, np.memmap(path, mode="w+", shape=nbytes), f"{nbytes} bytes"))

    def cuMemFree_v2(self, pointer):
        path = self._unmap(pointer)
        self.machine.block_at(pointer).spoil()
        for mapping in path.parent.glob(f"{path.name}.*"):
            if _is_running(int(mapping.name.split(".")[1])):
                self.machine.fault("memory was freed while a peer had it mapped")
        path.unlink()
        return self.machine.current().error

    def cuIpcGetMemHandle(self, result, pointer):
        ctypes.memmove(result, self._files[pointer].name.encode().ljust(64, b"\0"), 64)

    def cuIpcOpenMemHandle_v2(self, result, handle):
        machine, path = self.machine, self.machine.directory / ctypes.string_at(handle).decode()
        _, index, pid, _ = path.name.split("-")
        if int(pid) == os.getpid() and not machine.opens_own_handles:
            return INVALID_CONTEXT
        if int(index) != machine.current().index and not machine.peer_access:
            return _NO_PEER_ACCESS
        if not path.exists():
            return _INVALID_VALUE
        mapping = path.with_name(f"{path.name}.{os.getpid()}.{next(machine.numbers)}")
        mapping.touch()
        return put(result, self._map(mapping, np.memmap(path, mode="r"), "a peer's memory"))

    def cuIpcCloseMemHandle(self, pointer):
        self._unmap(pointer).unlink()
        return self.machine.current().error

    def _map(self, path, memory, description):
        self.machine.may_block("mapping memory")
        block = self.machine.add_block(np.asarray(memory), self.machine.current())
        self._files[block.start], self.machine.held[block.start] = path, description
        return block.start

    def _unmap(self, pointer):
        self.machine.may_block("freeing")
        self.machine.current().synchronize()
        self.machine.block_at(pointer).live = False
        del self.machine.held[pointer]
        return self._files.pop(pointer)

    # Kernels

    def cuModuleLoadData(self, result, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF"
        self.machine.may_block("loading kernels")
        self.machine.current().synchronize()
        put(result, _FIRST_CONTEXT + self.machine.current().index)

    def cuModuleGetFunction(self, result, module, name):
        function = next(self.machine.numbers)
        self._functions[function] = module, self._kernels[f"run_{ctypes.string_at(name).decode()}"]
        put(result, function)

    def cuLaunchKernel(self, function, blocks, rows, _z, _x, _y, _depth, _shared, handle, arguments):
        (module, kernel), stream = self._functions[function], self.machine.stream_at(handle)
        if module != _FIRST_CONTEXT + stream.gpu.index:
            raise CudaError(INVALID_HANDLE)
        argument = ctypes.string_at(c_uint64.from_address(arguments).value, 4096)
        stream.launch(lambda: kernel(int32(blocks), int32(rows), argument) and None)


def _host_memory(pointer, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(pointer), np.uint8)


def _is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
