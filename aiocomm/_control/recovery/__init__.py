"""Agreeing on the next generation."""
