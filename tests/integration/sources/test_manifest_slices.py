"""Endpoints and selectors become EndpointSlices."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from control.sources.manifests.controller import SliceController
from control.sources.manifests.parsing import parse
from dataplane.limits import Limits
from tests.harness.sources.recorder import Recorder, eventually

APP = {"app": "web"}
READY = [{"type": "Ready", "status": "True"}]
UNREADY = [{"type": "Ready", "status": "False"}]
ENDPOINTS = {
    "apiVersion": "v1",
    "kind": "Endpoints",
    "metadata": {"name": "web"},
    "subsets": [
        {
            "addresses": [{"ip": "192.0.2.1"}, {"ip": "2001:db8::1"}],
            "notReadyAddresses": [{"ip": "192.0.2.2"}],
            "ports": [{"port": 5432}],
        },
        {"addresses": [{"ip": "192.0.2.3"}], "ports": [{"port": 5433}]},
    ],
}
SLICE = {
    "apiVersion": "discovery.k8s.io/v1",
    "kind": "EndpointSlice",
    "metadata": {"name": "web-abcde", "labels": {"kubernetes.io/service-name": "web"}},
    "addressType": "IPv4",
    "ports": [{"port": 1}],
    "endpoints": [{"addresses": ["192.0.2.9"], "conditions": {"ready": True}}],
}


def service(name="web", selector=APP, target=8080, **spec):
    spec = {
        "clusterIP": "10.96.0.80",
        "selector": selector,
        "ports": [{"port": 80, "targetPort": target}],
    } | spec
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def pod(number, labels=APP, metadata=None, ports=(), **status):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": f"pod-{number}", "labels": labels} | (metadata or {}),
        "spec": {"nodeName": "n1", "containers": [{"name": "main", "image": "none", "ports": list(ports)}]},
        "status": {"podIP": f"10.244.0.{number}"} | status,
    }


def items_of(*objects):
    contents = parse("a.json", json.dumps(objects).encode(), Limits())
    assert contents.problems == []
    return contents.items


def resolved(*objects):
    seen = Recorder()
    seen.deliver(SliceController().update(items_of(*objects)))
    return seen


def backends(*objects):
    return sorted(
        (each.address_type, endpoint.addresses[0], port.port, endpoint.conditions.ready)
        for each in resolved(*objects).slices_of("web")
        for endpoint in each.endpoints
        for port in each.ports
    )


def test_a_selector_needs_every_label_and_the_same_namespace():
    both = APP | {"tier": "front"}
    pods = [pod(1, both | {"more": "x"}), pod(2), pod(3, both, {"namespace": "other"}), pod(4, None)]
    assert backends(service(selector=both), *pods) == [("IPv4", "10.244.0.1", 8080, True)]


@pytest.mark.parametrize("spec", [{"selector": {}}, {"selector": None}, {"type": "ExternalName"}])
def test_services_that_select_nothing(spec):
    assert backends(service(**spec), pod(1)) == []


@pytest.mark.parametrize(("target", "port"), [(None, 80), (0, 80), ("", 80), ("8081", 8081), (8082, 8082)])
def test_numbered_target_ports(target, port):
    assert backends(service(target=target), pod(1)) == [("IPv4", "10.244.0.1", port, True)]


def test_each_family_gets_a_slice():
    dual = pod(1, podIPs=[{"ip": "10.244.0.1"}, {"ip": "fd00::1"}])
    assert backends(service(), dual) == [("IPv4", "10.244.0.1", 8080, True), ("IPv6", "fd00::1", 8080, True)]


def test_legacy_endpoints():
    assert backends(ENDPOINTS) == [
        ("IPv4", "192.0.2.1", 5432, True),
        ("IPv4", "192.0.2.2", 5432, False),
        ("IPv4", "192.0.2.3", 5433, True),
        ("IPv6", "2001:db8::1", 5432, True),
    ]


def test_slices_win_over_endpoints_and_endpoints_over_the_selector():
    assert backends(service(), pod(1), ENDPOINTS) == backends(ENDPOINTS)
    assert backends(service(), pod(1), ENDPOINTS, SLICE) == [("IPv4", "192.0.2.9", 1, True)]


def test_a_pod_s_change_touches_only_its_service():
    controller = SliceController()
    controller.update(items_of(service(), service("db", {"app": "db"}), pod(1), pod(2, {"app": "db"})))
    assert [key.name for key in controller.update(items_of(pod(3)))] == ["pod-3", "web:0"]
    assert [key.name for key in controller.update(items_of(pod(3, APP | {"other": "label"})))] == ["pod-3"]


@pytest.mark.parametrize("publish", [False, True])
def test_the_real_controller_makes_the_same_endpoints(control_plane, publish):
    namespace = f"oracle-{int(publish)}"
    http = {"name": "http", "containerPort": 8080}
    pods = [
        pod(1, ports=[http], conditions=READY),
        pod(2, ports=[http | {"containerPort": 8081}], conditions=READY),
        pod(3, ports=[http | {"protocol": "UDP"}], conditions=READY),
        pod(4, ports=[http], conditions=UNREADY),
        pod(5, ports=[http], conditions=[{"type": "PodScheduled", "status": "True"}]),
        pod(6, ports=[http], conditions=READY, phase="Succeeded"),
        pod(7, ports=[http], conditions=READY, podIP=""),
        pod(8, metadata={"finalizers": ["example.com/held"]}, ports=[http], conditions=READY),
        pod(9, conditions=READY),
    ]
    pods[-1]["spec"]["initContainers"] = [
        {"name": "side", "image": "none", "restartPolicy": "Always", "ports": [http]}
    ]
    ports = [{"name": "a", "port": 80, "targetPort": "http"}, {"name": "b", "port": 53, "protocol": "UDP"}]
    objects = [service(clusterIP=None, ports=ports, publishNotReadyAddresses=publish), *pods]
    for item in objects:
        item["metadata"]["namespace"] = namespace
    control_plane.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}}, *objects)
    control_plane.delete(pods[7])

    def rows(*dumped):
        return {
            (endpoint.addresses, endpoint.conditions, endpoint.node_name, port.name, port.protocol, port.port)
            for each in resolved(*dumped).slices_of("web")
            for endpoint in each.endpoints or ()
            for port in each.ports or ()
        }

    ours = rows(*map(control_plane.get, objects))
    assert len(ours) == 13
    slices = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
    eventually(lambda: rows(control_plane.request("GET", slices)) == ours)


LABELS = st.dictionaries(st.sampled_from("ab"), st.sampled_from("xy"))
OBJECTS = (
    st.builds(pod, st.integers(1, 3), LABELS)
    | st.builds(service, st.sampled_from(["web", "db"]), LABELS)
    | st.sampled_from([ENDPOINTS, SLICE])
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(OBJECTS, max_size=6), max_size=6))
def test_any_history_ends_as_a_fresh_start_would(states):
    controller, seen, previous = SliceController(), Recorder(), {}
    for state in states:
        items = {key: item for each in state for key, item in items_of(each).items()}
        changes = controller.update(dict.fromkeys(previous) | items)
        assert all(seen.objects.get(key) != item for key, item in changes.items())
        seen.deliver(changes)
        assert seen.objects == SliceController().update(items)
        previous = items
