"""Moves the data of arrays on the host. It is a state machine behind one lock, and knows no event loop."""
