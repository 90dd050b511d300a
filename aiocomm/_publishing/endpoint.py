"""What a publisher and a subscriber have in common on the caller's thread."""

from __future__ import annotations

from datetime import timedelta
from typing import Any, Generic, TypeVar

from aiocomm._group import init_process_group
from aiocomm._group.settings import seconds
from aiocomm._publishing.background import BackgroundEnd
from aiocomm._publishing.channel import Credentials

End = TypeVar("End", bound=BackgroundEnd)


class SyncEndpoint(Generic[End]):
    """Each time that it is entered, it gets a new half in the background."""

    def __init__(
        self, kind: str, token: str | None, timeout: float | timedelta, options: dict[str, Any]
    ) -> None:
        if options:
            init_process_group(**{"world_size": 2, "join": False, **options}).close()
        self._kind, self._credentials, self._timeout = kind, Credentials(token), seconds(timeout)
        self._end: End | None = None
        self._entered = False

    def _check_not_open(self) -> None:
        if self._entered:
            raise RuntimeError(f"this {self._kind} is open already")

    def _opened(self) -> End:
        if self._end is None:
            raise RuntimeError(
                f"enter the {self._kind} first, with `async with`, or in aiocomm.blocking `with`"
            )
        return self._end

    async def _close(self) -> None:
        if self._entered:
            self._entered = False
            await self._opened().close().wait()
