"""Hosts on one machine, each behind a link of a given rate and delay. It needs root, `ip` and `tc`.

    with shaped.hosts(3, mbit=300, round_trip=0.02) as network:
        values = shaped.run(network, "aiocomm", "script.py", "argument")
        print(shaped.bytes_sent(network[0]))

A host is a network namespace: `host.command([...])` runs a program there, and `host.ip` is its address.
"""

import contextlib
import ipaddress
import os
import secrets
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import harness

from tests import namespaces

_SOL_PACKET, _PACKET_VNET_HDR, _PACKET_IGNORE_OUTGOING, _ETH_P_ALL = 263, 15, 23, 3
_SO_SNDBUFFORCE, _SO_RCVBUFFORCE = 32, 33
#: A frame starts with the kernel's offload header, and then has the two Ethernet addresses.
_DESTINATION, _SOURCE = slice(10, 16), slice(16, 22)


@contextlib.contextmanager
def hosts(count, mbit=None, round_trip=0.0, window=None, congestion=None):
    """Each host sends and receives at most `mbit` Mbit/s, and a TCP flow keeps `window` bytes at most.

    `congestion` names TCP's congestion control, if it is not to be this machine's default.
    """
    with namespaces.hosts(count) as network, contextlib.ExitStack() as stack:
        ports = [f"port{index}" for index in range(count)]
        for host, port in zip(network, ports, strict=True):
            if mbit:
                shape = f"root tbf rate {mbit}mbit burst 256k latency 100ms"
                _shell(host, f"tc qdisc add dev {namespaces.INTERFACE} {shape}")
                _shell(network.switch, f"tc qdisc add dev {port} {shape}")
            if window:
                _shell(host, f"echo 4096 16384 {window} > /proc/sys/net/ipv4/tcp_wmem")
            if congestion:  # a namespace may not make every one its default
                subnet = ipaddress.ip_interface(f"{host.ip}/24").network
                host.configure(f"route replace {subnet} dev {namespaces.INTERFACE} congctl {congestion}")
        if round_trip:
            network.switch.configure(*(f"link set {port} nomaster" for port in ports))
            command = network.switch.command([sys.executable, __file__, round_trip / 2, *ports])
            switch = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(switch.kill)
            if not switch.stdout.readline():
                raise RuntimeError("the delaying switch did not start")
        yield network


def bytes_sent(host):
    """All that has left this host. Of packet headers, few are counted."""
    lines = Path(f"/proc/{host.pid}/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if line.split()[0] == f"{namespaces.INTERFACE}:")


def run(network, library, script, *args, per_host=1, environment=(), timeout=600):
    """Run `script` as ranks of "aiocomm", "gloo" or "mpich". Gives what they passed to `harness.report`."""
    places = [host for host in network for _ in range(per_host)]
    commands = [host.command([sys.executable, script, *args]) for host in places]
    shared = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MASTER_ADDR": network[0].ip,
        "MASTER_PORT": "29500",
        "WORLD_SIZE": str(len(places)),
        "AIOCOMM_TOKEN": secrets.token_hex(16),
        "GLOO_SOCKET_IFNAME": namespaces.INTERFACE,
        "MPIR_CVAR_NOLOCAL": "1",
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": namespaces.INTERFACE,
        **dict(environment),
    }
    if library == "mpich":
        each = [word for command in commands for word in (":", "-n", "1", *command)]
        commands = [network[0].command([Path(sys.executable).with_name("mpiexec"), *each[1:]])]
    with tempfile.TemporaryFile("a+") as output, contextlib.ExitStack() as stack:
        ranks = []
        for rank, command in enumerate(commands):
            variables = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank % per_host)}
            process = subprocess.Popen(command, env=variables, stdout=output, stderr=output)
            ranks.append(stack.enter_context(process))
            stack.callback(process.terminate)
        deadline = time.monotonic() + timeout
        while None in (codes := [rank.poll() for rank in ranks]):
            if any(codes) or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        output.seek(0)
        if any(code != 0 for code in codes):
            sys.exit(f"{library} failed, or took more than {timeout} s:\n{output.read()}")
        return harness.reported(output.read())


def _shell(host, command):
    subprocess.run(host.command(["sh", "-c", f'PATH="$PATH:/usr/sbin:/sbin"; {command}']), check=True)


def _switch(delay, names):
    """Forward frames between the ports after `delay`. Many kernels lack netem, which would do this."""
    with contextlib.suppress(PermissionError):
        os.nice(-20)  # ranks that spin must not slow the network
    ports, port_of, on_the_way = [], {}, deque()
    for name in names:
        ports.append(port := socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
        port.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)  # so that 64 KiB pass as one frame
        port.setsockopt(_SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)
        for option in _SO_SNDBUFFORCE, _SO_RCVBUFFORCE:
            port.setsockopt(socket.SOL_SOCKET, option, 256 << 20)
        port.bind((name, _ETH_P_ALL))
        port.setblocking(False)
    buffer = memoryview(bytearray(1 << 17))
    print(flush=True)
    while True:
        wait = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else None
        for port in select.select(ports, [], [], wait)[0]:
            frame = bytes(buffer[: port.recv_into(buffer)])
            port_of[frame[_SOURCE]] = port
            on_the_way.append((time.monotonic() + delay, port, frame))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            _, origin, frame = on_the_way.popleft()
            known = port_of.get(frame[_DESTINATION])
            for port in [known] if known else set(ports) - {origin}:
                with contextlib.suppress(OSError):  # the port's queue is full
                    port.send(frame)


if __name__ == "__main__":
    _switch(float(sys.argv[1]), sys.argv[2:])
