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
from dataplane.node.encryption.routes import TABLES as ENCRYPTION_TABLES
from dataplane.node.encryption.rules import LAST_PRIORITY
from dataplane.node.network import NodeNetwork
from dataplane.node.paths import tunnel_mac

# The scope of a change says what must be checked again. It is a pod link's index, or one of these.
WHOLE_NODE = 0
OTHERS_ROUTES = -1  # routes and rules that are not ours, which may change a source address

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
_FRA_PRIORITY = 6
_BUFFER_BYTES = 16 << 20  # a limit, not an allocation: it holds the events from writing 5,000 peers


class Monitor:
    """A thread that listens to rtnetlink events, and reports the changes that others make.

    It calls `on_change` with the scope of each: WHOLE_NODE, OTHERS_ROUTES or a pod link's index. A pod that
    goes loses its routes and addresses just before its link, so an index only counts if the link is still
    there a moment later. It also calls `on_filter_lost` with the index of any link that has lost a tc filter.

    Writes through `own` or through `network` are ours, and are not reported.
    """

    def __init__(
        self,
        own: IPRoute,
        network: NodeNetwork,
        on_change: Callable[[int], None],
        on_filter_lost: Callable[[int], None],
    ) -> None:
        own.link("get", index=1)  # a socket gets its port with its first request
        self._own_ports = (own.getsockname()[0], network.writer.port)
        self._network, self._on_change, self._on_filter_lost = network, on_change, on_filter_lost
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        nlmsg.set_buffer_size(self._socket, _BUFFER_BYTES)
        self._socket.bind((0, _GROUPS))
        threading.Thread(target=self._watch, name="netlink-monitor", daemon=True).start()

    def _watch(self) -> None:
        while True:
            try:
                for event in nlmsg.receive(self._socket):
                    scope_of = None if self._is_our_write(event) else _SCOPE_BY_EVENT.get(event.kind)
                    if scope_of is _rule_scope and self._may_lead_past_wireguard(event):
                        self._on_change(WHOLE_NODE)
                    if scope_of is _route_scope and self._may_change_a_source(event):
                        self._on_change(OTHERS_ROUTES)
                    if scope_of and (scope := scope_of(event)) is not None:
                        if event.kind in (rtnl.RTM_DELQDISC, rtnl.RTM_DELTFILTER):
                            self._on_filter_lost(_TCMSG.unpack_from(event.body)[0])
                        self._on_change(scope)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                self._on_change(WHOLE_NODE)  # events were lost

    def _may_lead_past_wireguard(self, rule: NetlinkMessage) -> bool:
        priority = nlmsg.unsigned(nlmsg.attributes(rule.body[RTMSG.size :]).get(_FRA_PRIORITY))
        return self._network.encryption.config is not None and priority <= LAST_PRIORITY

    def _may_change_a_source(self, route: NetlinkMessage) -> bool:
        """Whether a route may change a source address, or make an uplink of a link without an address."""
        _, _, table, protocol, kind = RTMSG.unpack_from(route.body)
        if protocol == ROUTE_PROTOCOL or table == LOCAL_TABLE or kind != rtnl_read.RTN_UNICAST:
            return False
        found, config = nlmsg.attributes(route.body[RTMSG.size :]), self._network.node_config
        index = nlmsg.integer(found.get(rtnl_read.RTA_OIF))
        if index and _is_pod_link(link_name(index)):
            return False
        return (
            rtnl_read.RTA_PREFSRC in found or not config or index not in config.host_links.single_source_links
        )

    def _is_our_write(self, event: NetlinkMessage) -> bool:
        """Whether the agent caused this event, which the sender's port usually shows.

        A neighbour's deletion names no sender. It is taken for ours if no peer needs the entry, or every peer
        that leaves would look like damage.
        """
        if event.kind != rtnl.RTM_DELNEIGH:
            return event.port in self._own_ports
        family, index, _ = NDMSG.unpack_from(event.body)
        address, mac = _neighbour_in(event)
        key = mac if family == socket.AF_BRIDGE or address is None else address
        return link_name(index) == TUNNEL_NAME and not self._network.needs_tunnel_entry(key)


