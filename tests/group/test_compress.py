import asyncio
import contextlib

import ml_dtypes
import numpy as np
import pytest

import aiocomm
import aiocomm.blocking
from aiocomm._arrays import codec_for
from aiocomm._arrays.dtypes import BFLOAT16
from aiocomm._engine.algorithms import select
from aiocomm.testing import local_groups
from tests.helpers import on_all

LIMITS = {"bfloat16": 0.004, "int8": 0.012}
each_compression = pytest.mark.parametrize("compress", LIMITS)


def normal(rank, count=60_001, dtype="f4", scale=1.0):
    return (scale * np.random.default_rng(rank).standard_normal(count)).astype(dtype)


def exact(ranks, *args):
    return sum(normal(rank, *args).astype("f8") for rank in range(ranks))


def error(result, expected):
    scale = np.abs(expected).max()
    return np.linalg.norm((result.astype("f8") - expected) / scale) / np.linalg.norm(expected / scale)


@each_compression
@pytest.mark.parametrize("hosts", ["ab", "abcdefg", "aabbb"])
async def test_every_float_is_close_and_the_same_on_all_ranks(on_hosts, hosts, compress):
    size = len(hosts)
    async with on_hosts(hosts) as groups:
        for dtype in "f4", "f8", "f2", ml_dtypes.bfloat16:
            for op, divisor in ("sum", 1), ("avg", size):
                arrays = [normal(rank, 60_001, dtype) for rank in range(size)]
                await asyncio.gather(*(pg.allreduce(arrays[pg.rank], op, compress=compress) for pg in groups))
                assert len({x.tobytes() for x in arrays}) == 1
                assert error(arrays[0], exact(size, 60_001, dtype) / divisor) < LIMITS[compress]


@pytest.mark.parametrize(("compress", "share"), [("bfloat16", 0.5), ("int8", 0.254), (None, 1)])
async def test_fewer_bytes_cross(on_hosts, crossings, compress, share):
    async with on_hosts("abcabc") as groups:
        await on_all(groups, lambda pg: pg.allreduce(normal(pg.rank, 300_000)))  # leaves a plan
        for method, copies in ("allreduce", 4), ("reduce_scatter", 2):
            crossings.clear()
            await asyncio.gather(
                *(getattr(pg, method)(normal(0, 300_000), compress=compress) for pg in groups)
            )
            assert crossings.total() == pytest.approx(share * copies * 1_200_000, rel=0.01)


@each_compression
async def test_reduce_scatter_with_splits_and_a_tag(on_hosts, compress):
    splits = [50_000, 0, 10_001]
    async with on_hosts("aba") as groups:
        blocks = await on_all(
            groups, lambda pg: pg.reduce_scatter(normal(pg.rank), splits=splits, compress=compress, tag="t")
        )
    assert [len(block) for block in blocks] == splits
    assert 1e-4 < error(np.concatenate(blocks), exact(3)) < LIMITS[compress]


@each_compression
async def test_each_array_of_a_tree_keeps_its_own_precision(on_hosts, compress):
    shapes = [
        (count, "f4", 10.0 ** (12 * (-1) ** index)) for index, count in enumerate([301, 77, 40_003] * 4)
    ]

    async def reduce(pg):
        floats = [normal(pg.rank, *shape) for shape in shapes]
        if pg.rank == 1:
            floats = [np.repeat(x, 2)[::2] for x in floats]
        return await pg.allreduce({"floats": floats, "counts": np.arange(5_000) ** 3}, compress=compress)

    async with on_hosts("abc") as groups:
        first, *others = await on_all(groups, reduce)
    assert np.array_equal(first["counts"], 3 * np.arange(5_000) ** 3)
    for index, shape in enumerate(shapes):
        assert error(first["floats"][index], exact(3, *shape)) < 0.015
        assert all(np.array_equal(first["floats"][index], other["floats"][index]) for other in others)


@each_compression
async def test_what_is_not_finite_stays_so_and_spoils_nothing_else(on_hosts, compress):
    arrays = [normal(rank) for rank in range(3)]
    for index, (x, special) in enumerate(
        zip(arrays * 3, np.repeat([np.nan, np.inf, -np.inf], 3), strict=True)
    ):
        x[index * 7_000] = special
    arrays[0].view("u4")[1] = 0x7F800001  # a NaN that would be cut down to an infinity
    with np.errstate(invalid="ignore"):
        expected = sum(x.astype("f8") for x in arrays)
    async with on_hosts("abc") as groups:
        await on_all(groups, lambda pg: pg.allreduce(arrays[pg.rank], compress=compress))
    finite = np.isfinite(expected)
    for x in arrays:
        assert np.array_equal(x[~finite], expected[~finite], equal_nan=True)
        assert error(x[finite], expected[finite]) < LIMITS[compress]


