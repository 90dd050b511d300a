"""Carries rank 0's address and a fresh token over PMI-1, the socket that MPICH's mpiexec gives each rank.

The conversation can be had only once, so its result is kept for every later group of the process.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import secrets
import socket
import sys
import threading
from typing import BinaryIO

from aiocomm.errors import RendezvousError
from aiocomm.net import chosen_interface_address
from aiocomm.runtime.forking import keep_from_children

_LONGEST_LINE = 4096

_starting = threading.Lock()
_result: concurrent.futures.Future[tuple[str, int, str]] | None = None


async def meeting_place(
    descriptor: int, *, leads: bool, host: str | None, port: int | None
) -> tuple[str, int, str]:
    """The host, port and token of the store. The rank that `leads` chooses whatever is not given.

    Cancelling stops the wait; the conversation goes on, and a later call gets its result.
    """
    global _result
    with _starting:
        if _result is None:
            _result = concurrent.futures.Future()
            _result.set_running_or_notify_cancel()
            # Blocking calls on a thread leave the socket's mode alone, which an MPI library may share.
            arguments = (_result, descriptor, leads, host, port)
            threading.Thread(target=_settle, args=arguments, name="aiocomm-pmi", daemon=True).start()
    return await asyncio.wrap_future(_result)


def _settle(
    result: concurrent.futures.Future[tuple[str, int, str]],
    descriptor: int,
    leads: bool,
    host: str | None,
    port: int | None,
) -> None:
    try:
        offer = None
        if leads:
            host = host or chosen_interface_address() or socket.gethostname()
            offer = f"{host},{port or _reserve_port()},{secrets.token_hex(16)}"
        # Refuses a descriptor that is no socket, as in a child that inherited only the variable.
        socket.socket(fileno=descriptor).detach()
        with socket.socket(fileno=os.dup(descriptor)) as sock, sock.makefile("rb") as replies:
            chosen_host, chosen_port, token = _converse(sock, replies, offer).split(",")
        result.set_result((chosen_host, int(chosen_port), token))
    except RendezvousError as error:
        result.set_exception(error)
    except (OSError, ValueError, KeyError) as error:
        result.set_exception(
            RendezvousError(
                f"could not learn rank 0's address from mpiexec (PMI_FD is {descriptor}): {error}. "
                "Set MASTER_ADDR and MASTER_PORT instead"
            )
        )


def _converse(sock: socket.socket, replies: BinaryIO, offer: str | None) -> str:
    def ask(command: str, words: str = "") -> dict[str, str]:
        sock.sendall(f"cmd={command} {words}".strip().encode() + b"\n")
        line = replies.readline(_LONGEST_LINE).decode()
        reply = dict(word.split("=", 1) for word in line.split() if "=" in word)
        if not reply or reply.get("rc", "0") != "0":
            raise ConnectionError(f"it refused {command!r}")
        return reply

    # mpiexec hangs up after `finalize`, so an MPI library that is already running keeps that for itself.
    ours = "mpi4py.MPI" not in sys.modules
    if ours:
        ask("init", "pmi_version=1 pmi_subversion=1")
    key = f"kvsname={ask('get_my_kvsname')['kvsname']} key=aiocomm"
    if offer:
        ask("put", f"{key} value={offer}")
    ask("barrier_in")
    value = ask("get", key)["value"]
    if ours:
        ask("finalize")
    return value


def _reserve_port() -> int:
    """A port that nobody else is given while this process lives, and that our store can still bind."""
    reservation = keep_from_children(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", 0))
    port: int = reservation.getsockname()[1]
    reservation.detach()
    return port
