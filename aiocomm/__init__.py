"""Collective communication for asyncio."""
