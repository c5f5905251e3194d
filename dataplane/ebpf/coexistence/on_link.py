"""Routing the node's own connections to Service addresses that lie in one of its subnets.

The kernel would look for a neighbour with such an address before any hook saw the packet, and under
MetalLB there is none. So a routing rule for each frontend leads to a made-up gateway on the same link.
"""

import errno
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from functools import partial
from ipaddress import ip_address
from typing import Any

from pyroute2 import IPRoute

from dataplane.addresses import SOCKET_FAMILY, Address, parse_address
from dataplane.errors import DataplaneError
from dataplane.kernel import rtnl_read
from dataplane.kernel.links import index_of
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.tags import ROUTE_PROTOCOL, ROUTE_TABLE, RULE_PRIORITY, TUNNEL_NAME
from dataplane.leftover import Leftover
from dataplane.limits import Limits
from dataplane.problems import Problems
from dataplane.state import Frontend, FrontendKey, LocalNode, Protocol, Uplink

_GATEWAYS = {4: ip_address("169.254.219.1"), 6: ip_address("fe80::db:db")}
_GONE = (errno.ENOENT, errno.ESRCH, errno.ENODEV)


class OnLinkFrontends:
    """Keeps the rules, routes and neighbours for the frontends that lie in the node's subnets.

    `frontends` is a live view of those in force. Nothing is written before the first `repair`.
    """

    def __init__(
        self, iproute: IPRoute, frontends: Collection[FrontendKey], problems: Problems, limits: Limits
    ) -> None:
        self._iproute, self._frontends, self._problems, self._limits = iproute, frontends, problems, limits
        self._node = LocalNode((), frozenset(), (), None, frozenset())
        self._wanted: dict[FrontendKey, Uplink] = {}
        self._is_active = False

    def set_node(self, node: LocalNode) -> None:
        former, self._node = self._node, node
        if (former.on_link, former.uplinks, former.addresses) != (node.on_link, node.uplinks, node.addresses):
            self._wanted = self._links_of(self._frontends)

    def update(self, changes: Mapping[FrontendKey, Frontend | None]) -> None:
        former = {key: self._wanted.pop(key) for key in changes if key in self._wanted}
        now = self._links_of(key for key in changes if key in self._frontends)
        self._wanted |= now
        if self._is_active and now != former:
            self.repair()

    def repair(self) -> None:
        self._is_active = True
        keys = sorted(self._wanted, key=str)[: self._limits.on_link_frontends]
        lines = []
        if len(keys) < len(self._wanted):
            flag = self._limits.flag("on_link_frontends")
            lines.append(f"the node may not reach some Service addresses in its subnets; raise {flag}")
        try:
            _write(self._iproute, {key: self._wanted[key] for key in keys})
        except DataplaneError as error:
            lines.append(str(error))
        self._problems.set(self, *lines)

    def _links_of(self, keys: Iterable[FrontendKey]) -> dict[FrontendKey, Uplink]:
        links = {link.ifindex: link for link in self._node.uplinks if link.mac}
        widest_first = sorted(self._node.on_link, key=lambda entry: entry[0].prefixlen)
        subnets = [(network, links[index]) for network, index in widest_first if index in links]
        return {
            key: link
            for key in keys
            for network, link in subnets
            if key.address in network and key.address not in self._node.addresses
        }


def leftovers(iproute: IPRoute) -> list[Leftover]:
    is_present = _rules(iproute) or _routes() or _gateways()
    return [Leftover("routing table", str(ROUTE_TABLE), partial(_write, iproute, {}))] if is_present else []


def withdraw(keys: Collection[FrontendKey]) -> None:
    """Deletes the rules of frontends that have left the map.

    The made-up gateway would swallow their packets.
    """
    with IPRoute() as iproute, explained("stop routing a Service address", tolerate=_GONE):
        for key in _rules(iproute).intersection(keys):
            iproute.rule("del", **_rule(key))


def _write(iproute: IPRoute, wanted: Mapping[FrontendKey, Uplink]) -> None:
    """Makes the kernel match `wanted`, in an order in which no rule leads to a missing route or gateway."""
    links = {key.address: link for key, link in wanted.items()}
    gateways = {(link.ifindex, _GATEWAYS[address.version]): link.mac for address, link in links.items()}
    with (
        explained("route Service addresses in the node's subnets", tolerate=_GONE),
        closing(Writer()) as writer,
    ):
        rules = _rules(iproute)
        for key in rules - wanted.keys():
            iproute.rule("del", **_rule(key))
        for address in _routes() - links.keys():
            writer.delete_frontend_route(address)
        for place in _gateways() - gateways.keys():
            writer.delete_neighbour(*place)
        for place, mac in gateways.items():
            writer.put_neighbour(*place, mac)
        for address, link in links.items():
            writer.put_frontend_route(
                address, link.ifindex, _GATEWAYS[address.version], link.source_towards(address)
            )
        for key in wanted.keys() - rules:
            iproute.rule("add", **_rule(key))


def _rule(key: FrontendKey) -> dict[str, Any]:
    return {
        "family": SOCKET_FAMILY[key.address.version],
        "priority": RULE_PRIORITY,
        "protocol": ROUTE_PROTOCOL,
        "table": ROUTE_TABLE,
        "iifname": "lo",  # only the node's own packets
        "dst": str(key.address),
        "dst_len": key.address.max_prefixlen,
        "ip_proto": key.protocol.value,
        "dport_range": f"{key.port}:{key.port}",
    }


def _rules(iproute: IPRoute) -> set[FrontendKey]:
    return {
        FrontendKey(
            parse_address(rule.get("dst")),
            int(rule.get("dport_range").partition(":")[0]),
            Protocol(rule.get("ip_proto")),
        )
        for family in SOCKET_FAMILY.values()
        for rule in iproute.get_rules(family=family)
        if (rule.get("FRA_PROTOCOL"), rule.get("FRA_TABLE")) == (ROUTE_PROTOCOL, ROUTE_TABLE)
    }


def _routes() -> set[Address]:
    found = rtnl_read.routes(lambda _, *place: place == (ROUTE_TABLE, ROUTE_PROTOCOL))
    return {route.destination.network_address for route in found}


def _gateways() -> set[tuple[int, Address]]:
    entries = rtnl_read.permanent_entries(index_of(TUNNEL_NAME).__ne__)  # the tunnel has some for every peer
    return {(index, address) for index, address, _ in entries if address in _GATEWAYS.values()}
