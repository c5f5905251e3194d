"""What each policy API means, as rules."""

from ipaddress import ip_address

import pytest

from control.lab import objects
from control.lab.objects import admin_policy, baseline_policy, cluster_policy, namespace
from control.model.names import Name
from control.model.policy.compiler import dns_backends
from dataplane.state import Endpoint
from tests.harness.model.builders import put
from tests.harness.model.policies import Compiled, addresses, labelled, pod

HTTP = {"name": "http", "containerPort": 8080}
WEB = pod("web", 1, 10, ports=[HTTP, {"name": "dns", "containerPort": 53, "protocol": "UDP"}])
CLUSTER = [
    namespace("shop", {"team": "sales"}),
    namespace("ops", {"team": "ops"}),
    WEB,
    pod("cart", 1, 11, ports=[{**HTTP, "containerPort": 81}]),
    pod("db", 2, 12, ports=[{**HTTP, "containerPort": 82}]),
    pod("probe", 2, 13, "ops"),
    pod("ops-db", 2, 14, "ops", {"app": "db"}),
]
PEERS = {
    "web": addresses(1, 10),
    "cart": addresses(1, 11),
    "db": addresses(2, 12),
    "probe": addresses(2, 13),
    "ops-db": addresses(2, 14),
    "stranger": addresses(2, 99),
    "gateway": addresses(2, 1),
    "n2": ["192.168.77.12", "fd00:77::12"],
    "outside": ["203.0.113.1", "2001:db8::1"],
}
ALL = set(PEERS)
PODS = {"web", "cart", "db", "probe", "ops-db"}
EVERY_POD = {"namespaces": {}}
OPS = {"namespaces": labelled(team="ops")}
EVERYWHERE = {"networks": ["0.0.0.0/0", "::/0"]}


def policy(name="p", **spec):
    return objects.network_policy(name, {"app": "web"}, namespace="shop", **spec)


