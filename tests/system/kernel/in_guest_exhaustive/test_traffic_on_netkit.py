"""The whole traffic suite, with `--pod-link netkit`."""

import pytest

from tests.harness.suites import cluster_ip, collect, external, host_ports, nat, pods
from tests.harness.vm.guest import SlowWorld
from tests.harness.world import shared_world

# Most tests look at n1. Only the eBPF backend treats netkit differently from a veth.
BACKENDS = ("ebpf", "ebpf", "netlink")


@pytest.fixture(scope="module")
def running_world(in_sandbox):
    with shared_world(BACKENDS, "--pod-link=netkit", world_type=SlowWorld) as world:
        world.tunnelled = False
        yield world


TestPods = collect(pods)
TestClusterIp = collect(cluster_ip)
TestExternal = collect(external)
TestHostPorts = collect(host_ports, lambda test: test is not host_ports.test_host_ports_outlive_the_agent)
TestNat = collect(nat)
