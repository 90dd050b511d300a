"""The server's side of one connection: bytes in, bytes out. The server does the I/O."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterator

from aiocomm import _net as net
from aiocomm._store import wire
from aiocomm._store.outbox import Outbox
from aiocomm._store.table import Table, Waiter
from aiocomm._store.wire import Op, ProtocolError, Request, Result

PURPOSE = b"aiocomm store"
#: A guest with this much unread is not served until it reads.
MAX_UNREAD = 256 << 10
#: The memory that one guest's waits may hold, with the bookkeeping for each wait and key.
_MAX_WAITING = 128 << 20
_WAIT_COST, _KEY_COST = 1024, 96
_HELLO = int.from_bytes(wire.HELLO, "little")
_NOT_DATA = frozenset({Op.PING, Op.CANCEL_WAIT, Op.WITHDRAW})


class Guest:
    """`woken` is called when another's write has put a reply in the outbox."""

    def __init__(
        self, table: Table, secret: bytes, woken: Callable[[], object], *, own: bool = False
    ) -> None:
        self.inbox = bytearray()
        self.outbox = Outbox()
        self.admitted = own
        self._table = table
        self._woken = woken
        self._numbered = own
        self._sequence = 0
        self._waits: dict[int, tuple[Waiter, int]] = {}
        self._waiting_bytes = 0
        self._requests = wire.read_requests(self.inbox) if own else self._greet_and_read(secret)

    def serve(self) -> bool:
        """Answer what is in the inbox. True if it stopped for a full outbox. Raises ProtocolError."""
        while self.outbox.size < MAX_UNREAD:
            request = next(self._requests)
            if request is None:
                return False
            sequence = self._sequence
            self._sequence = (sequence + 1) & wire.SEQUENCE_MASK
            op, fields, number = request
            if op in _NOT_DATA:
                self._control(op, number)
                continue
            try:
                result = (
                    self._table.execute(op, fields, number) if self._numbered else self._as_torch(request)
                )
                if result is None:
                    self._park(sequence, request)
                else:
                    self._reply(sequence, op, fields, result)
            except ValueError as error:
                if not self._numbered:  # torch's protocol has no way to say so.
                    raise ProtocolError(str(error)) from None
                self.outbox.add(wire.encode_numbered_reply(sequence, error))
        return True

    def withdraw_all(self) -> None:
        for sequence in list(self._waits):
            self._withdraw(sequence)

    def leave(self) -> None:
        self.withdraw_all()
        self._requests = iter(())  # The generator refers back to us, and holds a half-read request.

    def _greet_and_read(self, secret: bytes) -> Iterator[Request | None]:
        if (yield from wire.read_bytes(self.inbox, len(wire.VALIDATE))) != wire.VALIDATE:
            raise ProtocolError("it is not a store's client")
        if secret:
            yield from self._challenge(secret)
        self.admitted = True
        yield from wire.read_requests(self.inbox)

    def _challenge(self, secret: bytes) -> Generator[None, None, None]:
        expected = wire.PING + wire.HELLO
        hello = yield from wire.read_bytes(self.inbox, len(expected))
        if hello[:-1] != expected[:-1]:
            raise ProtocolError("it cannot prove the token")
        if hello != expected:
            self.outbox.add([wire.WRONG_VERSION])
            raise ProtocolError("it speaks another version of the protocol")
        challenger = net.Challenger(secret, PURPOSE)
        self.outbox.add([wire.CHALLENGE, challenger.challenge])
        try:
            confirmation = challenger.verify((yield from wire.read_bytes(self.inbox, net.ANSWER_SIZE)))
        except net.AuthenticationError:
            self.outbox.add([wire.WRONG_TOKEN])
            raise ProtocolError("it has the wrong token") from None
        self.outbox.add([wire.NUMBERED, confirmation])
        self._numbered = True

    def _control(self, op: int, number: int) -> None:
        if self._numbered != (op == Op.WITHDRAW):
            raise ProtocolError(f"{op} is not an opcode here")
        if op == Op.WITHDRAW:
            self._withdraw(number)
        elif op == Op.CANCEL_WAIT:
            self.withdraw_all()
            self.outbox.add(wire.encode_torch_reply(op, 1))
        elif number == _HELLO and self._sequence == 1:
            self.outbox.add([wire.NUMBERED])
            self._numbered, self._sequence = True, 0
        else:
            self.outbox.add(wire.encode_torch_reply(op, number))

    def _as_torch(self, request: Request) -> Result | None:
        op, fields, number = request
        if op == Op.QUEUE_WAIT:
            raise ProtocolError(f"{op} is not an opcode here")
        if op in (Op.GET, Op.MULTI_GET):
            return self._table.peek(fields)
        return self._table.execute(op, fields, number)

    def _reply(self, sequence: int, op: int, keys: list[bytes], result: Result) -> None:
        if self._numbered:
            self.outbox.add(wire.encode_numbered_reply(sequence, result))
        else:
            length = self._table.queue_length(keys) + 1 if op == Op.QUEUE_POP and result else 0
            self.outbox.add(wire.encode_torch_reply(op, result, length))

    def _park(self, sequence: int, request: Request) -> None:
        op, keys, number = request
        cost = _WAIT_COST + _KEY_COST * len(keys) + sum(map(len, keys))
        if self._waiting_bytes + cost > _MAX_WAITING:
            raise ValueError(f"one client's waits may hold {_MAX_WAITING:,} bytes: wait for less at a time")
        self._waiting_bytes += cost
        waiter = self._table.park(op, keys, number, functools.partial(self._wake, sequence))
        self._waits[sequence] = waiter, cost

    def _forget(self, sequence: int) -> Waiter:
        waiter, cost = self._waits.pop(sequence)
        self._waiting_bytes -= cost
        return waiter

    def _wake(self, sequence: int, result: Result) -> None:
        waiter = self._forget(sequence)
        self._reply(sequence, waiter.op, waiter.keys, result)
        self._woken()

    def _withdraw(self, sequence: int) -> None:
        if sequence in self._waits:
            self._table.withdraw(self._forget(sequence))
