"""One generation's backend, made when the first array needs it, and its view of the group."""

from __future__ import annotations

import asyncio
import concurrent.futures
import importlib
from collections.abc import Callable, Sequence

import _cuda
from aiocomm._compat import Lock
from aiocomm._control import ControlClient
from aiocomm._group.settings import Settings
from aiocomm.backends.protocol import Backend, Operation


class BackendHost:
    """It is the backend's `BackendContext`."""

    def __init__(
        self,
        control: ControlClient,
        settings: Settings,
        succeed: Callable[[Operation], None],
        fail: Callable[[Operation | None, str, bool], None],
    ) -> None:
        self.rank = control.view.rank
        self.world_size = len(control.view.peers)
        self.loop = control.recorder.loop
        self.succeed = succeed
        self._fail = fail
        self._control = control
        self._settings = settings
        self._creating = Lock()
        self.backend: Backend | None = settings.plugin(self) if settings.plugin else None

    @property
    def broken(self) -> bool:
        return self._control.cause is not None

    def fail(self, operation: Operation | None, reason: str, *, timed_out: bool = False) -> None:
        self._fail(operation, reason, timed_out)

    def exchange(
        self, key: str, value: bytes, ranks: Sequence[int] | None = None
    ) -> concurrent.futures.Future[list[bytes]]:
        return self._control.exchange(key, value, ranks)

    def when_broken(self, callback: Callable[[], None]) -> None:
        self._control.when_broken(callback)

    def prepare(self, operation: Operation) -> None:
        """Any thread."""
        operation.prepared = (self.backend or self._create(operation)).prepare(operation)

    def _create(self, operation: Operation) -> Backend:
        from aiocomm.backends.cuda import CudaBackend, CudaOptions

        settings, views = self._settings, (*operation.sources, *operation.targets)
        with self._creating:
            if self.backend is None:
                device = settings.choose_device(views[0].device or 0)
                self.backend = CudaBackend(
                    self, device, CudaOptions(settings.backend != "nccl", settings.widen)
                )
            return self.backend


async def preload(settings: Settings) -> None:
    """On a machine with a GPU, do the slow imports and start `device` now, and not in the first operation."""
    if settings.plugin is None and _cuda.installed() is not None:
        importlib.import_module("aiocomm.backends.cuda")
        await asyncio.to_thread(_cuda.preload, settings.device)
