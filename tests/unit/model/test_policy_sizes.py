"""Long lists in a policy cost their sum, not their product."""

import tracemalloc

import pytest

from control.lab import objects
from control.model.policy.selectors import NAME_LABEL
from tests.harness.model.policies import Compiled, addresses, labelled, multus, pod

WEB = pod("web", 1, 10)


def among(key, *values, padding):
    values = [*values, *(f"other-{number}" for number in range(padding))]
    return {"matchExpressions": [{"key": key, "operator": "In", "values": values}]}


def cidrs(count):
    return [
        each
        for number in range(count)
        for each in (f"20.{number // 100}.{number % 100 * 2}.0/24", f"2001:db8:{number * 2:x}::/48")
    ]


def blocks(listed):
    return [{"ipBlock": {"cidr": cidr}} for cidr in listed]


def namespaced(peers, name="p"):
    return objects.network_policy(name, namespace="shop", ingress=[{"from": peers}])


def peers_of(state, link="web", direction="ingress"):
    rules = (rule for tier in getattr(state.subjects[link], direction) for rule in tier)
    return [peers for rule in rules if "[0]" in rule.name for peers in rule.peers]


@pytest.mark.parametrize(("namespaces", "values"), [(300, 400), (400, 300)])
def test_two_long_lists_in_a_selection(namespaces, values):
    selection = {
        "namespaceSelector": among(NAME_LABEL, "shop", padding=namespaces),
        "podSelector": among("app", "web", "db", padding=values),
    }
    rules = [{"action": "Deny", "from": [{"pods": selection}]}]
    policy = objects.admin_policy("a", 1, subject={"pods": selection}, ingress=rules)
    compiled = Compiled(WEB, pod("cart", 1, 11))
    tracemalloc.start()
    try:
        compiled.put(policy)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000
    compiled.put(pod("db", 2, 12), pod("db", 2, 13, "ops"), pod("cache", 2, 14))
    allowed = [compiled.allows("web", "ingress", addresses(2, number)[0]) for number in (12, 13, 14)]
    assert allowed == [False, True, True]
    assert compiled.primary.subjects.keys() == {"web"}
    compiled.drop(policy)
    assert not compiled.primary.groups


def test_blocks_are_one_group_but_for_those_with_exceptions():
    holed = {"ipBlock": {"cidr": "20.0.0.0/16", "except": ["20.0.0.0/22"]}}
    compiled = Compiled(WEB, namespaced([*blocks(cidrs(150)), holed, {"podSelector": labelled(app="db")}]))
    assert len(peers_of(compiled.primary)) == 3
    inside, outside = ["20.0.2.1", "20.0.5.1", "20.1.98.1", "2001:db8:2::1"], ["20.0.1.1", "2001:db8:1::1"]
    assert [each for each in inside + outside if compiled.allows("web", "ingress", each)] == inside


def test_networks_peers_are_one_group():
    rules = [{"action": "Deny", "to": [{"networks": [cidr]} for cidr in cidrs(50)]}]
    compiled = Compiled(WEB, objects.admin_policy("a", 1, subject={"namespaces": {}}, egress=rules))
    [(group, _)] = peers_of(compiled.primary, direction="egress")
    assert len(compiled.primary.groups[group]) == 100


def test_blocks_with_a_named_port_are_one_group():
    ports = [{"name": "http", "containerPort": 81}]
    rules = [{"to": blocks([*cidrs(50), "10.244.2.12/32"]), "ports": [{"port": "http"}]}]
    servers = [pod(f"db{number}", 2, number, ports=ports) for number in (12, 13)]
    compiled = Compiled(WEB, *servers, objects.network_policy("p", namespace="shop", egress=rules))
    [(group, _)] = peers_of(compiled.primary, direction="egress")
    assert len(group.name) < 250
    assert compiled.allows("web", "egress", "10.244.2.12", "81/TCP")
    assert not compiled.allows("web", "egress", "10.244.2.13", "81/TCP")


def test_a_long_list_has_a_short_name_of_its_own():
    listed = cidrs(100)
    lists = {"a": listed, "b": listed[::-1], "c": [*listed[:-1], "2001:db9::/48"], "d": listed[:2]}
    compiled = Compiled(WEB, *(namespaced(blocks(each), name) for name, each in lists.items()))
    a, b, c, d = (group.name for group, _ in peers_of(compiled.primary))
    assert a == b != c
    assert a.startswith("20.0.0.0/24,20.0.2.0/24,") and "(200 in all, " in a and len(a) < 200
    assert d == "20.0.0.0/24,2001:db8::/48"


def test_many_secondary_networks_are_not_spelt_out_for_each_peer():
    networks = ",".join(f"side{number}" for number in range(200))
    rules = [{"from": [{"podSelector": labelled(app=app)} for app in ("a", "b")]}]
    policy = objects.multi_network_policy("m", networks, namespace="shop", ingress=rules)
    compiled = Compiled(pod("web", 1, 10, annotations=multus("side7")), policy)
    assert [len(group.name) < 250 for group, _ in peers_of(compiled.secondary, "web/net1")] == [True, True]
