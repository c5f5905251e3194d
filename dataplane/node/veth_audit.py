"""Comparing the node's ends of the pods' veths with what they should be."""

from collections.abc import Iterator
from functools import cached_property

from dataplane.kernel import rtnl_dump, shaping, sysctl
from dataplane.kernel.iproute import MAIN_TABLE
from dataplane.kernel.tags import ROUTE_PROTOCOL, TUNNEL_NAME
from dataplane.node.veth import Veth, host_sysctls, index_of


class HostEnds:
    """The node's links, addresses, routes and neighbours at one moment: four dumps for all pods."""

    def __init__(self) -> None:
        self._links = rtnl_dump.links()
        self._addresses = rtnl_dump.addresses()
        self._routes = rtnl_dump.host_routes(MAIN_TABLE, ROUTE_PROTOCOL)
        tunnel = index_of(TUNNEL_NAME)  # it has neighbours for every peer
        self._neighbours = rtnl_dump.permanent_neighbours(lambda index: index != tunnel)

    @cached_property
    def _rates(self) -> dict[int, int]:
        """Read only where a pod is shaped."""
        return {index: limit.bytes_per_second for index, limit in shaping.read_limits().items()}

    def alias_of(self, veth: Veth) -> str | None:
        link = self._links.get(veth.ifindex)
        return link.alias if link else None

    def find_fault(self, veth: Veth) -> str | None:
        return next(self._faults(veth), None)

    def _faults(self, veth: Veth) -> Iterator[str]:
        link = self._links.get(veth.ifindex)
        if link is None:
            yield f"{veth.name} is gone"
            return
        if not link.is_up:
            yield f"{veth.name} is down"
        if (link.mac, link.mtu) != (veth.host_mac, veth.mtu):
            yield f"{veth.name} has another MAC or MTU"
        if veth.ingress and self._rates.get(veth.ifindex) != veth.ingress.bytes_per_second:
            yield f"{veth.name} has lost its bandwidth limit"
        for lease in veth.leases:
            if (veth.ifindex, lease.gateway) not in self._addresses:
                yield f"{veth.name} lacks the address {lease.gateway}"
            if (veth.ifindex, lease.address, lease.gateway) not in self._routes:
                yield f"the route to {lease.address} is missing"
            if (veth.ifindex, lease.address, veth.pod_mac) not in self._neighbours:
                yield f"the neighbour entry of {lease.address} is missing"
        for name, value in host_sysctls(veth).items():
            if sysctl.read(name) != value:
                yield f"net/{name} is not {value}"
