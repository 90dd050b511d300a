"""Becoming a member: of a new group by rendezvous, or of a running one by admission."""
