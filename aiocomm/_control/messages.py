"""What monitors say to each other: typed MessagePack, each message behind its length. No I/O."""

from __future__ import annotations

from typing import Literal, TypeAlias

import msgspec

from aiocomm import _net as net
from aiocomm._control.timeouts import LINK_GRACE
from aiocomm._control.view import Configuration, Newcomer, PeerInfo
from aiocomm._diagnostics import Report, Snapshot
from aiocomm._diagnostics.cause import Cause

#: Ranks that differ in this refuse to form a group.
PROTOCOL_VERSION = 4


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class StoreAddress(msgspec.Struct, frozen=True):
    url: str | None
    #: The id of the member that hosts the store, if one does.
    host: str | None


class PeerStatus(msgspec.Struct, frozen=True):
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


class FailureNotice(_Message, frozen=True):
    cause: Cause


class PeerStatuses(_Message, frozen=True):
    statuses: tuple[PeerStatus, ...]


class Goodbye(_Message, frozen=True):
    """The last word on a link. No count means that the sender has moved to another generation."""

    collectives_done: int | None


class SnapshotRequest(_Message, frozen=True):
    """Asks every rank for a snapshot. `attempt` is None unless it is for a failure's report."""

    origin: int
    serial: int
    attempt: int | None
    history: int


class SnapshotReply(_Message, frozen=True):
    origin: int
    serial: int
    rank: int
    snapshot: Snapshot


class ReportNotice(_Message, frozen=True):
    report: Report


class Delay(_Message, frozen=True):
    """The network is slow: wait this much longer for the answers to a request."""

    seconds: float


class Announcement(_Message, frozen=True):
    """A ballot that its sender is about to cast."""

    info: PeerInfo
    generation: int
    ballot: Ballot


class GatherValues(_Message, frozen=True):
    """A subtree's values on their way up, or everyone's on their way down."""

    topic: bytes
    values: list[bytes]


class GatherProbe(_Message, frozen=True):
    serial: int
    #: Asks whether the peer is inside this exchange.
    topic: bytes


class GatherProbeReply(_Message, frozen=True):
    serial: int
    yes: bool


class JoinRequest(_Message, frozen=True):
    newcomer: Newcomer


class CallBack(_Message, frozen=True):
    """Asks a member whether it can reach a process that would like to join."""

    info: PeerInfo


class CallBackResult(_Message, frozen=True):
    #: Empty if it can.
    problem: str


class MemberState(_Message, frozen=True):
    """What a member tells every visitor first."""

    state: Literal["joining", "healthy", "broken"]


class Inspect(_Message, frozen=True):
    history: int


class Inspection(_Message, frozen=True):
    generation: int
    cause: Cause | None
    snapshot: Snapshot


class WorkerExited(_Message, frozen=True):
    """The launcher's word that a worker has ended."""

    worker: str
    detail: str


class JoinAccepted(_Message, frozen=True):
    config: Configuration


# The votes of the agreement on a next generation.


class Ready(msgspec.Struct, frozen=True):
    """A rank's call to recover, and how many more seconds it will wait for the others."""

    progress: int
    min_size: int
    patience: float
    patience_for_blamed: float
    blamed: frozenset[int] = frozenset()
    #: The peers that it has yet to connect to.
    unreached: frozenset[int] = frozenset()
    patience_for_links: float = LINK_GRACE

    def after(self, seconds: float) -> Ready:
        return msgspec.structs.replace(
            self,
            patience=self.patience - seconds,
            patience_for_blamed=self.patience_for_blamed - seconds,
            patience_for_links=self.patience_for_links - seconds,
        )


class Propose(msgspec.Struct, frozen=True, tag=True):
    view: int
    config: Configuration


class Ballot(msgspec.Struct, frozen=True):
    view: int = 0
    accepted: Propose | None = None

    def merge(self, other: Ballot) -> Ballot:
        proposals = filter(None, (self.accepted, other.accepted))
        return Ballot(max(self.view, other.view), max(proposals, key=lambda each: each.view, default=None))


class Status(msgspec.Struct, frozen=True, tag=True):
    """A follower's promise to ignore earlier views, with all that it knows."""

    view: int
    ready: Ready | None
    accepted: Propose | None
    gone: frozenset[int]
    newcomers: tuple[Newcomer, ...]


class Poll(msgspec.Struct, frozen=True, tag=True):
    view: int
    #: How many ranks and newcomers there are, if only `min_size` stands in the way.
    short_at: int | None = None


class Dismiss(msgspec.Struct, frozen=True, tag=True):
    """Tells a rank whose grace has run out to leave, unless it has become ready since."""


class Commit(msgspec.Struct, frozen=True, tag=True):
    config: Configuration


class Refusal(msgspec.Struct, frozen=True, tag=True):
    """This side cannot go on: `ready` are too few against `silent`."""

    ready: tuple[int, ...]
    silent: tuple[int, ...]


class Relay(msgspec.Struct, frozen=True, tag=True):
    """A vote on its way around a broken link."""

    source: int
    target: int
    vote: Status | Poll | Dismiss | Propose | Commit | Refusal


Vote: TypeAlias = Status | Poll | Dismiss | Propose | Commit | Refusal | Relay

Message: TypeAlias = (
    Linked
    | Release
    | FailureNotice
    | PeerStatuses
    | Goodbye
    | SnapshotRequest
    | SnapshotReply
    | ReportNotice
    | Delay
    | Announcement
    | GatherValues
    | GatherProbe
    | GatherProbeReply
    | CallBack
    | CallBackResult
    | JoinRequest
    | JoinAccepted
    | MemberState
    | Inspect
    | Inspection
    | WorkerExited
    | Vote
)

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: msgspec.Struct) -> bytes:
    return net.frame(msgspec.msgpack.encode(message))


def decode(body: bytes | bytearray) -> Message:
    try:
        return _decoder.decode(body)
    except (ValueError, RecursionError) as error:
        raise net.ProtocolError(f"a malformed message: {error}") from None
