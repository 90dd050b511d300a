import itertools

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

from aiocomm._arrays import check_output, check_outputs, overlaps, same_elements, view_of


def random_view(rng, memory, strides=None):
    """A view of `memory`, and the byte offsets that it covers, with repeats."""
    shape = rng.integers(0 if rng.random() < 0.1 else 1, 4, rng.integers(0, 4))
    steps = rng.integers(-12, 13, len(shape)) if strides is None else rng.choice(strides, len(shape))
    start = 400 + int(rng.integers(0, 60))
    covered = [start + int(np.dot(index, steps)) + byte for index in np.ndindex(*shape) for byte in (0, 1)]
    return view_of(np.ndarray(shape, "u2", memory, start, steps)), covered


def refused(check, argument):
    try:
        check(argument)
    except ValueError as error:
        assert "overlap" in str(error)
        return True
    return False


def test_self_overlap_and_overlap_are_exact():
    rng, memory = np.random.default_rng(0), bytearray(1000)
    for _ in range(1500):
        (a, in_a), (b, in_b) = random_view(rng, memory), random_view(rng, memory)
        assert refused(check_output, a) == (len(set(in_a)) < len(in_a))
        assert overlaps(a, b) == bool(set(in_a) & set(in_b))


def test_overlap_among_many_is_exact():
    rng, memory = np.random.default_rng(1), bytearray(1000)
    verdicts = []
    for _ in range(1500):
        views, covered = zip(*(random_view(rng, memory, [2, 16, -16, 48, 20]) for _ in range(3)), strict=True)
        every = list(itertools.chain(*covered))
        verdicts.append(len(set(every)) < len(every))
        assert refused(check_outputs, views) == verdicts[-1]
    assert 200 < sum(verdicts) < 1300


def test_thousands_of_columns_and_tiles_are_accepted():
    matrix = np.zeros((40, 3000), "f4")
    check_outputs(columns := [view_of(column) for column in matrix.T])
    check_outputs(
        [view_of(matrix[i : i + 4, j : j + 30]) for i in range(0, 40, 4) for j in range(0, 3000, 30)]
    )
    assert refused(check_outputs, [*columns, view_of(matrix[7, 1234:1235])])


def test_the_same_array_twice_overlaps():
    x = np.zeros(3)
    assert refused(check_outputs, [view_of(x), view_of(x)])


def test_broadcast_outputs_are_refused():
    assert refused(check_output, view_of(torch.zeros(3).expand(2, 3)))
    assert refused(check_output, view_of(as_strided(np.zeros(1), (10**6, 10**6), (0, 0))))
    check_output(view_of(torch.zeros(3).expand(1, 3)))


def test_one_read_only_output_among_many():
    with pytest.raises(ValueError, match="read-only"):
        check_outputs([view_of(np.zeros(2)), view_of(np.frombuffer(bytes(8)))])


def test_same_elements():
    x = np.zeros((3, 3), "c8")
    tensor = torch.from_numpy(x)
    for a, b in [(x, x[:]), (x, tensor), (x.T, x.T), (x[:1, ::2], x[::5, ::2])]:
        assert same_elements(view_of(a), view_of(b))
    for other in (x.T, x[::-1], x.copy(), x.view("f8"), x.view(">c8"), x.ravel(), tensor.conj()):
        assert not same_elements(view_of(x), view_of(other))
