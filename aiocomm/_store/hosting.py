"""Deciding whether this process serves a job's store or connects to it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time

from aiocomm import _net as net
from aiocomm._errors import RendezvousError
from aiocomm._net.tasks import finished
from aiocomm._store.base import DEFAULT_TIMEOUT, NoStoreError, Store
from aiocomm._store.tcp import StoreTimeoutError, TCPStore, serve_on

#: For a store that may already be at the address to answer.
_ANSWER_SECONDS = 2.0
#: A port may stay bound for this long after its store has stopped answering.
_PORT_RELEASE_SECONDS = 0.3


async def serve_at(
    address: net.Address, token: str, *, one_host: bool = False, ips: list[str] | None = None
) -> TCPStore:
    """Serve the store that others know by `address`, as `listen_at` does. Cancelling leaves nothing open."""
    listener = await net.listen_at(address, token, one_host=one_host, ips=ips)
    return serve_on(listener, address.host, token, DEFAULT_TIMEOUT, TCPStore)


async def serve_or_connect(
    address: net.Address,
    token: str,
    timeout: float,
    *,
    designated: bool,
    one_host: bool = False,
    retry: bool = True,
    allow_tokenless: bool = False,
) -> TCPStore:
    """Use the store that answers at `address`, or else serve it, or else wait for it.

    The `designated` host serves it whatever the address, and any other only if the address is its own.
    Cancelling leaves nothing open.
    """
    connect = functools.partial(TCPStore.connect, *address, token=token, allow_tokenless=allow_tokenless)
    brief, ips = min(timeout, _ANSWER_SECONDS), await net.look_up(address.host)

    def falls_to_us(ips: list[str]) -> bool:
        return any(map(net.is_own, ips)) or (designated and bool(ips or net.may_expose(token)))

    if not falls_to_us(ips):
        connecting = asyncio.ensure_future(connect(timeout=timeout, retry=retry))
        try:
            while not await finished(connecting, net.LOOK_UP_PERIOD):
                if falls_to_us(ips := await net.look_up(address.host)) and not connecting.done():
                    break
            else:
                return connecting.result()
        except StoreTimeoutError as error:
            hint = (
                "To serve it here before the name resolves, set AIOCOMM_TOKEN on every host"
                if designated
                else "If no host has that address, as with a virtual IP, give the store's host rank 0"
            )
            raise StoreTimeoutError(f"{error}. {hint}") from None
        except asyncio.CancelledError:
            if connecting.done() and not connecting.exception():
                connecting.result().close_now()
            raise
        finally:
            connecting.cancel()
    if ips and address.port and not any(map(net.is_own, ips)):
        try:
            return await connect(timeout=brief, retry=False)
        except net.AuthenticationError:
            if net.is_ip(address.host):  # A name may still give an address that another job has taken.
                raise
        except (RendezvousError, OSError):
            pass
    give_up = time.monotonic() + _PORT_RELEASE_SECONDS
    while True:
        try:
            return await serve_at(address, token, one_host=one_host, ips=ips)
        except RendezvousError as error:
            # Somebody else's store may answer even where we could not, or may not, serve one.
            if address.port and any(map(net.is_own, ips)):
                with contextlib.suppress(NoStoreError):
                    return await connect(timeout=brief, retry=False)
            if time.monotonic() > give_up or not isinstance(error, net.AddressInUseError):
                raise
        await asyncio.sleep(0.01)


async def address_from_here(store: TCPStore) -> net.Address:
    """A virtual IP or a published port may not lead back to its own host. Cancelling is harmless."""
    if store.hosting and not any(map(net.is_own, await net.look_up(store.host))):
        return net.Address(next(iter(net.own_addresses()), net.LOOPBACK), store.port)
    return net.Address(store.host, store.port)


async def why_unreachable(store: Store) -> str:
    """A sentence on what may keep other hosts from a store served here, if any. Cancelling is harmless."""
    if not (isinstance(store, TCPStore) and store.hosting):
        return ""
    if net.is_loopback(store.local_address):
        return (
            f" The store listens on {store.local_address} only: if there are other hosts, give this one the "
            "address that they use, and every host the same AIOCOMM_TOKEN."
        )
    if any(map(net.is_own, ips := await net.look_up(store.host))):
        return ""
    meaning = "is not an address of this host" if ips else "does not resolve"
    alias = f" ({', '.join(ips)})" if ips and not net.is_ip(store.host) else ""
    return (
        f" The store listens on every interface, since {store.host}{alias} {meaning}: check that it "
        f"leads to this host, which has {', '.join(net.own_addresses()) or 'loopback only'}."
    )
