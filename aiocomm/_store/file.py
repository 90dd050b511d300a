"""A store in a file that several processes share.

The file is a log of the writes, in the wire format. Each client replays it into a table of its own.
A writer appends its request and takes the result from the replay, so clients agree on one history
even where the lock does not reach other hosts, as long as appends do not overlap.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import fcntl
import os
import queue
import stat
import struct
import tempfile
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from aiocomm import _net as net
from aiocomm._errors import RendezvousError
from aiocomm._net.tasks import pauses, within
from aiocomm._runtime import forking
from aiocomm._store import wire
from aiocomm._store.base import DEFAULT_TIMEOUT, Store, StoreConnectionError, Timeout
from aiocomm._store.memory import StoreTable, Waiter, added, settle
from aiocomm._store.wire import StoreOp

_MAGIC = b"aiocomm store 1\n"
#: The magic and a random identity, by which we notice a new file at the same path.
_HEADER_SIZE = len(_MAGIC) + 16
#: A record's length, the checksum of that length, and the checksum of its request.
_RECORD = struct.Struct("<III")
_WRITES = frozenset(
    {
        StoreOp.SET,
        StoreOp.MULTI_SET,
        StoreOp.COMPARE_SET,
        StoreOp.ADD,
        StoreOp.APPEND,
        StoreOp.DELETE_KEY,
        StoreOp.QUEUE_PUSH,
        StoreOp.QUEUE_POP,
    }
)
_OVERWRITTEN = "writes to it have been cut off or overwritten. Delete it, and start the job again"
_IDLE_SECONDS = 1.0
#: How long an unfinished record must stay as it is before its writer is taken to have died.
_TORN_SECONDS = 0.1
_MOUNTS = Path("/proc/self/mountinfo")
#: With these, NFS hosts overwrite each other's appends, and nothing in the file shows it.
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=posix"}


# The kernel's lock is the whole process's, and closing any descriptor of the file drops it.
_in_use: dict[tuple[int, str], object] = {}


def _record_head(size: int, checksum: int) -> bytes:
    return _RECORD.pack(size, zlib.crc32(size.to_bytes(4, "little")), checksum)


def _read_record(file: BinaryIO) -> bytes | None:
    """The next request, or None if it is not all there. Empty for a second header."""
    start, head = file.tell(), file.read(_RECORD.size)
    if len(head) < _RECORD.size:
        return None
    if _MAGIC.startswith(head):  # Two clients found the file empty at once.
        return b"" if len(head + file.read(_HEADER_SIZE - len(head))) == _HEADER_SIZE else None
    size, _, checksum = _RECORD.unpack(head)
    if head != _record_head(size, checksum):
        raise _damaged(start)
    if len(record := file.read(size)) < size:
        return None
    if zlib.crc32(record) != checksum:
        raise _damaged(start)
    return record


def _damaged(position: int) -> RendezvousError:
    return RendezvousError(f"it is damaged at byte {position}. Delete it, and start the job again")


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
        self._torn: tuple[int, int] | None = None
        self._torn_since = 0.0
        self._table = StoreTable()
        self._outcomes: list[tuple[_Job, object]] = []
        self.waiting: dict[_Job, Waiter] = {}

    def withdraw(self, job: _Job) -> None:
        if waiter := self.waiting.pop(job, None):
            self._table.withdraw(waiter)

    def run(self, jobs: list[_Job]) -> None:
        """Catch up and do `jobs`. BlockingIOError means that another client has the lock."""
        try:
            with _locked(self._path) as descriptor:
                self._begin(descriptor)
                self._catch_up(descriptor)
                live = [job for job in jobs if not job.future.done()]
                self._write(descriptor, [job for job in live if job.request[0] in _WRITES])
                for job in live:
                    if job.request[0] not in _WRITES:
                        self._execute(job.request, job)
        except BlockingIOError:
            self._settle()
            raise
        except (OSError, ValueError, net.ProtocolError, RendezvousError) as error:
            kind = StoreConnectionError if isinstance(error, OSError) else RendezvousError
            involved = {*jobs, *self.waiting, *(job for job, _ in self._outcomes)}
            self._outcomes = [
                (job, kind(f"cannot use {self._path!r} as a store: {error}")) for job in involved
            ]
            self.waiting.clear()
            self._header = b""
        # Only now that the file is closed is it safe to say that a write has landed.
        self._settle()

    def _settle(self) -> None:
        for job, outcome in self._outcomes:
            self.waiting.pop(job, None)
            settle(job.future, outcome)
        self._outcomes.clear()

    def _begin(self, descriptor: int) -> None:
        header = os.pread(descriptor, _HEADER_SIZE, 0)
        if not header or header != self._header:
            _check_file(descriptor, self._path)
            if not header:
                _append(descriptor, _MAGIC + os.urandom(_HEADER_SIZE - len(_MAGIC)))
                header = os.pread(descriptor, _HEADER_SIZE, 0)
            if not header.startswith(_MAGIC) or len(header) < _HEADER_SIZE:
                raise RendezvousError("it holds something else. Give a path that is new or empty")
            _make_private(descriptor)
            self._header, self._end, self._table = header, _HEADER_SIZE, StoreTable()
            for job in self.waiting:
                self._park(job)

    def _catch_up(self, descriptor: int) -> None:
        size = os.fstat(descriptor).st_size
        if size < self._end:
            raise RendezvousError(_OVERWRITTEN)
        self._replay(descriptor, size, {})
        if self._end < size:
            # The writer of this unfinished record has died, unless the lock failed to keep it out.
            if self._torn != (self._end, size):
                self._torn, self._torn_since = (self._end, size), time.monotonic()
            if time.monotonic() - self._torn_since < _TORN_SECONDS:
                raise BlockingIOError
            os.ftruncate(descriptor, self._end)

    def _replay(self, descriptor: int, stop: int, ours: Mapping[int, tuple[_Job, bytes]]) -> None:
        """Apply the whole records before `stop`. `ours` has those that we have just written, by position."""
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(self._end)
            while self._end < stop and (record := _read_record(file)) is not None:
                job, written = ours.get(self._end, (None, record))
                if record != written:
                    raise RendezvousError(_OVERWRITTEN)
                if record:
                    request = next(wire.read_requests(bytearray(record)))
                    if request is None or request[0] not in _WRITES:
                        raise _damaged(self._end)
                    self._execute(request, job)
                self._end = file.tell()

    def _write(self, descriptor: int, jobs: list[_Job]) -> None:
        records = {job: b"".join(wire.encode_request(*job.request)) for job in jobs if self._changes(job)}
        if not records:
            return
        data = b"".join(_record_head(len(record), zlib.crc32(record)) + record for record in records.values())
        position, ours = _append(descriptor, data), {}
        for job, record in records.items():
            ours[position] = job, record
            position += _RECORD.size + len(record)
        answered = len(self._outcomes)
        self._replay(descriptor, position, ours)
        if records.keys() - {job for job, _ in self._outcomes[answered:]}:
            raise RendezvousError(_OVERWRITTEN)

    def _changes(self, job: _Job) -> bool:
        """Whether a write belongs in the log. If not, it is answered."""
        op, fields, _ = job.request
        if op == StoreOp.QUEUE_POP and not self._table.queue_length(fields):
            self._outcomes.append((job, []))
            return False
        if op == StoreOp.ADD and isinstance(values := self._table.execute(StoreOp.GET, fields, 0), list):
            try:
                added(fields[0], values[0], 0)
            except ValueError as error:
                self._outcomes.append((job, error))
                return False
        return True

    def _execute(self, request: wire.Request, job: _Job | None) -> None:
        result: object
        try:
            result = self._table.execute(*request)
        except ValueError as error:
            result = error
        if job is not None:
            if result is None:
                self._park(job)
            else:
                self._outcomes.append((job, result))

    def _park(self, job: _Job) -> None:
        self.waiting[job] = self._table.park(
            *job.request, lambda result: self._outcomes.append((job, result))
        )


class FileStore(Store):
    """A store in the file at `path`, which processes of one user share. Any loop or thread may use it.

    The file is created, for this user alone, on first use, and is never deleted. `timeout` is the seconds
    that a call may take.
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

    async def _execute(self, op: StoreOp, fields: list[bytes], number: int, timeout: float) -> Any:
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


