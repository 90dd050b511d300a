"""Copies the ranks' output to ours, with the rank before each line.

The copying has a thread of its own: a slow reader holds up the ranks that print, as it would any
program, and never the launcher's answer to a signal or a failure.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import re
import select
import threading
from collections.abc import Callable

#: An unfinished line is held this long for its end, then shown as it is: it may be a prompt.
_HOLD_SECONDS = 0.5
_REDRAW_SECONDS = 0.05
#: A longer line goes out in pieces, and another rank's line may come between them.
LONGEST_LINE = 32 << 20
_PIPE_BYTES = 1 << 16
_BEFORE_TEXT = re.compile(rb"\n(?=.)|\r(?=[^\r\n])", re.DOTALL)


class Page:
    """Lays several writers' text out so that no line mixes two. It does no I/O."""

    def __init__(self) -> None:
        #: The writer whose line is unfinished.
        self.writer: object = None
        self._at_margin = True

    def lay_out(self, writer: object, prefix: bytes, text: bytes) -> bytes:
        """The bytes to show for `text`, which is not empty."""
        start = b""
        if self.writer not in (None, writer):
            start, self._at_margin = b"\n", True
        # A progress bar returns to the margin and draws over the prefix, so it gets a new one.
        if self._at_margin and not text.startswith(b"\r") and not (self.writer is writer and text[0] == 10):
            start += prefix
        self.writer = None if text.endswith(b"\n") else writer
        self._at_margin = text.endswith((b"\n", b"\r"))
        return start + _BEFORE_TEXT.sub(rb"\g<0>" + prefix, text)


class _OutputSource:
    """One rank's stdout or stderr."""

    def __init__(self, pipe: int, target: int, worker: str, prefix: bytes) -> None:
        self.pipe, self.target, self.worker, self.prefix = pipe, target, worker, prefix
        self.held = bytearray()
        self.timer: asyncio.TimerHandle | None = None


class Output:
    """The launcher's stdout and stderr. `on_broken` is called, on the copying thread, if one fails."""

    def __init__(self, on_broken: Callable[[OSError], object]) -> None:
        self._on_broken = on_broken
        self._pages = {1: Page(), 2: Page()}
        if os.path.sameopenfile(1, 2):
            self._pages[2] = self._pages[1]
        self._sources: set[_OutputSource] = set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="aiocomm-output", daemon=True).start()

    def pipe_to(self, target: int, worker: str, prefix: str) -> int:
        """A descriptor, the caller's to close, whose data goes to `target` (1 or 2) with `prefix`."""
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._loop.call_soon_threadsafe(self._open, _OutputSource(reading, target, worker, prefix.encode()))
        return writing

    def set_prefix(self, worker: str, prefix: str) -> concurrent.futures.Future[None]:
        """Change the prefix of `worker`'s pipes, after the lines that it has printed so far."""
        return asyncio.run_coroutine_threadsafe(self._set_prefix(worker, prefix.encode()), self._loop)

    def say(self, message: str) -> None:
        """Print a line of the launcher's own, after what the ranks have printed so far."""
        self._loop.call_soon_threadsafe(self._say, f"{message}\n".encode(errors="backslashreplace"))

    def finish(self) -> concurrent.futures.Future[None]:
        """Copy what is left in the pipes, and close them."""
        return asyncio.run_coroutine_threadsafe(self._finish(), self._loop)

    async def _set_prefix(self, worker: str, prefix: bytes) -> None:
        for source in [source for source in self._sources if source.worker == worker]:
            self._read(source)
            source.prefix = prefix

    async def _finish(self) -> None:
        for source in list(self._sources):
            while self._read(source):
                pass
            if source in self._sources:
                self._close(source)

    def _say(self, line: bytes) -> None:
        for source in list(self._sources):
            self._read(source)
        self._write(2, self._pages[2].lay_out(self, b"aiocomm run: ", line))

    def _open(self, source: _OutputSource) -> None:
        self._sources.add(source)
        self._loop.add_reader(source.pipe, self._read, source)

    def _close(self, source: _OutputSource) -> None:
        self._sources.remove(source)
        self._loop.remove_reader(source.pipe)
        os.close(source.pipe)
        if source.held or self._pages[source.target].writer is source:
            source.held += b"\n"
            self._show(source, len(source.held))

    def _read(self, source: _OutputSource) -> bool:
        try:
            data = os.read(source.pipe, _PIPE_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._close(source)
            return False
        source.held += data
        if (end := data.rfind(b"\n")) >= 0:
            self._show(source, len(source.held) - len(data) + end + 1)
        if len(source.held) > LONGEST_LINE or self._pages[source.target].writer is source:
            self._show(source, len(source.held))
        if source.held and source.timer is None:
            delay = _REDRAW_SECONDS if b"\r" in data[end + 1 :] else _HOLD_SECONDS
            source.timer = self._loop.call_later(delay, self._show_unfinished, source, len(source.held))
        return True

    def _show_unfinished(self, source: _OutputSource, held_before: int) -> None:
        held = len(source.held)
        # A long line that is still pouring in is no prompt, and is worth keeping whole.
        if held - held_before >= _PIPE_BYTES // 16:
            source.timer = self._loop.call_later(_HOLD_SECONDS, self._show_unfinished, source, held)
        else:
            self._show(source, held)

    def _show(self, source: _OutputSource, length: int) -> None:
        if source.timer is not None:
            source.timer.cancel()
            source.timer = None
        if length:
            text = bytes(source.held[:length])
            del source.held[:length]
            self._write(source.target, self._pages[source.target].lay_out(source, source.prefix, text))

    def _write(self, target: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(target, rest) :]
            except BlockingIOError:
                select.select([], [target], [])
            except OSError as error:
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), target)
                self._on_broken(error)
