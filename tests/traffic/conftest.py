"""The traffic suite knows a cluster only by its packets and by dpctl, so every backend runs all of it."""

from contextlib import contextmanager

import pytest

from tests.traffic.world import World

BACKENDS = ("ebpf", "netlink")

# The backend of each node, then the agents' flags.
CLUSTERS = {
    "ebpf": (("ebpf",) * 3,),
    "netlink": (("netlink",) * 3,),
    # Most tests look at n1, and its peers show that both backends speak one wire format.
    "vxlan-from-ebpf": (("ebpf", "netlink", "ebpf"), "--routing=vxlan"),
    "vxlan-from-netlink": (("netlink", "ebpf", "netlink"), "--routing=vxlan"),
}

# A kernel sends each client one ICMP error a second, so a test's refusals would depend on the test before.
UNLIMITED_ICMP = {"ipv4/icmp_ratelimit": "0", "ipv6/icmp/ratelimit": "0"}


@contextmanager
def shared_world(*arguments, **options):
    """For a `running_world`, which the fixture `world` then lends to each test."""
    with World(*arguments, **options) as world:
        for host in (*world.nodes, world.outside, *world.lab.pods):
            host.set_sysctls(UNLIMITED_ICMP)
        yield world


@pytest.fixture(scope="session", params=CLUSTERS)
def running_world(request, in_sandbox):
    with shared_world(*CLUSTERS[request.param]) as world:
        world.tunnelled = "--routing=vxlan" in CLUSTERS[request.param]
        yield world


@pytest.fixture
def world(running_world):
    """Shared by many tests, so leave its nodes as they were. Services are removed afterwards."""
    yield running_world
    running_world.withdraw_services()


@pytest.fixture(params=BACKENDS)
def backend(request, in_sandbox):
    """For tests that need a cluster of their own."""
    return request.param
