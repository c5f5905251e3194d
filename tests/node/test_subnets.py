"""Nodes on different subnets, one on each backend, and nodes with several uplinks."""

import fcntl
import select
import struct
from functools import partial
from pathlib import Path

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6

from control.lab import objects
from control.lab.traffic import Connection, EchoServer, eventually
from tests.node.agents import paths, problem, restart, status
from tests.node.kernel import link_names, snapshot, tables
from tests.node.steady import check_both_ways, reached
from tests.traffic.probes import check_large_messages
from tests.traffic.world import PORT, World

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


@pytest.fixture(scope="module")
def apart(in_sandbox):
    with World(("ebpf", "netlink"), far_nodes=[2]) as world:
        yield world


def test_auto_tunnels_over_either_family(apart):
    assert (paths(apart.n1), status(apart.n1)["mtu"]) == ({"n2": {"vxlan"}}, 1450)
    check_both_ways(apart)
    for node in apart.nodes:
        apart.lab.apply(objects.node(node.name, [node.address(6)], [node.pod_cidr(4), node.pod_cidr(6)]))
    try:
        for node in apart.nodes:
            eventually(lambda node=node: status(node)["mtu"] == 1430)
            assert f"local {node.address(6)}" in node.run("ip", "-d", "link", "show", "dptunnel")
        for family in apart.families:
            assert reached(apart.client, apart.remote.address(family)).source == apart.client.address(family)
            check_large_messages(apart, family)
    finally:
        apart.lab.apply(*(node.manifest() for node in apart.nodes))


def test_direct_names_the_peer_it_cannot_reach_and_native_leaves_it_to_the_router(apart):
    routes = [f"{n.pod_cidr(f)} via {n.address(f)}" for n in apart.nodes for f in apart.families]
    apart.outside.ip(f"route add {route}" for route in routes)
    try:
        restart(apart.nodes, "--routing=direct")
        assert "192.168.78.12 is not on a link" in problem(apart.n1, "10.244.2.0/24 is unreachable")
        restart(apart.nodes, "--routing=native")
        assert (paths(apart.n1), status(apart.n1)["mtu"]) == ({"n2": {"native"}}, 1500)
        assert "dptunnel" not in link_names(apart.n1) and "10.244.2." not in str(snapshot(apart.n1))
        check_both_ways(apart)
    finally:
        apart.outside.ip(f"route del {route}" for route in routes)
        restart(apart.nodes)


def test_each_uplink_masquerades_and_serves_node_ports(apart):
    service = apart.service(apart.neighbour)
    for node, pod in ((apart.n1, apart.client), (apart.n2, apart.remote)):
        addresses, beside = apart.lab.topology.add_second_uplink(node)
        with EchoServer(beside, PORT):
            for family in apart.families:
                assert reached(pod, beside.address(family)).source == addresses[family]
                assert reached(beside, addresses[family], service.node_port).server == "neighbour"
                assert reached(pod, apart.internet[family]).source == node.address(family)
        assert status(node)["uplinks"] == ["eth0", "eth1"]
        restart([node], "--uplink=eth0")
        assert status(node)["uplinks"] == ["eth0"]
        assert not [link for link, _ in snapshot(node)["filters"] if link == "eth1"]


@pytest.mark.parametrize("pod_name", ["client", "remote"], ids=["ebpf", "netlink"])
def test_pods_are_masqueraded_on_a_link_without_ethernet_headers(apart, pod_name):
    pod = getattr(apart, pod_name)
    node, own = pod.node, {"172.31.0.9": "172.31.0.1", "fd31::9": "fd31::1"}
    restart([node], "--non-masquerade-cidr=172.31.0.8/32,fd31::8/128")
    before = tables(node)
    with tun(node, "tun0") as vpn:
        node.ip(
            [
                "link set tun0 up",
                "address add 172.31.0.1/24 dev tun0",
                "address add fd31::1/64 dev tun0 nodad",
            ]
        )
        eventually(lambda: "tun0" in status(node)["uplinks"])
        for address, source in (own | {"172.31.0.8": pod.address(4), "fd31::8": pod.address(6)}).items():
            eventually(partial(is_seen_as, source, pod, address, vpn))
    eventually(lambda: tables(node) == before)


def tun(node, name):
    """It goes when the file is closed."""
    with node.entered():
        device = Path("/dev/net/tun").open("r+b", buffering=0)  # noqa: SIM115
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
    return device


def is_seen_as(source, pod, address, vpn):
    """Plays the far end of the VPN."""
    layer = IPv6 if ":" in address else IP
    with Connection(pod, address, PORT, "udp") as connection:
        connection.socket.send(b"question")
        while select.select([vpn], [], [], 1)[0]:
            if (data := vpn.read(2000)).endswith(b"question"):
                asked = layer(data)
                vpn.write(
                    bytes(layer(src=address, dst=asked.src) / UDP(sport=PORT, dport=asked.sport) / b"answer")
                )
                return asked.src == source and connection.socket.recv(10) == b"answer"
    return False
