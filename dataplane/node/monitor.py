"""Noticing when someone else changes the node's network."""

import errno
import socket
import struct
import threading
from collections.abc import Callable

from pyroute2 import IPRoute
from pyroute2.netlink import NLM_F_REPLACE, rtnl
from pyroute2.netlink.rtnl.ndmsg import NUD_NOARP, NUD_STALE

from dataplane.addresses import Address
from dataplane.kernel import nlmsg, rtnl_read
from dataplane.kernel.links import link_name
from dataplane.kernel.nlmsg import NetlinkMessage
from dataplane.kernel.rtnl_read import (
    IFADDRMSG,
    IFINFOMSG,
    LOCAL_TABLE,
    MAIN_TABLE,
    NDA_DST,
    NDA_LLADDR,
    NDMSG,
    RTMSG,
)
from dataplane.kernel.tags import FILTER_PRIORITY, POD_LINK_PREFIX, ROUTE_METRIC, ROUTE_PROTOCOL, TUNNEL_NAME
from dataplane.node.network import NodeNetwork
from dataplane.node.paths import tunnel_mac

WHOLE_NODE, OTHERS_ROUTES = 0, -1

_GROUPS = (
    rtnl.RTMGRP_LINK
    | rtnl.RTMGRP_NEIGH
    | rtnl.RTMGRP_TC
    | rtnl.RTMGRP_IPV4_IFADDR
    | rtnl.RTMGRP_IPV6_IFADDR
    | rtnl.RTMGRP_IPV4_ROUTE
    | rtnl.RTMGRP_IPV6_ROUTE
    | rtnl.RTMGRP_IPV4_RULE
    | rtnl.RTMGRP_IPV6_RULE
)
_TCMSG = struct.Struct("=4xi8xI")  # index; a filter's priority and protocol
_GLOBAL_SCOPE = 0
_BUFFER_BYTES = 16 << 20  # a limit, not an allocation: it holds the news of writing 5,000 peers


class Monitor:
    """Calls `disturbed` from a thread of its own, with WHOLE_NODE, OTHERS_ROUTES or a pod link's index.

    A pod that goes loses its routes and addresses just before its link, so an index only counts if
    the link is still there a moment later. What `own` or `network` did disturbs nothing.
    `unhooked` is also called, with the index of any link that has lost a tc filter.
    """

    def __init__(
        self,
        own: IPRoute,
        network: NodeNetwork,
        disturbed: Callable[[int], None],
        unhooked: Callable[[int], None],
    ) -> None:
        own.link("get", index=1)  # a socket gets its port with its first request
        self._own_ports = (own.getsockname()[0], network.writer.port)
        self._network, self._disturbed, self._unhooked = network, disturbed, unhooked
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        nlmsg.set_buffer_size(self._socket, _BUFFER_BYTES)
        self._socket.bind((0, _GROUPS))
        threading.Thread(target=self._watch, name="netlink-monitor", daemon=True).start()

    def _watch(self) -> None:
        while True:
            try:
                for event in nlmsg.receive(self._socket):
                    judge = None if self._is_own_doing(event) else _JUDGES.get(event.kind)
                    if judge is _judge_route and self._may_change_a_source(event):
                        self._disturbed(OTHERS_ROUTES)
                    if judge and (place := judge(event)) is not None:
                        if event.kind in (rtnl.RTM_DELQDISC, rtnl.RTM_DELTFILTER):
                            self._unhooked(_TCMSG.unpack_from(event.body)[0])
                        self._disturbed(place)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                self._disturbed(WHOLE_NODE)  # events were lost

    def _may_change_a_source(self, route: NetlinkMessage) -> bool:
        """Or may make an uplink of a link that has no address."""
        _, _, table, protocol, kind = RTMSG.unpack_from(route.body)
        if protocol == ROUTE_PROTOCOL or table == LOCAL_TABLE or kind != rtnl_read.RTN_UNICAST:
            return False
        found, now = nlmsg.attributes(route.body[RTMSG.size :]), self._network.node_config
        index = nlmsg.integer(found.get(rtnl_read.RTA_OIF))
        if index and _is_pod_link(link_name(index)):
            return False
        return rtnl_read.RTA_PREFSRC in found or not now or index not in now.host_links.settled_links

    def _is_own_doing(self, event: NetlinkMessage) -> bool:
        """The end of a neighbour names no sender, so a peer that leaves would look like damage."""
        if event.kind != rtnl.RTM_DELNEIGH:
            return event.port in self._own_ports
        family, index, _ = NDMSG.unpack_from(event.body)
        address, mac = _neighbour_in(event)
        key = mac if family == socket.AF_BRIDGE or address is None else address
        return link_name(index) == TUNNEL_NAME and not self._network.needs_tunnel_entry(key)