@contextlib.contextmanager
def _locked(path: str) -> Iterator[int]:
    """Open or create the file. BlockingIOError means that another client has the lock."""
    key, claim = (forking.pid, os.path.realpath(path)), object()
    if _in_use.setdefault(key, claim) is not claim:
        raise BlockingIOError
    try:
        # Opening it each time is what makes NFS show us the others' writes.
        with open(path, "a+b", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise RendezvousError("it is not a regular file")
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # On GPFS, flock would stay on this host.
            except PermissionError:  # POSIX allows either error for a lock that is held.
                raise BlockingIOError from None
            yield file.fileno()
    finally:
        del _in_use[key]


def _append(descriptor: int, data: bytes) -> int:
    """Write at the end, wherever that is by now, and give the position at which `data` begins."""
    if os.write(descriptor, data) < len(data):
        raise OSError("a write was cut short: check the free space and the quota")
    return os.lseek(descriptor, 0, os.SEEK_CUR) - len(data)


def _check_file(descriptor: int, path: str) -> None:
    """Refuse another user's file, and one on a mount that would lose writes."""
    status = os.fstat(descriptor)
    device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}"
    mounts = _MOUNTS.read_text(errors="replace") if _MOUNTS.exists() else ""  # A sandbox may have no /proc.
    for mount in map(str.split, mounts.splitlines()):
        if mount[2] == device and (options := _LOCAL_LOCKS.intersection(mount[-1].split(","))):
            raise RendezvousError(
                f"its file system is mounted with {min(options)}, so hosts would overwrite each other. "
                "Use a path on another file system, or a tcp:// store"
            )
    if not net.trusted_network() and status.st_uid != os.geteuid() and status.st_uid != _our_id_beside(path):
        raise RendezvousError(f"it belongs to another user (uid {status.st_uid}). Give a path of your own")


def _make_private(descriptor: int) -> None:
    """It may have been made beforehand, as by `touch`."""
    mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
    if mode & 0o077 and not net.trusted_network():
        with contextlib.suppress(PermissionError):  # The mount's options fix the modes of all its files.
            os.fchmod(descriptor, mode & 0o700)


def _our_id_beside(path: str) -> int | None:
    """A network file system may give our files another owner, as NFS does root's."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=Path(path).resolve().parent) as file:
        return os.fstat(file.fileno()).st_uid
    return None
