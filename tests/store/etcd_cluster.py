"""Real etcd processes on loopback: a cluster, its gRPC proxy, and a relay that loses what it is told to."""

import asyncio
import contextlib
import json
import shutil
import socket
import subprocess
import time
import urllib.request
from base64 import b64decode, b64encode

import pytest

from tests.relay import LoopbackServer

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Cluster(contextlib.ExitStack):
    """`ports` are the members' ports for clients. They may not be listening yet."""

    def __init__(self, directory, size, scheme="http", **options):
        pytest.importorskip("aetcd")
        if shutil.which("etcd") is None:
            pytest.skip("needs the etcd program")
        super().__init__()
        self.directory, self.processes = directory, {}
        self.ports = [self._reserve() for _ in range(size)]
        self.endpoints = ",".join(f"127.0.0.1:{port}" for port in self.ports)
        peers = [f"http://127.0.0.1:{self._reserve()}" for _ in range(size)]
        self._options = [
            {
                "name": index,
                "data_dir": directory / f"data{index}",
                "listen_client_urls": f"{scheme}://127.0.0.1:{self.ports[index]}",
                "advertise_client_urls": f"{scheme}://127.0.0.1:{self.ports[index]}",
                "listen_peer_urls": peers[index],
                "initial_advertise_peer_urls": peers[index],
                "initial_cluster": ",".join(f"{name}={url}" for name, url in enumerate(peers)),
                "heartbeat_interval": 10 if size == 1 else 30,
                "election_timeout": 100 if size == 1 else 300,
                **options,
            }
            for index in range(size)
        ]
        for index in range(size):
            self.start(index)

    def _reserve(self):
        """A port that stays ours while its member is down: bound, and so never given to anyone else."""
        sock = self.enter_context(socket.socket())
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]

    def _run(self, name, /, *command, **options):
        flags = [f"--{option.replace('_', '-')}={value}" for option, value in options.items()]
        with open(self.directory / f"log-{name}", "a") as log:
            process = self.enter_context(subprocess.Popen(["etcd", *command, *flags], stderr=log))
        self.callback(process.kill)
        self.processes[name] = process

    def start(self, index):
        self._run(index, **self._options[index])

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def start_proxy(self, port=None):
        """The port of an `etcd grpc-proxy`, whose process is named "proxy"."""
        port = port or self._reserve()
        options = {"listen_addr": f"127.0.0.1:{port}", "advertise_client_url": f"127.0.0.1:{port}"}
        self._run("proxy", "grpc-proxy", "start", endpoints=self.endpoints, **options)
        return port

    def ask(self, path, member=0, **request):
        """A call to etcd's JSON gateway, which shares no code with the store."""
        body = json.dumps(
            {k: b64encode(v).decode() if isinstance(v, bytes) else v for k, v in request.items()}
        )
        give_up = time.monotonic() + 60
        while True:
            try:
                url = f"http://127.0.0.1:{self.ports[member]}/v3/{path}"
                with _DIRECT.open(url, body.encode(), timeout=10) as response:
                    return json.load(response)
            except OSError as error:
                getattr(error, "close", lambda: None)()
                assert time.monotonic() < give_up, error
                time.sleep(0.02)

    def leader(self):
        while True:
            for index in range(len(self.ports)):
                status = self.ask("maintenance/status", index)
                if status.get("leader") == status["header"]["member_id"]:
                    return index

    def pairs(self, namespace, **options):
        """What etcd holds under `namespace`, by key."""
        span = {"key": f"{namespace}/".encode(), "range_end": f"{namespace}0".encode()}
        found = self.ask("kv/range", **span, **options).get("kvs", [])
        return {b64decode(pair["key"]).decode().removeprefix(namespace): pair for pair in found}


def watches_opened(port):
    """How many watch streams the member or proxy at `port` has been asked for."""
    with _DIRECT.open(f"http://127.0.0.1:{port}/metrics", timeout=10) as response:
        name = b'grpc_server_started_total{grpc_method="Watch"'
        return sum(int(line.split()[1]) for line in response if line.startswith(name))


class Relay(LoopbackServer):
    """Stands between a client and a member, as a network that fails at the worst moment."""

    def __init__(self, target, port=0):
        super().__init__(port)
        self._target, self._trap = target, None

    def trap(self):
        """Hold back the next write. The future gives two functions, to be called in either order.

        `await deliver()` passes it to etcd and swallows the reply, and `hang_up()` drops the client.
        """
        self._trap = asyncio.get_running_loop().create_future()
        return self._trap

    async def serve(self, client, to_client):
        with contextlib.closing(to_client), contextlib.suppress(ConnectionError, asyncio.CancelledError):
            etcd, to_etcd = await asyncio.open_connection("127.0.0.1", self._target)
            held, replied = False, asyncio.Event()

            async def replies():
                while data := await etcd.read(1 << 16):
                    if not held:
                        to_client.write(data)
                    elif _has_a_message(data):
                        replied.set()

            async def deliver():
                to_etcd.write(request)
                await replied.wait()

            self._tasks.add(asyncio.create_task(replies()))
            with contextlib.closing(to_etcd):
                while request := await client.read(1 << 16):
                    if self._trap is not None and b"/receipts/" in request:
                        trap, self._trap, held = self._trap, None, True
                        trap.set_result((deliver, to_client.transport.abort))
                        await asyncio.Event().wait()
                    to_etcd.write(request)


def _has_a_message(frames):
    """Whether there is a DATA or HEADERS frame among these of HTTP/2."""
    while len(frames) >= 9 and frames[3] > 1:
        frames = frames[9 + int.from_bytes(frames[:3]) :]
    return len(frames) >= 9
