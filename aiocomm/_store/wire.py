"""The wire format: torch's TCPStore protocol, and our extension of it. No I/O.

A request is an opcode and its fields, little-endian, with each string behind a 64-bit length.
In torch's protocol a reply is bare fields, so a connection can hold only one wait.

Our client greets with the PING nonce HELLO. torch's server echoes it. Ours answers NUMBERED, and from then
on requests count up from 0 and replies carry that number. So waits can overlap, reads wait for their keys,
writes are acknowledged and errors are told. With a token, or between hosts, a handshake comes first, and the
rest travels in sealed records.

The readers are generators over a buffer that the caller fills. They yield None when they need more,
never parse a byte twice, and refuse a length before its bytes arrive.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Generator, Iterator
from enum import IntEnum
from typing import NamedTuple

from aiocomm._net import CorruptionError, Markers, ProtocolError

MAX_KEY = 8 << 10
MAX_VALUE = 8 << 20
MAX_KEYS = 1 << 17
MAX_REQUEST = 64 << 20
#: `append` can grow a value beyond what one request may carry.
MAX_STORED = 1 << 30


class StoreOp(IntEnum):
    SET = 1
    COMPARE_SET = 2
    GET = 3
    ADD = 4
    CHECK = 5
    WAIT = 6
    NUM_KEYS = 7
    DELETE_KEY = 8
    APPEND = 9
    MULTI_GET = 10
    MULTI_SET = 11
    CANCEL_WAIT = 12
    PING = 13
    QUEUE_PUSH = 14
    QUEUE_POP = 15
    QUEUE_LEN = 16
    LIST_KEYS = 17
    BARRIER = 18
    # Only with numbered replies.
    WITHDRAW = 64
    QUEUE_WAIT = 65


#: The opcode, its keys and values in the order of the wire, and its integer (or 0).
Request = tuple[int, list[bytes], int]
Result = int | list[bytes]
Reply = tuple[int, Result | ValueError]

MAY_WAIT = frozenset({StoreOp.GET, StoreOp.MULTI_GET, StoreOp.WAIT, StoreOp.BARRIER, StoreOp.QUEUE_WAIT})
_UNACKNOWLEDGED = frozenset({StoreOp.SET, StoreOp.MULTI_SET, StoreOp.APPEND, StoreOp.QUEUE_PUSH})
SEQUENCE_MASK = 0xFFFFFFFF

VALIDATE = b"\x00\xce\xf7\x85\x3c"
PING = bytes([StoreOp.PING])
# torch's nonce is a process id, which is never this large. The last byte is the version, and the
# line ends make a text server, such as HTTP, answer at once instead of waiting for more.
HELLO = b"\n\r\n\x02"
NUMBERED = b"aio+"
CHALLENGE = b"aio?"
OPEN_CHALLENGE = b"aio!"  # The same with no token, so that it proves nothing.
WRONG_TOKEN = b"aio-"
WRONG_VERSION = b"aiov"
NO_DESCRIPTORS = b"aiof"
OTHER_USER = b"aiou"
PURPOSE = b"aiocomm store"
MARKERS = Markers(CHALLENGE, NUMBERED, WRONG_TOKEN)

_U8, _U32, _U64, _I64 = map(struct.Struct, ("<B", "<I", "<Q", "<q"))
_REPLY = struct.Struct("<IBq")
_NUMBER, _STRINGS, _REFUSAL, _CORRUPTION = range(4)


class _Shape(NamedTuple):
    limits: tuple[int, ...] = ()  # The size limit of each string.
    repeats: bool = False  # Whether a count of such groups of strings comes first.
    number: struct.Struct | None = None


_KEY, _PAIR = (MAX_KEY,), (MAX_KEY, MAX_VALUE)
_SHAPES: dict[int, _Shape] = {
    **dict.fromkeys((StoreOp.NUM_KEYS, StoreOp.LIST_KEYS, StoreOp.CANCEL_WAIT), _Shape()),
    **dict.fromkeys(
        (StoreOp.GET, StoreOp.DELETE_KEY, StoreOp.QUEUE_POP, StoreOp.QUEUE_LEN, StoreOp.QUEUE_WAIT),
        _Shape(_KEY),
    ),
    **dict.fromkeys((StoreOp.SET, StoreOp.APPEND, StoreOp.QUEUE_PUSH), _Shape(_PAIR)),
    **dict.fromkeys((StoreOp.ADD, StoreOp.BARRIER), _Shape(_KEY, number=_I64)),
    **dict.fromkeys((StoreOp.CHECK, StoreOp.WAIT, StoreOp.MULTI_GET), _Shape(_KEY, repeats=True)),
    **dict.fromkeys((StoreOp.PING, StoreOp.WITHDRAW), _Shape(number=_U32)),
    StoreOp.MULTI_SET: _Shape(_PAIR, repeats=True),
    StoreOp.COMPARE_SET: _Shape((MAX_KEY, MAX_VALUE, MAX_VALUE)),
}


def _with_strings(chunks: list[bytes], strings: list[bytes]) -> list[bytes]:
    for string in strings:
        chunks += (_U64.pack(len(string)), string)
    return chunks


def encode_request(op: int, fields: list[bytes], number: int) -> list[bytes]:
    """The request in chunks, so that large values are not copied. The same goes for replies."""
    limits, repeats, tail = _SHAPES[op]
    chunks = [_U8.pack(op)]
    if repeats:
        chunks.append(_U64.pack(len(fields) // len(limits)))
    _with_strings(chunks, fields)
    if tail:
        chunks.append(tail.pack(number))
    return chunks


def encode_torch_request(op: int, fields: list[bytes], number: int) -> list[bytes]:
    """A request that torch's server always answers: a write is followed by a PING."""
    chunks = encode_request(op, fields, number)
    return [*chunks, PING + HELLO] if op in _UNACKNOWLEDGED else chunks


