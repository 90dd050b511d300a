"""One scope on one rank: matches its calls, and fails without harming the group.

A lane cannot drop a collective that some ranks have begun. So a rank first announces each collective to
all its peers. Once it has a matching announcement from each, it commits to rank 0, which starts the
collective when all have. A failed scope drops whatever it has not committed, and rank 0's frames say
what becomes of the rest. A small allreduce or a barrier needs no lane: the announcements carry its data.

Every rank ends its part with one END frame to each peer, which follows all else that it has said.

Many calls are ended a batch at a time, the newest first. If an older send or receive went first, a newer
one could take its place, and a receive would succeed with the wrong message. A failure counts at once all
the same: the peers get a FAILED frame, and no collective or receive that was still waiting goes further.
"""

from __future__ import annotations

import enum
import struct
from collections import Counter, deque
from functools import partial
from typing import Literal, Protocol

import msgspec
import numpy as np

from aiocomm._arrays import QUIET
from aiocomm._diagnostics.recorder import State, Tag
from aiocomm._diagnostics.text import duration, name_ranks, printable
from aiocomm._engine.op import CollectiveOp, Op, RecvOp, RecvState, SendOp, digest_of
from aiocomm._engine.p2p.engine import Frame, P2PEngine
from aiocomm._engine.p2p.receiving import OWN_MESSAGE, Receiving
from aiocomm._engine.p2p.sending import Sending
from aiocomm._engine.reactor import BATCH
from aiocomm._engine.transport.link import NOTHING, Array
from aiocomm._errors import AbortedError, CommError, CommTimeoutError, MismatchError
from aiocomm._runtime.states import Machine

#: The header of ANNOUNCE, COMMIT and LAUNCH: the key of the call's tag, and two numbers. They are the
#: signature's digest and what the payload is; nothing; and the lane.
CALL_HEADER = struct.Struct("<qqq")
#: What an announcement carries: nothing, the operands, the rows for each rank, or the signature in words.
_BARE, _OPERANDS, _SPLITS, _WORDS = range(4)
#: Announcements carry an allreduce's data if they make up no more than this, all together.
_EAGER_BYTES = 128 << 10
_ROOT = 0
_MOST_KEYS = 10_000
_ERRORS = {"aborted": AbortedError, "timeout": CommTimeoutError, "mismatch": MismatchError}


class ScopeFailure(msgspec.Struct, array_like=True):
    kind: Literal["aborted", "timeout", "mismatch"]
    ranks: tuple[int, ...]
    text: str
    #: How many untagged collectives had succeeded where it was found. They may succeed everywhere.
    succeeded: int = 0


class End(msgspec.Struct, array_like=True):
    """The payload of a failed scope's END."""

    failure: ScopeFailure
    #: Of the messages that the sender has given up on.
    keys: list[int]


class Phase(Machine):
    """A call's."""

    #: A collective behind another, or a send that waits for its receiver to enter.
    QUEUED = enum.auto()
    ANNOUNCED = enum.auto()
    COMMITTED = enum.auto()
    RUNNING = enum.auto()


Phase.allow(QUEUED="ANNOUNCED RUNNING", ANNOUNCED="COMMITTED", COMMITTED="RUNNING")
_QUEUED, _ANNOUNCED, _COMMITTED, _RUNNING = Phase


class ScopeHost(Protocol):
    """What all the scopes of a rank share."""

    rank: int
    size: int
    peers: list[int]
    p2p: P2PEngine
    sending: Sending
    receiving: Receiving
    listener: ScopeListener

    def choose_lane(self, op: CollectiveOp) -> int: ...

    def reconsider(self, scope: ScopeState) -> None:
        """It may be over."""


class ScopeListener(Protocol):
    def finished(self, op: Op, /) -> None: ...

    def fail(self, op: Op, error: BaseException | None, state: State, /) -> None: ...

    def lost(self, op: Op, peer: int, /) -> None: ...

    def launch(self, op: CollectiveOp, lane: int, /) -> None:
        """Every rank launches the same collectives on a lane, in the same order."""

    def extend_deadline(self, op: Op, /) -> None:
        """Its scope has failed, and it has to finish first."""


