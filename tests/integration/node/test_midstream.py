"""TCP connections that the datapath first meets midway, at an address that is a frontend."""

import socket
from contextlib import ExitStack

import pytest

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.traffic import Connection, EchoServer, ask
from tests.harness.probes import nft_table
from tests.harness.world import PORT

pytestmark = pytest.mark.long


def test_one_from_before_the_agent_goes_on_and_one_without_a_server_is_reset(backend):
    with Lab(nodes=1, agent_args=[f"--backend={backend}"], agents=False) as lab, ExitStack() as stack:
        (node,) = lab.nodes
        for host in (node, lab.outside):
            stack.enter_context(EchoServer(host, PORT))

        def connect(client, addresses):
            return [
                stack.enter_context(Connection(client, each, PORT, timeout=30)) for each in addresses.values()
            ]

        lasting = connect(node, lab.internet) + connect(lab.outside, node.addresses)
        orphans = connect(node, lab.internet)
        taken = [*lab.internet.values(), *node.addresses.values()]
        lab.apply(
            objects.service("late", ["10.96.0.5", "fd00:10:96::5"], [{"port": PORT}], externalIPs=taken)
        )
        lab.start_agents()
        for address in lab.internet.values():
            with pytest.raises(ConnectionRefusedError):
                ask(node, address, PORT)

        # A lasting connection of the other family may have the same port.
        drops = "".join(
            f"meta nfproto ipv{family} tcp sport {each.source_port} drop; "
            for family, each in zip(lab.internet, orphans, strict=True)
        )
        with nft_table(lab.outside, f"chain gone {{ type filter hook input priority 0; {drops}}}"):
            for each in orphans:
                each.socket.send(b"?")
            servers = [each.ask().server for each in lasting]
            for each in orphans:
                with pytest.raises(ConnectionResetError):
                    each.socket.recv(1, socket.MSG_PEEK)
        assert [each.ask().server for each in lasting] == servers
