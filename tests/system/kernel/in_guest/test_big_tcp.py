"""BIG TCP on a kernel that gives large IPv6 packets a jumbo option."""

from tests.harness.big_tcp import USUAL, big_uplink, largest_packet_sent
from tests.harness.vm.values import PATIENCE


def set_ipv6_mtu(pods, mtu):
    for pod in pods:
        pod.ip([f"route change default via {pod.node.pod_cidr(6).partition('/')[0]}1 mtu {mtu}"])


def test_large_packets_leave_the_node(here, there):
    with big_uplink(here.node, [here.client], PATIENCE):
        for address in there.cluster_ips.values():
            assert largest_packet_sent(here.client, address, 80, PATIENCE) > USUAL.ipv6


def test_the_programs_do_not_count_the_option_against_the_mtu(sites):
    here, there = sites
    set_ipv6_mtu([here.client, there.server], 1500)
    try:
        with big_uplink(here.node, [here.client], PATIENCE):
            assert largest_packet_sent(here.client, there.cluster_ips[6], 80, PATIENCE) > USUAL.ipv6
    finally:
        set_ipv6_mtu([here.client, there.server], 1450)
