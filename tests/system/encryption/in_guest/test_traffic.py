"""The traffic suite under `--encryption require`, with a wiretap on the switch."""

import pytest

from tests.harness.encryption import EncryptedWorld
from tests.harness.suites import cluster_ip, collect, external, host_ports, nat, pods
from tests.harness.wiretap import wiretap
from tests.harness.world import shared_world

# Most tests look at n1, and its peers show that both backends speak one wire format.
CLUSTERS = {"from-ebpf": ("ebpf", "netlink", "netlink"), "from-netlink": ("netlink", "ebpf", "netlink")}


@pytest.fixture(scope="module", params=CLUSTERS)
def running_world(request, in_sandbox):
    with shared_world(CLUSTERS[request.param], "--encryption=require", world_type=EncryptedWorld) as world:
        world.tunnelled, world.encrypted = False, True
        yield world


@pytest.fixture(autouse=True)
def nothing_in_the_clear(running_world):
    with wiretap(running_world.lab) as clear:
        yield
    assert clear == []


TestPods = collect(pods)
TestClusterIp = collect(cluster_ip)
TestExternal = collect(external)
TestHostPorts = collect(host_ports, lambda test: test is not host_ports.test_host_ports_outlive_the_agent)
TestNat = collect(nat)