@each_compression
async def test_the_ends_of_the_range(on_hosts, compress):
    async with on_hosts("abc") as groups:
        assert not (await on_all(groups, lambda pg: pg.allreduce(np.zeros(9_000), compress=compress)))[
            0
        ].any()
        for args in (9_000, "f4", 1e-37), (9_000, "f4", 1e37), (9_000, "f8", 1e-200), (9_000, "f8", 1e200):
            works = [pg.allreduce(normal(pg.rank, *args), compress=compress) for pg in groups]
            assert error((await asyncio.gather(*works))[0], exact(3, *args)) < LIMITS[compress]


@pytest.mark.parametrize("backend", ["auto", "tcp"])
async def test_one_host_rounds_nothing(backend):
    async with local_groups(3, backend=backend) as groups:
        plain = await on_all(groups, lambda pg: pg.allreduce(normal(pg.rank)))
        asked = await on_all(groups, lambda pg: pg.allreduce(normal(pg.rank), compress=" INT8"))
    assert np.array_equal(plain, asked)


@pytest.mark.parametrize(
    ("hosts", "extra", "rounds"), [("abc", -1, False), ("abc", 0, True), ("abcd", 0, False)]
)
async def test_past_the_limits_on_hosts_nothing_is_rounded(on_hosts, hosts, extra, rounds, monkeypatch):
    monkeypatch.setattr(select, "ACROSS_HOSTS", 2)
    monkeypatch.setattr(select, "ACROSS_HOSTS_IF_LARGE", 3)
    count = len(hosts) * select.ACROSS_BLOCK // 4 + extra
    async with on_hosts(hosts) as groups:
        results = await on_all(groups, lambda pg: pg.allreduce(normal(pg.rank, count), compress="int8"))
    assert (error(results[0], exact(len(hosts), count)) > 1e-6) == rounds


@each_compression
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_random_payloads_fill_just_their_piece_or_are_refused_for_their_size(compress, dtype):
    draw, codec = np.random.default_rng(3), codec_for(compress, BFLOAT16)
    for _ in range(500):
        count = int(draw.choice([40, 256, 700, 1024, 5000]))
        starts = sorted(set(draw.integers(1, count, draw.integers(3)).tolist()))
        size = len(codec.encode(np.ones(count, dtype), starts, 1 << 20))
        wrong_by = max(draw.choice([0, 0, 0, 1, -1, 2, -2, 4, -4, 8, -8, 256, -256, -size]), -size)
        payload, room = draw.integers(256, size=size + wrong_by, dtype="u1"), np.full(count + 2, 0.1, dtype)
        with np.errstate(all="ignore"), pytest.raises(ValueError) if wrong_by else contextlib.nullcontext():
            codec.decode(payload, starts, room[1:-1])
        untouched = room == np.array(0.1, dtype)
        assert untouched[0] and untouched[-1] and (wrong_by or untouched.sum() == 2)


@pytest.mark.parametrize("hosts", ["abc", "aaa"])
@pytest.mark.parametrize("other", [None, "bfloat16"])
async def test_ranks_must_agree(on_hosts, hosts, other):
    async def reduce(pg):
        with pytest.raises(aiocomm.MismatchError, match="compress int8") as caught:
            await pg.allreduce(normal(pg.rank), compress="int8" if pg.rank else other)
        assert list(caught.value.ranks) == [0]

    async with on_hosts(hosts) as groups:
        await on_all(groups, reduce)


@pytest.mark.parametrize("method", ["allreduce", "reduce_scatter"])
@pytest.mark.parametrize(
    ("dtype", "op", "compress", "kind", "words"),
    [
        ("f4", "sum", "int4", ValueError, "must be None"),
        ("f4", "sum", True, TypeError, "must be None"),
        ("f4", "sum", ["int8"], TypeError, "must be None"),
        ("f4", "max", "int8", ValueError, 'not "max"'),
        ("i4", "sum", "int8", TypeError, "not int32"),
        ("c8", "sum", "bfloat16", TypeError, "not complex64"),
    ],
)
async def test_bad_arguments_raise_at_the_call(method, dtype, op, compress, kind, words):
    async with local_groups(1) as [pg]:
        await getattr(pg, method)(np.ones(4, dtype), op)
        with pytest.raises(kind, match=words):
            getattr(pg, method)(np.ones(4, dtype), op, compress=compress)
        assert pg.error is None


def test_blocking():
    with aiocomm.blocking.init_process_group(rank=0, world_size=1, store=aiocomm.MemoryStore()) as pg:
        assert np.array_equal(pg.allreduce(normal(0), compress="int8").result(), normal(0))
        assert np.array_equal(pg.reduce_scatter(normal(0), compress="bfloat16").result(), normal(0))
