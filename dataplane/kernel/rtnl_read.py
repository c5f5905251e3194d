"""Reading the links, addresses, routes, neighbours and routing rules of the calling thread's namespace.

It speaks netlink itself, since pyroute2 takes 4 to 9 times as long for a table, and over 15 times as long for
one entry. Each call opens its own socket, so any thread may call.
"""

import errno
import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from pathlib import Path
from typing import NamedTuple

from pyroute2 import NetlinkError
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

from dataplane.addresses import SOCKET_FAMILY, Address, Network
from dataplane.errors import DataplaneError
from dataplane.kernel import nlmsg
from dataplane.kernel.nlmsg import (
    Attributes,
    aligned,
    attributes,
    dump,
    explained,
    integer,
    pack_attribute,
    pack_integer,
    text,
    unsigned,
)
from dataplane.kernel.tags import ROUTE_PROTOCOL

MAIN_TABLE, LOCAL_TABLE = 254, 255

IFINFOMSG = struct.Struct("=2xHiI4x")  # hardware type, index, flags
IFADDRMSG = struct.Struct("=xBBBi")  # prefix length, flags, scope, index
RTMSG = struct.Struct("=BB2xBBxB4x")  # family, prefix length, table, protocol, type
_RTMSG_WITH_FLAGS = struct.Struct("=BB2xBBxBI")
NDMSG = struct.Struct("=B3xiH2x")  # family, index, state
_ROUTE_LOOKUP = struct.Struct("=BBB5xI")  # family, lengths of destination and source, flags
_NEXT_HOP = struct.Struct("=H2xi")  # length, index

IFLA_ADDRESS, IFLA_IFNAME, IFLA_MTU, IFLA_LINKINFO, IFLA_INFO_KIND, IFLA_INFO_DATA = 1, 3, 4, 18, 1, 2
IFLA_GSO_MAX_SIZE, IFLA_GSO_IPV4_MAX_SIZE = 41, 63
IFA_ADDRESS, IFA_LOCAL = 1, 2
RTA_DST, RTA_OIF, RTA_GATEWAY, RTA_PRIORITY, RTA_PREFSRC = 1, 4, 5, 6, 7
RTA_METRICS, RTA_TABLE, RTAX_MTU = 8, 15, 2
RTN_UNICAST = 1
NDA_DST, NDA_LLADDR = 1, 2
_IFA_TARGET_NETNSID = 10
_RTA_MULTIPATH, _RTA_VIA, _FRA_PROTOCOL = 9, 18, 21
_IFLA_LINK, _IFLA_MASTER, _IFLA_INFO_SLAVE_KIND = 5, 10, 4
_IFLA_IFALIAS, _IFLA_LINK_NETNSID, _IFLA_TARGET_NETNSID = 20, 37, 46
_VXLAN_ID, _VXLAN_LOCAL, _VXLAN_LEARNING, _VXLAN_PORT, _VXLAN_LOCAL6, _VXLAN_UDP_CSUM = 1, 4, 7, 15, 17, 18
_RTA_SRC, _RTA_IIF, _RTN_LOCAL, _RTM_F_CLONED, _RTM_F_FIB_MATCH = 2, 3, 2, 0x200, 0x2000
_NETNSA_NSID, _NETNSA_FD = 1, 3
_RTGENMSG = struct.Struct("4x")
_IFF_UP, _IFF_BROADCAST, _IFF_POINTOPOINT = 1, 2, 0x10
_ARPHRD_ETHER, _GRE_HARDWARE = 1, (778, 823)  # over IPv4 and IPv6
# PPP, raw IP, IP in IP, in IPv6 and SIT; and no type at all, as tun and WireGuard have.
_HEADERLESS_HARDWARE = (512, 519, 768, 769, 776, 0xFFFE, 0xFFFF)
_IP_FAMILIES = (socket.AF_INET, socket.AF_INET6)
# How a route lookup fails. For a missing, unreachable or prohibit route the sender gets an ICMP error.
# A blackhole route and rp_filter drop the packet silently.
_ANSWERED = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES)
_SILENT = (errno.EINVAL, errno.EXDEV)


class VxlanSettings(NamedTuple):
    """The settings that a VXLAN link is created with."""

    vni: int
    local: Address | None
    port: int
    learning: bool
    udp_checksum: bool


