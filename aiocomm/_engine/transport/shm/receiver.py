"""The receiving end of a link within a host."""

from __future__ import annotations

import mmap
import os
from typing import Any

import numpy as np

from aiocomm._engine.transport.link import (
    EXTRA,
    NOTHING,
    PIECE,
    Array,
    Form,
    LinkEnded,
    LinkUser,
    Receiver,
)
from aiocomm._engine.transport.shm.ring import (
    ENTRUSTED,
    HEADER,
    LENT,
    LOAN,
    NO_RING,
    PLACE_BITS,
    PLACE_MASK,
    RECEIVER_ASLEEP,
    RELEASED,
    REVOKED,
    SENDER_ASLEEP,
    SLOTS,
    STARTS,
    WEAKLY_ORDERED,
    WORDS,
    WRITING,
    ShmLink,
    Spares,
)

_CACHED_FORMS = 256
_WHOLE = Form(NOTHING.dtype, ())  # asks `take` for an entrusted array


class ShmReceiver(ShmLink, Receiver):
    _asleep = RECEIVER_ASLEEP

    def __init__(self, peer: int, user: LinkUser, spares: Spares, spins: int) -> None:
        super().__init__(peer, user, spares, spins)
        self._files: list[Array] = []  # the ring, then the sender's blocks
        #: By place: the whole buffer under None, and views of it by form.
        self._views: list[dict[Form | None, Array]] = [{} for _ in range(LENT)]
        self._bytes = NO_RING  # of the ring
        self._place = 0  # of the bytes that await `release`
        self._trouble: OSError | None = None

    def take(self, form: Form | None = None) -> Array | None:
        count, words = self._count, self._words
        if words is NO_RING:
            return self.take(form) if self._find_file(0) else self._nothing_yet()
        at = WORDS[count % SLOTS]
        if words[at] <= count:
            for _ in self._spins:
                if words[at] > count:
                    break
            else:
                return self._nothing_yet()
        if WEAKLY_ORDERED:
            self._fence()
        user = self.user
        if words[at + 1] != user.stamp and not user.admits(self.peer, words[at + 1]):
            return None
        where = words[at + 2]
        place = where & PLACE_MASK
        if place >= LENT or form is _WHOLE:
            return self._take_loan(at * 8 + HEADER - EXTRA, place, where >> PLACE_BITS, form)
        self._count = count + 1
        if form is None:
            self._place = place
        else:
            # Such frames are answered before the ring can fill, so nobody is asleep waiting for this.
            words[RELEASED] = count
            if place >= SLOTS:
                self._spares.owned.append(self._spares.known[place])
        view = self._views[place].get(form)
        if view is None:
            view = self._new_view(place, form)
        return view if form else view[: where >> PLACE_BITS]

    def take_entrusted(self) -> Array | None:
        """The bytes of the array that the next frame entrusts. If it is of another kind, none, and it stays.

        `take` passes over such a frame, which declines it.
        """
        return self.take(_WHOLE)

    def write(self, part: Array, start: int, piece: Array) -> None:
        """Put up to `PIECE` bytes into `part` of the entrusted array, which begins at element `start`."""
        words = self._words
        words[WRITING] = 1 + start * piece.itemsize
        self._lock.release()  # `_fence`, without the call
        self._lock.acquire()
        try:
            if words[REVOKED]:
                raise LinkEnded(self.peer)
            part[...] = piece
        finally:
            if WEAKLY_ORDERED:
                self._fence()
            words[WRITING] = 0

    def notice_end(self) -> None:
        if self.sock is not None:
            self._read_socket()

    def extra(self) -> memoryview:
        end = STARTS[(self._count - 1) % SLOTS] + HEADER
        return self._bytes[end - EXTRA : end]

    def release(self) -> None:
        words = self._words
        if WEAKLY_ORDERED:
            self._fence()
        if self._place == LENT:
            if words[REVOKED]:
                raise LinkEnded(self.peer)
        elif self._place >= SLOTS:
            self._spares.owned.append(self._spares.known[self._place])
        self._place = 0
        words[RELEASED] = self._count
        self._lock.release()
        self._lock.acquire()
        if words[SENDER_ASLEEP]:
            self._ring_bell(SENDER_ASLEEP)

    def close(self) -> None:
        super().close()
        self._files, self._views, self._bytes = [], [], NO_RING

    def _nothing_yet(self) -> Array | None:
        # `ended` is only ever set before a poll, so whatever the peer wrote has been seen.
        if self.ended:
            raise LinkEnded(self.peer)
        return None

    def _new_view(self, place: int, form: Form | None) -> Array:
        views = self._views[place]
        if len(views) == _CACHED_FORMS:
            views.clear()
        memory: Any
        _, memory, start = self._spares.known.get(place) or (0, self._files[0], STARTS[place] + HEADER)
        shape, dtype = (form.shape, form.dtype) if form else ((PIECE,), np.dtype(np.uint8))
        view = views[form] = np.ndarray(shape, dtype, memory, start)
        return view

    def _take_loan(self, notes: int, place: int, size: int, form: Form | None) -> Array | None:
        if form is _WHOLE and place != ENTRUSTED:
            return NOTHING
        self._count += 1
        self._place = LENT
        if form is not _WHOLE and place == ENTRUSTED:
            self.release()
            return self.take(form)
        block, offset = LOAN.unpack_from(self._bytes, notes)
        if len(self._files) <= 1 + block:
            self._find_file(1 + block)
        memory: Array = self._files[1 + block]
        return memory[offset : offset + size]

    def _find_file(self, index: int) -> bool:
        if len(self._files) <= index and self.sock is not None:
            self._read_socket()
        if self._trouble is not None:
            raise self._trouble
        return len(self._files) > index

    def _accept_file(self, descriptor: int | None) -> None:
        if descriptor is None:
            self._trouble = OSError("too many open files to accept shared memory: raise `ulimit -n`")
            return
        is_ring = not self._files
        try:
            memory = mmap.mmap(descriptor, 0)
        except OSError as error:
            self._trouble = error
            return
        finally:
            os.close(descriptor)
        self._files.append(np.frombuffer(memory, np.uint8))
        if is_ring:
            self._spares.add(memory, ours=False)
            self._bytes = memoryview(memory)
            self._words = self._bytes.cast("q")
            # We may have been armed before there was a flag to raise. A spare doorbell is harmless.
            self._words[RECEIVER_ASLEEP] = 1
            self._fence()
