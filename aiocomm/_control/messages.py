"""What monitors say to each other: typed MessagePack, each message behind its length. No I/O."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Literal, TypeAlias

import msgspec

from aiocomm._control.agreement import Ballot, Commit, Dismiss, Poll, Propose, Refusal, Relay, Status
from aiocomm._control.roster import Card, Lineup, Newcomer
from aiocomm._diagnostics import Report, Snapshot
from aiocomm._diagnostics.cause import Cause

#: Ranks that differ in this refuse to form a group.
PROTOCOL_VERSION = 2
LARGEST_MESSAGE = 16 << 20

_LENGTH = struct.Struct("<I")


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class StoreAddress(msgspec.Struct, frozen=True):
    url: str | None
    #: The card of the member that hosts the store, if one does.
    host: str | None


class Fate(msgspec.Struct, frozen=True):
    """Why a rank seems to be no longer there. It proves nothing to a recovery."""

    rank: int
    kind: Literal["died", "left", "unreachable"]
    detail: str = ""
    collectives_done: int = 0


class Linked(_Message, frozen=True):
    """The sender and all below it in the tree have their control links."""

    store: StoreAddress | None


class Release(_Message, frozen=True):
    """Every rank has its control links."""

    store: StoreAddress | None


class Notice(_Message, frozen=True):
    cause: Cause


class Fates(_Message, frozen=True):
    fates: tuple[Fate, ...]


class Goodbye(_Message, frozen=True):
    """The last word on a link. No count means that the sender has moved to another generation."""

    collectives_done: int | None


class Summons(_Message, frozen=True):
    """Asks every rank for a snapshot. `attempt` is None unless it is for a failure's report."""

    origin: int
    serial: int
    attempt: int | None
    history: int


class Testimony(_Message, frozen=True):
    origin: int
    serial: int
    rank: int
    snapshot: Snapshot


class Verdict(_Message, frozen=True):
    report: Report


class Delay(_Message, frozen=True):
    """The network is slow: wait this much longer for the answers to a summons."""

    seconds: float


class Announcement(_Message, frozen=True):
    """A ballot that its sender is about to cast."""

    card: Card
    generation: int
    ballot: Ballot


class Share(_Message, frozen=True):
    """A subtree's values on their way up, or everyone's on their way down."""

    topic: bytes
    values: list[bytes]


class Question(_Message, frozen=True):
    serial: int
    #: Asks whether the peer is inside this exchange.
    topic: bytes


class Reply(_Message, frozen=True):
    serial: int
    yes: bool


class Knock(_Message, frozen=True):
    newcomer: Newcomer


class Presence(_Message, frozen=True):
    """What a member tells every visitor first."""

    state: Literal["joining", "healthy", "broken"]


class Inspect(_Message, frozen=True):
    history: int


class Inspection(_Message, frozen=True):
    generation: int
    cause: Cause | None
    snapshot: Snapshot


class Obituary(_Message, frozen=True):
    """The launcher's word that a worker has ended."""

    worker: str
    detail: str


class Welcome(_Message, frozen=True):
    lineup: Lineup


Message: TypeAlias = (
    Linked
    | Release
    | Notice
    | Fates
    | Goodbye
    | Summons
    | Testimony
    | Verdict
    | Delay
    | Announcement
    | Share
    | Question
    | Reply
    | Knock
    | Welcome
    | Presence
    | Inspect
    | Inspection
    | Obituary
    | Status
    | Poll
    | Dismiss
    | Propose
    | Commit
    | Refusal
    | Relay
)

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class ProtocolError(ValueError):
    """The bytes are not a message of ours."""


def encode(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


def split(buffer: bytearray) -> Iterator[bytearray]:
    """Take the bodies of whole messages off the front of `buffer`."""
    while len(buffer) >= _LENGTH.size:
        (length,) = _LENGTH.unpack_from(buffer)
        if length > LARGEST_MESSAGE:
            raise ProtocolError(f"a message of {length} bytes is over the limit of {LARGEST_MESSAGE}")
        end = _LENGTH.size + length
        if len(buffer) < end:
            return
        body = buffer[_LENGTH.size : end]
        del buffer[:end]
        yield body


def decode(body: bytes | bytearray) -> Message:
    try:
        return _decoder.decode(body)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"a malformed message: {error}") from None
