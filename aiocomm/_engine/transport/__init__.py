"""One-way links between two ranks: shared memory within a host, and TCP between hosts."""
