"""Joining a group that is already running: asking a few of its members until one accepts."""

from __future__ import annotations

import asyncio
import contextlib
import math

from aiocomm import _net as net
from aiocomm._control import directory, timeouts
from aiocomm._control.agent import Agent
from aiocomm._control.bootstrap.rendezvous import JoinOptions, listening_ip, loopback_only, other_user
from aiocomm._control.directory import Listing, News, wrong_token
from aiocomm._control.mesh import endpoint
from aiocomm._control.mesh.endpoint import ControlStream, GoneError, Hello, Purpose
from aiocomm._control.messages import JoinAccepted, JoinRequest
from aiocomm._control.store_manager import StoreManager
from aiocomm._control.view import Configuration, Newcomer, PeerInfo
from aiocomm._errors import CommTimeoutError, RendezvousError
from aiocomm._net.tasks import TaskSet, finished, within
from aiocomm._store import StoreConnectionError

#: Asking this many outlasts a member or two dying.
_CONTACTS = 3


class Admission:
    """With `replacement`, the group's end is an error. Otherwise another may yet take its name."""

    def __init__(self, options: JoinOptions, stores: StoreManager, *, replacement: bool) -> None:
        self._options, self._stores, self._replacement = options, stores, replacement
        self._loop = asyncio.get_running_loop()
        self._accepted: asyncio.Future[Configuration] = self._loop.create_future()
        self._agent: Agent | None = None
        self._listing: Listing | None = None
        self._requests = TaskSet()
        #: For each member being tried, until when it counts as a contact.
        self._trying: dict[str, float] = {}
        self._gone: set[str] = set()

    async def run(self) -> Agent:
        """The store manager must be open. Cancelling withdraws the request."""
        following = asyncio.ensure_future(self._follow_listing())
        try:
            async with within(self._options.remaining):
                await self._ask_until_accepted(following)
            following.cancel()
            config, agent = self._accepted.result(), self._agent
            assert agent is not None and self._listing is not None
            agent.install(self._listing.group_id, config, self._options.recorder)
            await agent.reopen()
            return agent
        except BaseException as error:
            if self._agent is not None:
                await asyncio.shield(self._agent.close(0))
            if isinstance(error, TimeoutError):
                raise self._timed_out() from None
            raise
        finally:
            following.cancel()
            self._requests.cancel()

    async def _ask_until_accepted(self, following: asyncio.Task[None]) -> None:
        alive_at = self._loop.time()
        while not await finished(self._accepted, timeouts.LISTING_REFRESH):
            if following.done():
                following.result()
            self._find_contacts()
            if self._listing is None or any(info.id not in self._gone for info in self._listing.config.peers):
                alive_at = self._loop.time()
            elif self._replacement and self._loop.time() - alive_at > timeouts.GROUP_ENDED:
                if self._agent is not None and (worker := self._agent.info.worker):
                    await directory.post(
                        self._stores.store, News("turned_away", self._options.name, (worker,))
                    )
                raise RendezvousError(f"group {self._options.name!r} has ended: all its ranks are gone")

    async def _follow_listing(self) -> None:
        while True:
            try:
                listing = await directory.read_listing(self._stores.store, self._options.folder, math.inf)
            except StoreConnectionError:
                if not self._stores.is_tcp:
                    raise
                # A survivor may host it again at the same address.
                self._stores.given = None
                await self._stores.open(math.inf)
                continue
            if self._listing is None or listing.group_id != self._listing.group_id:
                self._start_agent(listing)
            self._listing = listing
            self._find_contacts()
            await asyncio.sleep(
                timeouts.LISTING_REFRESH if len(self._trying) < _CONTACTS else 10 * timeouts.LISTING_REFRESH
            )

    def _start_agent(self, listing: Listing) -> None:
        options, stores = self._options, self._stores
        if listing.fingerprint != directory.fingerprint_of(directory.secret_of(stores.token, listing.salt)):
            raise wrong_token(options.name)
        host = endpoint.this_host()
        elsewhere = [info for info in listing.config.peers if info.host != host]
        ip = listening_ip(stores, elsewhere)
        if elsewhere and any(map(net.is_loopback, [ip, *(info.ip for info in elsewhere)])):
            raise loopback_only(options.name)
        self._requests.cancel()
        if self._agent is not None:
            self._agent.close(0)
        self._agent = Agent(options.name, options.folder, stores, listing.salt, ip, top_level=True)

    def _find_contacts(self) -> None:
        if self._listing is None or self._agent is None:
            return
        now = self._loop.time()
        wanted = _CONTACTS - sum(until > now for until in self._trying.values())
        for info in self._listing.config.peers:
            if (
                wanted > 0
                and info.id not in (*self._trying, self._agent.info.id)
                and info.id not in self._gone
            ):
                wanted -= 1
                self._trying[info.id] = now + timeouts.CONTACT
                self._requests.start(self._ask(self._agent, self._listing, info))

    async def _ask(self, agent: Agent, listing: Listing, info: PeerInfo) -> None:
        try:
            with contextlib.suppress(OSError, RendezvousError):
                try:
                    sock = await agent.endpoint.dial(info, Hello(Purpose.JOIN))
                except GoneError:
                    self._gone.add(info.id)
                    self._loop.call_soon(self._find_contacts)
                    raise
                except net.OtherUserError:
                    self._refuse(other_user(self._options.name))
                    raise
                self._trying[info.id] = math.inf
                with ControlStream(sock) as contact:
                    try:
                        listing.check_version()
                    except RendezvousError as error:
                        return self._refuse(error)
                    # Without a witness, a death just after its admission could not be proved.
                    await agent.witnesses.add_now(info)
                    contact.send(JoinRequest(Newcomer(agent.info, self._options.rank)))
                    while message := await contact.receive():
                        if isinstance(message, JoinAccepted) and not self._accepted.done():
                            self._accepted.set_result(message.config)
        finally:
            del self._trying[info.id]

    def _refuse(self, error: RendezvousError) -> None:
        if not self._accepted.done():
            self._accepted.set_exception(error)

    def _timed_out(self) -> CommTimeoutError:
        waited = f"waited {self._stores.timeout:g} s to be let into group {self._options.name!r}"
        if any(math.isinf(until) for until in self._trying.values()):
            return CommTimeoutError(f"{waited}, whose ranks did not call admit() or recover().")
        return CommTimeoutError(
            f"{waited}, but no such group is running at {self._stores.url or 'its store'}."
        )
