"""What the engine tells its group. A ticket is whatever the group gave with the operation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

#: The low bits of an untagged collective's stamp are a code for the task or thread that issued it.
TASK_BITS = 23
#: The code that a rank passes on once it has seen one that differs from its own.
DISPUTED = (1 << TASK_BITS) - 1


class EngineEvents(Protocol):
    def finished(self, ticket: Any, /) -> None:
        """The host's part of an operation is done."""

    def starting(self, ticket: Any, /) -> None:
        """A message has met its receive: its backend's part may start."""

    def matched(self, ticket: Any, peer: int, /) -> None:
        """A receive has found its message."""

    def mismatched(self, ticket: Any, peer: int, detail: str = "", /) -> None: ...

    def lost(self, ticket: Any, peer: int, /) -> None:
        """The operation needs a link that `peer` has closed."""

    def crashed(self, ticket: Any, error: BaseException, /) -> None: ...

    def disputed(self, ticket: Any, /) -> Iterator[Any]:
        """The ranks' codes differ. Gives a program to run before the collective counts as finished."""

    def crossed(self, ticket: Any, culprits: tuple[int, ...], detail: str, /) -> None:
        """That program has raised `Crossed`."""

    def waiting(self) -> None:
        """The engine is going to sleep, or has finished a collective in which it slept."""