class GsoLimits(NamedTuple):
    """The largest TCP packet that a link takes before segmentation, by IP family. BIG TCP raises them."""

    ipv4: int = 65536
    ipv6: int = 65536


class Link(NamedTuple):
    """A network interface.

    `peer_netns` is the id of the namespace that holds the other end, unless that is this one or is ending.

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
    is_point_to_point_gre: bool
    master: int
    master_kind: str
    peer_index: int
    alias: str
    ifindex: int
    vxlan: VxlanSettings | None
    gso_limits: GsoLimits


class LinkAddress(NamedTuple):
    """An address on a link. `flags` are the kernel's IFA_F_* bits."""

    ifindex: int
    address: Address
    flags: int
    prefix_length: int


class RouteEntry(NamedTuple):
    """An entry of a routing table. `links` are those of its next hops, and are empty unless it is unicast."""

    destination: Network
    table: int
    metric: int
    links: tuple[int, ...]
    via: Address | None
    source: Address | None


class DefaultRoute(NamedTuple):
    """A default route of any table. `mtu` is 0 where the route has its link's."""

    version: int
    table: int
    metric: int
    ifindex: int
    gateway: Address | None
    mtu: int


class FoundRoute(NamedTuple):
    """Where the kernel would send a packet. `is_local` means that it would deliver it here."""

    ifindex: int
    via: Address | None
    is_local: bool


class NoRoute(NamedTuple):
    """The kernel would drop the packet. `is_answered` means that the sender gets an ICMP error."""

    is_answered: bool


def links() -> dict[int, Link]:
    """Every link, by index."""
    return {header[1]: _decode_link(header, found) for header, found in dump(RTM_GETLINK, IFINFOMSG)}


def link_at(ifindex: int) -> Link:
    """The link with this index. Raises NetlinkError if there is none."""
    return _decode_link(*_get(RTM_GETLINK, IFINFOMSG, IFINFOMSG.pack(0, ifindex, 0)))


def link_named(name: str) -> Link:
    """The link with this name. Raises NetlinkError if there is none."""
    request = bytes(IFINFOMSG.size) + pack_attribute(IFLA_IFNAME, os.fsencode(name) + b"\0")
    return _decode_link(*_get(RTM_GETLINK, IFINFOMSG, request))


def _decode_link(header: nlmsg.Header, found: Attributes) -> Link:
    hardware, ifindex, flags = header
    info = attributes(found.get(IFLA_LINKINFO, b""))
    kind = text(info.get(IFLA_INFO_KIND))
    return Link(
        name=text(found[IFLA_IFNAME]),
        is_up=bool(flags & _IFF_UP),
        is_ethernet=hardware == _ARPHRD_ETHER,
        mac=found.get(IFLA_ADDRESS, b"").hex(":"),
        mtu=integer(found[IFLA_MTU]),
        kind=kind,
        peer_netns=_decode_netns_id(found.get(_IFLA_LINK_NETNSID)),
        is_headerless=hardware in _HEADERLESS_HARDWARE,
        is_point_to_point_gre=hardware in _GRE_HARDWARE
        and flags & (_IFF_POINTOPOINT | _IFF_BROADCAST) == _IFF_POINTOPOINT,
        master=integer(found.get(_IFLA_MASTER)),
        master_kind=text(info.get(_IFLA_INFO_SLAVE_KIND)),
        peer_index=integer(found.get(_IFLA_LINK)),
        alias=text(found.get(_IFLA_IFALIAS)),
        ifindex=ifindex,
        vxlan=_decode_vxlan(attributes(info[IFLA_INFO_DATA])) if kind == "vxlan" else None,
        gso_limits=_decode_gso_limits(found),
    )


def _decode_netns_id(data: bytes | None) -> int | None:
    """The kernel gives -1 for a namespace without an id, as one is while it ends."""
    return number if data and (number := integer(data)) >= 0 else None


def _decode_gso_limits(found: Attributes) -> GsoLimits:
    ipv6 = integer(found[IFLA_GSO_MAX_SIZE])
    ipv4 = integer(found.get(IFLA_GSO_IPV4_MAX_SIZE))  # from Linux 6.3 on
    return GsoLimits(ipv4 or min(ipv6, GsoLimits().ipv4), ipv6)


