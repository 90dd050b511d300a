"""Collectives and messages on the CPU: algorithms, the engine that drives them, and links."""
