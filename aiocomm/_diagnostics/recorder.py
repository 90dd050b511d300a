"""The flight recorder: what a rank has issued lately, kept cheaply enough to be always on.

Whoever drives the engine writes it. The monitor thread reads it, so readers copy before they iterate.
"""

from __future__ import annotations

import asyncio
import enum
import threading
from collections import OrderedDict, deque
from types import CodeType
from typing import TypeAlias

import msgspec

from aiocomm._compat import watch_turns
from aiocomm._runtime.states import Machine

CAPACITY = 2048
#: A tag that has not been used for this many others starts counting from 0 again.
_TAGS = 16384
#: The gaps between the pieces of a transfer are shorter than this many seconds, even on a slow network.
LONG_PAUSE = 0.05
#: Up to this many bytes travel in one piece.
_ONE_PIECE = 1 << 16

Tag: TypeAlias = "str | int | tuple[str | int, ...]"


class State(Machine):
    """An operation's. Cancelled, timeout and failed mark the one that failed first; the rest are aborted."""

    PENDING = enum.auto()
    SUCCEEDED = enum.auto()
    CANCELLED = enum.auto()
    TIMEOUT = enum.auto()
    FAILED = enum.auto()
    ABORTED = enum.auto()


# A receive that has succeeded is cancelled if it gives its message back.
State.allow(PENDING="SUCCEEDED CANCELLED TIMEOUT FAILED ABORTED", SUCCEEDED="CANCELLED")


class Signature(msgspec.Struct, frozen=True):
    """A call as its peers must see it. Matching calls have equal digests."""

    op: str  # the method's name: "allreduce", "send", "recv_object"
    text: str  # "float32[1024, 768], sum"
    digest: int
    dtype: str  # "mixed" for a tree of several, "" for none
    shapes: tuple[tuple[int, ...], ...]  # a tree's first few
    elements_in: int
    elements_out: int
    nbytes: int = 0  # of the arrays or object given


class Entry(msgspec.Struct, gc=False):
    """One operation on this rank.

    `seq` counts from 0 in each generation: untagged collectives together, tagged ones for each
    tag, sends for each destination and receives for each source (any source being one more).
    """

    signature: Signature
    seq: int
    tag: Tag | None
    peer: int | None  # of a send or receive; None for a collective, or while any source will do
    timeout: float
    code: CodeType  # the call site, with `offset` its `f_lasti`: finding the line can wait
    offset: int
    task: str  # the issuing task's coroutine, or ""
    started: float  # time.monotonic()
    ended: float = 0.0
    state: State = State.PENDING
    #: It failed and the group did not, as in a scope or with a refused pickle.
    failed_alone: bool = False
    #: It is an untagged collective on the GPU, and so is launched at the call.
    orders_streams: bool = False
    #: When a message or a tagged collective was found to have been issued by its peers too.
    matched: float = 0.0
    #: Since when a collective's lane has been asleep, with nothing to move.
    paused_since: float = 0.0
    longest_pause: float = 0.0
    #: Seconds spent waiting for peers: in pauses, and once it has ended in all.
    waited: float = 0.0

    def resume(self, now: float) -> None:
        """End a pause. Of a large transfer's short ones, only the longest is taken for a late peer."""
        pause, self.paused_since = now - self.paused_since, 0.0
        if pause >= LONG_PAUSE or self.signature.nbytes <= _ONE_PIECE:
            self.waited += pause
        elif pause > self.longest_pause:
            self.waited += pause - self.longest_pause
        self.longest_pause = max(self.longest_pause, pause)


class Recorder:
    """One rank's record of one generation of one group. Create it on the group's loop."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        watch_turns(self.loop)
        self.thread_id = threading.get_ident()
        #: Where the loop has a thread of its own, the user's thread that last used the group.
        self.caller: int | None = None
        #: Every operation, from the moment it is issued.
        self.recent: deque[Entry] = deque(maxlen=CAPACITY)
        #: Operations that outlived their call, by `id`, oldest first. `recent` may have dropped them.
        #: One whose cancellation or timeout broke the group stays here, for the report.
        self.pending: dict[int, Entry] = {}
        #: How many untagged collectives have been issued.
        self.issued = 0
        #: Peers whose data the transfers under way are waiting for, as of the last sleep.
        self.waiting_for: tuple[int, ...] = ()
        self._tagged: OrderedDict[Tag | None, int] = OrderedDict()
        self._messages: dict[tuple[bool, int | None], int] = {}

    def add_tagged(self, entry: Entry) -> None:
        """Number and record a tagged collective."""
        entry.seq = self._tagged.pop(entry.tag, 0)
        self._tagged[entry.tag] = entry.seq + 1
        if len(self._tagged) > _TAGS:
            self._tagged.popitem(last=False)
        self.recent.append(entry)

    def add_message(self, entry: Entry, peer: int | None, is_send: bool) -> int:
        """Number and record a send or a receive. Gives its number."""
        entry.peer = peer
        entry.seq = seq = self._messages.get(key := (is_send, peer), 0)
        self._messages[key] = seq + 1
        self.recent.append(entry)
        return seq
