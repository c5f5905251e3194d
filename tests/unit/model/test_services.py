"""Where a Service is exposed, and how."""

from datetime import UTC, datetime
from ipaddress import ip_address, ip_network

import pytest

from control.model.services import HealthCheck
from dataplane.state import Endpoint, HostPort, PodLink, Protocol
from tests.harness.model.builders import (
    CLUSTER_IP,
    HTTP,
    SECOND_ADDRESS,
    TARGET,
    Programmed,
    drop,
    endpoint,
    endpoint_slice,
    numbers,
    own_node,
    put,
    service,
)

DUAL = (CLUSTER_IP, "fd00:10:96::80")
NODE_PORT = {**HTTP, "nodePort": 30080}
BALANCER = [{"ip": "192.0.2.1"}]
REMOTE = endpoint_slice(endpoint(2, "n2"))


def places(model):
    return {key.removesuffix("/TCP") for key in model.frontends}


def other_proxy():
    manifest = service()
    manifest["metadata"]["labels"] = {"service.kubernetes.io/service-proxy-name": ""}
    return manifest


PLACES = {
    "headless": (service(ips=["None"], externalIPs=["198.51.100.1"]), set()),
    "ExternalName": (service(type="ExternalName"), set()),
    "another proxy's": (other_proxy(), set()),
    "no ports": (service(ports=[]), set()),
    "only clusterIP": (service(clusterIPs=None), {"10.96.0.80:80"}),
    "dual stack": (service(ips=DUAL), {"10.96.0.80:80", "[fd00:10:96::80]:80"}),
    "two protocols": (
        service(ports=[HTTP, {"name": "s", "port": 80, "protocol": "SCTP"}]),
        {"10.96.0.80:80", "10.96.0.80:80/SCTP"},
    ),
    "IPv4 node port": (
        service(ports=[NODE_PORT]),
        {"10.96.0.80:80", "192.168.77.11:30080", "172.16.0.11:30080", "127.0.0.1:30080"},
    ),
    "IPv6 node port": (
        service(ips=DUAL[1:], ports=[NODE_PORT]),
        {"[fd00:10:96::80]:80", "[fd00:77::11]:30080"},
    ),
    "external IPs of its family": (
        service(externalIPs=["198.051.100.1", "2001:db8::1"]),
        {"10.96.0.80:80", "198.51.100.1:80"},
    ),
    "balancers": (
        service(
            ingress=[
                {"ip": "192.0.2.1", "ipMode": "VIP"},
                {"ip": "192.0.2.2", "ipMode": "Proxy"},
                {"ip": "2001:db8::1"},
                {"hostname": "example.org"},
            ]
        ),
        {"10.96.0.80:80", "192.0.2.1:80"},
    ),
}


@pytest.mark.parametrize(("manifest", "expected"), PLACES.values(), ids=PLACES)
def test_addresses(manifest, expected):
    model = Programmed(manifest)
    assert (places(model), model.problems) == (expected, {})


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        (["192.168.77.11/32", "fd00:77::11/128"], {"192.168.77.11", "[fd00:77::11]"}),
        (["172.16.0.0/12"], {SECOND_ADDRESS, "[fd00:77::11]"}),
        (["127.0.0.0/8", "2001:db8::/32"], {"127.0.0.1"}),
        (["0.0.0.0/0", "10.0.0.0/8", "2001:db8::/32"], {"127.0.0.1", "192.168.77.11", SECOND_ADDRESS}),
    ],
)
def test_node_port_addresses_restrict_only_the_families_that_they_name(ranges, expected):
    model = Programmed(service(ips=DUAL, ports=[NODE_PORT]), ranges=list(map(ip_network, ranges)))
    assert {place.removesuffix(":30080") for place in places(model) if place.endswith(":30080")} == expected


