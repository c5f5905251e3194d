"""A trace of every backend, from names to warnings, held against real connections."""

import socket
from contextlib import ExitStack, contextmanager

import pytest

from control.lab import objects
from control.lab.traffic import eventually
from dataplane.addresses import with_port
from dataplane.errors import DataplaneError
from tests.harness.lab.coredns import CLUSTER_DNS, coredns
from tests.harness.plugin import Plugin
from tests.harness.probes import outcome, trace
from tests.harness.world import PORT, query

DENY_ALL = objects.network_policy("closed", {"closed": "yes"}, policyTypes=["Ingress"])
ZONE = "example.test {\n hosts {\n %s\n }\n}\n"


@contextmanager
def applied(world, *manifests):
    world.lab.apply(*manifests)
    try:
        world.settle()
        yield
    finally:
        world.lab.delete(*manifests)


@pytest.fixture(scope="module")
def replicas(running_world):
    """A workload with a pod on each node, and a named port."""
    pods = [
        running_world.pod(node, f"api-{node.number}", controller="DaemonSet/api")
        for node in running_world.nodes
    ]
    for pod in pods:
        manifest = pod.manifest()
        manifest["spec"]["containers"][0]["ports"] = [
            {"name": "grpc", "containerPort": PORT, "protocol": "UDP"}
        ]
        running_world.lab.apply(manifest)
    running_world.settle()
    return pods


@pytest.mark.parametrize("denied", [0, 1, 2], ids=["own-node", "n2", "n3"])
def test_with_one_backend_of_three_denied_the_verdict_is_partial(world, plugin, family, denied):
    pods = [world.neighbour, world.remote, world.third]
    pods[denied] = world.pod(world.nodes[denied], labels={"closed": "yes"})
    with applied(world, DENY_ALL):
        service = world.service(*pods)
        arguments = "trace", "default/client", with_port(service.ips[family], 80)
        asked, computed = (
            plugin.json(*arguments, code=1),
            trace(world.n1, "default/client", service.ips[family], 80),
        )
        real = {
            pod.address(family): outcome(
                world.client, pod.address(family), PORT, timeout=0.3 if pod is pods[denied] else 5
            )
            for pod in pods
        }
    for found in (asked, computed):
        assert (found["verdict"], found["reason"]) == ("partial", "policy_denied")
        assert {each["address"]: each["verdict"] == "forwarded" for each in found["backends"]} == {
            address: answer != "dropped" for address, answer in real.items()
        }
    # The plugin has the denying node's own programs judge.
    (failing,) = (each for each in asked["backends"] if each["reason"])
    assert (failing["pod"], failing["node"]) == (f"default/{pods[denied].name}", f"n{denied + 1}")
    assert failing["steps"][-1]["computed"] == (world.backends[denied] == "netlink")


def test_a_pod_and_a_service_may_be_named_with_their_kind(world, plugin, replicas):
    service = world.service(world.remote)
    assert (
        plugin.json("trace", "-n", "default", "pod/api-1", f"svc/{service.name}:80")["verdict"] == "forwarded"
    )


def test_the_table_names_the_backend_that_fails_and_why(world, plugin):
    closed = world.pod(world.n2, "closed", labels={"closed": "yes"})
    with applied(world, DENY_ALL):
        service = world.service(world.third, closed)
        lines = plugin.output("trace", "-n", "default", "client", f"{service.name}:tcp", code=1).splitlines()
    assert lines[-1] == "Verdict: partial (policy_denied at 1 of 2 backends)"
    assert (
        lines[-4].split()[1:4] == ["default/closed", "n2", "dropped"]
        and "NetworkPolicy default/closed" in lines[-4]
    )


def test_workloads_service_names_and_named_ports(world, replicas):
    service = world.service(world.remote)
    for name in (
        service.name,
        f"{service.name}.default",
        f"{service.name.upper()}.default.svc.corp.example.",
    ):
        found = trace(world.n1, "default/api", name, "udp", None)
        assert (found["destination"], found["protocol"]) == (f"{service.ips[4]}:80", "UDP")
        assert found["source"].startswith(f"{replicas[0].address(4)}:")
    for name in ("default/api", "default/ds/api", "DaemonSet/api"):
        found = trace(world.n1, "default/client", name, "grpc", None, family=6)
        assert [(each["address"], each["port"]) for each in found["backends"]] == [
            (pod.address(6), PORT) for pod in replicas
        ]
    for destination, port, complaint in [
        ("default/api", "http", "has no container port named http; it has grpc"),
        (f"default/{service.name}", "http", r"has no port http; it has 80/TCP \(tcp\)"),
        (world.internet[4], "http", "needs a port's number"),
        ("default/deploy/api", 80, "knows no pod"),
        ("nowhere.example.test", 80, "knows no DNS server"),
    ]:
        with pytest.raises(DataplaneError, match=complaint):
            trace(world.n1, "default/client", destination, port, None)


