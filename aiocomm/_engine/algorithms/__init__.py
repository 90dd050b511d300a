"""The collectives, each a generator over links that never block."""
