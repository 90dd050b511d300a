"""What keeps a group on one host from going on twice.

There a refused connection proves death, but not that the dead rank never voted. So a leader posts each
of its ballots to every member before it acts on it, and then reads what was posted to itself. Of two
leaders, at least one sees the other's, even if it was stopped until the other had gone on and finished.

A ballot travels in a connection of its own to a Unix socket, where it waits without the owner's help.
"""

from __future__ import annotations

import contextlib
import hmac
import socket
from collections.abc import Iterable

from aiocomm import _net as net
from aiocomm._control import messages
from aiocomm._control.agreement import Ballot
from aiocomm._control.endpoint import check_user
from aiocomm._control.messages import Announcement
from aiocomm._control.roster import Card
from aiocomm._control.tasks import log
from aiocomm._errors import RendezvousError

_MAC_SIZE = 32
_READ_SIZE = 1 << 16
_ATTEMPTS = 3


def _address(card: Card) -> str:
    return f"\0aiocomm/{card.id}/ballots"


class BallotBox:
    def __init__(self, card: Card, secret: bytes) -> None:
        self._card, self._secret = card, secret
        self._latest: dict[int, Ballot] = {}
        self._listener = net.new_socket(socket.AF_UNIX)
        self._listener.bind(_address(card))
        self._listener.listen(socket.SOMAXCONN)

    def close(self) -> None:
        self._listener.close()

    def exchange(self, members: Iterable[Card], generation: int, ballot: Ballot) -> Ballot | None:
        """Post `ballot`, and give all that is known in `generation`; or None, to be tried again."""
        body = messages.encode(Announcement(self._card, generation, ballot))
        try:
            for card in members:
                self._post(card, self._mac(card, body) + body)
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

    def _mac(self, addressee: Card, body: bytes) -> bytes:
        return hmac.digest(self._secret, b"ballot" + addressee.id.encode() + body, "sha256")

    def _post(self, card: Card, data: bytes) -> None:
        for _ in range(_ATTEMPTS):
            with net.new_socket(socket.AF_UNIX) as sock, contextlib.suppress(BrokenPipeError):
                with contextlib.suppress(ConnectionRefusedError, net.OtherUserError):  # It is gone.
                    sock.connect(_address(card))
                    check_user(sock, self._secret)
                    sock.sendall(data, socket.MSG_NOSIGNAL)
                return
        raise BrokenPipeError(f"{card.id} keeps hanging up")

    def _take(self, sock: socket.socket) -> None:
        """Hanging up on a sender that is still writing makes it post again, so nothing is waited for."""
        sock.shutdown(socket.SHUT_RD)
        data = b"".join(iter(lambda: sock.recv(_READ_SIZE), b""))
        if hmac.compare_digest(data[:_MAC_SIZE], self._mac(self._card, data[_MAC_SIZE:])):
            for body in messages.split(bytearray(data[_MAC_SIZE:])):
                if isinstance(posted := messages.decode(body), Announcement):
                    known = self._latest.get(posted.generation, Ballot())
                    self._latest[posted.generation] = known.merge(posted.ballot)