def expression(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


def inbound(action, *peers, **fields):
    return {"action": action, "from": list(peers), **fields}


def outbound(action, *peers, **fields):
    return {"action": action, "to": list(peers), **fields}


def allowed(compiled, direction="ingress", port="80/TCP"):
    """Whom `web` may talk with. Both families and `judge` must agree."""
    found = [set(), set()]
    for name, pair in PEERS.items():
        for own, peer, names in zip(PEERS["web"], pair, found, strict=True):
            assert compiled.judged(own, direction, peer, port) == compiled.deciding(
                "web", direction, peer, port
            )
            if compiled.allows("web", direction, peer, port):
                names.add(name)
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize(
    ("peers", "expected"),
    [
        ([], ALL),
        ([{"podSelector": {}}], {"cart", "db"}),
        ([{"podSelector": labelled(app="db")}], {"db"}),
        ([{"namespaceSelector": {}}], PODS),
        ([{"namespaceSelector": labelled(team="ops")}], {"probe", "ops-db"}),
        ([{"namespaceSelector": labelled(team="ops"), "podSelector": labelled(app="db")}], {"ops-db"}),
        ([{"namespaceSelector": {}, "podSelector": labelled(app="db")}], {"db", "ops-db"}),
        ([{"namespaceSelector": labelled(team="ops")}, {"podSelector": labelled(app="db")}], PODS - {"cart"}),
        ([{"namespaceSelector": labelled(**{"kubernetes.io/metadata.name": "ops"})}], {"probe", "ops-db"}),
        ([{"namespaceSelector": expression("kubernetes.io/metadata.name", "NotIn", "ops")}], {"cart", "db"}),
        ([{"podSelector": expression("app", "In", "db", "cart")}], {"cart", "db"}),
        ([{"podSelector": expression("app", "NotIn", "db")}], {"cart"}),
        ([{"podSelector": expression("other", "NotIn", "db")}], {"cart", "db"}),
        ([{"podSelector": expression("app", "Exists")}], {"cart", "db"}),
        ([{"podSelector": expression("app", "DoesNotExist")}], set()),
        (
            [
                {"ipBlock": {"cidr": "10.244.2.7/24", "except": ["10.244.2.12/31", "10.244.2.64/26"]}},
                {
                    "ipBlock": {
                        "cidr": "fd00:244:2::7/64",
                        "except": ["fd00:244:2::c/127", "fd00:244:2::40/122"],
                    }
                },
            ],
            {"ops-db", "gateway"},
        ),
    ],
)
@pytest.mark.parametrize(("direction", "field"), [("ingress", "from"), ("egress", "to")])
def test_peers_of_a_network_policy(peers, expected, direction, field):
    compiled = Compiled(*CLUSTER, policy(**{direction: [{field: peers}]}))
    assert allowed(compiled, direction) == expected | {"web"}
    assert compiled.primary.subjects.keys() == {"web"}
    assert compiled.problems == {}


@pytest.mark.parametrize(
    ("spec", "isolated"),
    [
        ({}, {"ingress"}),
        ({"egress": []}, {"ingress"}),
        ({"egress": [{"ports": [{"port": 1}]}]}, {"ingress", "egress"}),
        ({"policyTypes": ["Egress"], "ingress": [{"ports": [{"port": 1}]}]}, {"egress"}),
        ({"policyTypes": ["Ingress"], "egress": [{"ports": [{"port": 1}]}]}, {"ingress"}),
    ],
)
def test_policy_types_default_as_in_the_api_server(spec, isolated):
    compiled = Compiled(*CLUSTER, policy(**spec))
    assert {each for each in ("ingress", "egress") if allowed(compiled, each) != ALL} == isolated


PROBES = ["80/TCP", "80/UDP", "80/SCTP", "81/TCP", "8080/TCP", "53/UDP", "53/TCP", "0/ICMP"]


@pytest.mark.parametrize(
    ("make", "ports", "expected"),
    [
        ("namespaced", [], set(PROBES)),
        ("namespaced", [{"port": 80}], {"80/TCP"}),
        ("namespaced", [{"port": "80", "protocol": "SCTP"}], {"80/SCTP"}),
        ("namespaced", [{"protocol": "UDP"}], {"80/UDP", "53/UDP"}),
        ("namespaced", [{"port": "54", "endPort": "81"}], {"80/TCP", "81/TCP"}),
        ("namespaced", [{"port": "http"}, {"port": "dns"}], {"8080/TCP"}),
        ("namespaced", [{"port": "absent"}], set()),
        ("admin", [{"portNumber": {"port": 80}}, {"namedPort": "dns"}], {"80/TCP", "53/UDP"}),
        ("admin", [{"portRange": {"protocol": "UDP", "start": 53, "end": 80}}], {"53/UDP", "80/UDP"}),
        (
            "cluster",
            [{"sctp": {"destinationPort": {"number": 80}}}, {"udp": {}}],
            {"80/SCTP", "80/UDP", "53/UDP"},
        ),
        (
            "cluster",
            [{"tcp": {"destinationPort": {"range": {"start": 53, "end": 80}}}}],
            {"53/TCP", "80/TCP"},
        ),
        ("cluster", [{"destinationNamedPort": "http"}], {"8080/TCP"}),
    ],
)
def test_ports(make, ports, expected):
    allowing = {
        "namespaced": policy(ingress=[{"ports": ports}]),
        "admin": admin_policy("a", 1, ingress=[inbound("Allow", EVERY_POD, ports=ports)]),
        "cluster": cluster_policy("c", "Admin", 1, ingress=[inbound("Accept", EVERY_POD, protocols=ports)]),
    }
    compiled = Compiled(*CLUSTER, policy("closed"), allowing[make])
    assert {port for port in PROBES if "db" in allowed(compiled, port=port)} == expected


def test_a_named_port_of_egress_is_each_peer_s_own_and_follows_it():
    compiled = Compiled(*CLUSTER, policy(egress=[{"ports": [{"port": "http"}]}]))
    assert [allowed(compiled, "egress", f"{port}/TCP") - {"web"} for port in (81, 82, 83)] == [
        {"cart"},
        {"db"},
        set(),
    ]
    sidecar = pod("db", 2, 12)
    sidecar["spec"]["initContainers"] = [
        {"restartPolicy": "Always", "ports": [{**HTTP, "containerPort": 83}]},
        {"ports": [{**HTTP, "containerPort": 82}]},
    ]
    compiled.put(sidecar)
    assert [allowed(compiled, "egress", f"{port}/TCP") - {"web"} for port in (82, 83)] == [set(), {"db"}]


DENY_OPS, DENY_ALL = inbound("Deny", OPS), inbound("Deny", EVERY_POD)
FROM_DBS = policy(ingress=[{"from": [{"namespaceSelector": {}, "podSelector": labelled(app="db")}]}])
NOT_PODS = {"gateway", "n2", "outside"}


@pytest.mark.parametrize(
    ("policies", "expected"),
    [
        ([admin_policy("a", 1, ingress=[DENY_OPS])], ALL - {"probe", "ops-db", "stranger"}),
        ([admin_policy("a", 1, ingress=[DENY_OPS]), FROM_DBS], {"web", "db"}),
        ([admin_policy("a", 1, ingress=[inbound("Allow", OPS)]), FROM_DBS], PODS - {"cart"}),
        ([admin_policy("a", 1, ingress=[inbound("Pass", OPS), DENY_ALL]), FROM_DBS], {"ops-db"}),
        ([admin_policy("a", 1, subject=OPS, ingress=[DENY_ALL])], ALL),
        ([baseline_policy(ingress=[DENY_ALL])], NOT_PODS),
        ([baseline_policy(ingress=[DENY_ALL]), FROM_DBS], {"web", "db", "ops-db"}),
        (
            [
                admin_policy("a", 2, ingress=[DENY_ALL]),
                cluster_policy("b", "Admin", 1, ingress=[inbound("Accept", OPS)]),
            ],
            NOT_PODS | {"probe", "ops-db"},
        ),
        (
            [
                admin_policy("b", 1, ingress=[inbound("Allow", OPS)]),
                cluster_policy("a", "Admin", 1, ingress=[DENY_ALL]),
            ],
            NOT_PODS,
        ),
        (
            [
                baseline_policy(ingress=[DENY_ALL]),
                cluster_policy("z", "Baseline", 1000, ingress=[inbound("Pass", OPS)]),
            ],
            NOT_PODS | {"probe", "ops-db"},
        ),
        (
            [admin_policy("a", 1, ingress=[inbound("Pass", OPS)]), baseline_policy(ingress=[DENY_ALL])],
            NOT_PODS,
        ),
    ],
)
def test_tiers(policies, expected):
    assert allowed(Compiled(*CLUSTER, *policies)) == expected


def test_nodes_and_networks_as_peers():
    rules = [outbound("Allow", {"nodes": labelled(role="storage")}), outbound("Deny", EVERYWHERE)]
    compiled = Compiled(*CLUSTER, admin_policy("a", 1, egress=rules))
    assert allowed(compiled, "egress") == {"n2"}
    compiled.put(objects.node("n2", PEERS["n2"], ["10.244.2.0/24"]))
    assert allowed(compiled, "egress") == set()


def test_rules_name_their_policy_also_for_a_remote_pod():
    isolating = [objects.network_policy(name, namespace="shop") for name in ("b", "a")]
    compiled = Compiled(*CLUSTER, *isolating, admin_policy("x", 1, ingress=[{**DENY_OPS, "name": "no-ops"}]))
    found = [compiled.judged(PEERS["db"][0], "ingress", PEERS[peer][0])[1:3] for peer in ("web", "probe")]
    assert found == [
        ("NetworkPolicy shop/a", "ingress isolation"),
        ("AdminNetworkPolicy x", "ingress[0] no-ops"),
    ]


@pytest.mark.parametrize(
    ("faulty", "words", "expected"),
    [
        (policy(egress=[{"too": []}, {"to": [{"podSelector": {}}]}]), "`too`", {"web", "cart", "db"}),
        (policy(egress=[{"to": [{}]}]), "either selectors or an ipBlock", {"web"}),
        (policy(egress=[{"to": [{"ipBlock": {"cidr": "10.0.0.0/33"}}]}]), "10.0.0.0/33", {"web"}),
        (policy(egress=[{"ports": [{"port": 90, "endPort": 80}]}]), "90 to 80", {"web"}),
        (policy(egress=[{"ports": [{"port": "80-90"}]}]), "'80-90'", {"web"}),
        (policy(egress={"to": []}), "must be a list", {"web"}),
        (policy(podSelector={"app": "cart"}, egress=[{}]), "spec.podSelector", {"web"}),
        (policy(policyTypes=["egress"], egress=[{}]), "spec.policyTypes", {"web"}),
        (policy(policyTypes=["Egress"], egress=[{}], more=1), "spec.more", {"web"}),
        (policy() | {"spec": "text"}, "spec: ", {"web"}),
        (
            admin_policy(
                "a",
                1,
                egress=[outbound("Allow", {"domainNames": ["a.*.test"]}, OPS), outbound("Deny", EVERYWHERE)],
            ),
            "'a.*.test' is not a domain name",
            set(),
        ),
        *(
            (
                admin_policy(
                    "a", 1, egress=[outbound(action, {"domainNames": names}), outbound("Deny", EVERYWHERE)]
                ),
                words,
                set(),
            )
            for action, names, words in (
                ("Deny", ["a.test"], "only for egress rules that allow; the rule denies everything"),
                ("Pass", ["a.test"], "only for egress rules that allow; the rule denies everything"),
                ("Allow", [], "domainNames is empty"),
                ("Allow", ["*.test"], "of two or more labels"),
                ("Allow", ["\u212a.test"], "is not a domain name"),
                ("Allow", ["a." * 130 + "test"], "longer than 246 characters"),
            )
        ),
        (admin_policy("a", 1, egress=[outbound("Pass", {"novel": {}})]), "denies everything", set()),
        (cluster_policy("c", "Admin", 1, egress=[outbound("Deny", {})]), "denies everything", set()),
        (admin_policy("a", 1, egress=[outbound("allow", OPS)]), "'allow'", set()),
        (
            admin_policy(
                "a",
                1,
                subject={"namespaces": expression("team", "in", "x")},
                egress=[outbound("Allow", OPS), outbound("Deny", EVERY_POD)],
            ),
            "spec.subject",
            NOT_PODS,
        ),
        (cluster_policy("c", "Top", 1, egress=[outbound("Deny", EVERY_POD)]), "spec.tier", NOT_PODS),
    ],
)
def test_a_faulty_policy_is_reported_and_fails_closed(faulty, words, expected):
    compiled = Compiled(*CLUSTER, faulty)
    assert allowed(compiled, "egress") == expected
    [line] = compiled.problem_lines()
    assert words in line and faulty["kind"] in line
    compiled.drop(faulty)
    assert (compiled.problems, compiled.primary.subjects) == ({}, {})


def test_who_owns_an_address():
    compiled = Compiled(*CLUSTER, FROM_DBS, pod("db", 2, 12, created="2026-01-01T00:00:00Z"))
    newer = pod("other", 2, 12, created="2026-01-02T00:00:00Z")
    compiled.put(newer)
    assert "db" not in allowed(compiled)
    compiled.put({**newer, "status": {**newer["status"], "phase": "Succeeded"}})
    assert "db" in allowed(compiled)
    on_host = pod("agent", 2, 99, labels={"app": "db"})
    on_host["spec"]["hostNetwork"] = True
    compiled.put(on_host, pod("impostor", 1, 11, labels={"app": "db"}, created="2027-01-01T00:00:00Z"))
    assert allowed(compiled) == {"web", "db", "ops-db"}


@pytest.mark.parametrize(
    ("policies", "expected"),
    [
        ([], ALL),
        ([objects.network_policy("elsewhere", namespace="ops")], ALL),
        ([objects.network_policy("p", {"app": "any"}, namespace="shop", ingress=[{}])], {"web"}),
        ([objects.network_policy("p", namespace="shop", ingress=[{}])], ALL),
        (
            [
                admin_policy(
                    "a", 1, subject={"pods": {"podSelector": labelled(a="b")}}, ingress=[inbound("Pass", OPS)]
                )
            ],
            ALL - {"web", "probe", "ops-db", "stranger"},
        ),
        (
            [admin_policy("a", 1, ingress=[inbound("Deny", EVERY_POD, ports=[{"namedPort": "http"}])])],
            NOT_PODS,
        ),
    ],
)
def test_a_pod_without_an_object_is_closed_wherever_a_policy_could_select_it(policies, expected):
    compiled = Compiled(*(each for each in CLUSTER if each is not WEB), *policies)
    assert compiled.compiler.lacks_objects_for(Name("shop", "web"), "") == (
        bool(policies) and policies[0]["metadata"]["name"] != "elsewhere"
    )
    compiled.attach(WEB)
    compiled.compile()
    assert allowed(compiled) == expected


@pytest.mark.parametrize(
    ("described", "is_its_own"),
    [
        (pod("web", 1, 50, uid="mine"), True),
        (pod("web", 1, 50), True),
        (pod("web", 1, 50, uid="earlier"), False),
        (pod("web", 2, 50), False),
        (pod("web", 1, 50, uid="of-the-mirror", annotations={"kubernetes.io/config.mirror": "mine"}), True),
        (pod("web", 1, 10, uid="other"), True),
    ],
)
def test_which_object_describes_a_local_pod(described, is_its_own):
    compiled = Compiled(policy(ingress=[{}]))
    compiled.attach(WEB, "mine")
    compiled.put(described)
    assert (allowed(compiled) == ALL) == is_its_own
    compiled.drop(described)
    assert (allowed(compiled) == ALL) == is_its_own


def test_under_an_api_server_a_namespace_is_unknown_until_its_object_comes():
    rules = admin_policy(
        "a", 1, subject=OPS, ingress=[inbound("Deny", {"namespaces": labelled(team="none")})]
    )
    compiled = Compiled(*CLUSTER[2:], rules, implies_namespaces=False)
    assert allowed(compiled) == NOT_PODS
    assert compiled.compiler.lacks_objects_for(Name("shop", "web"), "")
    compiled.put(*CLUSTER[:2])
    assert allowed(compiled) == ALL
    assert not compiled.compiler.lacks_objects_for(Name("shop", "web"), "")


def test_beside_kube_proxy_only_cluster_ips_pass_unjudged():
    service = objects.service("web", ["10.96.0.80"], [80], externalIPs=["203.0.113.1"])
    compiled = Compiled(*CLUSTER, policy(policyTypes=["Egress"]), services=False)
    assert not compiled.allows("web", "egress", "10.96.0.80")
    compiled.put(service)
    assert compiled.allows("web", "egress", "10.96.0.80")
    assert allowed(compiled, "egress") == {"web"}
    assert compiled.primary.subjects.keys() == {"web"}
    assert dns_backends([ip_address("10.96.0.80")], compiled.cluster, compiled.compiler.is_cluster_ip) is None


def backends(*names):
    return {Endpoint(ip_address(address), 53) for name in names for address in PEERS[name]}


DNS = [{"port": 53, "protocol": "UDP"}]
ONLY_CART = objects.network_policy(
    "dns", {"app": "db"}, namespace="shop", ingress=[{"from": [{"podSelector": labelled(app="cart")}]}]
)


@pytest.mark.parametrize(
    ("rules", "servers", "barred"),
    [
        (policy(egress=[{"ports": DNS}]), backends("db", "outside"), set()),
        (policy(egress=[{"ports": [{"port": 53}]}]), backends("db"), {"web"}),
        (policy(egress=[{"to": [{"podSelector": {}}]}]), backends("db", "probe"), {"web"}),
        (ONLY_CART, backends("probe"), set()),
        (ONLY_CART, backends("probe", "db"), {"web"}),
        (ONLY_CART, backends("stranger"), {"web", "cart"}),
        (ONLY_CART, None, {"web", "cart"}),
    ],
)
def test_the_dns_cache_is_for_pods_that_may_ask_every_server(rules, servers, barred):
    compiled = Compiled(*CLUSTER, rules, dns=servers)
    assert {link for link, each in compiled.primary.subjects.items() if not each.may_use_dns_cache} == barred
    compiled.drop(rules)
    assert compiled.primary.subjects == {}


def test_a_name_server_stands_for_its_backends():
    compiled = Compiled()
    compiled.cluster.apply(
        put(
            objects.service("dns", ["10.96.0.10"], [53]),
            objects.endpoint_slice("dns", 4, ["10.244.2.12"], [1053]),
        )
    )
    servers = map(ip_address, ["10.96.0.10", "203.0.113.1"])
    found = dns_backends(servers, compiled.cluster, compiled.compiler.is_cluster_ip)
    assert set(map(str, found)) == {"10.244.2.12:1053", "203.0.113.1:53"}


def test_a_change_sends_only_what_differs_and_equal_selectors_share_a_group():
    same = [{"podSelector": labelled(app="db")}, {"podSelector": expression("app", "In", "db")}]
    remote = objects.network_policy("r", namespace="ops", ingress=[{"from": [{"podSelector": {}}]}])
    compiled = Compiled(*CLUSTER, remote, *(policy(f"p{n}", ingress=[{"from": [same[n]]}]) for n in (0, 1)))
    assert {group.name for group in compiled.primary.groups} == {
        "pods {app=db} in shop",
        "10.244.1.10,fd00:244:1::a",
    }
    assert compiled.put(pod("probe", 2, 13, "ops", {"a": "b"}), WEB, remote).primary[:2] == ({}, {})
    changes = compiled.put(pod("db-2", 2, 20, labels={"app": "db"})).primary
    assert ([len(each.joined) for each in changes.groups.values()], changes.subjects) == ([2], {})
