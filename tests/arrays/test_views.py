import array
import ctypes
import gc
import subprocess
import sys
import warnings
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from aiocomm._arrays import address, check_output, finish, new_bytes, new_like, split_rows, view_of
from tests.arrays.samples import OnlyDLPack, bytes_of, fill, varied

NAMES = (
    "bool int8 uint8 int16 uint16 int32 uint32 float16 bfloat16 float32 complex64 float8_e4m3fn float8_e5m2"
)


@pytest.mark.parametrize("name", NAMES.split())
def test_every_library_gives_the_same_dtype_and_bytes(name):
    source = varied((3, 4), getattr(ml_dtypes, name, name))
    tensor = torch.frombuffer(bytearray(source.tobytes()), dtype=getattr(torch, name)).view(3, 4)
    for x in (source, tensor, jnp.asarray(source), OnlyDLPack(tensor)):
        view = view_of(x)
        assert view.dtype is view_of(source).dtype
        assert (view.dtype.name, view.shape, view.size, view.nbytes) == (name, (3, 4), 12, source.nbytes)
        assert view.plain and view.device is None and view.owner is x
        assert view.host.dtype == view.dtype.storage
        assert bytes_of(x) == source.tobytes()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, jnp.asarray, OnlyDLPack])
def test_zero_dimensional_and_empty(shape, convert):
    source = varied(shape)
    view = view_of(convert(source))
    assert view.shape == shape
    assert bytes_of(view.owner) == source.tobytes()
    assert finish(new_like(view, shape)).shape == shape


def test_addresses_match_numpy():
    base = varied((6, 6))
    for x in (base, base[::-1, 2:], np.broadcast_to(base[3], (2, 6)), np.frombuffer(b"abcdefgh", "u2")):
        assert address(view_of(x)) == x.ctypes.data


def test_subclasses_are_seen_as_base_arrays(tmp_path):
    mapped = np.memmap(tmp_path / "data", "f4", "w+", shape=(2, 3))
    view = view_of(mapped)
    fill(view, varied((2, 3)).tobytes())
    assert type(view.host) is np.ndarray and finish(view) is mapped
    np.testing.assert_array_equal(mapped, varied((2, 3)))


@pytest.mark.parametrize("dtype", ["M8[ns]", "U3", "S5", [("a", "i2"), ("b", "f8", (2,))]])
def test_other_dtypes_move_in_any_byte_order(dtype):
    native = np.arange(5).astype(dtype)
    swapped = native.astype(native.dtype.newbyteorder())
    assert view_of(native).dtype is view_of(swapped).dtype
    assert view_of(native).dtype.category == "opaque"
    assert bytes_of(swapped) == bytes_of(native) == native.tobytes()


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def freed():
    tensor = torch.ones(8)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


def deleted():
    x = jnp.arange(3)
    x.delete()
    return x


@pytest.mark.parametrize(
    ("make", "error", "remedy"),
    [
        (lambda: 1.5, TypeError, r"np.array\(x\)"),
        (lambda: np.float32(1), TypeError, r"np.array\(x\)"),
        (lambda: "text", TypeError, "broadcast_object"),
        (lambda: None, TypeError, "not NoneType"),
        (lambda: np.array([None]), TypeError, "allow_pickle"),
        (lambda: np.array(["a"], np.dtypes.StringDType()), TypeError, "astype"),
        (lambda: np.ma.array([1]), TypeError, "filled"),
        (lambda: torch.ones(2, requires_grad=True) * 2, ValueError, "detach"),
        (lambda: torch.ones(2, device="meta"), ValueError, "meta"),
        (lambda: torch.eye(2).to_sparse(), TypeError, "to_dense"),
        (lambda: torch.eye(2).to_sparse_csr(), TypeError, "to_dense"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), TypeError, "nested"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8), TypeError, "dequantize"),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2,)), TypeError, "to_local"),
        (freed, ValueError, "no memory"),
        (lambda: jax.random.key(0), TypeError, "key_data"),
        (deleted, ValueError, "deleted"),
    ],
)
def test_refusals_name_the_remedy(make, error, remedy):
    with warnings.catch_warnings(action="ignore"):
        x = make()
    with pytest.raises(error, match=remedy):
        view_of(x)


def test_tracers_are_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.make_jaxpr(view_of)(1.0)


def test_writing_a_parameter_is_seen_by_autograd():
    weight = torch.nn.Parameter(torch.ones(3))
    loss = (weight * weight).sum()
    view = view_of(weight)
    fill(view, varied((3,)).tobytes())
    assert finish(view) is weight
    assert weight.tolist() == varied((3,)).tolist()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_can_be_written():
    with torch.inference_mode():
        tensor = torch.zeros(3)
    fill(view_of(tensor), varied((3,)).tobytes())
    assert finish(view_of(tensor)).tolist() == varied((3,)).tolist()


def test_a_tensor_stays_resizable():
    tensor = torch.ones(3)
    view_of(tensor)
    assert tensor.resize_(1000).numel() == 1000


