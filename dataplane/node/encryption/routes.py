"""The two routing tables that lead into the WireGuard link. rules.py puts them before all others.

One has the peers' pod CIDRs, and serves every packet. The other has the peers' own addresses, and serves only
what this node's pods send, so traffic between the nodes themselves never depends on a key.
"""

from enum import IntEnum
from typing import NamedTuple

from dataplane.addresses import Network
from dataplane.kernel import rtnl_read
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
