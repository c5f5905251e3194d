"""No Service cuts a node off from the API server, and a node is kept in repair while that is away."""

import json
import shutil
import socket
import time
from contextlib import ExitStack, suppress
from signal import SIGKILL

import pytest

from control.lab import objects
from control.lab.traffic import eventually
from dataplane.addresses import with_port
from dataplane.errors import DataplaneError
from dataplane.kernel.tags import ROUTE_PROTOCOL, TUNNEL_NAME
from tests.harness.agents import PATIENCE, http_get, problem, restart, status, wait_until_healthy, with_mounts
from tests.harness.lab.api_lab import ApiLab
from tests.harness.node_contents import link_names
from tests.harness.probes import nft_table, outcome
from tests.harness.releases import running_from
from tests.harness.small_limits import applied
from tests.harness.world import PORT, SERVICE_PORT, World, query

pytestmark = pytest.mark.long

HEALTH_PORT = 32700
# The outside has no such hosts, like a load balancer's addresses that only Services make real.
BALANCER = {4: "203.0.113.77", 6: "2001:db8::77"}


@pytest.fixture(scope="module")
def cluster(kubernetes):
    with World(("ebpf", "netlink"), "--routing=vxlan", lab_type=ApiLab) as world:
        yield world


def claiming(addresses, port):
    """A Service with no endpoints."""
    ips = ["10.96.7.7", "fd00:10:96::777"]
    return objects.service("claim", ips, [{"port": port}], externalIPs=list(addresses))


def connects(host, address, port):
    with host.socket(6 if ":" in address else 4, socket.SOCK_STREAM) as connection:
        connection.settimeout(2)
        return connection.connect_ex((address, port)) == 0


def holds(node, address):
    return any(entry["address"] == address for entry in query(node, "services"))


def dialling(world, folder, host):
    """Flags for another way to the API server, whose certificate names its own address."""
    control_plane = world.lab.control_plane
    config = json.loads(control_plane.kubeconfig.read_text())
    server = f"https://{with_port(host, control_plane.port)}"
    config["clusters"][0]["cluster"] |= {"server": server, "tls-server-name": str(control_plane.address)}
    (path := folder / "kubeconfig").write_text(json.dumps(config))
    return f"--kubeconfig={path}"


def test_a_service_on_the_api_servers_address_is_left_out_and_named(cluster):
    control_plane = cluster.lab.control_plane
    address, port = str(control_plane.address), control_plane.port
    with applied(cluster, claiming([address], port)):
        for node, pod in ((cluster.n1, cluster.client), (cluster.n2, cluster.remote)):
            problem(node, f"default/claim does not get {address}:{port}/TCP")
            assert holds(node, "10.96.7.7") and not holds(node, address)
            assert connects(node, address, port) and connects(pod, "10.96.0.1", 443)
    for node in cluster.nodes:
        wait_until_healthy(node)


def test_a_node_that_the_last_release_stranded_recovers(cluster, last_release):
    control_plane = cluster.lab.control_plane
    address, port = str(control_plane.address), control_plane.port
    restart(cluster.nodes, wrapper=running_from(last_release))
    with applied(cluster, claiming([address], port)):
        for node in cluster.nodes:
            eventually(lambda node=node: not connects(node, address, port), PATIENCE)
        restart(cluster.nodes)
        assert all(connects(node, address, port) for node in cluster.nodes)
    for node in cluster.nodes:
        wait_until_healthy(node)
        # The journals that it found were of before the last release ran.
        assert "last known state" not in node.agent_log().rpartition("stopped; the kernel")[2]


def test_a_balancer_for_the_api_server_works_while_it_leads_there(cluster, tmp_path):
    """Nothing answers at its address but the Service, so the agents hear of that at the server's own."""
    control_plane, port = cluster.lab.control_plane, cluster.lab.control_plane.port
    servers = objects.endpoint_slice("claim", 4, [str(control_plane.address)], [{"port": port}])
    strangers = objects.endpoint_slice("claim", 4, [cluster.remote.address(4)], [{"port": PORT}])

    def wait_until(is_carried):
        for node in cluster.nodes:
            eventually(lambda node=node: holds(node, BALANCER[4]) == is_carried, PATIENCE)
            assert connects(node, BALANCER[4], port) == is_carried

    refusing = f"chain c {{ type filter hook prerouting priority 0; ip daddr {BALANCER[4]} reject; }}"
    with nft_table(cluster.outside, refusing), applied(cluster, claiming([BALANCER[4]], port)):
        restart(cluster.nodes, dialling(cluster, tmp_path, BALANCER[4]))
        wait_until(False)
        with applied(cluster, servers):
            wait_until(True)
            cluster.lab.apply(strangers)
            wait_until(False)
            cluster.lab.apply(servers)
            wait_until(True)
        wait_until(False)


