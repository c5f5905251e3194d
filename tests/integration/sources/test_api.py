"""The API source against a real API server."""

import json
import threading
import uuid
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from control.lab import objects
from control.model.objects import EndpointSlice, Node, ObjectKey, Pod, Service
from control.sources.api.source import ApiSource
from tests.harness.sources.api import QUICK, reader
from tests.harness.sources.recorder import eventually, recording
from tests.harness.sources.relay import Relay


@pytest.fixture
def space():
    """A namespace of this test's own, since the tests share one server."""
    return f"test-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def relay(control_plane):
    with closing(Relay(control_plane.port)) as running:
        yield running


def service(namespace, name, port=80, labels=None):
    metadata = {"namespace": namespace, "name": name, "labels": labels or {}}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": port}]}}


def endpoint_slice(namespace, name, port=8080, labels=None):
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"namespace": namespace, "name": name, "labels": labels or {}},
        "addressType": "IPv4",
        "ports": [{"port": port}],
        "endpoints": [{"addresses": ["10.244.0.5"]}],
    }


def node(name, heartbeat="2026-01-01T00:00:00Z", address="192.0.2.1"):
    status = {
        "addresses": [{"type": "InternalIP", "address": address}],
        "conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": heartbeat}],
    }
    spec = {"podCIDRs": ["10.244.200.0/24"]}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": spec, "status": status}


def changes_in(namespace, deliveries):
    return [
        (key.name, item) for each in deliveries for key, item in each.items() if key.namespace == namespace
    ]


def test_first_delivery_holds_every_kind_from_every_page(control_plane, space):
    names = [f"web-{number}" for number in range(7)]
    control_plane.apply(node(space), endpoint_slice(space, "web"), *(service(space, name) for name in names))
    with recording(ApiSource(control_plane.kubeconfig, None, replace(QUICK, page_size=2))) as seen:
        first = eventually(lambda: seen.deliveries)[0]
    assert {ObjectKey(Service, space, name) for name in names} <= first.keys()
    assert first[ObjectKey(EndpointSlice, space, "web")].endpoints[0].addresses == ("10.244.0.5",)
    assert first[ObjectKey(Node, "", space)].spec.pod_cidrs == ("10.244.200.0/24",)


def test_follows_creation_change_and_deletion(control_plane, space):
    with recording(ApiSource(control_plane.kubeconfig, None, QUICK)) as seen:
        eventually(lambda: seen.deliveries)
        for port in (80, 81):
            control_plane.apply(service(space, "web", port))
            eventually(lambda port=port: seen.port_of("web", space) == port)
        control_plane.delete(service(space, "web"))
        eventually(lambda: not seen.service("web", space))
        assert len(changes_in(space, seen.deliveries)) == 3
        assert seen.source.problems() == []


def test_heartbeats_deliver_nothing(control_plane, space):
    key = ObjectKey(Node, "", space)
    control_plane.apply(node(space))
    with recording(ApiSource(control_plane.kubeconfig, None, QUICK)) as seen:
        eventually(lambda: seen.deliveries)
        control_plane.apply(*(node(space, f"2026-01-0{day}T00:00:00Z") for day in (2, 3, 4)))
        control_plane.apply(node(space, address="192.0.2.2"))
        eventually(lambda: seen.objects[key].status.addresses[0].address == "192.0.2.2")
    assert sum(key in each for each in seen.deliveries) == 2


def test_the_server_leaves_out_what_is_not_ours(control_plane, space):
    foreign = {"service.kubernetes.io/service-proxy-name": "other"}
    control_plane.apply(
        service(space, "ours"),
        service(space, "foreign", labels=foreign),
        endpoint_slice(space, "headless", labels={"service.kubernetes.io/headless": ""}),
    )
    with recording(ApiSource(control_plane.kubeconfig, None, QUICK)) as seen:
        eventually(lambda: seen.objects)
        assert [name for name, _ in changes_in(space, seen.deliveries)] == ["ours"]
        control_plane.apply(service(space, "ours", labels=foreign))
        eventually(lambda: not seen.service("ours", space))


def test_a_bad_object_is_reported_once_and_its_last_good_version_stays(control_plane, space, caplog):
    key = ObjectKey(EndpointSlice, space, "web")
    control_plane.apply(endpoint_slice(space, "web"), endpoint_slice(space, "born-bad", port=70000))
    with recording(ApiSource(control_plane.kubeconfig, None, QUICK)) as seen:
        eventually(lambda: seen.objects)
        assert "$.ports[0].port" in seen.problem(f"EndpointSlice {space}/born-bad")
        control_plane.apply(*(endpoint_slice(space, "web", port) for port in (70000, 70001)))
        control_plane.apply(endpoint_slice(space, "later"))
        eventually(lambda: ObjectKey(EndpointSlice, space, "later") in seen.objects)
        assert seen.objects[key].ports[0].port == 8080
        assert sum(str(key) in message for message in caplog.messages) == 1

        control_plane.apply(endpoint_slice(space, "web", port=9090))
        control_plane.delete(endpoint_slice(space, "born-bad"))
        eventually(lambda: seen.objects[key].ports[0].port == 9090)
        seen.wait_until_healthy()


