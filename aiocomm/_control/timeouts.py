"""Every wait of the control plane that the user does not choose, in seconds."""

# Joining

#: For a caller to prove the group's secret.
HANDSHAKE = 10.0
#: For another host to accept a connection before ranks listen more widely, and before they give up.
REACH, LAST_REACH = 2.5, 4.5
#: The start that each of a member's addresses has on the next.
NEXT_ADDRESS = 0.1
#: Between a waiting rank's first checks that the store's address still leads to it, and its latest.
ADDRESS_CHECKS = (0.5, 5.0)
#: For the holder of a disputed rank to answer, or to finish closing.
RANK_PROBE = 2.0
#: For each step of giving a round up.
GIVING_UP = 0.5
#: For the ranks of a subgroup that has timed out to say whether they asked for it.
ROLL_CALL = 0.25
#: A group can work without its witnesses, so one that is out of reach holds it up for no longer.
WITNESS_DIAL = 1.0
#: How long the store, or a member that has just stopped, may hold up a new generation.
REGISTRATION, LATER_BARRIER = 1.0, 3.0
#: For a member to answer a newcomer before it tries another, and between its looks at the listing.
CONTACT, LISTING_REFRESH = 0.5, 0.1
#: How long a listing may name only the dead before the group is taken to have ended.
GROUP_ENDED = 1.0
#: For the launcher to take in a rank's new number. It needs longer only if its output is held up.
RANK_UPDATE = 0.25

# Noticing a failure

#: For a peer whose data link has closed to say why.
EXPLANATION = 2.0
#: For an abort's notice to leave, in case the process ends on the next line. That takes a tenth of a
#: millisecond unless the host is overloaded.
ABORT_NOTICE = 0.05
#: Ranks tend to leave together, and passing on each departure alone would cost N^2 log N messages.
STATUS_BATCH = 0.005
#: While the status of a rank that refuses our call is on its way from its neighbours.
STATUS_PAUSES = (0.03, 0.1, 0.3, 1.0)
#: While the other connections of a rank that has reset ours may yet close in good order.
RESET_PAUSES = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.03, 0.05, 0.1, 0.1)
#: For a launcher to tell all groups of a worker's end, and for one member to take that in.
ANNOUNCEMENT, ANNOUNCEMENT_ACK = 1.0, 0.1

# Reporting it

#: The collecting rank's wait for snapshots, and the others' wait for its report.
SNAPSHOTS, REPORT = 0.3, 0.44
#: The same, when the cause names the culprits and the snapshots only add detail.
BRIEF_SNAPSHOTS, BRIEF_REPORT = 0.04, 0.07
#: For a launcher to say how a dead rank ended.
EXIT_STATUS = 0.015
#: Added for the snapshots of ranks that could change which side of a mismatch is the minority.
DECIDING_SNAPSHOTS = 2.0
#: Before a rank that is not first in line starts to collect.
COLLECTOR_BACKOFF = 0.01
#: Before asking again for snapshots that showed nothing conclusive.
SNAPSHOT_RETRY = 0.03
#: Between two measurements of the network: longer than a kernel delays an acknowledgement.
LAG_PERIOD = 0.1
#: Added while data is unacknowledged, which is all that a cut link ever shows.
UNACKNOWLEDGED_LINK = 0.7
#: Added on a link that loses packets: three retransmissions in a row, and some.
LOSSY_LINK = 2.0

# Recovering

#: Before each attempt to serve a store on the port of one that has just died.
PORT_RELEASE = (0.0, 0.002, 0.02)
AGREEMENT_TICK = 0.05
#: Between a leader's polls, and without an answer before a rank counts as silent.
HEARTBEAT, SILENCE = 0.25, 1.0
#: For a rank already blamed for a timeout to become ready.
BLAMED_GRACE = 3.0
#: For a rank to reach a peer before their link counts as broken.
LINK_GRACE = 3.0
#: Attempts to reach a peer overlap, since TCP waits for seconds before it sends a lost request again.
LINK_PROBE_PERIOD, LINK_PROBE = 0.4, 3.0
#: For something to answer at the address of a member whose connection has closed.
DEATH_PROBE = 1.0

# Leaving

#: For a finalizer to say goodbye.
FINALIZER = 1.5
#: For the other ranks to leave too, before a thread keeps the process for the sake of its store.
LEAVING_TOGETHER = 0.02
#: How long a broken group's store is kept up. Its ranks may be stuck, or go on without its host.
STORE_AFTER_FAILURE = 2.0
