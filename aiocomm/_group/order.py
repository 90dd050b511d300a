"""Catches tasks or threads that issue untagged collectives in one order here and in another on a peer.

Their arrays often have one shape, so the signatures match and all would get wrong results. Each call
therefore carries a short code for its issuer. Equal codes end the matter. If any differ, every rank
learns of it within the collective, and before anyone gets the result they exchange what they know and
reach one finding (see `crossing`). Issuers found innocent share a code from then on.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
import sys
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from types import CodeType
from typing import Any, TypeAlias, TypeVar

import msgspec
import numpy as np

from aiocomm._control import ControlClient
from aiocomm._diagnostics import Cause, printable
from aiocomm._diagnostics.snapshot import call_site
from aiocomm._engine.algorithms import select
from aiocomm._engine.lane import Crossed, Lane, Program
from aiocomm._engine.op import DISPUTED, digest_of
from aiocomm._engine.transport.link import Link
from aiocomm._group import callers
from aiocomm._group.callers import Caller
from aiocomm._group.crossing import PATIENCE, Doubt, Evidence, Identity, Siblings, distinct, find_crossing
from aiocomm._runtime import monitor

T = TypeVar("T")

#: A check under way, with no I/O. It yields bytes, to be sent every rank's in return, or seconds to wait.
Check: TypeAlias = Generator[bytes | float, Any, None]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05
_JOINER, _ANONYMOUS = 0, 1


def _code_of(*facts: object) -> int:
    return digest_of(facts, 32) % DISPUTED


@functools.cache
def _script() -> int:
    """The same for processes that run one script, wherever each host keeps it."""
    path = Path(getattr(sys.modules["__main__"], "__file__", ""))
    return digest_of(path.read_bytes() if path.is_file() else sys.orig_argv, 63)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Issuer:
    """A caller's part in one sequence of calls."""

    caller: Caller
    #: What its current call carries, and what its next one will.
    code: int = 0
    next_code: int = 0
    #: The number of its first call, and of the last one at which it took over from another issuer.
    first: int | None = None
    latest: int = -1
    #: Stands for its place among the callers of its function, at its first call.
    place: int = 0
    #: The task that awaited it at its first call. Two tasks can cross by way of such helpers.
    waiter: Issuer | None = None
    #: Before Python 3.12 `wait_for` makes a task of what is only a step of the waiting task.
    is_step: bool = False
    #: Whether it may issue for this rank, once that has been looked into.
    ours: bool | None = None


class CheckedCall(msgspec.Struct):
    """What a check needs to know of this rank's call."""

    issuer: Issuer
    number: int
    group: Any
    members: Sequence[int]
    code: CodeType
    offset: int
    deadline: float


