"""Ranks whose shared memory or descriptors are denied or limited."""

import errno
import fcntl
import itertools
import mmap
import os
import platform
import resource
import sys
import types

import numpy as np
import pytest

from aiocomm._control.mesh import binding
from aiocomm.testing import start_ranks
from tests.helpers import on_all

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="has the system calls' numbers")

# A seccomp filter that fails one system call with EPERM, if its third argument is right.
REFUSE = """
import ctypes, os, struct, sys
call, third = map(int, sys.argv[1:3])
steps = [(0x20, 0, 0, 0), (0x15, 0, 3, call), (0x20, 0, 0, 32), (0x15, 0, third >= 0, max(third, 0))]
steps += [(6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert not prctl(38, *map(word, (1, 0, 0, 0))) and not prctl(22, word(2), program, word(0), word(0))
os.execvp(sys.argv[3], sys.argv[3:])
"""
NO_MEMFD = [sys.executable, "-c", REFUSE, "319", "-1"]
NO_MADV_REMOVE = [sys.executable, "-c", REFUSE, "28", str(mmap.MADV_REMOVE)]


async def use_memory(pg):
    """Gives whether this rank has mapped a ring."""
    async with await pg.split(0) as subgroup:
        for group in (pg, subgroup, pg):
            values = np.arange(300_001.0)
            array = group.empty(values.shape, values.dtype)
            array[:] = values + group.rank
            gathered = await group.allgather(array)
            assert np.array_equal(gathered, values + np.arange(group.world_size)[:, None])
            assert np.array_equal(await group.allreduce(array), gathered.sum(0))
    with open("/proc/self/maps") as maps:
        return "aiocomm-ring" in maps.read()


@pytest.mark.parametrize(
    ("restrictions", "rings", "warnings"),
    [
        ([NO_MEMFD, ["prlimit", "--fsize=1000000"]], [False, False], ["memfd_create", "ulimit -f"]),
        ([[], NO_MEMFD, NO_MADV_REMOVE], [True, False, True], ["", "uses TCP", ""]),
        ([[], ["prlimit", f"--as={8 << 30}"]], [True, True], ["", "ordinary memory"]),
    ],
    ids=["all", "one", "address space"],
)
async def test_a_restricted_rank_falls_back_with_one_warning(restrictions, rings, warnings):
    async with start_ranks(
        use_memory, len(rings), wrap=lambda rank, command: restrictions[rank] + command
    ) as ranks:
        assert await ranks.results() == rings
        for rank, words in zip(ranks, warnings, strict=True):
            assert [words in line for line in rank.output.splitlines()] == [True] * bool(words)


async def with_no_descriptor_to_spare(pg):
    """Each step finds the soft limit reached."""

    def exhaust():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        os.close(lowest_free := os.dup(0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, hard))

    await (await pg.split(0)).close()  # Python needs descriptors for what this imports.
    for step in range(2):
        exhaust()
        array = pg.empty(100_000, "f8")
        array[:] = pg.rank + 1
        exhaust()
        assert np.all(await pg.allreduce(array, tag=step or None) == 3)
    exhaust()
    async with await pg.split(0) as subgroup:
        exhaust()
        await subgroup.barrier()


async def test_the_descriptor_limit_is_raised_for_shared_memory():
    async with start_ranks(with_no_descriptor_to_spare, 2) as ranks:
        await ranks.results()
        assert [rank.output for rank in ranks] == ["", ""]


def test_a_namespace_whose_number_keeps_changing_is_one_host(monkeypatch):
    numbers = itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda _: types.SimpleNamespace(st_ino=next(numbers)))
        assert binding.this_host() == binding.this_host()


async def test_hosts_recover_where_a_sockets_queue_cannot_be_read(on_hosts, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOPROTOOPT, "as in gVisor")

    monkeypatch.setattr(fcntl, "ioctl", refuse)
    async with on_hosts("ab") as groups:
        await on_all(groups, lambda pg: pg.recover())
        assert await on_all(groups, lambda pg: pg.allreduce(np.array(pg.rank + 1))) == [3, 3]
