"""An aiocomm backend that moves data over Unix sockets."""

import asyncio
import dataclasses
import socket
import tempfile

from aiocomm.backends import PipeBackend


class UnixPipe:
    def __init__(self, sock):
        self.sock = sock

    async def send(self, data):
        await asyncio.get_running_loop().sock_sendall(self.sock, data)

    async def receive(self, size):
        data = bytearray()
        while len(data) < size:
            more = await asyncio.get_running_loop().sock_recv(self.sock, size - len(data))
            if not more:
                raise ConnectionResetError("the peer closed its socket")
            data += more
        return data

    def close(self):
        self.sock.close()


class UnixBackend(PipeBackend):
    protocol_version = 1

    @dataclasses.dataclass
    class Options:
        directory: str | None = None
        buffer_bytes: int = 1 << 20

    async def connect(self, peer, channel):
        rank = self.context.rank

        def exchange(step, value):
            return asyncio.wrap_future(
                self.context.exchange(f"{channel} {step}", value, sorted([rank, peer]))
            )

        # Only our own user can enter the folder, so nobody else can connect.
        with (
            tempfile.TemporaryDirectory(dir=self.options.directory) as folder,
            socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sock,
        ):
            path = f"{folder}/socket".encode()
            if rank < peer:
                sock.bind(path)
                sock.listen()
            listening, _ = await exchange("path", path)
            if rank > peer:
                sock.connect(listening)
            # `loop.sock_accept` would drop the socket if it were cancelled just as that arrived.
            await exchange("connected", b"")
            connected = sock.accept()[0] if rank < peer else sock.dup()
        connected.setblocking(False)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, self.options.buffer_bytes)
        return UnixPipe(connected)
