"""How a rank tells its own host's `aiocomm run` where it stands in each generation.

This takes no store, so it goes on after the job's store has been lost with its host.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import Awaitable, Callable

import msgspec

from aiocomm import _net as net
from aiocomm._control import timeouts
from aiocomm._control.directory import Listing
from aiocomm._errors import Error
from aiocomm._net.tasks import within
from aiocomm._net.trust import peer_user


class RankUpdate(msgspec.Struct, frozen=True):
    worker: str
    rank: int
    #: Where in a store the listing belongs.
    folder: str
    listing: Listing


def new_launcher_id() -> str:
    return secrets.token_hex(8)


def worker_name(launcher_id: str, rank: int, restarts: int) -> str:
    return f"{launcher_id}-{rank}-{restarts}"


def _address(launcher_id: str) -> str:
    return f"\0aiocomm/{launcher_id}/launcher"


async def send_update(update: RankUpdate) -> None:
    """If the rank is new, return once the launcher has taken it in, so that later output has it in front.

    It never raises, and cancelling is harmless.
    """
    loop = asyncio.get_running_loop()
    with contextlib.suppress(Error, OSError), net.new_socket(socket.AF_UNIX) as sock:
        sock.connect(_address(update.worker.partition("-")[0]))
        if peer_user(sock) == os.geteuid():
            async with within(timeouts.RANK_UPDATE):
                await loop.sock_sendall(sock, msgspec.msgpack.encode(update))
                sock.shutdown(socket.SHUT_WR)
                if update.listing.config.membership.previous[update.rank] != update.rank:
                    await loop.sock_recv(sock, 1)


async def serve_updates(
    launcher_id: str, on_update: Callable[[RankUpdate], Awaitable[None]]
) -> asyncio.Server:
    """Await `on_update` for each update from this launcher's ranks, until the server is closed."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, msgspec.DecodeError):
            if peer_user(writer.get_extra_info("socket")) == os.geteuid():
                await on_update(msgspec.msgpack.decode(await reader.read(), type=RankUpdate))

    return await asyncio.start_unix_server(serve, _address(launcher_id), backlog=socket.SOMAXCONN)
