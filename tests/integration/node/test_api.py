"""Agents under a real control plane, on nodes that ptp and kube-proxy networked before."""

import socket
from contextlib import ExitStack
from functools import partial
from ipaddress import ip_network
from itertools import product
from signal import SIGKILL

import pytest
from scapy.layers.inet import UDP

from control.lab import objects
from control.lab.traffic import Connection, ask, eventually
from tests.harness.agents import (
    ON_AN_OLD_KERNEL,
    PATIENCE,
    http_get,
    problem,
    restart,
    status,
    wait_until_healthy,
)
from tests.harness.lab.api_lab import ApiLab
from tests.harness.lab.incumbent import install_ptp, route_and_masquerade
from tests.harness.lab.kube_proxy import IPTABLES, KubeProxy
from tests.harness.probes import SILENCE, capture, ip_header, outcome, send_raw, servers
from tests.harness.steady import (
    check_both_ways,
    reached,
    steady_traffic,
    translated_paths,
    untranslated_paths,
)
from tests.harness.world import PORT, SERVICE_PORT, World, query

pytestmark = pytest.mark.long


class Migrated(World):
    """n2 has fallen back. Each node has one of `old_pods`, and kube-proxy runs until `proxies` closes."""

    def start(self):
        self.proxies = self.enter_context(ExitStack())
        for node in self.nodes:
            install_ptp(node)
            route_and_masquerade(self.lab, node)
            self.proxies.enter_context(KubeProxy(node, self.lab.control_plane.kubeconfig))
        self.old_pods = [self.pod(node, f"old-{node.name}") for node in self.nodes]
        for node in self.nodes:
            eventually(lambda node=node: "KUBE-SERVICES" in node.run("iptables-save"), PATIENCE)
        self.n1.start_agent(wait=False)
        self.n2.start_agent(wrapper=ON_AN_OLD_KERNEL)
        self.n1.wait_until_ready()


@pytest.fixture(scope="module")
def migrated(kubernetes):
    with Migrated(("ebpf", "auto"), lab_type=ApiLab) as world:
        yield world


def end_kube_proxy(world):
    """And clear all that the former network had in iptables."""
    world.proxies.close()
    for node in world.nodes:
        for program in IPTABLES.values():
            node.run("sh", "-ec", f"for table in nat filter; do {program} -t $table -F; done")
        wait_until_healthy(node)


def check_old_pods(world, *, keep_their_source):
    """The former network's own masquerade rule may catch a pod on its way to a Service."""
    everyone = (*world.old_pods, world.client, world.remote)
    for server in everyone:
        service = world.service(server)
        for family in world.families:
            for client in world.old_pods if server not in world.old_pods else everyone:
                assert reached(client, service.ips[family], SERVICE_PORT).server == server.name
                answer = ask(client, service.ips[family], SERVICE_PORT)
                if keep_their_source and client is not server:
                    assert answer.source == client.address(family), (client, server)
                assert ask(client, server.address(family), PORT)[:2] == (server.name, client.address(family))
            for node in world.nodes:
                assert reached(node, service.ips[family], SERVICE_PORT).server == server.name
                assert reached(world.outside, node.address(family), service.node_port).server == server.name
    for pod in world.old_pods:
        for family in world.families:
            assert ask(pod, world.internet[family], PORT).source == pod.node.address(family)


def check_old_pods_own_node_ports(world):
    for pod in world.old_pods:
        for server in (*world.old_pods, world.client, world.remote, *world.nodes):
            port = world.service(server).node_port
            for family, protocol in product(world.families, ("tcp", "udp")):
                with Connection(pod, pod.node.address(family), port, protocol) as connection:
                    answers = [connection.ask(payload) for payload in (b"short", bytes(1000))]
                assert [answer.server for answer in answers] == [server.name] * 2
                # The first may be what teaches one of the ends the path's MTU.
                large = partial(
                    ask, pod, pod.node.address(family), port, protocol, bytes(2000), timeout=SILENCE
                )
                assert eventually(large).payload == bytes(2000)


def test_a_migration_works_beside_kube_proxy_then_its_rules_then_alone(migrated):
    for node in migrated.nodes:
        assert "Address already in use" in problem(node, ":10256")
    check_both_ways(migrated)
    check_old_pods(migrated, keep_their_source=False)
    check_old_pods_own_node_ports(migrated)
    migrated.proxies.close()
    for node in migrated.nodes:
        wait_until_healthy(node)
    check_both_ways(migrated)
    end_kube_proxy(migrated)
    check_old_pods(migrated, keep_their_source=True)
    check_old_pods_own_node_ports(migrated)


def test_an_old_pod_cannot_dial_its_nodes_port_under_anothers_address(migrated, family):
    node, pod = migrated.n1, migrated.old_pods[0]
    port, other = migrated.service(migrated.client).node_port, str(ip_network(node.pod_cidr(family))[200])
    with capture(migrated.client) as arriving:
        for source in (other, migrated.neighbour.address(family), pod.address(family)):
            send_raw(pod, ip_header(source, node.address(family)) / UDP(sport=7, dport=port) / source)
        first = arriving.next(lambda packet: UDP in packet and packet[UDP].sport == 7)
    assert bytes(first[UDP].payload).decode() == pod.address(family)


