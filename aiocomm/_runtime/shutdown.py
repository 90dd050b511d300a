"""Like `atexit`, but later: the program's own hooks may use its groups, whenever they were registered."""

from __future__ import annotations

import atexit
import logging
import os
from collections.abc import Callable
from typing import TypeVar

Action = TypeVar("Action", bound=Callable[[], object])

#: Whether each must wait for the rest.
_actions: dict[Callable[[], object], bool] = {}
_armed_in = 0


class _Trigger:
    """`atexit` drops its functions' arguments once the last function has returned."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    def __del__(self) -> None:
        while _actions and self._pid == os.getpid():
            newest_first = list(_actions.items())[::-1]
            for action, _ in sorted(newest_first, key=lambda item: item[1]):
                try:
                    if _actions.pop(action, None) is not None:
                        action()
                except BaseException:  # even after Ctrl-C, the loops must stop before the interpreter does
                    logging.getLogger("aiocomm").exception("closing at exit failed")


def register(action: Action, *, last: bool = False) -> Action:
    """Call `action` at exit, before those registered earlier. With `last`, after all without it."""
    global _armed_in
    _actions[action] = last
    if _armed_in != os.getpid():
        _armed_in = os.getpid()
        atexit.register(id, _Trigger())
    return action


def unregister(action: Callable[[], object]) -> None:
    _actions.pop(action, None)
