"""Frames that belong to no collective's order: messages, and the announcements of tags."""
