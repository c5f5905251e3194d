"""The kernel tables that lead to peers: routes, and the tunnel's neighbours and remotes."""

import errno
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from pyroute2 import NetlinkError

from dataplane.addresses import Address, Network
from dataplane.claims import Claims
from dataplane.kernel import rtnl_read
from dataplane.kernel.rtnl_read import MAIN_TABLE
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.tags import ROUTE_METRIC, ROUTE_PROTOCOL
from dataplane.node.paths import Route
from dataplane.problems import Problems

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_GONE = (errno.ENOENT, errno.ESRCH, errno.ENODEV)


class SyncedTable(ABC, Generic[K, V]):
    """Keeps our entries of one kernel table equal to what their owners claim."""

    noun: str

    def __init__(self, writer: Writer, problems: Problems) -> None:
        self._writer, self._problems = writer, problems
        self.claims: Claims[K, V] = Claims()
        self.failed: set[K] = set()
        self._staged: set[K] = set()

    def stage(self, owner: str, entries: Mapping[K, V]) -> None:
        """Replace one owner's entries. The next `flush` or `reconcile` writes them."""
        self._staged.update(self.claims.set(owner, entries))

    def flush(self) -> None:
        """Write the entries that `stage` has changed."""
        staged, self._staged = self._staged, set()
        self._write(staged)

    def reconcile(self) -> int:
        """Compare with the kernel, and mend the differences. Returns how many there were."""
        found, self._staged = self.read(), set()
        differing = [key for key, value in self.claims.winners().items() if found.pop(key, None) != value]
        differing += found
        self._write({*differing, *self.failed})
        return len(differing)

    def forget_failures(self) -> None:
        while self.failed:
            self._problems.clear((self.noun, self.failed.pop()))

    def _write(self, keys: Iterable[K]) -> None:
        for key in keys:
            if fault := self._try_writing(key):
                self.failed.add(key)
                self._problems.set((self.noun, key), fault)
            elif self.failed and key in self.failed:
                self.failed.remove(key)
                self._problems.clear((self.noun, key))

    def _try_writing(self, key: K) -> str | None:
        value = self.claims.get(key)
        try:
            if value is None:
                self._delete(key)
            else:
                self._put(key, value)
        except NetlinkError as error:
            if value is not None or error.code not in _GONE:
                verb = "delete" if value is None else "write"
                return f"cannot {verb} the {self.noun} {key}: {os.strerror(error.code)}"
        return None

    @abstractmethod
    def read(self) -> dict[K, V]: ...

    @abstractmethod
    def _put(self, key: K, value: V) -> None: ...

    @abstractmethod
    def _delete(self, key: K) -> None: ...


class Routes(SyncedTable[Network, Route]):
    """The routes to pod CIDRs. Their metric sets them apart from those to single pods."""

    noun = "route"

    def read(self) -> dict[Network, Route]:
        return read_routes()

    def _put(self, key: Network, value: Route) -> None:
        self._writer.put_route(key, value.via, value.ifindex, value.source)

    def _delete(self, key: Network) -> None:
        self._writer.delete_route(key)


def read_routes() -> dict[Network, Route]:
    """Read our routes to pod CIDRs from the kernel."""
    return {
        found.destination: Route.of(found)
        for found in rtnl_read.routes(lambda _, *place: place == (MAIN_TABLE, ROUTE_PROTOCOL))
        if found.metric == ROUTE_METRIC
    }


class _TunnelTable(SyncedTable[K, V]):
    ifindex = 0

    def _dump(self, family: int) -> list[tuple[Address, str]]:
        entries = rtnl_read.permanent_entries(self.ifindex.__eq__, family) if self.ifindex else []
        return [(address, mac) for _, address, mac in entries]


class Neighbours(_TunnelTable[Address, str]):
    """The tunnel's neighbour entries, which give each next hop its MAC."""

    noun = "tunnel neighbour"

    def read(self) -> dict[Address, str]:
        return dict(self._dump(socket.AF_UNSPEC))

    def _put(self, key: Address, value: str) -> None:
        self._writer.put_neighbour(self.ifindex, key, value)

    def _delete(self, key: Address) -> None:
        if self.ifindex:
            self._writer.delete_neighbour(self.ifindex, key)


class Remotes(_TunnelTable[str, Address]):
    """The tunnel's FDB entries, which give each MAC the address of its node."""

    noun = "tunnel remote"

    def read(self) -> dict[str, Address]:
        return {mac: address for address, mac in self._dump(socket.AF_BRIDGE)}

    def _put(self, key: str, value: Address) -> None:
        self._writer.put_remote(self.ifindex, key, value)

    def _delete(self, key: str) -> None:
        if self.ifindex:
            self._writer.delete_remote(self.ifindex, key)
