import itertools
import os
import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

from aiocomm._arrays import ReduceOp, kernel_for, reduce_op, view_of
from aiocomm.testing.samples import UFUNCS
from tests.arrays.samples import varied

HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]


@pytest.fixture(autouse=True)
def quiet_floats():
    with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
        yield


def reduce(arrays, op):
    """What the ranks do between them."""
    views = [view_of(array) for array in arrays]
    kernel = kernel_for(views[0].dtype, reduce_op(op), len(views))
    parts = [view.host for view in views]
    if kernel.widen:
        parts = [np.empty(view.shape, kernel.dtype) for view in views]
        for view, part in zip(views, parts, strict=True):
            kernel.widen(view.host, part)
    total = parts[0].copy()
    for part in parts[1:]:
        kernel.combine(total, part, total)
    if kernel.finalize:
        kernel.finalize(total)
    if kernel.narrow:
        wide, total = total, np.empty_like(views[0].host)
        kernel.narrow(wide, total)
    return total.view(arrays[0].dtype)


def bits(values, dtype):
    """The correctly rounded bits of float32 values, with the one quiet NaN."""
    return np.where(np.isnan(values), np.float32("nan"), values).astype(dtype).view("u2")


def test_names():
    assert reduce_op(" Sum\n") is reduce_op(ReduceOp.SUM) is ReduceOp.SUM
    with pytest.raises(ValueError, match="'avg'"):
        reduce_op("mean")
    with pytest.raises(TypeError, match="'bxor'"):
        reduce_op([])


@pytest.mark.parametrize(
    ("dtype", "op"),
    [
        ("i4", "avg"),
        ("?", "avg"),
        ("f2", "band"),
        ("c8", "bor"),
        ("c8", "min"),
        ("M8[s]", "max"),
        (ml_dtypes.float8_e5m2, "sum"),
    ],
)
def test_impossible_reductions(dtype, op):
    with pytest.raises(TypeError, match=np.dtype(dtype).name.split("[")[0]):
        kernel_for(view_of(np.zeros(1, dtype)).dtype, reduce_op(op), 2)


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integers_and_bools(dtype):
    arrays = [varied((50,), dtype, rank) for rank in range(3)]
    for op, ufunc in UFUNCS.items():
        np.testing.assert_array_equal(reduce(arrays, op), ufunc.reduce(arrays, dtype=dtype), strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_average(dtype, ranks):
    arrays = [varied((50,), dtype, rank) for rank in range(ranks)]
    arrays[0][0] = np.inf
    total = sum(arrays)
    result = reduce(arrays, "avg")
    np.testing.assert_array_equal([result.real, result.imag], [total.real / ranks, total.imag / ranks])


@pytest.mark.parametrize("dtype", [*HALVES, np.dtype("f4"), np.dtype("f8")], ids=str)
@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_nan_wins_on_any_rank(dtype, op, nan):
    arrays = [varied((4,), dtype, rank) for rank in range(3)]
    for rank, array in enumerate(arrays):
        array[rank] = nan
    assert np.isnan(reduce(arrays, op).astype("f4")).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("dtype", "op"),
    [*itertools.product(["f4", "f8"], ["sum", "prod", "min", "max"]), ("c8", "sum"), ("c16", "sum")],
)
def test_reproducible_kernels_ignore_which_operand_is_overwritten(dtype, op):
    kernel = kernel_for(view_of(np.zeros(1, dtype)).dtype, reduce_op(op), 2)
    rng = np.random.default_rng(0)
    assert kernel.reproducible
    special = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1.1], np.zeros(1, dtype).real.dtype)
    for length in [2, 3] * 80 + list(range(4, 70)):
        a, b = rng.choice(special, (2, length * (1 + (dtype[0] == "c")))).view(dtype)
        first, second, apart = a.copy(), b.copy(), np.empty_like(a)
        kernel.combine(first, b, first)
        kernel.combine(a, second, second)
        kernel.combine(a, b, apart)
        assert first.tobytes() == second.tobytes() == apart.tobytes()


def operands(dtype):
    """Every value against neighbours and strangers; then only moderate ones, which take the fast paths."""
    rng = np.random.default_rng(0)
    every = np.arange(65536, dtype="u2")
    for other in (
        rng.permutation(every),
        every + 1,
        every ^ 0x8000,
        every + rng.integers(0, 4096, 65536, "u2"),
    ):
        a, b = every.view(dtype), other.view(dtype)
        yield a, b
        for bound in (200, 30000):
            moderate = (abs(a.astype("f4")) < bound) & (abs(b.astype("f4")) < bound)
            yield a[moderate], b[moderate]
        yield a[::97].copy(), b[::97].copy()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("op", ["sum", "avg", "prod"])
