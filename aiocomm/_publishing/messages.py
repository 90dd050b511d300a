"""What a publisher and its subscribers say to each other. `channel.GREETING` has the protocol's version."""

from __future__ import annotations

from typing import Literal, TypeAlias

import msgspec

from aiocomm._runtime import zstd

#: The publisher's id as a source of chunks.
ORIGIN = ""
#: How often a subscriber that is fetching says how far it has got.
REPORT_SECONDS = 0.05
LONGEST_MESSAGE = 1 << 30


class Chunk(msgspec.Struct, array_like=True, gc=False):
    """A range of a part's bytes: the unit that is checked, relayed and compared with the version before."""

    offset: int
    nbytes: int
    #: The size of the elements that a delta compares.
    width: Literal[1, 2, 4, 8]
    digest: bytes


class Part(msgspec.Struct, array_like=True, gc=False):
    """One encoded object. Its offsets run through the host blob, which starts with `head`, then the GPU's."""

    head: bytes
    host_bytes: int
    device_bytes: int
    chunks: list[Chunk]


def pack_parts(parts: list[Part]) -> bytes:
    return zstd.Compressor(level=1).compress(msgspec.msgpack.encode(parts))


def unpack_parts(packed: bytes) -> list[Part]:
    return msgspec.msgpack.decode(zstd.decompress(packed, LONGEST_MESSAGE), type=list[Part])


class _Tagged(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


# From a subscriber to the publisher. `request` numbers its calls for a version.


class Subscribe(_Tagged):
    name: str
    id: str
    host: str
    #: Where it serves other subscribers, if it can.
    relay: tuple[str, int] | None
    #: The id of the publisher that its version came from, and that version.
    publisher: str
    version: int | None


class Unsubscribe(_Tagged):
    """From either end, as it closes."""


class Want(_Tagged):
    request: int
    after: int
    #: The version that deltas could start from.
    base: int | None


class FetchProgress(_Tagged):
    """Also the heartbeat, with a `request` of 0."""

    request: int
    #: The version's bytes that it has, counting from the start.
    position: int = 0
    #: Grows whenever anything arrives.
    received: int = 0
    complete: bool = False


class SourceFailed(_Tagged):
    request: int
    source: str
    unreachable: bool


class Withdraw(_Tagged):
    request: int
    #: Whether it cannot take this version, and whether its arrays now hold parts of two.
    refused: bool
    torn: bool


class Received(_Tagged):
    version: int


# From the publisher to a subscriber


class Subscribed(_Tagged):
    publisher: str
    heartbeat: float
    newest: int | None


class Announce(_Tagged):
    newest: int | None


class Manifest(_Tagged):
    """Answers a `Want`. A version that is streamed has several."""

    request: int
    version: int
    #: Whether the parts are dicts to merge, and not one object.
    pairs: bool
    parts: bytes
    last: bool


class UseSource(_Tagged):
    request: int
    source: str
    address: tuple[str, int] | None


class Retract(_Tagged):
    """The version can no longer be had."""

    request: int


# Between a subscriber and its source


class Fetch(_Tagged):
    version: int
    #: Each chunk's index, and the digest of what a delta could start from, if anything.
    chunks: list[tuple[int, bytes]]


class ChunkBytes(_Tagged):
    """The next chunk's bytes follow."""


class ChunkDeltas(_Tagged):
    """For each of the next few chunks, the deltas to apply in turn."""

    deltas: list[list[bytes]]


class Unavailable(_Tagged):
    pass


Message: TypeAlias = (
    Subscribe
    | Unsubscribe
    | Want
    | FetchProgress
    | SourceFailed
    | Withdraw
    | Received
    | Subscribed
    | Announce
    | Manifest
    | UseSource
    | Retract
    | Fetch
    | ChunkBytes
    | ChunkDeltas
    | Unavailable
)
