"""The kernel tables that lead to peers: routes, and the tunnel's neighbours and remotes."""

import errno
import socket
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from pyroute2 import IPRoute

from dataplane.addresses import SOCKET_FAMILY, Address, Network
from dataplane.claims import Claims
from dataplane.errors import DataplaneError
from dataplane.node import rtnl_dump
from dataplane.node.netlink import MAIN_TABLE, explained
from dataplane.node.paths import Route
from dataplane.node.tags import ROUTE_METRIC, ROUTE_PROTOCOL
from dataplane.problems import Problems

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_GONE = (errno.ENOENT, errno.ESRCH, errno.ENODEV)
_PERMANENT = 0x80
_SELF = 2  # the link's own table, not that of a bridge above it
_ONLINK = 4


class Table(ABC, Generic[K, V]):
    """Keeps our entries of one kernel table equal to what their owners claim."""

    noun: str

    def __init__(self, netlink: IPRoute, problems: Problems) -> None:
        self._netlink, self._problems = netlink, problems
        self.claims: Claims[K, V] = Claims()
        self.failed: set[K] = set()

    def set(self, owner: str, entries: Mapping[K, V]) -> None:
        self._write(self.claims.set(owner, entries))

    def reconcile(self) -> int:
        """Compare with the kernel, and mend the differences. Returns how many there were."""
        found = self.read()
        differing = [key for key, value in self.claims.winners().items() if found.pop(key, None) != value]
        differing += found
        self._write({*differing, *self.failed})
        return len(differing)

    def _write(self, keys: Iterable[K]) -> None:
        for key in keys:
            value = self.claims.get(key)
            try:
                if value is None:
                    with explained(f"delete the {self.noun} {key}", tolerate=_GONE):
                        self._delete(key)
                else:
                    with explained(f"write the {self.noun} {key}"):
                        self._put(key, value)
            except DataplaneError as error:
                self.failed.add(key)
                self._problems.set((self.noun, key), str(error))
            else:
                self.failed.discard(key)
                self._problems.clear((self.noun, key))

    @abstractmethod
    def read(self) -> dict[K, V]: ...

    @abstractmethod
    def _put(self, key: K, value: V) -> None: ...

    @abstractmethod
    def _delete(self, key: K) -> None: ...


class Routes(Table[Network, Route]):
    """Routes to pod CIDRs. Their metric sets them apart from those to single pods."""

    noun = "route"

    def read(self) -> dict[Network, Route]:
        return read_routes()

    def _put(self, key: Network, value: Route) -> None:
        way: dict[str, Any] = {"type": "unreachable"}
        if value.via:
            way = {"gateway": str(value.via), "oif": value.ifindex}
        if value.source:
            way |= {"prefsrc": str(value.source), "flags": _ONLINK if key.version == 4 else 0}
        self._netlink.route("replace", **_identify_route(key), **way)

    def _delete(self, key: Network) -> None:
        delete_route(self._netlink, key)


def read_routes() -> dict[Network, Route]:
    return {
        found.destination: Route(found.via, found.links[0], found.source) if found.links else Route()
        for found in rtnl_dump.routes(lambda _, *place: place == (MAIN_TABLE, ROUTE_PROTOCOL))
        if found.metric == ROUTE_METRIC
    }


def delete_route(netlink: IPRoute, destination: Network) -> None:
    netlink.route("del", **_identify_route(destination), scope="nowhere", type=0)


def _identify_route(destination: Network) -> dict[str, Any]:
    family = SOCKET_FAMILY[destination.version]
    return {"dst": str(destination), "family": family, "proto": ROUTE_PROTOCOL, "priority": ROUTE_METRIC}


class _TunnelTable(Table[K, V]):
    ifindex = 0

    def _dump(self, family: int) -> list[tuple[Address, str]]:
        entries = rtnl_dump.permanent_entries(self.ifindex.__eq__, family) if self.ifindex else []
        return [(address, mac) for _, address, mac in entries]


class Neighbours(_TunnelTable[Address, str]):
    noun = "tunnel neighbour"

    def read(self) -> dict[Address, str]:
        return dict(self._dump(socket.AF_UNSPEC))

    def _put(self, key: Address, value: str) -> None:
        self._netlink.neigh("replace", ifindex=self.ifindex, dst=str(key), lladdr=value, state=_PERMANENT)

    def _delete(self, key: Address) -> None:
        if self.ifindex:
            self._netlink.neigh("del", ifindex=self.ifindex, dst=str(key))


class Remotes(_TunnelTable[str, Address]):
    noun = "tunnel remote"

    def read(self) -> dict[str, Address]:
        return {mac: address for address, mac in self._dump(socket.AF_BRIDGE)}

    def _put(self, key: str, value: Address) -> None:
        self._netlink.fdb(
            "replace", ifindex=self.ifindex, lladdr=key, dst=str(value), state=_PERMANENT, flags=_SELF
        )

    def _delete(self, key: str) -> None:
        if self.ifindex:
            self._netlink.fdb("del", ifindex=self.ifindex, lladdr=key, flags=_SELF)
