"""Messages over NCCL, between GPUs that cannot map each other's memory.

Ranks issue messages in any order, but a GPU need not run one stream past a waiting kernel of another.
So the two ends agree on the host before each launch, at a moment when nothing can be ahead of it on
either GPU, and a rank has one message in flight at a time.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import defaultdict

import _cuda
from aiocomm.backends.cuda import transfers
from aiocomm.backends.cuda.link import CommGroup
from aiocomm.backends.cuda.nccl import NcclLink, connect
from aiocomm.backends.cuda.stager import Stager
from aiocomm.backends.cuda.transfers import Transfer

#: A launch carries this many buckets, since each costs three round trips between the hosts.
_BUCKETS = 4


class Pairs:
    """One rank's communicators for messages: one for each peer, which both directions share."""

    def __init__(self) -> None:
        #: Held from before a message's launch until its kernel has ended.
        self.turn = threading.Lock()
        self._connecting: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        self._communicators: dict[int, _cuda.NcclCommunicator] = {}

    def communicator(self, group: CommGroup) -> _cuda.NcclCommunicator:
        peer = group.members[1 - group.rank]
        with group.holding(self._connecting[peer]):
            if peer not in self._communicators:
                self._communicators[peer] = connect(group.in_rank_order())
            return self._communicators[peer]


class MessageLink(NcclLink):
    def __init__(self, group: CommGroup, stager: Stager, pairs: Pairs) -> None:
        super().__init__(group, stager, pairs.communicator(group))
        self._turn = pairs.turn
        self._lower = group.members[group.rank] == min(group.members)
        self._connected = False

    def carry(self, transfer: Transfer) -> None:
        stager = self.stager
        if not self._connected:  # which blocks, and so is not done with the caller's array
            self._transfer(stager.scratch("incoming", 1), 1, direct=False)
            self._connected = True
        for sends, receives in transfer.rounds(_BUCKETS * transfers.BUCKET_BYTES):
            for window in sends.values():
                self._transfer(stager.readable(window), window.nbytes, direct=True)
            for window in receives.values():
                if pointer := window.pointer():
                    self._transfer(pointer, window.nbytes, direct=True)
                else:
                    staged = stager.scratch("incoming", window.nbytes)
                    self._transfer(staged, window.nbytes, direct=False)
                    stager.unpack(staged, window)

    def close(self, abort: bool) -> None:
        # The other direction may still be waiting, and a message that has succeeded has nothing to flush.
        super().close(abort=True)

    def _transfer(self, pointer: int, nbytes: int, *, direct: bool) -> None:
        group, stager = self.group, self.stager
        for attempt in itertools.count():
            stager.drain()
            group.meet("ready", True)
            with contextlib.ExitStack() as turn:
                # The lower rank takes its turn first, so no circle of ranks can wait for each other's.
                if self._lower:
                    turn.enter_context(group.holding(self._turn))
                group.meet("turn", True)
                if not self._lower:
                    turn.enter_context(group.holding(self._turn))
                with self._trying_together(attempt, probe=True) as agreed:
                    if not agreed:
                        continue
                    if not (direct and stager.touch(self._launch, pointer, nbytes, weight=0)):
                        # A receive that was withdrawn still takes its message off the wire.
                        self._launch(stager.scratch("incoming", nbytes) if direct else pointer, nbytes)
                stager.drain()
                return

    def _launch(self, pointer: int, nbytes: int) -> None:
        piece = [(int(self._lower), pointer, nbytes)]
        sends, receives = (piece, []) if self.group.rank == 0 else ([], piece)
        self._communicator.exchange(sends, receives, self.stager.stream)
