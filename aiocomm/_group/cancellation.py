"""The cancellation rules: a receive is withdrawn, and any other work breaks the group."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from aiocomm._compat import Canceller
from aiocomm._diagnostics import INTERRUPT, interrupted
from aiocomm._engine.receiving import Receive
from aiocomm._errors import AbortedError
from aiocomm._work import Work

if TYPE_CHECKING:
    from aiocomm._group.generation import Generation

# A loop that polls with a deadline shorter than the transfer would restart it for ever. So a message
# that has been interrupted this often may finish, unless its data stops coming for `_STALLED` seconds.
_INTERRUPTIONS = 2
_STALLED = 0.1


class Cancellation:
    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    def cancel(self, work: Work[Any], canceller: Canceller) -> bool:
        """Let go of `work`'s arrays, or return False if it will end in a moment instead."""
        generation = self._generation
        if canceller is Canceller.SIGNAL:
            generation.loop.call_soon(work.cancel)
            return False
        message = work._request.message
        if not isinstance(message, Receive):
            failure = generation.failure
            if interrupted():
                cause = failure.cause("exception", work, (generation.describer.rank,), INTERRUPT)
            else:
                cause = failure.cause("cancelled", work)
            failure.raise_at_once(cause, work)
            generation.end(work, "cancelled")
            return True
        offer = message.offer
        if canceller is Canceller.DEADLINE and offer and offer.interruptions >= _INTERRUPTIONS:
            # A backend's progress cannot be seen, so it gets twice as long each time.
            doublings = min(offer.interruptions - _INTERRUPTIONS, 8) if message.awaits_backend else 0
            generation.loop.call_later(_STALLED * 2**doublings, self._cancel_if_stalled, work, message.got)
            return False
        self._withdraw(work)
        return True

    def withdraw_receives(self) -> bool:
        """End the receives that no message has come for, and say whether others may yet have none."""
        generation, undecided = self._generation, False
        generation.engine.mailbox.wake()
        for work in list(generation.pending):
            message = work._request and work._request.message
            if not isinstance(message, Receive) or message.offer or generation.session.cause is not None:
                continue
            if generation.engine.receiving.has_offers_for(message):
                undecided = True
            else:
                self._withdraw(work)
                closed = AbortedError("the group was closed during this receive", work=work)
                generation.fail(work, closed, "cancelled")
        return undecided

    def _cancel_if_stalled(self, work: Work[Any], got: int) -> None:
        if work.done():
            return
        if work._request.message.got > got:
            self._generation.loop.call_later(
                _STALLED, self._cancel_if_stalled, work, work._request.message.got
            )
        else:
            self._withdraw(work)
            asyncio.Future.cancel(work)

    def _withdraw(self, work: Work[Any]) -> None:
        generation, request = self._generation, work._request
        engine, backend = generation.engine, generation.host.backend
        if request.message.ticket is not None and not engine.mailbox.halted:
            if request.message.awaits_backend and backend is not None:
                backend.withdraw(request.operation)
            engine.receiving.withdraw(request.message)
        generation.end(work, "cancelled")
