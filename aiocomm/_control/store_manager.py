"""A group's store: reaching it, hosting it, replacing it once its host has gone, and staying listed in it."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import logging
import math
import os
import re
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, Self
from urllib.parse import unquote

from aiocomm import _net as net
from aiocomm._control import directory, timeouts
from aiocomm._control.directory import Listing, News
from aiocomm._control.mesh.binding import Binding
from aiocomm._control.mesh.endpoint import Endpoint, visit
from aiocomm._control.messages import StoreAddress
from aiocomm._control.view import PeerInfo
from aiocomm._errors import Error, RendezvousError
from aiocomm._net.tasks import TaskSet, detached, finished, pauses, within
from aiocomm._runtime import monitor
from aiocomm._store import EtcdStore, FileStore, NoStoreError, Store, StoreConnectionError, TCPStore, hosting
from aiocomm._store.base import MonitoredStore, key_prefix
from aiocomm._store.etcd import EtcdLocation
from aiocomm._store.wire import StoreOp

log = logging.getLogger("aiocomm.control")

_NEVER_SET = "aiocomm/never"
#: A wait ends only with a value that has been set since, or in a last look, which is a CHECK.
_NEEDS_NO_HISTORY = frozenset({StoreOp.SET, StoreOp.MULTI_SET, StoreOp.GET, StoreOp.MULTI_GET, StoreOp.WAIT})
#: A group that meets here begins afresh, and a barrier that has lost arrivals cannot open early.
_ALWAYS_USABLE = re.compile(rb"(^|/)aiocomm/|/num_members\Z")


class SharedStore:
    """A store that a process's groups share. A hosted one also serves until its last client has gone."""

    def __init__(self, store: Store, token: str) -> None:
        self.store, self.token, self.holders = store, token, 1
        self._lingering: asyncio.Task[None] | None = None

    def acquire(self) -> SharedStore:
        self.holders += 1
        if self._lingering is not None:
            self._lingering.cancel()
        return self

    def release(self) -> None:
        self.holders -= 1
        if self.holders == 0:
            if isinstance(self.store, TCPStore) and self.store.hosting and self.store.num_clients:
                self._lingering = detached.start(self._linger(self.store))
            else:
                self.close()

    async def _linger(self, store: TCPStore) -> None:
        await store.wait_until_alone()
        self.close()

    def close(self) -> None:
        for address in [address for address, shared in hosted.items() if shared is self]:
            del hosted[address]
        self.store.close_now()


#: The stores that this process serves.
hosted: dict[net.Address, SharedStore] = {}
_inherited: list[SharedStore] = []


def _forget_parents_stores() -> None:
    _inherited.extend(hosted.values())
    hosted.clear()


os.register_at_fork(after_in_child=_forget_parents_stores)


async def serve_until_gone(
    shared: SharedStore, peers: Sequence[PeerInfo], secret: bytes, timeout: float
) -> None:
    """Return soon, but keep the store and the process until each of `peers` has left or died.

    Cancelling keeps only the store.
    """
    waiting = detached.start(_outlast(peers, secret, timeout))
    shared.acquire()
    waiting.add_done_callback(lambda _: shared.release())
    # Ranks mostly leave together, and then no thread is needed.
    if not await finished(waiting, timeouts.LEAVING_TOGETHER):
        # The monitor is a daemon thread, so it takes another to keep the interpreter from exiting.
        done = threading.Event()
        waiting.add_done_callback(lambda _: done.set())
        with contextlib.suppress(RuntimeError):  # It is exiting already.
            threading.Thread(target=done.wait, name="aiocomm-store-host", daemon=False).start()


