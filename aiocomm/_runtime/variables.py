"""Reading environment variables as people write them."""

from __future__ import annotations

import os
import re

from aiocomm._errors import RendezvousError

_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def text(name: str) -> str | None:
    """A variable without the spaces around it, or None if it is unset or empty."""
    return os.environ.get(name, "").strip() or None


def flag(name: str) -> bool:
    """Whether a yes-or-no variable is on."""
    value = text(name) or "0"
    if value.lower() not in _FLAGS:
        raise RendezvousError(f"{name} is {value!r}; set it to 1 or 0")
    return _FLAGS[value.lower()]


def integer(name: str, lowest: int, highest: int = 2**31 - 1) -> int | None:
    """A whole-number variable, or None if it is unset or empty."""
    value = text(name)
    if value is None:
        return None
    if not re.fullmatch(r"[+-]?[0-9]{1,10}", value) or not lowest <= int(value) <= highest:
        raise RendezvousError(f"{name} is {value!r}; set it to a whole number from {lowest} to {highest}")
    return int(value)
