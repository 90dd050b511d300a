"""Joining a group that is already running: asking a few of its members until one accepts."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
from collections.abc import Sequence

from aiocomm import _net as net
from aiocomm._control import directory, timeouts
from aiocomm._control.agent import Agent
from aiocomm._control.bootstrap import negotiation
from aiocomm._control.bootstrap.rendezvous import JoinOptions, other_user
from aiocomm._control.directory import Listing, News, wrong_token
from aiocomm._control.mesh import binding, endpoint
from aiocomm._control.mesh.binding import Exposure
from aiocomm._control.mesh.endpoint import ControlStream, GoneError, Hello, Purpose
from aiocomm._control.messages import CallBack, CallBackResult, JoinAccepted, JoinRequest
from aiocomm._control.recovery.agreement import FULL_MESH
from aiocomm._control.store_manager import StoreManager
from aiocomm._control.view import Configuration, Newcomer, PeerInfo
from aiocomm._diagnostics import printable
from aiocomm._errors import CommTimeoutError, RendezvousError
from aiocomm._net.tasks import TaskSet, finished, within
from aiocomm._runtime.shielding import shielded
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
        #: For each member whose latest call failed: its addresses, and what came of them.
        self._failures: dict[str, str] = {}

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
                await shielded(self._agent.close(0))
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
            if not self._all_failed():
                alive_at = self._loop.time()
            elif self._loop.time() - alive_at > timeouts.GROUP_ENDED:
                await self._explain_silence(self._loop.time() - alive_at)

    def _all_failed(self) -> bool:
        return self._listing is not None and all(
            info.id in self._failures for info in self._listing.config.peers
        )

    async def _explain_silence(self, seconds: float) -> None:
        """No member can be reached. Raise, unless it is worth waiting for another group of this name."""
        assert self._listing is not None
        config, name, store = self._listing.config, self._options.name, self._stores.store
        # A refusal proves an end only on this host.
        ended = config.on_one_host and binding.may_be_here(config.peers[0], binding.this_host())
        with contextlib.suppress(StoreConnectionError):
            key = directory.closed_key(self._options.folder)
            ended = ended or (await store.check([key]) and await store.get(key) == config.id.encode())
        if not self._replacement and (ended or seconds < timeouts.REACH):
            return
        if self._replacement and self._agent is not None and (worker := self._agent.info.worker):
            await directory.post(store, News("turned_away", name, (worker,)))
        if ended:
            raise RendezvousError(f"group {name!r} has ended: all its ranks are gone")
        raise RendezvousError(f"group {name!r} has ended, or is out of reach: {self._unreached()}")

    def _unreached(self) -> str:
        assert self._listing is not None
        peers = enumerate(self._listing.config.peers)
        failures = [(rank, self._failures[info.id]) for rank, info in peers if info.id in self._failures]
        tried = "; ".join(f"rank {rank} at {failure}" for rank, failure in failures[:_CONTACTS])
        return f"this process cannot reach {printable(tried, 2000)}. {negotiation.remedy(self._stores)}"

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
                await self._start_agent(listing)
            self._listing = listing
            self._find_contacts()
            await asyncio.sleep(
                timeouts.LISTING_REFRESH if len(self._trying) < _CONTACTS else 10 * timeouts.LISTING_REFRESH
            )

    async def _start_agent(self, listing: Listing) -> None:
        """With an address that the members can reach, or the group would break as it let this one in."""
        options, stores, peers = self._options, self._stores, listing.config.peers
        if listing.fingerprint != directory.fingerprint_of(directory.secret_of(stores.token, listing.salt)):
            raise wrong_token(options.name)
        await listing.check_version()
        self._listing = None
        self._requests.cancel()
        host = binding.this_host()
        akin = [info for info in peers if binding.may_be_here(info, host)]
        label = next((info.host for info in akin if endpoint.is_here(info)), None)
        if label is None and listing.config.on_one_host and net.is_loopback(peers[0].ip):
            if not akin:
                raise RendezvousError(
                    f"group {options.name!r} is on another host, and its ranks listen on loopback only: "
                    "start them with AIOCOMM_SOCKET_IFNAME set to an interface that this host can reach"
                )
            label = peers[0].host
        afar = [info for info in peers if info.host != label]
        # If the members had to widen, their links with this process may need the same.
        exposure = Exposure.PEER_ROUTE if afar else Exposure.STORE_ROUTE
        exposures = [] if any(info.alternates for info in afar) else [exposure]
        for exposure in [*exposures, Exposure.EVERY_INTERFACE]:
            if self._agent is not None:
                await shielded(self._agent.close(0))
            place = await negotiation.choose_binding(stores, label or host, exposure, afar, options.remaining)
            if label is None:
                # A member may be on a clone of this host. Hosts that can talk have different addresses.
                place = dataclasses.replace(
                    place, host=binding.clone_label(place.advertised or place.offered[0])
                )
            self._agent = Agent(options.name, options.folder, stores, listing.salt, place, top_level=True)
            if not (problem := await self._be_called_back(self._agent, listing, afar)):
                return
        raise RendezvousError(
            f"this process cannot join group {options.name!r}: {printable(problem, 2000)}. "
            f"{negotiation.remedy(stores)}"
        )

    async def _be_called_back(self, agent: Agent, listing: Listing, afar: Sequence[PeerInfo]) -> str:
        """Why a member on another host cannot reach `agent`, if one says so."""
        answered = self._loop.create_future()
        #: The members that have answered. The others may be dead, and are waited for only briefly.
        alive: list[PeerInfo] = []

        async def ask(info: PeerInfo) -> str:
            with contextlib.suppress(OSError):
                sock = await agent.endpoint.dial(info, Hello(Purpose.VISIT), timeout=timeouts.REACH)
                with ControlStream(sock) as member:
                    alive.append(info)
                    if not answered.done():
                        answered.set_result(None)
                    member.send(CallBack(agent.info))
                    while message := await member.receive():
                        if isinstance(message, CallBackResult):
                            rank = listing.config.rank_of(info)
                            return message.problem and f"rank {rank} cannot reach it at {message.problem}"
            return ""

        one_on_each_host = list({info.host: info for info in afar}.values())
        callers = afar if len(afar) <= FULL_MESH else one_on_each_host[:FULL_MESH]
        asking = {info: asyncio.ensure_future(ask(info)) for info in callers}
        everyone = asyncio.gather(*asking.values(), return_exceptions=True)
        try:
            await asyncio.wait(
                [answered, everyone], timeout=timeouts.REACH, return_when=asyncio.FIRST_COMPLETED
            )
            await finished(everyone, timeouts.CONTACT)
            if alive:
                await asyncio.wait([asking[info] for info in alive], timeout=2 * timeouts.REACH)
            return next(filter(None, (task.result() for task in asking.values() if task.done())), "")
        finally:
            for task in asking.values():
                task.cancel()

    def _find_contacts(self) -> None:
        if self._listing is None or self._agent is None:
            return
        now = self._loop.time()
        wanted = _CONTACTS - sum(until > now for until in self._trying.values())
        for info in sorted(self._listing.config.peers, key=lambda info: info.id in self._failures):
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
                    sock = await agent.endpoint.dial(info, Hello(Purpose.JOIN), timeout=timeouts.REACH)
                except net.OtherUserError:
                    self._refuse(other_user(self._options.name))
                    raise
                except OSError as error:
                    self._failures[info.id] = str(error)
                    if isinstance(error, GoneError):
                        self._gone.add(info.id)
                        self._loop.call_soon(self._find_contacts)
                    raise
                self._failures.pop(info.id, None)
                self._trying[info.id] = math.inf
                with ControlStream(sock) as contact:
                    if listing.trusted_network != net.trusted_network():
                        problem = f"group {listing.name!r} and this process disagree on trusting the network"
                        return self._refuse(RendezvousError(f"{problem}: {directory.SAME_TRUST}"))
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
        if self._listing is not None and not self._listing.config.on_one_host and self._all_failed():
            return CommTimeoutError(f"{waited}, which has ended or is out of reach: {self._unreached()}")
        return CommTimeoutError(
            f"{waited}, but no such group is running at {self._stores.url or 'its store'}."
        )
