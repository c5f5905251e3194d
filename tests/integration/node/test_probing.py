"""`--routing auto` between a node of each backend, on networks that drop pod addresses and on others."""

import ipaddress
from contextlib import ExitStack, closing, contextmanager
from signal import SIGKILL

import pytest

from control.lab.cluster import Lab
from control.lab.traffic import Connection, EchoServer, ask
from dataplane.kernel.tags import ROUTE_METRIC, ROUTE_PROTOCOL
from tests.harness.agents import restart, status
from tests.harness.lab.vpn import Vpn
from tests.harness.lossy_networks import (
    behind_a_firewall,
    found,
    in_a_cloud,
    on_the_switch,
    pod_addresses,
    rules,
    wait_until_agreed,
    wait_until_found,
    without_icmp,
)
from tests.harness.node_contents import routes
from tests.harness.probes import check_large_messages
from tests.harness.prometheus import samples, total
from tests.harness.steady import check_both_ways, reached, steady_traffic, untranslated_paths
from tests.harness.world import PORT, World

pytestmark = pytest.mark.long

DIRECT, TUNNELLED, OK = ["direct"] * 2, ["vxlan"] * 2, ["ok"] * 2


@pytest.fixture(scope="module")
def pair(in_sandbox):
    """Each test restarts an agent, which checks its peer at once, whatever the last test left."""
    with World(("ebpf", "netlink")) as world:
        yield world


def check_pods(world):
    for family in world.families:
        for client, server in ((world.client, world.remote), (world.remote, world.client)):
            assert reached(client, server.address(family)).source == client.address(family)
            assert reached(client.node, server.address(family)).server == server.name
            assert reached(client, server.node.address(family)).server == server.node.name


def test_a_node_that_joins_in_a_cloud_tunnels_once_it_is_ready_and_its_probes_leave_no_record(in_sandbox):
    with Lab(nodes=2, agents=False) as lab:
        for node, backend in zip(lab.nodes, ("netlink", "ebpf"), strict=True):
            lab.topology.switch.drop_foreign_addresses(node)
            node.start_agent(f"--backend={backend}")
        assert found(lab.nodes[1], lab.nodes[0], "path") == TUNNELLED
        for node, peer in (lab.nodes, lab.nodes[::-1]):
            wait_until_found(node, peer, path=TUNNELLED, filtered=[True, True], probe=OK)
            assert status(node)["problems"] == []
            for flags in ((), ("--active",)):
                listed = node.dpctl("flows", *flags, "-o", "json")
                assert (listed.returncode, listed.stdout) == (0, "")
            assert (drops := samples(node, "drops_total")) and total(drops) == 0
        assert "10.244.2.0/24 vxlan dptunnel yes ok" in " ".join(lab.nodes[0].dpctl("nodes").stdout.split())


def test_a_network_that_starts_and_stops_filtering_is_followed_and_pods_connections_survive(pair):
    restart([pair.n2])
    wait_until_agreed(pair, *DIRECT)
    before = [routes(node) for node in pair.nodes]
    with ExitStack() as stack:
        connections = [
            stack.enter_context(Connection(client, server.address(family), PORT, "tcp", timeout=30))
            for client, server in ((pair.client, pair.remote), (pair.remote, pair.client))
            for family in pair.families
        ]
        first = [connection.ask() for connection in connections]
        with in_a_cloud(pair):
            wait_until_agreed(pair, *TUNNELLED)
            check_both_ways(pair)
            for family in pair.families:
                check_large_messages(pair, family)
            assert [connection.ask() for connection in connections] == first
        wait_until_agreed(pair, *DIRECT)
        check_both_ways(pair)
        assert [connection.ask() for connection in connections] == first
    assert [routes(node) for node in pair.nodes] == before


@pytest.mark.parametrize(
    ("port", "field", "family"),
    [
        ("iifname n1", "saddr", 4),
        ("iifname n2", "saddr", 6),
        ("oifname n1", "daddr", 6),
        ("oifname n2", "daddr", 4),
    ],
)
def test_a_filter_of_one_side_and_family_makes_both_ends_tunnel_that_family(pair, port, field, family):
    with on_the_switch(pair, f"{port} {pod_addresses(field, [family])[0]} drop"):
        restart([pair.n2])
        wait_until_agreed(pair, *("vxlan" if each == family else "direct" for each in pair.families))
        check_pods(pair)


def test_with_the_tunnels_port_closed_nothing_switches_and_only_a_cloud_is_a_fault(pair):
    restart([pair.n2])
    wait_until_agreed(pair, *DIRECT)
    with rules(pair.n1, "inet", "prerouting", "udp dport 8473 drop"):
        for network, finding in ((on_the_switch, "ok"), (in_a_cloud, "pods-blocked")):
            with network(pair):
                restart([pair.n2])
                wait_until_found(pair.n2, pair.n1, path=DIRECT, probe=[finding] * 2)


