"""Comparing the node's ends of the pods' veths with what they should be."""

from collections.abc import Iterator

from pyroute2 import IPRoute
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT

from dataplane.node import sysctl
from dataplane.node.tags import ROUTE_PROTOCOL
from dataplane.node.veth import MAIN_TABLE, Veth, explained, host_sysctls


class HostEnds:
    """The node's links, addresses, routes and neighbours at one moment: four dumps for all pods."""

    def __init__(self, node: IPRoute) -> None:
        with explained("read the node's links, addresses, routes and neighbours"):
            self._links = {link["index"]: link for link in node.link("dump")}
            self._addresses = {(entry["index"], entry.get("address")) for entry in node.addr("dump")}
            self._routes = {
                (route.get("oif"), route.get("dst"), route.get("prefsrc"))
                for route in node.route("dump")
                if route["proto"] == ROUTE_PROTOCOL and route["table"] == MAIN_TABLE
            }
            self._neighbours = {
                (entry["ifindex"], entry.get("dst"), entry.get("lladdr"))
                for entry in node.neigh("dump")
                if entry["state"] == NUD_PERMANENT
            }

    def find_fault(self, veth: Veth) -> str | None:
        return next(self._faults(veth), None)

    def _faults(self, veth: Veth) -> Iterator[str]:
        link = self._links.get(veth.ifindex)
        if link is None:
            yield f"{veth.name} is gone"
            return
        if link["state"] != "up":
            yield f"{veth.name} is down"
        if (link.get("address"), link.get("mtu")) != (veth.host_mac, veth.mtu):
            yield f"{veth.name} has another MAC or MTU"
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