def encode_numbered_reply(sequence: int, result: Result | ValueError) -> list[bytes]:
    if isinstance(result, int):
        return [_REPLY.pack(sequence, _NUMBER, result)]
    if isinstance(result, list):
        return _with_strings([_REPLY.pack(sequence, _STRINGS, len(result))], result)
    return _with_strings([_REPLY.pack(sequence, _REFUSAL, 1)], [str(result).encode()])


def encode_corruption(error: CorruptionError) -> list[bytes]:
    """The server's last word to a client whose request arrived damaged."""
    return _with_strings([_REPLY.pack(0, _CORRUPTION, 1)], [str(error).encode()])


def encode_torch_reply(op: int, result: Result, queue_length: int = 0) -> list[bytes]:
    if isinstance(result, list):
        count = {StoreOp.LIST_KEYS.value: len(result), StoreOp.QUEUE_POP.value: queue_length}.get(op)
        return _with_strings([] if count is None else [_I64.pack(count)], result)
    return [] if op in _UNACKNOWLEDGED else [_torch_number(op).pack(result)]


def _torch_number(op: int) -> struct.Struct:
    if op in (StoreOp.CHECK, StoreOp.WAIT, StoreOp.BARRIER, StoreOp.CANCEL_WAIT):
        return _U8
    return _U32 if op == StoreOp.PING or op in _UNACKNOWLEDGED else _I64


def read_bytes(buffer: bytearray, size: int) -> Generator[None, None, bytes]:
    while len(buffer) < size:
        yield None
    taken = bytes(buffer[:size])
    del buffer[:size]
    return taken


def _read_number(buffer: bytearray, layout: struct.Struct) -> Generator[None, None, int]:
    while len(buffer) < layout.size:
        yield None
    number: int = layout.unpack_from(buffer)[0]
    del buffer[: layout.size]
    return number


def _read_strings(
    buffer: bytearray, count: int, limits: tuple[int, ...] = (MAX_STORED,), room: float = float("inf")
) -> Generator[None, None, list[bytes]]:
    strings: list[bytes] = []
    for index in range(count * len(limits)):
        while len(buffer) < 8:
            yield None
        (size,) = _U64.unpack_from(buffer)
        room -= size
        if size > limits[index % len(limits)] or room < 0:
            raise ProtocolError(f"a field of {size} bytes is over the limit")
        end = 8 + size
        while len(buffer) < end:
            yield None
        strings.append(bytes(buffer[8:end] if size < 4096 else memoryview(buffer)[8:end]))
        del buffer[:end]
    return strings


def read_requests(buffer: bytearray) -> Iterator[Request | None]:
    while True:
        while not buffer:
            yield None
        op = buffer[0]
        del buffer[0]
        if op not in _SHAPES:
            raise ProtocolError(f"{op} is not an opcode")
        limits, repeats, tail = _SHAPES[op]
        count = (yield from _read_number(buffer, _U64)) if repeats else 1
        if count > MAX_KEYS:
            raise ProtocolError(f"a count of {count} keys is over the limit")
        # No local keeps the fields, or an idle connection would hold on to its last request.
        yield (
            op,
            (yield from _read_strings(buffer, count, limits, MAX_REQUEST)),
            (yield from _read_number(buffer, tail)) if tail else 0,
        )


def read_numbered_replies(buffer: bytearray) -> Iterator[Reply | None]:
    while True:
        while len(buffer) < _REPLY.size:
            yield None
        sequence, kind, number = _REPLY.unpack_from(buffer)
        del buffer[: _REPLY.size]
        if kind == _NUMBER:
            yield sequence, number
        elif kind == _STRINGS:
            yield sequence, (yield from _read_strings(buffer, number))
        elif kind in (_REFUSAL, _CORRUPTION):
            (message,) = yield from _read_strings(buffer, 1)
            if kind == _CORRUPTION:
                raise CorruptionError(message.decode(errors="replace"))
            yield sequence, ValueError(message.decode(errors="replace"))
        else:
            raise ProtocolError(f"{kind} is not a kind of reply")


def read_torch_replies(buffer: bytearray, asked: deque[tuple[int, int, int]]) -> Iterator[Reply | None]:
    """Replies to the requests in `asked`: each one's sequence number, opcode and number of fields."""
    while True:
        while not buffer:
            yield None
        if not asked:
            raise ProtocolError("a reply came with no request")
        sequence, op, count = asked.popleft()
        if op in (StoreOp.GET, StoreOp.COMPARE_SET, StoreOp.MULTI_GET):
            yield sequence, (yield from _read_strings(buffer, count if op == StoreOp.MULTI_GET else 1))
            continue
        number = yield from _read_number(buffer, _torch_number(op))
        if op in (StoreOp.LIST_KEYS, StoreOp.QUEUE_POP):
            count = number if op == StoreOp.LIST_KEYS else min(number, 1)
            yield sequence, (yield from _read_strings(buffer, count))
        elif op == StoreOp.CANCEL_WAIT and number == 0:
            # The wait had finished first. The answer to the cancellation follows.
            yield sequence, (yield from _read_number(buffer, _U8))
        else:
            yield sequence, number


def name_of(key: bytes) -> str:
    """`key` for a message: short, quoted and with control characters escaped."""
    return repr(key[:200].decode(errors="replace"))
