"""Writing addresses, routes and neighbours as raw netlink messages.

pyroute2 takes 0.3 to 0.6 ms for one, and this takes 0.02 ms. A pod needs 14, and 5,000 peers need 25,000.
Links, routing rules and tc filters are few, so pyroute2 writes those. But it knows neither netkit nor IPv4's
GSO limit.
"""

import os
import socket
import struct
from ipaddress import ip_network
from typing import NamedTuple

from pyroute2 import NetlinkError
from pyroute2.netlink import NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE
from pyroute2.netlink.rtnl import (
    RTM_DELADDR,
    RTM_DELNEIGH,
    RTM_DELROUTE,
    RTM_NEWADDR,
    RTM_NEWLINK,
    RTM_NEWNEIGH,
    RTM_NEWROUTE,
)
from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_NODAD, IFA_F_NOPREFIXROUTE
from pyroute2.netlink.rtnl.ndmsg import NTF_PROXY, NTF_SELF, NUD_PERMANENT

from dataplane.addresses import DEFAULT_ROUTE, SOCKET_FAMILY, Address, Network, host_network
from dataplane.kernel import nlmsg
from dataplane.kernel.nlmsg import pack_attribute, pack_integer
from dataplane.kernel.rtnl_read import (
    IFA_ADDRESS,
    IFA_LOCAL,
    IFINFOMSG,
    IFLA_ADDRESS,
    IFLA_GSO_IPV4_MAX_SIZE,
    IFLA_GSO_MAX_SIZE,
    IFLA_IFNAME,
    IFLA_INFO_DATA,
    IFLA_INFO_KIND,
    IFLA_LINKINFO,
    IFLA_MTU,
    MAIN_TABLE,
    NDA_DST,
    NDA_LLADDR,
    RTA_DST,
    RTA_GATEWAY,
    RTA_METRICS,
    RTA_OIF,
    RTA_PREFSRC,
    RTA_PRIORITY,
    RTA_TABLE,
    RTAX_MTU,
    RTN_UNICAST,
    GsoLimits,
)
from dataplane.kernel.tags import ROUTE_METRIC, ROUTE_PROTOCOL, ROUTE_TABLE

_IFADDRMSG = struct.Struct("=BB2xi")  # family, prefix length, index
_RTMSG = struct.Struct("=BB2xBBBBI")  # family, prefix length, table, protocol, scope, type, flags
_NDMSG = struct.Struct("=B3xiHBx")  # family, index, state, flags
_IFA_CACHEINFO, _IFA_FLAGS = 6, 8
_DEPRECATED = pack_attribute(_IFA_CACHEINFO, struct.pack("=II8x", 0, 0xFFFFFFFF))  # preferred, valid seconds
_PUT, _ADD = NLM_F_CREATE | NLM_F_REPLACE, NLM_F_CREATE | NLM_F_EXCL
_GLOBAL_SCOPE, _LINK_SCOPE, _ANY_SCOPE = 0, 253, 255
_ANY_TYPE, _UNREACHABLE = 0, 7
_ANY_PROTOCOL = 0
_ONLINK = 4
_IFLA_NET_NS_FD = 28
_PEER_INFO = 1  # for both veth and netkit
_NETKIT_WITH_ETHERNET = pack_integer(5, 0)  # IFLA_NETKIT_MODE is NETKIT_L2


class PairEnd(NamedTuple):
    """One end of a new veth or netkit pair."""

    name: str
    mac: str
    mtu: int


