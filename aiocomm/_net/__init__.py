"""Addresses, sockets and proof of a shared secret, for the store and the group's links."""

from aiocomm._net.addresses import (
    Address,
    bare_host,
    is_ip,
    is_loopback,
    is_wildcard,
    parse_address,
    resolve,
    resolves_to_loopback,
)
from aiocomm._net.challenge import (
    ANSWER_SIZE,
    CHALLENGE_SIZE,
    CONFIRMATION_SIZE,
    AuthenticationError,
    Challenger,
    Responder,
)
from aiocomm._net.descriptors import descriptor_limit, make_room, raise_descriptor_limit, with_room
from aiocomm._net.interfaces import chosen_interface_address, interface_address
from aiocomm._net.readers import Readers
from aiocomm._net.sockets import (
    AddressInUseError,
    AddressNotLocalError,
    dial,
    expect_bulk,
    listen,
    new_socket,
    ready,
    tune,
)
from aiocomm._net.trust import (
    SHARE_A_TOKEN,
    OtherUserError,
    TokenlessSecret,
    check_exposure,
    check_user,
    find_token,
    trusted_network,
)
from aiocomm._net.watchdog import Watchdog

__all__ = [
    "ANSWER_SIZE",
    "CHALLENGE_SIZE",
    "CONFIRMATION_SIZE",
    "SHARE_A_TOKEN",
    "Address",
    "AddressInUseError",
    "AddressNotLocalError",
    "AuthenticationError",
    "Challenger",
    "OtherUserError",
    "Readers",
    "Responder",
    "TokenlessSecret",
    "Watchdog",
    "bare_host",
    "check_exposure",
    "check_user",
    "chosen_interface_address",
    "descriptor_limit",
    "dial",
    "expect_bulk",
    "find_token",
    "interface_address",
    "is_ip",
    "is_loopback",
    "is_wildcard",
    "listen",
    "make_room",
    "new_socket",
    "parse_address",
    "raise_descriptor_limit",
    "ready",
    "resolve",
    "resolves_to_loopback",
    "trusted_network",
    "tune",
    "with_room",
]
