"""What only a real GPU can run: torch's and JAX's own kernels, gigabytes, and an illegal address."""

import asyncio

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import check_conformance
from tests.cuda.machines import placements, use_own_gpu
from tests.test_conformance import Torch

pytestmark = pytest.mark.parametrize("machine", [pytest.param("real", marks=pytest.mark.gpu)], indirect=True)


@placements
async def test_conformance_on_tensors(machine, placement):
    await machine.run(conform, 2, placement)


async def conform(pg):
    await check_conformance(pg, Torch(f"cuda:{use_own_gpu()}"), 82)


@placements
async def test_torch(machine, placement):
    await machine.run(with_torch, 3, placement, accumulate="float32")


async def with_torch(pg):
    import torch

    torch.cuda.set_device(use_own_gpu())
    scale, index = pg.rank + 1, torch.arange(1 << 22, device="cuda")
    side = torch.cuda.Stream()
    for _ in range(2):  # the second is launched from the loop
        with torch.cuda.stream(side):
            x = torch.zeros(1000, device="cuda")
            torch.cuda._sleep(50_000_000)
            x += scale
            work = pg.allreduce(x)
            work.block_current_stream()
            doubled = x * 2
        await work
        side.synchronize()
        assert doubled.tolist() == [12] * 1000

    for count in (5, 1 << 22):
        halves = torch.full((count,), 256 if pg.rank == 0 else 1, dtype=torch.bfloat16, device="cuda")
        assert ((await pg.allreduce(halves)) == 258).all()
    values = torch.complex(index[:99] * 1.0, index[:99] + 1.0)
    assert torch.equal(await pg.allreduce((values * scale).conj()), values.conj() * 6)
    assert torch.equal(await pg.allreduce((values * scale).conj().imag), values.imag * -6)
    eight_bits = await pg.allgather(torch.full((3,), scale, device="cuda").to(torch.float8_e4m3fn))
    assert eight_bits.float()[:, 0].tolist() == [1, 2, 3]

    large = (torch.arange(40 << 20, device="cuda", dtype=torch.int32) % 999).view(2, -1)
    tree = [large * scale, (large * scale).t(), *(index[:n] * scale for n in range(300)), np.ones(2)]
    await pg.allreduce(tree)
    assert torch.equal(tree[0], large * 6) and torch.equal(tree[1], large.t() * 6)
    assert all(torch.equal(tree[2 + n], index[:n] * 6) for n in range(300)) and tree[-1][0] == 3
    works = [pg.allreduce(index[n : n + 1] * scale) for n in range(300)]
    assert [int(result) for result in await asyncio.gather(*works)] == list(range(0, 1800, 6))

    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(ValueError, match="capturing a graph"):
            pg.allreduce(x)
    await pg.barrier()


@placements
async def test_over_2_gib(machine, placement):
    await machine.run(over_2_gib, 2, placement)


async def over_2_gib(pg):
    import cupy

    use_own_gpu()
    x = cupy.zeros(2**31 + 64, "u1")
    x[:: 2**20], x[-1] = pg.rank + 1, 7
    await pg.allreduce(x)
    assert (int(x[2**31]), int(x[-1]), int(x[-2])) == (3, 14, 0)


@placements
async def test_jax(machine, placement):
    await machine.run(with_jax, 2, placement)


async def with_jax(pg):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_device", jax.devices()[use_own_gpu()])
    for dtype in (jnp.float32, jnp.bfloat16, jnp.int16):
        x = jnp.arange(6, dtype=dtype).reshape(2, 3) * (pg.rank + 1)
        total = await pg.allreduce(x)
        assert isinstance(total, jax.Array) and (total.dtype, total.device) == (x.dtype, x.device)
        assert (total + 1).tolist() == [[1, 4, 7], [10, 13, 16]] and x[0, 1] == pg.rank + 1
    rows = await pg.allgatherv(jnp.arange(pg.rank + 1.0))
    assert [(row + 1).tolist() for row in rows] == [[1], [1, 2]]
    assert (await pg.allreduce(jnp.zeros((0, 3)))).shape == (0, 3)
    state = await pg.broadcast_object({"w": jnp.arange(3) + pg.rank, "flag": jnp.array(True)}, root=1)
    assert (state["w"] * 2).tolist() == [2, 4, 6] and state["flag"]

    slow = jax.jit(lambda a: jax.lax.fori_loop(0, 30, lambda _, b: b @ a, a))(jnp.eye(4096))
    work = pg.allreduce({"w": slow})
    slow.delete()
    assert float((await work)["w"].sum()) == 2 * 4096


@placements
async def test_a_cuda_error_reaches_the_work(machine, placement):
    async with machine.start(illegal_access, 2, placement) as ranks:
        for rank in ranks:
            culprits, message = await rank.result()
            assert culprits == (0,) and "illegal" in message.lower()


async def illegal_access(pg):
    import cupy

    use_own_gpu()
    x = cupy.ones(4)
    source = 'extern "C" __global__ void bad(int* p) { while (clock64() % 200000000 > 999999); *p = 1; }'
    bad = cupy.RawKernel(source, "bad")
    bad.compile()
    await pg.allreduce(x)
    with pytest.raises(aiocomm.CommError) as caught:
        if pg.rank == 0:
            bad((1,), (1,), (np.uint64(8),))
        await pg.allreduce(x)
    return caught.value.ranks, str(caught.value)
