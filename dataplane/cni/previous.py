"""Living beside the pods that a previous CNI made."""

import errno
import socket
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute, NetlinkError
from pyroute2.netlink import NLM_F_DUMP, NLM_F_REQUEST
from pyroute2.netlink.rtnl import RTM_GETADDR
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ndmsg import NTF_PROXY

from dataplane.addresses import Address, parse_address
from dataplane.node import netns, sysctl
from dataplane.node.veth import Veth, explained

# host-local's own folder, and the one that kindnet gives it.
HOST_LOCAL_DIRS = (Path("/var/lib/cni/networks"), Path("/run/cni-ipam-state"))
NETNS_DIR = Path("/run/netns")

_RTM_F_FIB_MATCH = 0x2000
_RTN_UNICAST, _RTN_LOCAL = 1, 2


class _AddressQuery(ifaddrmsg):  # type: ignore[misc]
    """pyroute2 takes IFA_TARGET_NETNSID for text."""

    nla_map = tuple((name, "int32" if "NETNSID" in name else kind) for name, kind in ifaddrmsg.nla_map)


class PreviousPods:
    """Judges by what is live in the kernel, so an address comes back when its holder goes."""

    def __init__(self, node: IPRoute) -> None:
        self._node = node
        self._links: frozenset[int] | None = None
        self._held: set[str] = set()

    def expire(self) -> None:
        """Have the next `survey` look again, even if no link came or went."""
        self._links = None

    def survey(self, our_links: Collection[str]) -> None:
        """Find the addresses in other namespaces. A burst of ADDs shares one search."""
        links = frozenset(index for index, name in socket.if_nameindex() if name not in our_links)
        if links == self._links:
            return
        held = self._behind_links(links)
        # Pods on macvlan or ipvlan have no link on the node. Only host-local's files hint at them.
        if unexplained := _host_local_addresses() - held:
            held |= unexplained.intersection(_in_named_namespaces())
        self._links, self._held = links, held

    def holds(self, address: Address) -> bool:
        if str(address) in self._held:
            return True
        route = self._route_to(address)
        return route is not None and (
            route["type"] == _RTN_LOCAL or route["dst_len"] == address.max_prefixlen
        )

    def announce(self, veth: Veth) -> None:
        """Pods on a bridge take the whole CIDR for their link, so the node must answer for our pod there.

        Call it before the pod's own routes exist, since they hide the bridge's.
        """
        for address, bridge in self._bridges(veth):
            if address.version == 6:
                sysctl.ensure(f"ipv6/conf/{socket.if_indextoname(bridge)}/proxy_ndp", "1")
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
            if route is None or route["type"] != _RTN_UNICAST or route.get("gateway") or not route.get("oif"):
                continue
            with explained("read a link of the node"):
                link = self._node.link("get", index=route.get("oif"))[0]
            if route["dst_len"] and link.get(("linkinfo", "kind")) == "bridge":
                yield address, link["index"]

    def _route_to(self, address: Address) -> Any:
        """The table entry that matches, or None. One lookup, where a dump would grow with the cluster."""
        no_route = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EINVAL, errno.EACCES)
        with explained(f"look up the route to {address}", tolerate=no_route):
            return self._node.route("get", dst=str(address), flags=_RTM_F_FIB_MATCH)[0]
        return None

    def _behind_links(self, links: Collection[int]) -> set[str]:
        """The addresses in each namespace that one of these links leads to."""
        namespaces = set()
        for index in links:
            with explained("read a link of the node", tolerate=(errno.ENODEV,)):
                namespaces.add(self._node.link("get", index=index)[0].get("link_netnsid"))
        held: set[str] = set()
        if not (namespaces := namespaces - {None}):
            return held
        with IPRoute(strict_check=True) as strict:  # otherwise the kernel ignores the namespace asked for
            for namespace in namespaces:
                query = _AddressQuery()
                query["header"].update(type=RTM_GETADDR, flags=NLM_F_REQUEST | NLM_F_DUMP)
                query["attrs"] = [("IFA_TARGET_NETNSID", namespace)]
                with explained("read the addresses of another CNI's pod", tolerate=(errno.EINVAL,)):
                    held.update(map(_own_address, strict.nlm_request_batch([query])))
        return held


def _own_address(entry: Any) -> str:
    return str(entry.get("local") or entry.get("address"))


def _host_local_addresses() -> set[str]:
    addresses = set()
    for file in (file for folder in HOST_LOCAL_DIRS for file in folder.glob("*/*")):
        with suppress(ValueError):  # its lock and its cursor
            addresses.add(str(parse_address(file.name)))
    return addresses


def _in_named_namespaces() -> Iterator[str]:
    for path in NETNS_DIR.glob("*"):
        if not path.is_file():
            continue
        try:
            with netns.entered(path), IPRoute() as netlink:
                entries = list(netlink.addr("dump"))
        except (OSError, NetlinkError):
            continue  # it is being made or removed
        yield from map(_own_address, entries)
