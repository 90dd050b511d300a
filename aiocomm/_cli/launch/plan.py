"""What the user asked `aiocomm run` to do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Plan:
    """The options of one host's launcher, checked and with defaults filled in."""

    command: list[str]
    program: str
    local_size: int
    hosts: int
    node_rank: int | None  # None: dealt by arrival
    host: str
    port: int  # 0: any free one
    job: str
    on_failure: Literal["stop", "continue", "respawn"]
    max_restarts: int
    grace: float
    shutdown_timeout: float
    timeout: float
