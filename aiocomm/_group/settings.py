"""A group's settings, and the checks of arguments that every operation shares."""

from __future__ import annotations

import functools
import numbers
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, TypeAlias

from aiocomm._diagnostics.recorder import Tag
from aiocomm._engine.op import digest_of
from aiocomm._engine.transport.arena import Arena
from aiocomm._group.callers import Caller, joiner
from aiocomm.backends.protocol import Backend, BackendContext

Timeout: TypeAlias = "float | timedelta | None"
Accumulate: TypeAlias = Literal["native", "float32"]
ErrorMode: TypeAlias = Literal["raise", "exit"]

_LONGEST_TAG = 1024


@dataclass
class Settings:
    """What stays the same from one generation to the next."""

    #: "auto", "tcp", "nccl" or a plug-in's name.
    backend: str
    plugin: Callable[[BackendContext], Backend] | None
    #: None until the first GPU array.
    device: int | None
    timeout: float
    error_mode: ErrorMode
    #: Whether NCCL adds up half precision in float32.
    widen: bool = False
    #: Whether its callers are threads that block. They drive it, and its loop does not.
    blocking: bool = False
    arena: Arena = field(default_factory=Arena)
    #: The task or thread that asked to join.
    joiner: Caller = field(default_factory=joiner)

    def choose_device(self, device: int) -> int:
        """The group's GPU, which becomes this one if it has none yet."""
        if self.device is None:
            self.device = device
        return self.device


def seconds(timeout: object, name: str = "timeout", *, zero: bool = False) -> float:
    if type(timeout) is float and timeout > 0:
        return timeout
    value = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be seconds or a timedelta, not {timeout!r}")
    if not (float(value) > 0 or (zero and float(value) == 0)):
        raise ValueError(f"{name} must be above zero, not {timeout!r}: use math.inf for none")
    return float(value)


def rank_in(size: int, rank: Any, name: str) -> int:
    try:
        index = operator.index(rank)
    except TypeError:
        raise TypeError(f"{name} must be a rank, an integer from 0 to {size - 1}, not {rank!r}") from None
    if not 0 <= index < size:
        raise ValueError(f"{name} is {index}, but this group's ranks are 0 to {size - 1}")
    return index


def device_index(device: Any) -> int | None:
    """The GPU that an integer, "cuda:1", a torch device or a CuPy device stands for."""
    if device is None:
        return None
    text = str(getattr(device, "id", device)).strip().lower()
    if text in ("cpu", "cuda"):
        return None
    if match := re.fullmatch(r"(?:cuda:)?(\d+)", text):
        return int(match[1])
    raise ValueError(f'device must be the number of a GPU, such as 0 or "cuda:0", not {device!r}')


def checked_tag(tag: object) -> Tag:
    """`tag` in plain types, so that equal tags are spelt alike."""
    if type(tag) is str and len(tag) <= _LONGEST_TAG:
        return tag
    plain = tuple(map(_tag_part, tag)) if isinstance(tag, tuple) else _tag_part(tag)
    if (sum(map(_length, plain)) if isinstance(plain, tuple) else _length(plain)) > _LONGEST_TAG:
        raise ValueError(f"a tag may have at most {_LONGEST_TAG} characters or digits: use a shorter one")
    return plain


def _length(part: str | int) -> int:
    if isinstance(part, str):
        return len(part) or 1
    # Python refuses to spell out a huge number.
    return len(str(part)) if part.bit_length() <= 4 * _LONGEST_TAG else _LONGEST_TAG + 1


def _tag_part(part: object) -> str | int:
    if isinstance(part, str):
        return str.__str__(part)
    if isinstance(part, (int, numbers.Integral)):
        return int(part)
    raise TypeError(f"a tag must be a string, an int or a tuple of them, not {part!r}")


@functools.lru_cache(maxsize=4096)
def tag_key(tag: object) -> int:
    """What stands for a tag on the wire."""
    return digest_of(tag, 59)
