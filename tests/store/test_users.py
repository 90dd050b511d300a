"""With no token, a job admits only its own user. The other user here is `nobody`."""

import asyncio
import errno
import os
import socket
import struct

import pytest

import aiocomm
from aiocomm._control import directory
from aiocomm._control.mesh import endpoint
from aiocomm._errors import RendezvousError
from aiocomm._net import handshake
from aiocomm._store import FileStore, TCPStore, wire
from tests.store.helpers import python, server_process, stopped

NOBODY = 65534
pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")

# Python's own files may be out of the other user's reach, so everything is imported first.
AS_NOBODY = """
import asyncio, encodings.idna, os, sys
import cryptography.hazmat.backends.openssl
import aiocomm, aiocomm._publishing, aiocomm.testing

async def warm_up():
    async with aiocomm.testing.local_groups(2) as groups:
        await asyncio.gather(*(pg.allgather_object(1) for pg in groups))
    if sys.argv[1].startswith("etcd"):
        async with aiocomm.init_process_group(sys.argv[1], rank=0, world_size=1, name="warm-up"):
            pass

async def main(address):
    await warm_up()
    os.setuid(65534)
    try:
{}
    except aiocomm.Error as error:
        print(type(error).__name__, error, flush=True)

asyncio.run(main(sys.argv[1]))
"""


def as_nobody(address, *lines):
    return python(AS_NOBODY.format("\n".join(" " * 8 + line for line in lines)), address)


async def said_by(process):
    return await asyncio.to_thread(process.stdout.readline)


def nobodys_socket(family=socket.AF_INET):
    sock = socket.socket(family)
    os.fchown(sock.fileno(), NOBODY, NOBODY)
    return sock


@pytest.fixture(params=["sock_diag", "a sandbox without it"])
def kernel(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPROTONOSUPPORT, "not supported")

    if request.param != "sock_diag":
        monkeypatch.setattr("aiocomm._net.trust._ask_netlink", unsupported)