def _is_pod_link(name: str | None) -> bool:
    """A link that has gone is taken for one. If it was not, its own event says so."""
    return name is None or name.startswith(POD_LINK_PREFIX)


def _judge_link(event: NetlinkMessage) -> int | None:
    name = nlmsg.text(nlmsg.attributes(event.body[IFINFOMSG.size :]).get(rtnl_read.IFLA_IFNAME))
    return None if _is_pod_link(name) else WHOLE_NODE


def _judge_address(event: NetlinkMessage) -> int | None:
    _, _, scope, index = IFADDRMSG.unpack_from(event.body)
    if scope != _GLOBAL_SCOPE:
        return None
    if _is_pod_link(link_name(index)):
        return index if event.kind == rtnl.RTM_DELADDR else None
    return WHOLE_NODE


def _judge_route(event: NetlinkMessage) -> int | None:
    _, prefix_length, table, protocol, _ = RTMSG.unpack_from(event.body)
    found = nlmsg.attributes(event.body[RTMSG.size :])
    if not prefix_length:
        return WHOLE_NODE
    if table != MAIN_TABLE:
        return None
    if nlmsg.integer(found.get(rtnl_read.RTA_PRIORITY)) == ROUTE_METRIC:
        return WHOLE_NODE
    index = nlmsg.integer(found.get(rtnl_read.RTA_OIF))
    if protocol == ROUTE_PROTOCOL:
        return index if event.kind == rtnl.RTM_DELROUTE else None
    # A routing daemon may change routes through gateways all the time. They decide nothing here.
    is_on_link = index and rtnl_read.RTA_GATEWAY not in found and not _is_pod_link(link_name(index))
    may_replace_a_pods = event.flags & NLM_F_REPLACE and prefix_length in (32, 128)
    return WHOLE_NODE if is_on_link or may_replace_a_pods else None


def _judge_neighbour(event: NetlinkMessage) -> int | None:
    family, index, state = NDMSG.unpack_from(event.body)
    name, is_deletion = link_name(index), event.kind == rtnl.RTM_DELNEIGH
    if family == socket.AF_BRIDGE:
        return WHOLE_NODE if name == TUNNEL_NAME and (is_deletion or not _is_true_remote(event)) else None
    if state & (NUD_NOARP | NUD_STALE):  # the kernel's own come and go
        return None
    if name == TUNNEL_NAME:
        return WHOLE_NODE if is_deletion or event.port else None
    return index if is_deletion and _is_pod_link(name) else None


def _is_true_remote(event: NetlinkMessage) -> bool:
    """These events do not say who caused them, but every entry of ours is right."""
    remote, mac = _neighbour_in(event)
    return remote is not None and mac == tunnel_mac(remote)


def _neighbour_in(event: NetlinkMessage) -> tuple[Address | None, str]:
    found = nlmsg.attributes(event.body[NDMSG.size :])
    return rtnl_read.unpack_address(found.get(NDA_DST)), found.get(NDA_LLADDR, b"").hex(":")


def _judge_tc(event: NetlinkMessage) -> int | None:
    index, filter_info = _TCMSG.unpack_from(event.body)
    if event.kind == rtnl.RTM_NEWTFILTER and filter_info >> 16 != FILTER_PRIORITY:
        return None
    return index if _is_pod_link(link_name(index)) else WHOLE_NODE


_JUDGES: dict[int, Callable[[NetlinkMessage], int | None]] = {
    **dict.fromkeys((rtnl.RTM_NEWLINK, rtnl.RTM_DELLINK), _judge_link),
    **dict.fromkeys((rtnl.RTM_NEWADDR, rtnl.RTM_DELADDR), _judge_address),
    **dict.fromkeys((rtnl.RTM_NEWROUTE, rtnl.RTM_DELROUTE), _judge_route),
    **dict.fromkeys((rtnl.RTM_NEWRULE, rtnl.RTM_DELRULE), lambda event: OTHERS_ROUTES),
    **dict.fromkeys((rtnl.RTM_NEWNEIGH, rtnl.RTM_DELNEIGH), _judge_neighbour),
    **dict.fromkeys((rtnl.RTM_DELQDISC, rtnl.RTM_NEWTFILTER, rtnl.RTM_DELTFILTER), _judge_tc),
}
