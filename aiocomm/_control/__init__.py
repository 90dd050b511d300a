"""Who is in a group: joining, liveness, failure notices and recovery, all on the monitor thread."""

from aiocomm._control.joining import join
from aiocomm._control.mailbox import Events
from aiocomm._control.member import Member
from aiocomm._control.roster import Card, Membership, Roster
from aiocomm._control.session import Session

__all__ = ["Card", "Events", "Member", "Membership", "Roster", "Session", "join"]
