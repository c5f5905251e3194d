"""Which source address the node's own traffic has on a link, by destination.

Masquerade follows that. Neither netfilter's own nor BPF before Linux 6.7 heeds a route's `src`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Sequence
from ipaddress import IPv6Network, ip_network
from itertools import combinations

from dataplane.addresses import Address, Network
from dataplane.kernel.rtnl_read import RouteEntry

_UNIQUE_LOCAL = IPv6Network("fc00::/7")


def route_sources(
    usual: Address,
    addresses: Sequence[Address],
    routes: Collection[RouteEntry],
    rule_destinations: Collection[Network],
    ask_kernel: Callable[[Address], Address | None],
) -> list[tuple[Network, Address]]:
    """List the destinations whose source address is not `usual`, for one link and family.

    The longest match counts. The kernel gives each answer, through `ask_kernel`. The routes and the rules'
    destinations only say where its answer may change.
    """
    if list(addresses) == [usual] and all(route.source in (None, usual) for route in routes):
        return []
    regions = {*rule_destinations, *_ipv6_regions(addresses)}
    next_hops: defaultdict[Network, set[Hashable]] = defaultdict(
        set, {region: {region} for region in regions}
    )
    for route in routes:
        next_hops[route.destination].add(
            (route.table, route.via, route.source, not route.destination.prefixlen)
        )
    lengths = sorted({network.prefixlen for network in next_hops}, reverse=True)
    found: dict[Network, Address] = {}
    answers: dict[Hashable, Address] = {}  # a routing daemon's thousands of routes share a few next hops
    for network in sorted(next_hops, key=lambda network: network.prefixlen):
        kind = frozenset(next_hops[network]), *(network.network_address in region for region in regions)
        own = (
            each
            for each in _samples(network, next_hops)
            if _longest_match(next_hops, lengths, each) == network
        )
        if source := answers.get(kind) or next(filter(None, map(ask_kernel, own)), None):
            answers[kind] = source
            shorter = [length for length in lengths if length < network.prefixlen]
            wider = _longest_match(found, shorter, network.network_address) if found else None
            if source != (found[wider] if wider else usual):
                found[network] = source
    return list(found.items())


def _ipv6_regions(addresses: Sequence[Address]) -> Iterator[Network]:
    """The networks at whose edges IPv6 may choose another source, even within one route.

    It chooses by the destination's kind and by the longest common prefix.
    """
    for pair in combinations((address for address in addresses if address.version == 6), 2):
        first_difference = 129 - (int(pair[0]) ^ int(pair[1])).bit_length()
        yield _UNIQUE_LOCAL
        yield from (IPv6Network((int(address), first_difference), strict=False) for address in pair)


def _samples(network: Network, others: Iterable[Network]) -> Iterator[Address]:
    """Addresses in `network` to ask the kernel about, at first away from its ends, which are special.

    If `others` leave a gap in it, one of these is in a gap.
    """
    size = network.num_addresses
    yield from (network[size * sixteenths // 16 + (size > 16)] for sixteenths in (3, 9, 5, 11))
    yield from (other[-1] + 1 for other in others if other[-1] in network and other[-1] != network[-1])
    yield network[0]


def _longest_match(networks: Container[Network], lengths: list[int], address: Address) -> Network | None:
    """The most specific of `networks` that holds `address`. `lengths` are theirs, the longest first."""
    holding = (ip_network((address, length), strict=False) for length in lengths)
    return next((network for network in holding if network in networks), None)