class OrderChecker:
    """One rank's check of one sequence of calls that match in order. It needs the engine's lock."""

    def __init__(self, control: ControlClient, joiner: Caller, members: tuple[int, ...] = ()) -> None:
        """The sequence is the group's untagged collectives, or else its `new_group` calls for `members`."""
        #: The last task that called, and the name of its coroutine.
        self.task: Callable[[], asyncio.Task[Any] | None] = _no_task
        self.name = ""
        #: Its issuer, if the next call needs no `identify`.
        self.steady: Issuer | None = None
        peers = control.view.peers
        self._alone = len(peers) == 1
        self._shared = sum(peer.process == peers[control.view.rank].process for peer in peers) > 1
        self._sequence = control.view.group_id, members
        self._caller: Caller | None = None
        self._joiner = Issuer(joiner, _JOINER, _JOINER)
        self._anonymous = Issuer(callers.ANONYMOUS, _ANONYMOUS, _ANONYMOUS)
        # An issuer refers to its caller, so the task or thread is what keeps both here.
        self._issuers: weakref.WeakKeyDictionary[Any, Issuer] = weakref.WeakKeyDictionary()
        self._by_first: weakref.WeakValueDictionary[tuple[int, str], Issuer] = weakref.WeakValueDictionary()
        #: By function, those yet to issue as of the last census, oldest first.
        self._lines: dict[str, OrderedDict[Issuer, None]] = defaultdict(OrderedDict)
        self._newest_task = -1
        self._loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()
        self._threaded = False
        #: Functions whose callers have been waited for in vain.
        self._cleared: set[str] = set()

    # Issuing

    def switch_to(self, task: asyncio.Task[Any] | None, caller: Caller | None = None) -> None:
        """The next call is `task`'s, or else one that it makes for `caller`."""
        self.task = _no_task if task is None else weakref.ref(task)
        if caller is not None and caller is self._caller:
            return
        self.name = caller.function if caller else getattr(task and task.get_coro(), "__qualname__", "")
        self._caller, self.steady = caller, None

    def identify(self, number: int, group: object) -> Issuer:
        """The issuer of this call, with its `code` up to date."""
        if self._alone:
            self.steady = self._anonymous
            return self._anonymous
        caller = self._caller or callers.of_task(self.task())
        issuer = self._note_call(caller, number, group)
        if issuer.first != number:
            self.steady = issuer
            return issuer
        waiter, issuer.is_step = caller.waiter()
        if waiter is not None:
            issuer.waiter = self._note_call(waiter, number, group)
            issuer.code = _code_of(issuer.code, issuer.waiter.code)
        return issuer

    def _note_call(self, caller: Caller, number: int, group: object) -> Issuer:
        if caller.loop is not None and (loop := caller.loop()) is not None:
            self._loops.add(loop)
        elif caller.function:
            self._threaded = True
        issuer = self._issuer_of(caller)
        issuer.code, issuer.latest, issuer.ours = issuer.next_code, number, True
        caller.sequence = self._sequence
        if issuer.first is not None or issuer in (self._joiner, self._anonymous) or caller.runner is None:
            return issuer
        line = self._line_with(issuer)
        older, crowded = 0, len(line) > 1
        ahead = itertools.takewhile(lambda other: other is not issuer, () if caller.age is None else line)
        for other in list(ahead):
            if not (other.caller.alive and self._is_ours(other, group)):
                del line[other]
            elif other.caller.age is not None and other.caller.key == caller.key:
                older += 1
        line.pop(issuer, None)
        issuer.code = issuer.place = _code_of(caller.function, older, caller.labels if crowded else ())
        issuer.first, issuer.next_code = number, _code_of(number)
        self._by_first[number, caller.function] = issuer
        return issuer

    def _issuer_of(self, caller: Caller) -> Issuer:
        if caller is self._joiner.caller and caller.function:
            return self._joiner
        runner = caller if caller.runner is None else caller.runner()
        if not caller.function:
            return self._anonymous
        issuer = None if runner is None else self._issuers.get(runner)
        if issuer is None or issuer.caller is not caller:
            code = _code_of(caller.function) if caller.runner is None else 0
            issuer = Issuer(caller, code, code)
            if runner is not None:
                self._issuers[runner] = issuer
        return issuer

    def _line_with(self, issuer: Issuer) -> OrderedDict[Issuer, None]:
        """A census takes time for every task, so it is skipped where no older one can be unknown."""
        caller = issuer.caller
        if issuer not in self._lines[caller.function]:
            if caller.loop is not None and caller.age == self._newest_task + 1:
                self._newest_task += 1
            else:
                self._take_census()
            self._lines[caller.function][issuer] = None
        return self._lines[caller.function]

    def _take_census(self) -> None:
        everyone = [caller for loop in self._loops for caller in callers.of_loop(loop)]
        self._newest_task = max((caller.age or -1 for caller in everyone), default=-1)
        if self._threaded:
            everyone += callers.of_threads()
        self._lines.clear()
        for caller in sorted(everyone, key=lambda caller: caller.age or 0):
            issuer = self._issuer_of(caller)
            if issuer.first is None and issuer not in (self._joiner, self._anonymous):
                self._lines[caller.function][issuer] = None

    def _is_ours(self, issuer: Issuer, group: Any) -> bool:
        """A task that holds only other groups will not use this one. Beside other ranks, it must hold it."""
        if issuer.ours is None:
            own, near = issuer.caller.holds(type(group))
            if self._shared:
                issuer.ours = {each for each in own or near if each.name == group.name} == {group}
            else:
                issuer.ours = not own or group in own | near
        return issuer.ours

    # Checking

    def check(self, call: CheckedCall) -> Check:
        """Every rank runs this for the same call. It raises `Crossed` on all of them or on none."""
        issuer = call.issuer
        waiter = issuer.waiter if issuer.first == call.number else None
        own = [self._identity(each, call) for each in (issuer, waiter) if each is not None]
        said = yield from _share(own, list[Identity])
        issuers = [identities[0] for identities in said]
        yield from self._weigh(call, issuer, issuers)
        if waiter is not None and all(
            len(each) == 2 and each[0].function == own[0].function for each in said
        ):
            yield from self._weigh(call, waiter, [identities[1] for identities in said])
        # Calls that follow from the same issuers need no check.
        firsts = [
            (each.function, each.joined, call.number if _is_new(each) else each.first) for each in issuers
        ]
        issuer.code = issuer.next_code = _code_of(firsts)

    def _identity(self, issuer: Issuer, call: CheckedCall) -> Identity:
        caller, joiner = issuer.caller, self._joiner.caller
        started = caller.direct and issuer is not self._joiner and not issuer.is_step and not self._shared
        # Beneath a joiner that is no task, each rank's main task would seem to have been started.
        started = started and joiner.alive and (caller.loop is None or joiner.loop is not None)
        return Identity(
            printable(caller.function, 200),
            caller.loop is not None,
            call_site(call.code, call.offset, call.code.co_filename).location,
            issuer is self._joiner,
            None if issuer.first == call.number else issuer.first,
            digest_of((_script(), joiner.function), 63) if started else None,
            caller.labels,
            issuer.place if issuer.first == call.number else 0,
        )

    def _weigh(self, call: CheckedCall, issuer: Issuer, identities: list[Identity]) -> Check:
        if all(each.joined or not each.function for each in identities):
            return
        kinds, own = distinct(identities), self._identity(issuer, call)
        began, pause = monotonic(), _FIRST_PAUSE
        awaited: set[str] = set()
        while True:
            evidence = self._evidence(call, issuer, own, kinds)
            waited, limit = monotonic() - began, (call.deadline - began) / 2
            over = [doubt for doubt, seconds in PATIENCE.items() if waited >= min(seconds, limit)]
            evidence = msgspec.structs.replace(evidence, outwaited=max(over, default=Doubt.NONE))
            found = yield from _share(evidence, Evidence)
            finding = find_crossing(call.members, identities, found)
            outwaited = finding.doubt <= max(each.outwaited for each in found)
            if finding.doubt is Doubt.CERTAIN or (finding.doubt is Doubt.LIKELY and outwaited):
                raise Crossed(finding.culprits, finding.text)
            if outwaited or (finding.doubt is Doubt.POSSIBLE and finding.functions <= self._cleared):
                self._cleared |= awaited
                return
            awaited |= finding.functions
            yield pause
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _evidence(self, call: CheckedCall, issuer: Issuer, own: Identity, kinds: list[Identity]) -> Evidence:
        if not own.function:
            return Evidence()
        strangers = {each.function for each in kinds if _is_new(each) and not _is_twin(each, own)}
        if strangers:
            self._take_census()
        unissued = functools.cache(functools.partial(self._unissued, call))
        rivals = []
        for position, other in enumerate(kinds):
            found = self._rivals(issuer, own, other, unissued)
            if doubt := max((_doubt_of(rival, issuer, call.number) for rival in found), default=Doubt.NONE):
                rivals.append((position, doubt))
        inside = {*issuer.caller.functions(), call.code.co_qualname}
        inline = sorted({each.function for each in kinds} & inside - {own.function})
        siblings = None
        if _is_new(own) and own.function in strangers:
            siblings = self._siblings(issuer.caller, unissued(own.function), call.number)
        return Evidence(tuple(rivals), tuple(inline), siblings)

    def _unissued(self, call: CheckedCall, function: str) -> list[Issuer]:
        """The issuers of this function that had made no call before this one, and have not made this one."""
        since = [
            issuer
            for (first, name), issuer in self._by_first.items()
            if first > call.number and name == function
        ]
        waiting = [each for each in self._lines.get(function, ()) if self._is_ours(each, call.group)]
        return since + waiting

    def _rivals(
        self, issuer: Issuer, own: Identity, other: Identity, unissued: Callable[[str], list[Issuer]]
    ) -> Iterator[Issuer]:
        """Those here, other than `issuer`, that could be the counterpart of `other`."""
        found: Sequence[Issuer | None]
        if other.joined:
            found = [self._joiner]
        elif other.first is not None:
            found = [self._by_first.get((other.first, other.function))]
        elif other.function != own.function or not _is_new(own):
            found = unissued(other.function)
        elif _is_twin(other, own):
            found = []
        else:
            found = [each for each in unissued(own.function) if _resembles(each.caller, other, own)]
        return (each for each in found if each is not None and each is not issuer)

    def _siblings(self, caller: Caller, unissued: list[Issuer], number: int) -> Siblings | None:
        if caller.age is None:
            return None
        aged = [(each.caller.age, each) for each in unissued if each.caller.key == caller.key]
        older = [each for age, each in aged if age is not None and age < caller.age]
        younger = [each for age, each in aged if age is not None and age > caller.age]
        preoccupied = any(
            each.caller.sequence not in (None, self._sequence) or _is_idle_worker(each.caller)
            for each in older + younger
        )
        return Siblings(len(older), len(younger), sum(each.latest > number for each in older), preoccupied)


