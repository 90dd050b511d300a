"""A store in a file that several processes share.

The file is a log of the writes, in the wire format. Each client replays it into a table of its own,
and holds the file's lock from reading the end of the log until it has added to it.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import fcntl
import os
import queue
import struct
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Self

from aiocomm.errors import RendezvousError
from aiocomm.runtime import forking
from aiocomm.store import wire
from aiocomm.store.arguments import Timeout
from aiocomm.store.base import DEFAULT_TIMEOUT, Store, pauses, within
from aiocomm.store.errors import StoreConnectionError
from aiocomm.store.memory import settle
from aiocomm.store.table import Table, Waiter
from aiocomm.store.wire import Op

_MAGIC = b"aiocomm store 1\n"
#: The magic and a random identity, by which we notice a new file at the same path.
_HEADER_SIZE = len(_MAGIC) + 16
#: A record's length, the checksum of that length, and the checksum of its request.
_RECORD = struct.Struct("<III")
_WRITES = frozenset(
    {Op.SET, Op.MULTI_SET, Op.COMPARE_SET, Op.ADD, Op.APPEND, Op.DELETE_KEY, Op.QUEUE_PUSH, Op.QUEUE_POP}
)
_IDLE_SECONDS = 1.0


def _record_head(size: int, checksum: int) -> bytes:
    return _RECORD.pack(size, zlib.crc32(size.to_bytes(4, "little")), checksum)


@dataclass(eq=False)
class _Job:
    request: wire.Request
    future: asyncio.Future[Any]


class _Journal:
    """The file and our copy of its contents. One thread uses it at a time."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._header = b""
        self._end = 0
        self._table = Table()
        self._outcomes: list[tuple[_Job, object]] = []
        self.waiting: dict[_Job, Waiter] = {}

    def withdraw(self, job: _Job) -> None:
        if waiter := self.waiting.pop(job, None):
            self._table.withdraw(waiter)

    def run(self, jobs: list[_Job]) -> None:
        """Catch up and do `jobs`. BlockingIOError means that another client has the lock."""
        try:
            with self._locked() as file:
                self._catch_up(file)
                records = [record for job in jobs if (record := self._do(job))]
                self._end += file.write(b"".join(records))
        except BlockingIOError:
            raise
        except (OSError, ValueError, wire.ProtocolError, RendezvousError) as error:
            kind = StoreConnectionError if isinstance(error, OSError) else RendezvousError
            involved = {*jobs, *self.waiting, *(job for job, _ in self._outcomes)}
            self._outcomes = [
                (job, kind(f"cannot use {self._path!r} as a store: {error}")) for job in involved
            ]
            self.waiting.clear()
            self._header = b""  # Our table may be ahead of the file.
        # Only now is it safe to say that a write has landed.
        for job, outcome in self._outcomes:
            self.waiting.pop(job, None)
            settle(job.future, outcome)
        self._outcomes.clear()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        # Opening it each time is what makes NFS show us the others' writes.
        with open(self._path, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                yield file
            finally:
                # After a failed flush, closing writes again, so the lock has to last until then.
                file.flush()
                # Closing alone would leave it locked by a child that was forked just now.
                fcntl.flock(file, fcntl.LOCK_UN)

    def _catch_up(self, file: BinaryIO) -> None:
        file.seek(0)
        header = file.read(_HEADER_SIZE)
        if not header:
            header = _MAGIC + os.urandom(_HEADER_SIZE - len(_MAGIC))
            file.write(header)
        if not header.startswith(_MAGIC) or len(header) < _HEADER_SIZE:
            raise RendezvousError("it holds something else. Give a path that is new or empty")
        if header != self._header:
            self._header, self._end, self._table = header, _HEADER_SIZE, Table()
            for job in self.waiting:
                self._park(job)
        file.seek(self._end)
        while len(head := file.read(_RECORD.size)) == _RECORD.size:
            size, _, checksum = _RECORD.unpack(head)
            intact = head == _record_head(size, checksum)
            record = file.read(size) if intact else b""
            if intact and len(record) < size:
                break
            request = next(wire.read_requests(bytearray(record))) if zlib.crc32(record) == checksum else None
            if request is None or request[0] not in _WRITES:
                raise RendezvousError(
                    f"it is damaged at byte {self._end}. Delete it, and start the job again"
                )
            self._table.execute(*request)
            self._end += _RECORD.size + size
        if head:  # A writer died part of the way through.
            file.truncate(self._end)

    def _do(self, job: _Job) -> bytes | None:
        if job.future.done():
            return None
        try:
            result = self._table.execute(*job.request)
        except ValueError as error:
            self._outcomes.append((job, error))
            return None
        if result is None:
            self._park(job)
            return None
        self._outcomes.append((job, result))
        if job.request[0] not in _WRITES or result == []:
            return None
        record = b"".join(wire.encode_request(*job.request))
        return _record_head(len(record), zlib.crc32(record)) + record

    def _park(self, job: _Job) -> None:
        self.waiting[job] = self._table.park(
            *job.request, lambda result: self._outcomes.append((job, result))
        )


class FileStore(Store):
    """A store in the file at `path`, on a file system with working locks. Any loop or thread may use it.

    The file is created, for this user alone, on first use, and is never deleted.
    """

    def __init__(self, path: str | os.PathLike[str], *, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
        super().__init__(timeout)
        self.path = os.path.abspath(os.path.expanduser(os.fsdecode(path)))
        self.url = "file://" + self.path.replace("%", "%25")
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pid = forking.pid
        self._journal = _Journal(self.path)
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._abandoned: collections.deque[_Job] = collections.deque()
        self._futures: set[asyncio.Future[Any]] = set()
        self._working = threading.Lock()  # Held for the thread, from before it starts.

    async def _execute(self, op: Op, fields: list[bytes], number: int, timeout: float) -> Any:
        if self._pid != forking.pid:
            self._start_afresh()
        job = _Job((op, fields, number), asyncio.get_running_loop().create_future())
        self._futures.add(job.future)
        try:
            if self._closed:
                raise self._closed_error()
            self._jobs.put(job)
            if self._working.acquire(blocking=False):
                threading.Thread(target=self._work, name="aiocomm-file-store", daemon=True).start()
            async with within(timeout):
                return await job.future
        finally:
            self._futures.discard(job.future)
            if job.future.cancelled():
                self._abandoned.append(job)

    def _work(self) -> None:
        """Do all the I/O, since any of it can block on a network file system."""
        while True:
            self._serve_until_idle()
            self._working.release()
            if self._closed or self._jobs.empty() or not self._working.acquire(blocking=False):
                return

    def _serve_until_idle(self) -> None:
        jobs: list[_Job] = []
        backoff = pauses(0.0005, 0.02)
        while not self._closed:
            while self._abandoned:
                self._journal.withdraw(self._abandoned.popleft())
            busy = bool(jobs or self._journal.waiting)
            try:
                jobs.append(self._jobs.get(timeout=next(backoff) if busy else _IDLE_SECONDS))
                backoff = pauses(0.0005, 0.02)
            except queue.Empty:
                if not busy:
                    return
            jobs += [self._jobs.get() for _ in range(self._jobs.qsize())]
            jobs = [job for job in jobs if not job.future.done()]
            with contextlib.suppress(BlockingIOError):
                if not self._closed and (jobs or self._journal.waiting):
                    self._journal.run(jobs)
                    jobs = []

    async def clone(self) -> Self:
        """Another client of the same file. It does not wait."""
        twin = self._twin()
        twin._start_afresh()
        return twin

    def close_now(self) -> None:
        super().close_now()
        if self._pid == forking.pid:
            for future in list(self._futures):
                settle(future, self._closed_error())
