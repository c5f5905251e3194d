"""Living beside the pods that a previous CNI made."""

import errno
import socket
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute
from pyroute2.netlink.rtnl.ndmsg import NTF_PROXY

from dataplane.addresses import Address, parse_address
from dataplane.kernel import netns, rtnl_read, sysctl
from dataplane.kernel.nlmsg import explained
from dataplane.node.veth import Veth

# host-local's own folder, and the one that kindnet gives it.
HOST_LOCAL_DIRS = (Path("/var/lib/cni/networks"), Path("/run/cni-ipam-state"))
NETNS_DIR = Path("/run/netns")

_RTM_F_FIB_MATCH = 0x2000
_RTN_LOCAL = 2


class PreviousPods:
    """Judges by what is live in the kernel, so an address comes back when its holder goes."""

    def __init__(self, node: IPRoute) -> None:
        self._node = node
        self._links: frozenset[int] | None = None
        self._held: set[str] = set()
        self._has_bridge = False

    def expire(self) -> None:
        """Have the next `scan` look again, even if no link came or went."""
        self._links = None

    def scan(self, our_links: Collection[str]) -> None:
        """Find the addresses in other namespaces. A burst of ADDs shares one search."""
        links = frozenset(index for index, name in socket.if_nameindex() if name not in our_links)
        if links == self._links:
            return
        others = [link for index, link in rtnl_read.links().items() if index in links]
        held = {address for peer in {link.peer_netns for link in others} for address in _addresses_in(peer)}
        # Pods on macvlan or ipvlan have no link on the node. Only host-local's files hint at them.
        if unexplained := _host_local_addresses() - held:
            held |= unexplained.intersection(_in_named_namespaces())
        self._links, self._held = links, held
        self._has_bridge = any(link.kind == "bridge" for link in others)

    def holds(self, address: Address) -> bool:
        if str(address) in self._held:
            return True
        route = self._route_to(address)
        return route is not None and (
            route["type"] == _RTN_LOCAL or route["dst_len"] == address.max_prefixlen
        )

    def announce(self, veth: Veth) -> None:
        """Pods on a bridge take the whole CIDR for their link, so the node must answer for our pod there.

        Call it after `scan`, and before the pod's own routes exist, since they hide the bridge's.
        """
        if not self._has_bridge:
            return
        for address, bridge in self._bridges(veth):
            if address.version == 6:
                sysctl.override(f"ipv6/conf/{socket.if_indextoname(bridge)}/proxy_ndp", "1")
            with explained(f"answer for {address} on the previous CNI's bridge"):
                self._node.neigh("replace", ifindex=bridge, dst=str(address), flags=NTF_PROXY)

    def withdraw(self, veth: Veth) -> None:
        """Undo `announce`, once the veth is gone."""
        for address, bridge in self._bridges(veth):
            with explained(f"stop answering for {address}", tolerate=(errno.ENOENT, errno.ENODEV)):
                self._node.neigh("del", ifindex=bridge, dst=str(address), flags=NTF_PROXY)

    def _bridges(self, veth: Veth) -> Iterator[tuple[Address, int]]:
        for address in veth.port.addresses:
            route = self._route_to(address)
            if route is None or not route["dst_len"] or route.get("gateway") or not route.get("oif"):
                continue
            with explained("read a link of the node"):
                link = self._node.link("get", index=route.get("oif"))[0]
            if link.get(("linkinfo", "kind")) == "bridge":
                yield address, link["index"]

    def _route_to(self, address: Address) -> Any:
        """The table entry that matches, or None. One lookup, where a dump would grow with the cluster."""
        no_route = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EINVAL, errno.EACCES)
        with explained(f"look up the route to {address}", tolerate=no_route):
            return self._node.route("get", dst=str(address), flags=_RTM_F_FIB_MATCH)[0]
        return None


def _addresses_in(netns_id: int | None) -> set[str]:
    try:
        return {address for _, address in rtnl_read.addresses(netns_id)}
    except OSError as error:
        if error.errno != errno.EINVAL:  # which says that the namespace has just gone
            raise
        return set()


def _host_local_addresses() -> set[str]:
    addresses = set()
    for file in (file for folder in HOST_LOCAL_DIRS for file in folder.glob("*/*")):
        with suppress(ValueError):  # its lock and its cursor
            addresses.add(str(parse_address(file.name)))
    return addresses


def _in_named_namespaces() -> set[str]:
    addresses = set()
    for path in filter(Path.is_file, NETNS_DIR.glob("*")):
        with suppress(OSError), netns.entered(path):  # it may be half made, or half removed
            addresses |= _addresses_in(None)
    return addresses