def test_without_services_only_the_systems_slices_are_sent(control_plane, space):
    def names():
        return {key.name for key in seen.objects if key.kind is EndpointSlice}

    listed, watched = (
        [endpoint_slice(each, f"{name}-{each}") for each in (space, "kube-system")] for name in "ab"
    )
    control_plane.apply(*listed)
    with recording(ApiSource(control_plane.kubeconfig, None, QUICK, services=False)) as seen:
        eventually(lambda: seen.deliveries)
        control_plane.apply(*watched)
        eventually(lambda: "b-kube-system" in names())
        assert names() == {"a-kube-system", "b-kube-system"}
    control_plane.delete(*listed, *watched)


def test_a_silent_connection_is_replaced(control_plane, relay, space):
    with recording(ApiSource(control_plane.kubeconfig, relay.url, replace(QUICK, read_timeout=1.5))) as seen:
        eventually(lambda: seen.deliveries)
        control_plane.apply(service(space, "before"))
        eventually(lambda: seen.service("before", space))
        relay.mute()
        control_plane.apply(service(space, "after"))
        eventually(lambda: seen.service("after", space))
    assert [name for name, _ in changes_in(space, seen.deliveries)] == ["before", "after"]


def test_after_a_restart_a_relist_delivers_only_the_differences(control_plane, relay, space):
    """A restarted server has no history, so it answers our resource version with 410."""
    control_plane.apply(*(service(space, name) for name in ("same", "changed", "deleted")))
    with recording(ApiSource(control_plane.kubeconfig, relay.url, QUICK)) as seen:
        eventually(lambda: seen.objects)
        relay.block()
        seen.problem(f"cannot watch services at {relay.url}")
        control_plane.apply(service(space, "changed", port=81), service(space, "added"))
        control_plane.delete(service(space, "deleted"))
        control_plane.stop_api_server()
        control_plane.start_api_server()
        relay.unblock()
        eventually(lambda: not seen.service("deleted", space))
        seen.wait_until_healthy()
    changes = changes_in(space, seen.deliveries[1:])
    ports = sorted((name, item and item.spec.ports[0].port) for name, item in changes)
    assert ports == [("added", 80), ("changed", 81), ("deleted", None)]


def test_starts_while_the_server_is_down(control_plane, space):
    control_plane.apply(service(space, "web"))
    control_plane.stop_api_server()
    with recording(ApiSource(control_plane.kubeconfig, None, QUICK)) as seen:
        try:
            seen.problem(f"cannot watch nodes at {control_plane.url}: Connection refused")
            assert seen.deliveries == []
        finally:
            control_plane.start_api_server()
        assert ObjectKey(Service, space, "web") in eventually(lambda: seen.deliveries)[0]
        seen.wait_until_healthy()


def test_in_a_pod_a_rotated_token_is_picked_up(control_plane, relay, space, tmp_path, monkeypatch):
    old_token, old_binding = reader(control_plane, space, "old")
    new_token, _ = reader(control_plane, space, "new")
    token_file = tmp_path / "token"
    token_file.write_text(old_token)
    loader = "kubernetes.config.incluster_config"
    monkeypatch.setattr(f"{loader}.SERVICE_TOKEN_FILENAME", str(token_file))
    monkeypatch.setattr(f"{loader}.SERVICE_CERT_FILENAME", str(control_plane.certificate))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", relay.url.rpartition(":")[2])
    with recording(ApiSource(None, None, replace(QUICK, watch_length=1))) as seen:
        eventually(lambda: seen.deliveries)
        control_plane.delete(old_binding)
        assert "HTTP 403" in seen.problem("services is forbidden")
        control_plane.apply(service(space, "web"))
        token_file.write_text(f"{new_token}\n")
        eventually(lambda: seen.service("web", space))
        seen.wait_until_healthy()


def test_forbidden_pods_hold_nothing_up_and_come_once_they_are_allowed(control_plane, space, tmp_path):
    token, _ = reader(control_plane, space, "narrow", ["nodes", "services", "endpointslices"])
    control_plane.apply(objects.pod("web", "n1", ["10.244.0.5"], space))
    kubeconfig = json.loads(Path(control_plane.kubeconfig).read_text())
    kubeconfig["users"][0]["user"] = {"token": token}
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    with recording(ApiSource(tmp_path / "kubeconfig", None, QUICK)) as seen:
        assert "HTTP 403" in seen.problem("pods is forbidden")
        assert seen.service("kubernetes")
        reader(control_plane, space, "narrow")
        pod = eventually(lambda: seen.objects.get(ObjectKey(Pod, space, "web")))
        seen.wait_until_healthy()
    assert (pod.spec.node_name, pod.status.pod_ip) == ("n1", "10.244.0.5")


def test_a_refused_token_is_named_and_its_file_is_read_again(control_plane, tmp_path):
    kubeconfig = json.loads(Path(control_plane.kubeconfig).read_text())
    kubeconfig["users"][0]["user"] = {"tokenFile": "token"}
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    (tmp_path / "token").write_text("expired\n")
    with recording(ApiSource(tmp_path / "kubeconfig", None, QUICK)) as seen:
        seen.problem("Unauthorized (HTTP 401)")
        (tmp_path / "token").write_text(f"{control_plane.token}\n")
        eventually(lambda: seen.service("kubernetes"))


def test_stop_ends_the_threads(control_plane):
    before = set(threading.enumerate())
    with recording(ApiSource(control_plane.kubeconfig, None)) as seen:
        eventually(lambda: seen.deliveries)
        threads = set(threading.enumerate()) - before
    assert threads
    eventually(lambda: not any(thread.is_alive() for thread in threads))
    assert seen.source.problems() == []
