"""Nodes on different subnets, one on each backend, and nodes with several uplinks."""

from contextlib import closing

import pytest

from control.lab import objects
from control.lab.traffic import EchoServer, eventually
from tests.harness.agents import paths, problem, restart, status
from tests.harness.lab.vpn import Vpn
from tests.harness.node_contents import link_names, snapshot, tables
from tests.harness.probes import check_large_messages
from tests.harness.steady import check_both_ways, reached
from tests.harness.world import PORT, World

pytestmark = pytest.mark.long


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
    sources = own | {"172.31.0.8": pod.address(4), "fd31::8": pod.address(6)}
    far_end = apart.outside
    with closing(Vpn(node, "tun0", far_end, "tun0")):
        node.ip(["address add 172.31.0.1/24 dev tun0", "address add fd31::1/64 dev tun0 nodad"])
        far_end.ip(f"address add {each}/{64 if ':' in each else 24} dev tun0 nodad" for each in sources)
        far_end.ip(f"route add {address} dev tun0" for address in pod.addresses.values())
        eventually(lambda: "tun0" in status(node)["uplinks"])
        for address, source in sources.items():
            eventually(lambda address=address, source=source: reached(pod, address).source == source)
    eventually(lambda: tables(node) == before)
