import pytest

from tests.harness.dns import ZONE, corefile_blocking
from tests.harness.lab import binaries
from tests.harness.lab.coredns import coredns, publish_as_cluster_dns
from tests.harness.prerequisites import require
from tests.harness.world import World


@pytest.fixture(scope="session")
def world(in_sandbox):
    """CoreDNS runs in `third`. n1 and n3 have the cache, and n2 runs the fallback."""
    require(binaries.find("coredns"), "CoreDNS")
    with World(["ebpf", "netlink", "ebpf"], "--dns-max-ttl=25s") as world:
        publish_as_cluster_dns(world.lab, world.third)
        world.settle()
        corefile = corefile_blocking(world.neighbour)
        with coredns(world.lab, world.third, corefile, {"zone": ZONE}) as world.coredns:
            yield world
