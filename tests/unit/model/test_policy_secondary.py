"""MultiNetworkPolicy, as rules."""

import pytest

from control.lab import objects
from tests.harness.model.policies import Compiled, labelled, multus, pod

FROM_DB = [{"from": [{"podSelector": labelled(app="db")}]}]


def policy(networks="storage", **spec):
    return objects.multi_network_policy("p", networks, {"app": "web"}, namespace="shop", **spec)


@pytest.mark.parametrize(
    ("annotations", "networks", "filtered"),
    [
        (multus("storage"), "storage", {"net1"}),
        (multus("other, storage"), "shop/storage", {"net2"}),
        (multus("infra/storage@san0,storage"), "infra/storage", {"san0"}),
        (multus("infra/storage,other"), " storage , other", {"net2"}),
        (
            multus('[{"name": "a"}, {"name": "b", "namespace": "infra", "interface": "x", "mac": "0"}]'),
            "a,infra/b",
            {"net1", "x"},
        ),
        (multus(net3=("shop/storage", "192.0.2.1")), "storage", {"net3"}),
        (multus(net1=("storage",)), "storage", {"net1"}),
        (multus(), "dataplane", set()),
    ],
)
def test_which_interfaces_a_policy_is_for(annotations, networks, filtered):
    compiled = Compiled(pod("web", 1, 10, annotations=annotations), policy(networks))
    assert compiled.secondary.subjects.keys() == {f"web/{name}" for name in filtered}
    assert (compiled.primary.subjects, compiled.problems) == ({}, {})


def test_peers_are_pods_at_their_addresses_on_the_policy_s_networks():
    status = multus(net1=("shop/storage", "192.0.2.2", "2001:db8::2"), net2=("shop/other", "198.51.100.2"))
    compiled = Compiled(
        pod("web", 1, 10, annotations=multus("storage")),
        pod("db", 2, 12, annotations=status),
        policy(ingress=FROM_DB),
        objects.network_policy("primary", namespace="shop", ingress=[{}]),
    )

    def admitted():
        peers = ("192.0.2.2", "2001:db8::2", "198.51.100.2", "10.244.2.12")
        return [peer for peer in peers if compiled.allows("web/net1", "ingress", peer)]

    assert admitted() == ["192.0.2.2", "2001:db8::2"]
    compiled.put(
        pod("new", 2, 13, created="2026-01-01T00:00:00Z", annotations=multus(net1=("storage", "192.0.2.2")))
    )
    assert admitted() == ["2001:db8::2"]


def test_a_wide_range_stays_one_range():
    ports = [{"port": "32768", "endPort": 60999}]
    compiled = Compiled(pod("web", 1, 10, annotations=multus("storage")), policy(ingress=[{"ports": ports}]))
    assert [each[1:] for each in compiled.secondary.subjects["web/net1"].ingress[0][0].ports] == [
        (32768, 60999)
    ]


def test_a_pod_whose_requests_are_unknown_is_closed_on_the_usual_names():
    compiled = Compiled(policy(ingress=[{}]))
    compiled.attach(pod("web", 1, 10))
    compiled.compile()
    assert not compiled.allows("web/net1", "ingress", "192.0.2.2")
    compiled.put(pod("web", 1, 10, annotations=multus('[{"name": ')))
    assert not compiled.allows("web/net2", "ingress", "192.0.2.2")
    assert "Pod shop/web: k8s.v1.cni.cncf.io/networks" in compiled.problem_lines()[0]
    compiled.put(pod("web", 1, 10, annotations=multus("storage")))
    assert compiled.allows("web/net1", "ingress", "192.0.2.2")
    assert (compiled.secondary.subjects.keys(), compiled.problems) == ({"web/net1"}, {})


def test_a_policy_for_no_network_is_reported():
    assert "applies to no network" in Compiled(policy("")).problem_lines()[0]
