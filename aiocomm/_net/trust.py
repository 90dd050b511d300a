"""Who may reach a job: anyone with its token or, if it has none, only the same user."""

from __future__ import annotations

import os
import socket

from aiocomm._errors import RendezvousError
from aiocomm._net.addresses import is_loopback
from aiocomm._net.owners import UNKNOWN, peer_user
from aiocomm._runtime import variables

SHARE_A_TOKEN = "with no token, a job admits only its own user. To share one, give all the same AIOCOMM_TOKEN"


class OtherUserError(PermissionError):
    """The other end of a connection is on this host, and is not known to be this user's."""


class TokenlessSecret(bytes):
    """A group's secret that no token went into. Whoever can read the store has it, so users are checked."""

    def __init__(self, _: bytes) -> None:
        #: Kept so that ranks which drop their privileges still know the sockets that they made before.
        self.user = os.geteuid()


def find_token(token: str | None) -> str:
    """`token`, or AIOCOMM_TOKEN in place of None. Empty means that there is none."""
    if token is None:
        token = os.environ.get("AIOCOMM_TOKEN", "")
    if not isinstance(token, str):
        raise TypeError(f"token must be a string, not {type(token).__name__}")
    # A token read from a file ends in a newline on some hosts and not on others.
    return token.strip()


def trusted_network() -> bool:
    return variables.flag("AIOCOMM_TRUSTED_NETWORK")


def check_user(sock: socket.socket, earlier_user: int | None = None) -> None:
    """Refuse a peer on this host that is another user's. Other OSErrors mean that it has hung up."""
    if not trusted_network() and (user := peer_user(sock)) not in (None, os.geteuid(), earlier_user):
        whose = "a user whom the kernel does not name" if user == UNKNOWN else f"another user (uid {user})"
        raise OtherUserError(f"belongs to {whose}: {SHARE_A_TOKEN}")


def check_exposure(ip: str, token: str | None) -> None:
    """Refuse to let other hosts reach a store that has no token."""
    if not (trusted_network() or token or is_loopback(ip)):
        raise RendezvousError(
            f"a store on {ip} with no token would be open to the whole network: export the same secret "
            "AIOCOMM_TOKEN on every host (draw one with `openssl rand -hex 16`), or set "
            "AIOCOMM_TRUSTED_NETWORK=1 if everyone who can reach this host is trusted"
        )
