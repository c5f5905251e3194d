"""What MetalLB and kube-vip do to a node in layer 2 mode. Neither program is run."""

from contextlib import contextmanager

import pytest

from control.lab.traffic import ask, eventually
from tests.harness.agents import status
from tests.harness.world import PORT, SERVICE_PORT, World

pytestmark = pytest.mark.long

ADDRESSES = {4: "192.168.77.200", 6: "fd00:77::200"}  # on the nodes' own subnet


@pytest.fixture(scope="module")
def running_world(in_sandbox):
    with World(("ebpf", "netlink")) as world:
        yield world


def hosts_of(world, node):
    return [world.outside, *(each for each in world.nodes if each is not node)]


@contextmanager
def answered_for(world, node, address):
    """As by MetalLB's speaker: neighbours learn the node's MAC, and the address is on no link."""
    mac = node.run("ip", "-brief", "link", "show", "eth0").split()[2]
    for host in hosts_of(world, node):
        link = host.run("ip", "route", "get", address).partition(" dev ")[2].split()[0]
        host.ip([f"neighbour replace {address} lladdr {mac} dev {link} nud reachable"])
    yield


@contextmanager
def held(world, node, address):
    """As by kube-vip, which also announces the move. The kernel's own ARP and NDP find it here."""
    node.ip([f"address add {address} dev eth0 {'nodad preferred_lft 0' if ':' in address else ''}"])
    for host in hosts_of(world, node):
        host.ip([f"neighbour flush to {address}"])
    yield
    node.ip([f"address del {address}/{128 if ':' in address else 32} dev eth0"])


def balanced_service(world, address, **spec):
    service = world.service(world.neighbour, **spec)
    service.manifest["status"] = {"loadBalancer": {"ingress": [{"ip": address}]}}
    world.edit(service)
    return service


@pytest.mark.parametrize("policy", ["Cluster", "Local"])
@pytest.mark.parametrize("announced", [answered_for, held])
def test_a_load_balancers_address_moves_between_nodes(world, family, announced, policy):
    address, pods = ADDRESSES[family], {world.n1: world.client, world.n2: world.remote}
    service = balanced_service(world, address, externalTrafficPolicy=policy)
    for node, other in (world.nodes, world.nodes[::-1]):
        backend = pods[node if policy == "Local" else other]
        world.set_endpoints(service, backend)
        with announced(world, node, address):
            for protocol in ("tcp", "udp"):
                answer = eventually(
                    lambda protocol=protocol: ask(world.outside, address, SERVICE_PORT, protocol)
                )
                assert answer.server == backend.name
                assert (answer.source == world.outside.address(family)) == (policy == "Local")
            for client in (other, *pods.values()):
                assert (
                    eventually(lambda client=client: ask(client, address, SERVICE_PORT)).server
                    == backend.name
                )
            assert status(node)["problems"] == []


@pytest.mark.parametrize("announced", [answered_for, held])
@pytest.mark.parametrize("backend", ["ebpf", "netlink"])
def test_the_announcing_node_reaches_the_address_itself(world, family, backend, announced):
    node, address = world.nodes[world.backends.index(backend)], ADDRESSES[family]
    balanced_service(world, address)
    node.ip([f"neighbour flush to {address}"])
    with announced(world, node, address):
        assert eventually(lambda: ask(node, address, SERVICE_PORT), timeout=3).server == "neighbour"


@pytest.mark.parametrize("backend", ["ebpf", "netlink"])
def test_a_neighbour_whose_address_a_service_has_keeps_its_other_ports(world, family, protocol, backend):
    node, address = world.nodes[world.backends.index(backend)], world.outside.address(family)

    def routing():
        return [
            node.run("ip", f"-{family}", *what.split())
            for what in ("rule", "route show table all", "neighbour show nud permanent")
        ]

    world.settle()
    before = routing()
    balanced_service(world, address)
    assert ask(node, address, SERVICE_PORT, protocol).server == "neighbour"
    assert ask(node, address, PORT, protocol)[:2] == ("outside", node.address(family))
    assert (
        ask(world.outside, node.address(family), PORT, protocol, source_port=SERVICE_PORT).server == node.name
    )
    world.withdraw_services()
    eventually(lambda: routing() == before)


def test_the_control_planes_address_moves_and_is_nobodys_source(world, family):
    address = ADDRESSES[family]
    for node, pod in ((world.n1, world.client), (world.n2, world.remote)):
        with held(world, node, address):
            for client in (world.outside, *world.nodes, world.client, world.remote):
                eventually(lambda client=client, node=node: ask(client, address, PORT).server == node.name)
            assert ask(pod, world.internet[family], PORT).source == node.address(family)
