"""GPU arrays, on the simulated device."""

import ctypes

import ml_dtypes
import numpy as np
import pytest

from aiocomm._arrays import (
    Place,
    check_output,
    check_outputs,
    encode_object,
    finish,
    flatten,
    new_bytes,
    new_like,
    overlaps,
    same_elements,
    split_rows,
    stream_of,
    view_of,
)
from tests.arrays.samples import decode_object, varied
from tests.cuda.simulation import simulated_cuda


@pytest.fixture
def gpus():
    with simulated_cuda() as simulation:
        yield simulation


def test_describing(gpus):
    x = gpus.array(varied((4, 6), ml_dtypes.bfloat16), device=1)
    view, rows = view_of(x), view_of(x[1::2])
    assert (view.library, view.device, view.host, view.dtype.name) == ("cupy", 1, None, "bfloat16")
    assert view.plain and not rows.plain
    assert (rows.pointer - view.pointer, rows.shape, rows.strides) == (12, (2, 6), (24, 2))
    assert flatten([x]).digest != flatten([x.get()]).digest


def test_overlap(gpus):
    x = gpus.array(varied((4, 6)), device=0)
    even, odd, top, bottom = (view_of(x[rows]) for rows in np.s_[::2, 1::2, :2, 2:])
    check_outputs([even, odd])
    assert overlaps(even, top) and overlaps(top, view_of(x)) and not overlaps(top, bottom)
    assert same_elements(even, view_of(x[::2]))
    with pytest.raises(ValueError, match="overlaps itself"):
        check_output(view_of(x.viewed(lambda array: np.broadcast_to(array, (2, 4, 6)))))


def test_results_stay_on_the_device(gpus):
    x = gpus.array(varied((2,), "i2"), device=1)
    result = new_like(view_of(x), (5, 2))
    assert type(finish(result)) is type(x) and (result.device, result.dtype.name) == (1, "int16")
    parts = [view_of(part) for part in split_rows(result, [2, 3])]
    assert [(part.shape, part.pointer - result.pointer) for part in parts] == [((2, 2), 0), ((3, 2), 8)]


def test_objects_keep_arrays_on_their_side(gpus):
    values = [varied((3, 5), "i2"), varied((7,), ml_dtypes.bfloat16), varied((16,))]
    encoded = encode_object({"gpu": [gpus.array(x, device=0) for x in values], "cpu": values[0]}, False)
    assert encoded.device_bytes == 192
    gpus.gpus[1].start()
    blob, offset = new_bytes(64 + encoded.device_bytes, Place(1)), 64
    gpus.run()
    for view in encoded.device:
        ctypes.memmove(blob.pointer + offset, view.pointer, view.nbytes)
        offset += view.nbytes
    assert offset == blob.nbytes
    got = decode_object(stream_of(encoded.host).read(0, encoded.host_bytes), blob, 64, False)
    np.testing.assert_array_equal(got["cpu"], values[0], strict=True)
    for array, expected in zip(got["gpu"], values, strict=True):
        assert view_of(array).device == 1
        np.testing.assert_array_equal(array.get(), expected, strict=True)