def test_the_addresses_of_the_servers_name_are_spared_in_both_families(cluster, tmp_path):
    port, hosts = cluster.lab.control_plane.port, tmp_path / "hosts"
    addresses = [*BALANCER.values()]
    hosts.write_text("".join(f"{address} api.test\n" for address in (cluster.outside.address(4), *addresses)))
    refusing = f"chain c {{ type filter hook prerouting priority 0; tcp dport {port} ip6 version 6 reject; }}"
    with nft_table(cluster.outside, refusing), applied(cluster, claiming(addresses, port)):
        for node in cluster.nodes:
            wrapper = with_mounts(node, ("--bind", hosts, "/etc/hosts"))
            restart([node], dialling(cluster, tmp_path, "api.test"), wrapper=wrapper, wait=False)
        for node in cluster.nodes:
            assert all(address in problem(node, "default/claim does not get") for address in addresses)
            node.wait_until_ready()
            assert not any(holds(node, address) for address in addresses)


def wreck(node):
    node.run("nft", "flush", "ruleset")
    commands = "".join(f"qdisc del dev {link} clsact\n" for link in link_names(node))
    node.run("tc", "-force", "-batch", "-", stdin=commands, check=False)
    node.ip([f"link del {TUNNEL_NAME}"])
    for family in ("-4", "-6"):
        node.run("ip", family, "route", "flush", "proto", str(ROUTE_PROTOCOL), check=False)


def test_without_the_api_server_a_new_agent_repairs_the_node_and_answers_health_checks(cluster):
    world, control_plane = cluster, cluster.lab.control_plane
    restart([node for node in world.nodes if node.agent.args[-1] != node.agent_args[-1]])
    guarded = [world.pod(node, labels={"app": "guarded"}) for node in world.nodes]
    peers = [{"podSelector": {"matchLabels": {"app": "guarded"}}}]
    policy = objects.network_policy("own-kind", {"app": "guarded"}, ingress=[{"from": peers}])
    service = world.service(*guarded, externalTrafficPolicy="Local", healthCheckNodePort=HEALTH_PORT)
    denied = list(zip((world.client, world.remote), guarded, strict=True))
    said_before = {}

    def recalls(node):
        return node.agent_log().removeprefix(said_before[node]).count("last known state is kept")

    def is_as_it_should_be():
        for family in world.families:
            for client, server in (guarded, guarded[::-1]):
                assert outcome(client, server.address(family), PORT) == server.name
                assert outcome(client, service.ips[family], SERVICE_PORT) in {pod.name for pod in guarded}
            for client, server in denied:
                assert outcome(client, server.address(family), PORT) == "dropped"
        return True

    with ExitStack() as stack:
        stack.enter_context(applied(world, policy))
        eventually(is_as_it_should_be, PATIENCE)
        control_plane.stop_api_server()
        stack.callback(control_plane.start_api_server)
        for node in world.nodes:
            node.stop_agent(SIGKILL)
            said_before[node] = node.agent_log()  # an earlier agent that was slow to list has recalled too
            wreck(node)
            node.start_agent(wait=False)
        eventually(is_as_it_should_be, PATIENCE)
        for node in world.nodes:
            problem(node, "last known state")
            shutil.rmtree(node.state_dir.rename(node.directory / "removed"))  # the agent starts afresh
        for node in world.nodes:
            eventually(lambda node=node: recalls(node) == 2, PATIENCE)
            problem(node, "last known state")
            assert not (status(node)["ready"] or status(node)["synced"])
            assert http_get(node, "/healthz", 10256)[0] == 200
            code, body = http_get(node, "/", HEALTH_PORT)
            assert (code, json.loads(body)["localEndpoints"]) == (200, 1)
            wreck(node)
        eventually(is_as_it_should_be, PATIENCE)
    for node, (client, server) in zip(world.nodes, denied, strict=True):
        wait_until_healthy(node)
        eventually(lambda: outcome(client, server.address(6), PORT) == server.name, PATIENCE)  # noqa: B023


def test_a_faulty_policy_gets_an_event_and_counts_in_a_metric(cluster):
    control_plane = cluster.lab.control_plane
    policy = objects.multi_network_policy("typo", "storage", namespace="shop", ingress=[{"form": []}])
    control_plane.apply(objects.definition("multi-networkpolicies", policy))

    def is_counted(count):
        line = f'dataplane_policy_faults{{cause="policy"}} {count}.0'
        return all(line in http_get(node, "/metrics")[1] for node in cluster.nodes)

    def events():
        path = "/api/v1/namespaces/shop/events?fieldSelector=reason%3DFaultyPolicy"
        return control_plane.request("GET", path)["items"]

    def is_applied():
        with suppress(DataplaneError):  # until the definition is served
            control_plane.apply(policy)
            return True

    assert is_counted(0)
    began = time.time()
    eventually(is_applied, PATIENCE)
    eventually(lambda: is_counted(1), PATIENCE)
    found = eventually(events, PATIENCE)
    assert len(events()) <= 1 + time.time() // 1800 - began // 1800, (
        "one for each half hour, not for each node"
    )
    about = found[0]["involvedObject"]
    assert (about["kind"], about["uid"]) == (
        "MultiNetworkPolicy",
        control_plane.get(policy)["metadata"]["uid"],
    )
    assert found[0]["type"] == "Warning" and "unknown field `form`" in found[0]["message"]
    control_plane.delete(policy)
    eventually(lambda: is_counted(0), PATIENCE)
