"""The address and the port that the far end sees, and the size of what it may answer."""

import itertools
import socket
from contextlib import ExitStack

import pytest
from scapy.layers.inet import UDP

from control.lab.traffic import Connection, EchoServer, ask, eventually
from tests.harness.node_changes import configured, iptables
from tests.harness.probes import capture, ip_header, send_raw
from tests.harness.steady import reached
from tests.harness.world import PORT, query

pytestmark = pytest.mark.long

SPARE = {4: "192.168.77.111", 6: "fd00:77::111"}
_far_ports = itertools.count(8100)


@pytest.fixture
def far_port(world):
    """A server outside that is new, so that no earlier test's flow holds a source port towards it."""
    port = next(_far_ports)
    with EchoServer(world.outside, port):
        yield port


def seen_as(world, address):
    """It asks again, since nothing is answered while the agent still uses an address that has gone."""
    return reached(world.client, address, PORT, "tcp").source


def test_the_source_follows_a_routes_src(world, family):
    node, address, spare = world.n1, world.internet[family], SPARE[family]
    via = f"via {world.outside.address(family)}"
    # A deprecated address is one that the kernel would never choose by itself.
    with configured(node, f"address add {spare} dev lo" + " preferred_lft 0 nodad" * (family == 6)):
        with configured(node, f"route add {address} {via} src {spare}"):
            if family == 6:
                world.outside.ip([f"route replace {spare} via {node.address(6)}"])
            assert ask(node, address, PORT).source == spare
            eventually(lambda: seen_as(world, address) == spare)
            assert seen_as(world, world.outside.address(family)) == node.address(family)
            trace = node.dpctl(
                "trace",
                world.client.address(family),
                f"[{address}]:{PORT}" if family == 6 else f"{address}:{PORT}",
            )
            assert spare in trace.stdout, trace
            eventually(lambda: spare in node.dpctl("flows", "--last=1000", "-o", "json").stdout, 30)
        eventually(lambda: seen_as(world, address) == node.address(family))


def test_a_narrower_route_undoes_a_wider_ones_src(world):
    via, spare = f"via {world.outside.address(4)}", SPARE[4]
    # The narrower one comes first, so an agent that follows the wider one has seen both.
    routes = (f"route add 203.0.113.8/29 {via}", f"route add 203.0.0.0/8 {via} src {spare}")
    with (
        configured(world.outside, "address add 203.0.113.16 dev lo", "address add 203.0.113.7 dev lo"),
        configured(world.n1, f"address add {spare}/24 dev eth0", *routes),
    ):
        eventually(lambda: seen_as(world, "203.0.113.16") == spare)
        assert seen_as(world, "203.0.113.7") == spare
        assert seen_as(world, world.internet[4]) == world.n1.address(4)


def test_the_source_follows_the_routing_rules(world, family):
    node, address, spare = world.n1, world.internet[family], SPARE[family]
    route = f"via {world.outside.address(family)} src {spare} table 100"
    with configured(
        node,
        f"address add {spare} dev eth0" + " preferred_lft 0 nodad" * (family == 6),
        f"route add default {route}",
    ):
        with configured(node, f"-{family} rule add to {address} table 100"):
            eventually(lambda: seen_as(world, address) == spare)
        with configured(node, f"route add {address} {route}", f"-{family} rule add from {spare} table 100"):
            eventually(lambda: seen_as(world, address) == node.address(family))


def test_the_operators_snat_comes_first(world, family, protocol):
    pod, spare = world.client.address(family), SPARE[family]
    outside = world.service(world.outside)
    with (
        configured(world.n1, f"address add {spare} dev eth0" + " preferred_lft 0 nodad" * (family == 6)),
        iptables(world.n1, family, f"-t nat -I POSTROUTING -s {pod} -j SNAT --to-source {spare}"),
    ):
        for target in ((world.internet[family], PORT), (outside.ips[family], 80)):
            assert ask(world.client, *target, protocol).source == spare
            assert ask(world.neighbour, *target, protocol).source == world.n1.address(family)


@pytest.mark.parametrize("port", [111, 800, 5060, 29999, 62000])
def test_a_free_port_is_kept_and_a_privileged_one_stays_so(world, family, protocol, port, far_port):
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(Connection(pod, world.internet[family], far_port, protocol, port))
            .ask()
            .source_port
            for pod in (world.client, world.neighbour)
        )
    assert first == port != second
    assert (second < 1024) == (port < 1024)


def test_a_privileged_port_stays_so_through_a_service(world, family, protocol):
    service = world.service(world.remote)
    # As when the kubelet mounts NFS, from one port through two Services.
    targets = [(each.ips[family], 80) for each in (service, world.service(world.remote))]
    with ExitStack() as stack:
        flows = [stack.enter_context(Connection(world.n1, *each, protocol, 801)) for each in targets]
        flows.append(stack.enter_context(Connection(world.outside, *targets[0], protocol, 801)))
        assert all(flow.ask().source_port < 1024 for flow in flows)


def test_a_port_at_which_the_node_is_reached_is_only_for_the_pod_behind_it(world, family, far_port):
    def seen_at(pod, port):
        return ask(pod, world.internet[family], far_port, "udp", source_port=port).source_port

    mappings = [{"hostPort": port, "containerPort": port, "protocol": "udp"} for port in (500, 7777, 51820)]
    published = world.pod(world.n1, capabilities={"portMappings": mappings})
    same = {"name": "udp", "protocol": "UDP", "port": 32700}
    world.service(
        published, ports=[{**same, "nodePort": 32700}], target_ports=[same], externalTrafficPolicy="Local"
    )
    try:
        for port in (500, 7777, 51820, 32700):
            # With the other pod first, only a rule can have kept the port free.
            other = {seen_at(pod, port) for pod in (world.client, world.neighbour)} - {port}
            assert other
            assert all((each < 1024) == (port < 1024) for each in other)
            if len(other) == 2:  # netfilter may pick the very port at random
                assert seen_at(published, port) == port
        assert seen_at(world.client, 32701) != 32701
    finally:
        world.remove_pod(published)


def test_a_port_on_which_the_node_listens_is_not_taken(world, family, protocol):
    ports = iter(range(9100, 9400))

    def avoids_a_new_listener():
        return (
            ask(world.client, world.internet[family], PORT, protocol, source_port=next(ports)).source_port
            >= 32768
        )

    with ExitStack() as stack:
        for port in range(9100, 9400):
            listener = stack.enter_context(
                world.n1.socket(family, socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM)
            )
            listener.bind(("", port))
            if protocol == "tcp":
                listener.listen()
        eventually(avoids_a_new_listener)


def test_a_full_sized_datagram_from_outside_reaches_a_pod(world, family):
    size = 1500 - (28 if family == 4 else 48)
    assert query(world.n1, "status")["mtu"] == 1450
    assert " mtu 1450" in world.client.run("ip", f"-{family}", "route", "show", "default")
    with (
        capture(world.outside) as arriving,
        Connection(world.client, world.internet[family], 7, "udp") as flow,
    ):
        with world.outside.socket(family, socket.SOCK_DGRAM) as server:
            server.bind(("", 7))
            flow.socket.send(b"question")
            asked = arriving.next(lambda packet: UDP in packet and packet[UDP].dport == 7)
        header = ip_header(asked.dst, asked.src, **({"flags": "DF"} if family == 4 else {}))
        send_raw(world.outside, header / UDP(sport=7, dport=asked.sport) / bytes(size))
        assert flow.socket.recv(2000) == bytes(size)
