"""All the scopes of one rank: pairs them with the peers', and forgets them.

Each rank numbers the scopes that it enters, and sends its peers an ENTER with the number and the tag. A
peer's nth ENTER of a tag belongs with our own nth. Nothing is counted, since that would have to be kept
for ever: for each tag and rank there is a queue of the scopes that the rank has yet to enter.
"""

from __future__ import annotations

import struct
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from time import monotonic

import msgspec

from aiocomm._diagnostics.recorder import Tag
from aiocomm._engine.lane import Lane
from aiocomm._engine.op import CollectiveOp
from aiocomm._engine.p2p.engine import Frame, P2PEngine
from aiocomm._engine.p2p.receiving import Receiving
from aiocomm._engine.p2p.scope import CALL_HEADER, End, ScopeFailure, ScopeListener, ScopeState
from aiocomm._engine.p2p.sending import Sending
from aiocomm._engine.reactor import SLICE
from aiocomm._engine.transport.link import NOTHING, Array, Receiver
from aiocomm._errors import CommError

#: The tag's key; the receiver's number for the scope, or -1; and its last number that the sender has heard.
_ENTER_HEADER = struct.Struct("<qqq")
#: The "lane" of a collective with a backend's part. It takes its turn among the group's tagged ones.
TAGGED = -1
#: Collectives of up to so many elements have the first lane to themselves.
_SMALL = 1 << 16
#: What a collective of unknown size counts as.
_UNKNOWN_SIZE = 1 << 18
_FORGET_AT_ONCE = 200
_FRAMES = (Frame.ENTER, Frame.ANNOUNCE, Frame.LEAVING, Frame.FAILED, Frame.END)