def _no_task() -> None:
    return None


def _is_new(identity: Identity) -> bool:
    return bool(identity.function) and not identity.joined and identity.first is None


def _is_twin(other: Identity, own: Identity) -> bool:
    return _is_new(own) and (other.function, other.place) == (own.function, own.place)


def _resembles(caller: Caller, other: Identity, own: Identity) -> bool:
    """Whether `caller` has one of the labels in which `other` differs from `own`."""
    return any(a == b != c for a, b, c in zip(caller.labels, other.labels, own.labels, strict=False))


def _is_idle_worker(caller: Caller) -> bool:
    """Which of several workers takes the next item from a queue is a matter of timing."""
    return "Queue.get" in caller.functions()


def _doubt_of(rival: Issuer, issuer: Issuer, number: int) -> Doubt:
    if rival.latest > number:
        return Doubt.CERTAIN
    if not rival.caller.alive:
        return Doubt.NONE
    alike = rival.caller.function == issuer.caller.function
    return Doubt.POSSIBLE if alike and _is_idle_worker(rival.caller) else Doubt.LIKELY


def _share(value: T, kind: type[T]) -> Generator[bytes, list[bytes], list[T]]:
    """Every rank's value."""
    everyones = yield msgspec.msgpack.encode(value)
    decoded = {each: msgspec.msgpack.decode(each, type=kind) for each in set(everyones)}
    return [decoded[each] for each in everyones]