@pytest.mark.parametrize(
    ("listens_on", "dialled"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.2"),
        ("::1", "::1"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
    ],
)
async def test_a_store_serves_its_own_user_alone(kernel, listens_on, dialled):
    async with await TCPStore.serve(listens_on) as host, await TCPStore.connect(dialled, host.port) as client:
        await client.set("a", "private")
        with nobodys_socket(socket.AF_INET6 if ":" in dialled else socket.AF_INET) as sock:
            sock.connect((dialled, host.port))
            sock.send(wire.VALIDATE + b"".join(wire.encode_request(wire.StoreOp.GET, [b"/a"], 0)))
            assert sock.recv(100) == wire.OTHER_USER
        assert await host.get("a") == b"private"


async def test_closing_before_it_is_accepted_does_not_make_a_stranger_root():
    with server_process() as (process, port):
        async with stopped(process):
            with nobodys_socket() as sock:
                sock.connect(("127.0.0.1", port))
                sock.sendall(
                    wire.VALIDATE + b"".join(wire.encode_request(wire.StoreOp.SET, [b"/a", b"1"], 0))
                )
        async with await TCPStore.connect("127.0.0.1", port) as client:
            assert await client.list_keys() == []


async def test_a_client_refuses_another_users_store(kernel, monkeypatch):
    serve = (
        "os.environ['AIOCOMM_TRUSTED_NETWORK'] = '1'",
        "print((store := await aiocomm.TCPStore.serve()).port, flush=True)",
        "sys.stdin.read()",
    )
    with as_nobody("", *serve) as process:
        port = int(await said_by(process))
        for options in ({}, {"token": "secret", "allow_tokenless": True}):
            with pytest.raises(RendezvousError, match=r"another user \(uid 65534\).*AIOCOMM_TOKEN"):
                await TCPStore.connect("127.0.0.1", port, **options)
        monkeypatch.setenv("AIOCOMM_TRUSTED_NETWORK", "1")
        async with await TCPStore.connect("127.0.0.1", port) as client:
            assert await client.add("n", 1) == 1


@pytest.mark.parametrize("token", ["", "secret"])
async def test_another_user_subscribes_only_with_a_token(token):
    async with aiocomm.Publisher(token=token) as publisher:
        subscribe = (
            f"async with aiocomm.Subscriber(address, token={token!r}) as updates:",
            "    print(await updates.receive(), flush=True)",
        )

        async def publish():
            await publisher.wait_for_subscribers()
            await publisher.publish("weights")

        with as_nobody(publisher.address, *subscribe) as process:
            publishing = asyncio.create_task(publish())
            assert ("weights" if token else "belongs to another user") in await said_by(process)
            publishing.cancel()


async def test_a_store_that_all_can_read_lets_nobody_else_into_a_group(etcd_port):
    address = f"etcd://127.0.0.1:{etcd_port}"

    def join(rank):
        return aiocomm.init_process_group(address, rank=rank, world_size=2, name="private", timeout=30)

    attempts = [
        line
        for place in ("rank=1, world_size=2", "join=True")
        for line in (
            f"try: print(await aiocomm.init_process_group(address, name='private', timeout=20, {place}))",
            "except aiocomm.Error as error: print(error, flush=True)",
            "sys.stdin.readline()",
        )
    ]
    first = asyncio.ensure_future(join(0))
    async with aiocomm.EtcdStore("127.0.0.1", etcd_port) as store:
        await store.wait([f"{directory.folder('', 'private')}/0/entries"])
    with as_nobody(address, *attempts) as process:
        assert "belongs to another user" in await said_by(process)
        async with await join(1) as second, await first as pg:
            print(file=process.stdin, flush=True)
            assert "belongs to another user" in await said_by(process)
            assert await asyncio.gather(pg.allgather_object(0), second.allgather_object(1)) == [[0, 1]] * 2


@pytest.mark.parametrize("ours", [True, False])
async def test_knowing_a_tokenless_groups_secret_is_not_enough(ours):
    async with aiocomm.init_process_group() as pg:
        (listing,) = await directory.all_listings(pg.store)
        info, loop = listing.config.peers[0], asyncio.get_running_loop()
        with socket.socket() if ours else nobodys_socket() as sock:
            sock.connect((info.ip, info.port))
            sock.setblocking(False)
            claim = struct.pack("<B8sIii", endpoint.Purpose.VISIT, bytes(8), 0, -1, 0)
            secret = directory.secret_of("", listing.salt)
            proof = handshake.give_proof(secret, info.id.encode(), handshake.Markers(), claim)
            sock.send(proof.send(await loop.sock_recv(sock, next(proof)[1]))[0])
            assert (
                len(await loop.sock_recv(sock, handshake.CONFIRMATION_SIZE))
                == handshake.CONFIRMATION_SIZE * ours
            )


async def test_ranks_that_drop_their_privileges_keep_their_group():
    script = AS_NOBODY.replace("    os.setuid(65534)\n", "").format(
        """\
        async with aiocomm.testing.local_groups(2) as groups:
            os.setuid(65534)
            await asyncio.gather(groups[0].send_object("hello", 1), received := groups[1].recv_object(0))
            print(await received, flush=True)"""
    )
    with python(script, "") as process:
        assert await said_by(process) == "hello\n"


async def test_another_users_file_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "store"
    path.touch()
    path.chmod(0o666)
    os.chown(path, NOBODY, NOBODY)
    with pytest.raises(RendezvousError, match=r"another user \(uid 65534\)"):
        await aiocomm.init_process_group(f"file://{path}", rank=0, world_size=1)
    assert path.read_bytes() == b""


async def test_a_file_made_beforehand_is_closed_to_others(tmp_path):
    path = tmp_path / "store"
    path.touch()
    path.chmod(0o666)
    async with FileStore(path) as store:
        await store.set("a", "private")
    assert path.stat().st_mode & 0o777 == 0o600
