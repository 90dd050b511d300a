"""What a recovery can know of ranks that do not answer: who is dead, what it voted for, who is cut off."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import socket
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from aiocomm import _net as net
from aiocomm._control import messages, timeouts
from aiocomm._control.mesh.endpoint import ControlLink, Endpoint, GoneError, Hello, Purpose, check_user
from aiocomm._control.mesh.links import neighbours
from aiocomm._control.messages import Announcement, Ballot, Goodbye, Message
from aiocomm._control.recovery.agreement import counterparts
from aiocomm._control.view import Configuration, PeerInfo
from aiocomm._errors import RendezvousError
from aiocomm._net.tasks import TaskSet

log = logging.getLogger("aiocomm.control")

_MAC_SIZE = 32
_READ_SIZE = 1 << 16
_ATTEMPTS = 3


class Probes:
    """Tries to connect to each peer until it is reached, and then calls `on_reached`."""

    def __init__(
        self, endpoint: Endpoint, peers: Mapping[int, PeerInfo], on_reached: Callable[[], None]
    ) -> None:
        self.unreached = dict(peers)
        self._endpoint, self._on_reached = endpoint, on_reached
        self._tasks = TaskSet()
        if peers:
            self._tasks.start(self._keep_trying())

    def close(self) -> None:
        self._tasks.cancel()

    async def _keep_trying(self) -> None:
        while self.unreached:
            for peer, info in self.unreached.items():
                self._tasks.start(self._try(peer, info))
            await asyncio.sleep(timeouts.LINK_PROBE_PERIOD)

    async def _try(self, peer: int, info: PeerInfo) -> None:
        listening = await self._endpoint.is_listening(info, timeouts.LINK_PROBE)
        if listening and self.unreached.pop(peer, None) is not None:
            self._on_reached()


@dataclass
class _History:
    """A member's latest ballot in each generation from `since` on."""

    info: PeerInfo
    since: int
    ballots: dict[int, Ballot] = field(default_factory=dict)
    proved: bool = False


class Witnesses:
    """Proof of death in a group on several hosts.

    A refused connection proves nothing: a firewall sends the same, and so does the host of a rank that went
    on without us and has since finished. So each member dials some others, its witnesses, and tells them
    each ballot before it casts it. Only its kernel closes such a connection in good order, once it has died
    or left, and the witness then knows all that it ever voted for.

    A witness never writes, because a process that ends with unread data resets its connection instead.
    The connections outlast generations, so that no death falls between two.
    """

    def __init__(self, endpoint: Endpoint, on_proof: Callable[[], None]) -> None:
        self._endpoint, self._on_proof = endpoint, on_proof
        self._latest = Announcement(endpoint.info, 0, Ballot())
        self._members: set[str] = set()
        self._dialling: dict[str, asyncio.Task[None]] = {}
        self._telling: dict[str, ControlLink] = {}
        self._hearing: dict[ControlLink, _History | None] = {}
        self._ended: dict[str, _History] = {}
        self._tasks = TaskSet()

    def install(self, config: Configuration, rank: int) -> None:
        hosts = [info.host for info in config.peers]
        ranks = () if config.on_one_host else counterparts(hosts, rank) | neighbours(rank, len(hosts))
        wanted = {config.peers[peer].id: config.peers[peer] for peer in ranks}
        before, self._members = self._members, {info.id for info in config.peers}
        self._latest = Announcement(self._endpoint.info, config.generation, Ballot())
        self._ended = {name: each for name, each in self._ended.items() if name in self._members}
        for link, history in list(self._hearing.items()):
            if history and history.info.id in before and history.info.id not in self._members:
                self._stop_hearing(link)
            elif history:
                history.ballots = {g: each for g, each in history.ballots.items() if g >= config.generation}
        for name in self._dialling.keys() - wanted.keys():
            self._dialling.pop(name).cancel()
        for name in self._telling.keys() - wanted.keys():
            self._withdraw(name)
        for info in wanted.values():
            self._add(info)

    async def add_now(self, info: PeerInfo) -> None:
        """Make `info` a witness until the next generation, if it can be reached."""
        self._add(info)
        if dialling := self._dialling.get(info.id):
            await asyncio.wait([dialling])

    async def dialled(self) -> None:
        """Wait for the dials under way. Cancelling leaves them alone."""
        if self._dialling:
            await asyncio.wait(list(self._dialling.values()), timeout=timeouts.WITNESS_DIAL)

    def announce(self, ballot: Ballot) -> None:
        self._latest = Announcement(self._endpoint.info, self._latest.generation, ballot)
        data = messages.encode(self._latest)
        for name in list(self._telling):
            self._tell(name, data)

    def accept(self, sock: socket.socket) -> None:
        self._hearing[ControlLink(sock, self._heard, self._heard_end)] = None

    def saw_end(self, info: PeerInfo) -> bool:
        """Whether its connection has closed in good order, which is all but proof."""
        return info.id in self._ended

    def last_ballot(self, info: PeerInfo, generation: int) -> Ballot | None:
        """None unless it is proved gone, and all its ballots in `generation` are known."""
        history = self._ended.get(info.id)
        if history is None or not history.proved or history.since > generation:
            return None
        return history.ballots.get(generation, Ballot())

    def close(self) -> list[asyncio.Future[None]]:
        """Prove this member gone, so it must never vote again. Gives the futures of the links' closing."""
        self._tasks.cancel()
        links = [*self._telling.values(), *self._hearing]
        self._telling.clear()
        self._hearing.clear()
        for link in links:
            link.close()
        return [link.closed for link in links]

    def _add(self, info: PeerInfo) -> None:
        if info.id not in self._telling and info.id not in self._dialling:
            self._dialling[info.id] = self._tasks.start(self._dial(info))

    async def _dial(self, info: PeerInfo) -> None:
        with contextlib.suppress(OSError, RendezvousError):
            sock = await self._endpoint.dial(info, Hello(Purpose.WITNESS))
            self._telling[info.id] = ControlLink(sock, lambda *_: None, lambda _: self._redial(info))
            self._tell(info.id, messages.encode(self._latest))
        del self._dialling[info.id]

    def _redial(self, info: PeerInfo) -> None:
        del self._telling[info.id]
        self._add(info)

    def _tell(self, name: str, data: bytes) -> None:
        # What the kernel does not take now would be lost with this process, but its close would not.
        if self._telling[name].has_room(len(data)):
            self._telling[name].write(data)
        else:
            self._withdraw(name)

    def _withdraw(self, name: str) -> None:
        link = self._telling.pop(name)
        link.send(Goodbye(None))
        link.close()

    def _heard(self, link: ControlLink, message: Message) -> None:
        if not isinstance(message, Announcement):
            return self._stop_hearing(link)
        history = self._hearing[link] = self._hearing[link] or _History(message.info, message.generation)
        history.ballots[message.generation] = message.ballot

    def _stop_hearing(self, link: ControlLink) -> None:
        del self._hearing[link]
        link.close()

    def _heard_end(self, link: ControlLink) -> None:
        if (history := self._hearing.pop(link)) and link.ending == "closed" and not link.cut_short:
            self._ended[history.info.id] = history
            self._tasks.start(self._confirm(history))

    async def _confirm(self, history: _History) -> None:
        """A proxy closes connections in good order too, but then something still answers for the member."""
        try:
            if await self._endpoint.is_listening(history.info, timeouts.DEATH_PROBE):
                (await self._endpoint.dial(history.info, Hello(Purpose.VISIT))).close()
                self._ended.pop(history.info.id, None)
                return
        except GoneError:
            pass
        except (OSError, RendezvousError):
            return
        history.proved = True
        self._on_proof()