def _resume(check: Check, answer: object) -> bytes | float | None:
    try:
        return check.send(answer)
    except StopIteration:
        return None


class _Alarm(Link):
    """Lets a program sleep, as it would on a link, until the loop has run and some time has passed."""

    def __init__(self, lane: Lane, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        super().__init__(lane.rank, lane)
        self._lane = lane
        monitor.notify(loop, loop.call_later, seconds, lane.reactor.post, self._ring)

    def arm(self) -> None:
        pass

    disarm = arm

    def _ring(self) -> None:
        self.ended = True
        self._lane.wake()


def run_on_lane(check: Check, lane: Lane, loop: asyncio.AbstractEventLoop) -> Program:
    """As the last part of the collective that is being checked."""
    answer: list[bytes] | None = None
    while (step := _resume(check, answer)) is not None:
        if not isinstance(step, bytes):
            alarm = _Alarm(lane, loop, step)  # what the check waits for is the loop's other tasks
            while not alarm.ended:
                yield (alarm,)
            continue
        own, sizes = np.array([len(step)], np.int64), np.empty(lane.size, np.int64)
        gather = select.allgather_of(lane.rank, lane.topology, [own.nbytes] * lane.size)
        yield from gather(lane, (own.view(np.uint8), sizes.view(np.uint8)))
        lengths = sizes.tolist()
        joined = np.empty(sum(lengths), np.uint8)
        gather = select.allgather_of(lane.rank, lane.topology, lengths)
        yield from gather(lane, (np.frombuffer(step, np.uint8), joined))
        ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        answer = [joined[start:end].tobytes() for start, end in ends]


async def run_on_control_links(check: Check, control: ControlClient, timeout: float) -> None:
    """Over the control links of a group that has just been formed. Cancelling abandons the check."""
    answer: list[bytes] | None = None
    while (step := _resume(check, answer)) is not None:
        if isinstance(step, bytes):
            exchange = asyncio.wrap_future(control.exchange("order", step))
            # The report of a timeout ends the exchange, and names the ranks that do not answer.
            alarm = exchange.get_loop().call_later(timeout, control.fail, Cause("timeout", control.view.rank))
            try:
                answer = await exchange
            finally:
                alarm.cancel()
        else:
            await asyncio.sleep(step)
