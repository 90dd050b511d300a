"""Results that the conformance suite does not pin down: bits, kinds of array, overlap and size."""

import array
import asyncio
import collections
import fractions
import resource
import warnings

import ml_dtypes
import numpy as np
import pytest

import aiocomm
from aiocomm.testing import local_groups, run_ranks
from tests.helpers import on_all, sample, total


@pytest.mark.parametrize("size", [2, 3, 4, 7])
@pytest.mark.parametrize("count", [1, 100, 200_000])
async def test_every_rank_and_every_run_gets_the_same_bits(size, count):
    def awkward(rank):
        values = np.random.default_rng(rank).normal(size=count).astype("f4") * 10.0 ** (rank % 5)
        values[0] = np.copysign(np.nan, (-1) ** rank)
        values[1:2] = np.copysign(0, (-1) ** rank)
        return values

    async with local_groups(size) as groups:
        for op in ("sum", "avg", "prod", "max"):
            runs = [
                await on_all(groups, lambda pg, op=op: pg.allreduce(awkward(pg.rank), op)) for _ in range(2)
            ]
            assert len({result.tobytes() for run in runs for result in run}) == 1


@pytest.mark.parametrize(("dtype", "big", "want"), [(ml_dtypes.bfloat16, 256, 260), ("f2", 2048, 2052)])
@pytest.mark.parametrize("count", [4, 400_000])
async def test_half_precision_adds_up_in_float32(dtype, big, want, count):
    async with local_groups(4) as groups:
        for call in (aiocomm.ProcessGroup.allreduce, aiocomm.ProcessGroup.reduce_scatter):
            results = await asyncio.gather(
                *(call(pg, np.full(count, 1 if pg.rank else big, dtype)) for pg in groups)
            )
            assert all((result == want).all() for result in results)


async def test_overflow_is_a_result_whatever_numpy_is_told():
    async with local_groups(2) as groups:
        with np.errstate(all="raise"), warnings.catch_warnings(action="error"):
            results = await on_all(groups, lambda pg: pg.allreduce(np.full(3, 3e38, "f4")))
    assert np.isinf(results).all()


async def test_hundreds_in_flight():
    async with local_groups(3) as groups:
        works = [[pg.allreduce(sample(pg.rank, count)) for count in range(400)] for pg in groups]
        for count, result in enumerate(await asyncio.gather(*works[2])):
            np.testing.assert_array_equal(result, total(3, count))
        assert [work.seq for work in works[0]] == list(range(400))


async def test_a_column_leaves_its_neighbours_alone():
    async with local_groups(2) as groups:
        matrices = [sample(pg.rank, 12).reshape(4, 3) for pg in groups]
        await on_all(groups, lambda pg: pg.allreduce(matrices[pg.rank][:, 1]))
    np.testing.assert_array_equal(matrices[0], np.arange(12).reshape(4, 3) * [1, 3, 1])


@pytest.mark.parametrize("count", [5, 300_000])
@pytest.mark.parametrize("size", [2, 3])
async def test_a_rank_may_use_its_own_block_in_place(size, count):
    async def run(pg):
        gathered = np.zeros((size, count), "f4")
        gathered[pg.rank] = sample(pg.rank, count)
        await pg.allgather(gathered[pg.rank], out=gathered)
        np.testing.assert_array_equal(gathered, [sample(rank, count) for rank in range(size)])
        x = sample(pg.rank, size * count)
        block = await pg.reduce_scatter(x, out=x.reshape(size, count)[pg.rank])
        np.testing.assert_array_equal(block, total(size, size * count).reshape(size, count)[pg.rank])

    async with local_groups(size) as groups:
        await on_all(groups, run)


