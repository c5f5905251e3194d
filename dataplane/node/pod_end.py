"""The pod's end of its veth, which is set up inside the pod's namespace."""

import errno
import socket
import time
from collections.abc import Collection, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from pyroute2 import IPRoute

from dataplane.addresses import SOCKET_FAMILY, Address, parse_address
from dataplane.errors import DataplaneError
from dataplane.kernel import netns, sysctl
from dataplane.kernel.links import index_of
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.rtnl_read import MAIN_TABLE, FoundRoute, look_up_route
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.shaping import RateLimit, put_limit, read_limits
from dataplane.node.veth import GONE, IPV6_SETTINGS, Lease, Netns, Veth, delete_address

_LOCAL_ROUTE_SECONDS = 2.0
_SOURCE_TABLE_BASE = 10000  # plus the link's index in the pod
_SOURCE_RULE_PRIORITY = 1000


class PodEndState(NamedTuple):
    """What a pod's end of the veth shows."""

    interface: str
    mac: str = ""
    leases: tuple[Lease, ...] = ()
    route_mtu: int = 0
    limit: RateLimit | None = None


class PodEnd:
    """A pod's namespace, with a netlink socket in it."""

    def __init__(self, namespace: Netns) -> None:
        if not namespace.is_reachable():
            raise DataplaneError(f"the pod's network namespace is no longer at {namespace.path!r}")
        self._path = Path(namespace.path)
        with netns.entered(self._path):
            self._netlink = IPRoute()

    def close(self) -> None:
        self._netlink.close()

    def index_of(self, interface: str) -> int:
        with netns.entered(self._path):
            return index_of(interface)

    def spare_metrics(self) -> dict[int, int]:
        """Per family, a metric that loses to every default route that the pod has; 0 if it has none."""
        metrics = {4: 0, 6: 0}
        with explained("read the pod's routes"):
            for route in self._netlink.route("dump", dst_len=0, table=MAIN_TABLE):
                for version, family in SOCKET_FAMILY.items():
                    if route["family"] == family:
                        metrics[version] = max(metrics[version], (route.get("priority") or 0) + 1)
        return metrics

    def configure(self, veth: Veth) -> None:
        with netns.entered(self._path):
            index = socket.if_nametoindex(veth.interface)
            for name, value in _pod_sysctls(veth).items():
                sysctl.ensure(name, value)
        self._limit_egress(veth)
        with explained(f"configure {veth.interface} in the pod"), self._writer() as writer:
            self._netlink.link("set", index=index, state="up")
            for lease in veth.leases:
                writer.put_address(index, parse_address(lease.address))
                writer.add_default_route(
                    index, parse_address(lease.gateway), MAIN_TABLE, lease.metric, veth.route_mtu
                )
                if lease.metric:
                    self._route_by_source(writer, index, lease, veth.route_mtu)
        self.pin_gateways(veth, index)
        for lease in veth.leases:
            if lease.version == 6:
                self._await_local_route(parse_address(lease.address))

    def _writer(self) -> closing[Writer]:
        with netns.entered(self._path):
            return closing(Writer())

    def _await_local_route(self, address: Address) -> None:
        """Even without duplicate detection, the kernel makes an IPv6 address local only from a work queue."""
        deadline = time.monotonic() + _LOCAL_ROUTE_SECONDS
        while time.monotonic() < deadline:
            if isinstance(route := look_up_route(self._netlink, address), FoundRoute) and route.is_local:
                return
            time.sleep(0.001)

    def _limit_egress(self, veth: Veth) -> None:
        if veth.egress:
            put_limit(self._netlink, self.index_of(veth.interface), veth.egress, veth.mtu)

    def pin_gateways(self, veth: Veth, index: int) -> None:
        with explained(f"set the neighbours of {veth.interface} in the pod"), self._writer() as writer:
            for lease in veth.leases:
                writer.put_neighbour(index, parse_address(lease.gateway), veth.host_mac)

    def _route_by_source(self, writer: Writer, index: int, lease: Lease, mtu: int) -> None:
        """Replies must leave by this interface: on the pod's first one, their source looks forged."""
        writer.add_default_route(
            index, parse_address(lease.gateway), _SOURCE_TABLE_BASE + index, lease.metric, mtu
        )
        self._add_rule(index, lease)

    def _add_rule(self, index: int, lease: Lease) -> None:
        with explained("add a routing rule in the pod", tolerate=(errno.EEXIST,)):
            self._netlink.rule("add", table=_SOURCE_TABLE_BASE + index, **_source_rule(lease))

    def renumber(self, veth: Veth, dropped: Collection[Lease]) -> None:
        """Give a running pod exactly these leases. It can be repeated."""
        index, preferred = self.index_of(veth.interface), {lease.version: lease for lease in veth.leases}
        gateways = {lease.gateway for lease in (*veth.leases, *dropped)}
        with explained(f"renumber {veth.interface} in the pod"), self._writer() as writer:
            for lease in preferred.values():
                writer.put_address(index, parse_address(lease.address))
                writer.put_host_route(index, parse_address(lease.gateway))
                if lease.metric:
                    self._add_rule(index, lease)
            self.pin_gateways(veth, index)
            routes = self._default_routes(index, gateways)
            for gateway, (table, metric) in routes:
                if successor := preferred.get(gateway.version):
                    via = parse_address(successor.gateway)
                    writer.put_default_route(index, via, table, metric, veth.route_mtu)
                else:
                    family = SOCKET_FAMILY[gateway.version]
                    self._netlink.route("del", family=family, oif=index, table=table, priority=metric)
            for version in preferred.keys() - {gateway.version for gateway, _ in routes}:
                self._restore_default_routes(index, preferred[version], veth.route_mtu)
            for lease in set(veth.leases).difference(preferred.values()):
                if lease.version == 4:  # it sends from the address that the link has had longest
                    delete_address(self._netlink, index, lease.address)
                writer.put_address(index, parse_address(lease.address), deprecated=lease.version == 6)
        for lease in dropped:
            delete_address(self._netlink, index, lease.address)
        self.remove_rules(dropped)
        for lease in preferred.values():
            if lease.version == 6:
                self._await_local_route(parse_address(lease.address))

    def _restore_default_routes(self, index: int, lease: Lease, mtu: int) -> None:
        """For a family of which the pod had no address for a while. Another interface's route stays."""
        route = {"family": SOCKET_FAMILY[lease.version], "oif": index, "gateway": lease.gateway}
        for table in (MAIN_TABLE, _SOURCE_TABLE_BASE + index) if lease.metric else (MAIN_TABLE,):
            with explained("add a default route in the pod", tolerate=(errno.EEXIST,)):
                self._netlink.route("add", table=table, priority=lease.metric, metrics={"mtu": mtu}, **route)

    def remove_rules(self, leases: Iterable[Lease]) -> None:
        """All else in the pod goes with the link."""
        for lease in leases:
            if lease.metric:
                with explained("remove a routing rule in the pod", tolerate=GONE):
                    self._netlink.rule("del", **_source_rule(lease))

    def set_mtu(self, veth: Veth) -> None:
        with explained(f"set the MTU of {veth.interface} in the pod"):
            self._set_route_mtu(veth)  # first, so that the pod never sends more than it may
            self._netlink.link("set", ifname=veth.interface, mtu=veth.mtu)
            self._set_route_mtu(veth)  # IPv6 raises a route's MTU with its link's
        self._limit_egress(veth)  # its burst must hold a whole frame

    def _set_route_mtu(self, veth: Veth) -> None:
        index = self.index_of(veth.interface)
        with self._writer() as writer:
            for gateway, place in self._default_routes(index, [lease.gateway for lease in veth.leases]):
                writer.put_default_route(index, gateway, *place, veth.route_mtu)

    def _default_routes(self, index: int, gateways: Collection[str]) -> list[tuple[Address, tuple[int, int]]]:
        """Each one's gateway, table and metric, wherever a chained plugin has left them."""
        return [
            (parse_address(route.get("gateway")), (route.get("RTA_TABLE"), route.get("priority") or 0))
            for route in self._netlink.route("dump", dst_len=0, oif=index)
            if route.get("gateway") in gateways
        ]

    def read_end(self, index: int) -> PodEndState:
        with explained("read a link of the pod"):
            link = self._netlink.link("get", index=index)[0]
            entries = list(self._netlink.addr("dump", index=index))
            routes = [
                each for each in self._netlink.route("dump", dst_len=0, oif=index) if each.get("gateway")
            ]
        with netns.entered(self._path):
            limit = read_limits().get(index)
        leases = (_lease_among(entries, routes, version, index) for version in SOCKET_FAMILY)
        mtu = max((route.get(("metrics", "mtu")) or 0 for route in routes), default=0)
        return PodEndState(link.get("ifname"), link.get("address"), tuple(filter(None, leases)), mtu, limit)

    def read_mac(self, veth: Veth) -> str:
        with explained(f"read {veth.interface} in the pod"):
            return str(self._netlink.link("get", ifname=veth.interface)[0].get("address"))

    def find_fault(self, veth: Veth) -> str | None:
        """Routes are not judged, since chained plugins may move them."""
        if not (index := self.index_of(veth.interface)):
            return f"the pod has no {veth.interface}"
        with explained(f"read {veth.interface} in the pod"):
            if self._netlink.link("get", index=index)[0]["state"] != "up":
                return f"{veth.interface} is down in the pod"
            held = {entry.get("address") for entry in self._netlink.addr("dump", index=index)}
        lost = [lease.address for lease in veth.leases if lease.address not in held]
        return f"{veth.interface} in the pod has lost {' and '.join(lost)}" if lost else None


