"""Catches two tasks that issue untagged collectives in one order here and in another on a peer.

Their arrays often have one shape, so signatures match and both would get the wrong sum. Each
rootless collective therefore carries a hash of its task's coroutine. Where two ranks' hashes differ
and each also runs the other's coroutine, the tasks have crossed. Otherwise the ranks just run
different programs. If the other tasks did not exist yet, the first sum is already wrong, but the very
next collective then shows the same two coroutines swapped, and fails.

In a blocking group, threads take the place of tasks.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from aiocomm.backends.cpu.events import TASK_BITS
from aiocomm.diagnostics import Entry
from aiocomm.diagnostics.stacks import thread_name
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
        self._threaded = False
        # By peer and the two hashes: our coroutine, and the last call on which it met the other.
        self._harmless: dict[tuple[int, int, int], tuple[str, object]] = {}
        self._asked: dict[tuple[int, int, int], concurrent.futures.Future[bool]] = {}
        session.answer = lambda question: bool(self._running(int(question)))

    def switch_to(self, task: asyncio.Task[Any] | None) -> None:
        self.task = (lambda: None) if task is None else weakref.ref(task)
        self.name = "" if task is None else _name(task)
        self.hash = _hash(self.name)
        if task is not None:
            _ranks_served.setdefault(task, set()).add(self._place)

    def switch_to_thread(self, name: str) -> None:
        """The next call is made for a thread, whichever task carries it."""
        task = asyncio.current_task(self._session.recorder.loop)
        self.task = (lambda: None) if task is None else weakref.ref(task)
        self.name, self.hash, self._threaded = name, _hash(name), True

    def compare(self, entry: Entry, peer: int, theirs: int) -> str | None:
        """How the tasks have crossed, or "" if they have not, or None until the peer has answered."""
        own, call = entry.task, (entry.signature, entry.seq)
        key = (peer, _hash(own), theirs)
        other: str | None
        other, earlier = self._harmless.get((peer, theirs, _hash(own)), ("", None))
        if earlier != (entry.signature, entry.seq - 1) or entry.signature.op == "barrier":
            other = "" if key in self._harmless else self._compare_notes(key)
        if other is None:
            return None
        if not other:
            self._harmless[key] = (own, call)
            return ""
        kind, pair = (
            ("thread", f"{own} and {other}") if self._threaded else ("task", f"{own}() and {other}()")
        )
        return (
            f"{kind}s {pair} issued their collectives in one order on rank "
            f"{self._place[1]} and in the other on rank {peer}: give each {kind}'s calls their own tag="
        )

    def _compare_notes(self, key: tuple[int, int, int]) -> str | None:
        """The name of the peer's coroutine if each rank runs the other's, or None until that is known."""
        peer, own, theirs = key
        answer = self._asked.get(key)
        if answer is None:
            if not self._running(theirs):
                return ""
            loop = self._session.recorder.loop
            answer = self._asked[key] = self._session.ask(peer, str(own))
            answer.add_done_callback(lambda _: monitor.notify(loop, self._resume))
            return None
        if not answer.done() or answer.cancelled() or answer.exception():
            return None  # if the peer is gone, the group is about to break
        return self._running(theirs) if answer.result() else ""

    def _running(self, wanted: int) -> str:
        """The name of this rank's coroutine with that hash, if it has one. Any thread."""
        recorder = self._session.recorder
        names = {entry.task for entry in list(recorder.pending.values())}
        for task in asyncio.all_tasks(recorder.loop):
            served = [place for place in tuple(_ranks_served.get(task, ())) if place[0] == self._place[0]]
            if not served or self._place in served:
                names.add(_name(task))
        if self._threaded and self._has_own_process():  # otherwise a thread could be any rank's
            names.update(thread_name(*thread) for thread in sys._current_frames().items())
        return next((name for name in names if _hash(name) == wanted), "")

    def _has_own_process(self) -> bool:
        cards = self._session.roster.cards
        return sum(card.process == cards[self._place[1]].process for card in cards) == 1
