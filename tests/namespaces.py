"""Several hosts on one machine: network namespaces on a bridge, with links that can be cut.

    with hosts(3) as network:
        subprocess.run(network[0].command([sys.executable, "script.py", network[1].ip]))
        network.cut([0], [1, 2])

The namespaces have no names. Each lives as long as a process that waits on a pipe from this one,
so nothing can collide or be left behind, and the machine's own network is never touched.
"""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

INTERFACE = "eth0"

_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])

# Many kernels lack netem, so a process stands in for the bridge. PACKET_VNET_HDR keeps the offloads working.
_SLOW_HUB = """
import asyncio, socket, sys

def forward(port):
    frame, (_, _, kind, *_) = port.recvfrom(1 << 17)
    for other in ports:
        if other is not port and kind != socket.PACKET_OUTGOING:
            loop.call_later(float(sys.argv[1]), other.send, frame)

SOL_PACKET, PACKET_VNET_HDR, ETH_P_ALL = 263, 15, 3
loop, ports = asyncio.new_event_loop(), []
for name in sys.argv[2:]:
    ports.append(port := socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    port.bind((name, ETH_P_ALL))
    loop.add_reader(port, forward, port)
print(flush=True)
loop.run_forever()
"""


def _program(name):
    return shutil.which(name, path=_PATH) or pytest.skip(f"needs the program {name}")


class Namespace:
    def __init__(self, stack, ip=None, ip6=None):
        self.ip, self.ip6 = ip, ip6
        holder = [_program("unshare"), "--net", "sh", "-c", "echo; read _"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self._holder = stack.enter_context(subprocess.Popen(holder, **pipes, start_new_session=True))
        stack.callback(self._holder.kill)
        if not self._holder.stdout.readline():
            pytest.skip(f"needs root, to make network namespaces: {self._holder.stderr.read().decode()}")
        self.pid = self._holder.pid
        #: For `setns`.
        self.path = f"/proc/{self.pid}/ns/net"

    def command(self, command=()):
        """`command`, run on this host. It keeps the process id that starting it gives."""
        return [_program("nsenter"), f"--net={self.path}", *map(str, command)]

    def configure(self, *commands):
        subprocess.run(
            self.command([_program("ip"), "-b", "-"]), input="\n".join(commands), text=True, check=True
        )

    def filter(self, rules):
        subprocess.run(self.command([_program("nft"), "-f", "-"]), input=rules, text=True, check=True)


class Network(list):
    """The hosts. Each has `ip` and `ip6` on INTERFACE, and loopback."""

    def cut(self, side, other_side=None, how="drop"):
        """Stop packets between the hosts numbered `side` and `other_side` (or the rest), as nft says."""
        if other_side is None:
            other_side = [index for index in range(len(self)) if index not in side]
        for these, those in (side, other_side), (other_side, side):
            sources = [text for i in those for text in (f"ip saddr {self[i].ip}", f"ip6 saddr {self[i].ip6}")]
            # The other side's rejections must pass.
            rule = how if how == "drop" else f"tcp flags & rst == 0 {how}"
            drops = "".join(f"{source} {rule}; " for source in sources)
            for index in these:
                self[index].filter(
                    f"table inet cut {{ chain input {{ type filter hook input priority 0; {drops}}}; }}"
                )

    @contextlib.contextmanager
    def delaying(self, seconds):
        """Have every packet take `seconds` to arrive."""
        ports = [f"port{index}" for index in range(len(self))]
        command = self.switch.command([sys.executable, "-c", _SLOW_HUB, seconds, *ports])
        self.switch.configure(*(f"link set {port} nomaster" for port in ports))
        with subprocess.Popen(command, stdout=subprocess.PIPE) as hub:
            try:
                assert hub.stdout.readline()
                yield
            finally:
                hub.kill()

    def heal(self):
        for host in self:
            host.filter("table inet cut\ndelete table inet cut\n")


@contextlib.contextmanager
def hosts(count):
    """A `Network` of `count` hosts, or a skipped test if this user cannot make one."""
    with contextlib.ExitStack() as stack:
        switch = Namespace(stack)
        network = Network(Namespace(stack, f"10.77.0.{n}", f"fd77::{n}") for n in range(1, count + 1))
        network.switch = switch
        switch.configure("link add switch type bridge", "link set switch up")
        for index, host in enumerate(network):
            switch.configure(
                f"link add port{index} type veth peer name {INTERFACE} netns {host.pid}",
                f"link set port{index} master switch up",
            )
            host.configure(
                "link set lo up",
                f"address add {host.ip}/24 dev {INTERFACE}",
                f"address add {host.ip6}/64 dev {INTERFACE} nodad",
                f"link set {INTERFACE} up",
            )
        yield network
