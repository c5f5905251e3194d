"""A short form of the traffic suite, on each shape of node."""

import pytest

from control.lab.traffic import Connection, ask
from tests.harness.agents import wait_until_healthy
from tests.harness.lab.shapes import shapes_named
from tests.harness.node_contents import tables
from tests.harness.probes import check_large_messages, every_path, outcome, servers
from tests.harness.world import PORT, query, shared_world

pytestmark = pytest.mark.long

MACHINES = (
    "bridge+firewall",
    "bridge+firewall+blocklist",
    "two-addresses+second-nic+firewall+blocklist",
    "vpn+firewall",
    "tun",
    "tun+firewall+blocklist",
)


@pytest.fixture(scope="module", params=MACHINES)
def running_world(request, backend):
    """Most paths start on n1. Its peer has the other backend."""
    backends = (backend, "netlink" if backend == "ebpf" else "ebpf")
    tunnelled = ["--routing=vxlan"] if request.param == "tun+firewall+blocklist" else []
    with shared_world(backends, *tunnelled, shapes=shapes_named(*request.param.split("+"))) as world:
        yield world


def test_the_agents_are_content(world):
    for node, backend in zip(world.nodes, world.backends, strict=True):
        wait_until_healthy(node)
        assert query(node, "status")["backend"] == backend
        assert node.dpctl_json("doctor", "--check=state")["findings"] == []


def test_every_path_carries_a_conversation(world, family, protocol):
    for path in every_path(world, family):
        with Connection(*path, protocol, timeout=5) as connection:
            assert [connection.ask(word).payload for word in (b"one", b"two")] == [b"one", b"two"], path


def test_large_messages_pass(world, family):
    check_large_messages(world, family, filters_forwarding="table inet firewall" in tables(world.n1))


def test_pods_keep_their_address_in_the_cluster_and_take_the_nodes_outside(world, family, protocol):
    assert ask(world.client, world.remote.address(family), PORT, protocol).source == world.client.address(
        family
    )
    for address in (world.internet[family], world.outside.address(family)):
        own = ask(world.n1, address, PORT, protocol).source
        assert ask(world.client, address, PORT, protocol)[:2] == ("outside", own)
    assert "1 received" in world.client.run("ping", "-c1", "-W5", world.internet[family])


def test_the_local_policy_holds(world, family, protocol):
    near = world.service(world.neighbour, world.remote, externalTrafficPolicy="Local")
    far = world.service(world.remote, externalTrafficPolicy="Local")
    assert servers(world.outside, near.balancer_ips[family], 80, protocol, connections=12) == {"neighbour"}
    with Connection(world.outside, near.balancer_ips[family], 80, protocol) as connection:
        assert connection.ask().source == connection.socket.getsockname()[0]
    assert outcome(world.outside, far.balancer_ips[family], 80, protocol) == "dropped"


def test_the_node_reaches_its_node_port_on_localhost(world, protocol):
    for server in (world.neighbour, world.remote, world.n2):
        assert ask(world.n1, "127.0.0.1", world.service(server).node_port, protocol).server == server.name


def test_refusals_arrive(world, family, protocol):
    closed = [world.service(backend, target_ports=[9]) for backend in (world.neighbour, world.remote)]
    for service in (world.service(), *closed):
        for client in (world.client, world.n1, world.outside):
            for target in ((service.balancer_ips[family], 80), (world.n1.address(family), service.node_port)):
                assert outcome(client, *target, protocol, timeout=5) == "refused", (
                    client,
                    service.name,
                    target,
                )


def test_the_nodes_first_datagram_to_a_service_waits_for_its_neighbour(world, family):
    service = world.service(world.n2)
    world.n1.ip([f"neighbour flush to {world.n2.address(family)}"])
    assert ask(world.n1, service.ips[family], 80, "udp", timeout=5).server == "n2"