def test_host_outlives_a_swap_of_the_tensors_data():
    source = varied((100,))
    alive = weakref.ref(source)
    tensor = torch.from_numpy(source)
    host = view_of(tensor).host
    tensor.data = torch.zeros(1)
    del source
    assert alive() is not None
    np.testing.assert_array_equal(host, varied((100,)))
    del host
    assert alive() is None


@pytest.mark.parametrize(
    "make",
    [
        lambda z: z.conj(),
        lambda z: z.conj().imag,
        lambda z: z.conj().transpose(1, 3),
        lambda z: torch._neg_view(z.conj()),
        lambda z: torch._neg_view(z.real.bfloat16()),
        lambda z: z.contiguous(memory_format=torch.channels_last),
    ],
)
def test_lazy_bits_and_memory_formats(make):
    def logical(tensor):
        return tensor.resolve_conj().resolve_neg().contiguous().view(torch.uint8).numpy().tobytes()

    first, second = (make(torch.from_numpy(varied((2, 3, 4, 5), "c8", seed))) for seed in (1, 2))
    assert not view_of(first).plain
    assert bytes_of(first) == logical(first)
    fill(view_of(first), logical(second))
    assert torch.equal(first, second)


def test_jax_arrays_are_read_once_computed_and_survive_donation():
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, y: jnp.roll(y, 1) + 1, x))
    pending = slow(jnp.zeros(100_000))
    view = view_of(pending)
    assert (view.host == 300).all() and view.immutable
    jax.jit(lambda x: x + 1, donate_argnums=0)(pending).block_until_ready()
    assert (view.host == 300).all()
    with pytest.raises(ValueError, match="read-only"):
        check_output(view)


def test_jax_results_keep_64_bits():
    with jax.enable_x64(True):
        view = view_of(jnp.arange(3, dtype="int64"))
    result = new_like(view, (1,))
    result.host[0] = 2**40
    assert np.asarray(finish(result)).tolist() == [2**40]


def test_a_dlpack_export_is_held_and_released():
    source = varied((4, 6))[::-1, ::2]
    alive, expected = weakref.ref(source), source.copy()
    wrapper = OnlyDLPack(source)
    view = view_of(wrapper)
    del source, wrapper._array
    np.testing.assert_array_equal(view.host, expected)
    assert alive() is not None
    del view
    gc.collect(0)
    assert alive() is None


def test_older_dlpack_producers():
    class Older:
        def __dlpack__(self, stream=None):
            return varied((2, 3)).__dlpack__()

    assert bytes_of(Older()) == varied((2, 3)).tobytes()


@pytest.mark.parametrize(
    "x", [b"abc", memoryview(bytearray(3)).toreadonly(), OnlyDLPack(np.frombuffer(b"abcd", "u1"))]
)
def test_read_only_outputs(x):
    with pytest.raises(ValueError, match="read-only"):
        check_output(view_of(x))


def test_buffers_are_written_in_place():
    for x in (bytearray(8), array.array("i", [0, 0]), (ctypes.c_float * 2)(), memoryview(bytearray(16))[::2]):
        check_output(view := view_of(x))
        fill(view, b"abcdefgh")
        assert bytes(finish(view)) == b"abcdefgh"


@pytest.mark.parametrize(
    "x",
    [
        np.ones(2, ">f4")[::-1],
        np.ones(2, ml_dtypes.bfloat16),
        torch.ones(2, dtype=torch.bfloat16),
        jnp.ones(2, jnp.bfloat16),
        b"ab",
        bytearray(2),
        array.array("d", [1, 2]),
        memoryview(array.array("h", [1, 2])),
    ],
    ids=type,
)
def test_results_are_of_the_callers_kind(x):
    source = view_of(x)
    result = new_like(source, (5,))
    check_output(result)
    assert result.plain and result.dtype is source.dtype
    fill(result, data := bytes(range(result.nbytes)))
    for parts in ([finish(result)], split_rows(result, [2, 0, 3])):
        assert {type(part) for part in parts} == {type(x)}
        assert {view_of(part).dtype for part in parts} == {source.dtype}
        assert bytes_of(*parts) == data
    assert [len(part) for part in parts] == [2, 0, 3]


def test_a_buffers_result_with_two_axes_is_numpy():
    result = finish(new_like(view_of(array.array("h", [1])), (3, 1)))
    assert (type(result), result.shape, result.dtype) == (np.ndarray, (3, 1), np.int16)


def test_new_bytes_are_aligned():
    views = [new_bytes(size, None) for size in range(1, 40)]
    assert [(view.host.ctypes.data % 64, view.nbytes) for view in views] == [(0, n) for n in range(1, 40)]


def test_numpy_work_loads_no_other_library():
    code = """if True:
        import sys, numpy as np
        from aiocomm._arrays import *
        x = np.ones(5000, "f2")
        kernel_for(view_of(x).dtype, "sum", 2).combine(x, x, x)
        flatten([x, bytearray(1)] * 20)
        encode_object([x, range(2)], True)
        assert not {"torch", "jax", "cupy", "ml_dtypes"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