def _pod_sysctls(veth: Veth) -> dict[str, str]:
    conf = f"ipv6/conf/{veth.interface}"
    quiet = {f"{conf}/accept_ra": "0", f"{conf}/accept_dad": "0"}  # no solicitations that nobody answers
    if veth.has_ipv6:
        return {**quiet, f"{conf}/disable_ipv6": "0", "ipv6/conf/lo/disable_ipv6": "0"}
    return quiet if (IPV6_SETTINGS / "conf" / veth.interface).exists() else {}


def _lease_among(addresses: list[Any], default_routes: list[Any], version: int, index: int) -> Lease | None:
    single = (SOCKET_FAMILY[version], 32 if version == 4 else 128)
    own = [each.get("address") for each in addresses if (each["family"], each["prefixlen"]) == single]
    routes = [route for route in default_routes if route["family"] == SOCKET_FAMILY[version]]
    by_source = (
        route.get("priority") for route in routes if route.get("RTA_TABLE") == _SOURCE_TABLE_BASE + index
    )
    return Lease(own[0], routes[0].get("gateway"), next(by_source, 0) or 0) if own and routes else None


def _source_rule(lease: Lease) -> dict[str, object]:
    return {
        "family": SOCKET_FAMILY[lease.version],
        "src": lease.address,
        "src_len": lease.prefix_length,
        "priority": _SOURCE_RULE_PRIORITY,
    }
