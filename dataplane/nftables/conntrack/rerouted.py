"""Ending the flows, of UDP or still unanswered, whose route has moved to a link that needs another source."""

from collections import defaultdict
from functools import cache

from dataplane.addresses import SOCKET_FAMILY
from dataplane.kernel import rtnl_dump
from dataplane.kernel.iproute import MAIN_TABLE
from dataplane.kernel.netfilter import conntrack
from dataplane.kernel.netfilter.conntrack import Flow
from dataplane.kernel.rtnl_dump import RouteEntry
from dataplane.nftables.conntrack.stale import movable_flows
from dataplane.nftables.ruleset import MASQUERADE_LABEL
from dataplane.state import LocalNode, Protocol


def end_rerouted_flows(node: LocalNode) -> None:
    holders: defaultdict[bytes, set[int]] = defaultdict(set)
    for entry in rtnl_dump.link_addresses():
        holders[entry.address.packed].add(entry.ifindex)
    for link in node.links:
        for source in link.all_sources:
            holders[source.packed].add(link.ifindex)
    links_to = cache(_Routes(rtnl_dump.routes(lambda *_: True)).links_to)
    tunnel = {node.tunnel.link.ifindex} if node.tunnel else set()
    for version in SOCKET_FAMILY:
        lenders = {link.ifindex for link in node.links if any(s.version == version for s in link.sources)}
        rerouted = (
            flow
            for protocol in (Protocol if lenders else ())
            for flow in movable_flows(version, protocol)
            if (holding := holders.get(flow.reply.destination))
            and (links := links_to(flow.reply.source))
            # What the node itself sends is masqueraded only into the tunnel.
            and links <= (lenders if _is_masqueraded(flow) else tunnel) - holding
        )
        conntrack.delete(rerouted, "address_changed")


def _is_masqueraded(flow: Flow) -> bool:
    return flow.reply.destination != flow.original.source and flow.has_label(MASQUERADE_LABEL)


class _Routes:
    """Marks and hashes may choose among routes, and a flow shows neither, so all that may apply count."""

    def __init__(self, routes: list[RouteEntry]) -> None:
        self._prefixes: defaultdict[tuple[int, int], dict[int, list[RouteEntry]]] = defaultdict(dict)
        for route in routes:
            network = route.destination
            host_bits = network.max_prefixlen - network.prefixlen
            by_prefix = self._prefixes[network.max_prefixlen // 8, host_bits]
            by_prefix.setdefault(int(network.network_address) >> host_bits, []).append(route)

    def links_to(self, address: bytes) -> set[int]:
        number = int.from_bytes(address, "big")
        matches = [
            route
            for (size, host_bits), by_prefix in self._prefixes.items()
            if size == len(address)
            for route in by_prefix.get(number >> host_bits, ())
        ]
        best = min((_rank(route) for route in matches if route.table == MAIN_TABLE), default=None)
        possible = (route for route in matches if route.table != MAIN_TABLE or _rank(route) == best)
        return {link for route in possible for link in route.links}


def _rank(route: RouteEntry) -> tuple[int, int]:
    return -route.destination.prefixlen, route.metric
