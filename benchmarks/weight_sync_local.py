"""Weight sync within one host when every element changes, beside a bare copy and a bare TCP connection.

    python benchmarks/weight_sync_local.py --servers 1 2

A push lasts from the call of `publish` until the last server has the weights, in new memory.
"""

import argparse
import asyncio
import multiprocessing
import socket
import time
from statistics import median

import harness
import numpy as np
import uvloop
import xxhash
from tabulate import tabulate

import aiocomm

#: As large as distilgpt2 in float32.
SHAPE = (312, 1 << 18)
WARM_UP, PUSHES = 3, 9
_forking = multiprocessing.get_context("fork")


async def serve(pipe):
    async with aiocomm.Subscriber(pipe.recv()) as subscriber:
        for version in range(1, WARM_UP + PUSHES + 1):
            weights = await subscriber.receive()
            arrived = time.monotonic()
            pipe.send((arrived, all(row[0] == row[-1] == version for row in weights)))
        pipe.recv()  # Others may still be fetching from it.


async def publish(pipes):
    weights, seconds = np.zeros(SHAPE, np.uint32), []
    async with aiocomm.Publisher() as publisher:
        for pipe in pipes:
            pipe.send(publisher.address)
        await publisher.wait_for_subscribers(len(pipes))
        for _ in range(WARM_UP + PUSHES):
            weights += 1
            began = time.monotonic()
            await publisher.publish(list(weights))
            arrivals, right = zip(*[await asyncio.to_thread(pipe.recv) for pipe in pipes], strict=True)
            if not all(right):
                raise SystemExit("a server's weights are not the trainer's")
            seconds.append(max(arrivals) - began)
        for pipe in pipes:
            pipe.send(None)
    return median(seconds[WARM_UP:])


def push(count):
    ours, theirs = zip(*[multiprocessing.Pipe() for _ in range(count)], strict=True)
    for pipe in theirs:
        _forking.Process(target=lambda pipe=pipe: uvloop.run(serve(pipe)), daemon=True).start()
    return uvloop.run(publish(ours))


def timed(function):
    seconds = []
    for _ in range(WARM_UP + PUSHES):
        began = time.monotonic()
        function()
        seconds.append(time.monotonic() - began)
    return median(seconds[WARM_UP:])


def copy_and_hash():
    source, target = np.ones(SHAPE, np.uint32), np.ones(SHAPE, np.uint32)

    def once():
        for old, new in zip(target, source, strict=True):
            old[:] = new
            xxhash.xxh3_128_digest(old)

    return timed(once)


def bare_tcp():
    weights = np.ones(SHAPE, np.uint32)

    def receive(address):
        with socket.create_connection(address) as sock:
            while sock.recv_into(weights, weights.nbytes, socket.MSG_WAITALL):
                sock.send(b".")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        _forking.Process(target=receive, args=[listener.getsockname()], daemon=True).start()
        with listener.accept()[0] as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            return timed(lambda: (sock.sendall(weights), sock.recv(1)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--servers", type=int, nargs="+", default=[1, 2])
    rows = [[f"a push to {count}", push(count) * 1e3] for count in parser.parse_args().servers]
    rows += [["one copy with its hash", copy_and_hash() * 1e3], ["one bare TCP transfer", bare_tcp() * 1e3]]
    print(harness.hardware(), tabulate(rows, ["327 MB", "ms"], "github", floatfmt=".0f"), sep="\n")
