"""Confines programs that choose interfaces and look up names by themselves, as torch and MPI do."""

import os

_LOOPBACK_ONLY = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up; GLOO_SOCKET_IFNAME=lo exec "$@"'


def offline(command):
    """`command`, run in a network namespace of its own that has loopback only."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *as_root, "--net", "sh", "-c", _LOOPBACK_ONLY, "sh", *map(str, command)]