async def test_inputs_may_be_read_only_or_broadcast():
    async def run(pg):
        x = np.broadcast_to(sample(pg.rank, 3), (2, 3))
        tree = await pg.allreduce({"x": x}, out={"x": np.zeros((2, 3), "f4")})
        return tree["x"], await pg.broadcast(x if pg.rank == 0 else x.copy())

    async with local_groups(2) as groups:
        _, (summed, copied) = await on_all(groups, run)
    np.testing.assert_array_equal(summed, [total(2, 3)] * 2)
    np.testing.assert_array_equal(copied, [sample(0, 3)] * 2)


async def test_thousands_of_arrays_are_one_work():
    def tree(rank):
        return {
            f"w{i}": sample(rank, i % 7 if i % 500 else 40_000, "f4" if i % 3 else "i8") for i in range(3000)
        }

    async with local_groups(3) as groups:
        works = [pg.allreduce(tree(pg.rank)) for pg in groups]
        for name, result in (await asyncio.gather(*works))[1].items():
            np.testing.assert_array_equal(result, total(3, len(result), result.dtype), name)
        assert groups[0].barrier().seq == 1
        await on_all(groups[1:], lambda pg: pg.barrier())


async def test_torch_tensors():
    import torch

    async def run(pg):
        parameter = torch.nn.Parameter(torch.full((3,), pg.rank + 1.0))
        version = parameter._version
        assert await pg.allreduce(parameter) is parameter
        assert (parameter.tolist(), parameter._version > version) == ([3.0] * 3, True)
        with pytest.raises(ValueError, match="detach"):
            pg.allreduce(parameter * 2)
        values = torch.tensor([1 + 2j, 3 - 4j])
        assert (await pg.allreduce(values.conj() if pg.rank else values)).tolist() == [2, 6]
        images = torch.arange(48.0).reshape(2, 3, 2, 4)
        x = images.contiguous(memory_format=torch.channels_last) if pg.rank else images.clone()
        assert torch.equal(await pg.allreduce(x), 2 * images)
        small = torch.tensor([1.0, pg.rank]).to(torch.float8_e4m3fn)
        assert (await pg.allgather(small)).float().tolist() == [[1, 0], [1, 1]]

    async with local_groups(2) as groups:
        await on_all(groups, run)


async def use_jax(pg):
    import jax

    x = jax.numpy.arange(4.0) * (pg.rank + 1)
    tree = await pg.allreduce({"jax": x, "numpy": np.ones(2)})
    results = [tree["jax"], await pg.broadcast(x, 1), await pg.allgather(x), (await pg.allgatherv(x))[0], x]
    assert all(isinstance(result, jax.Array) for result in results)
    return [result.tolist() for result in results]


async def test_jax_results_are_new_arrays():
    ones, twos = [0, 1, 2, 3], [0, 2, 4, 6]
    assert (await run_ranks(use_jax, 2))[0] == [[0, 3, 6, 9], twos, [ones, twos], ones, ones]


async def test_buffers():
    async def run(pg):
        return await pg.allreduce(array.array("i", [1, pg.rank])), await pg.allgatherv(b"ab"[: pg.rank + 1])

    async with local_groups(2) as groups:
        assert (await on_all(groups, run))[0] == (array.array("i", [2, 1]), [b"a", b"ab"])


async def test_pickles_need_consent_at_both_ends():
    value = collections.Counter(half=fractions.Fraction(1, 2))
    async with local_groups(3) as (root, willing, wary):
        works = [pg.broadcast_object(value, allow_pickle=pg is not wary) for pg in (root, willing, wary)]
        _, got, refusal = await asyncio.gather(*works, return_exceptions=True)
        assert got == value
        assert isinstance(refusal, TypeError) and "allow_pickle" in str(refusal)
        await on_all([root, willing, wary], lambda pg: pg.barrier())


async def reduce_over_two_gibibytes(pg):
    x = np.empty((1 << 28) + 1000, "i8")
    x[:] = pg.rank + 1
    x[-1] = 10 * x[-1]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    await pg.allreduce(x)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) << 10
    return int(x[:-1].min()), int(x[:-1].max()), int(x[-1]), grown < 128 << 20


