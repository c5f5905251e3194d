"""The node's links, addresses, routes and neighbours, read fast and a table at a time."""

import errno
import os
import socket
import struct
from collections.abc import Callable, Iterator
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from pathlib import Path
from typing import Any, NamedTuple

from pyroute2 import IPRoute, NetlinkError
from pyroute2.netlink import NLMSG_ERROR
from pyroute2.netlink.rtnl import (
    RTM_GETADDR,
    RTM_GETLINK,
    RTM_GETNEIGH,
    RTM_GETNSID,
    RTM_GETROUTE,
    RTM_GETRULE,
)
from pyroute2.netlink.rtnl.ndmsg import NTF_PROXY, NUD_PERMANENT

from dataplane.addresses import SOCKET_FAMILY, Address, Network, parse_address
from dataplane.errors import DataplaneError
from dataplane.kernel import nlmsg
from dataplane.kernel.nlmsg import Attributes, aligned, attributes, dump, integer, pack_attribute, text
from dataplane.kernel.tags import ROUTE_PROTOCOL

IFINFOMSG = struct.Struct("=2xHiI4x")  # hardware type, index, flags
IFADDRMSG = struct.Struct("=2xBBi")  # flags, scope, index
RTMSG = struct.Struct("=BB2xBBxB4x")  # family, prefix length, table, protocol, type
NDMSG = struct.Struct("=B3xiH2x")  # family, index, state
_NEXT_HOP = struct.Struct("=H2xi")  # length, index

IFLA_IFNAME, IFLA_IFALIAS = 3, 20
IFA_LOCAL = 2
RTA_DST, RTA_OIF, RTA_GATEWAY, RTA_PRIORITY, RTA_PREFSRC = 1, 4, 5, 6, 7
RTN_UNICAST = 1
NDA_DST, NDA_LLADDR = 1, 2
_IFLA_ADDRESS, _IFLA_MTU, _IFLA_LINKINFO, _IFLA_LINK_NETNSID, _IFLA_INFO_KIND = 1, 4, 18, 37, 1
_IFA_ADDRESS, _IFA_TARGET_NETNSID = 1, 10
_RTA_MULTIPATH, _RTA_VIA, _FRA_PROTOCOL = 9, 18, 21
_IFLA_LINK, _IFLA_MASTER, _IFLA_INFO_SLAVE_KIND = 5, 10, 4
_IFLA_TARGET_NETNSID = 46
_NETNSA_NSID, _NETNSA_FD = 1, 3
_RTGENMSG = bytes(4)
_IFF_UP, _ARPHRD_ETHER = 1, 1
# PPP, raw IP, IP in IP, in IPv6 and SIT; and no type at all, as tun and WireGuard have.
_HEADERLESS_HARDWARE = (512, 519, 768, 769, 776, 0xFFFE, 0xFFFF)
_IP_FAMILIES = (socket.AF_INET, socket.AF_INET6)


class Link(NamedTuple):
    """`peer_netns` is the id of the namespace that holds the other end, if that is not this one.

    `master` is the index of the link that it is a port of, or 0, and `master_kind` that link's kind.
    """

    name: str
    is_up: bool
    is_ethernet: bool
    mac: str
    mtu: int
    kind: str
    peer_netns: int | None
    is_headerless: bool
    master: int
    master_kind: str
    peer_index: int
    alias: str


class LinkAddress(NamedTuple):
    ifindex: int
    address: Address
    flags: int


class RouteEntry(NamedTuple):
    """`links` is empty unless the route leads somewhere."""

    destination: Network
    table: int
    metric: int
    links: tuple[int, ...]
    via: Address | None
    source: Address | None


