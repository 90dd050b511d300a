"""Matches messages to receives, with no I/O.

A message goes to the earliest receive that names its tag, and its sender or anyone. Messages of one
sender and tag form a line, and only the first is on offer: if its receive is withdrawn, it is still next.
"""

from __future__ import annotations

import bisect
from collections import OrderedDict, deque
from collections.abc import Iterator
from operator import attrgetter

from aiocomm._engine.op import Message, RecvOp


class Matcher:
    def __init__(self) -> None:
        #: The lines, by tag and then sender.
        self.lines: dict[int, dict[int, deque[Message]]] = {}
        #: The receives that wait. Most are matched before another comes, so the newest is not yet filed.
        self._newest: RecvOp | None = None
        self._filed: dict[tuple[int | None, int], OrderedDict[int, RecvOp]] = {}

    def post(self, receive: RecvOp) -> None:
        """Receives must come in the order of their `number`."""
        if (older := self._newest) is not None:
            self._filed.setdefault((older.peer, older.tag), OrderedDict())[older.number] = older
        self._newest = receive

    def unpost(self, receive: RecvOp) -> None:
        if receive is self._newest:
            self._newest = None
            return
        del self._filed[key := (receive.peer, receive.tag)][receive.number]
        if not self._filed[key]:
            del self._filed[key]

    def take_receive(self, peer: int, tag: int) -> RecvOp | None:
        """The earliest receive that waits for this peer or for anyone. It waits no longer."""
        if self._filed:
            named, anyone = self._filed.get((peer, tag)), self._filed.get((None, tag))
            queue = anyone if not named or (anyone and next(iter(anyone)) < next(iter(named))) else named
            if queue:
                self.unpost(earliest := next(iter(queue.values())))
                return earliest
        receive = self._newest
        if receive is None or receive.tag != tag or (receive.peer != peer and receive.peer is not None):
            return None
        self._newest = None
        return receive

    def enqueue(self, message: Message) -> None:
        """Put a message in its line, or back in its old place there."""
        line = self.lines.setdefault(message.tag, {}).setdefault(message.peer, deque())
        if not line or line[-1].arrival < message.arrival:
            line.append(message)
        else:
            bisect.insort(line, message, key=attrgetter("arrival"))

    def dequeue(self, message: Message) -> None:
        by_peer = self.lines[message.tag]
        by_peer[message.peer].remove(message)
        if not by_peer[message.peer]:
            del by_peer[message.peer]
            if not by_peer:
                del self.lines[message.tag]

    def drop(self, tag: int, peer: int | None) -> list[Message]:
        """Remove the messages of this tag, from `peer` or from all, that are not `taken`. Gives them."""
        dropped: list[Message] = []
        for sender, line in self.lines.pop(tag, {}).items():
            if peer in (None, sender):
                dropped += [message for message in line if not message.taken]
                line = deque([message for message in line if message.taken])
            if line:
                self.lines.setdefault(tag, {})[sender] = line
        return dropped

    def clear(self) -> list[object]:
        """Remove everything. Gives what holds it."""
        held = [*self.lines.values(), *self._filed.values()]
        self.lines, self._newest, self._filed = {}, None, {}
        return held

    def match(self, peer: int, tag: int) -> tuple[Message, RecvOp] | None:
        """Pair the first of that line with a receive. It is then `taken`, and stays in the line."""
        line = self.lines[tag].get(peer) if tag in self.lines else None
        if not line or line[0].taken or (receive := self.take_receive(peer, tag)) is None:
            return None
        line[0].taken = True
        return line[0], receive

    def senders(self, tag: int) -> list[int]:
        """Those with a message of this tag, in the order that their first ones arrived."""
        by_peer = self.lines.get(tag, {})
        return sorted(by_peer, key=lambda peer: by_peer[peer][0].arrival)

    def has_messages_for(self, receive: RecvOp) -> bool:
        by_peer = self.lines.get(receive.tag, {})
        return bool(by_peer) if receive.peer is None else receive.peer in by_peer

    def receives(self) -> list[RecvOp]:
        filed = [receive for queue in self._filed.values() for receive in queue.values()]
        return filed if self._newest is None else [*filed, self._newest]

    def messages(self) -> Iterator[Message]:
        return (message for by_peer in self.lines.values() for line in by_peer.values() for message in line)