class _Sequence:
    """The collectives of one tag, or of none. They run one at a time."""

    __slots__ = ("calls", "commits", "issued", "rounds", "succeeded")

    def __init__(self) -> None:
        self.calls: deque[CollectiveOp] = deque()
        #: For each collective, each rank's announcement: its digest, what it carries, and that.
        self.rounds: deque[dict[int, tuple[int, int, Array]]] = deque()
        self.commits = self.issued = self.succeeded = 0


class ScopeState:
    """It exists from when this rank enters the scope or hears of it. It needs the engine's lock."""

    def __init__(self, host: ScopeHost, key: int) -> None:
        self.key = key
        self.tag: Tag = ""
        #: Each rank that has entered, and the number that it has given the scope.
        self.numbers: dict[int, int] = {}
        self.ended: set[int] = set()
        self.failure: ScopeFailure | None = None
        self.ops: dict[Op, Phase] = {}
        #: Those that will make no more calls, and wait only for their sends.
        self.leavers: set[int] = set()
        #: The error of the first call that failed, and whether the user has seen any.
        self.first_error: CommError | None = None
        self.seen = False
        self._host, self._listener, self._p2p, self._rank = host, host.listener, host.p2p, host.rank
        self._sequences: dict[int, _Sequence] = {}
        self._messages: Counter[tuple[type, int | None]] = Counter()
        self._leaving = self._has_succeeded = False
        #: Whether `_end_if_ready` is scheduled.
        self._may_end = False
        #: Those under way that will not succeed, and whether that is because they were cancelled.
        self._doomed: dict[Op, bool] = {}
        self._extended: set[Op] = set()
        #: The calls that the scope's failure has yet to reach, oldest first.
        self._unstopped: list[Op] = []
        #: The queued sends to each rank.
        self._unsent: dict[int, deque[SendOp]] = {}
        self._receive_keys: set[int] = set()
        self._abandoned_keys: dict[int, set[int]] = {}

    @property
    def name(self) -> str:
        return printable(f"scope {self.tag!r}")

    # What the communicator asks

    def submit(self, op: Op, key: int, until: float) -> None:
        """`key` stands for the call's own tag, and is 0 if it has none."""
        if self.failure is not None:
            return self._fail_op(op)
        if self._leaving:
            error = AbortedError(f"this rank has left {self.name}: make its calls inside the `with` block")
            return self._listener.fail(op, error, State.ABORTED)
        op.key, self.ops[op] = key, _QUEUED
        self._p2p.pending += 1
        if isinstance(op, CollectiveOp):
            sequence = self._sequences.get(key) or self._sequences.setdefault(key, _Sequence())
            op.entry.seq, sequence.issued = sequence.issued, sequence.issued + 1
            sequence.calls.append(op)
            if len(sequence.calls) == 1:
                self._announce(op)
            return self._p2p.look(until if op in self.ops and op.operation is None else 0.0)
        assert isinstance(op, (SendOp, RecvOp))
        op.entry.peer, op.entry.seq = op.peer, self._messages[type(op), op.peer]
        self._messages[type(op), op.peer] += 1
        if isinstance(op, RecvOp):
            self.ops[op], op.key = _QUEUED.to(_RUNNING), self._message_key(self._rank, key)
            self._receive_keys.add(op.key)
            self._host.receiving.start(op, op.key)
        elif op.peer in self.numbers and op.peer not in self.ended and op.peer not in self._unsent:
            self._send(op)
        else:
            self._unsent.setdefault(op.peer, deque()).append(op)
        self._check_peers(op)
        return self._p2p.wake_soon()

    def may_succeed(self, op: Op) -> bool:
        """`op` has moved all its data. If it is not to succeed, this fails it."""
        if self._doomed and op in self._doomed:
            self._fail_op(op)
            return False
        if type(op) is CollectiveOp:
            self._sequences[op.key].succeeded += 1
            self._has_succeeded = True
        return True

    def remove(self, op: Op) -> None:
        """`op` has ended."""
        if self.ops.pop(op, None) is None or self._p2p.halted:
            return
        self._p2p.pending -= 1
        if self.failure is not None or self._leaving:
            self._doomed.pop(op, None)
            self._extended.discard(op)
            if not self._may_end:
                self._may_end = True
                self._p2p.reactor.call_soon(self._end_if_ready)
        if type(op) is CollectiveOp and self.failure is None:
            sequence = self._sequences[op.key]
            sequence.calls.popleft()
            if sequence.calls:
                self._p2p.reactor.call_soon(partial(self._announce_next, sequence))
            elif op.key and not sequence.rounds:
                del self._sequences[op.key]

    def cancel(self, op: Op) -> None:
        self.seen = self._doomed[op] = True
        self.abort(f"cancelled {_name_of(op)}")
        if op not in self.ops:
            self._doomed.pop(op, None)

    def expire(self, op: Op) -> bool:
        """`op` has passed its deadline. False if it is stuck in mid-transfer, which breaks the group."""
        if op in self._extended:
            return False
        self._doomed.setdefault(op, False)
        if self.failure is None:
            ranks = self._awaited_by(op)
            waited = f"waited {duration(op.entry.timeout)} for {name_ranks(ranks)}"
            if absent := [rank for rank in ranks if rank not in self.numbers]:
                waited += f"; {name_ranks(absent)} had not entered the scope"
            self.fail("timeout", ranks, f"rank {self._rank}'s {_name_of(op)} {waited}")
        if isinstance(op, RecvOp) and self.failure is not None and not self._p2p.halted:
            self._stop([op], self.failure)  # out of turn, or its sender could yet be told that it arrived
        return True

    def mismatched(self, receive: RecvOp) -> None:
        assert receive.message is not None
        peer = receive.message.peer
        text = f"rank {self._rank}'s {_name_of(receive)} does not match what rank {peer} sent"
        self.fail("mismatch", tuple({peer, self._rank}), text)

    def abort(self, what: str) -> None:
        """This rank has done `what`."""
        self.fail("aborted", (self._rank,), f"rank {self._rank} {what}")

    def leave(self, how: str | None) -> None:
        """Withdraw the receives that nothing has come for, and end once the other calls have."""
        if how is not None:
            self.abort(how)
        self._leaving = True
        if self.failure is None and self.ops:
            self._p2p.for_each(list(reversed(self.ops)), self._withdraw_if_unmatched)
        self._end_if_ready()

    def error(self) -> CommError | None:
        if (failure := self.failure) is None:
            return None
        return _ERRORS[failure.kind](f"{self.name} has failed: {failure.text}", ranks=failure.ranks)

    # What the peers say

    def entered(self, rank: int, number: int) -> None:
        self.numbers[rank] = number
        if self.failure is not None:
            return self._end_if_ready()
        return self._send_queued(rank)

    def on_announce(self, peer: int, key: int, digest: int, content: int, payload: Array) -> None:
        sequence = self._sequences.get(key) or self._sequences.setdefault(key, _Sequence())
        for announcements in sequence.rounds:
            if peer not in announcements:
                break
        else:
            sequence.rounds.append(announcements := {})
        announcements[peer] = digest, content, payload
        if len(announcements) == self._host.size:
            sequence.rounds.popleft()
            if (op := sequence.calls[0]) in self.ops:
                self._compare(op, announcements)

    def on_commit(self, key: int) -> None:
        if self.failure is not None:
            return
        sequence = self._sequences[key]
        sequence.commits += 1
        if sequence.commits == self._host.size:
            sequence.commits, lane = 0, self._host.choose_lane(sequence.calls[0])
            self._tell_all(Frame.LAUNCH, CALL_HEADER.pack(key, lane, 0))
            self.on_launch(key, lane)

    def on_launch(self, key: int, lane: int) -> None:
        op = self._sequences[key].calls[0]
        self.ops[op] = self.ops[op].to(_RUNNING)
        op.shared_key = digest_of(("scope", self.numbers[_ROOT], key), 59)
        self._p2p.until = 0.0
        self._listener.launch(op, lane)

    def on_failed(self, failure: ScopeFailure) -> None:
        if self.failure is None:
            self._adopt(failure)

    def on_end(self, peer: int, failure: ScopeFailure | None) -> None:
        self.ended.add(peer)
        if failure is not None:
            self.on_failed(failure)
        self.check_peers()
        self._host.reconsider(self)

    def on_leaving(self, peer: int) -> None:
        self.leavers.add(peer)
        self.check_peers()

    def check_peers(self) -> None:
        if self.ops:
            self._p2p.for_each(list(self.ops), self._check_peers)

    def drop_messages(self) -> None:
        if self._receive_keys:
            self._p2p.for_each(list(self._receive_keys), partial(self._host.receiving.discard, peer=None))

    # Collectives

    def _announce_next(self, sequence: _Sequence) -> None:
        if self.failure is not None or self._p2p.halted:
            return
        if sequence.calls and self.ops.get(op := sequence.calls[0]) is _QUEUED:
            self._announce(op)
            self._p2p.wake_soon()

    def _announce(self, op: CollectiveOp) -> None:
        self.ops[op], kernel = _ANNOUNCED, op.kernel
        content, payload = _BARE, NOTHING
        # Until our first scope we read nothing, so a peer's announcement may have a failure behind it.
        may_be_eager = self._has_succeeded or self.numbers[self._rank] > 0
        if may_be_eager and (
            kernel is not None
            and kernel.reproducible
            and op.data.nbytes * len(self._host.peers) <= _EAGER_BYTES
        ):
            content, payload = (
                _OPERANDS,
                op.data.flatten(),
            )  # a copy, since the result may come before it leaves
        elif may_be_eager and op.signature.op == "barrier":
            content = _OPERANDS
        elif op.splits is not None:
            content, payload = _SPLITS, np.array(op.splits[0], np.int64)
        self._say(op, content, payload)
        if (self.ended or self.leavers or self._p2p.gone) and op in self.ops:
            self._check_peers(op)

    def _say(self, op: CollectiveOp, content: int, payload: Array) -> None:
        self._tell_all(Frame.ANNOUNCE, CALL_HEADER.pack(op.key, op.signature.digest, content), payload)
        self.on_announce(self._rank, op.key, op.signature.digest, content, payload)

    def _compare(self, op: CollectiveOp, announcements: dict[int, tuple[int, int, Array]]) -> None:
        if self.failure is not None and not self._is_under_way(op, _ANNOUNCED, self.failure):
            return self._fail_op(op)
        own, operands = op.signature.digest, []
        for rank in range(len(announcements)):
            digest, content, payload = announcements[rank]
            if digest != own:
                return self._describe_mismatch(op, announcements)
            if content == _OPERANDS:
                operands.append(payload)
            elif content == _SPLITS and op.splits is not None:
                given, wanted = payload.view(np.int64)[self._rank], op.splits[1][rank]
                if given != wanted:
                    text = f"in {_name_of(op)}, rank {rank} gives rank {self._rank} {given} rows"
                    return self.fail("mismatch", (rank, self._rank), f"{text}, which expects {wanted}")
        if len(operands) == len(announcements):
            if op.kernel is not None:
                QUIET.copy().run(_reduce, op, operands)
            self._p2p.until = 0.0
            return self._listener.finished(op)
        if self.failure is not None:
            return self._fail_op(op)
        self.ops[op] = self.ops[op].to(_COMMITTED)
        if self._rank == _ROOT:
            return self.on_commit(op.key)
        self._p2p.post(_ROOT, Frame.COMMIT, self.numbers[self._rank], CALL_HEADER.pack(op.key, 0, 0))
        return None

    def _describe_mismatch(self, op: CollectiveOp, announcements: dict[int, tuple[int, int, Array]]) -> None:
        """Every rank has found it. They announce once more, in words, so that the error can quote them."""
        if announcements[self._rank][1] != _WORDS:
            words = f"{op.signature.op} ({op.signature.text})" if op.signature.text else op.signature.op
            return self._say(op, _WORDS, np.frombuffer(printable(words).encode(), np.uint8))
        camps: dict[int, list[int]] = {}
        for rank in sorted(announcements):
            camps.setdefault(announcements[rank][0], []).append(rank)
        most, second, *_ = ordered = sorted(camps.values(), key=len, reverse=True)
        culprits = announcements.keys() - most if len(most) > len(second) else announcements.keys()
        calls = (
            f"{name_ranks(camp)} called {announcements[camp[0]][2].tobytes().decode()}"
            for camp in (ordered[-1], most)
        )
        return self.fail("mismatch", tuple(culprits), f"calls #{op.entry.seq} differ: {', but '.join(calls)}")

    def _tell_all(self, kind: int, header: bytes, payload: Array = NOTHING) -> None:
        number = self.numbers[self._rank]
        for peer in self._host.peers:
            self._p2p.post(peer, kind, number, header, payload)

    def _awaited_by(self, op: Op) -> tuple[int, ...]:
        peers = self._host.peers or [self._rank]
        if not isinstance(op, CollectiveOp):
            return tuple(peers) if op.entry.peer is None else (op.entry.peer,)
        rounds = self._sequences[op.key].rounds
        return tuple(peer for peer in peers if not (rounds and peer in rounds[0])) or tuple(peers)

    # Messages

    def _message_key(self, receiver: int, key: int) -> int:
        return digest_of(("scope", self.numbers[receiver], key), 59)

    def _send(self, send: SendOp) -> None:
        self.ops[send], send.key = _QUEUED.to(_RUNNING), self._message_key(send.peer, send.key)
        self._host.sending.start(send, send.key)

    def _send_queued(self, peer: int) -> None:
        sends = self._unsent.get(peer)
        for _ in range(BATCH):
            if not sends or self.failure is not None or self._p2p.halted or peer in self.ended:
                self._unsent.pop(peer, None)
                return
            self._send(send := sends.popleft())
            self._check_peers(send)
        self._p2p.schedule_batch(partial(self._send_queued, peer))

    def _withdraw_if_unmatched(self, op: Op) -> None:
        if isinstance(op, RecvOp) and op.message is None and op in self.ops:
            self._give_up(op, AbortedError(f"this rank left {self.name} during this receive"))

    def _give_up(self, receive: RecvOp, error: CommError) -> None:
        """As when it is cancelled, the scope is unharmed."""
        self._host.receiving.withdraw(receive)
        self._listener.fail(receive, error, State.CANCELLED)

    # Ending

    def _check_receive(self, receive: RecvOp, patient: bool) -> None:
        senders, rank = self._awaited_by(receive), self._rank
        if receive not in self.ops or receive.message or self.failure or self._p2p.halted:
            return
        if not self.ended.issuperset(senders):
            return
        if receive.peer is None and (patient or any(op.entry.peer == rank for op in self.ops)):
            self._p2p.reactor.call_later(OWN_MESSAGE, partial(self._check_receive, receive, False))
            return
        text = f"{name_ranks(senders)} left {self.name} without sending what this receive waits for"
        self._give_up(receive, AbortedError(text, ranks=senders))

    def _check_peers(self, op: Op) -> None:
        """End `op` if it needs a rank that has ended its part in the scope, or has gone."""
        phase, ended, needed = self.ops.get(op), self.ended, []
        if phase is None or self._unstopped:  # those that outlast the failure are checked afterwards
            return
        if isinstance(op, RecvOp):
            self._check_receive(op, True)
        elif isinstance(op, SendOp):
            if not op.fetched and op.peer != self._rank:
                ended = ended | self.leavers
            if phase is _QUEUED or (phase is _RUNNING and op.peer in ended and self._host.sending.has(op)):
                needed = [op.peer]
        elif phase is _ANNOUNCED:
            needed, ended = list(self._awaited_by(op)), ended | self.leavers
        elif phase is _COMMITTED and _ROOT in ended:
            self._fail_op(op)
        elif phase is _COMMITTED:
            needed = [peer for peer in self._host.peers if peer not in ended]
        if leavers := tuple(peer for peer in needed if peer in ended):
            self.fail(
                "aborted", leavers, f"{name_ranks(leavers)} left it without a call to match {_name_of(op)}"
            )
            if isinstance(op, SendOp) and op in self.ops:
                self._abandon([op])
                self._doomed.setdefault(op, False)
                self._listener.finished(op)  # a backend's part may remain
            elif op in self.ops:
                self._fail_op(op)
        elif gone := [peer for peer in needed if peer in self._p2p.gone]:
            self._listener.lost(op, gone[0])

    def fail(
        self, kind: Literal["aborted", "timeout", "mismatch"], ranks: tuple[int, ...], text: str
    ) -> None:
        if self.failure is None and not self._p2p.halted:
            untagged = self._sequences.get(0)
            self._adopt(
                ScopeFailure(kind, ranks, printable(text, 4000), untagged.succeeded if untagged else 0)
            )

    def _adopt(self, failure: ScopeFailure) -> None:
        self.failure, self._unstopped = failure, list(self.ops)
        self._unsent.clear()
        if not self._has_succeeded and self._rank in self.numbers:  # so that a late rank does not succeed
            for peer in self._host.peers:
                self._p2p.retract(peer, [Frame.ANNOUNCE], [self.numbers[self._rank]])
        if len(self.ops) > BATCH:
            self._tell_all(Frame.FAILED, b"", np.frombuffer(msgspec.msgpack.encode(failure), np.uint8))
            self._p2p.wake_soon()
        self._stop_newest(failure)

    def _stop_more(self, failure: ScopeFailure) -> None:
        if self._p2p.halted:
            return self._unstopped.clear()
        self._stop_newest(failure)
        return None if self._unstopped else self.check_peers()

    def _stop_newest(self, failure: ScopeFailure) -> None:
        self._stop(self._unstopped[-BATCH:], failure)
        del self._unstopped[-BATCH:]
        if self._unstopped:
            self._p2p.schedule_batch(partial(self._stop_more, failure))
        self._end_if_ready()

    def _stop(self, calls: list[Op], failure: ScopeFailure) -> None:
        """Fail them, except those that have to finish."""
        ops = [(op, self.ops[op]) for op in calls if op in self.ops]
        sends = [(op, phase) for op, phase in ops if isinstance(op, SendOp) and phase is _RUNNING]
        self._abandon([op for op, phase in sends if not self._is_under_way(op, phase, failure)])
        for op, phase in ops:
            if op not in self.ops:
                continue
            if self._is_under_way(op, phase, failure):
                self._extended.add(op)
                self._listener.extend_deadline(op)
                if isinstance(op, SendOp):
                    self._abandoned_keys.setdefault(op.peer, set()).add(op.key)
                continue
            if isinstance(op, RecvOp):
                self._host.receiving.withdraw(op)
            self._fail_op(op)

    def _is_under_way(self, op: Op, phase: Phase, failure: ScopeFailure) -> bool:
        if isinstance(op, RecvOp):
            return op.awaits_backend or op.state is RecvState.OVER
        if isinstance(op, SendOp):
            return phase is _RUNNING and (op.fetched or op.backend_bytes >= 0)
        if phase is _ANNOUNCED:
            return not op.key and op.entry.seq < failure.succeeded
        return phase is _RUNNING or (phase is _COMMITTED and self._rank != _ROOT)

    def _abandon(self, sends: list[SendOp]) -> None:
        self._host.sending.abandon(sends)
        for send in sends:
            self._abandoned_keys.setdefault(send.peer, set()).add(send.key)

    def _fail_op(self, op: Op) -> None:
        if self._doomed.get(op):
            return self._listener.fail(op, None, State.CANCELLED)
        error = self.error()
        assert error is not None
        error.work = op.future
        return self._listener.fail(op, error, State.ABORTED)

    def _say_leaving(self) -> None:
        """Our END waits for our sends, so two ranks that leave sends unmatched would wait for each other."""
        if all(isinstance(op, SendOp) for op in self.ops):
            self._tell_all(Frame.LEAVING, CALL_HEADER.pack(0, 0, 0))
            self._p2p.wake_soon()
            self.leavers.add(self._rank)

    def _end_if_ready(self) -> None:
        rank, failure, p2p = self._rank, self.failure, self._p2p
        self._may_end = False
        if p2p.halted or (self._unstopped and self.ops):
            return
        if rank in self.numbers and rank not in self.ended:
            if failure is None and self._leaving and self.ops and rank not in self.leavers:
                self._say_leaving()
            # A sender stops at our END, so what a backend is receiving comes first.
            if any(failure is None or (isinstance(op, RecvOp) and op.awaits_backend) for op in self.ops):
                return
            if failure is None and not self._leaving:
                return
            for peer in self._host.peers:
                keys = list(self._abandoned_keys.pop(peer, ()))[:_MOST_KEYS]
                end = b"" if failure is None else msgspec.msgpack.encode(End(failure, keys))
                payload = np.frombuffer(end, np.uint8)
                p2p.post(peer, Frame.END, self.numbers[rank], b"", payload)
            p2p.wake_soon()
            if own := self._abandoned_keys.pop(rank, None):
                p2p.for_each(list(own), partial(self._host.receiving.discard, peer=rank))
            self.on_end(rank, None)
        self._host.reconsider(self)


def _reduce(op: CollectiveOp, operands: list[Array]) -> None:
    """In rank order, so that every rank gets the same bits."""
    kernel, result = op.kernel, op.data.reshape(-1)
    assert kernel is not None
    total = operands[0].view(kernel.dtype)
    for operand in operands[1:]:
        kernel.combine(total, operand.view(kernel.dtype), result)
        total = result
    if kernel.finalize is not None:
        kernel.finalize(result)


def _name_of(op: Op) -> str:
    text = op.signature.text
    return f"{op.signature.op} #{op.entry.seq}{f' ({text})' if text else ''}"
