"""That the control plane's suites run, at a small size. Their figures are not judged here."""

import pytest

from bench import api_growth, cluster_view, cni, growth, memory, population, services, usage
from bench.suite import Selection
from tests.harness.prerequisites import require_incumbent, require_kubernetes

pytestmark = pytest.mark.long

PLAN = Selection(**dict.fromkeys(Selection._fields, ()) | {"rounds": 3})


@pytest.fixture(autouse=True)
def brief_idling(in_sandbox, monkeypatch):
    monkeypatch.setattr(usage, "_IDLE_SECONDS", 0.2)


def contenders_of(results):
    assert all(
        score.rate.median > 0
        for each in results
        if "idle" not in each.workload
        for score in each.scores.values()
    )
    return {tuple(sorted(each.scores)) for each in results}


def test_services(monkeypatch):
    require_incumbent()
    for name, value in {"ROUNDS": 2, "CHANGES": 2, "_PAUSE_SECONDS": 0}.items():
        monkeypatch.setattr(services, name, value)
    found = contenders_of(services.run_suite(PLAN, services=10))
    assert found == {("agent", "fallback", "incumbent"), ("agent", "fallback")}


def test_growth(monkeypatch):
    monkeypatch.setattr(growth, "_BACKENDS", ["netlink"])
    dimensions = [each._replace(sizes=(10,)) for each in growth.DIMENSIONS]
    assert contenders_of(growth.run_suite(PLAN, dimensions)) == {("10",)}


def test_api_growth(monkeypatch):
    require_kubernetes()
    monkeypatch.setattr(api_growth, "_BACKENDS", ["netlink"])
    assert contenders_of(api_growth.run_suite(PLAN, sizes=[10])) == {("10",)}


def test_memory(monkeypatch):
    require_kubernetes()
    monkeypatch.setattr(population, "NAMESPACES", 1)
    for name, value in {"_BACKENDS": ["netlink"], "SERVICES": 2, "NODES": 2, "LOCAL_PODS": 2}.items():
        monkeypatch.setattr(memory, name, value)
    at_rest, peak, own, _ = (each.scores["Pods"].rate.median for each in memory.run_suite(PLAN))
    assert peak >= at_rest > own / 2 > 0


def test_cni(monkeypatch):
    monkeypatch.setattr(cni, "_FULL_NODE", 5)
    assert contenders_of(cni.run_suite(PLAN)) == {("ebpf", "netlink")}


def test_cluster_view(monkeypatch):
    for name, value in {"NODES": 3, "ROUNDS": 2, "_EXEC_SECONDS": 0, "_COMMANDS": ["flows"]}.items():
        monkeypatch.setattr(cluster_view, name, value)
    assert contenders_of(cluster_view.run_suite(PLAN)) == {("plugin",)}
