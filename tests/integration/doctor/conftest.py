import pytest

from control.lab import objects
from tests.harness.agents import is_running, wait_until_healthy
from tests.harness.world import World


@pytest.fixture(scope="package")
def running_world(in_sandbox):
    """n1 (eBPF) and n2 (netlink) reach each other directly, and n3, behind a router, through the tunnel."""
    with World(("ebpf", "netlink", "netlink"), "--max-frontends=64", far_nodes=[3]) as world:
        world.web = world.service(
            world.client,
            world.remote,
            ports=[*objects.tcp_and_udp(80), {"name": "sctp", "protocol": "SCTP", "port": 80}],
            target_ports=[8080, {"name": "sctp", "protocol": "SCTP", "port": 8080}],
            sessionAffinity="ClientIP",
            externalTrafficPolicy="Local",
            loadBalancerSourceRanges=["10.0.0.0/9", "10.128.0.0/9", "10.1.0.0/16", "fd00::/8"],
        )
        yield world


@pytest.fixture
def world(running_world):
    """Shared, so a test removes the faults that it plants. Stopped agents are started afterwards."""
    yield running_world
    for node in running_world.nodes:
        if not is_running(node):
            node.start_agent()
        wait_until_healthy(node)


@pytest.fixture(params=["ebpf", "netlink"])
def node(request, world):
    return world.nodes[world.backends.index(request.param)]


@pytest.fixture
def publish(world):
    """Applies manifests for the length of a test, and waits until the agents know."""
    published = []

    def apply(*manifests):
        published.extend(manifests)
        world.lab.apply(*manifests)
        world.settle()

    yield apply
    world.lab.delete(*published)
    world.settle()
