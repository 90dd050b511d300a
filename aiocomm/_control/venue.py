"""Where a group meets: reaching its store, hosting it, and hosting it again after its host has gone."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import socket
import time
from collections.abc import Sequence
from typing import Self
from urllib.parse import unquote

from aiocomm import _net as net
from aiocomm import _store as stores
from aiocomm._control import environment
from aiocomm._control.lease import Lease, hosted, serve_until_gone
from aiocomm._control.messages import StoreAddress
from aiocomm._control.roster import Card
from aiocomm._control.tasks import log
from aiocomm._errors import RendezvousError
from aiocomm._store import NoStoreError, Store, TCPStore, etcd

LOOPBACK = "127.0.0.1"
#: How long a port may stay bound after its store has stopped answering.
_UNBINDING_SECONDS = 0.3
_GREETING_SECONDS = 2.0


def normal_url(init_method: str) -> str:
    """`init_method` in its one spelling. Raises ValueError."""
    if not isinstance(init_method, str):
        raise TypeError(f"init_method must be a string, not {type(init_method).__name__}")
    scheme, _, rest = init_method.strip().partition("://")
    match scheme.lower():
        case "env" if not rest:
            return "env://"
        case "file" if rest.startswith("/"):
            return f"file://{rest}"
        case "file":
            raise ValueError(f"{init_method!r} has no absolute path: write file:///path, with three slashes")
        case "etcd":
            return etcd.url_of(*etcd.parse_url(init_method))
        case _ if rest and scheme.lower() != "tcp":
            raise ValueError(f"init_method must begin tcp://, file://, etcd:// or env://, not {scheme!r}")
    return net.parse_address(init_method).url


class Venue:
    """One member's way to its group's store. It lives on the monitor thread."""

    def __init__(
        self,
        url: str | None,
        token: str,
        timeout: float,
        *,
        given: Store | None = None,
        tokenless: bool = False,
    ) -> None:
        self.url, self.token, self.timeout = url, token, timeout
        #: The caller's own store, for as long as the group still uses it.
        self.given = given
        #: The card of the member that hosts the store, if one does.
        self.host: str | None = None
        #: The address that this member came by, once the store has moved.
        self.first_url: str | None = None
        self.key_prefix = b""
        self._record: tuple[str, bytes] | None = None
        self._examined: tuple[Store, bool] | None = None
        self._tokenless = tokenless
        self._lease: Lease | None = None
        self._connecting = asyncio.Lock()
        self._closed = False

    @property
    def is_tcp(self) -> bool:
        return self.url is not None and self.url.startswith("tcp://")

    @property
    def hosting(self) -> bool:
        return self._lease in hosted.values()

    @property
    def store(self) -> Store:
        if self._lease is None:
            raise stores.StoreConnectionError(f"the connection to the store at {self.url} is closed")
        return self._lease.store

    def share(self) -> Self:
        """Another venue on the same connection, which can move and close on its own."""
        twin = copy.copy(self)
        twin._lease, twin._connecting = self._lease and self._lease.renew(), asyncio.Lock()
        twin.host = twin.first_url = None
        return twin

    async def open(self, seconds: float, *, host: bool | None = False, wait: bool = True) -> None:
        """Reach the store. Host it if `host` and none answers; with None, only if its address is ours.

        Cancelling leaves nothing open.
        """
        self.disconnect()
        # Not a clone of a given one, as the group may meet in its job's namespace.
        if self.url is not None and self.url.startswith("etcd://"):
            address, namespace = etcd.parse_url(self.url)
            namespace = etcd.DEFAULT_NAMESPACE if namespace is None else namespace
            client = await stores.EtcdStore.connect(*address, namespace=namespace, timeout=seconds)
            self._hold(Lease(client, self.token))
        elif self.given is not None:
            self._hold(Lease(await self.given.clone(), self.token))
        elif self.url is not None and self.url.startswith("file://"):
            self._hold(Lease(stores.FileStore(unquote(self.url.removeprefix("file://"))), self.token))
        elif host is False and not self._is_hosted_here():
            await self._connect(seconds, wait)
        else:
            try:
                await self._host_or_connect(seconds)
            except net.AddressNotLocalError:
                if host:
                    raise
                await self._connect(seconds, wait)

    async def connected(self) -> Store:
        """The store, reached again if it has moved. Cancelling leaves nothing open."""
        # Another group of the job may have hosted it anew, with no recovery of this one.
        if self._lease is not None and isinstance(self.store, TCPStore) and not self.store.connected:
            self.disconnect()
        if self._lease is None and not self._closed:
            async with self._connecting:
                if self._lease is None:
                    await self.open(self.timeout, wait=False)
        return self.store

    def remember(self, key: str, value: bytes, *, found_here: bool) -> None:
        """Note a record that only the store through which the group formed has."""
        self._record = key, value
        self._examined = (self.store, False) if found_here else None

    async def is_replacement(self, store: Store) -> bool:
        """Whether `store` has taken the place of the group's first. Cancelling changes nothing."""
        if self._record is None or not self.is_tcp:
            return False
        if self._examined is None or self._examined[0] is not store:
            key, value = self._record
            self._examined = store, not (await store.check([key]) and await store.get(key) == value)
        return self._examined[1]

    def meet(self, address: StoreAddress | None, card: Card) -> None:
        """Note which member hosts the store that the group has formed through."""
        self.host = None if address is None else address.host
        if self.url is not None and self.hosting:
            host, port = net.parse_address(self.url)
            self.url = net.Address(card.ip if net.is_wildcard(host) else host, port).url

    def follow(self, address: StoreAddress | None) -> None:
        """Ranks may know one store by different names, so only a new host means a new store."""
        if address is not None and address.host not in (None, self.host):
            if not (self.hosting and address.url == self.url):
                self.disconnect()
            self.first_url = self.first_url or self.url
            self.url, self.host, self.given = address.url, address.host, None

    async def take_over(self, card: Card) -> None:
        """Host a new store, at the old address if that can be had. Cancelling leaves nothing open."""
        assert self.url is not None
        old, self.first_url = net.parse_address(self.url), self.first_url or self.url
        self.disconnect()
        # A process that has just died may still hold its port for a moment.
        for pause, address in [(0, old), (0.002, old), (0.02, old), (0, old._replace(host=card.ip))]:
            await asyncio.sleep(pause)
            with contextlib.suppress(RendezvousError):
                await self._host(address)
                break
        else:
            await self._host(net.Address(card.ip, 0))
        self.given, self.host = None, card.id
        log.info("the store at %s is gone; this process now hosts one at %s", old, self.url)

    def local_ip(self, others: Sequence[Card] = ()) -> str:
        """The address for a member to listen on. `others` are on other hosts, and must reach it."""
        if chosen := net.chosen_interface_address():
            return chosen
        # torchrun's store is open to the network even then, and would give the group's secret away.
        if environment.on_one_host() and not (others or self.token or net.trusted_network()):
            return LOOPBACK
        store = self.store
        while isinstance(store, stores.PrefixStore):
            store = store.store
        ip: str = getattr(store, "local_address", LOOPBACK)
        if not (net.is_loopback(ip) or net.is_wildcard(ip)):
            return ip
        if others:
            return _outward_ip(others)
        return LOOPBACK if net.is_wildcard(ip) else ip

    async def let_clients_go(self, seconds: float) -> None:
        """Give a hosted store's clients a moment to read its last words. Cancelling ends the wait."""
        if self._lease is not None and self.hosting and self._lease.holders == 1:
            assert isinstance(self.store, TCPStore)
            await self.store.wait_until_alone(seconds)

    async def serve_on(self, cards: Sequence[Card], secret: bytes, timeout: float) -> None:
        """If the store is hosted here, keep it up after `close` for these members. Cancelling is harmless."""
        if self._lease is not None and self.hosting and cards and timeout > 0:
            await serve_until_gone(self._lease, cards, secret, timeout)

    def disconnect(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            lease.release()

    def close(self) -> None:
        self._closed = True
        self.disconnect()

    def _is_hosted_here(self) -> bool:
        """Then this rank shares the duty of keeping it up, whichever group it was started for."""
        lease = hosted.get(net.parse_address(self.url)) if self.url else None
        return lease is not None and lease.token == self.token

    def _hold(self, lease: Lease) -> None:
        self.disconnect()
        self._lease, self.key_prefix = lease, lease.store._prefix
        # A group's timeout may be far too short for one round trip on a busy host.
        lease.store.timeout = max(self.timeout, 10.0)
        if self._closed:
            self.disconnect()

    async def _connect(self, seconds: float, wait: bool) -> None:
        assert self.url is not None
        store = await TCPStore.connect(
            *net.parse_address(self.url),
            token=self.token,
            timeout=seconds,
            retry=wait,
            allow_tokenless=self._tokenless,
        )
        self._hold(Lease(store, self.token))

    async def _host_or_connect(self, seconds: float) -> None:
        give_up = time.monotonic() + _UNBINDING_SECONDS
        while True:
            try:
                return await self._host(net.parse_address(self.url or f"{LOOPBACK}:0"))
            except RendezvousError as error:
                # Somebody else's store may answer even where we could not, or may not, serve one.
                with contextlib.suppress(NoStoreError):
                    return await self._connect(min(seconds, _GREETING_SECONDS), wait=False)
                if time.monotonic() > give_up or not isinstance(error, net.AddressInUseError):
                    raise
            await asyncio.sleep(0.01)

    async def _host(self, address: net.Address) -> None:
        if (lease := hosted.get(address)) and lease.token == self.token:
            lease.renew()
        else:
            ip = await listening_host(address.host, self.token)
            store = await TCPStore.serve(ip, address.port, token=self.token)
            address = address._replace(port=store.port)
            lease = hosted[address] = Lease(store, self.token)
        self.url = address.url
        self._hold(lease)


async def listening_host(host: str, token: str) -> str:
    """Where to serve a store that others know by the name `host`. Cancelling abandons the look-up.

    Debian maps a host's own name to loopback, while other hosts look for it at its real address.
    """
    if net.is_ip(host) or "localhost" in host or not (token or net.trusted_network()):
        return host
    return "0.0.0.0" if await net.resolves_to_loopback(host) else host


def _outward_ip(others: Sequence[Card]) -> str:
    for card in others:
        if not net.is_loopback(card.ip):
            family = socket.AF_INET6 if ":" in card.ip else socket.AF_INET
            # Connecting a datagram socket sends nothing, and picks the route.
            with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((card.ip, card.port))
                return str(probe.getsockname()[0])
    for _, interface in socket.if_nameindex():
        with contextlib.suppress(RendezvousError):
            if not net.is_loopback(ip := net.interface_address(interface)):
                return ip
    return LOOPBACK