class ScopeTable:
    def __init__(
        self,
        p2p: P2PEngine,
        sending: Sending,
        receiving: Receiving,
        lanes: Sequence[Lane],
        listener: ScopeListener,
        timeout: float,
    ) -> None:
        """A scope that is over here is kept for up to `timeout`, to tell a rank that enters late."""
        self.p2p, self.sending, self.receiving, self.listener = p2p, sending, receiving, listener
        self.rank, self.size = lanes[0].rank, lanes[0].size
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self._lanes, self._timeout = lanes, timeout
        self._launched: list[dict[CollectiveOp, int]] = [{} for _ in lanes]
        #: By a rank and its number for the scope.
        self._scopes: dict[tuple[int, int], ScopeState] = {}
        #: By a rank and a tag's key.
        self._unentered: dict[tuple[int, int], OrderedDict[ScopeState, None]] = {}
        #: Each rank's latest number, as far as we have heard.
        self._latest = [-1] * self.size
        #: Our number for the last scope that each rank was told of, and never entered in time.
        self._forgotten = [-1] * self.size
        self._expiries: OrderedDict[ScopeState, float] = OrderedDict()
        self._timer_set = False
        self._errors: weakref.WeakKeyDictionary[BaseException, weakref.ref[ScopeState]] = (
            weakref.WeakKeyDictionary()
        )
        calls = {
            kind: partial(self._on_call, kind)
            for kind in (Frame.ANNOUNCE, Frame.COMMIT, Frame.LAUNCH, Frame.LEAVING)
        }
        p2p.add_handler(
            self,
            {Frame.ENTER: self._on_enter, Frame.FAILED: self._on_failed, Frame.END: self._on_end, **calls},
        )

    def enter(self, key: int, tag: Tag) -> ScopeState:
        p2p, rank = self.p2p, self.rank
        if p2p.halted:
            return ScopeState(self, key)
        p2p.listening = True
        p2p.drain(monotonic() + SLICE)  # the peers may have entered, and failed
        scope = self._next_for(rank, key) or self._new(key)
        scope.tag, number = tag, self._latest[rank] + 1
        for peer in self.peers:
            header = _ENTER_HEADER.pack(key, scope.numbers.get(peer, -1), self._latest[peer])
            p2p.post(peer, Frame.ENTER, number, header)
        self._expiries.pop(scope, None)
        self._pair(scope, rank, number)
        p2p.wake_soon()
        return scope

    def retire(self, reason: str) -> None:
        """The generation is ending, on every rank."""
        for scope in self._scopes.values():
            scope.failure = scope.failure or ScopeFailure("aborted", (), reason)

    def note_error(self, error: CommError, scope: ScopeState) -> None:
        """A call in `scope` has failed with it."""
        scope.first_error = scope.first_error or error
        self._errors[error] = weakref.ref(scope)

    def saw(self, error: CommError) -> None:
        if (found := self._errors.get(error)) is not None and (scope := found()) is not None:
            scope.seen = True

    def choose_lane(self, op: CollectiveOp) -> int:
        if op.operation is not None and not op.variable_size:
            return TAGGED
        elements = (
            _UNKNOWN_SIZE if op.variable_size else max(op.signature.elements_in, op.signature.elements_out)
        )
        if elements <= _SMALL:
            return 0
        self._drop_ended()
        lane = min(range(1, len(self._lanes)), key=lambda lane: sum(self._launched[lane].values()))
        self._launched[lane][op] = elements
        return lane

    def reconsider(self, scope: ScopeState) -> None:
        if scope.ops or not any((rank, number) in self._scopes for rank, number in scope.numbers.items()):
            return
        self._drop_ended()
        if len(scope.ended) == self.size:
            self._forget(scope)
        elif self.rank in scope.ended or (scope.ended and self.rank not in scope.numbers):
            self._expiries.setdefault(scope, monotonic() + self._timeout)
            self._set_timer()

    def peer_gone(self, peer: int) -> None:
        entered = [scope for (rank, _), scope in self._scopes.items() if rank == self.rank]
        self.p2p.for_each(entered, ScopeState.check_peers)

    def forget(self) -> None:
        self._scopes.clear()
        self._unentered.clear()
        self._expiries.clear()
        self._launched = [{} for _ in self._lanes]

    def _drop_ended(self) -> None:
        for launched in self._launched:
            for op in [op for op in launched if op.entry.ended]:
                del launched[op]

    def _new(self, key: int) -> ScopeState:
        scope = ScopeState(self, key)
        for rank in range(self.size):
            self._unentered.setdefault((rank, key), OrderedDict())[scope] = None
        return scope

    def _next_for(self, rank: int, key: int) -> ScopeState | None:
        return next(iter(self._unentered.get((rank, key), ())), None)

    def _unqueue(self, scope: ScopeState, rank: int) -> None:
        if (queue := self._unentered.get((rank, scope.key))) is not None:
            queue.pop(scope, None)
            if not queue:
                del self._unentered[rank, scope.key]

    def _pair(self, scope: ScopeState, rank: int, number: int) -> None:
        self._unqueue(scope, rank)
        self._scopes[rank, number], self._latest[rank] = scope, number
        scope.entered(rank, number)

    def _on_enter(self, peer: int, number: int, link: Receiver, payload: Array) -> None:
        key, ours, heard = _ENTER_HEADER.unpack_from(link.extra())
        link.release()
        self.p2p.listening, self._latest[peer] = True, number
        if ours >= 0:
            if (scope := self._scopes.get((self.rank, ours))) is not None:
                self._pair(scope, peer, number)
            return
        # The peer had heard of these, and has forgotten them.
        while (scope := self._next_for(peer, key)) and scope.numbers.get(self.rank, heard + 1) <= heard:
            self._unqueue(scope, peer)
        self._pair(scope := scope or self._new(key), peer, number)
        if heard < self._forgotten[peer]:  # it may yet pair this with one that we have forgotten
            scope.fail("timeout", (peer,), f"rank {peer} had fallen behind by more than the group's timeout")

    def _on_call(self, kind: int, peer: int, number: int, link: Receiver, payload: Array) -> None:
        key, first, second = CALL_HEADER.unpack_from(link.extra())
        payload = payload.copy() if len(payload) else NOTHING
        link.release()
        if (scope := self._scopes.get((peer, number))) is None:
            return
        if kind == Frame.ANNOUNCE:
            scope.on_announce(peer, key, first, second, payload)
        elif kind == Frame.COMMIT:
            scope.on_commit(key)
        elif kind == Frame.LAUNCH:
            scope.on_launch(key, first)
        else:
            scope.on_leaving(peer)

    def _on_failed(self, peer: int, number: int, link: Receiver, payload: Array) -> None:
        failure = msgspec.msgpack.decode(payload.tobytes(), type=ScopeFailure)
        link.release()
        if (scope := self._scopes.get((peer, number))) is not None:
            scope.on_failed(failure)

    def _on_end(self, peer: int, number: int, link: Receiver, payload: Array) -> None:
        end = msgspec.msgpack.decode(payload.tobytes(), type=End) if len(payload) else None
        link.release()
        if (scope := self._scopes.get((peer, number))) is not None:
            scope.on_end(peer, None if end is None else end.failure)
        if end is not None:
            self.p2p.for_each(end.keys, partial(self.receiving.discard, peer=peer))

    def _forget(self, scope: ScopeState) -> None:
        self._expiries.pop(scope, None)
        for rank in range(self.size):
            if rank in scope.numbers:
                del self._scopes[rank, scope.numbers[rank]]
            else:
                self._unqueue(scope, rank)
        scope.drop_messages()

    def _set_timer(self) -> None:
        if self._expiries and not self._timer_set:
            self._timer_set = True
            self.p2p.reactor.call_later(next(iter(self._expiries.values())) - monotonic(), self._expire)

    def _expire(self) -> None:
        self._timer_set, now = False, monotonic()
        unheard: dict[int, set[int]] = {}
        for _ in range(min(len(self._expiries), _FORGET_AT_ONCE)):
            scope, expiry = next(iter(self._expiries.items()))
            if expiry > now:
                break
            self._forget(scope)
            for peer in self.peers if self.rank in scope.numbers else ():
                if peer not in scope.numbers:
                    unheard.setdefault(peer, set()).add(scope.numbers[self.rank])
        for peer, numbers in unheard.items():
            unsent = self.p2p.unsent(peer, Frame.ENTER, numbers)
            self.p2p.retract(peer, _FRAMES, unsent)
            self._forgotten[peer] = max((self._forgotten[peer], *(numbers - unsent)))
        self._set_timer()
