"""From the arguments of `init_process_group`, and the environment, to a member of a group."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import operator
import socket
import time
from collections.abc import Awaitable
from typing import TypeVar

from aiocomm import _net as net
from aiocomm._control import directory
from aiocomm._control.agent import Agent
from aiocomm._control.bootstrap import environment
from aiocomm._control.bootstrap.admission import Admission
from aiocomm._control.bootstrap.rendezvous import JoinOptions, Rendezvous
from aiocomm._control.client import Member, start_member
from aiocomm._control.store_manager import StoreManager, normal_url
from aiocomm._diagnostics import Recorder
from aiocomm._errors import CommTimeoutError, RendezvousError
from aiocomm._net.tasks import within
from aiocomm._runtime import variables
from aiocomm._runtime.shielding import shielded
from aiocomm._store import Store, etcd
from aiocomm._store.base import proved_token

T = TypeVar("T")

LONGEST_NAME = 256
#: A round's entries must fit in one value of the store.
LARGEST_GROUP = 32768
_DESCRIPTORS_TO_START = 12

_entered: set[tuple[str | None, str]] = set()


async def join(
    init_method: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    store: Store | None = None,
    name: str = "default",
    timeout: float = 600.0,
    token: str | None = None,
    join: bool | None = None,
) -> Member:
    """Become a member of a group. Cancelling leaves nothing open, and the name free."""
    url = None if init_method is None else normal_url(init_method)
    rank, world_size = _whole("rank", rank, 0), _whole("world_size", world_size, 1)
    _check(url, store, name)
    _make_room()
    deadline = time.monotonic() + timeout
    found = None
    if url in (None, "env://") and store is None and not _stays_alone(world_size):
        found = await _from_launcher(environment.detect(world_size), timeout)
    if found is not None:
        url = net.Address(found.host, found.port).url
    elif store is not None or url == "env://":
        url = None if store is None else store.url
    launcher = None if found is None else found.launcher
    served = found is not None and found.launcher_serves
    supervised = served and launcher == "aiocomm" and rank is None and world_size is None
    folder = directory.folder(found.job if found else "", name)
    findable = url is not None or store is not None
    # The variable stays set, but it speaks only of the group that was running when this process began.
    told = join is None and variables.flag("AIOCOMM_JOIN") and findable and (url, folder) not in _entered
    replacement, join = told and variables.text("AIOCOMM_RUN_ID") is not None, told or bool(join)
    # Only the group that is the launcher's whole job numbers the launcher's output.
    whole_job = rank is None and world_size is None and (supervised or told or not join)
    if rank is None or world_size is None:
        place: environment.Position | None = found
        if place is None and world_size != 1:
            place = await _from_launcher(environment.locate(), timeout)
        if place is not None and place.doubt and world_size is None and not join:
            raise RendezvousError(place.doubt)
        rank, world_size = _fill_in(rank, world_size, place or environment.position())
    if url is not None and url.startswith("etcd://"):
        url = await _from_launcher(_with_namespace(url, world_size), timeout)
    if (rank, world_size, join) == (None, None, False) and (found is not None or not findable):
        world_size, url = 1, None
    if not findable and (join or world_size != 1):
        raise ValueError(
            "nothing says where the ranks meet: pass init_method or store, or start them with a launcher"
        )
    if not join:
        _check_position(rank, world_size)
    hosts = False if served or join or rank else (rank == 0 or None)
    rank_0_hosts = bool(rank) and not served and store is None and (url or "").startswith("tcp://")
    if found is not None and found.hosts is not None and not join:
        hosts, rank_0_hosts = found.hosts, False
    options = JoinOptions(
        name, folder, rank, world_size, deadline, Recorder(), hosts, supervised, rank_0_hosts
    )
    one_host = world_size == 1 or environment.on_one_host()
    secret = _find_token(token, store, found)

    async def start_agent() -> Agent:
        stores = StoreManager(
            url, secret, timeout, given=store, tokenless=served and launcher != "aiocomm", one_host=one_host
        )
        try:
            await _open(stores, options)
            if replacement:
                agent = await _replace(options, stores)
            elif join:
                agent = await Admission(options, stores, replacement=False).run()
            else:
                agent = await Rendezvous(options, stores).run()
            stores.remember(directory.salt_key(folder), agent.salt, found_here=not join)
            if whole_job and agent.info.worker:
                await _update_launcher(agent)
            return agent
        except BaseException:
            stores.close()
            await asyncio.sleep(0)
            raise

    member = await start_member(start_agent)
    if told:
        _entered.add((url, folder))
    return member


async def _update_launcher(agent: Agent) -> None:
    try:
        await agent.update_launcher()
    except asyncio.CancelledError:
        await shielded(agent.close(0))
        raise


def _find_token(token: str | None, store: Store | None, found: environment.Environment | None) -> str:
    """A given store's token counts, or the store that replaces it would be open to all."""
    if token is None:
        token = (proved_token(store) if store is not None else found and found.token) or None
    return net.find_token(token)


