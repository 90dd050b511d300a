"""How an object is laid out for travel, and the limits on it.

The host blob is an 8-byte length, a MessagePack `Skeleton`, and then the CPU blocks. The device blob is
the GPU blocks. Each part is padded to 64 bytes.

In a skeleton, None, bools, 64-bit integers, floats and short strings and bytes stand for themselves.
Everything else is a list of a `Tag` and its fields.
"""

from __future__ import annotations

import collections
import enum
import struct
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from aiocomm._arrays.view import ALIGNMENT

MAX_DEPTH = 100
#: Of everything but arrays and long strings or bytes, with `ITEM_BYTES` charged for each item.
MAX_PLAIN_BYTES = 256 * 2**20
ITEM_BYTES = 16
#: Strings and bytes from this length on travel as blocks.
LONG = 4096

HEADER = struct.Struct("<Q")


class Tag(enum.IntEnum):
    LIST = 0  # items
    TUPLE = 1
    SET = 2
    FROZENSET = 3
    DICT = 4  # keys, values
    COUNTER = 5
    ORDERED_DICT = 6  # keys, values, attributes
    BLOCK = 7  # index
    INTEGER = 8  # bytes
    COMPLEX = 9  # real, imaginary
    TEXT = 10  # UTF-8 with lone surrogates
    SCALAR = 11  # NumPy dtype, bytes


COLLECTIONS: dict[Any, Tag] = {list: Tag.LIST, tuple: Tag.TUPLE, set: Tag.SET, frozenset: Tag.FROZENSET}
MAPPINGS: dict[Any, Tag] = {
    dict: Tag.DICT,
    collections.Counter: Tag.COUNTER,
    collections.OrderedDict: Tag.ORDERED_DICT,
}

Kind: TypeAlias = Literal[
    "numpy", "cupy", "torch", "parameter", "jax", "bytes", "bytearray", "str", "array", "memoryview"
]
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]


class Block(msgspec.Struct, array_like=True):
    """An array, or a long string of bytes, whose elements are outside the skeleton."""

    kind: Kind
    #: torch's name, `array`'s type code, a foreign type's name after "+", or a NumPy dtype's description.
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=64)]
    on_gpu: bool
    #: From the first block of its blob. Tied arrays have the same.
    offset: _Count
    requires_grad: bool = False


class Skeleton(msgspec.Struct, array_like=True):
    blocks: list[Block]
    root: Any
    #: For a pickled object: the blocks that hold the pickle and then its out-of-band buffers.
    pickled: list[_Count]


def padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT
