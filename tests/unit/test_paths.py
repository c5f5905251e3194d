"""How each peer is reached, and with what MTU. No kernel."""

from dataclasses import replace
from ipaddress import ip_address, ip_network

import pytest

from dataplane.node.host_links import HostLinks
from dataplane.node.paths import Route, Routing, choose_mtu, plan_peer, tunnel_mac
from dataplane.state import Peer, Tunnel, Uplink


def node(addresses, cidrs, **fields):
    return Peer(tuple(map(ip_address, addresses.split())), tuple(map(ip_network, cidrs.split())), **fields)


CIDRS = "10.244.2.0/24 fd00:244:2::/64"
OWN = node("192.168.0.1 fd00::1", "10.244.1.0/24 fd00:244:1::/64")
NEAR, FAR = node("192.168.0.2 fd00::2", CIDRS), node("192.168.9.2 fd09::2", CIDRS)
ETH0 = Uplink("eth0", 2, "02:00:00:00:00:01", 1500, OWN.addresses)
SURVEY = HostLinks(
    ETH0, (ETH0,), frozenset(OWN.addresses), {ip_network("192.168.0.0/24"): 2, ip_network("fd00::/64"): 2}
)
GATEWAYS = (ip_address("10.244.1.1"), ip_address("fd00:244:1::1"))
TUNNEL = Tunnel(Uplink("dptunnel", 9, "0e:00:00:00:00:01", 1450, GATEWAYS), OWN.addresses[0], 8473)


def plan(peer, routing="auto", own=OWN, survey=SURVEY, tunnel=TUNNEL):
    return plan_peer(peer, own, Routing(routing), survey, tunnel if Routing(routing).may_tunnel else None)


def ways(found, peer):
    names = {0: "unreachable", 2: "direct", 9: "vxlan"}
    return [names[found.routes[c].ifindex] if c in found.routes else "none" for c in peer.pod_cidrs]


@pytest.mark.parametrize(
    ("routing", "peer", "expected"),
    [
        ("auto", NEAR, ["direct", "direct"]),
        ("auto", FAR, ["vxlan", "vxlan"]),
        ("auto", replace(NEAR, drops_foreign_addresses=True), ["vxlan", "vxlan"]),
        ("auto", node("192.168.0.2", CIDRS), ["direct", "vxlan"]),
        ("auto", node("192.168.0.2 fd09::2", CIDRS), ["direct", "vxlan"]),
        ("auto", node("", CIDRS), ["unreachable", "unreachable"]),
        ("vxlan", NEAR, ["vxlan", "vxlan"]),
        ("vxlan", node("fd00::2", CIDRS), ["unreachable", "unreachable"]),
        ("direct", replace(NEAR, drops_foreign_addresses=True), ["direct", "direct"]),
        ("direct", FAR, ["unreachable", "unreachable"]),
        ("direct", node("192.168.0.2", CIDRS), ["direct", "unreachable"]),
        ("native", FAR, ["none", "none"]),
    ],
)
def test_each_mode_picks_its_way_and_names_what_it_cannot_reach(routing, peer, expected):
    found = plan(peer, routing)
    assert ways(found, peer) == expected
    assert len(found.problems) == expected.count("unreachable")
    assert found.path.pod_cidrs == peer.pod_cidrs


@pytest.mark.parametrize(
    "own", [replace(OWN, drops_foreign_addresses=True), replace(OWN, addresses=OWN.addresses[:1])]
)
def test_what_makes_the_peer_tunnel_to_us_makes_us_tunnel_too(own):
    assert ways(plan(NEAR, own=own), NEAR)[1] == "vxlan"


def test_nodes_whose_tunnels_differ_in_family_are_reported_at_both_ends():
    own = replace(OWN, addresses=OWN.addresses[1:])
    found = plan(NEAR, "vxlan", own, tunnel=replace(TUNNEL, address=own.addresses[0]))
    assert ways(found, NEAR) == ["unreachable"] * 2 and "no tunnel over IPv6" in found.problems[0]


