"""Living beside the pods that a previous CNI made."""

import errno
import socket
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path

from dataplane.addresses import Address, parse_address
from dataplane.kernel import netns, rtnl_read, sysctl
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.rtnl_write import Writer
from dataplane.node.removal import delete_proxy_neighbour
from dataplane.node.veth import Veth

# host-local's own folder, and the one that kindnet gives it.
HOST_LOCAL_DIRS = (Path("/var/lib/cni/networks"), Path("/run/cni-ipam-state"))
NETNS_DIR = Path("/run/netns")


class PreviousPods:
    """Finds the addresses that a previous CNI's pods hold, and lets those pods reach ours.

    It goes by what is live in the kernel, so an address is free again once its holder goes.
    """

    def __init__(self) -> None:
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
        """Whether another CNI's pod or the node itself has this address. Call `scan` first."""
        if str(address) in self._held:
            return True
        # One lookup, since a dump of the routes would grow with the cluster.
        if not (match := rtnl_read.matching_route(address)):
            return False
        prefix_length, route = match
        return route.is_local or prefix_length == address.max_prefixlen

    def announce(self, veth: Veth) -> None:
        """Answer ARP and NDP for our pod on a previous CNI's bridge, whose pods take the CIDR for on-link.

        Call it after `scan`, and before the pod's own routes exist, since they hide the bridge's.
        """
        if not self._has_bridge:
            return
        for address, bridge in self._bridges(veth):
            if address.version == 6:
                sysctl.override(f"ipv6/conf/{socket.if_indextoname(bridge)}/proxy_ndp", "1")
            with explained(f"answer for {address} on the previous CNI's bridge"), closing(Writer()) as writer:
                writer.put_proxy_neighbour(bridge, address)

    def withdraw(self, veth: Veth) -> None:
        """Undo `announce`, once the veth is gone."""
        for address, bridge in self._bridges(veth):
            delete_proxy_neighbour(bridge, address)

    def _bridges(self, veth: Veth) -> Iterator[tuple[Address, int]]:
        """Each of the pod's addresses that lies in a bridge's subnet, with the index of that bridge."""
        for address in veth.link.addresses:
            if not (match := rtnl_read.matching_route(address)):
                continue
            prefix_length, route = match
            if prefix_length and route.ifindex and not route.via:
                with explained("read a link of the node"):
                    link = rtnl_read.link_at(route.ifindex)
                if link.kind == "bridge":
                    yield address, link.ifindex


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
        with suppress(ValueError):  # host-local's lock file and last_reserved_ip
            addresses.add(str(parse_address(file.name)))
    return addresses


def _in_named_namespaces() -> set[str]:
    addresses = set()
    for path in filter(Path.is_file, NETNS_DIR.glob("*")):
        with suppress(OSError), netns.entered(path):  # it may be half made, or half removed
            addresses |= _addresses_in(None)
    return addresses
