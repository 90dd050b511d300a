"""`split` and `new_group`: how the ranks of a group agree on a smaller one."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Generic, TypeVar

from aiocomm._control import Member
from aiocomm._diagnostics.recorder import Tag
from aiocomm._engine.lane import Crossed
from aiocomm._engine.op import digest_of
from aiocomm._errors import CommError
from aiocomm._group.callers import Caller, CallSite
from aiocomm._group.communicator import Communicator
from aiocomm._group.lifecycle import Lifecycle
from aiocomm._group.order import Check, CheckedCall, OrderChecker, run_on_control_links
from aiocomm._group.settings import Settings, checked_tag, rank_in, tag_key

Group = TypeVar("Group")


class Subgroups(Generic[Group]):
    """Each call names the `parent`, which it keeps open, and who made the call and where."""

    def __init__(
        self,
        life: Lifecycle,
        make: Callable[[Member, Settings], Group],
        lifecycle_of: Callable[[Group], Lifecycle],
    ) -> None:
        self._life, self._make, self._lifecycle_of = life, make, lifecycle_of
        self._splits = itertools.count()
        #: The generation that the next two count for.
        self._generation = 0
        #: How often `new_group` has been called, by members and tag.
        self._calls: Counter[tuple[tuple[int, ...], str]] = Counter()
        self._orders: dict[tuple[int, ...], tuple[OrderChecker, asyncio.Lock]] = {}

    async def split(
        self, parent: Group, caller: Caller, site: CallSite, color: object, key: int, tag: Tag | None
    ) -> Group | None:
        self._life.affinity.check()
        communicator = self._life.communicator
        choice = (color, operator.index(key), next(self._splits))
        op = communicator.variable.allgather_object(choice, False, "split")
        choices = await (work := communicator.issue_for(caller, op, None, tag, parent, site))
        if color is None:
            return None
        chosen = sorted((key, rank) for rank, (other, key, _) in enumerate(choices) if other == color)
        # Tagged calls are numbered for each tag, so rank 0's count is what tells them apart.
        label = f"split-{work.seq}" if tag is None else f"split-tagged-{choices[0][2]}"
        return await self._form([rank for _, rank in chosen], label, caller)

    async def new_group(
        self, parent: Group, caller: Caller, site: CallSite, ranks: Iterable[int], tag: Tag | None
    ) -> Group:
        self._life.require_open()
        communicator, settings = self._life.communicator, self._life.settings
        members = tuple(rank_in(communicator.size, rank, "each of ranks") for rank in ranks)
        if len(set(members)) < len(members):
            raise ValueError(f"ranks names a rank twice: {list(members)}")
        if communicator.rank not in members:
            raise ValueError(
                f"rank {communicator.rank} is not among {list(members)}: only those ranks call new_group"
            )
        tagged = "" if tag is None else f"{tag_key(checked_tag(tag)):x}-"
        self._require_healthy()
        if (generation := communicator.control.view.generation) != self._generation:
            self._generation, self._calls, self._orders = generation, Counter(), {}
        self._calls[members, tagged] += 1
        number = self._calls[members, tagged]
        label = f"new-{tagged}{number}"
        if tagged:
            return await self._form(list(members), label, caller)
        if members not in self._orders:
            self._orders[members] = (
                OrderChecker(communicator.control, settings.joiner, members),
                asyncio.Lock(),
            )
        order, turn = self._orders[members]
        order.switch_to(None, caller)
        issuer = order.identify(number, parent)
        async with turn:  # of two calls that have crossed, only the first may show it
            self._require_healthy()
            made = await self._form(list(members), label, caller)
            deadline = monotonic() + settings.timeout
            call = CheckedCall(issuer, number, parent, members, site.f_code, site.f_lasti, deadline)
            await _confirm(self._lifecycle_of(made), order.check(call), communicator)
        return made

    async def _form(self, ranks: list[int], label: str, joiner: Caller) -> Group:
        life = self._life
        try:
            member = await life.member.subgroup(
                ranks, f"{label}-{digest_of(ranks, 32):08x}", life.settings.timeout
            )
        except CommError as error:
            life.communicator.saw(error)
            raise
        return self._make(member, dataclasses.replace(life.settings, joiner=joiner))

    def _require_healthy(self) -> None:
        if (failure := self._life.communicator.failure).error is not None:
            failure.seen = True
            raise failure.error


async def _confirm(made: Lifecycle, check: Check, parent: Communicator) -> None:
    """Close the new group again, and break its parent, if its ranks asked for different groups."""
    try:
        await run_on_control_links(check, made.communicator.control, made.settings.timeout)
    except BaseException as error:
        if isinstance(error, Crossed):
            parent.mismatched(None, error.culprits, f"in new_group(), {error.detail}")
        made.communicator.failure.seen = True
        await made.close(0)
        if not isinstance(error, Crossed):
            raise
        await parent.failure.settled.wait()
        parent.failure.seen = True
        assert parent.failure.error is not None
        raise parent.failure.error from None
