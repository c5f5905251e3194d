"""Probes of the other nodes, with real packets."""

from contextlib import contextmanager

import pytest

from control.dpctl.doctor import echo
from control.dpctl.doctor.checks import peers
from control.lab.topology import SECOND_UPLINK
from tests.harness.doctor import findings, problems, report

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    """In the lab, an echo is answered within the call that sends it."""
    monkeypatch.setattr(echo, "_LONGEST_WAIT", 0.1)


@contextmanager
def dropping(host, hook, match):
    chain = f"chain c {{ type filter hook {hook} priority 0; {match} drop; }}"
    host.run("nft", f"table inet fault {{ {chain}; }}")
    try:
        yield
    finally:
        host.run("nft", "delete table inet fault")


def test_a_peer_that_is_cut_off(world):
    with dropping(world.outside, "forward", "meta l4proto { icmp, udp }"):
        found = problems(world.n1, "peers")
    assert found == ["Node n3 at 192.168.78.13 is unreachable: it answers no echo"]


def test_a_blocked_tunnel_port(world, node):
    with dropping(world.outside, "forward", "meta l4proto udp"):
        (finding,) = findings(node, "peers")
    assert finding["problem"].endswith(
        "192.168.78.13 answers this node, but is unreachable through the tunnel"
    )
    assert "--vxlan-port" in finding["remedy"]


def test_blocked_echoes_are_no_fault_while_the_tunnel_works(world):
    with dropping(world.outside, "forward", "meta l4proto icmp"):
        assert problems(world.n1, "peers") == []


def test_a_network_that_drops_pods_addresses(world):
    with dropping(world.n2, "prerouting", "ip saddr 10.244.1.0/24"):
        (finding,) = findings(world.n1, "peers")
    assert finding["problem"].endswith("77.12 answers this node, but is unreachable from a pod's address")
    assert "--routing vxlan" in finding["remedy"]


def test_a_router_with_a_smaller_mtu_on_the_tunnels_way(world, node):
    world.outside.ip([f"link set {SECOND_UPLINK} mtu 1400"])
    try:
        (finding,) = findings(node, "peers")
    finally:
        world.outside.ip([f"link set {SECOND_UPLINK} mtu 1500"])
        node.ip(["route flush cache"])
    assert "Node n3 at 192.168.78.13 carries 1400 bytes" in finding["problem"]
    assert "--mtu 1350," in finding["remedy"]


@pytest.mark.parametrize(
    ("family", "limit", "remedy"),
    [(4, 1449, "--mtu 1449,"), (6, 1333, "--mtu 1333,"), (4, 1000, "no --mtu would work")],
)
def test_a_black_hole_on_a_direct_path(world, family, limit, remedy):
    with dropping(world.n2, "prerouting", f"meta nfproto ipv{family} meta length > {limit}"):
        (finding,) = findings(world.n1, "peers", peers=("n2",))
    assert f"{world.n2.address(family)} carries {limit} bytes" in finding["problem"]
    assert remedy in finding["remedy"]


def test_a_large_cluster_is_sampled_and_a_sound_path_costs_few_packets(world, monkeypatch):
    monkeypatch.setattr(peers, "SAMPLE", 1)
    sent, send = [], echo._Echoes._send
    monkeypatch.setattr(echo._Echoes, "_send", lambda self, size: (sent.append(size), send(self, size)))
    found = report(world.n1, "peers")
    assert found["passed"] == ["peers"]
    assert found["notes"][0].startswith("probed 1 of 2 peers")
    assert len(sent) == 6  # per family: small, large, and one as a pod
