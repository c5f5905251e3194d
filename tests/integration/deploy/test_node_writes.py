"""The agent's writes, under the shipped role and admission policy, on a real API server."""

import json
import ssl
import time
import urllib.error
import urllib.request
from contextlib import closing, contextmanager

import pytest
import yaml

from control.model.nodes import annotations_for
from control.model.objects import KEY_ANNOTATION
from control.sources.api.source import ApiSource
from control.sources.api.timing import ApiSettings
from dataplane.state import WireGuardKey
from tests.harness.checkout import CHECKOUT
from tests.harness.lab.kubernetes import ControlPlane
from tests.harness.prerequisites import require_kubernetes
from tests.harness.sources.recorder import eventually, recording
from tests.harness.sources.relay import Relay

pytestmark = pytest.mark.long

MANIFEST = CHECKOUT / "deploy/dataplane-agent.yaml"
QUICK = ApiSettings(first_pause=0.05, longest_pause=0.2, first_write_pause=0.2, longest_write_pause=0.4)
AVAILABLE = {"status": {"conditions": [{"type": "NetworkUnavailable", "status": "False"}]}}
READY = {"type": "Ready", "status": "True", "reason": "KubeletReady"}
PRESSURE = {"type": "DiskPressure", "status": "False"}


def unavailable(reason="CalicoIsDown"):
    return {"type": "NetworkUnavailable", "status": "True", "reason": reason}


def node(name, *conditions):
    """With much of what a kubelet reports."""
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"zone": "a"}, "annotations": {"owner": "someone"}},
        "status": {
            "addresses": [{"type": "InternalIP", "address": "192.0.2.1"}],
            "capacity": {"cpu": "2", "memory": "4Gi"},
            "conditions": [PRESSURE, *conditions, READY],
            "images": [{"names": [f"registry.example/image:{n}"], "sizeBytes": n} for n in range(1, 51)],
            "nodeInfo": {"kernelVersion": "6.1.0"},
        },
    }


def register(server, name, *conditions):
    """Anew, and returns once it has its pod CIDR."""
    server.delete(node(name))
    server.request("POST", "/api/v1/nodes", node(name, *conditions))
    eventually(lambda: server.get(node(name))["spec"].get("podCIDR"))


def conditions_of(server, name):
    return {each["type"]: each for each in server.get(node(name))["status"]["conditions"]}


def token(server, kind=None, name=None):
    bound = {"boundObjectRef": {"apiVersion": "v1", "kind": kind, "name": name}} if kind else {}
    path = "/api/v1/namespaces/kube-system/serviceaccounts/dataplane-agent/token"
    return server.request("POST", path, {"spec": bound})["status"]["token"]


def pod_token(server, node_name):
    """As the kubelet asks for it."""
    name = f"agent-on-{node_name or 'no-node'}"
    spec = {"serviceAccountName": "dataplane-agent", "containers": [{"name": "agent", "image": "none"}]}
    metadata = {"name": name, "namespace": "kube-system"}
    server.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec | {"nodeName": node_name}}
    )
    return token(server, "Pod", name)


def refusal(server, bearer, path, patch):
    """Why the server refuses the patch, or None if it has applied it."""
    headers = {"Authorization": f"Bearer {bearer}", "Content-Type": "application/strategic-merge-patch+json"}
    url = f"{server.url}/api/v1/nodes/{path}"
    return _refusal_of(
        server, urllib.request.Request(url, json.dumps(patch).encode(), headers, method="PATCH")
    )


def _refusal_of(server, request):
    trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=server.certificate))
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({}), trust).open(request, timeout=30).close()
    except urllib.error.HTTPError as error:
        with error:
            assert error.code == 403, error.read()
            return json.load(error)["message"]
    return None


@pytest.fixture(scope="module")
def server(in_sandbox, tmp_path_factory):
    require_kubernetes()
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as running:
        running.apply(*yaml.safe_load_all(MANIFEST.read_text()))
        register(running, "other", unavailable())
        bearer = token(running)
        eventually(lambda: "bound to" in (refusal(running, bearer, "other/status?dryRun=All", {}) or ""))
        yield running