def test_half_pairs_round_once(dtype, op):
    for a, b in operands(dtype):
        x, y = a.astype("f8"), b.astype("f8")
        exact = (x + y) / 2 if op == "avg" else UFUNCS[op](x, y)
        np.testing.assert_array_equal(reduce([a, b], op).view("u2"), bits(exact.astype("f4"), dtype))
        second = view_of(b.copy())
        kernel_for(second.dtype, reduce_op(op), 2).combine(view_of(a).host, second.host, second.host)
        np.testing.assert_array_equal(second.host.view("u2"), bits(exact.astype("f4"), dtype))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("op", ["min", "max"])
def test_half_ordering(dtype, op):
    for a, b in operands(dtype):
        expected = UFUNCS[op](a.astype("f4"), b.astype("f4"))
        np.testing.assert_array_equal(reduce([a, b], op).astype("f4"), expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_conversions(dtype):
    kernel = kernel_for(view_of(np.zeros(1, dtype)).dtype, ReduceOp.SUM, 3)
    every = np.arange(65536, dtype="u2").view(dtype)
    for values in (every, every[np.isfinite(every.astype("f4"))]):
        wide = np.empty(len(values), "f4")
        kernel.widen(view_of(values).host, wide)
        np.testing.assert_array_equal(wide, values.astype("f4"))
        midpoints = (wide / 2 + np.roll(wide, 1) / 2).view("u4")
        for source in (wide, *((midpoints + np.uint32(step)).view("f4") for step in (0, 1, 2**32 - 1))):
            for part in (source, source[abs(source) <= 65536]):
                narrow = np.empty(len(part), "u2")
                kernel.narrow(part, narrow)
                np.testing.assert_array_equal(narrow, bits(part, dtype))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("ranks", [2, 3, 7, 8])
def test_half_average_neither_overflows_nor_underflows(dtype, ranks):
    limits = ml_dtypes.finfo(dtype)
    values = np.array([limits.max, -limits.max, limits.smallest_subnormal] * 1000, dtype)
    assert reduce([values] * ranks, "avg").tobytes() == values.tobytes()


def test_half_sums_accumulate_in_float32():
    arrays = [np.array([value], ml_dtypes.bfloat16) for value in (256, 1, 1, 1, 1)]
    assert reduce(arrays, "sum").item() == 260


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("nan", [0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF807FFF])
def test_every_nan_narrows_to_a_nan(dtype, nan):
    wide, narrow = varied((70,)), np.empty(70, "u2")
    wide.view("u4")[[3, 69]] = nan
    kernel_for(view_of(np.zeros(1, dtype)).dtype, ReduceOp.SUM, 3).narrow(wide, narrow)
    np.testing.assert_array_equal(narrow, bits(wide, dtype))


@pytest.mark.parametrize("op", ["sum", "avg", "max"])
def test_half_operands_of_any_layout(op):
    a, b = varied((70, 80), "f2", 1), varied((70, 80), "f2", 2)
    expected = reduce([a, b], op)
    frozen = np.frombuffer(b"\0" + a.tobytes(), "f2", offset=1).reshape(a.shape)
    b.flags.writeable = False
    for out in (np.zeros((80, 70), "f2").T, np.ndarray(a.shape, "f2", bytearray(a.nbytes + 1), 1)):
        kernel_for(view_of(a).dtype, reduce_op(op), 2).combine(frozen, b, out)
        np.testing.assert_array_equal(out, expected)


def test_float16_subnormals_survive_flushing():
    values = (np.arange(5000, dtype="u2") % 500).view("f2")
    torch.set_flush_denormal(True)
    try:
        total = reduce([values, values], "sum")
    finally:
        torch.set_flush_denormal(False)
    np.testing.assert_array_equal(total.view("u2"), values.view("u2") * 2)


def test_half_arithmetic_starts_no_threads():
    code = """if True:
        import os, numpy as np, torch
        from aiocomm._arrays import *
        count = lambda: len(os.listdir("/proc/self/task"))
        before, wide = count(), np.zeros(1 << 17, "f4")
        for dtype in (torch.float16, torch.bfloat16):
            view = view_of(torch.from_numpy(np.zeros(1 << 17, "i2")).view(dtype))
            for op in ("sum", "avg", "prod"):
                kernel_for(view.dtype, op, 2).combine(view.host, view.host, view.host)
            kernel_for(view.dtype, "sum", 3).widen(view.host, wide)
            kernel_for(view.dtype, "sum", 3).narrow(wide, view.host)
        assert count() == before
        torch.from_numpy(wide).add_(1)
        assert count() > before
    """
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"OMP_NUM_THREADS": "2"})
