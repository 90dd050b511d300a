"""Who is in a group: joining, liveness, failure notices and recovery, all on the monitor thread."""

from aiocomm._control.bootstrap import environment
from aiocomm._control.bootstrap.joining import join
from aiocomm._control.client import ControlClient, Member
from aiocomm._control.events import Events
from aiocomm._control.view import GroupView, Membership, PeerInfo

__all__ = [
    "ControlClient",
    "Events",
    "GroupView",
    "Member",
    "Membership",
    "PeerInfo",
    "environment",
    "join",
]
