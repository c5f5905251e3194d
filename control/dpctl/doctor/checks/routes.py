"""Checks for others' routes that take traffic away from ours, whose metric is high on purpose."""

from collections.abc import Iterator

from control.dpctl.doctor.context import CheckContext
from control.dpctl.doctor.findings import Finding, shell
from dataplane.addresses import Network
from dataplane.kernel import rtnl_read
from dataplane.kernel.links import index_of, link_name
from dataplane.kernel.rtnl_read import MAIN_TABLE, RouteEntry
from dataplane.kernel.tags import ROUTE_METRIC, ROUTE_PROTOCOL, WIREGUARD_NAME
from dataplane.node.tables import read_routes

_KERNELS_OWN = 2  # RTPROT_KERNEL: the networks of addresses, which the check of overlaps looks at


def check_hidden_routes(_context: CheckContext) -> Iterator[Finding]:
    """Check the routes to peers. A local pod has a host route, which nothing can hide."""
    encrypting = index_of(WIREGUARD_NAME)  # such a route has a twin in an earlier table
    ours = {cidr for cidr, route in read_routes().items() if route.via and route.ifindex != encrypting}
    lengths = {cidr.prefixlen for cidr in ours}
    for route in rtnl_read.routes(_is_foreign):
        for cidr in ours.intersection(_holders(route.destination, lengths)):
            if route.destination != cidr or route.metric < ROUTE_METRIC:
                yield _hidden(cidr, route)


def _is_foreign(_length: int, table: int, protocol: int) -> bool:
    return table == MAIN_TABLE and protocol not in (ROUTE_PROTOCOL, _KERNELS_OWN)


def _holders(network: Network, lengths: set[int]) -> list[Network]:
    return [network.supernet(new_prefix=length) for length in lengths if length <= network.prefixlen]


def _hidden(cidr: Network, route: RouteEntry) -> Finding:
    way = ["via", str(route.via)] if route.via else []
    if len(route.links) == 1 and (link := link_name(route.links[0])):
        way += ["dev", link]
    words = [str(route.destination), *way, "metric", str(route.metric)]
    return Finding(
        f"the route {' '.join(words)} hides the agent's route to {cidr}",
        "Stop what makes it, often a previous CNI, and delete it. If it is meant, use --routing native.",
        shell("ip", f"-{cidr.version}", "route", "del", *words),
    )
