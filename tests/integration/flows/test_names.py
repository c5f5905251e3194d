import json
from ipaddress import ip_address

import pytest

from control.agent.flows.formatter import Formatter
from control.lab import objects
from control.model.cluster import Cluster
from control.model.names import Name
from control.model.objects import ObjectKey, Pod, Service, key_of
from control.model.timeline import Timeline
from dataplane.limits import Limits
from dataplane.state import FrontendKey, Protocol
from tests.harness.flow_records import record
from tests.harness.model.builders import decoded

SECOND = 10**9
ADDRESS = ip_address("10.244.2.5")


class Clocked(Cluster):
    def __init__(self):
        self.now = 0
        super().__init__("n1", Limits(), clock=lambda: self.now * SECOND)

    def put(self, name, address=str(ADDRESS), **parts):
        manifest = objects.pod(name, "n2", [address, "fd00::5"])
        for part, fields in parts.items():
            manifest[part].update(fields)
        return self.apply({key_of(pod := decoded(manifest)): pod})

    def delete(self, name):
        self.apply({ObjectKey(Pod, "default", name): None})

    def owner(self, when=None):
        found = self.names.pod_at(ADDRESS, when and when * SECOND)
        return found and found.name


@pytest.fixture
def cluster():
    return Clocked()


def test_a_pod_is_found_by_each_address_and_by_name(cluster):
    cluster.put("web")
    assert cluster.names.pod_at(ADDRESS) == cluster.names.pod_at(ip_address("fd00::5")) == ("default", "web")
    found = cluster.names.find_pod("default", "web")
    assert (found.node, found.addresses) == ("n2", (ADDRESS, ip_address("fd00::5")))
    assert cluster.names.find_pod("other", "web") is None


@pytest.mark.parametrize(
    "parts",
    [{"spec": {"hostNetwork": True}}, {"status": {"phase": "Succeeded"}}, {"status": {"phase": "Failed"}}],
)
def test_some_pods_own_no_address(cluster, parts):
    cluster.put("web")
    cluster.put("web", **parts)
    assert cluster.owner() is None


@pytest.mark.parametrize("order", [("old", "young"), ("young", "old")])
def test_the_newest_claimant_wins_in_any_order(cluster, order):
    created = {"old": "2026-01-01T00:00:00Z", "young": "2026-01-02T00:00:00Z"}
    for name in order:
        cluster.put(name, metadata={"creationTimestamp": created[name]})
    assert cluster.owner() == "young"
    cluster.delete("old")
    assert cluster.owner() == "young"


def test_ipam_outranks_pod_objects(cluster):
    cluster.names.set_local_pod("dpv1", Name("shop", "cart"), [ADDRESS])
    cluster.put("stale", metadata={"creationTimestamp": "2026-01-02T00:00:00Z"})
    assert cluster.owner() == "cart"
    assert cluster.names.find_pod("shop", "cart").node == "n1"


def test_a_connection_gets_the_pod_of_its_start(cluster):
    cluster.put("first")
    cluster.now = 10
    cluster.delete("first")
    assert [cluster.owner(5), cluster.owner(15), cluster.owner()] == ["first", None, None]
    cluster.now = 20
    cluster.put("second")  # heard of after its first connection
    assert [cluster.owner(5), cluster.owner(19), cluster.owner()] == ["first", "second", "second"]


def test_a_pod_with_a_bad_address_is_reported_and_its_last_version_stays(cluster):
    cluster.put("web")
    (problem,) = cluster.put("web", "nonsense").problems.values()
    assert "Pod default/web" in problem
    assert "nonsense" in problem
    assert cluster.owner() == "web"


def test_a_deleted_service_is_remembered(cluster):
    key = FrontendKey(ip_address("10.96.0.5"), 80, Protocol.TCP)
    service = decoded(objects.service("web", ["10.96.0.5"], [{"port": 80}]))
    cluster.apply({key_of(service): service})
    cluster.now = 10
    cluster.apply({ObjectKey(Service, "default", "web"): None})
    assert cluster.names.service_at(key, 5 * SECOND) == ("default", "web")
    assert cluster.names.service_at(key) is None


def test_the_api_servers_frontend_keeps_its_name_when_its_service_is_deleted(cluster):
    service = decoded(objects.service("kubernetes", ["10.96.0.1"], [{"port": 443}]))
    cluster.apply({key_of(service): service})
    cluster.apply({key_of(service): None})
    key = FrontendKey(ip_address("10.96.0.1"), 443, Protocol.TCP)
    assert cluster.names.service_at(key) == ("default", "kubernetes")


@pytest.mark.parametrize("keys", [1, 7, 1000])
def test_history_is_bounded_and_forgetting_never_misnames(keys):
    now = 0
    timeline = Timeline(lambda: now, remembered=50)
    for turn in range(1000):
        now = turn * 10 * SECOND
        timeline.set(turn % keys, f"holder-{turn}")
        now += 5 * SECOND
        timeline.set(turn % keys, None)
    for key in range(keys):
        timeline.set(key, "latest")
    found = {turn: timeline.at(turn % keys, (turn * 10 + 2) * SECOND) for turn in range(1000)}
    named = {turn: holder for turn, holder in found.items() if holder}
    assert 10 <= len(named) <= 50
    assert named == {turn: f"holder-{turn}" for turn in range(1000 - len(named), 1000)}


def test_one_batch_of_records_names_each_by_its_own_start(cluster):
    def serve(name):
        service = decoded(objects.service(name, ["10.96.0.5"], [{"port": 80}]))
        cluster.apply({key_of(service): service})

    cluster.put("first")
    serve("old")
    cluster.now = 10
    cluster.delete("first")
    cluster.apply({ObjectKey(Service, "default", "old"): None})
    formatter = Formatter("n1", cluster.names, lambda *_: None, lambda _: None)

    def named(*starts):
        batch = (record(str(ADDRESS), "10.96.0.5", str(ADDRESS), started=each * SECOND) for each in starts)
        return [
            (line["source"].get("pod"), line["destination"].get("service"), line["backend"].get("pod"))
            for line in map(json.loads, formatter.lines(b"".join(batch)))
        ]

    before, after = ("first", "old", "first"), ("second", "new", "second")
    assert named(15, 5, 15) == [(None,) * 3, before, (None,) * 3]
    cluster.put("second")
    serve("new")
    assert named(25, 5, 25) == [after, before, after]
    assert named(25, 26) == [after, after]
