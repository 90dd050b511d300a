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

import pytest

INTERFACE = "eth0"

_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])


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

    def cut(self, side, other_side=None):
        """Silently drop every packet between the hosts numbered `side` and `other_side` (or the rest)."""
        if other_side is None:
            other_side = [index for index in range(len(self)) if index not in side]
        for these, those in (side, other_side), (other_side, side):
            drops = "".join(f"ip saddr {self[i].ip} drop; ip6 saddr {self[i].ip6} drop; " for i in those)
            for index in these:
                self[index].filter(
                    f"table inet cut {{ chain input {{ type filter hook input priority 0; {drops}}}; }}"
                )

    def heal(self):
        for host in self:
            host.filter("table inet cut\ndelete table inet cut\n")


@contextlib.contextmanager
def hosts(count):
    """A `Network` of `count` hosts, or a skipped test if this user cannot make one."""
    with contextlib.ExitStack() as stack:
        switch = Namespace(stack)
        network = Network(Namespace(stack, f"10.77.0.{n}", f"fd77::{n}") for n in range(1, count + 1))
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
