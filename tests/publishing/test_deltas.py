import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiocomm._publishing import deltas
from aiocomm._runtime import zstd


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.sampled_from([1, 2, 4, 8]),
    st.integers(1, 70_000),
    st.floats(0, 0.5),
    st.booleans(),
    st.integers(0, 99),
)
def test_a_delta_gives_the_same_bits(width, count, share, in_place, seed):
    rng = np.random.default_rng(seed)
    old = np.frombuffer(rng.bytes(count * width), f"u{width}")
    new = np.where(rng.random(count) < share, np.frombuffer(rng.bytes(count * width), old.dtype), old)
    base = old.view("u1").copy()
    target = base if in_place else np.empty_like(base)
    delta = deltas.update(base, new.view("u1"), width, target)
    assert target.tobytes() == new.tobytes()
    if delta is None:
        assert np.mean(old != new) > deltas.DENSEST / 2
    else:
        deltas.apply(delta, patched := old.view("u1").copy(), width)
        assert patched.tobytes() == new.tobytes()


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.binary(max_size=60))
def test_nonsense_raises_only_value_errors(data):
    with pytest.raises(ValueError):
        deltas.apply(b"?" + data, np.zeros(16, "u1"), 2)
    with contextlib.suppress(ValueError):
        deltas.apply(zstd.Compressor(level=1).compress(data), np.zeros(16, "u1"), 2)


def test_the_cache_joins_steps_ends_in_a_cycle_and_forgets_the_oldest():
    cache = deltas.DeltaCache()
    for base, digest in (b"a", b"b"), (b"b", b"c"), (b"c", b"a"):
        cache.add(0, base, digest, [base + digest])
    assert cache.path(0, b"a", b"c", 10_000) == [b"ab", b"bc"]
    assert cache.path(0, b"a", b"c", 3) is None
    assert cache.path(0, b"a", b"z", 10_000) is None
    assert cache.path(1, b"a", b"b", 10_000) is None
    cache.trim(cache.nbytes - 1)
    assert (cache.path(0, b"a", b"c", 10_000), cache.path(0, b"b", b"c", 10_000)) == (None, [b"bc"])