@pytest.mark.parametrize("internal", ["Cluster", "Local"])
@pytest.mark.parametrize("external", ["Cluster", "Local"])
def test_each_policy_governs_its_own_addresses(internal, external):
    policies = {"internalTrafficPolicy": internal, "externalTrafficPolicy": external}
    manifest = service(ports=[NODE_PORT], externalIPs=["198.51.100.1"], ingress=BALANCER, **policies)
    model = Programmed(manifest, REMOTE)
    for key, frontend in model.frontends.items():
        seen = (numbers(frontend.backends), frontend.outsider_backends, frontend.drops_when_empty)
        if key.startswith(CLUSTER_IP):
            assert seen == ((set(), None, True) if internal == "Local" else ({2}, None, False))
        else:
            assert seen == (({2}, frozenset(), True) if external == "Local" else ({2}, None, False))
    model.apply(drop(REMOTE))
    assert {(len(each.backends), each.drops_when_empty) for each in model.frontends.values()} == {(0, False)}


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ([], None),
        (["2001:db8::/32"], None),
        ([" 10.1.2.3/8 ", "2001:db8::/32", "203.000.113.0/24"], {"10.0.0.0/8", "203.0.113.0/24"}),
        (["192.168.77.0/24"], {"192.168.77.0/24", "192.0.2.1/32"}),
        (["172.16.0.0/12"], {"172.16.0.0/12"}),
    ],
)
def test_source_ranges(listed, expected):
    manifest = service(
        ports=[NODE_PORT], externalIPs=["198.51.100.1"], ingress=BALANCER, loadBalancerSourceRanges=listed
    )
    model = Programmed(manifest, REMOTE)
    guarded = {
        key: set(map(str, each.source_ranges)) for key, each in model.frontends.items() if each.source_ranges
    }
    assert guarded == ({"192.0.2.1:80/TCP": expected} if expected else {})
    model.apply(drop(REMOTE))
    assert model.frontends["192.0.2.1:80/TCP"].source_ranges is None  # everyone is refused


def test_affinity_is_per_service_port():
    brief = {"sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 5}}}
    model = Programmed(
        service(
            ports=[NODE_PORT, {"name": "dns", "port": 80, "protocol": "UDP"}], sessionAffinity="ClientIP"
        ),
        service("brief", ["10.96.0.81"], sessionAffinity="ClientIP", **brief),
        service("off", ["10.96.0.82"], sessionAffinity="None", **brief),
    )
    keys = (
        "10.96.0.80:80/TCP",
        "127.0.0.1:30080/TCP",
        "10.96.0.80:80/UDP",
        "10.96.0.81:80/TCP",
        "10.96.0.82:80/TCP",
    )
    tcp, node_port, udp, other, off = (model.frontends[key].affinity for key in keys)
    assert tcp == node_port and len({tcp.id, udp.id, other.id}) == 3
    assert (tcp.seconds, other.seconds, off) == (10800, 5, None)


def test_the_health_check_counts_local_ready_addresses_by_family():
    checked = {"type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 31000}
    ports = [HTTP, {"name": "other", "port": 81}]
    endpoints = [
        endpoint(1, "n1"),
        endpoint(2, "n1"),
        endpoint(3, "n2"),
        endpoint(4, "n1", ready=False, terminating=True),
    ]
    model = Programmed(
        service(ips=DUAL, ports=ports, **checked), endpoint_slice(*endpoints, ports=[TARGET, ports[1]])
    )
    assert model.health_checks == {"default/web": HealthCheck(31000, {4: 2, 6: 0})}
    assert model.apply(put(endpoint_slice(endpoint(9, "n2"), name="far"))).health_checks == {}
    for change in ({"externalTrafficPolicy": "Cluster"}, {"type": "NodePort"}, {"healthCheckNodePort": 0}):
        model.apply(put(service(**checked)))
        assert model.apply(put(service(**checked | change))).health_checks == {"default/web": None}


def test_an_external_ip_cannot_take_a_cluster_ip():
    thief = service("a-thief", ["10.96.0.81"], externalIPs=[CLUSTER_IP])
    model = Programmed(thief, endpoint_slice(endpoint(9), of="a-thief"), service(), REMOTE)
    key = f"{CLUSTER_IP}:80/TCP"
    assert numbers(model.frontends[key].backends) == {2}
    assert model.problems == {key: f"{key} goes to default/web, and not to default/a-thief"}
    model.apply(drop(service()))
    assert (numbers(model.frontends[key].backends), model.problems) == ({9}, {})


def claimant(name, number, created, **spec):
    manifest = service(name, [f"10.96.0.{number}"], **{"externalIPs": ["198.51.100.1"], **spec})
    manifest["metadata"]["creationTimestamp"] = created
    return manifest, endpoint_slice(endpoint(number), of=name)


@pytest.mark.parametrize(
    ("of_a", "of_z", "winner"),
    [
        ("2026-02-01T00:00:00Z", "2026-01-31T23:59:59Z", 2),
        ("2026-01-31T23:59:59Z", "2026-02-01T00:00:00Z", 1),
        ("2026-02-01T00:00:00Z", "2026-02-01T01:00:00+02:00", 2),
        ("2026-02-01T00:00:00Z", datetime(2026, 1, 1, tzinfo=UTC), 2),
        (None, "2026-02-01T00:00:00Z", 2),
        ("yesterday", "2026-02-01T00:00:00Z", 2),
        ("2026-02-01T00:00:00Z", "2026-02-01T00:00:00Z", 1),
        (None, None, 1),
    ],
)
def test_the_older_service_keeps_an_external_ip_whichever_a_node_hears_of_first(of_a, of_z, winner):
    both = [claimant("a", 1, of_a), claimant("z", 2, of_z)]
    for first, second in (both, both[::-1]):
        model = Programmed(*first)
        model.apply(put(*second))
        assert numbers(model.frontends["198.51.100.1:80/TCP"].backends) == {winner}
        assert "and not to" in model.problems["198.51.100.1:80/TCP"]


def test_a_newer_external_ip_does_not_take_a_node_port():
    older = claimant("z", 2, "2026-01-01T00:00:00Z", ports=[{**HTTP, "nodePort": 30080}])
    newer = claimant(
        "a", 1, "2026-02-01T00:00:00Z", ports=[{**HTTP, "port": 30080}], externalIPs=[SECOND_ADDRESS]
    )
    assert numbers(Programmed(*older, *newer).frontends[f"{SECOND_ADDRESS}:30080/TCP"].backends) == {2}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (service(externalIPs=["nowhere"]), "'nowhere' is not an IP address"),
        (service(ports=[{**HTTP, "protocol": "ICMP"}]), "'ICMP' is none of"),
        (service(ingress=BALANCER, loadBalancerSourceRanges=["10.0.0.0/33"]), "10.0.0.0/33"),
        (endpoint_slice("fd00::1"), "fd00::1 is not an IPv4 address"),
        (own_node(addresses=["n1.example"]), "'n1.example' is not an IP address"),
    ],
)
def test_a_bad_object_is_reported_and_its_last_good_version_stays(bad, cause):
    model = Programmed(service(), REMOTE)
    delta = model.apply(put(bad, service("good", ["10.96.0.81"])))
    assert list(map(str, delta.frontends)) == ["10.96.0.81:80/TCP"]
    (problem,) = model.problems.values()
    assert cause in problem and bad["metadata"]["name"] in problem
    model.apply(put(own_node(), service(), REMOTE))
    assert model.problems == {}


