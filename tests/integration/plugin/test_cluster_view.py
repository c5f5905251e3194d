"""`flows` and `graph` of a whole cluster, held against the connections that were really made."""

import json
import signal
from collections import Counter
from types import SimpleNamespace

import pytest

from control.defaults import GRAPH_FILE
from control.lab import objects
from control.lab.traffic import Connection, ask, eventually
from tests.harness.agents import restart, wait_until_healthy
from tests.harness.probes import outcome
from tests.harness.world import PORT

CLOSED_PORT, DEAF_PORT = 9, 7
ONLY_FRIENDS = objects.network_policy(
    "friends", {"app": "vault"}, ingress=[{"from": [{"podSelector": {"matchLabels": {"role": "friend"}}}]}]
)


@pytest.fixture(scope="module")
def scene(running_world):
    """Every kind of connection, once in each family, between workloads that make no others."""
    world, (n1, n2, n3) = running_world, running_world.nodes
    world.lab.apply(ONLY_FRIENDS)
    labels = {"pod-template-hash": "5d4f8"}
    carts = [world.pod(node, labels=labels, controller="ReplicaSet/cart-5d4f8") for node in (n1, n3)]
    db = world.pod(n2, "db-0", controller="StatefulSet/db")
    vault = world.pod(n2, "vault", labels={"app": "vault"})
    chain = f"chain input {{ type filter hook input priority 0; tcp dport {DEAF_PORT} drop; }}"
    db.run("nft", f"add table inet deaf {{ {chain}; }}")
    services = {
        name: world.service(*pods) for name, pods in {"db": [db], "vault": [vault], "empty": []}.items()
    }
    cart = carts[0]
    for family in world.families:
        for client in (*carts, n1):
            ask(client, services["db"].ips[family], 80)
        ask(world.outside, n1.address(family), services["db"].node_port)
        ask(cart, world.internet[family], PORT)
        ask(n3, db.address(family), PORT)
        assert outcome(cart, db.address(family), CLOSED_PORT, timeout=5) == "refused"
        assert outcome(cart, db.address(family), DEAF_PORT) == "dropped"
        assert outcome(cart, services["vault"].ips[family], 80) == "dropped"
        assert outcome(cart, services["empty"].ips[family], 80, timeout=5) == "refused"
    yield SimpleNamespace(
        cart=cart, carts=carts, db=db, **{f"{name}_service": each for name, each in services.items()}
    )
    world.lab.delete(ONLY_FRIENDS)
    world.withdraw_services()


def name_of(end):
    return end.get("workload") or end.get("node") or end.get("ip") or "-"


def edges_of(plugin, *arguments, code=0):
    found = Counter()
    for edge in plugin.json("graph", *arguments, code=code)["edges"]:
        ends = name_of(edge["source"]), name_of(edge["destination"])
        if {"Deployment/cart", "StatefulSet/db"} & set(ends):
            key = *ends, edge["destination"].get("service"), edge["port"], edge["verdict"]
            found[key] = edge["connections"], edge["unanswered"], edge["refused"]
    return found


def expected_edges(world, scene):
    db, cart, via = "StatefulSet/db", "Deployment/cart", scene.db_service.name
    return {
        (cart, db, via, PORT, "forwarded"): (4, 0, 0),
        ("n1", db, via, PORT, "forwarded"): (2, 0, 0),
        ("n3", db, None, PORT, "forwarded"): (2, 0, 0),
        **{(address, db, via, PORT, "forwarded"): (1, 0, 0) for address in world.outside.addresses.values()},
        **{(cart, address, None, PORT, "forwarded"): (1, 0, 0) for address in world.internet.values()},
        (cart, db, None, CLOSED_PORT, "forwarded"): (2, 0, 2),
        (cart, db, None, DEAF_PORT, "forwarded"): (2, 2, 0),
        (cart, "Pod/vault", scene.vault_service.name, PORT, "dropped"): (2, 0, 0),
        (cart, "-", scene.empty_service.name, 80, "rejected"): (2, 0, 0),
    }


def wait_for_edges(plugin, expected):
    def check():
        assert edges_of(plugin) == expected
        return True

    eventually(check, 40)


def test_the_map_counts_each_connection_once_with_its_outcome(running_world, plugin, scene):
    wait_for_edges(plugin, expected_edges(running_world, scene))
    assert plugin.json("graph", "-n", "elsewhere")["edges"] == []
    (denied,) = (line for line in plugin.output("graph").splitlines() if "Pod/vault" in line)
    assert denied.split()[:6] == [
        "default/Deployment/cart",
        "default/Pod/vault",
        scene.vault_service.name,
        f"{PORT}/TCP",
        "denied:default/friends",
        "2",
    ]

    def counted_by_the_server():  # the map above is from the clients' nodes, which may count sooner
        alone = scene.db.node.dpctl_json("graph")["edges"]
        assert sum(e["connections"] for e in alone if name_of(e["destination"]) == "StatefulSet/db") == 14
        return True

    eventually(counted_by_the_server)


