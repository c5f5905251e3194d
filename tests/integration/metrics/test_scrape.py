"""A real Prometheus scrapes an agent of each backend."""

import json
import math
import re
import socket
from datetime import datetime, timezone

import pytest

from control.lab import objects
from control.lab.host import LabError
from control.lab.traffic import ask, eventually
from tests.harness.probes import FRESH_PORTS, outcome
from tests.harness.prometheus import METRICS_PORT, MONITORING, fetch, running_prometheus, samples, total
from tests.harness.world import PORT, World

DOCS = MONITORING.parents[2] / "docs/reference/metrics.md"
ONCE = 'client=~"local|outside"'


@pytest.fixture(scope="module")
def world(in_sandbox):
    with World(("ebpf", "netlink"), f"--metrics-bind-address=:{METRICS_PORT}") as running:
        yield running


@pytest.fixture(scope="module")
def evaluate(world, tmp_path_factory):
    with running_prometheus(world.outside, world.nodes, tmp_path_factory.mktemp("prometheus")) as query:
        yield query


@pytest.fixture(params=["ebpf", "netlink"])
def pod(request, world):
    """A pod on the node with that backend."""
    return world.client if request.param == "ebpf" else world.remote


def change_slice_now(world):
    changed = objects.endpoint_slice("timed", 4, [world.internet[4]], [80])
    now = datetime.now(timezone.utc).isoformat()
    changed["metadata"]["annotations"] = {"endpoints.kubernetes.io/last-change-trigger-time": now}
    world.lab.apply(changed)


def test_promtool_accepts_the_metrics_and_the_docs_list_them(world, promtool, pod):
    exposed = fetch(pod.node, METRICS_PORT, "/metrics")
    promtool("check", "metrics", stdin=exposed)
    documented = set(
        re.findall(r"^\| `([a-z_]+)` \| (?:counter|gauge|histogram|summary) ", DOCS.read_text(), re.M)
    )
    assert set(re.findall(r"^# TYPE dataplane_(\w+)", exposed, re.M)) == documented
    assert set(re.findall(r"dataplane_(\w+)", (MONITORING / "alerts.yaml").read_text())) <= documented


def test_a_connection_counts_once_over_the_cluster(world, evaluate):
    def counted():
        series = [(node, client) for node in world.nodes for client in ("local", "outside")]
        return sum(total(samples(node, "flows_total", protocol="UDP", client=c)) for node, c in series)

    assert sorted(evaluate("count by (backend) (dataplane_backend_info)")) == [1, 1]
    before, paths = counted(), []
    for near, far in ((world.client, world.remote), (world.remote, world.client)):
        service = world.service(far)
        paths += [(near, far.address(4), PORT), (near, world.internet[6], PORT)]
        paths += [(client, service.ips[4], 80) for client in (near, near.node)]
        paths += [(client, near.node.address(6), service.node_port) for client in (world.outside, far)]
    for path in paths:
        ask(*path, "udp")
    query = f'sum(dataplane_flows_total{{protocol="UDP", {ONCE}}})'
    eventually(lambda: sum(evaluate(query)) >= before + len(paths), 20)
    assert counted() == before + len(paths)


def test_a_service_shows_its_handshakes_and_what_went_unanswered(world, evaluate, pod):
    server = world.pod(pod.node)
    service = world.service(server)
    for _ in range(3):
        ask(pod, service.ips[6], 80)
    server.run(
        "nft", "add table inet deaf { chain input { type filter hook input priority 0; policy drop; }; }"
    )
    with pod.socket(4, socket.SOCK_STREAM) as waiting:
        waiting.setblocking(False)
        waiting.connect_ex((service.ips[4], 80))
        eventually(lambda: "retrans:" in pod.run("ss", "-Hti", "state", "syn-sent"))
    world.remove_pod(server)  # which ends the connection without the two minutes' wait

    def value(name):
        return sum(evaluate(f'sum(dataplane_{name}{{service_name="{service.name}", protocol="TCP"}})'))

    eventually(lambda: value("flows_unanswered_total") == 1, 20)
    on_ebpf = pod is world.client
    assert (value("flow_handshake_seconds_count"), value("flow_retransmits_total") > 0) == (
        3 * on_ebpf,
        on_ebpf,
    )
    assert (0 < value("flow_handshake_seconds_sum") < 10) == on_ebpf


def test_a_services_traffic_is_exact_and_goes_with_it(world, pod):
    service = world.service(world.neighbour)
    labels = {
        "service_namespace": "default",
        "service_name": service.name,
        "protocol": "UDP",
        "client": "local",
    }
    answers = [
        ask(pod, service.ips[4], 80, "udp", bytes(100), source_port=next(FRESH_PORTS)) for _ in range(3)
    ]
    headers = 20 + 8
    received = sum(headers + len(answer.encode()) for answer in answers)

    def counted(name, **more):
        return total(samples(pod.node, name, **labels, **more))

    eventually(lambda: counted("flow_bytes_total", direction="received") == received, 20)
    assert counted("flow_bytes_total", direction="sent") == 3 * (headers + 100)
    assert (counted("flows_total"), counted("flow_packets_total")) == (3, 6)
    world.withdraw_services()
    world.settle()
    assert samples(pod.node, "flows_total", **labels) == []


def test_refusals_are_counted(world, pod):
    before = total(samples(pod.node, "drops_total", reason="no_endpoint"))
    assert outcome(pod, world.service().ips[4], 80, timeout=5) == "refused"
    eventually(lambda: total(samples(pod.node, "drops_total", reason="no_endpoint")) == before + 1)


def test_pods_show_in_cni_requests_and_addresses(world):
    def counted():
        requests = (
            samples(world.n1, "cni_requests_total", command="ADD", result=r) for r in ("success", "error")
        )
        addresses = (samples(world.n1, "ipam_addresses", family="ipv4", state=s) for s in ("used", "free"))
        return [total(found) for found in (*requests, *addresses)]

    added, failed, used, free = counted()
    world.pod(world.n1)
    with pytest.raises(LabError):
        world.lab.add_pod(world.n1, "odd", capabilities={"portMappings": [{"hostPort": -1}]})
    assert counted() == [added + 1, failed + 1, used + 1, free - 1]
    assert used + free == 253


def test_a_slices_trigger_time_is_observed(world):
    def observed():
        return [total(samples(node, "network_programming_duration_seconds_count")) for node in world.nodes]

    expected = [count + 1 for count in observed()]
    change_slice_now(world)
    eventually(lambda: observed() == expected)


def test_every_dashboard_query_returns_numbers(world, evaluate):
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    service, empty = world.service(world.remote), world.service()

    def unanswered():
        ask(world.client, service.ips[4], 80)
        outcome(world.client, empty.ips[4], 80)
        change_slice_now(world)
        filled = (query.replace("$instance", ".*").replace("$__rate_interval", "1m") for query in queries)
        return [query for query in filled if not (found := evaluate(query)) or any(map(math.isnan, found))]

    def check():
        assert unanswered() == []
        return True

    eventually(check, 30)
    assert evaluate("ALERTS") == []
