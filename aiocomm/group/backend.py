"""One generation's backend, made when the first array needs it, and its view of the group."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable, Sequence

from aiocomm.backends.protocol import Backend, Operation
from aiocomm.group.settings import Settings
from aiocomm.membership import Session


class BackendHost:
    """It is the backend's `BackendContext`."""

    def __init__(
        self,
        session: Session,
        settings: Settings,
        succeed: Callable[[Operation], None],
        fail: Callable[[Operation | None, str, bool], None],
    ) -> None:
        self.rank = session.roster.rank
        self.world_size = len(session.roster.cards)
        self.loop = session.recorder.loop
        self.succeed = succeed
        self._fail = fail
        self._session = session
        self._settings = settings
        self._creating = threading.Lock()
        self.backend: Backend | None = settings.plugin(self) if settings.plugin else None

    @property
    def broken(self) -> bool:
        return self._session.cause is not None

    def fail(self, operation: Operation | None, reason: str, *, timed_out: bool = False) -> None:
        self._fail(operation, reason, timed_out)

    def exchange(
        self, key: str, value: bytes, ranks: Sequence[int] | None = None
    ) -> concurrent.futures.Future[list[bytes]]:
        return self._session.exchange(key, value, ranks)

    def when_broken(self, callback: Callable[[], None]) -> None:
        self._session.when_broken(callback)

    def gpu(self) -> int:
        """The group's GPU, for arrays that arrive before this rank has given one."""
        if self._settings.device is None:
            import _cuda

            self._settings.device = _cuda.current_device()
        return self._settings.device

    def prepare(self, operation: Operation) -> None:
        """Any thread."""
        operation.prepared = (self.backend or self._create(operation)).prepare(operation)

    def _create(self, operation: Operation) -> Backend:
        from aiocomm.backends.cuda import CudaBackend

        with self._creating:
            if self._settings.device is None:
                views = (*operation.sources, *operation.targets)
                self._settings.device = next((view.device for view in views), None)
            if self.backend is None:
                self.backend = CudaBackend(self, self.gpu(), self._settings.backend != "nccl")
            return self.backend
