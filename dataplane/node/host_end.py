"""The node's end of a pod's veth: making it, configuring it and checking it."""

import errno
import socket
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path

import msgspec
from pyroute2 import IPRoute

from dataplane.addresses import parse_address
from dataplane.errors import DataplaneError
from dataplane.kernel import rtnl_read, shaping, sysctl
from dataplane.kernel.links import index_of
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.rtnl_read import MAIN_TABLE, GsoLimits
from dataplane.kernel.rtnl_write import PairEnd, Writer
from dataplane.kernel.shaping import put_limit
from dataplane.kernel.tags import ROUTE_PROTOCOL, TUNNEL_NAME
from dataplane.node.veth import GONE, IPV6_SETTINGS, NOT_THERE, Lease, Veth, delete_address


class HostEnds:
    """A snapshot of the node's ends of all veths, to check pods against. It takes four dumps in all."""

    def __init__(self) -> None:
        self._links = rtnl_read.links()
        self._addresses = rtnl_read.addresses()
        self._routes = rtnl_read.host_routes(MAIN_TABLE, ROUTE_PROTOCOL)
        tunnel = index_of(TUNNEL_NAME)  # it has neighbours for every peer
        self._neighbours = rtnl_read.permanent_neighbours(lambda index: index != tunnel)

    @cached_property
    def _rates(self) -> dict[int, int]:
        """Each link's rate limit in bytes a second. It is read only if some pod has a limit."""
        return {index: limit.bytes_per_second for index, limit in shaping.read_limits().items()}

    def alias_of(self, veth: Veth) -> str | None:
        link = self._links.get(veth.ifindex)
        return link.alias if link else None

    def find_fault(self, veth: Veth) -> str | None:
        """Describe the first way in which the node's end differs from `veth`, if it does."""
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


class UnsupportedLinkError(DataplaneError):
    """The kernel cannot make this kind of link for a pod."""


def create(veth: Veth, kind: str) -> Veth:
    """Make a `veth` or `netkit` pair with both ends down, so that nothing passes yet. Adds its index."""
    ends = PairEnd(veth.name, veth.host_mac, veth.mtu), PairEnd(veth.interface, veth.pod_mac, veth.mtu)
    with (
        Path(veth.netns.path).open("rb") as namespace,
        closing(Writer()) as writer,
        explained(f"create the {kind} {veth.name}", tolerate=(errno.EOPNOTSUPP,)),
    ):
        writer.add_pair(kind, *ends, namespace.fileno())
        return msgspec.structs.replace(veth, ifindex=socket.if_nametoindex(veth.name))
    raise UnsupportedLinkError(f"this kernel cannot make a {kind} pair with Ethernet addresses")


def set_gso_limits(veth: Veth, limits: GsoLimits) -> None:
    with explained(f"set the GSO limits of {veth.name}"), closing(Writer()) as writer:
        writer.set_gso_limits(veth.ifindex, limits)


def configure_host_end(iproute: IPRoute, veth: Veth) -> None:
    """Bring the node's end up with all that belongs to it. Repeating it repairs."""
    index = veth.ifindex
    with explained(f"configure {veth.name}"), closing(Writer()) as writer:
        if veth.ingress:
            put_limit(writer, index, veth.ingress, veth.mtu)
        iproute.link("set", index=index, state="up", mtu=veth.mtu, address=veth.host_mac)
        for name, value in host_sysctls(veth).items():  # after the MTU: too small a one removes them
            sysctl.ensure(name, value)
        for lease in veth.leases:
            pod, gateway = parse_address(lease.address), parse_address(lease.gateway)
            writer.put_address(index, gateway, deprecated=lease.version == 6)
            writer.put_neighbour(index, pod, veth.pod_mac)
            writer.put_pod_route(index, pod, gateway)


def withdraw_leases(veth: Veth, leases: Iterable[Lease]) -> None:
    """Take from the node's end what it has for leases that `veth` no longer holds."""
    with closing(Writer()) as writer:
        for lease in leases:
            for remove in (writer.delete_pod_route, writer.delete_neighbour):
                with explained(f"take {lease.address} from {veth.name}", tolerate=NOT_THERE):
                    remove(veth.ifindex, parse_address(lease.address))
            if all(lease.gateway != kept.gateway for kept in veth.leases):
                delete_address(writer, veth.ifindex, lease.gateway)


def set_alias(iproute: IPRoute, veth: Veth, alias: str) -> None:
    with explained(f"set the alias of {veth.name}"):
        iproute.link("set", index=veth.ifindex, ifalias=alias)


def delete(iproute: IPRoute, veth: Veth) -> None:
    """Remove both ends, and with them their addresses, routes and neighbours."""
    with explained(f"delete {veth.name}", tolerate=GONE):
        iproute.link("del", ifname=veth.name)


def host_sysctls(veth: Veth) -> dict[str, str]:
    """The sysctls that the node's end needs, with their values."""
    conf = f"ipv6/conf/{veth.name}"
    if veth.has_ipv6:
        return {f"{conf}/accept_ra": "0", f"{conf}/accept_dad": "0", f"{conf}/disable_ipv6": "0"}
    # Otherwise the pod could reach the node by link-local addresses. The folder is missing where the
    # kernel has no IPv6, or the MTU is too small for it.
    if not (IPV6_SETTINGS / "conf" / veth.name).exists():
        return {}
    return {f"{conf}/accept_ra": "0", f"{conf}/disable_ipv6": "1"}
