"""The two routing tables that lead into the WireGuard link, and the rules that put them before `main`.

One has the peers' pod CIDRs, and serves every packet. The other has the peers' own addresses, and serves only
what this node's pods send, so traffic between the nodes themselves never depends on a key.
"""

import errno
from collections.abc import Collection, Iterable
from enum import IntEnum
from ipaddress import ip_network
from typing import Any, NamedTuple

from pyroute2 import IPRoute

from dataplane.addresses import DEFAULT_ROUTE, SOCKET_FAMILY, Network
from dataplane.kernel import rtnl_read
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.tags import FROM_PODS_TABLE, ROUTE_PROTOCOL, TO_PODS_TABLE
from dataplane.node.paths import Route
from dataplane.node.tables import SyncedTable

TABLES = (TO_PODS_TABLE, FROM_PODS_TABLE)


class Purpose(IntEnum):
    """What a route is for. The value is its metric."""

    ENCRYPT = 1
    ENCRYPT_RANGE = 2  # WireGuard drops what is for no peer, but a Service's address is translated first
    REFUSE = 3  # an unreachable route, which outlives the link


class RouteKey(NamedTuple):
    """What tells one route of the two tables from another."""

    table: int
    destination: Network
    metric: int

    def __str__(self) -> str:
        return f"{self.destination} table {self.table} metric {self.metric:d}"


class EncryptionRoutes(SyncedTable[RouteKey, Route]):
    """The routes of both tables."""

    noun = "encryption route"

    def read(self) -> dict[RouteKey, Route]:
        found = rtnl_read.routes(lambda _, table, protocol: table in TABLES and protocol == ROUTE_PROTOCOL)
        return {RouteKey(each.table, each.destination, each.metric): Route.of(each) for each in found}

    def _put(self, key: RouteKey, value: Route) -> None:
        self._writer.put_route(key.destination, *value, key.table, key.metric)

    def _delete(self, key: RouteKey) -> None:
        self._writer.delete_route(key.destination, key.table, key.metric)


class Rule(NamedTuple):
    """A routing rule, whose priority is its table's number."""

    table: int
    source: Network


def rules_for(versions: Iterable[int], pod_cidrs: Iterable[Network]) -> set[Rule]:
    return {
        *(Rule(TO_PODS_TABLE, ip_network(DEFAULT_ROUTE[version])) for version in versions),
        *(Rule(FROM_PODS_TABLE, cidr) for cidr in pod_cidrs),
    }


def read_rules(iproute: IPRoute) -> set[Rule]:
    return {
        Rule(table, ip_network((source, rule["src_len"]) if source else DEFAULT_ROUTE[version]))
        for version, family in SOCKET_FAMILY.items()
        for rule in iproute.get_rules(family=family)
        for table, source in [(rule.get("FRA_TABLE"), rule.get("FRA_SRC"))]
        if table in TABLES and rule.get("FRA_PROTOCOL") == ROUTE_PROTOCOL
    }


def write_rules(iproute: IPRoute, wanted: Collection[Rule]) -> None:
    """Make the kernel's rules for the two tables equal to `wanted`."""
    with explained("write the routing rules of encryption", tolerate=(errno.ENOENT,)):
        found = read_rules(iproute)
        for rule in set(wanted) - found:
            iproute.rule("add", **_arguments(rule))
        for rule in found.difference(wanted):
            iproute.rule("del", **_arguments(rule))


def _arguments(rule: Rule) -> dict[str, Any]:
    table, source = rule
    match = {"src": str(source.network_address), "src_len": source.prefixlen} if source.prefixlen else {}
    family = SOCKET_FAMILY[source.version]
    return {"family": family, "priority": table, "table": table, "protocol": ROUTE_PROTOCOL, **match}
