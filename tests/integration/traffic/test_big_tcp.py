"""Pods follow the GSO limits of the links that their packets leave by."""

import pytest

from control.lab.traffic import eventually
from dataplane.kernel.rtnl_read import GsoLimits
from tests.harness.big_tcp import BIG, USUAL, big_uplink, largest_packet_sent, limits_of, set_limits
from tests.harness.world import PORT, SERVICE_PORT

pytestmark = pytest.mark.long


@pytest.mark.parametrize("running_world", ["ebpf", "netlink"], indirect=True)
def test_running_and_new_pods_send_packets_as_large_as_the_uplink_takes(world):
    service = world.service(world.remote)
    with big_uplink(world.n1, [world.client]):
        new = world.pod(world.n1)
        assert limits_of(new) == BIG
        for client in (world.client, new):
            for family, limit in ((4, BIG.ipv4), (6, BIG.ipv6)):
                assert USUAL.ipv4 < largest_packet_sent(client, service.ips[family], SERVICE_PORT) <= limit
            assert largest_packet_sent(client, world.internet[4], PORT) > USUAL.ipv4
        world.remove_pod(new)
    assert largest_packet_sent(world.client, service.ips[4], SERVICE_PORT) <= USUAL.ipv4


@pytest.mark.parametrize("running_world", ["vxlan-from-ebpf"], indirect=True)
def test_pods_exceed_neither_the_tunnel_nor_a_smaller_uplink(world):
    smaller = GsoLimits(ipv4=32_768, ipv6=BIG.ipv6)
    set_limits(world.n1, smaller)
    try:
        eventually(lambda: limits_of(world.client) == (smaller.ipv4, USUAL.ipv6))
    finally:
        set_limits(world.n1, USUAL)
    eventually(lambda: limits_of(world.client) == USUAL)
