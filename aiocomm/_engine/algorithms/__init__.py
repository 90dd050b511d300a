"""The collectives on the host, as generators over a lane's links. `select` chooses among them.

Each algorithm states its cost for p ranks and n bytes in the largest buffer: the steps, which are
frames that wait for one another, and the bytes that a rank sends.

Every algorithm begins on the butterfly, or by sending a frame to every rank. So ranks that disagree
about a call always exchange a frame and find out, whichever algorithms they chose. And a rank that
gets through has heard, directly or not, that every other rank made the same call.
"""
