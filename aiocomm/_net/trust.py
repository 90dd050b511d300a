"""Who may reach a job: anyone with its token or, if it has none, only the same user."""

from __future__ import annotations

import errno
import os
import socket
import struct
from typing import Any, NamedTuple

from aiocomm._errors import RendezvousError
from aiocomm._net.addresses import is_loopback, packed
from aiocomm._runtime import variables
from aiocomm._runtime.descriptors import with_room

#: For an address of this host with no socket behind it, as when the address was translated.
UNKNOWN = -1

# From sock_diag(7): a request for one socket by its addresses, and the parts of the reply that we use.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_REQUEST = struct.Struct("=IHH8x BB2xI 2s2s16s16sI8s")
_REPLY = struct.Struct("=16x xB2x 48x 12xII")
_ANY_STATE, _ANY_COOKIE, _LISTENING = 0xFFFFFFFF, b"\xff" * 8, 10
_CREDENTIALS = struct.Struct("=iII")
SHARE_A_TOKEN = "with no token, a job admits only its own user. To share one, give all the same AIOCOMM_TOKEN"


class _SocketEnd(NamedTuple):
    ip: bytes
    port: int
    scope: int

    @classmethod
    def at(cls, address: tuple[Any, ...]) -> _SocketEnd:
        return cls(packed(address[0]), address[1], sum(address[3:]))


def peer_user(sock: socket.socket) -> int | None:
    """The id of the user who made the other end of `sock`, or UNKNOWN. None if it is on another host.

    A listener's end has an owner only once it is accepted. OSError means that the other end has closed.
    """
    if sock.family == socket.AF_UNIX:
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(credentials)[1])
    peer = sock.getpeername()
    theirs, ours = _SocketEnd.at(peer), _SocketEnd.at(sock.getsockname())
    here = theirs.ip == ours.ip or is_loopback(peer[0])
    found = with_room(_look_up, theirs, ours, here)
    sock.getpeername()  # Raises after a reset, when the addresses may have passed to another socket.
    if found is None:
        return UNKNOWN if here else None
    user, inode = found
    if not inode:  # The kernel gives a closed socket to root.
        raise ConnectionResetError(errno.ECONNRESET, "the other end has closed")
    return user


def _look_up(theirs: _SocketEnd, ours: _SocketEnd, here: bool) -> tuple[int, int] | None:
    """The user and inode of the TCP socket that is bound to `theirs` and connected to `ours`."""
    try:
        return _ask_netlink(theirs, ours)
    except OSError as error:
        # Only the whole table, which is slow to read, is to be had in a sandbox such as gVisor.
        # A kernel without tcp_diag says ENOENT, as any kernel does of a socket on another host.
        if error.errno == errno.ENOENT and not here:
            return None
        return _search_tables(theirs, ours)


def _ask_netlink(theirs: _SocketEnd, ours: _SocketEnd) -> tuple[int, int] | None:
    family = socket.AF_INET if len(ours.ip) == 4 else socket.AF_INET6
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, family, socket.IPPROTO_TCP, _ANY_STATE),
        *(theirs.port.to_bytes(2), ours.port.to_bytes(2), theirs.ip, ours.ip, theirs.scope, _ANY_COOKIE),
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    kind, code = struct.unpack_from("=4xH10xi", reply)
    if kind != _SOCK_DIAG_BY_FAMILY:
        raise OSError(-code, "sock_diag refused")
    state, user, inode = _REPLY.unpack_from(reply)
    # With no such connection, the kernel offers whatever listens on that port.
    return None if state == _LISTENING else (user, inode)


def _search_tables(theirs: _SocketEnd, ours: _SocketEnd) -> tuple[int, int] | None:
    tables = [("tcp", b""), ("tcp6", bytes(10) + b"\xff\xff")] if len(ours.ip) == 4 else [("tcp6", b"")]
    for name, prefix in tables:
        wanted = [_as_listed(prefix + end.ip, end.port) for end in (theirs, ours)]
        try:
            with open(f"/proc/net/{name}") as table:
                for row in map(str.split, table):
                    if row[1:3] == wanted:
                        return int(row[7]), int(row[9])
        except FileNotFoundError:  # There is no IPv6.
            continue
    return None


def _as_listed(ip: bytes, port: int) -> str:
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", ip)) + f":{port:04X}"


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


def may_expose(token: str | None) -> bool:
    """Whether a store with this token may listen beyond loopback."""
    return trusted_network() or bool(token)


def check_exposure(ip: str, token: str | None) -> None:
    """Refuse to let other hosts reach a store that has no token."""
    if not (may_expose(token) or is_loopback(ip)):
        raise RendezvousError(
            f"a store on {ip} with no token would be open to the whole network: export the same secret "
            "AIOCOMM_TOKEN on every host (draw one with `openssl rand -hex 16`), or set "
            "AIOCOMM_TRUSTED_NETWORK=1 if everyone who can reach this host is trusted"
        )
