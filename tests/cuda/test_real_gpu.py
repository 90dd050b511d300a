"""Real CUDA, with every rank on GPU 0. To NCCL, each rank poses as a host of its own."""

import asyncio
import contextlib
import os
import signal
import time

import numpy as np
import pytest

import aiocomm
from aiocomm.testing import check_conformance, local_groups, start_ranks
from tests.cuda.ranks import until
from tests.test_conformance import CuPy

pytestmark = pytest.mark.gpu
both_links = pytest.mark.parametrize("backend", ["nccl", "auto"], ids=["nccl", "ipc"])

ENVIRONMENT = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def ranks_of(function, size, backend, *args, posing=True):
    def wrap(rank, command):
        return ["env", f"NCCL_HOSTID=rank{rank}", *command] if posing else command

    return start_ranks(function, size, *args, env=ENVIRONMENT, wrap=wrap, backend=backend, timeout=20)


async def run(*args, **options):
    async with ranks_of(*args, **options) as ranks:
        return await ranks.results()


async def test_conformance_of_ranks_in_one_process():
    async with local_groups(3) as groups:
        await asyncio.gather(*(check_conformance(pg, CuPy(), 7) for pg in groups))


@both_links
async def test_torch(backend):
    await run(with_torch, 3, backend)


async def with_torch(pg):
    import torch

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


@both_links
async def test_over_2_gib(backend):
    await run(over_2_gib, 2, backend)


async def over_2_gib(pg):
    import cupy

    x = cupy.zeros(2**31 + 64, "u1")
    x[:: 2**20], x[-1] = pg.rank + 1, 7
    await pg.allreduce(x)
    assert (int(x[2**31]), int(x[-1]), int(x[-2])) == (3, 14, 0)


@both_links
async def test_jax(backend):
    await run(with_jax, 2, backend)


async def with_jax(pg):
    import jax
    import jax.numpy as jnp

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


@both_links
async def test_a_message_passes_a_waiting_collective(backend):
    await run(message_first, 2, backend)


async def message_first(pg):
    import cupy

    x, y = cupy.ones(4), cupy.arange(4) + pg.rank
    bits = cupy.array([1 + pg.rank])  # made now: loading a kernel would wait for the collective
    await pg.allreduce(x)
    if pg.rank == 0:
        await asyncio.gather(pg.allreduce(x), pg.send(y[::-1], 1), pg.allreduce(bits, "bor", tag="t"))
    else:
        await asyncio.gather(pg.recv(y, 0), pg.allreduce(bits, "bor", tag="t"))
        await pg.allreduce(x)
        assert y.tolist() == [3, 2, 1, 0]
    assert x.tolist() == [4] * 4 and bits.tolist() == [3]


@both_links
async def test_a_kill_and_recovery(backend):
    async with ranks_of(survive, 3, backend) as ranks:
        assert [await rank.result() for rank in ranks[:2]] == [(2,), (2,)]


async def survive(pg):
    import cupy

    x = cupy.zeros(1 << 22, "f4")
    with pytest.raises(aiocomm.PeerLostError) as caught:
        for step in range(9):
            x.fill(step + pg.rank)
            work = pg.allreduce(x)
            if pg.rank == 2 and step == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            await work
            assert (x.get() == 3 * step + 3).all()
    await pg.recover()
    x.fill(pg.rank + 1)
    assert ((await pg.allreduce(x)).get() == 3).all()
    return caught.value.ranks


@both_links
async def test_timeouts_free_a_frozen_loop_and_recovery_leaks_nothing(backend):
    await run(time_out, 2, backend)


async def time_out(pg):
    import cupy
    import psutil

    x, used = cupy.zeros(1 << 20, "f4"), []
    for frozen in (False, True, False):
        x.fill(1)
        assert (await pg.allreduce(x[::2])).get()[-1] == 2
        await pg.allreduce(x)
        if pg.rank == 0:
            started, work = time.monotonic(), pg.allreduce(x, timeout=0.3)
            if frozen:
                with contextlib.suppress(RuntimeError):  # IPC launches nothing until the peer has come
                    work.block_current_stream()
                cupy.cuda.runtime.deviceSynchronize()
            with pytest.raises(aiocomm.CommTimeoutError) as caught:
                await work
            assert caught.value.ranks == (1,) and time.monotonic() - started < 5
        else:
            await until(lambda: pg.error)
        await pg.recover()
        # 7 is cudaMemPoolAttrUsedMemCurrent, which counts this process's scratch buffers.
        pool = cupy.cuda.runtime.deviceGetDefaultMemPool(0)
        assert cupy.cuda.runtime.memPoolGetAttribute(pool, 7) == 0
        await pg.barrier()
        used.append((psutil.Process().num_fds(), cupy.cuda.runtime.memGetInfo()[0] >> 20))
    print("descriptors, and MiB free on the GPU:", used)
    assert used[2][0] <= used[0][0] + 2
    return used


@both_links
async def test_a_cuda_error_reaches_the_work(backend):
    async with ranks_of(illegal_access, 2, backend) as ranks:
        for rank in ranks:
            culprits, message = await rank.result()
            assert culprits == (0,) and "illegal" in message.lower()


async def illegal_access(pg):
    import cupy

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


async def test_nccl_on_one_gpu_is_refused_with_the_remedy():
    with pytest.raises(aiocomm.CommError, match="which NCCL refuses"):
        await run(message_first, 2, "nccl", posing=False)


async def test_the_interpreter_exits_with_a_stuck_kernel():
    async with ranks_of(walk_away, 2, "nccl") as ranks:
        assert await asyncio.wait_for(ranks[0].wait(), 25) == 0
        assert "Traceback" not in ranks[0].output


async def walk_away(pg):
    import cupy

    x, never_closed = cupy.ones(4), await pg.new_group([0, 1])
    await never_closed.allreduce(x)
    if pg.rank == 1:
        await asyncio.Future()
    never_closed.allreduce(x)
