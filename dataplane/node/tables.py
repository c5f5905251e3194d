"""The kernel tables that lead to peers: routes, and the tunnel's neighbours and remotes."""

import errno
import socket
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from ipaddress import ip_network
from typing import Any, Generic, TypeVar

from pyroute2 import IPRoute

from dataplane.addresses import SOCKET_FAMILY, Address, Network, parse_address
from dataplane.claims import Claims
from dataplane.errors import DataplaneError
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
_UNREACHABLE = 7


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
        with explained(f"read the {self.noun}s"):
            found = self.read()
        wanted = self.claims.winners()
        differing = {key for key in wanted.keys() | found.keys() if wanted.get(key) != found.get(key)}
        self._write(differing | self.failed)
        return len(differing)

    def _write(self, keys: Iterable[K]) -> None:
        for key in keys:
            value = self.claims.get(key)
            try:
                with explained(f"write the {self.noun} {key}", tolerate=_GONE if value is None else ()):
                    self._delete(key) if value is None else self._put(key, value)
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
        return {
            ip_network((found.get("dst"), found["dst_len"])): _decode_route(found)
            for found in self._netlink.route("dump", proto=ROUTE_PROTOCOL, table=MAIN_TABLE)
            if found.get("priority") == ROUTE_METRIC
        }

    def _put(self, key: Network, value: Route) -> None:
        way: dict[str, Any] = {"type": "unreachable"}
        if value.via:
            way = {"gateway": str(value.via), "oif": value.ifindex}
        if value.source:
            way |= {"prefsrc": str(value.source), "flags": _ONLINK if key.version == 4 else 0}
        self._netlink.route("replace", **_identify_route(key), **way)

    def _delete(self, key: Network) -> None:
        self._netlink.route("del", **_identify_route(key), scope="nowhere", type=0)


def _identify_route(destination: Network) -> dict[str, Any]:
    family = SOCKET_FAMILY[destination.version]
    return {"dst": str(destination), "family": family, "proto": ROUTE_PROTOCOL, "priority": ROUTE_METRIC}


def _decode_route(found: Any) -> Route:
    if found["type"] == _UNREACHABLE:
        return Route()
    via, source = (
        parse_address(text) if text else None for text in (found.get("gateway"), found.get("prefsrc"))
    )
    return Route(via, found.get("oif"), source)


class _TunnelTable(Table[K, V]):
    ifindex = 0

    def _dump(self, *families: int) -> list[Any]:
        dumps = (
            self._netlink.neigh("dump", family=f, ifindex=self.ifindex) for f in families if self.ifindex
        )
        return [found for dump in dumps for found in dump if found["state"] & _PERMANENT]


class Neighbours(_TunnelTable[Address, str]):
    noun = "tunnel neighbour"

    def read(self) -> dict[Address, str]:
        return {parse_address(n.get("dst")): n.get("lladdr") for n in self._dump(*SOCKET_FAMILY.values())}

    def _put(self, key: Address, value: str) -> None:
        self._netlink.neigh("replace", ifindex=self.ifindex, dst=str(key), lladdr=value, state=_PERMANENT)

    def _delete(self, key: Address) -> None:
        self._netlink.neigh("del", ifindex=self.ifindex, dst=str(key))


class Remotes(_TunnelTable[str, Address]):
    noun = "tunnel remote"

    def read(self) -> dict[str, Address]:
        return {
            n.get("lladdr"): parse_address(n.get("dst")) for n in self._dump(socket.AF_BRIDGE) if n.get("dst")
        }

    def _put(self, key: str, value: Address) -> None:
        self._netlink.fdb(
            "replace", ifindex=self.ifindex, lladdr=key, dst=str(value), state=_PERMANENT, flags=_SELF
        )

    def _delete(self, key: str) -> None:
        self._netlink.fdb("del", ifindex=self.ifindex, lladdr=key)