def test_restarts_keep_the_tunnel_and_lose_no_packet_even_while_the_peers_agent_is_down(pair):
    with in_a_cloud(pair):
        restart([pair.n2])
        wait_until_agreed(pair, *TUNNELLED)
        check_pods(pair)
        with steady_traffic(untranslated_paths(pair)):
            for node, peer in (pair.nodes, pair.nodes[::-1]):
                peer.stop_agent(SIGKILL)
                restart([node], signal=SIGKILL)
                wait_until_found(node, peer, path=TUNNELLED, probe=OK)
                peer.start_agent()


@pytest.mark.parametrize("number", [0, 1], ids=["ebpf", "netlink"])
def test_a_node_takes_the_way_of_a_peer_whose_agent_is_silent(pair, number):
    """It tunnels after a reboot in a cloud, and goes direct to a peer that was rolled back."""
    node, peer = pair.nodes[number], pair.nodes[1 - number]
    with in_a_cloud(pair):
        restart([pair.n2])
        wait_until_agreed(pair, *TUNNELLED)
        for each in pair.nodes:
            each.stop_agent()
        for family in pair.families:
            node.run("ip", f"-{family}", "route", "del", peer.pod_cidr(family))
        node.start_agent()
        wait_until_found(node, peer, path=TUNNELLED)
        check_pods(pair)
    peer.ip(
        f"route replace {node.pod_cidr(f)} via {node.address(f)} proto {ROUTE_PROTOCOL} metric {ROUTE_METRIC}"
        for f in pair.families
    )
    restart([node])
    wait_until_found(node, peer, path=DIRECT)
    for family in pair.families:
        assert reached(pair.client, pair.remote.address(family)).server == "remote"
    peer.start_agent()


@pytest.mark.parametrize("firewall", [behind_a_firewall, without_icmp])
def test_hosts_firewalls_move_no_path_that_works_and_hide_no_cloud(pair, firewall):
    restart([pair.n2])
    wait_until_agreed(pair, *DIRECT)
    with firewall(pair.n1), firewall(pair.n2):
        restart([pair.n2])
        assert (found(pair.n2, pair.n1, "path"), found(pair.n2, pair.n1, "probe")) == (DIRECT, OK)
        pair.n1.stop_agent()
        restart([pair.n2])
        assert (found(pair.n2, pair.n1, "path"), found(pair.n2, pair.n1, "probe")) == (DIRECT, OK)
        with in_a_cloud(pair):
            pair.n1.start_agent()
            wait_until_agreed(pair, *TUNNELLED)
            wait_until_found(pair.n1, pair.n2, probe=OK)


@pytest.mark.parametrize("network", [in_a_cloud, on_the_switch])
def test_a_path_that_flannel_still_carries_is_ready_for_its_removal(pair, network):
    with network(pair):
        for node, peer in (pair.nodes, pair.nodes[::-1]):
            here, there = (ipaddress.ip_network(each.pod_cidr(4)) for each in (node, peer))
            node.ip(
                [
                    f"link add flannel.1 up type vxlan id 1 remote {peer.address(4)} dstport 8472",
                    f"address add {here[0]}/32 dev flannel.1",
                    f"route add {there} via {there[0]} dev flannel.1 onlink",
                ]
            )
        try:
            restart([pair.n2])
            wait_until_agreed(pair, "vxlan", "vxlan" if network is in_a_cloud else "direct")
            assert reached(pair.n2, pair.client.address(4)).source == "10.244.2.0"
            assert reached(pair.remote, pair.n1.address(4)).server == "n1"
        finally:
            for node in pair.nodes:
                node.ip(["link del flannel.1"])
        assert ask(pair.client, pair.remote.address(4), PORT, "udp").server == "remote"


@contextmanager
def joined_by_a_vpn(nodes, carries):
    with closing(Vpn(nodes[0], "vpn0", nodes[1], "vpn0", carries)):
        for node in nodes:
            node.addresses = {4: f"172.31.0.{node.number}", 6: f"fd31::{node.number}"}
            addresses = (f"{node.address(4)}/24 dev vpn0", f"{node.address(6)}/64 dev vpn0 nodad")
            node.ip(f"address add {address}" for address in addresses)
        yield


def test_probes_cross_a_link_without_ethernet_headers(in_sandbox):
    allowed = ["172.31.", "fd31:"]
    with (
        Lab(nodes=2, agents=False) as lab,
        joined_by_a_vpn(lab.nodes, lambda source: source.startswith(tuple(allowed))),
    ):
        lab.n1, lab.n2 = lab.nodes
        lab.apply(*(node.manifest() for node in lab.nodes))
        lab.n2.agent_args.append("--backend=netlink")
        lab.start_agents()
        client, server = lab.add_pod(lab.n1, "client"), lab.add_pod(lab.n2, "server")
        with EchoServer(server, PORT):
            for ways in (TUNNELLED, DIRECT):
                wait_until_agreed(lab, *ways)
                for family in lab.families:
                    assert reached(client, server.address(family)).source == client.address(family)
                allowed += ["10.244.", "fd00:10:244:"]
                restart([lab.n2])
