import asyncio
import dataclasses
import functools
import os
import signal
import subprocess
import sys
import tempfile
import textwrap

import psutil
import pytest

import aiocomm
from aiocomm.testing import run_ranks, start_ranks
from tests.helpers import until


@dataclasses.dataclass
class Note:
    text: str


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def greet(pg, note):
    loop = type(asyncio.get_running_loop()).__module__
    return Note(f"{note.text} {await pg.allgather_object(pg.rank)} {pg.name} {os.environ['WORD']}"), loop


async def test_arguments_options_and_results_cross_over():
    results = await run_ranks(greet, 2, Note("hi"), name="mine", env={"WORD": "there"}, use_uvloop=False)
    assert results == [(Note("hi [0, 1] mine there"), "asyncio.unix_events")] * 2


async def fail(pg):
    if pg.rank == 1:
        print("last words")
        raise Unpicklable("this", "that")
    await pg.barrier()


async def test_the_error_that_began_it_is_raised_with_the_ranks_output():
    with pytest.raises(RuntimeError, match="Unpicklable: this and that") as caught:
        await run_ranks(fail, 2)
    assert "On rank 1" in caught.value.__notes__[0] and "last words" in caught.value.__notes__[0]


@pytest.mark.parametrize("function", [lambda pg: None, functools.partial(greet), print])
async def test_a_function_that_the_ranks_cannot_import_is_refused(function):
    with pytest.raises(ValueError, match="at the top of a module"):
        await run_ranks(function, 2)


async def survive(pg):
    if not pg.generation:
        await pg.store.barrier("ready", 3)
        await pg.store.get("go")
        try:
            await pg.barrier()
        except aiocomm.PeerLostError:
            await pg.recover(min_size=2)
    return await pg.allgather_object(os.getpid())


async def test_freezing_killing_and_replacing_a_rank():
    async with start_ranks(survive, 2) as ranks:
        await ranks.store.barrier("ready", 3)
        victim = psutil.Process(ranks[1].pid)
        ranks[1].freeze()
        await until(lambda: victim.status() == psutil.STATUS_STOPPED)
        ranks[1].thaw()
        await until(lambda: victim.status() != psutil.STATUS_STOPPED)
        ranks[1].kill()
        with pytest.raises(ChildProcessError, match="rank 1 ended with status -9"):
            await ranks[1].result()
        await ranks.store.set("go", "")
        newcomer = await ranks.start(1, join=True)
        assert await newcomer.result() == await ranks[0].result() == [ranks[0].pid, newcomer.pid]


async def linger(pg):
    child = subprocess.Popen(["sleep", "600"])
    await pg.store.set(f"child of {pg.rank}", str(child.pid))
    await asyncio.Event().wait()


async def test_leaving_the_block_leaves_no_process_or_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    async with start_ranks(linger, 2) as ranks:
        children = list(map(int, await ranks.store.multi_get(["child of 0", "child of 1"])))
        ranks[0].freeze()
        ranks[1].interrupt()
        assert await ranks[1].wait() == -signal.SIGINT
    assert gone(ranks[0].pid)
    await until(lambda: all(map(gone, children)))
    assert not list(tmp_path.iterdir())


async def test_interrupt_works_in_a_shells_background_job():
    def in_background(_, command):
        return ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *command]

    async with start_ranks(linger, 1, wrap=in_background) as ranks:
        await ranks.store.get("child of 0")
        ranks[0].interrupt()
        assert await asyncio.wait_for(ranks[0].wait(), 30) == -signal.SIGINT


SCRIPT = """
import asyncio, dataclasses, os, signal
from aiocomm.testing import run_ranks, start_ranks

@dataclasses.dataclass
class Count:
    value: int

async def add(pg, count):
    return Count(sum(await pg.allgather_object(count.value + pg.rank)))

async def linger(pg):
    await pg.store.set("ready", "")
    await asyncio.Event().wait()

async def die_suddenly():
    async with start_ranks(linger, 1) as ranks:
        await ranks.store.get("ready")
        print(ranks[0].pid, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
"""


def run_script(folder, ending, *command):
    (folder / "script.py").write_text(SCRIPT + textwrap.dedent(ending))
    return subprocess.run(
        [sys.executable, *(command or [folder / "script.py"])],
        cwd=folder.parent,
        env={**os.environ, "TMPDIR": str(folder)},
        capture_output=True,
        text=True,
    )


def test_a_script_runs_its_own_function_and_classes(tmp_path):
    ending = """
    if __name__ == "__main__":
        print(asyncio.run(run_ranks(add, 2, Count(10))) == [Count(21)] * 2)
    """
    done = run_script(tmp_path, ending)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_so_does_a_module_of_a_package(tmp_path):
    (tmp_path / "sibling.py").write_text("START = 5")
    ending = """
    from .sibling import START
    if __name__ == "__main__":
        print(asyncio.run(run_ranks(add, 1, Count(START))))
    """
    done = run_script(tmp_path, ending, "-m", f"{tmp_path.name}.script")
    assert (done.stdout, done.stderr) == ("[Count(value=5)]\n", "")


def test_a_script_without_a_main_guard_is_told_so_and_does_not_multiply(tmp_path):
    done = run_script(tmp_path, "asyncio.run(run_ranks(add, 1, Count(1)))")
    assert done.returncode == 1
    assert "RuntimeError: each rank imports this module" in done.stderr


async def test_ranks_die_with_the_process_that_started_them(tmp_path):
    done = run_script(tmp_path, 'if __name__ == "__main__": asyncio.run(die_suddenly())')
    await until(lambda: gone(int(done.stdout)))