def _is_pod_link(name: str | None) -> bool:
    """Whether a link is a pod's. One that has gone counts too; if it was not, its own event says so."""
    return name is None or name.startswith(POD_LINK_PREFIX)


def _link_scope(event: NetlinkMessage) -> int | None:
    name = nlmsg.text(nlmsg.attributes(event.body[IFINFOMSG.size :]).get(rtnl_read.IFLA_IFNAME))
    return None if _is_pod_link(name) else WHOLE_NODE


def _address_scope(event: NetlinkMessage) -> int | None:
    _, _, address_scope, index = IFADDRMSG.unpack_from(event.body)
    if address_scope != _GLOBAL_SCOPE:
        return None
    if _is_pod_link(link_name(index)):
        return index if event.kind == rtnl.RTM_DELADDR else None
    return WHOLE_NODE


def _route_scope(event: NetlinkMessage) -> int | None:
    _, prefix_length, table, protocol, _ = RTMSG.unpack_from(event.body)
    found = nlmsg.attributes(event.body[RTMSG.size :])
    if not prefix_length or table in ENCRYPTION_TABLES:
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


def _rule_scope(_event: NetlinkMessage) -> int:
    return OTHERS_ROUTES


def _neighbour_scope(event: NetlinkMessage) -> int | None:
    family, index, state = NDMSG.unpack_from(event.body)
    name, is_deletion = link_name(index), event.kind == rtnl.RTM_DELNEIGH
    if family == socket.AF_BRIDGE:
        return WHOLE_NODE if name == TUNNEL_NAME and (is_deletion or not _is_correct_remote(event)) else None
    if state & (NUD_NOARP | NUD_STALE):  # entries that the kernel learned itself come and go
        return None
    if name == TUNNEL_NAME:
        return WHOLE_NODE if is_deletion or event.port else None
    return index if is_deletion and _is_pod_link(name) else None


def _is_correct_remote(event: NetlinkMessage) -> bool:
    """Whether an FDB entry is one that we would write. Its event does not say who wrote it."""
    remote, mac = _neighbour_in(event)
    return remote is not None and mac == tunnel_mac(remote)


def _neighbour_in(event: NetlinkMessage) -> tuple[Address | None, str]:
    found = nlmsg.attributes(event.body[NDMSG.size :])
    return rtnl_read.unpack_address(found.get(NDA_DST)), found.get(NDA_LLADDR, b"").hex(":")


def _tc_scope(event: NetlinkMessage) -> int | None:
    index, filter_info = _TCMSG.unpack_from(event.body)
    if event.kind == rtnl.RTM_NEWTFILTER and filter_info >> 16 != FILTER_PRIORITY:
        return None
    return index if _is_pod_link(link_name(index)) else WHOLE_NODE


# Each function gives the scope of an event, or None for one that does not concern the agent.
_SCOPE_BY_EVENT: dict[int, Callable[[NetlinkMessage], int | None]] = {
    **dict.fromkeys((rtnl.RTM_NEWLINK, rtnl.RTM_DELLINK), _link_scope),
    **dict.fromkeys((rtnl.RTM_NEWADDR, rtnl.RTM_DELADDR), _address_scope),
    **dict.fromkeys((rtnl.RTM_NEWROUTE, rtnl.RTM_DELROUTE), _route_scope),
    **dict.fromkeys((rtnl.RTM_NEWRULE, rtnl.RTM_DELRULE), _rule_scope),
    **dict.fromkeys((rtnl.RTM_NEWNEIGH, rtnl.RTM_DELNEIGH), _neighbour_scope),
    **dict.fromkeys((rtnl.RTM_DELQDISC, rtnl.RTM_NEWTFILTER, rtnl.RTM_DELTFILTER), _tc_scope),
}
