"""A node that waits for its cloud controller, which in turn waits for the `kubernetes` Service."""

import pytest

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.traffic import EchoServer, ask, eventually
from tests.harness.agents import PATIENCE, problem
from tests.harness.world import PORT

pytestmark = pytest.mark.long

CLUSTER_IPS = {4: "10.96.0.1", 6: "fd00:10:96::1"}


def test_the_api_service_works_without_an_address_a_pod_cidr_or_forwarding(backend, family):
    with Lab(nodes=1, agents=False) as lab, EchoServer(lab.outside, PORT), EchoServer(lab.nodes[0], PORT):
        (node,) = lab.nodes
        port = {"name": "https", "protocol": "TCP"}
        lab.apply(
            objects.node(node.name, [], []),
            objects.service("kubernetes", [CLUSTER_IPS[family]], [{**port, "port": 443}]),
        )
        assert node.run("sysctl", "-n", "net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding") == "0\n0\n"
        node.start_agent(f"--backend={backend}", wait=False)
        problem(node, "has no pod CIDR")
        for server in (lab.outside, node):
            endpoints = [server.address(family)]
            lab.apply(objects.endpoint_slice("kubernetes", family, endpoints, [{**port, "port": PORT}]))
            eventually(
                lambda name=server.name: ask(node, CLUSTER_IPS[family], 443, timeout=1).server == name,
                PATIENCE,
            )