class Writer:
    """A netlink socket that writes to the namespace in which it was made.

    `put_` creates or replaces, and `add_` fails if the entry exists. A failure raises NetlinkError, as in
    pyroute2. The kernel's events about these writes carry `port`, by which the monitor knows them for ours.
    """

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._socket.bind((0, 0))
        self.port: int = self._socket.getsockname()[0]

    def close(self) -> None:
        self._socket.close()

    def add_pair(self, kind: str, near: PairEnd, far: PairEnd, far_netns: int) -> None:
        """Create a `veth` or `netkit` pair. `far_netns` is a descriptor of the far end's namespace."""
        data = pack_attribute(_PEER_INFO, _pair_end(far) + pack_integer(_IFLA_NET_NS_FD, far_netns))
        if kind == "netkit":
            data += _NETKIT_WITH_ETHERNET
        info = pack_attribute(IFLA_INFO_KIND, kind.encode()) + pack_attribute(IFLA_INFO_DATA, data)
        self.request(RTM_NEWLINK, _ADD, _pair_end(near) + pack_attribute(IFLA_LINKINFO, info))

    def set_gso_limits(self, ifindex: int, limits: GsoLimits) -> None:
        body = IFINFOMSG.pack(0, ifindex, 0) + pack_integer(IFLA_GSO_MAX_SIZE, limits.ipv6)
        self.request(RTM_NEWLINK, 0, body + pack_integer(IFLA_GSO_IPV4_MAX_SIZE, limits.ipv4))

    def put_address(self, ifindex: int, address: Address, *, deprecated: bool = False) -> None:
        """Put a /32 or /128 on a link. A deprecated one is used as a source only where a route names it."""
        flags = IFA_F_NOPREFIXROUTE | (IFA_F_NODAD if address.version == 6 else 0)
        body = _IFADDRMSG.pack(SOCKET_FAMILY[address.version], address.max_prefixlen, ifindex)
        body += pack_attribute(IFA_LOCAL, address.packed) + pack_integer(_IFA_FLAGS, flags)
        self.request(RTM_NEWADDR, _PUT, body + (_DEPRECATED if deprecated else b""))

    def delete_address(self, ifindex: int, address: Address, prefix_length: int) -> None:
        body = _IFADDRMSG.pack(SOCKET_FAMILY[address.version], prefix_length, ifindex)
        body += pack_attribute(IFA_LOCAL, address.packed) + pack_attribute(IFA_ADDRESS, address.packed)
        self.request(RTM_DELADDR, 0, body)

    def put_pod_route(self, ifindex: int, pod: Address, source: Address) -> None:
        body = (
            _route_on_link(pod) + pack_integer(RTA_OIF, ifindex) + pack_attribute(RTA_PREFSRC, source.packed)
        )
        self.request(RTM_NEWROUTE, _PUT, body)

    def delete_pod_route(self, ifindex: int, pod: Address) -> None:
        self.request(RTM_DELROUTE, 0, _route_on_link(pod) + pack_integer(RTA_OIF, ifindex))

    def add_gateway_route(self, ifindex: int, gateway: Address, table: int, metric: int) -> None:
        """Add the route to a pod's gateway. The default route needs it, as the link has no subnet."""
        self.request(RTM_NEWROUTE, _ADD, _route_on_link(gateway) + _link_table_metric(ifindex, table, metric))

    def add_default_route(self, ifindex: int, gateway: Address, table: int, metric: int, mtu: int) -> None:
        self.request(
            RTM_NEWROUTE, _ADD, _default_route(gateway, mtu) + _link_table_metric(ifindex, table, metric)
        )

    def put_default_route(self, ifindex: int, gateway: Address, table: int, metric: int, mtu: int) -> None:
        self.request(
            RTM_NEWROUTE, _PUT, _default_route(gateway, mtu) + _link_table_metric(ifindex, table, metric)
        )

    def delete_default_route(self, ifindex: int, version: int, table: int, metric: int) -> None:
        """Delete a default route of any protocol, since a chained plugin may have written it anew."""
        header = _RTMSG.pack(SOCKET_FAMILY[version], 0, MAIN_TABLE, _ANY_PROTOCOL, _ANY_SCOPE, _ANY_TYPE, 0)
        self.request(RTM_DELROUTE, 0, header + _link_table_metric(ifindex, table, metric))

    def put_host_route(self, ifindex: int, address: Address) -> None:
        self.request(RTM_NEWROUTE, _PUT, _route_on_link(address) + pack_integer(RTA_OIF, ifindex))

    def put_route(
        self,
        destination: Network,
        via: Address | None,
        ifindex: int,
        source: Address | None,
        table: int = MAIN_TABLE,
        metric: int = ROUTE_METRIC,
    ) -> None:
        """Write a route to a peer or its pods. Without `via`, it is an unreachable route."""
        is_on_link = source and destination.version == 4
        kind = RTN_UNICAST if via else _UNREACHABLE
        body = _route(destination, _GLOBAL_SCOPE, kind, _ONLINK if is_on_link else 0)
        body += _table_metric(table, metric)
        if via:
            body += pack_attribute(RTA_GATEWAY, via.packed)
            body += pack_integer(RTA_OIF, ifindex)
        if source:
            body += pack_attribute(RTA_PREFSRC, source.packed)
        self.request(RTM_NEWROUTE, _PUT, body)

    def delete_route(self, destination: Network, table: int = MAIN_TABLE, metric: int = ROUTE_METRIC) -> None:
        body = _route(destination, _ANY_SCOPE, _ANY_TYPE) + _table_metric(table, metric)
        self.request(RTM_DELROUTE, 0, body)

    def put_frontend_route(
        self, address: Address, ifindex: int, via: Address, source: Address | None
    ) -> None:
        """Write the route to a Service address, in our own routing table."""
        body = _route(
            host_network(address), _GLOBAL_SCOPE, RTN_UNICAST, _ONLINK if address.version == 4 else 0
        )
        body += pack_attribute(RTA_GATEWAY, via.packed) + _link_table_metric(ifindex, ROUTE_TABLE, 0)
        self.request(
            RTM_NEWROUTE, _PUT, body + (pack_attribute(RTA_PREFSRC, source.packed) if source else b"")
        )

    def delete_frontend_route(self, address: Address) -> None:
        body = _route(host_network(address), _ANY_SCOPE, _ANY_TYPE) + pack_integer(RTA_TABLE, ROUTE_TABLE)
        self.request(RTM_DELROUTE, 0, body)

    def put_neighbour(self, ifindex: int, address: Address, mac: str) -> None:
        self.request(RTM_NEWNEIGH, _PUT, _neighbour(ifindex, address) + _mac(mac))

    def delete_neighbour(self, ifindex: int, address: Address) -> None:
        self.request(RTM_DELNEIGH, 0, _neighbour(ifindex, address))

    def put_proxy_neighbour(self, ifindex: int, address: Address) -> None:
        """Have the node answer ARP or neighbour solicitations for `address` on this link."""
        self.request(RTM_NEWNEIGH, _PUT, _neighbour(ifindex, address, NTF_PROXY))

    def delete_proxy_neighbour(self, ifindex: int, address: Address) -> None:
        self.request(RTM_DELNEIGH, 0, _neighbour(ifindex, address, NTF_PROXY))

    def put_remote(self, ifindex: int, mac: str, address: Address) -> None:
        """Write the FDB entry that tells a VXLAN link which node has this MAC."""
        self.request(RTM_NEWNEIGH, _PUT, _remote(ifindex, mac) + pack_attribute(NDA_DST, address.packed))

    def delete_remote(self, ifindex: int, mac: str) -> None:
        self.request(RTM_DELNEIGH, 0, _remote(ifindex, mac))

    def request(self, kind: int, flags: int, body: bytes) -> None:
        """Send one message, and wait for the kernel to acknowledge it."""
        self._socket.send(nlmsg.pack_request(kind, flags | NLM_F_ACK, body))
        (answer,) = nlmsg.receive(self._socket)
        if code := -nlmsg.integer(answer.body):
            raise NetlinkError(code)


