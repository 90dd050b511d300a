"""What the engine tells its group. A ticket is whatever the group gave with the operation."""

from __future__ import annotations

from typing import Any, Protocol

#: The low bits of a collective's stamp are a hash of the coroutine that issued it, or zero.
TASK_BITS = 16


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

    def tasks_agree(self, ticket: Any, peer: int, theirs: int, /) -> bool:
        """Whether a collective that another coroutine issued on `peer` may go on now."""

    def waiting(self) -> None:
        """The engine is going to sleep, or has finished a collective in which it slept."""
