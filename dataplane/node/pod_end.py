"""The pod's end of its veth, which is set up inside the pod's namespace."""

import errno
import socket
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from pyroute2 import IPRoute

from dataplane.addresses import SOCKET_FAMILY, Address, parse_address
from dataplane.errors import DataplaneError
from dataplane.kernel import netns, rtnl_read, sysctl
from dataplane.kernel.links import index_of
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.rtnl_read import (
    MAIN_TABLE,
    DefaultRoute,
    FoundRoute,
    GsoLimits,
    LinkAddress,
    look_up_route,
)
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.shaping import RateLimit, put_limit, read_limits
from dataplane.node.veth import GONE, IPV6_SETTINGS, Lease, Netns, Veth, delete_address

_LOCAL_ROUTE_SECONDS = 2.0
_SOURCE_TABLE_BASE = 10000  # plus the link's index in the pod
_SOURCE_RULE_PRIORITY = 1000


class PodEndState(NamedTuple):
    """What can be read back from a pod's end of the veth."""

    interface: str
    mac: str = ""
    leases: tuple[Lease, ...] = ()
    route_mtu: int = 0
    limit: RateLimit | None = None


class PodEnd:
    """Configures and reads a pod's end of its veth. Its sockets hold the pod's namespace until `close`."""

    def __init__(self, namespace: Netns) -> None:
        if not namespace.is_reachable():
            raise DataplaneError(f"the pod's network namespace is no longer at {namespace.path!r}")
        self._path = Path(namespace.path)
        with netns.entered(self._path):
            self._iproute, self._writer = IPRoute(), Writer()

    def close(self) -> None:
        self._iproute.close()
        self._writer.close()

    def index_of(self, interface: str) -> int:
        with netns.entered(self._path):
            return index_of(interface)

    def unused_metrics(self) -> dict[int, int]:
        """For each IP version, a metric above those of the pod's default routes, or 0 if it has none."""
        metrics = {4: 0, 6: 0}
        with netns.entered(self._path):
            for route in rtnl_read.default_routes():
                if route.table == MAIN_TABLE:
                    metrics[route.version] = max(metrics[route.version], route.metric + 1)
        return metrics

    def configure(self, veth: Veth) -> None:
        """Bring the pod's end up, with its sysctls, rate limit, addresses, routes and neighbours."""
        with netns.entered(self._path):
            index = socket.if_nametoindex(veth.interface)
            for name, value in _pod_sysctls(veth).items():
                sysctl.ensure(name, value)
        self._limit_egress(veth)
        with explained(f"configure {veth.interface} in the pod"):
            self._iproute.link("set", index=index, state="up")
            for lease in veth.leases:
                self._writer.put_address(index, parse_address(lease.address))
                gateway = parse_address(lease.gateway)
                for table in _tables_of(lease, index):
                    self._writer.add_gateway_route(index, gateway, table, lease.metric)
                    self._writer.add_default_route(index, gateway, table, lease.metric, veth.route_mtu)
                if lease.metric:
                    self._add_rule(index, lease)
        self.set_gateway_neighbours(veth, index)
        for lease in veth.leases:
            if lease.version == 6:
                self._await_local_route(parse_address(lease.address))

    def _await_local_route(self, address: Address) -> None:
        """Wait until an IPv6 address works.

        Even without duplicate detection, the kernel makes an IPv6 address local only from a work queue.
        """
        deadline = time.monotonic() + _LOCAL_ROUTE_SECONDS
        with netns.entered(self._path):
            while time.monotonic() < deadline:
                if isinstance(route := look_up_route(address), FoundRoute) and route.is_local:
                    return
                time.sleep(0.001)

    def _limit_egress(self, veth: Veth) -> None:
        if veth.egress:
            put_limit(self._writer, self.index_of(veth.interface), veth.egress, veth.mtu)

    def set_gateway_neighbours(self, veth: Veth, index: int) -> None:
        """Give the pod a permanent neighbour entry for each gateway, with the MAC of the node's end."""
        with explained(f"set the neighbours of {veth.interface} in the pod"):
            for lease in veth.leases:
                self._writer.put_neighbour(index, parse_address(lease.gateway), veth.host_mac)

    def _add_rule(self, index: int, lease: Lease) -> None:
        with explained("add a routing rule in the pod", tolerate=(errno.EEXIST,)):
            self._iproute.rule("add", table=_SOURCE_TABLE_BASE + index, **_source_rule(lease))

    def renumber(self, veth: Veth, dropped: Collection[Lease]) -> None:
        """Give a running pod exactly the leases of `veth`, and take `dropped` away. It can be repeated."""
        index, preferred = self.index_of(veth.interface), {lease.version: lease for lease in veth.leases}
        gateways = {lease.gateway for lease in (*veth.leases, *dropped)}
        with explained(f"renumber {veth.interface} in the pod"):
            for lease in preferred.values():
                self._writer.put_address(index, parse_address(lease.address))
                self._writer.put_host_route(index, parse_address(lease.gateway))
                if lease.metric:
                    self._add_rule(index, lease)
            self.set_gateway_neighbours(veth, index)
            routes = self._default_routes(index, gateways)
            for route in routes:
                if successor := preferred.get(route.version):
                    via = parse_address(successor.gateway)
                    self._writer.put_default_route(index, via, route.table, route.metric, veth.route_mtu)
                else:
                    self._writer.delete_default_route(index, route.version, route.table, route.metric)
            for version in preferred.keys() - {route.version for route in routes}:
                self._restore_default_routes(index, preferred[version], veth.route_mtu)
            for lease in set(veth.leases).difference(preferred.values()):
                if lease.version == 4:  # IPv4 sends from a link's oldest address, so add this one anew
                    delete_address(self._writer, index, lease.address)
                self._writer.put_address(index, parse_address(lease.address), deprecated=lease.version == 6)
        for lease in dropped:
            delete_address(self._writer, index, lease.address)
        self.remove_rules(dropped)
        for lease in preferred.values():
            if lease.version == 6:
                self._await_local_route(parse_address(lease.address))

    def _restore_default_routes(self, index: int, lease: Lease, mtu: int) -> None:
        """Add the default routes of a family that the pod lacked for a while. Another interface's stays."""
        for table in _tables_of(lease, index):
            with explained("add a default route in the pod", tolerate=(errno.EEXIST,)):
                self._writer.add_default_route(index, parse_address(lease.gateway), table, lease.metric, mtu)

    def remove_rules(self, leases: Iterable[Lease]) -> None:
        """Remove these leases' routing rules. All else in the pod goes with the link."""
        for lease in leases:
            if lease.metric:
                with explained("remove a routing rule in the pod", tolerate=GONE):
                    self._iproute.rule("del", **_source_rule(lease))

    def set_gso_limits(self, veth: Veth, limits: GsoLimits) -> None:
        with explained(f"set the GSO limits of {veth.interface} in the pod"):
            self._writer.set_gso_limits(self.index_of(veth.interface), limits)

    def set_mtu(self, veth: Veth) -> None:
        with explained(f"set the MTU of {veth.interface} in the pod"):
            self._set_route_mtu(veth)  # first, so that the pod never sends more than it may
            self._iproute.link("set", ifname=veth.interface, mtu=veth.mtu)
            self._set_route_mtu(veth)  # IPv6 raises a route's MTU with its link's
        self._limit_egress(veth)  # its burst must hold a whole frame

    def _set_route_mtu(self, veth: Veth) -> None:
        index = self.index_of(veth.interface)
        for route in self._default_routes(index, [lease.gateway for lease in veth.leases]):
            if route.gateway:
                self._writer.put_default_route(
                    index, route.gateway, route.table, route.metric, veth.route_mtu
                )

    def _default_routes(self, index: int, gateways: Collection[str]) -> list[DefaultRoute]:
        """The link's default routes by these gateways, in whatever table a chained plugin has left them."""
        with netns.entered(self._path):
            routes = rtnl_read.default_routes()
        return [route for route in routes if route.ifindex == index and str(route.gateway) in gateways]

    def read_end(self, index: int) -> PodEndState:
        with explained("read a link of the pod"), netns.entered(self._path):
            link = rtnl_read.link_at(index)
            addresses = [each for each in rtnl_read.link_addresses() if each.ifindex == index]
            routes = [each for each in rtnl_read.default_routes() if each.ifindex == index and each.gateway]
            limit = read_limits().get(index)
        leases = (_lease_among(addresses, routes, version, index) for version in SOCKET_FAMILY)
        mtu = max((route.mtu for route in routes), default=0)
        return PodEndState(link.name, link.mac, tuple(filter(None, leases)), mtu, limit)

    def read_mac(self, veth: Veth) -> str:
        with explained(f"read {veth.interface} in the pod"), netns.entered(self._path):
            return rtnl_read.link_named(veth.interface).mac

    def find_fault(self, veth: Veth) -> str | None:
        """Describe the first way in which the pod's end differs from `veth`, if it does.

        Routes are not checked, since chained plugins may move them.
        """
        if not (index := self.index_of(veth.interface)):
            return f"the pod has no {veth.interface}"
        with explained(f"read {veth.interface} in the pod"), netns.entered(self._path):
            if not rtnl_read.link_at(index).is_up:
                return f"{veth.interface} is down in the pod"
            held = rtnl_read.addresses()
        lost = [lease.address for lease in veth.leases if (index, lease.address) not in held]
        return f"{veth.interface} in the pod has lost {' and '.join(lost)}" if lost else None


