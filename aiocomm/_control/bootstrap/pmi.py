"""A client of PMI-1, through which MPICH's mpiexec describes the job and carries rank 0's address.

Each conversation can be had only once, so its result is kept for every later group of the process.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import secrets
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

from aiocomm._errors import RendezvousError
from aiocomm._net import chosen_interface_address, parse_address
from aiocomm._runtime.forking import keep_from_children
from aiocomm._runtime.variables import integer, text

T = TypeVar("T")

_LONGEST_LINE = 4096

_results: dict[str, concurrent.futures.Future[Any]] = {}
#: A conversation that `meeting_place` is to go on with, and what ends it.
_unfinished: list[tuple[_Mpiexec, contextlib.ExitStack]] = []


def available() -> bool:
    return bool(text("PMI_FD") or (text("PMI_PORT") and text("PMI_ID")))


async def describe_job(*, will_meet: bool = False) -> dict[str, str]:
    """The job's unique `kvsname` and, under -pmi-port, `rank` and `size`. Cancelling stops only the wait.

    `will_meet` says that `meeting_place` follows, if there are other ranks.
    """

    def converse() -> dict[str, str]:
        with contextlib.ExitStack() as stack:
            mpiexec = stack.enter_context(_connected())
            # The inherited socket can be initialized only once, and this question needs no more.
            if mpiexec.greeting:
                stack.enter_context(mpiexec.initialized())
            job = mpiexec.greeting | mpiexec.ask("get_my_kvsname")
            # mpiexec can hang or crash if one rank is in the barrier while another ends a first conversation.
            if will_meet and int(job.get("size", 1)) > 1:
                _unfinished.append((mpiexec, stack.pop_all()))
            return job

    return await _once("job", converse)


async def meeting_place(*, leads: bool, host: str | None, port: int | None) -> tuple[str, int, str]:
    """The host, port and token of the store. The rank that `leads` chooses whatever is not given.

    Cancelling stops the wait; the conversation goes on, and a later call gets its result.
    """
    key = f"kvsname={(await describe_job())['kvsname']} key=aiocomm"

    def converse() -> tuple[str, int, str]:
        with contextlib.ExitStack() as stack:
            if _unfinished:
                mpiexec, ending = _unfinished.pop()
                stack.push(ending)
            else:
                mpiexec = stack.enter_context(_connected())
                stack.enter_context(mpiexec.initialized())
            if leads:
                address = host or chosen_interface_address() or socket.gethostname()
                mpiexec.ask("put", f"{key} value={address},{port or _reserve_port()},{secrets.token_hex(16)}")
            mpiexec.ask("barrier_in")
            chosen_host, chosen_port, token = mpiexec.ask("get", key)["value"].split(",")
        return chosen_host, int(chosen_port), token

    return await _once("meeting place", converse)


async def _once(topic: str, converse: Callable[[], T]) -> T:
    ours: concurrent.futures.Future[T] = concurrent.futures.Future()
    ours.set_running_or_notify_cancel()

    def settle() -> None:
        try:
            ours.set_result(converse())
        except RendezvousError as error:
            ours.set_exception(error)
        except (OSError, ValueError, KeyError) as error:
            way = "PMI_FD" if text("PMI_FD") else "PMI_PORT"
            ours.set_exception(
                RendezvousError(
                    f"could not learn the {topic} from mpiexec ({way} is {text(way)}): {error}. "
                    "Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT instead"
                )
            )

    result: concurrent.futures.Future[T] = _results.setdefault(topic, ours)
    if result is ours:
        # Blocking calls on a thread leave the socket's mode alone, which an MPI library may share.
        threading.Thread(target=settle, name="aiocomm-pmi", daemon=True).start()
    return await asyncio.wrap_future(result)


class _Mpiexec:
    def __init__(self, sock: socket.socket, replies: BinaryIO) -> None:
        self._sock, self._replies = sock, replies
        #: What it tells a rank that comes through its port.
        self.greeting: dict[str, str] = {}

    def greet(self, process: int | None) -> None:
        self.ask("initack", f"pmiid={process}")
        for _ in ("size", "rank", "debug"):
            self.greeting |= self._read("initack")

    def ask(self, command: str, words: str = "") -> dict[str, str]:
        self._sock.sendall(f"cmd={command} {words}".strip().encode() + b"\n")
        return self._read(command)

    @contextlib.contextmanager
    def initialized(self) -> Iterator[None]:
        # mpiexec hangs up after `finalize`, so an MPI library that is already running keeps that for itself.
        ours = not _mpi_is_running()
        if ours:
            self.ask("init", "pmi_version=1 pmi_subversion=1")
        yield
        if ours:
            self.ask("finalize")

    def _read(self, command: str) -> dict[str, str]:
        line = self._replies.readline(_LONGEST_LINE).decode()
        reply = dict(word.split("=", 1) for word in line.split() if "=" in word)
        if not reply or reply.get("rc", "0") != "0":
            raise ConnectionError(f"it refused {command!r}")
        return reply


def _mpi_is_running() -> bool:
    return "mpi4py.MPI" in sys.modules


@contextlib.contextmanager
def _connected() -> Iterator[_Mpiexec]:
    if (descriptor := integer("PMI_FD", 0)) is not None:
        # Refuses a descriptor that is no socket, as in a child that inherited only the variable.
        socket.socket(fileno=descriptor).detach()
        sock = socket.socket(fileno=os.dup(descriptor))
    elif _mpi_is_running():
        raise RendezvousError(
            "mpiexec -pmi-port keeps one connection for each rank, and mpi4py has it: "
            "leave out -pmi-port, or pass init_method, rank and world_size"
        )
    else:
        sock = socket.create_connection(parse_address(text("PMI_PORT") or ""))
    with sock, sock.makefile("rb") as replies:
        mpiexec = _Mpiexec(sock, replies)
        if descriptor is None:
            mpiexec.greet(integer("PMI_ID", 0))
        yield mpiexec


def _reserve_port() -> int:
    """A port that nobody else is given while this process lives, and that our store can still bind."""
    reservation = keep_from_children(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", 0))
    port: int = reservation.getsockname()[1]
    reservation.detach()
    return port
