"""Connections that are open when their destination becomes a Service's."""

import socket
from contextlib import ExitStack

import pytest

from control.lab import objects
from control.lab.traffic import Connection, EchoServer, eventually
from tests.harness.probes import nft_table, outcome
from tests.harness.world import PORT, SERVICE_PORT

NODE_PORT = 32750  # above those that the world hands out


@pytest.mark.parametrize("served", [True, False], ids=["endpoints", "empty"])
def test_tcp_connections_go_on(world, served):
    paths = [
        *((client, world.internet) for client in (world.n1, world.client)),
        *((client, world.n2.addresses) for client in (world.n1, world.n2, world.client, world.outside)),
        (world.outside, world.n1.addresses),
    ]
    taken = [
        address
        for addresses in (world.internet, world.n1.addresses, world.n2.addresses)
        for address in addresses.values()
    ]
    with ExitStack() as stack:
        connections = [
            stack.enter_context(Connection(client, address, PORT))
            for client, addresses in paths
            for address in addresses.values()
        ]
        stack.callback(world.settle)  # other tests dial these addresses
        stack.callback(world.withdraw_services)
        before = [each.ask()[:3] for each in connections]
        world.service(*[world.third] * served, ports=objects.tcp_and_udp(PORT), externalIPs=taken)
        for address in world.internet.values():
            assert outcome(world.n1, address, PORT, timeout=2) == ("third" if served else "refused")
        for _ in range(2):
            for connection, answer in zip(connections, before, strict=True):
                assert connection.ask()[:3] == answer


def take_node_port(world):
    ports = [{**port, "nodePort": NODE_PORT} for port in objects.tcp_and_udp(SERVICE_PORT)]
    world.service(world.remote, ports=ports)


def forwarding_to_n2(world, family, port):
    """Other software's NAT on n1, as Docker has for a published port."""
    target = f"ip to {world.n2.address(4)}" if family == 4 else f"ip6 to [{world.n2.address(6)}]"
    return nft_table(
        world.n1,
        f"""chain in {{ type nat hook prerouting priority -100; udp dport {NODE_PORT} dnat {target}:{port}; }}
        chain out {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}""",
    )


@pytest.mark.long
def test_the_udp_client_of_a_port_that_other_software_forwarded_moves_to_the_service(world, family):
    world.settle()
    with Connection(world.outside, world.n1.address(family), NODE_PORT, "udp") as flow:
        with EchoServer(world.n2, PORT + 7), forwarding_to_n2(world, family, PORT + 7):
            assert flow.ask().server == "n2"
        take_node_port(world)
        assert eventually(flow.ask).server == "remote"


@pytest.mark.long
def test_the_nodes_udp_socket_on_a_node_port_keeps_its_replies_however_late(world, family):
    take_node_port(world)
    with (
        world.outside.socket(family, socket.SOCK_DGRAM) as server,
        Connection(world.n1, world.outside.address(family), PORT + 7, "udp", NODE_PORT) as flow,
    ):
        server.settimeout(2)
        server.bind(("", PORT + 7))
        flow.socket.send(b"request")
        _, client = server.recvfrom(100)
        for _ in range(5):  # each begins an epoch
            world.settle()
        server.sendto(b"late answer", client)
        assert flow.socket.recv(100) == b"late answer"
