"""The cluster's pod range, in which Nodes that are not known yet may have pods. No I/O.

No object of the API holds that range, so unless --cluster-cidr gives it, it is guessed from the pod CIDRs.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable
from typing import Any, cast

from dataplane.addresses import Address, Network
from dataplane.state import Peer

_IPV4_PREFIX = 16  # that of most installers' default range
_IPV6_NODE_BITS = 16  # the most that kube-controller-manager allows between a cluster's range and a node's


def find_pod_ranges(
    nodes: Collection[Peer], given: Iterable[Network], hosts: Iterable[Address], subnets: Collection[Network]
) -> list[Network]:
    """The `given` ranges, and for a family without one, the guessed ones around the nodes' pod CIDRs.

    Traffic between machines must never depend on a key. So no range holds a node's address or one of the
    `hosts`, and a guess keeps clear of this node's `subnets` too.
    """
    machines = [*hosts, *(address for node in nodes for address in node.addresses)]
    taken = {v: sorted(int(address) for address in machines if address.version == v) for v in (4, 6)}

    def holds_a_machine(network: Network) -> bool:
        numbers = taken[network.version]
        position = bisect_left(numbers, int(network.network_address))
        return position < len(numbers) and numbers[position] <= int(network.broadcast_address)

    def is_free(network: Network) -> bool:
        overlaps = any(covers(network, subnet) or covers(subnet, network) for subnet in subnets)
        return not overlaps and not holds_a_machine(network)

    ranges = [network for network in given if not holds_a_machine(network)]
    known_versions = {network.version for network in ranges}
    for cidr in (cidr for node in nodes for cidr in node.pod_cidrs if cidr.version not in known_versions):
        if not is_within(cidr, ranges):
            widest = _IPV4_PREFIX if cidr.version == 4 else max(cidr.prefixlen - _IPV6_NODE_BITS, 1)
            guesses = (cidr.supernet(new_prefix=length) for length in range(widest, cidr.prefixlen))
            ranges += filter(None, [next(filter(is_free, guesses), None)])
    return sorted(ranges, key=lambda network: (network.version, int(network.network_address)))


def covers(outer: Network, inner: Network) -> bool:
    return inner.network_address in outer and inner.prefixlen >= outer.prefixlen


def is_within(network: Network, ranges: Iterable[Network]) -> bool:
    return any(covers(each, network) for each in ranges)


def without(network: Network, holes: Iterable[Network]) -> list[Network]:
    """The networks that make up `network`, less the one of `holes` that is of its family."""
    for hole in holes:
        if covers(hole, network):
            return []
        if covers(network, hole):
            return list(cast(Any, network).address_exclude(hole))
    return [network]
