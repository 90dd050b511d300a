"""Catches two tasks that issue untagged collectives in one order here and in another on a peer.

Their arrays often have one shape, so signatures match and both would get the wrong sum. Each
rootless collective therefore carries a hash of its task's coroutine. Where two ranks' hashes differ
and each also runs the other's coroutine, the tasks have crossed. Otherwise the ranks just run
different programs.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import weakref
from collections.abc import Callable
from typing import Any

from aiocomm.backends.cpu.events import TASK_BITS
from aiocomm.group.settings import digest_of
from aiocomm.membership import Session
from aiocomm.runtime import monitor

# The ranks that each task has issued for. Several ranks of a group may share a loop, and one rank's
# tasks are not another's.
_ranks_served: weakref.WeakKeyDictionary[asyncio.Task[Any], set[tuple[str, int]]] = (
    weakref.WeakKeyDictionary()
)


@functools.lru_cache(maxsize=1024)
def _hash(name: str) -> int:
    return (digest_of(name, TASK_BITS) or 1) if name else 0


def _name(task: asyncio.Task[Any]) -> str:
    return getattr(task.get_coro(), "__qualname__", "")


class Races:
    def __init__(self, session: Session, resume: Callable[[], None]) -> None:
        """`resume` is called on the loop when a peer has answered."""
        #: The last task that issued anything, with its coroutine's name and hash.
        self.task: Callable[[], object] = lambda: None
        self.name = ""
        self.hash = 0
        self._session = session
        self._place = (session.roster.group_id, session.roster.rank)
        self._resume = resume
        self._harmless: set[tuple[int, int, int]] = set()
        self._asked: dict[tuple[int, int, int], concurrent.futures.Future[bool]] = {}
        session.answer = lambda question: bool(self._running(int(question)))

    def switch_to(self, task: asyncio.Task[Any] | None) -> None:
        self.task = (lambda: None) if task is None else weakref.ref(task)
        self.name = "" if task is None else _name(task)
        self.hash = _hash(self.name)
        if task is not None:
            _ranks_served.setdefault(task, set()).add(self._place)

    def compare(self, own: str, peer: int, theirs: int) -> str | None:
        """How the tasks have crossed, or "" if they have not, or None until the peer has answered."""
        key = (peer, _hash(own), theirs)
        if key in self._harmless:
            return ""
        answer = self._asked.get(key)
        if answer is not None and not answer.done():
            return None
        other = self._running(theirs)
        if other and answer is None:
            loop = self._session.recorder.loop
            answer = self._asked[key] = self._session.ask(peer, str(_hash(own)))
            answer.add_done_callback(lambda _: monitor.notify(loop, self._resume))
            return None
        if answer is not None and (answer.cancelled() or answer.exception()):
            return None  # the peer is gone, and the group is about to break
        if other and answer is not None and answer.result():
            return (
                f"tasks {own}() and {other}() issued their collectives in one order on rank "
                f"{self._place[1]} and in the other on rank {peer}: give each task's calls their own tag="
            )
        self._harmless.add(key)
        return ""

    def _running(self, wanted: int) -> str:
        """The name of this rank's coroutine with that hash, if it has one. Any thread."""
        recorder = self._session.recorder
        names = {entry.task for entry in list(recorder.pending.values())}
        for task in asyncio.all_tasks(recorder.loop):
            served = [place for place in tuple(_ranks_served.get(task, ())) if place[0] == self._place[0]]
            if not served or self._place in served:
                names.add(_name(task))
        return next((name for name in names if _hash(name) == wanted), "")
