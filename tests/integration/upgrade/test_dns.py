"""The DNS cache across an upgrade from the last release, whose pods shared their answers, and back."""

import dns.rcode
import pytest

from control.lab.traffic import eventually
from tests.harness.agents import wait_until_healthy
from tests.harness.checkout import CHECKOUT
from tests.harness.dns import SECRET, ZONE, corefile_blocking, resolve, server_stopped
from tests.harness.lab import binaries
from tests.harness.lab.coredns import CLUSTER_DNS, coredns, publish_as_cluster_dns
from tests.harness.prerequisites import require
from tests.harness.releases import ReleasedWorld, running_from

pytestmark = pytest.mark.long


def test_shared_answers_end_with_the_upgrade_and_the_cache_works_after_a_rollback(in_sandbox, last_release):
    require(binaries.find("coredns"), "CoreDNS")
    with ReleasedWorld(last_release, ("ebpf", "netlink"), "--dns-max-ttl=30s") as world:

        def codes_for(pod):
            return {resolve(pod, server, SECRET, timeout=0.2).rcode() for server in CLUSTER_DNS.values()}

        def is_cached_for(pod):
            codes_for(world.client)
            with server_stopped(world):
                return codes_for(pod) == {dns.rcode.NOERROR}

        def switch_to(tree):
            world.n1.stop_agent()
            world.n1.start_agent(wrapper=running_from(tree))
            wait_until_healthy(world.n1)

        publish_as_cluster_dns(world.lab, world.remote)
        world.settle()
        corefile = corefile_blocking(world.neighbour)
        with coredns(world.lab, world.remote, corefile, {"zone": ZONE}) as world.coredns:
            eventually(lambda: is_cached_for(world.neighbour))
            switch_to(CHECKOUT)
            assert eventually(lambda: codes_for(world.neighbour)) == {dns.rcode.REFUSED}
            eventually(lambda: is_cached_for(world.client))
            assert eventually(lambda: codes_for(world.neighbour)) == {dns.rcode.REFUSED}
            switch_to(last_release)
            eventually(lambda: is_cached_for(world.client))