async def _outlast(peers: Sequence[PeerInfo], secret: bytes, timeout: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with within(timeout):
            for info in peers:  # One at a time takes one socket.
                with contextlib.suppress(OSError):
                    async with visit(info, secret) as member:
                        while await member.receive():
                            pass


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
            return EtcdLocation.parse(init_method).url
        case _ if rest and scheme.lower() != "tcp":
            raise ValueError(f"init_method must begin tcp://, file://, etcd:// or env://, not {scheme!r}")
    return net.parse_address(init_method).url


class StoreManager:
    """One member's way to its group's store. It lives on the monitor thread."""

    def __init__(
        self,
        url: str | None,
        token: str,
        timeout: float,
        *,
        given: Store | None = None,
        tokenless: bool = False,
        one_host: bool = False,
    ) -> None:
        self.url, self.token, self.timeout = url, token, timeout
        #: The caller's own store, for as long as the group still uses it.
        self.given = given
        #: The id of the member that hosts the store, if one does.
        self.host: str | None = None
        #: The address that this member came by, once the store has moved.
        self.first_url: str | None = None
        #: The launcher says that no other host needs to reach the store.
        self.one_host = one_host
        self.key_prefix = b""
        self._record: tuple[str, bytes] | None = None
        self._examined: tuple[Store, bool] | None = None
        self._tokenless = tokenless
        self._shared: SharedStore | None = None
        self._connecting = asyncio.Lock()
        self._closed = False

    @property
    def is_tcp(self) -> bool:
        return self.url is not None and self.url.startswith("tcp://")

    @property
    def hosting(self) -> bool:
        return self._shared in hosted.values()

    @property
    def store(self) -> Store:
        if self._shared is None:
            raise StoreConnectionError(f"the connection to the store at {self.url} is closed")
        return self._shared.store

    def share(self) -> Self:
        """Another manager on the same connection, which can move and close on its own."""
        twin = copy.copy(self)
        twin._shared, twin._connecting = self._shared and self._shared.acquire(), asyncio.Lock()
        twin.host = twin.first_url = None
        return twin

    async def open(self, seconds: float, *, host: bool | None = False, wait: bool = True) -> None:
        """Reach the store. Host it if `host` and none answers; with None, only if its address is ours.

        Cancelling leaves nothing open.
        """
        self.disconnect()
        # Not a clone of a given one, as the group may meet in its job's namespace.
        if self.url is not None and self.url.startswith("etcd://"):
            self._hold(SharedStore(await EtcdStore.connect_url(self.url, timeout=seconds), self.token))
        elif self.given is not None:
            self._hold(SharedStore(await self.given.clone(), self.token))
        elif self.url is not None and self.url.startswith("file://"):
            self._hold(SharedStore(FileStore(unquote(self.url.removeprefix("file://"))), self.token))
        elif self.url is not None and self._join_hosted(net.parse_address(self.url)):
            pass
        elif host is False:
            self._adopt(await self._new_client(seconds, wait))
        else:
            await self._serve_or_connect(seconds, bool(host), wait)

    @contextlib.contextmanager
    def following_address(self, key: str, value: bytes, hosts: bool | None) -> Iterator[None]:
        """Meanwhile, close the store if its address comes to lead to one without this record, or to us."""
        store, following = self.store, TaskSet()
        if (
            isinstance(store, TCPStore)
            and self.given is None
            and (store.hosting or not net.is_ip(store.host))
        ):
            following.start(self._close_once_moved(store, key, value, hosts))
        try:
            yield
        finally:
            following.cancel()

    async def why_unreachable(self) -> str:
        """What may keep other hosts from a store served here, if anything. Cancelling is harmless."""
        return await hosting.why_unreachable(self.store) if self.hosting else ""

    async def connected(self) -> Store:
        """The store, reached again if it has moved. Cancelling leaves nothing open."""
        # Another group of the job may have hosted it anew, with no recovery of this one.
        if self._shared is not None and isinstance(self.store, TCPStore) and not self.store.connected:
            self.disconnect()
        if self._shared is None and not self._closed:
            async with self._connecting:
                if self._shared is None:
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

    def meet(self, address: StoreAddress | None, info: PeerInfo) -> None:
        """Note which member hosts the store that the group has formed through."""
        self.host = None if address is None else address.host
        if self.url is not None and self.hosting:
            host, port = net.parse_address(self.url)
            assert isinstance(self.store, TCPStore)
            # These spellings mean nothing to other hosts, who may be told this address later.
            widened = host == "localhost" and net.is_wildcard(self.store.local_address)
            if net.is_wildcard(host) or (widened and not net.is_loopback(info.ip)):
                self.url = net.Address(info.ip, port).url

    def follow(self, address: StoreAddress | None, peers: Sequence[PeerInfo], endpoint: Endpoint) -> None:
        """Ranks may know one store by different names, so only a new host means a new store."""
        if address is None or address.url is None or address.host in (None, self.host):
            return
        if not (self.hosting and address.url == self.url):
            self.disconnect()
        self.first_url = self.first_url or self.url
        self.url, self.host, self.given = address.url, address.host, None
        host, port = net.parse_address(address.url)
        for info in peers:
            # Of the addresses that its host offers, the first need not be the one that works from here.
            route = endpoint.known_route(info) if (info.id, info.ip) == (address.host, host) else None
            if route is not None and route.port == info.port:
                self.url = net.Address(route.host, port).url

    async def take_over(self, info: PeerInfo, binding: Binding) -> None:
        """Host a new store, at the old address if that can be had. Cancelling leaves nothing open."""
        assert self.url is not None
        old, self.first_url = net.parse_address(self.url), self.first_url or self.url
        self.disconnect()
        # Loopback, as of a proxy, would be of no use to members on other hosts.
        hidden = (old.host == "localhost" or net.is_loopback(old.host)) and not net.is_loopback(info.ip)
        if (hidden and net.may_expose(self.token)) or not await self._host(old):
            # A firewall that calls for a port range may not pass the old port to this host.
            ports = [0] if net.port_range() else [old.port, 0]
            for port in ports:
                if self._join_hosted(net.Address(info.ip, port)):
                    break
                with contextlib.suppress(*[net.AddressInUseError] if port else []):
                    store = await TCPStore.serve(binding.ip, port, token=self.token)
                    self._adopt(store, binding.addresses(store.port)[0])
                    break
        self.given, self.host = None, info.id
        log.info("the store at %s is gone; this process now hosts one at %s", old, self.url)

    async def let_clients_go(self, seconds: float) -> None:
        """Give a hosted store's clients a moment to read its last words. Cancelling ends the wait."""
        if self._shared is not None and self.hosting and self._shared.holders == 1:
            assert isinstance(self.store, TCPStore)
            await self.store.wait_until_alone(seconds)

    async def serve_on(self, peers: Sequence[PeerInfo], secret: bytes, timeout: float) -> None:
        """If the store is hosted here, keep it up after `close` for these members. Cancelling is harmless."""
        if self._shared is not None and self.hosting and peers and timeout > 0:
            await serve_until_gone(self._shared, peers, secret, timeout)

    def disconnect(self) -> None:
        shared, self._shared = self._shared, None
        if shared is not None:
            shared.release()

    def close(self) -> None:
        self._closed = True
        self.disconnect()

    def _join_hosted(self, address: net.Address) -> bool:
        """If this process serves it, this rank shares that duty, whichever group it was started for."""
        if (shared := hosted.get(address)) is None or shared.token != self.token:
            return False
        self.url = address.url
        self._hold(shared.acquire())
        return True

    def _hold(self, shared: SharedStore) -> None:
        self.disconnect()
        self._shared, self.key_prefix = shared, key_prefix(shared.store)
        # A group's timeout may be far too short for one round trip on a busy host.
        shared.store.timeout = max(self.timeout, 10.0)
        if self._closed:
            self.disconnect()

    async def _new_client(self, seconds: float, wait: bool) -> TCPStore:
        assert self.url is not None
        return await TCPStore.connect(
            *net.parse_address(self.url),
            token=self.token,
            timeout=seconds,
            retry=wait,
            allow_tokenless=self._tokenless,
        )

    async def _serve_or_connect(self, seconds: float, designated: bool, wait: bool) -> None:
        address = net.parse_address(self.url or f"{net.LOOPBACK}:0")
        store = await hosting.serve_or_connect(
            address,
            self.token,
            seconds,
            designated=designated,
            one_host=self.one_host,
            retry=wait,
            allow_tokenless=self._tokenless,
        )
        self._adopt(store)

    def _adopt(self, store: TCPStore, address: net.Address | None = None) -> None:
        """`address` is the one that others know it by, if that is not the store's own."""
        shared = SharedStore(store, self.token)
        if store.authenticated:
            self._tokenless = False  # Or whoever answers a reconnection could do without the token.
        if store.hosting:
            address = address or net.Address(store.host, store.port)
            hosted[address], self.url = shared, address.url
        self._hold(shared)

    async def _host(self, address: net.Address) -> bool:
        """Whether the store could be served at `address`, which must be one of this host's."""
        if self._join_hosted(address):
            return True
        for pause in timeouts.PORT_RELEASE:  # A process that has just died may still hold its port.
            await asyncio.sleep(pause)
            if not any(map(net.is_own, ips := await net.look_up(address.host))):
                break
            with contextlib.suppress(RendezvousError):
                self._adopt(await hosting.serve_at(address, self.token, one_host=self.one_host, ips=ips))
                return True
            if self._join_hosted(address):
                return True
        return False

    async def _close_once_moved(self, store: TCPStore, key: str, value: bytes, hosts: bool | None) -> None:
        for pause in pauses(*timeouts.ADDRESS_CHECKS):
            await asyncio.sleep(pause)
            ips = await net.look_up(store.host)
            ours = any(map(net.is_own, ips))
            if not ips or (ours if store.hosting else store.remote_address in ips):
                continue
            with contextlib.suppress(Error, OSError):
                if ours and hosts is not False:
                    break
                async with await self._new_client(timeouts.RANK_PROBE, False) as other:
                    if not await other.check([key]) or await other.get(key) != value:
                        break
        if self._shared is not None and self._shared.holders == 1:
            log.info("%s now leads elsewhere, so joining starts over", store.url)
            self._shared.close()


class Registrar:
    """Keeping a group findable: its listing in the store, and a store to hold that listing.

    A group works without any of this, so nothing here raises.
    """

    def __init__(
        self, stores: StoreManager, folder: str, endpoint: Endpoint, listing: Callable[[], Listing]
    ) -> None:
        self._stores, self._folder, self._info, self._listing = stores, folder, endpoint.info, listing
        self._binding = endpoint.binding
        self._tasks = TaskSet()
        self._relisting: asyncio.Task[None] | None = None
        self._closed = False

    def publish(self) -> asyncio.Task[None]:
        return self._run(self._publish(self._stores))

    def keep(self, living: Sequence[PeerInfo]) -> asyncio.Task[None]:
        """Publish, hosting a new store if the old one is gone or its host is not among `living`."""
        return self._run(self._keep(living))

    def post(self, news: News) -> None:
        async def post() -> None:
            await directory.post(await self._stores.connected(), news)

        self._run(post())

    def mark_closed(self, config_id: str) -> None:
        """From another host, a group that has ended looks like one that is out of reach."""

        async def mark() -> None:
            await (await self._stores.connected()).set(directory.closed_key(self._folder), config_id)

        self._run(mark())

    def sign_out(self, generation: int, expected: int) -> None:
        """Count this member as gone. The last of `expected` removes the listing."""
        earlier = list(self._tasks)

        async def sign_out() -> None:
            if earlier:
                await asyncio.wait(earlier)  # One of them may be about to list the group.
            await directory.sign_out(await self._stores.connected(), self._folder, generation, expected)

        self._run(sign_out())

    def close(self) -> list[asyncio.Task[None]]:
        """Gives the tasks that are still under way."""
        self._closed = True
        if self._relisting is not None:
            self._relisting.cancel()
        return list(self._tasks)

    def _run(self, step: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def run() -> None:
            try:
                await step
            except (Error, OSError) as error:
                log.info("group %r goes on without its store: %s", self._listing().name, error)

        return self._tasks.start(run())

    async def _publish(self, stores: StoreManager) -> None:
        await directory.publish(await stores.connected(), self._folder, self._listing())

    async def _keep(self, living: Sequence[PeerInfo]) -> None:
        stores = self._stores
        if stores.hosting:
            stores.host = self._info.id
        if not stores.is_tcp:
            return await self._publish(stores)
        if not await self._publish_in_place(living) and not self._closed:
            await stores.take_over(self._info, self._binding)
            await self._publish(stores)
        if self._relisting is not None:
            self._relisting.cancel()
        if stores.first_url not in (None, stores.url) and not self._closed:
            self._relisting = self._tasks.start(self._stay_listed_at_first_address())

    async def _publish_in_place(self, living: Sequence[PeerInfo]) -> bool:
        stores = self._stores
        if stores.host is None or any(info.id == stores.host for info in living):
            for _ in ("on the old connection", "on a new one"):
                with contextlib.suppress(StoreConnectionError):
                    await self._publish(stores)
                    return True
                stores.disconnect()
        return False

    async def _stay_listed_at_first_address(self) -> None:
        """A restarted script knows no other. Its port was held, as by a stopped rank or another group."""
        stores = self._stores
        first = StoreManager(stores.first_url, stores.token, stores.timeout, one_host=stores.one_host)
        with contextlib.closing(first):
            for pause in pauses(0.02, 0.5):
                try:
                    await first.open(math.inf, host=None, wait=False)
                    await self._publish(first)
                    await first.store.wait([_NEVER_SET], math.inf)
                except (NoStoreError, net.AuthenticationError):
                    return
                except (Error, OSError) as error:
                    log.debug("no store at %s to list the group in: %s", first.url, error)
                await asyncio.sleep(pause)


class GroupStore(MonitoredStore):
    """`pg.store`: the group's store wherever it is now, for any loop. Closing the group closes it."""

    def __init__(self, stores: StoreManager) -> None:
        super().__init__(stores.timeout, stores.key_prefix)
        self._stores, self._token = stores, stores.token

    @property
    def url(self) -> str | None:  # type: ignore[override]
        return self._stores.url

    @property
    def host(self) -> str:
        """Of a TCP store."""
        return self._address().host

    @property
    def port(self) -> int:
        """Of a TCP store."""
        return self._address().port

    async def clone(self) -> Self:
        """A handle that can be closed on its own, and lasts as long as the group."""
        return self._twin()

    def close_now(self) -> None:
        super().close_now()
        monitor.call(self._end_calls)

    def _address(self) -> net.Address:
        if self.url is None or not self._stores.is_tcp:
            raise AttributeError(f"{self!r} is not a TCP store: see its url")
        return net.parse_address(self.url)

    async def _execute(self, op: StoreOp, fields: list[bytes], number: int, timeout: float) -> Any:
        async def execute(store: Store) -> Any:
            if op not in _NEEDS_NO_HISTORY and await self._stores.is_replacement(store):
                await self._refuse_if_lost(store, op, fields, timeout)
            return await store._execute(op, fields, number, timeout)

        return await self._forward(execute)

    async def _refuse_if_lost(self, store: Store, op: StoreOp, fields: list[bytes], timeout: float) -> None:
        """An absent key may have had a value in the old store. Only `set` can have made one that is here."""
        lost = "the group's store was lost with its host, and a new one has replaced it"
        remedy = "To keep data through failures, serve the store outside the ranks, or use file:// or etcd://"
        if op in (StoreOp.NUM_KEYS, StoreOp.LIST_KEYS):
            raise RendezvousError(f"{lost}, so its keys cannot be counted or listed. {remedy}")
        keys = [
            key for key in (fields if op == StoreOp.CHECK else fields[:1]) if not _ALWAYS_USABLE.search(key)
        ]
        if keys and await store._execute(StoreOp.CHECK, keys, 0, timeout):
            raise RendezvousError(
                f"{lost}, so what {self._names(keys)} held is unknown: set() starts a key afresh. {remedy}"
            )

    async def _barrier(self, key: bytes, size: int, timeout: float) -> None:
        await self._forward(lambda store: store._barrier(key, size, timeout))

    def _barrier_counter(self, key: bytes) -> bytes:
        return self._stores.store._barrier_counter(key)

    async def _forward(self, use: Callable[[Store], Awaitable[Any]]) -> Any:
        async def call() -> Any:
            with self._while_open():
                return await use(await self._stores.connected())

        return await monitor.run(call())