def _pod_sysctls(veth: Veth) -> dict[str, str]:
    conf = f"ipv6/conf/{veth.interface}"
    quiet = {f"{conf}/accept_ra": "0", f"{conf}/accept_dad": "0"}  # no solicitations that nobody answers
    if veth.has_ipv6:
        return {**quiet, f"{conf}/disable_ipv6": "0", "ipv6/conf/lo/disable_ipv6": "0"}
    return quiet if (IPV6_SETTINGS / "conf" / veth.interface).exists() else {}


def _tables_of(lease: Lease, index: int) -> tuple[int, ...]:
    """The routing tables that hold a default route for this lease.

    A pod's second interface also gets a table of its own, chosen by source address. Its replies would
    otherwise leave by the first interface, where their source looks forged.
    """
    return (MAIN_TABLE, _SOURCE_TABLE_BASE + index) if lease.metric else (MAIN_TABLE,)


def _lease_among(
    addresses: list[LinkAddress], default_routes: list[DefaultRoute], version: int, index: int
) -> Lease | None:
    """The lease of one family that a link's addresses and default routes show, if they show one."""
    single = (version, 32 if version == 4 else 128)
    own = [each.address for each in addresses if (each.address.version, each.prefix_length) == single]
    routes = [route for route in default_routes if route.version == version]
    metric = next((route.metric for route in routes if route.table == _SOURCE_TABLE_BASE + index), 0)
    return Lease(str(own[0]), str(routes[0].gateway), metric) if own and routes else None


def _source_rule(lease: Lease) -> dict[str, object]:
    return {
        "family": SOCKET_FAMILY[lease.version],
        "src": lease.address,
        "src_len": lease.prefix_length,
        "priority": _SOURCE_RULE_PRIORITY,
    }
