"""Noticing that a rank has gone, and collecting the report on a failure."""