def test_it_warns_when_nothing_listens_or_only_elsewhere(world, plugin, family):
    address = world.remote.address(family)

    def warnings(protocol="tcp"):
        return trace(world.n2, "default/client", address, 7777, protocol)["warnings"]

    assert warnings("udp") == ["nothing listens on 7777/UDP in pod default/remote"]
    for bound, is_ipv6_only in (
        ("::1", 1),
        ("::", 1),
        ("::", 0),
        ("::ffff:0.0.0.0", 0),
        ("::ffff:127.0.0.1", 0),
    ):
        with world.remote.socket(6, socket.SOCK_STREAM) as listener:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, is_ipv6_only)
            listener.bind((bound, 7777))
            listener.listen()
            with world.client.socket(family, socket.SOCK_STREAM) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
                is_refused = client.connect_ex((address, 7777)) != 0
            assert [" only at " in warning for warning in warnings()] == [True] * is_refused, bound
    found = plugin.json("trace", "default/client", with_port(address, 7777))
    assert found["warnings"] == ["nothing listens on 7777/TCP in pod default/remote"]


def test_it_says_why_a_service_is_empty(world):
    service = world.service(selector={"app": "wbe"})
    found = trace(world.n1, "default/client", f"default/{service.name}", 80)
    assert found["warnings"] == [
        f"the Service default/{service.name} is empty: "
        "its selector app=wbe matches no pod in the namespace default"
    ]


@pytest.mark.long
def test_it_looks_names_up_and_warns_a_client_that_may_not(world, plugin):
    server, client = world.pod(world.n2, "coredns"), world.pod(world.n1, "locked", labels={"locked": "yes"})
    locked = objects.network_policy(
        "locked", {"locked": "yes"}, policyTypes=["Egress"], egress=[{"ports": [{"port": PORT}]}]
    )
    dns_service = (
        objects.service("kube-dns", [CLUSTER_DNS[4]], [53], namespace="kube-system"),
        objects.endpoint_slice("kube-dns", 4, [server.address(4)], [53], namespace="kube-system"),
    )
    with ExitStack() as stack:
        hosts = "\n".join(f"{address} api.example.test" for address in world.internet.values())
        stack.enter_context(coredns(world.lab, server, ZONE % hosts, {}))
        stack.enter_context(applied(world, locked, *dns_service))
        eventually(
            lambda: any(each["name"] == "locked" and each["egress"] for each in query(world.n1, "policies"))
        )
        found = plugin.json("trace", "default/locked", f"api.example.test:{PORT}", "--family=ipv6")
        assert found["destination"] == with_port(world.internet[6], PORT)
        (warning,) = found["warnings"]
        assert (
            warning.startswith(f"the client may not reach DNS at {CLUSTER_DNS[4]}:53")
            and "default/locked" in warning
        )
        assert outcome(client, CLUSTER_DNS[4], 53, "udp") == "dropped"
        assert trace(world.n1, "default/client", "api.example.test", PORT)["warnings"] == []
        world.client.run("dig", "+short", f"@{CLUSTER_DNS[4]}", "api.example.test")
    # The server has gone, but the node remembers what that pod was told.
    eventually(lambda: plugin.run("trace", "default/client", f"api.example.test:{PORT}").returncode == 0)


@pytest.mark.long
def test_a_silent_nodes_steps_are_computed_and_said_to_be(world, tmp_path):
    (tmp_path / "node-name").write_text("n2")
    plugin = Plugin(f"--state-dir={world.n1.state_dir}", f"--state-dir={tmp_path}")
    found = plugin.json("trace", "default/client", f"default/remote:{PORT}")
    assert found["steps"][-1]["computed"] and found["warnings"][0].startswith(
        "n1 has computed the steps on n2"
    )
