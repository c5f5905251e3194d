"""Under a host firewall, what fails is named, and the commands that are given make it work."""

from contextlib import contextmanager

import pytest

from control.lab.traffic import ask, eventually
from tests.harness.agents import problem, wait_until_healthy
from tests.harness.doctor import findings
from tests.harness.firewalls import firewalld, ufw
from tests.harness.load_balancer import HEALTHZ_PORT, get
from tests.harness.world import PORT, World

pytestmark = pytest.mark.long

CHECKS = ("input-drop", "forward-drop")
HEALTH_CHECK_PORT = 32100


@pytest.fixture(scope="module")
def world(in_sandbox):
    """n1 (eBPF) and n2 (netlink) reach each other directly, and n3 through the tunnel."""
    with World(("ebpf", "netlink", "netlink"), far_nodes=[3]) as world:
        world.service(
            world.client, world.remote, externalTrafficPolicy="Local", healthCheckNodePort=HEALTH_CHECK_PORT
        )
        world.far_service = world.service(world.third)
        yield world


def plain_shell(node):
    return lambda line: node.run("sh", "-c", line)


@contextmanager
def nftables(node, _folder):
    rules = "policy drop; ct state established,related accept; iif lo accept; meta l4proto icmpv6 accept"
    chains = (
        f"chain {hook} {{ type filter hook {hook} priority 0; {rules}; }};" for hook in ("input", "forward")
    )
    node.run("nft", f"table inet wall {{ {' '.join(chains)} }}")
    yield plain_shell(node)
    node.run("nft", "delete table inet wall")


@contextmanager
def legacy(node, _folder):
    def restore(*lines):
        for program in ("iptables", "ip6tables"):
            node.run(f"{program}-legacy-restore", stdin="\n".join(["*filter", *lines, "COMMIT\n"]))

    passed = ("-i lo", "-p icmp", "-p icmpv6", "-m state --state ESTABLISHED")
    restore(":INPUT DROP [0:0]", *(f"-A INPUT {each} -j ACCEPT" for each in passed), "-A FORWARD -j REJECT")
    yield plain_shell(node)
    restore(":INPUT ACCEPT [0:0]")


def fails(host, address, port):
    with pytest.raises(OSError):
        ask(host, address, port, timeout=0.2)
    return True


@pytest.mark.parametrize(
    ("firewall", "backend", "command"),
    [
        (nftables, "ebpf", "nft 'insert rule inet wall input tcp dport { 10256,32100 } accept'"),
        (legacy, "netlink", "iptables-legacy -I INPUT -p tcp -m multiport --dports 10256,32100 -j ACCEPT"),
        (ufw, "ebpf", "ufw allow proto tcp from any to any port 10256,32100"),
        (ufw, "netlink", "ufw allow proto tcp from any to any port 10256,32100"),
        (firewalld, "ebpf", "--zone=public --add-port=10256/tcp --add-port=32100/tcp"),
        (firewalld, "netlink", "--zone=public --add-port=10256/tcp --add-port=32100/tcp"),
    ],
    ids=lambda value: value.__name__ if callable(value) else value if " " not in value else "",
)
def test_what_a_firewall_drops_is_named_and_mended(world, tmp_path, firewall, backend, command):
    node, other = world.nodes[:2] if backend == "ebpf" else world.nodes[1::-1]
    pod, peer_pod = (world.client, world.remote) if backend == "ebpf" else (world.remote, world.client)
    with firewall(node, tmp_path) as shell:
        assert fails(world.third, pod.address(4), PORT)
        for family in world.families:
            assert fails(world.outside, node.address(family), HEALTH_CHECK_PORT)
            assert fails(pod, world.internet[family], PORT)
        assert "health checks to TCP port 10256, 32100" in problem(node, command)
        assert f"packets from {world.nodes[2].address(4)} to UDP port" in problem(node, "the tunnel's")
        assert "from pods" in problem(node, "forwarded IPv6")

        found = findings(node, "agent", *CHECKS)
        assert {finding["check"] for finding in found} == set(CHECKS)
        # Forwarding goes first, as firewalld then accepts all from the pods, which must hide no closed port.
        for check in CHECKS[::-1]:
            for finding in (left := findings(node, check)):
                shell(finding["command"])
            assert left == [each for each in found if each["check"] == check]
        assert findings(node, *CHECKS) == []

        for family in world.families:
            for port in (HEALTHZ_PORT, HEALTH_CHECK_PORT):
                assert get(world.outside, node.address(family), port)[0] == 200
            for client, address, port in (
                *((each, pod.address(family), PORT) for each in (world.third, peer_pod, other)),
                *((pod, each.address(family), PORT) for each in (world.third, peer_pod)),
                (pod, world.internet[family], PORT),
                (world.outside, node.address(family), world.far_service.node_port),
            ):
                eventually(lambda target=(client, address, port): ask(*target))
        wait_until_healthy(node)