def _make_room() -> None:
    """libuv aborts the process, instead of raising, if it cannot open the descriptors for a loop."""
    with contextlib.ExitStack() as trial:
        for _ in range(_DESCRIPTORS_TO_START):
            trial.enter_context(net.new_socket(socket.AF_UNIX))


def _check_position(rank: int | None, world_size: int | None) -> None:
    if world_size is None:
        raise ValueError("world_size is missing: pass it, or start the ranks with a launcher")
    if rank is not None and rank >= world_size:
        raise ValueError(
            f"rank is {rank} but world_size is {world_size}: ranks run from 0 to {world_size - 1}"
        )


def _stays_alone(world_size: int | None) -> bool:
    """A group of one inside a larger job must not meet the other ranks' groups of one."""
    return world_size == 1 and (position := environment.position()) is not None and position.world_size != 1


def _whole(what: str, value: int | None, lowest: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    if not lowest <= (value := operator.index(value)) < LARGEST_GROUP + lowest:
        raise ValueError(f"{what} must be from {lowest} to {LARGEST_GROUP + lowest - 1}, not {value}")
    return value


def _check(url: str | None, store: Store | None, name: str) -> None:
    if store is not None and not isinstance(store, Store):
        raise TypeError(f"store must be an aiocomm Store, not {type(store).__name__}")
    if store is not None and url is not None:
        raise ValueError("give init_method or store, not both")
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if len(name.encode()) > LONGEST_NAME:
        raise ValueError(f"name must be at most {LONGEST_NAME} bytes long")


async def _from_launcher(answer: Awaitable[T], timeout: float) -> T:
    try:
        async with within(timeout):
            return await answer
    except TimeoutError:
        raise CommTimeoutError(f"waited {timeout:g} s for every rank to call init_process_group") from None


async def _with_namespace(url: str, world_size: int | None) -> str:
    """Jobs share an etcd, so a URL with no path gets one from the launcher's job."""
    location = etcd.EtcdLocation.parse(url)
    if location.namespace is not None:
        return url
    place = await environment.locate()
    # A group of another size than the launcher's may have members from other jobs.
    ours = place is not None and place.world_size in (None, world_size)
    job = (await environment.job_id(place.launcher)).strip("/") if place and ours else ""
    namespace = etcd.DEFAULT_NAMESPACE + (job and f"/jobs/{job.replace('/', '-')}")
    return dataclasses.replace(location, namespace=namespace).url


def _fill_in(
    rank: int | None, world_size: int | None, position: environment.Position | None
) -> tuple[int | None, int | None]:
    """A launcher's rank means nothing in a group of another size."""
    if position is None or world_size not in (None, position.world_size):
        return rank, world_size
    return position.rank if rank is None else rank, position.world_size


async def _open(stores: StoreManager, options: JoinOptions) -> None:
    try:
        await stores.open(options.remaining, host=options.hosts)
    except CommTimeoutError as error:
        if not options.rank_0_hosts:
            raise
        message = f"joining group {options.name!r} waited for rank 0, which hosts its store: {error}"
        raise type(error)(message, ranks=[0]) from None


async def _replace(options: JoinOptions, stores: StoreManager) -> Agent:
    """The rank that this process replaces may have died before the group was formed."""
    founder = options.world_size is not None and not variables.flag("AIOCOMM_LATE_HOST")
    if founder and not await directory.is_listed(stores.store, options.folder):
        rendezvous = Rendezvous(dataclasses.replace(options, supervised=False), stores)
        meeting = asyncio.ensure_future(rendezvous.run())
        listed = asyncio.ensure_future(directory.read_listing(stores.store, options.folder, math.inf))
        try:
            await asyncio.wait([meeting, listed], return_when=asyncio.FIRST_COMPLETED)
            agent = rendezvous.agent
            if (
                meeting.done()
                or listed.exception()
                or (agent and listed.result().config.rank_of(agent.info) is not None)
            ):
                return await meeting
        finally:
            meeting.cancel()
            listed.cancel()
            await asyncio.gather(meeting, listed, return_exceptions=True)
    return await Admission(options, stores, replacement=True).run()
