"""The decisions of encryption: pod ranges, peers' states, contested keys and addresses, and annotations."""

from ipaddress import ip_address, ip_network

import msgspec
import pytest

from control.model.nodes import annotations_for, peer_of
from control.model.objects import KEY_ANNOTATION, PORT_ANNOTATION, Node
from dataplane.node.encryption.peers import NodeClaim, WireGuardPeers
from dataplane.node.encryption.pod_ranges import find_pod_ranges, without
from dataplane.node.encryption.sessions import PeerState, Session
from dataplane.node.encryption.wireguard import Counters
from dataplane.state import Endpoint, Peer, WireGuardKey

KEY = "B" * 42 + "A="
NOON = 1_800_000_000


def networks(text):
    return tuple(map(ip_network, text.split()))


def node(address, cidrs):
    return Peer((ip_address(address),), networks(cidrs))


@pytest.mark.parametrize(
    ("nodes", "given", "hosts", "subnets", "expected"),
    [
        (
            [node("192.0.2.1", "10.244.1.0/24 fd00:10:244:1::/64")],
            "",
            "",
            "",
            "10.244.0.0/16 fd00:10:244::/48",
        ),
        (
            [node("192.0.2.1", "10.1.1.0/24"), node("192.0.2.2", "10.2.0.0/26")],
            "",
            "",
            "",
            "10.1.0.0/16 10.2.0.0/16",
        ),
        ([node("10.0.1.1", "10.0.128.0/24")], "", "", "", "10.0.128.0/17"),
        ([node("10.0.1.1", "10.0.128.0/24"), node("10.0.200.1", "")], "", "", "", "10.0.128.0/18"),
        ([node("192.0.2.1", "10.0.0.0/24")], "", "10.0.16.1", "", "10.0.0.0/20"),
        ([node("192.0.2.1", "10.0.0.0/24")], "", "", "10.0.64.0/24", "10.0.0.0/18"),
        ([node("192.0.2.1", "10.0.0.0/24")], "", "", "10.0.0.0/8", ""),
        ([node("192.0.2.1", "10.0.0.0/24 fd00::/112")], "10.0.0.0/12", "", "", "10.0.0.0/12 fd00::/96"),
        ([node("10.9.0.1", "10.0.0.0/24")], "10.0.0.0/12", "", "", "10.0.0.0/16"),
    ],
)
def test_a_pod_range_never_holds_a_machine(nodes, given, hosts, subnets, expected):
    found = find_pod_ranges(nodes, networks(given), map(ip_address, hosts.split()), networks(subnets))
    assert tuple(found) == networks(expected)


def test_a_range_goes_round_the_own_pod_cidr():
    own = networks("fd00::/64 10.0.1.0/24")
    assert set(without(ip_network("10.0.0.0/22"), own)) == set(networks("10.0.0.0/24 10.0.2.0/23"))
    assert without(ip_network("10.0.1.0/24"), own) == []
    assert without(ip_network("10.1.0.0/16"), own) == [ip_network("10.1.0.0/16")]


def states(*readings):
    """Each reading is a time, the date of the last handshake, and the bytes received and sent."""
    session, found = Session(0), []
    for now, *counters in readings:
        session.update(Counters(*counters), now, NOON + now)
        found.append(session.state.value)
    return found


def test_a_peer_that_never_answers_gets_some_time():
    assert states((1, 0, 0, 148), (44, 0, 0, 1480), (45, 0, 0, 1480)) == ["connecting"] * 2 + ["no-handshake"]


def test_an_idle_peer_stays_encrypted_until_its_handshake_is_old():
    keepalives = [(now, NOON, 92, 180 + 32 * (now // 25)) for now in range(1, 260, 25)]
    assert states(*keepalives) == ["encrypted"] * 10 + ["stale"]


def test_a_peer_that_answers_no_data_is_stale_until_it_does():
    readings = [(1, NOON, 92, 180), (2, NOON, 92, 9000), (31, NOON, 92, 9500), (32, NOON, 92, 9500)]
    assert states(*readings, (33, NOON, 124, 9500)) == ["encrypted"] * 3 + ["stale", "encrypted"]


def test_a_handshake_is_as_old_as_its_date_only_at_first_sight():
    assert states((1, NOON - 500, 92, 180)) == [PeerState.STALE.value]
    assert states((1, NOON, 92, 180), (130, NOON - 9000, 184, 360)) == ["encrypted"] * 2


def claim(key, cidrs, first_handshake=None):
    return NodeClaim(key, Endpoint(ip_address("192.0.2.1"), 8474), networks(cidrs), first_handshake)


def allowed(peers):
    return {key: " ".join(sorted(map(str, each.networks))) for key, each in peers.claims.winners().items()}


def test_a_machine_under_two_names_is_one_peer(problems):
    peers = WireGuardPeers(None, problems, None)
    peers.stage_node("old", claim("key", "10.0.1.0/24 192.0.2.1"))
    peers.stage_node("new", claim("key", "10.0.2.0/24 192.0.2.1"))
    assert allowed(peers) == {"key": "10.0.1.0/24 10.0.2.0/24 192.0.2.1/32"}
    peers.stage_node("old", None)
    assert allowed(peers) == {"key": "10.0.2.0/24 192.0.2.1/32"}


def test_an_address_goes_to_the_machine_that_answered_last(problems):
    peers = WireGuardPeers(None, problems, None)
    peers.stage_node("a", claim("old", "10.0.1.0/24 192.0.2.1", first_handshake=5))
    peers.stage_node("b", claim("new", "10.0.2.0/24 192.0.2.1"))
    assert allowed(peers) == {"old": "10.0.1.0/24 192.0.2.1/32", "new": "10.0.2.0/24"}
    peers.stage_node("b", claim("new", "10.0.2.0/24 192.0.2.1", first_handshake=9))
    assert allowed(peers) == {"old": "10.0.1.0/24", "new": "10.0.2.0/24 192.0.2.1/32"}
    peers.stage_node("b", None)
    assert allowed(peers) == {"old": "10.0.1.0/24 192.0.2.1/32"}


def peer_with(annotations):
    manifest = {"metadata": {"name": "n", "annotations": annotations}, "spec": {"podCIDR": "10.0.1.0/24"}}
    return peer_of(msgspec.convert(manifest, Node))


@pytest.mark.parametrize("key", [None, WireGuardKey(KEY, 1, False), WireGuardKey(KEY, 65535, True)])
def test_peers_read_the_key_that_was_published(key):
    found = peer_with(msgspec.to_builtins(annotations_for(key)))
    assert (found.wireguard, found.key_fault) == (key, None)


def test_a_key_may_be_written_as_yaml_gives_it():
    assert peer_with({KEY_ANNOTATION: f"{KEY}\n", PORT_ANNOTATION: 8474}).wireguard == (KEY, 8474, False)


@pytest.mark.parametrize(
    ("key", "port", "culprit"),
    [
        *((key, "8474", KEY_ANNOTATION) for key in ("", KEY[1:], KEY + "A", "é" * 43 + "=", 7, [KEY])),
        *((KEY, port, PORT_ANNOTATION) for port in (None, "", "0", "65536", "8_474", "9" * 5000, True)),
    ],
)
def test_a_bad_annotation_is_named_and_costs_the_node_nothing_else(key, port, culprit):
    found = peer_with({KEY_ANNOTATION: key, PORT_ANNOTATION: port})
    assert (found.wireguard, found.pod_cidrs) == (None, networks("10.0.1.0/24"))
    assert culprit in found.key_fault
