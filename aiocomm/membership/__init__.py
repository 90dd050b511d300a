"""Who is in a group: joining, liveness, failure notices and recovery, all on the monitor thread."""

from aiocomm.membership.joining import join
from aiocomm.membership.mailbox import Events
from aiocomm.membership.member import Member
from aiocomm.membership.roster import Card, Membership, Roster
from aiocomm.membership.session import Session

__all__ = ["Card", "Events", "Member", "Membership", "Roster", "Session", "join"]