def test_a_tunnel_route_leads_through_a_neighbour_to_the_peers_address():
    found = plan(FAR)
    for cidr, gateway in zip(FAR.pod_cidrs, GATEWAYS, strict=True):
        route = found.routes[cidr]
        assert route.source == gateway
        assert found.remotes[found.neighbours[route.via]] == FAR.addresses[0] == found.path.tunnel_address
    assert (found.path.direct_addresses, found.path.tunnelled_addresses) == ((), FAR.addresses)


def test_pods_keep_their_address_to_peers_that_are_not_tunnelled():
    assert plan(NEAR).path.direct_addresses == NEAR.addresses
    assert plan(FAR, "native").path.direct_addresses == FAR.addresses


def test_auto_tunnels_a_filtered_family_and_keeps_a_direct_route_for_its_probes():
    found = plan_peer(NEAR, OWN, Routing.AUTO, SURVEY, TUNNEL, NEAR.pod_cidrs[:1])
    assert ways(found, NEAR) == ["vxlan", "direct"]
    assert found.routes[ip_network("10.244.2.255/32")] == Route(NEAR.addresses[0], 2)
    assert (found.path.tunnelled_addresses, found.path.direct_addresses) == (
        NEAR.addresses[:1],
        NEAR.addresses[1:],
    )
    assert ways(plan_peer(NEAR, OWN, Routing.AUTO, SURVEY, None, NEAR.pod_cidrs), NEAR) == ["direct"] * 2


@pytest.mark.parametrize("routing", ["auto", "direct", "vxlan", "native"])
def test_only_auto_lets_probes_switch_a_path(routing):
    assert {path.switchable for path in plan(NEAR, routing).target.paths} == {routing == "auto"}


def test_the_most_specific_link_wins():
    survey = replace(SURVEY, on_link={ip_network("192.168.0.0/16"): 2, ip_network("192.168.9.0/24"): 3})
    assert plan(FAR, survey=survey).routes[FAR.pod_cidrs[0]] == Route(FAR.addresses[0], 3)


@pytest.mark.parametrize("cidr", ["10.244.1.0/24", "10.244.0.0/16", "10.244.1.128/25"])
def test_a_pod_cidr_that_overlaps_ours_gets_no_route(cidr):
    found = plan(node("192.168.0.2", cidr))
    assert (found.routes, found.path.pod_cidrs) == ({}, ()) and "overlaps" in found.problems[0]


def test_a_stale_node_with_our_address_gets_no_path():
    found = plan(node("192.168.0.1", CIDRS))
    assert (found.path, found.routes) == (None, {}) and "is this node's" in found.problems[0]


def test_the_tunnel_mac_is_part_of_the_wire_format():
    assert tunnel_mac(ip_address("192.168.0.1")) == "0e:e3:f3:18:4a:20"


@pytest.mark.parametrize(
    ("given", "routing", "addresses", "uplink_mtu", "mtu", "is_problem"),
    [
        (None, "auto", "192.168.0.1 fd00::1", 1500, 1450, False),
        (None, "vxlan", "fd00::1", 9001, 8931, False),
        (None, "auto", "", 1500, 1450, False),
        (None, "direct", "192.168.0.1", 1500, 1500, False),
        (None, "native", "192.168.0.1", 65535, 65000, False),
        (None, "auto", "192.168.0.1", 1300, 1280, True),
        (1500, "auto", "192.168.0.1", 1500, 1500, False),
        (1500, "vxlan", "192.168.0.1", 1500, 1500, True),
        (9000, "direct", "192.168.0.1", 1500, 9000, True),
    ],
)
def test_the_mtu_leaves_room_for_the_tunnel(given, routing, addresses, uplink_mtu, mtu, is_problem):
    choice = choose_mtu(given, Routing(routing), node(addresses, CIDRS), replace(ETH0, mtu=uplink_mtu))
    assert (choice.mtu, bool(choice.problem)) == (mtu, is_problem)
