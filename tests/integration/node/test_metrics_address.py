"""Metrics on a Node whose address comes late, or changes."""

from contextlib import closing
from http.client import HTTPConnection

import pytest

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.traffic import eventually
from tests.harness.agents import problem, status

pytestmark = pytest.mark.long

PORT = 19249


def is_served(host, address):
    try:
        with host.entered(), closing(HTTPConnection(address, PORT, timeout=10)) as connection:
            connection.request("GET", "/metrics")
            return b"dataplane_ready" in connection.getresponse().read()
    except ConnectionRefusedError:
        return False


@pytest.fixture
def lab(in_sandbox):
    with Lab(nodes=1, agent_args=["--backend=netlink", "--metrics-on-node-address"], agents=False) as made:
        yield made


def test_metrics_follow_the_nodes_first_address_and_are_on_no_other(lab):
    (node,) = lab.nodes
    ipv4, ipv6 = node.address(4), node.address(6)

    def register(*addresses):
        lab.apply(objects.node(node.name, addresses, [node.pod_cidr(4), node.pod_cidr(6)]))

    def served():
        return [address for address in (ipv4, ipv6) if is_served(lab.outside, address)]

    register()
    node.start_agent(f"--metrics-bind-address=[]:{PORT}", wait=False)
    status(node)
    assert is_served(node, "127.0.0.1") and served() == []
    register(ipv4, ipv6)
    eventually(lambda: served() == [ipv4], 60)
    register(ipv6, ipv4)
    eventually(lambda: served() == [ipv6], 60)
    register("192.0.2.9")
    problem(node, f"cannot serve metrics on 192.0.2.9:{PORT}")
    assert served() == []
