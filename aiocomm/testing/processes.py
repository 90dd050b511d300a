"""Ranks in real processes, and real faults for them."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import pickle
import secrets
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from aiocomm._errors import CommError
from aiocomm._store import TCPStore

T = TypeVar("T")

#: Given a rank and its command line, the command line to run: inside a network namespace, say.
Wrap = Callable[[int, list[str]], Sequence[str]]

#: What the parent's `__main__` is called in a rank, so that its main block does not run there.
MAIN = "__rank__"
#: True in a rank while it imports the module of its function.
importing = False


class Rank:
    """One process of `start_ranks`, with its `rank` and `pid`."""

    def __init__(self, rank: int, process: asyncio.subprocess.Process, files: Path) -> None:
        self.rank = rank
        self.pid = process.pid
        self._process = process
        self._files = files

    @property
    def output(self) -> str:
        """What it has written to stdout and stderr so far."""
        return (self._files / "output").read_text(errors="replace")

    def send_signal(self, number: int) -> None:
        """Send the process the signal with this `number`."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """End it at once, with SIGKILL."""
        self.send_signal(signal.SIGKILL)

    def freeze(self) -> None:
        """Stop all its threads, leaving its connections open."""
        self.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        """Let it go on after `freeze`."""
        self.send_signal(signal.SIGCONT)

    def interrupt(self) -> None:
        """Send it SIGINT, as Ctrl-C would."""
        self.send_signal(signal.SIGINT)

    async def wait(self) -> int:
        """Its exit status, or minus the signal that ended it. Cancelling leaves it running."""
        return await self._process.wait()

    async def result(self) -> Any:
        """What its function returned or raised, once it has exited. Cancelling leaves it running."""
        status = await self.wait()
        if not (self._files / "outcome").exists():
            raise ChildProcessError(
                f"rank {self.rank} ended with status {status} and no result:\n{self.output}"
            )
        result, error = pickle.loads((self._files / "outcome").read_bytes())
        if error is not None:
            error.add_note(f"On rank {self.rank}, whose output was:\n{self.output}")
            raise error
        return result


class Ranks(list[Rank]):
    """The processes, by rank and then in the order that `start` added them."""

    def __init__(self, store: TCPStore, start: Callable[..., Awaitable[Rank]]) -> None:
        #: The store that they meet through: their `pg.store`, so keys can signal between test and ranks.
        self.store = store
        self._start = start

    async def start(self, rank: int, **options: Any) -> Rank:
        """Start one more process as `rank`. `options` replace the others', as `join=True` would."""
        self.append(await self._start(rank, options))
        return self[-1]

    async def results(self) -> list[Any]:
        """Every rank's result, or the exception that started a failure. Cancelling leaves them running."""
        outcomes = await asyncio.gather(*(rank.result() for rank in self), return_exceptions=True)
        errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, CommError))
        return outcomes


def _place_of(function: Callable[..., Any]) -> tuple[str, str | None, str, str] | None:
    """The module's name, package and file, and the function's name in it. None if it has no file."""
    names = getattr(inspect.unwrap(function), "__globals__", {})
    # A notebook's cells and the prompt share one `__main__`, and IPython's `%run` leaves a `__file__` there.
    if inspect.isfunction(function) and names.get("__name__") == "__main__":
        source = getattr(inspect.unwrap(function), "__code__", function.__code__).co_filename
        if source != names.get("__file__") or not os.path.isfile(source):
            return None
    if (
        not inspect.isfunction(function)
        or "<" in function.__qualname__
        or not os.path.isfile(names.get("__file__", ""))
    ):
        raise ValueError(
            f"the ranks cannot import {function!r}: define it with `async def` at the top of a module's "
            "file, or in a notebook's cell, and pass what it needs as arguments"
        )
    if names["__name__"] == "__main__":
        sys.modules[MAIN] = sys.modules["__main__"]  # results name its classes that way
    return names["__name__"], names.get("__package__"), names["__file__"], function.__qualname__


def _by_value(job: object) -> bytes:
    """What was defined in a notebook goes whole, with the globals that it uses."""
    import cloudpickle

    try:
        pickled: bytes = cloudpickle.dumps(job)
    except Exception as error:
        raise TypeError(
            f"cannot send the function to the ranks ({error}): its arguments, and the global variables that "
            "it uses, must be picklable. Open groups, stores and files inside it"
        ) from error
    return pickled


@contextlib.asynccontextmanager
async def start_ranks(
    function: Callable[..., Awaitable[Any]],
    n: int,
    *args: Any,
    env: Mapping[str, str] | None = None,
    wrap: Wrap | None = None,
    use_uvloop: bool = True,
    **options: Any,
) -> AsyncIterator[Ranks]:
    """Run `await function(pg, *args)` in `n` new processes.

    Leaving the block kills those still running and their children, and so does this process's death.

    Args:
        function: An `async def` at the top of a module, which each process imports, or in a notebook's
            cell, from which each gets a copy of it and of the global variables that it uses.
        n: The number of ranks.
        *args: Its further arguments. They and its results are pickled.
        env: More environment variables for the ranks.
        wrap: Given a rank and its command line, gives the command line to run.
        use_uvloop: Whether the ranks run uvloop, or else asyncio's own loop.
        **options: Arguments of `init_process_group`.
    """
    if importing:
        raise RuntimeError(
            "each rank imports this module, and would start more ranks: put the call under "
            '`if __name__ == "__main__":`'
        )
    if n < 1:
        raise ValueError(f"a group needs at least one rank, not {n}")
    place = _place_of(function)
    in_notebook = place is None or not os.path.isfile(getattr(sys.modules["__main__"], "__file__", ""))
    token = options.pop("token", None) or secrets.token_hex(16)
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="aiocomm-test-"))
        store = await TCPStore.serve(token=token)
        stack.push_async_callback(store.close)
        shared = {"init_method": f"tcp://127.0.0.1:{store.port}", "world_size": n, **options}

        async def start(rank: int, own: dict[str, Any]) -> Rank:
            files = Path(tempfile.mkdtemp(dir=folder))
            job = (None if place else function, args, {**shared, "rank": rank, **own}, use_uvloop)
            pickled = _by_value(job) if in_notebook else pickle.dumps(job)
            (files / "job").write_bytes(pickle.dumps((sys.path, place, pickled)))
            lifeline, held = os.pipe()
            stack.callback(os.close, lifeline)  # open here too, so that it works once the rank has exited
            stack.callback(os.close, held)
            command = [sys.executable, "-u", "-m", "aiocomm.testing.worker", str(files), str(lifeline)]
            with (files / "output").open("wb") as output:
                process = await asyncio.create_subprocess_exec(
                    *(wrap(rank, command) if wrap else command),
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[lifeline],
                    env={"OMP_NUM_THREADS": "1", **os.environ, "AIOCOMM_TOKEN": token, **(env or {})},
                )
            started = Rank(rank, process, files)
            stack.push_async_callback(started.wait)
            stack.callback(started.kill)
            return started

        ranks = Ranks(store, start)
        for rank in range(n):
            await ranks.start(rank)
        yield ranks


async def run_ranks(function: Callable[..., Awaitable[T]], n: int, *args: Any, **options: Any) -> list[T]:
    """Run `await function(pg, *args)` in `n` new processes, and give every rank's result.

    `options` are those of `start_ranks`. Cancelling kills the processes.
    """
    async with start_ranks(function, n, *args, **options) as ranks:
        return await ranks.results()
