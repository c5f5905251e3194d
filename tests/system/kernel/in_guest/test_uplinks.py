"""Traffic through kinds of link that the machine's own kernel may lack."""

from contextlib import ExitStack
from ipaddress import ip_network

import pytest

from control.lab.traffic import Connection, ask, eventually
from dataplane.addresses import gateway_of
from tests.harness.vm import uplinks
from tests.harness.vm.values import PATIENCE, PORT

PAYLOADS = {"tcp": bytes(50_000), "udp": bytes(1000)}


@pytest.fixture(
    scope="module",
    autouse=True,
    params=[uplinks.bond, uplinks.vlan, uplinks.vlan_on_bond, uplinks.wireguard],
    ids=lambda kind: kind.__name__,
)
def uplink(request, lab, sites):
    with request.param(lab) as link:
        yield link


def assert_reaches(lab, client, address, port, server, sources):
    """It waits for the agents to follow the change of links. From then on nothing may be lost.

    The exception is a switch between the tunnel and the direct path, which may follow that change.
    """

    def switches():
        return sum(node.agent_log().count("now reaching") for node in lab.nodes)

    def exchange(protocol, timeout):
        answer = ask(client, address, port, protocol, PAYLOADS[protocol], timeout=timeout)
        assert (answer.server, answer.payload) == (server.name, PAYLOADS[protocol])
        assert answer.source in sources
        return answer

    before = switches()
    eventually(lambda: exchange("udp", 2), PATIENCE)
    try:
        for protocol in PAYLOADS:
            exchange(protocol, PATIENCE)
    except TimeoutError:
        if switches() == before:
            raise
        assert_reaches(lab, client, address, port, server, sources)


def sources_of(node, family):
    """A change of links may leave the nodes in the tunnel for a while, where a node has its pod gateway."""
    return [node.address(family), str(gateway_of(ip_network(node.pod_cidr(family))))]


def test_a_pod_reaches_a_pod(lab, here, there, family):
    assert_reaches(
        lab, here.client, there.server.address(family), PORT, there.server, [here.client.address(family)]
    )


def test_a_pod_reaches_a_cluster_ip(lab, here, there, family):
    assert_reaches(
        lab, here.client, there.cluster_ips[family], 80, there.server, [here.client.address(family)]
    )


def test_the_node_reaches_a_cluster_ip(lab, here, there, family):
    assert_reaches(lab, here.node, there.cluster_ips[family], 80, there.server, sources_of(here.node, family))


def test_a_node_port_leads_to_a_local_pod(lab, here, family):
    frontend = here.node.address(family)
    assert_reaches(
        lab, lab.outside, frontend, here.node_port, here.server, [frontend, lab.outside.address(family)]
    )


def test_a_node_port_leads_to_another_node(lab, here, there, family):
    frontend = here.node.address(family)
    assert_reaches(lab, lab.outside, frontend, there.node_port, there.server, sources_of(here.node, family))


def test_the_internet_sees_the_node(lab, here, family):
    assert_reaches(lab, here.client, lab.internet[family], PORT, lab.outside, [here.node.address(family)])


@pytest.mark.parametrize("uplink", [uplinks.bond], indirect=True, ids=["bond"])
def test_connections_survive_a_failover(lab, here, there):
    cables = {"eth0": here.node.name, "spare": f"{here.node.name}-spare"}

    def active():
        return here.node.run("ip", "-details", "link", "show", "bond0").split("active_slave ")[1].split()[0]

    with ExitStack() as stack:
        connections = [
            stack.enter_context(Connection(*ends, timeout=PATIENCE))
            for family in lab.families
            for ends in (
                (here.client, there.cluster_ips[family], 80),
                (here.client, lab.internet[family], PORT),
                (lab.outside, here.node.address(family), there.node_port),
            )
        ]
        before, failed = [each.ask() for each in connections], active()
        lab.topology.switch.ip([f"link set {cables[failed]} down"])
        stack.callback(lab.topology.switch.ip, [f"link set {cables[failed]} up"])
        eventually(lambda: active() != failed, PATIENCE)
        assert [each.ask() for each in connections] == before