def links() -> dict[int, Link]:
    """By index."""
    return {
        index: Link(
            name=text(found[IFLA_IFNAME]),
            is_up=bool(flags & _IFF_UP),
            is_ethernet=hardware == _ARPHRD_ETHER,
            mac=found.get(_IFLA_ADDRESS, b"").hex(":"),
            mtu=integer(found[_IFLA_MTU]),
            kind=text(attributes(found.get(_IFLA_LINKINFO, b"")).get(_IFLA_INFO_KIND)),
            peer_netns=integer(found[_IFLA_LINK_NETNSID]) if _IFLA_LINK_NETNSID in found else None,
            is_headerless=hardware in _HEADERLESS_HARDWARE,
            master=integer(found.get(_IFLA_MASTER)),
            master_kind=text(attributes(found.get(_IFLA_LINKINFO, b"")).get(_IFLA_INFO_SLAVE_KIND)),
            peer_index=integer(found.get(_IFLA_LINK)),
            alias=text(found.get(IFLA_IFALIAS)),
        )
        for (hardware, index, flags), found in dump(RTM_GETLINK, IFINFOMSG)
    }


def peer_mac(link: Link) -> str | None:
    """Of a veth's other end, in another namespace."""
    if link.peer_netns is None:
        return None
    target = pack_attribute(_IFLA_TARGET_NETNSID, struct.pack("=i", link.peer_netns))
    answer = _ask(RTM_GETLINK, IFINFOMSG.pack(0, link.peer_index, 0) + target)
    return attributes(answer[IFINFOMSG.size :])[_IFLA_ADDRESS].hex(":") if answer else None


def netns_id(path: Path) -> int | None:
    """The id by which this thread's namespace knows another, if it has given it one."""
    with path.open("rb") as namespace:
        named = pack_attribute(_NETNSA_FD, struct.pack("=i", namespace.fileno()))
        answer = _ask(RTM_GETNSID, _RTGENMSG + named)
    found = integer(attributes(answer[len(_RTGENMSG) :])[_NETNSA_NSID]) if answer else -1
    return found if found >= 0 else None


def link_addresses(netns_id: int | None = None) -> list[LinkAddress]:
    """In this thread's namespace, or in the one that it knows by `netns_id`."""
    target = b"" if netns_id is None else pack_attribute(_IFA_TARGET_NETNSID, struct.pack("=i", netns_id))
    return [
        LinkAddress(index, address, flags)
        for (flags, _, index), found in dump(RTM_GETADDR, IFADDRMSG, selectors=target)
        if (address := unpack_address(found.get(IFA_LOCAL) or found.get(_IFA_ADDRESS)))
    ]


def addresses(netns_id: int | None = None) -> set[tuple[int, str]]:
    """Link index and address."""
    return {(entry.ifindex, str(entry.address)) for entry in link_addresses(netns_id)}


def routes(is_wanted: Callable[[int, int, int], bool]) -> list[RouteEntry]:
    """`is_wanted` is given a route's prefix length, table and protocol."""
    entries = dump(RTM_GETROUTE, RTMSG, lambda header: header[0] in _IP_FAMILIES and is_wanted(*header[1:4]))
    return [
        RouteEntry(
            (IPv4Network if family == socket.AF_INET else IPv6Network)((found.get(RTA_DST, 0), length)),
            table,
            integer(found.get(RTA_PRIORITY)),
            tuple(_links_of(found)) if kind == RTN_UNICAST else (),
            unpack_address(found.get(RTA_GATEWAY) or found.get(_RTA_VIA, b"")[2:]),
            unpack_address(found.get(RTA_PREFSRC)),
        )
        for (family, length, table, _, kind), found in entries
    ]


def rule_destinations() -> list[Network]:
    """The networks that others' routing rules single out."""
    return [
        ip_network((found[RTA_DST], length), strict=False)
        for (family, length, *_), found in dump(RTM_GETRULE, RTMSG)
        if family in _IP_FAMILIES and RTA_DST in found and found.get(_FRA_PROTOCOL) != bytes([ROUTE_PROTOCOL])
    ]


def source_towards(destination: Address, ifindex: int) -> Address | None:
    """What the kernel would give the node's own packet on that link. None without a route there."""
    request = RTMSG.pack(SOCKET_FAMILY[destination.version], destination.max_prefixlen, 0, 0, 0)
    request += pack_attribute(RTA_DST, destination.packed) + pack_attribute(
        RTA_OIF, struct.pack("=i", ifindex)
    )
    answer = _ask(RTM_GETROUTE, request)
    return unpack_address(attributes(answer[RTMSG.size :]).get(RTA_PREFSRC)) if answer else None


