"""Connections that are open when their destination becomes a Service's."""

from contextlib import ExitStack

import pytest

from control.lab import objects
from control.lab.traffic import Connection
from tests.harness.probes import outcome
from tests.harness.world import PORT


@pytest.mark.parametrize("served", [True, False], ids=["endpoints", "empty"])
def test_they_go_on(world, served):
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
            assert outcome(world.n1, address, PORT) == ("third" if served else "refused")
        for _ in range(2):
            for connection, answer in zip(connections, before, strict=True):
                assert connection.ask()[:3] == answer