@pytest.fixture(params=["pod", "node"])
def own_token(request, server):
    register(server, "own", unavailable())
    return pod_token(server, "own") if request.param == "pod" else token(server, "Node", "own")


def test_a_token_reaches_its_own_node_only(server, own_token):
    assert refusal(server, own_token, "own/status", AVAILABLE) is None
    assert conditions_of(server, "own")["NetworkUnavailable"]["status"] == "False"
    assert "bound to" in refusal(server, own_token, "other/status", AVAILABLE)
    assert conditions_of(server, "other")["NetworkUnavailable"]["status"] == "True"


def test_a_token_deletes_only_its_own_nodes_pods_that_would_come_back(server, own_token):
    def refusal_to_delete(node_name, owner_kind=None, **spec):
        owner = {
            "apiVersion": "example.com/v1",
            "kind": owner_kind,
            "name": "a",
            "uid": "1",
            "controller": True,
        }
        metadata = {"generateName": "pod-", "ownerReferences": [owner] if owner_kind else []}
        spec |= {"nodeName": node_name, "serviceAccountName": "dataplane-agent"}
        spec["containers"] = [{"name": "main", "image": "none"}]
        pods = "/api/v1/namespaces/kube-system/pods"
        name = server.request("POST", pods, {"metadata": metadata, "spec": spec})["metadata"]["name"]
        headers = {"Authorization": f"Bearer {own_token}"}
        return _refusal_of(
            server, urllib.request.Request(f"{server.url}{pods}/{name}", None, headers, method="DELETE")
        )

    assert refusal_to_delete("own", "ReplicaSet") is None
    for elsewhere in ("other", ""):
        assert "bound to" in refusal_to_delete(elsewhere, "ReplicaSet")
    assert "have a controller" in refusal_to_delete("own")
    assert "have a controller" in refusal_to_delete("own", "Node")
    assert "pod network" in refusal_to_delete("own", "DaemonSet", hostNetwork=True)


def test_a_token_without_a_node_reaches_none(server):
    for bearer in (token(server), pod_token(server, "")):
        assert "bound to" in refusal(server, bearer, "other/status", AVAILABLE)


def test_nothing_else_of_the_own_node_can_be_changed(server, own_token):
    assert refusal(server, own_token, "own/status", AVAILABLE) is None
    before = server.get(node("own"))
    owner = {"apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "1"}
    for patch in (
        {"metadata": {"labels": {"zone": "b"}}},
        {"metadata": {"labels": None}},
        {"metadata": {"finalizers": ["example.com/never"]}},
        {"metadata": {"ownerReferences": [owner]}},
        {"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.99"}]}},
        {"status": {"capacity": {"cpu": "200"}}},
        {"status": {"images": None}},
        {"status": {"volumesInUse": ["one"]}},
    ):
        assert "only the Node's conditions" in refusal(server, own_token, "own/status", patch), patch
    for annotations in ({"new": "one"}, {"owner": "another"}, {"owner": None}, None):
        patch = {"metadata": {"annotations": annotations}}
        assert "publish its WireGuard key" in refusal(server, own_token, "own/status", patch), patch
    for conditions in (
        [{"type": "Ready", "status": "False"}],
        [{"type": "Ready", "$patch": "delete"}],
        [{"type": "Invented", "status": "False"}],
        [unavailable()],
        None,
    ):
        patch = {"status": {"conditions": conditions}}
        assert "NetworkUnavailable to False" in refusal(server, own_token, "own/status", patch), patch
    assert "cannot patch" in refusal(server, own_token, "own", {"spec": {"unschedulable": True}})
    refusal(server, own_token, "own/status", {"spec": {"unschedulable": True}})  # the server ignores it
    assert server.get(node("own")) == before


def test_other_writers_are_not_held_up(server):
    assert refusal(server, server.token, "other/status", {"metadata": {"labels": {"zone": "b"}}}) is None