def _ask(kind: int, request: bytes) -> bytes | None:
    """One entry, or None if the kernel has none."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        netlink.send(nlmsg.pack_request(kind, 0, request))
        answer = next(nlmsg.receive(netlink))
    return None if answer.kind == NLMSG_ERROR else answer.body


def _links_of(route: Attributes) -> Iterator[int]:
    if RTA_OIF in route:
        yield integer(route[RTA_OIF])
    hops = route.get(_RTA_MULTIPATH)
    while hops:
        length, index = _NEXT_HOP.unpack_from(hops)
        yield index
        hops = hops[aligned(length) :]


def host_routes(table: int, protocol: int) -> set[tuple[int, str, str]]:
    """Link index, destination and preferred source of the routes to single addresses."""
    wanted = {(32, table, protocol), (128, table, protocol)}
    return {
        (index, str(route.destination.network_address), str(route.source or ""))
        for route in routes(lambda *fields: fields in wanted)
        for index in route.links
    }


def permanent_entries(
    is_wanted_link: Callable[[int], bool], family: int = socket.AF_UNSPEC
) -> list[tuple[int, Address, str]]:
    """Link index, address and MAC of neighbours, or with AF_BRIDGE of a tunnel's remotes."""
    entries = dump(
        RTM_GETNEIGH,
        NDMSG,
        lambda header: bool(header[2] & NUD_PERMANENT) and is_wanted_link(header[1]),
        header=bytes([family]),
    )
    return [
        (index, address, found.get(NDA_LLADDR, b"").hex(":"))
        for (_, index, _), found in entries
        if (address := unpack_address(found.get(NDA_DST)))
    ]


def permanent_neighbours(is_wanted_link: Callable[[int], bool]) -> set[tuple[int, str, str]]:
    """Link index, address and MAC."""
    return {(index, str(address), mac) for index, address, mac in permanent_entries(is_wanted_link)}


def proxy_neighbours() -> list[tuple[int, Address]]:
    """Link index and address."""
    return [
        (index, address)
        for (_, index, _), found in dump(RTM_GETNEIGH, NDMSG, header=struct.pack("10xB", NTF_PROXY))
        if (address := unpack_address(found.get(NDA_DST)))
    ]


def unpack_address(packed: bytes | None) -> Address | None:
    """None for what is missing, or is no IP address."""
    if packed is None or len(packed) not in (4, 16):
        return None
    return IPv4Address(packed) if len(packed) == 4 else IPv6Address(packed)


_RTN_LOCAL = 2
# The sender is told of a missing, unreachable or prohibiting route, but not of a blackhole or rp_filter.
_ANSWERED = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES)
_SILENT = (errno.EINVAL, errno.EXDEV)


class FoundRoute(NamedTuple):
    ifindex: int
    via: Address | None
    is_local: bool


class NoRoute(NamedTuple):
    is_answered: bool


def look_up_route(
    netlink: IPRoute, destination: Address, source: Address | None = None, arrival: int = 0
) -> FoundRoute | NoRoute:
    """`arrival` is the ifindex by which a forwarded packet came in."""
    selectors: dict[str, Any] = {"dst": str(destination), "src": source and str(source), "iif": arrival}
    try:
        (route,) = netlink.route("get", **{name: value for name, value in selectors.items() if value})
    except NetlinkError as error:
        if error.code in (*_ANSWERED, *_SILENT):
            return NoRoute(error.code in _ANSWERED)
        raise DataplaneError(
            f"cannot look up the route to {destination}: {os.strerror(error.code)}"
        ) from None
    via = route.get("gateway") or (route.get("via") or {}).get("addr")
    return FoundRoute(route.get("oif"), parse_address(via) if via else None, route["type"] == _RTN_LOCAL)


MAIN_TABLE, LOCAL_TABLE = 254, 255