def _address(info: PeerInfo) -> str:
    return f"\0aiocomm/{info.id}/ballots"


class BallotBox:
    """What keeps a group on one host from going on twice.

    There a refused connection proves death, but not that the dead rank never voted. So a leader posts each
    of its ballots to every member before it acts on it, and then reads what was posted to itself. Of two
    leaders, at least one sees the other's, even if it was stopped until the other had gone on and finished.

    A ballot travels in a connection of its own to a Unix socket, where it waits without the owner's help.
    """

    def __init__(self, info: PeerInfo, secret: bytes) -> None:
        self._info, self._secret = info, secret
        self._latest: dict[int, Ballot] = {}
        self._listener = net.new_socket(socket.AF_UNIX)
        self._listener.bind(_address(info))
        self._listener.listen(socket.SOMAXCONN)

    def close(self) -> None:
        self._listener.close()

    def exchange(self, members: Iterable[PeerInfo], generation: int, ballot: Ballot) -> Ballot | None:
        """Post `ballot`, and give all that is known in `generation`; or None, to be tried again."""
        body = messages.encode(Announcement(self._info, generation, ballot))
        try:
            for info in members:
                self._post(info, self._mac(info, body) + body)
        except (OSError, RendezvousError) as error:
            log.debug("cannot post a ballot: %s", error)
            return None
        return self.collect(generation)

    def collect(self, generation: int) -> Ballot | None:
        """Empty the box, and forget the generations before this one."""
        try:
            while True:
                with net.with_room(self._listener.accept)[0] as sock, contextlib.suppress(net.OtherUserError):
                    check_user(sock, self._secret)
                    self._take(sock)
        except BlockingIOError:
            self._latest = {g: ballot for g, ballot in self._latest.items() if g >= generation}
            return self._latest.get(generation, Ballot())
        except (OSError, RendezvousError) as error:
            log.debug("cannot collect ballots: %s", error)
            return None

    def _mac(self, addressee: PeerInfo, body: bytes) -> bytes:
        return hmac.digest(self._secret, b"ballot" + addressee.id.encode() + body, "sha256")

    def _post(self, info: PeerInfo, data: bytes) -> None:
        for _ in range(_ATTEMPTS):
            with net.new_socket(socket.AF_UNIX) as sock, contextlib.suppress(BrokenPipeError):
                with contextlib.suppress(ConnectionRefusedError, net.OtherUserError):  # It is gone.
                    sock.connect(_address(info))
                    check_user(sock, self._secret)
                    sock.sendall(data, socket.MSG_NOSIGNAL)
                return
        raise BrokenPipeError(f"{info.id} keeps hanging up")

    def _take(self, sock: socket.socket) -> None:
        """Hanging up on a sender that is still writing makes it post again, so nothing is waited for."""
        sock.shutdown(socket.SHUT_RD)
        data = b"".join(iter(lambda: sock.recv(_READ_SIZE), b""))
        if hmac.compare_digest(data[:_MAC_SIZE], self._mac(self._info, data[_MAC_SIZE:])):
            for body in net.split_frames(bytearray(data[_MAC_SIZE:])):
                if isinstance(posted := messages.decode(body), Announcement):
                    known = self._latest.get(posted.generation, Ballot())
                    self._latest[posted.generation] = known.merge(posted.ballot)
