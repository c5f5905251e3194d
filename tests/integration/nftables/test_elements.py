"""From the desired state to nft's commands."""

from ipaddress import ip_address, ip_network

import pytest

from dataplane.errors import DataplaneError
from dataplane.nftables import elements
from dataplane.nftables.conntrack.stale import may_strand_flows
from dataplane.state import PeerPath
from tests.harness.nftables.values import endpoints, frontend, key, pod_port

A, B = "10.244.1.10", "10.244.1.11"


def rendered(value, at="10.96.0.80"):
    return elements.of_frontends([(key(at), value)])


def test_a_new_backend_changes_the_size_and_adds_one_element():
    assert elements.difference(rendered(frontend(A)), rendered(frontend(A, B))).splitlines() == [
        "add element inet dataplane backends4 { 10.96.0.80 . 17 . 80 . 1 : 10.244.1.11 . 8080 }",
        "delete element inet dataplane sizes4 { 10.96.0.80 . 17 . 80 }",
        "add element inet dataplane sizes4 { 10.96.0.80 . 17 . 80 : 2 }",
    ]


def test_overlapping_ranges_are_merged():
    paths = [PeerPath((ip_network(cidr),), (), None) for cidr in ("10.0.0.0/23", "10.0.1.0/24")]
    assert list(elements.of_peers(paths)["peer_pods4"]) == ["10.0.0.0/23"]


def test_text_never_becomes_a_command():
    scoped = ip_address("fd00::80%x }; flush ruleset; {")
    assert "flush" not in elements.additions(rendered(frontend(scoped), at=scoped))
    with pytest.raises(DataplaneError, match="cannot be the name"):
        elements.of_pods([pod_port('dpv" }; flush', A)])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (None, frontend(A), True),
        (frontend(), frontend(A), True),
        (frontend(A), None, True),
        (frontend(A, B), frontend(A), True),
        (frontend(A, B), frontend(A, B, outsider_backends=endpoints(A)), True),
        (frontend(A), frontend(A, source_ranges=frozenset()), True),
        (frontend(A), frontend(A, B), False),
        (frontend(), frontend(), False),
    ],
)
def test_conntrack_is_read_only_when_a_flow_can_be_stale(old, new, expected):
    assert may_strand_flows(old, new) == expected
