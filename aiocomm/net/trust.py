"""Who may reach a store: anyone with its token or, if it has none, this host alone."""

from __future__ import annotations

import os

from aiocomm.errors import RendezvousError
from aiocomm.net.addresses import is_loopback
from aiocomm.runtime import variables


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


def check_exposure(ip: str, token: str | None) -> None:
    """Refuse to let other hosts reach a store that has no token."""
    if not (trusted_network() or token or is_loopback(ip)):
        raise RendezvousError(
            f"a store on {ip} with no token would be open to the whole network: export the same secret "
            "AIOCOMM_TOKEN on every host (draw one with `openssl rand -hex 16`), or set "
            "AIOCOMM_TRUSTED_NETWORK=1 if everyone who can reach this host is trusted"
        )
