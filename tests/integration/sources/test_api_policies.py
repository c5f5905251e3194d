"""The kinds that network policy needs, from a real API server whose custom resources come and go."""

import json
import time
from dataclasses import replace

import pytest

from control.lab import objects
from control.model.objects import POLICY_KINDS, Namespace, NetworkPolicy, ObjectKey, Pod
from control.sources.api.connection import ApiConnection
from control.sources.api.source import ApiSource
from control.sources.api.timing import ApiSettings
from tests.harness.sources.api import QUICK, create, reader, succeeds
from tests.harness.sources.recorder import eventually, recording

MULTI = objects.multi_network_policy("multi", "storage")
CUSTOM = [
    ("adminnetworkpolicies", objects.admin_policy("admin", 1)),
    ("baselineadminnetworkpolicies", objects.baseline_policy()),
    ("clusternetworkpolicies", objects.cluster_policy("cluster", "Admin", 1)),
    ("multi-networkpolicies", MULTI),
]


@pytest.fixture
def install(control_plane):
    installed = []

    def run(*definitions):
        installed.extend(definitions)
        control_plane.apply(*definitions)

    yield run
    control_plane.delete(*installed)
    eventually(lambda: not any(succeeds(control_plane.get, each) for each in installed))


def policies(found):
    return {key.name for key in found if key.kind in POLICY_KINDS}


def test_it_is_complete_only_with_every_kind(control_plane, install):
    policy, pod = (
        objects.network_policy("plain", namespace="whole"),
        objects.pod("web", "n1", ["10.244.0.5"], "whole"),
    )
    install(objects.definition(*CUSTOM[0]))
    create(control_plane, CUSTOM[0][1])
    control_plane.apply(policy, pod)
    with recording(ApiSource(control_plane.kubeconfig, None, QUICK)) as seen:
        found = eventually(lambda: seen.when_complete)
    control_plane.delete(policy, pod)
    assert policies(seen.deliveries[0]) == set()
    assert policies(found) == {"plain", "admin"}
    assert {ObjectKey(Namespace, "", "whole"), ObjectKey(Pod, "whole", "web")} <= found.keys()
    assert found[ObjectKey(NetworkPolicy, "whole", "plain")].spec["policyTypes"] == ["Ingress"]


def test_definitions_come_and_go_and_absent_ones_are_not_polled(control_plane, install, monkeypatch):
    lists, get = [], ApiConnection.get
    monkeypatch.setattr(
        ApiConnection, "get", lambda *arguments: lists.append(arguments[1]) or get(*arguments)
    )

    def is_quiet():
        asked = len(lists)
        time.sleep(0.3)  # several of the longest pauses
        return len(lists) == asked

    definitions = [objects.definition(*each) for each in CUSTOM]
    with recording(
        ApiSource(control_plane.kubeconfig, None, ApiSettings(first_pause=0.01, longest_pause=0.05))
    ) as seen:
        eventually(lambda: seen.when_complete)
        seen.wait_until_healthy()
        eventually(is_quiet)
        install(*definitions)
        for _, example in CUSTOM:
            create(control_plane, example)
        eventually(lambda: policies(seen.objects) == {"admin", "default", "cluster", "multi"})
        control_plane.delete(definitions[0])
        eventually(lambda: not succeeds(control_plane.get, definitions[0]))
        eventually(lambda: policies(seen.objects) == {"default", "cluster", "multi"})
        install(definitions[0])
        create(control_plane, objects.admin_policy("again", 1))
        eventually(lambda: "again" in policies(seen.objects))
        seen.wait_until_healthy()


def test_silence_about_absent_kinds_causes_no_requests(control_plane, monkeypatch):
    lists, get, settings = [], ApiConnection.get, replace(QUICK, read_timeout=1.5)
    monkeypatch.setattr(
        ApiConnection, "get", lambda *arguments: lists.append(arguments[1]) or get(*arguments)
    )

    def stays_quiet():
        asked = len(lists)
        time.sleep(1.5 * settings.read_timeout)
        return len(lists) == asked

    with recording(ApiSource(control_plane.kubeconfig, None, settings)) as seen:
        eventually(lambda: seen.when_complete)
        eventually(stays_quiet)


def test_it_follows_the_version_that_is_served(control_plane, install):
    install(objects.definition(*CUSTOM[3]))
    create(control_plane, MULTI)
    with recording(ApiSource(control_plane.kubeconfig, None, QUICK)) as seen:
        eventually(lambda: policies(seen.objects) == {"multi"})
        install(objects.definition(*CUSTOM[3], "v1beta2"))
        create(
            control_plane,
            objects.multi_network_policy("newer", "a") | {"apiVersion": "k8s.cni.cncf.io/v1beta2"},
        )
        eventually(lambda: policies(seen.objects) == {"multi", "newer"})
        install(objects.definition(*CUSTOM[3], "v9"))
        seen.problem("the agent reads none of k8s.cni.cncf.io/v9")
        assert policies(seen.objects) == {"multi", "newer"}


def test_a_forbidden_kind_keeps_it_incomplete_unless_policy_is_off(control_plane, tmp_path):
    token, _ = reader(control_plane, "default", "no-policy", ["nodes", "services", "endpointslices", "pods"])
    kubeconfig = json.loads(control_plane.kubeconfig.read_text())
    kubeconfig["users"][0]["user"] = {"token": token}
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    with recording(ApiSource(tmp_path / "kubeconfig", None, QUICK)) as seen:
        seen.problem("cannot watch networkpolicies")
        assert seen.service("kubernetes") and not seen.when_complete
    with recording(ApiSource(tmp_path / "kubeconfig", None, QUICK, policies=False)) as seen:
        eventually(lambda: seen.when_complete)
        seen.wait_until_healthy()
