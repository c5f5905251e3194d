"""What the model reads from Node objects."""

import pytest

from control.lab import objects
from tests.harness.model.builders import Programmed, drop, own_node, put


def peer(addresses=(), **spec):
    listed = [{"type": kind, "address": address} for kind, address in addresses]
    return {**objects.node("n2", [], []), "spec": spec, "status": {"addresses": listed}}


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ([("Hostname", "n2")], []),
        (
            [("ExternalIP", "203.0.113.2"), ("InternalIP", "10.0.0.2"), ("InternalIP", "10.0.0.3")],
            ["10.0.0.2"],
        ),
        ([("ExternalIP", "203.0.113.2"), ("InternalIP", "fd00::2")], ["fd00::2", "203.0.113.2"]),
    ],
)
def test_a_peer_has_one_address_a_family(listed, expected):
    assert list(map(str, Programmed(peer(listed)).peers["n2"].addresses)) == expected


@pytest.mark.parametrize(
    ("spec", "cidrs", "drops"),
    [
        ({}, [], False),
        ({"podCIDR": "10.244.2.7/24", "providerID": "kind://docker/n2"}, ["10.244.2.0/24"], False),
        (
            {"podCIDRs": ["fd00:2::/64", "10.244.2.0/24"], "providerID": "aws:///i-1"},
            ["fd00:2::/64", "10.244.2.0/24"],
            True,
        ),
    ],
)
def test_pod_cidrs_and_clouds(spec, cidrs, drops):
    found = Programmed(peer(**spec)).peers["n2"]
    assert (list(map(str, found.pod_cidrs)), found.drops_foreign_addresses) == (cidrs, drops)


@pytest.mark.parametrize("cidr", ["0.0.0.0/0", "10.244.2.0/31", "many"])
def test_an_unusable_pod_cidr_is_reported(cidr):
    model = Programmed(peer(podCIDR=cidr))
    assert model.peers == {} and cidr in model.problems["Node n2"]


@pytest.mark.parametrize(
    ("part", "fields", "leaving"),
    [
        ("spec", {"taints": [{"key": "node.kubernetes.io/unschedulable"}]}, False),
        ("spec", {"taints": [{"key": "ToBeDeletedByClusterAutoscaler"}]}, True),
        ("metadata", {"deletionTimestamp": "2026-01-01T00:00:00Z"}, True),
    ],
)
def test_leaving(part, fields, leaving):
    node = own_node()
    node[part].update(fields)
    model = Programmed(node)
    assert model.cluster.is_leaving == leaving
    model.apply(drop(node))
    assert model.cluster.is_leaving
    model.apply(put(own_node()))
    assert not model.cluster.is_leaving and model.peers == {}
