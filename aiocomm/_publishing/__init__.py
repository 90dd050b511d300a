"""Weight sync: a publisher's versions of an object reach subscribers that come and go.

    publisher, subscriber     the public classes, on the caller's thread (endpoint)
    origin, fetcher           their other halves, which run on a thread of their own (background)
    snapshots, replica        the bytes that each end holds, as chunks of arrays (extents, staging)
    deltas                    a chunk's digest, and its difference from the version before
    routing                   who fetches from whom, with no I/O
    messages, channel         the protocol, and the sealed connections that carry it

Each subscriber has a connection to the publisher, which tells it what a version consists of and where to
fetch it. The chunks come over a second connection, from the publisher or from another subscriber. Each is
checked against the publisher's digest, so nothing depends on a relay or on an old copy being right.
"""

from aiocomm._publishing.publisher import Publisher
from aiocomm._publishing.subscriber import Subscriber

__all__ = ["Publisher", "Subscriber"]
