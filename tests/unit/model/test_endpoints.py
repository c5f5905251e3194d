"""Which endpoints get a Service's traffic, as seen from node n1 in zone a."""

import pytest

from tests.harness.model.builders import (
    CLUSTER_IP,
    HTTP,
    TARGET,
    Programmed,
    endpoint,
    endpoint_slice,
    numbers,
    own_node,
    put,
    service,
)

FRONTEND = f"{CLUSTER_IP}:80/TCP"
DRAINING = {"ready": False, "serving": True, "terminating": True}

CLUSTER = {
    "missing conditions mean ready": ([endpoint(1), {"addresses": ["10.244.0.2"]}], {1, 2}),
    "unready": ([endpoint(1), endpoint(2, ready=False)], {1}),
    "unready, and not terminating": ([endpoint(1, ready=False, serving=True)], set()),
    "ready before draining": ([endpoint(1), endpoint(2, **DRAINING)], {1}),
    "draining as a last resort": ([endpoint(1, ready=False), endpoint(2, **DRAINING)], {2}),
    "missing serving is true": ([endpoint(1, ready=False, terminating=True)], {1}),
    "terminating, and not serving": ([endpoint(1, ready=False, serving=False, terminating=True)], set()),
    "published though terminating": (
        [endpoint(1), endpoint(2, ready=True, serving=False, terminating=True)],
        {1, 2},
    ),
    "zone hints": ([endpoint(1, zones=["b", "a"]), endpoint(2, zones=["b"])], {1}),
    "a zone hint is missing": ([endpoint(1, zones=["a"]), endpoint(2, zones=[])], {1, 2}),
    "no hint for this zone": ([endpoint(1, zones=["b"]), endpoint(2, zones=["c"])], {1, 2}),
    "unready ones need no hint": (
        [endpoint(1, zones=["a"]), endpoint(2, zones=["b"]), endpoint(3, ready=False)],
        {1},
    ),
    "a hint revives nothing": ([endpoint(1, zones=["a"], **DRAINING), endpoint(2, zones=["b"])], {2}),
    "draining ignores hints": (
        [endpoint(1, zones=["a"], **DRAINING), endpoint(2, zones=["b"], **DRAINING)],
        {1, 2},
    ),
    "node hints first": (
        [endpoint(1, zones=["b"], nodes=["n1"]), endpoint(2, zones=["a"], nodes=["n2"])],
        {1},
    ),
    "no hint for this node": (
        [endpoint(1, zones=["b"], nodes=["n3"]), endpoint(2, zones=["a"], nodes=["n2"])],
        {2},
    ),
    "a node hint is missing": ([endpoint(1, zones=["b"], nodes=["n1"]), endpoint(2, zones=["a"])], {2}),
    "only the first address": ([{"addresses": ["10.244.0.1", "10.244.0.2"]}, {"addresses": None}], {1}),
    "listed twice": ([endpoint(1, ready=False), endpoint(1), endpoint(1)], {1}),
    "leading zeros": ([{"addresses": ["010.244.00.010"]}], {10}),
}

LOCAL = {
    "only this node's": ([endpoint(1, "n1"), endpoint(2, "n2"), endpoint(3)], {1}),
    "none here": ([endpoint(1, "n1", ready=False), endpoint(2, "n2")], set()),
    "ready before draining": ([endpoint(1, "n1"), endpoint(2, "n1", **DRAINING)], {1}),
    "draining before remote": ([endpoint(1, "n1", **DRAINING), endpoint(2, "n2")], {1}),
    "hints do not count": ([endpoint(1, "n1", zones=["b"]), endpoint(2, "n2", zones=["a"])], {1}),
}


@pytest.mark.parametrize(("endpoints", "expected"), CLUSTER.values(), ids=CLUSTER)
def test_cluster_backends(endpoints, expected):
    together = [endpoint_slice(*endpoints)]
    apart = [endpoint_slice(entry, name=f"part-{n}") for n, entry in enumerate(endpoints)]
    for slices in (together, apart):
        assert numbers(Programmed(service(), *slices).frontends[FRONTEND].backends) == expected


@pytest.mark.parametrize(("endpoints", "expected"), LOCAL.values(), ids=LOCAL)
def test_local_backends(endpoints, expected):
    local = service(
        externalIPs=["198.51.100.1"], internalTrafficPolicy="Local", externalTrafficPolicy="Local"
    )
    frontends = Programmed(local, endpoint_slice(*endpoints)).frontends
    assert numbers(frontends[FRONTEND].backends) == expected
    assert numbers(frontends["198.51.100.1:80/TCP"].outsider_backends) == expected


def test_hints_follow_the_nodes_zone():
    model = Programmed(service(), endpoint_slice(endpoint(1, zones=["a"]), endpoint(2, zones=["b"])))
    for zone, expected in (("b", {2}), (None, {1, 2}), ("a", {1})):
        model.apply(put(own_node(zone)))
        assert numbers(model.frontends[FRONTEND].backends) == expected


@pytest.mark.parametrize(
    ("port", "offered", "expected"),
    [
        (HTTP, [{"name": "other", "port": 1}, TARGET], {8080}),
        (HTTP, [{**TARGET, "protocol": "UDP"}], set()),
        (HTTP, [{**TARGET, "protocol": "TCP"}], {8080}),
        (HTTP, [{"port": 80}], set()),
        (HTTP, [{"name": "http"}], set()),
        ({"port": 80}, [{"name": "", "port": 81}], {81}),
    ],
)
def test_ports_match_by_name_and_protocol(port, offered, expected):
    model = Programmed(service(ports=[port]), endpoint_slice(endpoint(1), ports=offered))
    assert {backend.port for backend in model.frontends[FRONTEND].backends} == expected


def test_slices_add_up_and_those_of_others_are_left_out():
    model = Programmed(
        service(),
        endpoint_slice(endpoint(1), name="old"),
        endpoint_slice(endpoint(1), endpoint(2), name="new", ports=[{**TARGET, "port": 9090}]),
        {**endpoint_slice(name="null"), "endpoints": None, "ports": None},
        {**endpoint_slice("example.org", name="names"), "addressType": "FQDN"},
        {**endpoint_slice(endpoint(3)), "metadata": {"name": "unlabelled", "namespace": "default"}},
        endpoint_slice("fd00::4", family=6),
        endpoint_slice(endpoint(5), namespace="elsewhere"),
    )
    assert set(map(str, model.frontends[FRONTEND].backends)) == {
        "10.244.0.1:8080",
        "10.244.0.1:9090",
        "10.244.0.2:9090",
    }
    assert model.problems == {}