def test_an_old_pod_is_refused_and_denied_at_its_nodes_port_like_any_client(migrated, family):
    policy = {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "nobody", "namespace": "default"},
        "spec": {"podSelector": {}, "policyTypes": ["Ingress"]},
    }
    paths = [
        (pod, pod.node.address(family), migrated.service(server).node_port)
        for pod, server in zip(migrated.old_pods, (migrated.client, migrated.remote), strict=True)
    ]
    empty = migrated.service().node_port
    assert [outcome(pod, address, empty) for pod, address, _ in paths] == ["refused"] * 2
    migrated.lab.apply(policy)
    try:
        eventually(lambda: [outcome(*path) for path in paths] == ["dropped"] * 2)
    finally:
        migrated.lab.delete(policy)
    eventually(lambda: [outcome(*path) for path in paths] == ["client", "remote"])


def fallback_events(world):
    path = "/api/v1/namespaces/default/events?fieldSelector=reason%3DEBPFUnavailable"
    return world.lab.control_plane.request("GET", path)["items"]


def test_a_fallback_is_an_event_on_the_node(migrated):
    event = eventually(lambda: fallback_events(migrated))[0]
    assert (event["type"], event["involvedObject"]["kind"], event["involvedObject"]["name"]) == (
        "Warning",
        "Node",
        "n2",
    )
    assert status(migrated.n2)["fallbackReason"] in event["message"]


def test_selectors_follow_pods_also_after_the_api_server_restarts(migrated):
    end_kube_proxy(migrated)
    ips = ["10.96.9.9", "fd00:10:96::999"]
    ports = objects.tcp_and_udp(SERVICE_PORT, targetPort=PORT)
    migrated.lab.apply(objects.service("web", ips, ports, selector={"app": "web"}))
    first, second = (migrated.pod(node, labels={"app": "web"}) for node in migrated.nodes)

    def wait_for_servers(names):
        for client in (migrated.client, migrated.remote):
            for ip in ips:
                eventually(lambda: servers(client, ip, SERVICE_PORT) == names, PATIENCE)  # noqa: B023

    wait_for_servers({first.name, second.name})
    migrated.lab.control_plane.stop_api_server()
    for node in migrated.nodes:
        problem(node, "cannot watch")
        assert node.is_ready() and http_get(node, "/livez")[0] == 200
    migrated.lab.control_plane.start_api_server()
    migrated.remove_pod(first)
    wait_for_servers({second.name})


def test_a_policy_follows_the_labels_of_a_namespace(migrated):
    end_kube_proxy(migrated)
    guarded = [migrated.pod(node, namespace="guarded") for node in migrated.nodes]
    peers = [{"namespaceSelector": {"matchLabels": {"trusted": "yes"}}}]
    policy = objects.network_policy("trusted", namespace="guarded", ingress=[{"from": peers}])

    def outcomes():
        return {
            outcome(migrated.client, address, PORT) for pod in guarded for address in pod.addresses.values()
        }

    migrated.lab.apply(policy)
    eventually(lambda: outcomes() == {"dropped"}, PATIENCE)
    migrated.lab.apply(objects.namespace("default", {"trusted": "yes"}))
    eventually(lambda: outcomes() == {pod.name for pod in guarded}, PATIENCE)
    migrated.lab.delete(policy)


def test_traffic_outlives_the_api_server_and_nothing_is_pruned_before_the_sync(migrated):
    world, control_plane = migrated, migrated.lab.control_plane
    end_kube_proxy(world)
    service, doomed = world.service(world.neighbour, world.remote), world.service(world.remote)
    with steady_traffic(untranslated_paths(world) + translated_paths(world, service)):
        for node in world.nodes:
            node.stop_agent(SIGKILL)
        world.lab.delete(doomed.manifest)
        control_plane.stop_api_server()
        restart([world.n1], wait=False)
        restart([world.n2], wrapper=ON_AN_OLD_KERNEL, wait=False)
        eventually(lambda: status(world.n2)["fallbackReason"], PATIENCE)
        for node, pod in ((world.n1, world.client), (world.n2, world.remote)):
            problem(node, "cannot watch")
            assert any(entry["address"] == doomed.ips[4] for entry in query(node, "services"))
            assert outcome(pod, doomed.ips[4], SERVICE_PORT, timeout=10) == "remote"
            assert not node.is_ready()
        control_plane.start_api_server()
        for node in world.nodes:
            wait_until_healthy(node)
            assert not any(entry["address"] == doomed.ips[4] for entry in query(node, "services"))
    eventually(lambda: len(fallback_events(world)) == 2, PATIENCE)  # the second had to wait for the server


def test_the_real_address_spares_the_agent_the_service_that_it_has_yet_to_program(migrated, tmp_path):
    end_kube_proxy(migrated)
    node, control_plane = migrated.n2, migrated.lab.control_plane
    through_service = tmp_path / "kubeconfig"
    through_service.write_text(
        control_plane.kubeconfig.read_text().replace(control_plane.url, "https://10.96.0.1")
    )
    node.stop_agent()
    node.run("nft", "flush ruleset")
    node.start_agent(
        "--backend=netlink", f"--kubeconfig={through_service}", f"--api-server={control_plane.url}"
    )
    for client in (node, migrated.remote):
        with client.socket(4, socket.SOCK_STREAM) as connection:
            connection.settimeout(10)
            assert connection.connect_ex(("10.96.0.1", 443)) == 0