def _decode_vxlan(found: Attributes) -> VxlanSettings:
    return VxlanSettings(
        vni=integer(found.get(_VXLAN_ID)),
        local=unpack_address(found.get(_VXLAN_LOCAL) or found.get(_VXLAN_LOCAL6)),
        port=int.from_bytes(found[_VXLAN_PORT], "big"),
        learning=any(found[_VXLAN_LEARNING]),
        udp_checksum=any(found[_VXLAN_UDP_CSUM]),
    )


def peer_mac(link: Link) -> str | None:
    """The MAC of a veth's other end. None unless that end exists, in another namespace."""
    if link.peer_netns is None:
        return None
    request = IFINFOMSG.pack(0, link.peer_index, 0) + pack_integer(_IFLA_TARGET_NETNSID, link.peer_netns)
    with suppress(NetlinkError):
        return _decode_link(*_get(RTM_GETLINK, IFINFOMSG, request)).mac
    return None


def netns_id(path: Path) -> int | None:
    """The id by which this thread's namespace knows another, if it has given it one."""
    with path.open("rb") as namespace, suppress(NetlinkError):
        request = _RTGENMSG.pack() + pack_integer(_NETNSA_FD, namespace.fileno())
        _, found = _get(RTM_GETNSID, _RTGENMSG, request)
        return _decode_netns_id(found[_NETNSA_NSID])
    return None


def link_addresses(netns_id: int | None = None) -> list[LinkAddress]:
    """Every address in this thread's namespace, or in the one that it knows by `netns_id`."""
    target = b"" if netns_id is None else pack_integer(_IFA_TARGET_NETNSID, netns_id)
    return [
        LinkAddress(index, address, flags, length)
        for (length, flags, _, index), found in dump(RTM_GETADDR, IFADDRMSG, selectors=target)
        if (address := unpack_address(found.get(IFA_LOCAL) or found.get(IFA_ADDRESS)))
    ]


def addresses(netns_id: int | None = None) -> set[tuple[int, str]]:
    """The same as `link_addresses`, as pairs of a link's index and an address in text."""
    return {(entry.ifindex, str(entry.address)) for entry in link_addresses(netns_id)}


def routes(is_wanted: Callable[[int, int, int], bool]) -> list[RouteEntry]:
    """The routes that `is_wanted` accepts, given their prefix length, table and protocol."""

    def is_wanted_route(header: nlmsg.Header) -> bool:
        # A dump also lists what the kernel has cached about single hosts, such as a path MTU or a redirect.
        return header[0] in _IP_FAMILIES and not header[5] & _RTM_F_CLONED and is_wanted(*header[1:4])

    return [
        RouteEntry(
            (IPv4Network if family == socket.AF_INET else IPv6Network)((found.get(RTA_DST, 0), length)),
            table,
            unsigned(found.get(RTA_PRIORITY)),
            tuple(_links_of(found)) if kind == RTN_UNICAST else (),
            _next_hop(found),
            unpack_address(found.get(RTA_PREFSRC)),
        )
        for (family, length, table, _, kind, _), found in dump(
            RTM_GETROUTE, _RTMSG_WITH_FLAGS, is_wanted_route
        )
    ]


def rule_destinations() -> list[Network]:
    """The destination networks that others' routing rules match on."""
    return [
        ip_network((found[RTA_DST], length), strict=False)
        for (family, length, *_), found in dump(RTM_GETRULE, RTMSG)
        if family in _IP_FAMILIES and RTA_DST in found and found.get(_FRA_PROTOCOL) != bytes([ROUTE_PROTOCOL])
    ]


def default_routes() -> list[DefaultRoute]:
    """The default routes of every table."""
    entries = dump(RTM_GETROUTE, RTMSG, lambda header: header[0] in _IP_FAMILIES and not header[1])
    return [
        DefaultRoute(
            version=4 if family == socket.AF_INET else 6,
            table=unsigned(found.get(RTA_TABLE)),
            metric=unsigned(found.get(RTA_PRIORITY)),
            ifindex=integer(found.get(RTA_OIF)),
            gateway=unpack_address(found.get(RTA_GATEWAY)),
            mtu=integer(attributes(found.get(RTA_METRICS, b"")).get(RTAX_MTU)),
        )
        for (family, *_), found in entries
    ]


