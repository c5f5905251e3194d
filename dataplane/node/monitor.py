"""Noticing when someone else changes the node's network."""

import errno
import socket
import struct
import threading
from collections.abc import Callable, Iterator

from pyroute2.netlink import NLM_F_REPLACE, rtnl

from dataplane.node.netlink import link_name
from dataplane.node.tags import POD_LINK_PREFIX, ROUTE_PROTOCOL, TUNNEL_NAME

_GROUPS = (
    rtnl.RTMGRP_LINK
    | rtnl.RTMGRP_NEIGH
    | rtnl.RTMGRP_TC
    | rtnl.RTMGRP_IPV4_IFADDR
    | rtnl.RTMGRP_IPV6_IFADDR
    | rtnl.RTMGRP_IPV4_ROUTE
    | rtnl.RTMGRP_IPV6_ROUTE
)
_HEADER = struct.Struct("=IHHII")
_ROUTE_LINK_ATTRIBUTE = 4
_LINK_NAME_ATTRIBUTE = 3
_LOCAL_TABLE = 255


class Monitor:
    """Calls `disturbed` from a thread of its own. Pods that come and go disturb nothing.

    It reads the few fields that it needs itself: a busy node sends many events, and pyroute2 would
    spend most of the agent's idle time decoding them.
    """

    def __init__(self, own_port: int, disturbed: Callable[[], None]) -> None:
        self._own_port, self._disturbed = own_port, disturbed
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._socket.bind((0, _GROUPS))
        threading.Thread(target=self._watch, name="netlink-monitor", daemon=True).start()

    def _watch(self) -> None:
        while True:
            try:
                event = self._socket.recv(1 << 16)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                self._disturbed()  # events were lost
                continue
            _, kind, flags, _, port = _HEADER.unpack_from(event)
            if port != self._own_port and _matters(kind, flags, event[_HEADER.size :]):
                self._disturbed()


def _matters(kind: int, flags: int, body: bytes) -> bool:
    if kind in (rtnl.RTM_NEWROUTE, rtnl.RTM_DELROUTE):
        return _route_matters(kind, flags, body)
    if kind in (rtnl.RTM_NEWLINK, rtnl.RTM_DELLINK):
        name = dict(_attributes(body[16:])).get(_LINK_NAME_ATTRIBUTE, b"")
        return not name.startswith(POD_LINK_PREFIX.encode())
    if (name_now := link_name(*struct.unpack_from("=4xI", body))) is None:
        return False
    if kind == rtnl.RTM_NEWADDR:
        return not name_now.startswith(POD_LINK_PREFIX)
    if kind == rtnl.RTM_DELNEIGH:
        return name_now.startswith((POD_LINK_PREFIX, TUNNEL_NAME))
    return kind in (rtnl.RTM_DELADDR, rtnl.RTM_DELQDISC, rtnl.RTM_DELTFILTER)


def _route_matters(kind: int, flags: int, body: bytes) -> bool:
    table, protocol = body[4], body[5]
    link = dict(_attributes(body[12:])).get(_ROUTE_LINK_ATTRIBUTE)
    name = link_name(*struct.unpack("=I", link)) if link else ""
    if name is None or table == _LOCAL_TABLE:
        return False
    if protocol == ROUTE_PROTOCOL:
        return bool(kind == rtnl.RTM_DELROUTE)
    return not name.startswith(POD_LINK_PREFIX) or bool(flags & NLM_F_REPLACE)


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    while len(data) >= 4:
        length, kind = struct.unpack_from("=HH", data)
        yield kind, data[4:length]
        data = data[max(4, (length + 3) & ~3) :]