def _pair_end(end: PairEnd) -> bytes:
    body = bytes(IFINFOMSG.size) + pack_attribute(IFLA_IFNAME, os.fsencode(end.name) + b"\0")
    body += pack_attribute(IFLA_ADDRESS, bytes.fromhex(end.mac.replace(":", "")))
    return body + pack_integer(IFLA_MTU, end.mtu)


def _route(destination: Network, scope: int, kind: int, flags: int = 0) -> bytes:
    family = SOCKET_FAMILY[destination.version]
    header = _RTMSG.pack(family, destination.prefixlen, MAIN_TABLE, ROUTE_PROTOCOL, scope, kind, flags)
    return header + pack_attribute(RTA_DST, destination.network_address.packed)


def _route_on_link(address: Address) -> bytes:
    return _route(host_network(address), _LINK_SCOPE, RTN_UNICAST)


def _default_route(gateway: Address, mtu: int) -> bytes:
    """The start of a message about a default route. An `mtu` of 0 stands for the link's."""
    body = _route(ip_network(DEFAULT_ROUTE[gateway.version]), _GLOBAL_SCOPE, RTN_UNICAST)
    body += pack_attribute(RTA_GATEWAY, gateway.packed)
    return body + pack_attribute(RTA_METRICS, pack_integer(RTAX_MTU, mtu)) if mtu else body


def _link_table_metric(ifindex: int, table: int, metric: int) -> bytes:
    return pack_integer(RTA_OIF, ifindex) + _table_metric(table, metric)


def _table_metric(table: int, metric: int) -> bytes:
    return pack_integer(RTA_TABLE, table) + pack_integer(RTA_PRIORITY, metric)


def _neighbour(ifindex: int, address: Address, flags: int = 0) -> bytes:
    header = _NDMSG.pack(SOCKET_FAMILY[address.version], ifindex, NUD_PERMANENT, flags)
    return header + pack_attribute(NDA_DST, address.packed)


def _remote(ifindex: int, mac: str) -> bytes:
    """The start of a message about an FDB entry. NTF_SELF means the link's own table, not a bridge's."""
    return _NDMSG.pack(socket.AF_BRIDGE, ifindex, NUD_PERMANENT, NTF_SELF) + _mac(mac)


def _mac(mac: str) -> bytes:
    return pack_attribute(NDA_LLADDR, bytes.fromhex(mac.replace(":", "")))
