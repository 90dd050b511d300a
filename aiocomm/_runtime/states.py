"""Enums with a table of transitions."""

from __future__ import annotations

import enum
from typing import Any, Self


class Machine(enum.StrEnum):
    """Its members are states. One that `allow` does not name is final."""

    successors: tuple[Self, ...]

    def __init__(self, *_: object) -> None:
        self.successors = ()

    @classmethod
    def allow(cls, **table: str) -> None:
        """For each state's name, the names of those that may follow it."""
        for name, successors in table.items():
            cls[name].successors = tuple(cls[each] for each in successors.split())

    def to(self, state: Machine) -> Any:
        """`state`, if it may follow this one."""
        if state not in self.successors:
            raise RuntimeError(f"{type(self).__name__} cannot go from {self} to {state}")
        return state
