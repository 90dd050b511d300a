"""A stand-in for the `cupy` package: NumPy arrays in simulated memory, computed in stream order."""

import contextlib
import functools
import operator
import sys
import types

import numpy as np

_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "matmul", "mod")
_VIEWS = ("view", "reshape", "swapaxes", "transpose")
_METHODS = ("max", "sum", "ravel", "copy", "astype")
_FUNCTIONS = (
    "array",
    "asarray",
    "arange",
    "full",
    "ones",
    "zeros",
    "zeros_like",
    "eye",
    "exp",
    "log",
    "tanh",
)

_machine = None


class ndarray:
    """`host` is its memory, whatever the streams have still to do."""

    __array_ufunc__ = None

    def __init__(self, host, device):
        self.host, self.device = host, Device(device)
        self.data = types.SimpleNamespace(ptr=host.ctypes.data, device_id=device)

    def __getattr__(self, name):
        if name in ("shape", "strides", "dtype", "size", "nbytes", "ndim", "itemsize", "flags"):
            return getattr(self.host, name)
        if name in _VIEWS:
            return lambda *arguments: self.viewed(operator.methodcaller(name, *arguments))
        if name in _METHODS:
            return functools.partial(_compute, getattr(np.ndarray, name), self)
        raise AttributeError(name)

    @property
    def __cuda_array_interface__(self):
        return {**self.host.__array_interface__, "version": 3, "stream": None}

    @property
    def T(self):
        return self.transpose()

    def viewed(self, function):
        """The view that `function` makes of a NumPy array: `x.viewed(np.transpose)`."""
        return ndarray(function(self.host), self.device.id)

    def __getitem__(self, index):
        if isinstance(index, ndarray):
            return _compute(operator.getitem, self, index)
        return self.viewed(
            lambda host: host[(*np.index_exp[index], ...)] if np.isscalar(index) else host[index]
        )

    def __setitem__(self, index, values):
        _compute(np.copyto, self[index], values)

    def __len__(self):
        return len(self.host)

    def __neg__(self):
        return _compute(operator.neg, self)

    def fill(self, value):
        self[...] = value

    def get(self):
        """A NumPy copy, once the current stream has finished."""
        _machine.gpus[self.device.id].current_stream().synchronize()
        return self.host.copy()

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __str__(self):
        return str(self.get())


for _name in _OPERATORS:
    _function = getattr(operator, _name)
    setattr(ndarray, f"__{_name}__", lambda a, b, f=_function: _compute(f, a, b))
    setattr(ndarray, f"__r{_name}__", lambda a, b, f=_function: _compute(f, b, a))
    setattr(ndarray, f"__i{_name}__", lambda a, b, f=_function: a.__setitem__(..., _compute(f, a, b)) or a)


def _unowned(array):
    """Its memory as a kernel has it, which does not keep it from the pool."""
    block = _machine.block_at(array.data.ptr)
    return np.ndarray(array.shape, array.dtype, block.memory, array.data.ptr - block.start, array.strides)


def _compute(function, *arguments, **options):
    gpu = _machine.runtime_gpu()
    if any(isinstance(each, ndarray) and each.device.id != gpu.index for each in arguments):
        raise ValueError(f"an array is not on the current GPU, {gpu.index}")

    def given(convert):
        return [convert(each) if isinstance(each, ndarray) else each for each in arguments]

    with np.errstate(all="ignore"):
        model = function(*given(lambda each: np.zeros(each.shape, each.dtype)), **options)
    inputs = [each.copy() if isinstance(each, np.ndarray) else each for each in given(lambda each: each)]
    inputs = [_unowned(each) if isinstance(each, ndarray) else each for each in inputs]
    result = None if model is None else empty(np.shape(model), model.dtype)
    output = None if result is None else _unowned(result)

    def kernel():
        value = function(*inputs, **options)
        if output is not None:
            output[...] = value

    gpu.current_stream().launch(kernel)
    return result


def empty(shape, dtype=float):
    gpu, shape = _machine.runtime_gpu(), np.broadcast_shapes(shape)
    memory = _machine.lease(
        int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize, gpu.current_stream()
    )
    return ndarray(np.ndarray(shape, dtype, memory), gpu.index)


def from_dlpack(tensor):
    _machine.runtime_gpu()
    return ndarray(tensor.exported(), tensor.get_device())


class Device:
    def __init__(self, index):
        self.id = index

    def use(self):
        _machine.thread.gpu = _machine.gpus[self.id].start()


class Stream:
    """Makes a simulated stream on the current GPU."""

    def __new__(cls, non_blocking):
        return _machine.stream(_machine.runtime_gpu().index)

    class _Null:
        def __enter__(self):
            _machine.runtime_gpu().default_stream.__enter__()

        def __exit__(self, *_):
            _machine.runtime_gpu().default_stream.__exit__()

    null = _Null()


@contextlib.contextmanager
def installed(machine):
    global _machine
    _machine, module = machine, types.ModuleType("cupy")
    vars(module).update({name: functools.partial(_compute, getattr(np, name)) for name in _FUNCTIONS})
    vars(module).update(ndarray=ndarray, empty=empty, from_dlpack=from_dlpack, __version__="14 (simulated)")
    module.cuda = types.SimpleNamespace(
        Device=Device,
        Stream=Stream,
        get_current_stream=lambda index: machine.gpus[index].current_stream(),
        runtime=types.SimpleNamespace(getDeviceCount=lambda: len(machine.gpus)),
    )
    real, sys.modules["cupy"], machine.cupy = sys.modules.pop("cupy", None), module, module
    try:
        yield
    finally:
        sys.modules.pop("cupy", None)  # which is gone if the interpreter is exiting
        if real is not None:
            sys.modules["cupy"] = real