def look_up_route(
    destination: Address, source: Address | None = None, arrival: int = 0
) -> FoundRoute | NoRoute:
    """Ask how a packet would be routed. `arrival` is the ifindex by which a forwarded one came in."""
    request = _lookup_request(destination, source) + (pack_integer(_RTA_IIF, arrival) if arrival else b"")
    try:
        return _decode_found_route(*_get(RTM_GETROUTE, RTMSG, request))
    except NetlinkError as error:
        if error.code in (*_ANSWERED, *_SILENT):
            return NoRoute(error.code in _ANSWERED)
        raise DataplaneError(
            f"cannot look up the route to {destination}: {os.strerror(error.code)}"
        ) from None


def matching_route(destination: Address) -> tuple[int, FoundRoute] | None:
    """The prefix length and next hop of the routing table's entry that matches an address, if any does."""
    with explained(f"look up the route to {destination}", tolerate=(*_ANSWERED, errno.EINVAL)):
        header, found = _get(RTM_GETROUTE, RTMSG, _lookup_request(destination, flags=_RTM_F_FIB_MATCH))
        return header[1], _decode_found_route(header, found)
    return None


def source_towards(destination: Address, ifindex: int) -> Address | None:
    """The source address that the node's own packet would get on this link. None without a route there."""
    with suppress(NetlinkError):
        _, found = _get(RTM_GETROUTE, RTMSG, _lookup_request(destination) + pack_integer(RTA_OIF, ifindex))
        return unpack_address(found.get(RTA_PREFSRC))
    return None


def _lookup_request(destination: Address, source: Address | None = None, flags: int = 0) -> bytes:
    family, bits = SOCKET_FAMILY[destination.version], destination.max_prefixlen
    request = _ROUTE_LOOKUP.pack(family, bits, bits if source else 0, flags)
    request += pack_attribute(RTA_DST, destination.packed)
    return request + pack_attribute(_RTA_SRC, source.packed) if source else request


def _decode_found_route(header: nlmsg.Header, route: Attributes) -> FoundRoute:
    return FoundRoute(integer(route.get(RTA_OIF)), _next_hop(route), is_local=header[-1] == _RTN_LOCAL)


def _next_hop(route: Attributes) -> Address | None:
    """The route's gateway. One of the other IP family is in RTA_VIA, after two bytes that name the family."""
    return unpack_address(route.get(RTA_GATEWAY) or route.get(_RTA_VIA, b"")[2:])


def _get(kind: int, layout: struct.Struct, request: bytes) -> tuple[nlmsg.Header, Attributes]:
    """Ask for one entry, whose fixed header `layout` describes. Raises NetlinkError if there is none."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        netlink.send(nlmsg.pack_request(kind, 0, request))
        answer = next(nlmsg.receive(netlink))
    if answer.kind == NLMSG_ERROR:
        raise NetlinkError(-integer(answer.body))
    return layout.unpack_from(answer.body), attributes(answer.body[layout.size :])


def _links_of(route: Attributes) -> Iterator[int]:
    if RTA_OIF in route:
        yield integer(route[RTA_OIF])
    hops = route.get(_RTA_MULTIPATH)
    while hops:
        length, index = _NEXT_HOP.unpack_from(hops)
        yield index
        hops = hops[aligned(length) :]


def host_routes(table: int, protocol: int) -> set[tuple[int, str, str]]:
    """The link index, destination and preferred source of each route to a single address."""
    wanted = {(32, table, protocol), (128, table, protocol)}
    return {
        (index, str(route.destination.network_address), str(route.source or ""))
        for route in routes(lambda *fields: fields in wanted)
        for index in route.links
    }


def permanent_entries(
    is_wanted_link: Callable[[int], bool], family: int = socket.AF_UNSPEC
) -> list[tuple[int, Address, str]]:
    """The link index, address and MAC of each permanent neighbour, or with AF_BRIDGE of each FDB entry."""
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
    """The link index, address in text and MAC of each permanent neighbour."""
    return {(index, str(address), mac) for index, address, mac in permanent_entries(is_wanted_link)}


def proxy_neighbours() -> list[tuple[int, Address]]:
    """The link index and address of each proxy ARP or proxy NDP entry."""
    return [
        (index, address)
        for (_, index, _), found in dump(RTM_GETNEIGH, NDMSG, header=struct.pack("10xB", NTF_PROXY))
        if (address := unpack_address(found.get(NDA_DST)))
    ]


def unpack_address(packed: bytes | None) -> Address | None:
    """Decode an attribute as an IP address. None if it is missing, or is no IP address."""
    if packed is None or len(packed) not in (4, 16):
        return None
    return IPv4Address(packed) if len(packed) == 4 else IPv6Address(packed)
