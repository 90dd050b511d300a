"""The store that is reached over TCP."""

from __future__ import annotations

import contextlib
import math
import socket
import warnings
from collections.abc import Coroutine
from typing import Any, Self

from aiocomm import _net as net
from aiocomm._runtime import forking, monitor
from aiocomm._store.arguments import Timeout, checked_address, seconds
from aiocomm._store.base import DEFAULT_TIMEOUT, Store
from aiocomm._store.connection import Connection
from aiocomm._store.dialling import Route
from aiocomm._store.server import Server
from aiocomm._store.torch_waits import TorchWaits
from aiocomm._store.wire import MAY_WAIT, Op


async def _listen(address: net.Address, token: str) -> socket.socket:
    *others, last = await net.resolve(address.host)
    for ip in others:
        with contextlib.suppress(net.AddressNotLocalError):
            net.check_exposure(ip, token)
            return net.listen(ip, address.port)
    net.check_exposure(last, token)
    return net.listen(last, address.port)


class TCPStore(Store):
    """A client of a store served by aiocomm or torch. Get one from `serve` or `connect`.

    It belongs to the loop that made it; `clone` makes one for another loop.
    """

    _closed = True  # Until it is made, there is nothing for the finalizer to close.

    def __init__(self, route: Route, connection: Connection, timeout: float, server: Server | None = None):
        if not isinstance(route, Route):
            raise TypeError("use `await TCPStore.serve(host, port)` or `await TCPStore.connect(host, port)`")
        # torch's client puts a slash before every key.
        super().__init__(timeout, b"/")
        self.host, self.port = route.address
        self.url = route.address.url
        #: The IP address of our end of the connection; on the host, the one it listens on.
        self.local_address = route.local_ip
        #: Whether the server has a token, and has proved it.
        self.authenticated = route.authenticated
        #: Whether closing this object stops the server.
        self.hosting = False
        self._token = route.token if route.authenticated else ""
        self._route = route
        self._connection = connection
        self._server = server
        self._torch = None if connection.numbered else TorchWaits(connection, route)
        self._pid = forking.pid

    @classmethod
    async def serve(
        cls,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        token: str | None = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
    ) -> Self:
        """Host a store on `host` alone, until the client that this returns is closed.

        `token` defaults to AIOCOMM_TOKEN; with none, only this user is admitted, on a loopback address.
        Cancelling leaves nothing open.
        """
        address, token, limit = checked_address(host, port, 0), net.find_token(token), seconds(timeout)
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(await _listen(address, token))
            ip, port = listener.getsockname()[:2]
            route = Route(net.Address(address.host, port), token, False, ip, ip, bool(token))
            server = net.with_room(Server, listener, token)
            undo.pop_all()
            undo.callback(server.stop)
            store = cls(route, Connection(net.with_room(server.attach), route.address, True), limit, server)
            undo.pop_all()
        store.hosting = True
        return store

    @classmethod
    async def connect(
        cls,
        host: str,
        port: int,
        *,
        token: str | None = None,
        timeout: Timeout = DEFAULT_TIMEOUT,
        retry: bool = True,
        allow_tokenless: bool = False,
    ) -> Self:
        """Connect, trying again until the server is up. `timeout` is also the default for later calls.

        Without `retry`, NoStoreError says that nothing listens. `token` defaults to AIOCOMM_TOKEN.
        A client with a token refuses a server with none, such as torch's, unless `allow_tokenless`.
        Cancelling leaves nothing open.
        """
        route, limit = (
            Route(checked_address(host, port), net.find_token(token), allow_tokenless),
            seconds(timeout),
        )
        return cls(route, await route.connect(limit, retry=retry), limit)

    async def clone(self) -> Self:
        """Another client of the same server, for the running loop. Cancelling leaves nothing open."""
        if self._closed:
            raise self._closed_error()
        if self._server is None:
            connection = await self._route.connect(self._timeout, retry=False)
        else:
            connection = Connection(net.with_room(self._own_server().attach), self._route.address, True)
        return type(self)(self._route, connection, self._timeout, self._server)

    @property
    def connected(self) -> bool:
        """False once the connection is known to be closed or lost."""
        return not self._connection.failed

    @property
    def num_clients(self) -> int:
        """How many clients the hosted server has, apart from its host and the host's clones."""
        return self._own_server().num_clients

    async def wait_until_alone(self, timeout: Timeout | None = None) -> bool:
        """Wait, on any loop, until `num_clients` is 0. False on timeout. Cancelling changes nothing."""
        limit = math.inf if timeout is None else seconds(timeout)
        return await monitor.run(self._own_server().wait_until_alone(limit))

    async def count_as_worker(self) -> None:
        """Tell a torch host that waits for its workers that one more has come. Call it once for each rank.

        If cancelled, it may still count.
        """
        await self._call(Op.ADD, [b"init/"], 1)

    async def close(self) -> None:
        """Disconnect, from any loop, and on the host free the port. Repeatable. Cancelling still closes."""
        await super().close()
        if self.hosting and self._pid == forking.pid:
            await monitor.run(self._own_server().stopped())

    def close_now(self) -> None:
        super().close_now()
        self._connection.close()
        if self._torch is not None:
            self._torch.close()
        if self.hosting and self._pid == forking.pid:
            self._own_server().stop()

    def __del__(self) -> None:
        if not self._closed:
            self.close_now()
            if self._pid == forking.pid:
                warnings.warn(f"unclosed {self!r}", ResourceWarning, stacklevel=1, source=self)

    def _own_server(self) -> Server:
        if self._server is None or self._pid != forking.pid:
            raise RuntimeError(f"this process does not host {self!r}")
        return self._server

    def _execute(self, op: Op, fields: list[bytes], number: int, timeout: float) -> Coroutine[Any, Any, Any]:
        if self._torch is not None and op in MAY_WAIT:
            return self._torch.execute(op, fields, number, timeout)
        return self._connection.request(op, fields, number, timeout)

    def _barrier_counter(self, key: bytes) -> bytes:
        return key

    async def _barrier(self, key: bytes, size: int, timeout: float) -> None:
        await self._execute(Op.BARRIER, [key], size, timeout)