def pod_with(*mappings):
    ports = tuple(
        HostPort(address and ip_address(address), 8000, port, Protocol.TCP) for address, port in mappings
    )
    return PodLink("dpv1", 7, "", "", (ip_address("10.244.1.2"), ip_address("fd00:1::2")), host_ports=ports)


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        (None, {"127.0.0.1", "192.168.77.11", SECOND_ADDRESS, "[fd00:77::11]"}),
        ("0.0.0.0", {"127.0.0.1", "192.168.77.11", SECOND_ADDRESS}),
        ("::", {"[fd00:77::11]"}),
        (SECOND_ADDRESS, {SECOND_ADDRESS}),
        ("127.0.0.53", {"127.0.0.53"}),
        ("::1", set()),
        ("203.0.113.10", set()),
    ],
)
def test_host_ports_open_only_on_the_nodes_addresses_even_without_services(address, expected):
    model = Programmed(service(ports=[NODE_PORT]), services=False, ranges=[ip_network("10.0.0.0/8")])
    model.add(model.cluster.set_pod("dpv1", pod_with((address, 80))))
    assert places(model) == {f"{host}:8000" for host in expected}
    model.add(model.cluster.set_pod("dpv1", None))
    assert model.frontends == {}


def test_a_host_port_that_names_an_address_wins_it_once_the_node_has_it():
    model = Programmed()
    model.add(model.cluster.set_pod("dpv1", pod_with(("10.0.0.1", 81), (None, 80))))
    model.set_addresses(["10.0.0.1"])
    assert {key: list(map(str, each.backends)) for key, each in model.frontends.items()} == {
        "10.0.0.1:8000/TCP": ["10.244.1.2:81"],
        "127.0.0.1:8000/TCP": ["10.244.1.2:80"],
    }


def test_a_cluster_ip_that_the_agent_dials_keeps_its_other_ports_open():
    model, address = Programmed(service("mistake", ["192.0.2.1"])), ip_address("192.0.2.1")
    assert model.cluster_ips == {address}
    model.add(model.cluster.set_api_access(frozenset([Endpoint(address, 6443)]), is_cut_off=False))
    assert model.cluster_ips == set()
    model.add(model.cluster.set_api_access(frozenset(), is_cut_off=False))
    assert model.cluster_ips == {address}