async def test_over_two_gibibytes_in_bounded_memory():
    assert await run_ranks(reduce_over_two_gibibytes, 2) == [(3, 3, 30, True)] * 2


@pytest.mark.parametrize("size", [2, 3])
async def test_many_arrays_meet_the_same_tree_in_any_library_or_layout(size):
    import torch

    def tree(rank):
        leaves = {f"w{n}": sample(rank + n, n % 9, "f8" if n % 7 else "i4") for n in range(1500)}
        return leaves | {"large": sample(rank, 200_000), "tied": leaves["w8"]}

    async def run(pg):
        x, out = tree(pg.rank), tree(9)
        if pg.rank == 1:
            x = {key: torch.from_numpy(leaf) for key, leaf in reversed(x.items())}
        elif pg.rank == 2:
            x["w4"] = np.repeat(x["w4"], 2)[::2]
        await pg.allreduce(x, out=out)
        await pg.allreduce(x)
        trees = [tree(rank) for rank in range(size)]
        for key in out:
            assert x[key].tolist() == out[key].tolist() == sum(each[key] for each in trees).tolist()
        fresh = await pg.broadcast(tree(pg.rank), 1)
        assert all(np.array_equal(fresh[key], leaf) for key, leaf in trees[1].items())

    async with local_groups(size) as groups:
        await on_all(groups, run)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("op", ["sum", "prod"])
async def test_a_single_nan_has_the_same_bits_whatever_its_stride(op, dtype):
    arrays = [np.full((1, 2), np.nan, dtype)[:, 0], np.full(1, -np.nan, dtype)]
    async with local_groups(2) as groups:
        await on_all(groups, lambda pg: pg.allreduce(arrays[pg.rank], op))
    assert arrays[0].tobytes() == arrays[1].tobytes()


async def test_many_outputs_may_be_their_own_inputs_but_no_others():
    async with local_groups(1) as [pg]:
        inputs = [sample(n) for n in range(100)]
        outputs = [*inputs[:50], *(np.zeros(8, "f4") for _ in range(50))]
        await pg.allreduce(inputs, out=outputs)
        assert np.array_equal(outputs, [sample(n) for n in range(100)])
        with pytest.raises(ValueError, match="overlap"):
            pg.allreduce(inputs, out=[*outputs[:-1], inputs[-2]])


@pytest.mark.parametrize("size", [1, 2, 3])
async def test_alltoall_with_splits(size):
    def block(origin, to):
        return np.arange(2.0 * (origin + 9000 * to)).reshape(-1, 2) + 10 * origin + to

    async def exchange(pg):
        given, wanted = ([block(*(pg.rank, peer)[::step]) for peer in range(size)] for step in (1, -1))
        splits = {"splits": list(map(len, given)), "out_splits": list(map(len, wanted))}
        np.testing.assert_array_equal(
            await pg.alltoall(np.concatenate(given), **splits), np.concatenate(wanted)
        )

    async with local_groups(size) as groups:
        await on_all(groups, exchange)


async def test_splits_that_disagree_fail_every_rank():
    async with local_groups(3) as groups:
        with pytest.raises(ValueError, match="needs out_splits"):
            groups[0].alltoall(np.ones(3), splits=[1, 1, 1])
        with pytest.raises(ValueError, match="1 of its own rows, and out_splits expects 2"):
            groups[0].alltoall(np.ones(3), splits=[1, 1, 1], out_splits=[2, 1, 1])
        works = [
            pg.alltoall(np.ones(3), splits=[1] * 3, out_splits=[1, 1, 1 + (pg.rank == 1)]) for pg in groups
        ]
        for error in await asyncio.gather(*works, return_exceptions=True):
            assert isinstance(error, aiocomm.MismatchError) and error.ranks == (1, 2)
            assert "rank 2's splits give rank 1 1 rows, and its out_splits expect 2" in str(error)
