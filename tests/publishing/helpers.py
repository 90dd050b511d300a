import asyncio
import contextlib
import sys

import numpy as np

from aiocomm import Publisher, Subscriber
from aiocomm._net import parse_address
from tests.relay import LoopbackServer

LARGE = 8 << 20


def weights(seed=0, size=1 << 20):
    """Random bits, which nothing can compress, in arrays of several widths and sizes."""
    bits = np.random.default_rng(seed).bytes

    def array(count, dtype):
        return np.frombuffer(bits(count * np.dtype(dtype).itemsize), dtype).copy()

    return {
        "embedding": array(size + 3, "u2"),
        "matrix": array(size // 8, "u4").reshape(-1, 16),
        "bias": array(7, "u1"),
    }


def train(tree, seed, share=0.015):
    """Give that share of the elements new random values."""
    rng = np.random.default_rng(seed)
    for array in tree.values():
        flat = array.reshape(-1)
        chosen = rng.choice(len(flat), int(len(flat) * share), replace=False)
        flat[chosen] = rng.integers(0, np.iinfo(flat.dtype).max, len(chosen), flat.dtype)


def blank(tree):
    return {name: np.zeros_like(array) for name, array in tree.items()}


def assert_equal(got, sent):
    assert got.keys() == sent.keys()
    for name, array in sent.items():
        assert np.asarray(got[name]).dtype == array.dtype
        assert np.array_equal(np.asarray(got[name]), array), name


async def sync(publisher, subscriber, obj, into=None):
    names, received = await asyncio.gather(publisher.publish(obj), subscriber.receive(into=into))
    assert names == [subscriber.name]
    return received


@contextlib.asynccontextmanager
async def connected(**options):
    """A publisher, a subscriber, and the proxy between them."""
    async with (
        Publisher(**options) as publisher,
        Proxy(publisher.address) as proxy,
        Subscriber(proxy.address, name="server", token=options.get("token")) as subscriber,
    ):
        await publisher.wait_for_subscribers()
        yield publisher, subscriber, proxy


@contextlib.asynccontextmanager
async def process(source, *args):
    child = await asyncio.create_subprocess_exec(sys.executable, "-c", source, *args, stdin=-1, stdout=-1)
    try:
        yield child
    finally:
        if child.returncode is None:
            child.kill()
        await child.communicate()


class Proxy(LoopbackServer):
    """Stands before a publisher. It counts what that sends, and can hold it back, slow it or change it."""

    def __init__(self, address):
        super().__init__()
        self._target = parse_address(address)
        self._counted = self.sent = 0
        #: Each connection stops after so many bytes, until `resume`.
        self.limit = None
        self.held = asyncio.Event()
        self._resumed = asyncio.Event()
        self.pause = 0
        self.change = bytes

    def news(self):
        """The bytes sent since the last call."""
        count, self._counted = self.sent - self._counted, self.sent
        return count

    def resume(self):
        self.limit = None
        self._resumed.set()

    @property
    def address(self):
        return f"tcp://127.0.0.1:{self.port}"

    async def serve(self, near_reader, near_writer):
        with contextlib.closing(near_writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(*self._target)
            with contextlib.closing(far_writer):
                await asyncio.gather(
                    self._pump(near_reader, far_writer), self._pump(far_reader, near_writer, True)
                )

    async def _pump(self, reader, writer, outward=False):
        total = 0
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                if outward:
                    total += len(data)
                    if self.limit is not None and total > self.limit:
                        self.held.set()
                        await self._resumed.wait()
                    await asyncio.sleep(self.pause)
                    self.sent += len(data)
                    data = self.change(data)
                writer.write(data)
                await writer.drain()
