"""A blocking function takes the arguments of its async twin, so they are explained only there."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])


def documented_like(twin: object, summary: str | None = None) -> Callable[[F], F]:
    """Gives a function the docstring of `twin`, with `summary` in place of its first paragraph."""

    def decorate(function: F) -> F:
        first, gap, rest = (inspect.getdoc(twin) or "").partition("\n\n")
        function.__doc__ = (summary or first) + gap + rest
        return function

    return decorate
