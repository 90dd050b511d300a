"""A test host with a name, an /etc/hosts, a /run and processes of its own, as a node or a pod has."""

_ISOLATE = """
mount --bind "$1" /etc/hosts && mount -t tmpfs run /run && mount -t tmpfs cgroup /sys/fs/cgroup &&
hostname "$2" && shift 2 && exec "$@"
"""


def booted(host, name, hosts_file, command):
    """`command` as process 1 of a machine on the network of `host`. Killing it kills the machine."""
    unshare = ["unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return host.command([*unshare, "sh", "-c", _ISOLATE, "sh", hosts_file, name, *command])
