import subprocess
import sys

from tests.namespaces import hosts

LISTEN = """
import socket, sys
server = socket.create_server(("::", 7000), family=socket.AF_INET6, dualstack_ipv6=True)
print(flush=True)
sys.stdin.read()
"""
DIAL = """
import socket, sys
for ip in sys.argv[2:]:
    try:
        socket.create_connection((ip, 7000), float(sys.argv[1])).close()
        print("connected")
    except TimeoutError:
        print("silence")
"""


def test_a_cut_silences_only_its_own_links_until_healed():
    def dial(host, patience):
        command = host.command([sys.executable, "-c", DIAL, patience, network[0].ip, network[0].ip6])
        return set(subprocess.check_output(command, text=True).split())

    with hosts(3) as network:
        command = network[0].command([sys.executable, "-c", LISTEN])
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            server.stdout.readline()
            assert dial(network[1], 20) == {"connected"}
            network.cut([0], [1])
            assert dial(network[1], 0.1) == {"silence"}
            assert dial(network[2], 20) == {"connected"}
            network.heal()
            assert dial(network[1], 20) == {"connected"}