@contextmanager
def agent_of(server, name, folder, bearer=None, url=None):
    """The agent's source, once it has read the cluster with the token of a pod on that Node."""
    kubeconfig = json.loads(server.kubeconfig.read_text())
    kubeconfig["users"][0]["user"]["token"] = bearer or pod_token(server, name)
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    with recording(ApiSource(folder / "kubeconfig", url, QUICK, policies=False, node_name=name)) as seen:
        eventually(lambda: seen.when_complete)
        yield seen


def wait_until_available(server, name):
    eventually(lambda: conditions_of(server, name)["NetworkUnavailable"]["status"] == "False")


def assert_left_alone(server, name):
    version = server.get(node(name))["metadata"]["resourceVersion"]
    time.sleep(1.1)  # a repeated write would bear another second
    assert server.get(node(name))["metadata"]["resourceVersion"] == version


def test_the_condition_is_cleared_once_pods_are_served_and_whenever_it_returns(server, tmp_path):
    register(server, "own", unavailable())
    others = conditions_of(server, "own")
    with agent_of(server, "own", tmp_path) as seen:
        assert_left_alone(server, "own")
        seen.source.announce_network()
        wait_until_available(server, "own")
        assert conditions_of(server, "own") | {"NetworkUnavailable": others["NetworkUnavailable"]} == others

        refusal(server, server.token, "own/status", {"status": {"conditions": [unavailable()]}})
        wait_until_available(server, "own")
        register(server, "own", unavailable("NoRouteCreated"))
        wait_until_available(server, "own")
        assert seen.source.problems() == []
    assert conditions_of(server, "other")["NetworkUnavailable"]["status"] == "True"


@pytest.mark.parametrize(
    ("conditions", "needs_cloud_route"),
    [([], False), (AVAILABLE["status"]["conditions"], False), ([unavailable("NoRouteCreated")], True)],
    ids=["absent", "false", "the cloud's"],
)
def test_no_needless_write_is_made(server, tmp_path, conditions, needs_cloud_route):
    register(server, "own", *conditions)
    with agent_of(server, "own", tmp_path) as seen:
        before = conditions_of(server, "own")
        seen.source.announce_network(needs_cloud_route=needs_cloud_route)
        assert_left_alone(server, "own")
        assert conditions_of(server, "own") == before


def test_a_write_that_fails_is_reported_and_tried_again(server, tmp_path):
    register(server, "own", unavailable())
    with closing(Relay(server.port)) as relay, agent_of(server, "own", tmp_path, url=relay.url) as seen:
        relay.block()
        seen.source.announce_network()
        seen.problem("cannot set NetworkUnavailable to False")
        relay.unblock()
        wait_until_available(server, "own")
        seen.wait_until_healthy()


def test_the_policys_refusal_is_reported(server, tmp_path):
    register(server, "own", unavailable())
    with agent_of(server, "own", tmp_path, bearer=token(server)) as seen:
        seen.source.announce_network()
        assert "its token is bound to" in seen.problem("cannot set NetworkUnavailable to False")


def test_a_key_is_published_on_the_own_node_only_and_kept_there(server, tmp_path):
    def annotations():
        return server.get(node("own"))["metadata"]["annotations"]

    key = WireGuardKey("A" * 43 + "=", 8474, is_required=True)
    published = {
        "owner": "someone",
        "dataplane-agent/wireguard-public-key": key.public_key,
        "dataplane-agent/wireguard-port": "8474",
        "dataplane-agent/encryption": "require",
    }
    register(server, "own")
    bearer = pod_token(server, "own")
    assert "bound to" in refusal(server, bearer, "other/status", {"metadata": {"annotations": published}})
    with agent_of(server, "own", tmp_path, bearer) as seen:
        seen.source.key_publisher.publish(annotations_for(key))
        eventually(lambda: annotations() == published)
        assert (
            refusal(server, server.token, "own", {"metadata": {"annotations": {KEY_ANNOTATION: "x"}}}) is None
        )
        eventually(lambda: annotations() == published)
        seen.source.key_publisher.publish(annotations_for(None))
        eventually(lambda: annotations() == {"owner": "someone"})