def test_flows_of_a_service_include_every_remote_client_once(running_world, plugin, scene):
    def flows():
        found = plugin.flows("--service", scene.db_service.name)
        assert len(found) == 8 and all(flow["nodes"][1:] == ["n2"] for flow in found), found
        return found

    found = eventually(flows, 40)
    assert Counter(name_of(flow["source"]) for flow in found) == {
        "Deployment/cart": 4,
        "n1": 2,
        **dict.fromkeys(running_world.outside.addresses.values(), 1),
    }
    # A node on netlink does not time handshakes, but one end is on eBPF in most of these.
    assert all("handshakeSeconds" in flow for flow in found if flow["node"] == "n1")
    eventually(lambda: len(plugin.flows("--workload=sts/db", f"--port={PORT}")) == 10, 40)


def test_a_denial_on_the_servers_node_has_the_service_that_the_client_dialled(plugin, scene):
    service = scene.vault_service
    for filters in (
        ["--denied", "--workload=cart"],
        ["--denied", "--service", service.name],
        ["--active", "--pod=vault"],
    ):
        found = eventually(lambda filters=filters: len(flows := plugin.flows(*filters)) == 2 and flows)
        assert [flow["destination"]["ip"] for flow in found] == list(service.ips.values())
        for flow in found:
            assert (flow["verdict"], flow["policy"], flow["nodes"]) == (
                "dropped",
                "NetworkPolicy default/friends",
                ["n1", "n2"],
            )
    assert plugin.flows("--denied", "--service", scene.db_service.name) == []
    unanswered = plugin.flows("--active", "--unanswered", "--workload=cart")
    assert [flow["destination"]["port"] for flow in unanswered] == [DEAF_PORT] * 2


def test_a_name_may_have_its_kind(plugin, scene):
    for name in (f"svc/{scene.vault_service.name}", f"default/service/{scene.vault_service.name}"):
        assert len(plugin.flows("--denied", "--service", name, "--last=1")) == 1


def test_a_denial_behind_another_nodes_port_is_found_by_its_client(running_world, plugin):
    world, relay = running_world, running_world.nodes[2]
    client, vault = world.pod(world.n1, "far-client"), world.pod(world.n2, labels={"app": "vault"})
    world.lab.apply(policy := objects.network_policy("closed", {"app": "vault"}, ingress=[]))
    port = world.service(vault).node_port
    try:
        eventually(lambda: outcome(client, relay.address(4), port) == "dropped")
        flow = eventually(lambda: plugin.flows("--denied", "--pod=far-client"))[-1]
        assert (flow["source"]["pod"], flow["nodes"][0], flow["nodes"][-1]) == ("far-client", "n1", "n2")
    finally:
        world.lab.delete(policy)


@pytest.mark.long
def test_following_gives_each_new_connection_once(running_world, plugin, scene):
    server = running_world.pod(running_world.n2, "followed")
    service = running_world.service(server)
    assert outcome(server, scene.empty_service.ips[4], 80, timeout=5) == "refused"
    eventually(lambda: plugin.flows("--pod=followed"))
    with plugin.start("flows", "--follow", "--last=1", "--pod=followed", "-o", "json") as follower:
        try:
            assert json.loads(follower.stdout.readline())["verdict"] == "rejected"
            ports = [ask(running_world.client, address, 80).source_port for address in service.ips.values()]
            first = [json.loads(follower.stdout.readline()) for _ in ports]
            assert sorted(flow["source"]["port"] for flow in first) == sorted(ports)
            assert {flow["destination"].get("service") for flow in first} == {service.name}
            # No other node records this one, so it is held back for as long as a duplicate would have been.
            ask(running_world.nodes[2], server.address(4), PORT)
            assert json.loads(follower.stdout.readline())["source"]["node"] == "n3"
        finally:
            follower.send_signal(signal.SIGINT)
        assert (follower.stdout.read(), follower.stderr.read(), follower.wait()) == ("", "", 130)


@pytest.mark.long
def test_the_map_outlives_a_roll_and_names_a_node_that_is_away(running_world, plugin, scene):
    world, expected = running_world, expected_edges(running_world, scene)
    wait_for_edges(plugin, expected)
    with Connection(scene.cart, scene.db_service.ips[4], 80) as lasting:
        lasting.ask()
        key = next(iter(expected))
        expected[key] = (5, 0, 0)
        world.n1.stop_agent()
        done = plugin.run("graph", "-o", "json")
        assert (done.returncode, json.loads(done.stdout)["missingNodes"]) == (1, ["n1"])
        assert "no answer from n1: no agent answers" in done.stderr
        restart([world.n1, world.n2])
        wait_for_edges(plugin, expected)
        lasting.ask()
    wait_for_edges(plugin, expected)


@pytest.mark.long
def test_a_damaged_file_starts_the_map_afresh(running_world, plugin):
    node = running_world.nodes[2]
    node.stop_agent()
    (node.state_dir / GRAPH_FILE).write_bytes(b"damaged" * 1000)
    node.start_agent()
    ask(running_world.third, running_world.internet[4], PORT)
    eventually(lambda: "Pod/third" in node.dpctl("graph").stdout, 20)
    wait_until_healthy(node)
    assert "the service map starts afresh" in node.agent_log()
