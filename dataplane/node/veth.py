"""The point-to-point veth between a pod and its node."""

import errno
import fcntl
import hashlib
import os
import socket
import struct
import time
from collections.abc import Collection, Iterable
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from pyroute2 import IPRoute

from dataplane.addresses import SOCKET_FAMILY, Address, parse_address
from dataplane.errors import DataplaneError
from dataplane.kernel import netns, sysctl
from dataplane.kernel.iproute import MAIN_TABLE, explained
from dataplane.kernel.route_lookup import FoundRoute, look_up_route
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.shaping import RateLimit, put_limit, read_limits
from dataplane.kernel.tags import POD_LINK_PREFIX
from dataplane.state import HostPort, PodPort, Protocol

PortNumber = Annotated[int, msgspec.Meta(ge=1, le=65535)]

_MAX_LINK_NAME = 15
_LOCAL_ROUTE_SECONDS = 2.0
_SOURCE_TABLE_BASE = 10000  # plus the link's index in the pod
_SOURCE_RULE_PRIORITY = 1000
_IPV6_SETTINGS = Path("/proc/sys/net/ipv6")
_GONE = (errno.ENODEV, errno.ENOENT)
_NOT_THERE = (*_GONE, errno.ESRCH, errno.EADDRNOTAVAIL)
_SIOCGIFINDEX, _IFREQ = 0x8933, struct.Struct("=16si20x")  # name, index


class Netns(msgspec.Struct, frozen=True):
    """A namespace by path and inode. A descriptor would keep it alive after its pod."""

    path: str
    inode: int

    @classmethod
    def of_pod(cls, path: str) -> "Netns":
        own = Path("/proc/thread-self/ns/net").stat()
        try:
            found = Path(path).stat()
        except OSError as error:
            raise DataplaneError(f"the agent cannot see {path!r}: {error.strerror}") from error
        if not path.startswith("/") or found.st_dev != own.st_dev:
            raise DataplaneError(f"{path!r} is not the absolute path of a network namespace")
        if found.st_ino == own.st_ino:
            raise DataplaneError(f"{path!r} is the node's own network namespace")
        try:
            with netns.entered(Path(path)):
                return cls(path, found.st_ino)
        except OSError as error:
            cause = "it is not a network namespace" if error.errno == errno.EINVAL else error.strerror
            raise DataplaneError(f"cannot enter {path!r}: {cause}") from error

    def is_reachable(self) -> bool:
        try:
            return Netns.of_pod(self.path) == self
        except DataplaneError:
            return False


UNKNOWN_NETNS = Netns("", 0)


class Lease(msgspec.Struct, frozen=True):
    """One address of a pod. `metric` is above 0 where another interface has the pod's default route."""

    address: str
    gateway: str
    metric: int = 0

    def __post_init__(self) -> None:
        if parse_address(self.address).version != parse_address(self.gateway).version:
            raise ValueError(f"{self.address} and its gateway {self.gateway} differ in family")

    @property
    def version(self) -> int:
        return 6 if ":" in self.address else 4

    @property
    def prefix_length(self) -> int:
        return 32 if self.version == 4 else 128


class PortMapping(msgspec.Struct, frozen=True, rename="camel"):
    """A `HostPort` as it is stored. An empty `host_address` stands for all of the node's."""

    host_port: PortNumber
    pod_port: PortNumber
    protocol: Annotated[str, msgspec.Meta(pattern=f"^({'|'.join(Protocol.__members__)})$")]
    host_address: str = ""

    def __post_init__(self) -> None:
        self.parsed()  # so that a damaged state file is refused when it is read

    def parsed(self) -> HostPort:
        address = parse_address(self.host_address) if self.host_address else None
        return HostPort(address, self.host_port, self.pod_port, Protocol[self.protocol])


class Veth(msgspec.Struct, frozen=True, rename="camel"):
    """`interface` is the pod's end. `name` and `ifindex` (0 until it exists) are of the node's end.

    `ingress` limits what the node's end sends, and `egress` what the pod's does. `route_mtu` is on the
    pod's default routes, and is 0 where they have the link's. Of two `leases` of a family, the pod sends
    from the later.
    """

    name: Annotated[str, msgspec.Meta(pattern=f"^{POD_LINK_PREFIX}[0-9a-f]+$")]
    interface: str
    netns: Netns
    host_mac: str
    pod_mac: str
    mtu: int
    leases: tuple[Lease, ...]
    ifindex: int = 0
    port_mappings: tuple[PortMapping, ...] = ()
    ingress: RateLimit | None = None
    egress: RateLimit | None = None
    route_mtu: int = 0

    @property
    def port(self) -> PodPort:
        return PodPort(
            self.name,
            self.ifindex,
            self.host_mac,
            self.pod_mac,
            addresses=tuple(parse_address(lease.address) for lease in self.leases),
            shaped=self.ingress is not None,
            host_ports=tuple(mapping.parsed() for mapping in self.port_mappings),
        )

    @property
    def has_ipv6(self) -> bool:
        return any(lease.version == 6 for lease in self.leases)


class PodEnd(NamedTuple):
    """What a pod's end of the veth shows."""

    interface: str
    mac: str = ""
    leases: tuple[Lease, ...] = ()
    route_mtu: int = 0
    limit: RateLimit | None = None


def link_name(container_id: str, interface: str) -> str:
    digest = hashlib.sha256(f"{container_id}/{interface}".encode()).hexdigest()
    return (POD_LINK_PREFIX + digest)[:_MAX_LINK_NAME]


def random_mac() -> str:
    """Locally administered. udev replaces a MAC that the kernel chose, but not one that was given."""
    return (b"\x02" + os.urandom(5)).hex(":")


def index_of(name: str) -> int:
    """The index of a link in this thread's namespace, or 0.

    Python's `if_nametoindex` takes any failure for a missing link, even a lack of descriptors.
    """
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asker:
            answer = fcntl.ioctl(asker, _SIOCGIFINDEX, _IFREQ.pack(os.fsencode(name), 0))
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return 0
    return int(_IFREQ.unpack(answer)[1])


class PodSide:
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
                    _delete_address(self._netlink, index, lease.address)
                writer.put_address(index, parse_address(lease.address), deprecated=lease.version == 6)
        for lease in dropped:
            _delete_address(self._netlink, index, lease.address)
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
                with explained("remove a routing rule in the pod", tolerate=_GONE):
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

    def read_end(self, index: int) -> PodEnd:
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
        return PodEnd(link.get("ifname"), link.get("address"), tuple(filter(None, leases)), mtu, limit)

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


def create(node: IPRoute, veth: Veth) -> Veth:
    """Make the pair with both ends down, so that nothing passes yet. Returns it with its index."""
    with Path(veth.netns.path).open("rb") as namespace, explained(f"create the veth {veth.name}"):
        peer = {
            "ifname": veth.interface,
            "address": veth.pod_mac,
            "mtu": veth.mtu,
            "net_ns_fd": namespace.fileno(),
        }
        node.link("add", kind="veth", ifname=veth.name, address=veth.host_mac, mtu=veth.mtu, peer=peer)
    return msgspec.structs.replace(veth, ifindex=socket.if_nametoindex(veth.name))


def configure_host_end(node: IPRoute, veth: Veth) -> None:
    """Bring the node's end up with all that belongs to it. Repeating it repairs."""
    index = veth.ifindex
    if veth.ingress:
        put_limit(node, index, veth.ingress, veth.mtu)
    with explained(f"configure {veth.name}"), closing(Writer()) as writer:
        node.link("set", index=index, state="up", mtu=veth.mtu, address=veth.host_mac)
        for name, value in host_sysctls(veth).items():  # after the MTU: too small a one removes them
            sysctl.ensure(name, value)
        for lease in veth.leases:
            pod, gateway = parse_address(lease.address), parse_address(lease.gateway)
            writer.put_address(index, gateway, deprecated=lease.version == 6)
            writer.put_neighbour(index, pod, veth.pod_mac)
            writer.put_pod_route(index, pod, gateway)


def withdraw_leases(node: IPRoute, veth: Veth, leases: Iterable[Lease]) -> None:
    """Take from the node's end what it has for leases that `veth` no longer holds."""
    with closing(Writer()) as writer:
        for lease in leases:
            for remove in (writer.delete_pod_route, writer.delete_neighbour):
                with explained(f"take {lease.address} from {veth.name}", tolerate=_NOT_THERE):
                    remove(veth.ifindex, parse_address(lease.address))
            if all(lease.gateway != kept.gateway for kept in veth.leases):
                _delete_address(node, veth.ifindex, lease.gateway)


def set_alias(veth: Veth, alias: str) -> None:
    with explained(f"set the alias of {veth.name}"), closing(Writer()) as writer:
        writer.put_alias(veth.ifindex, alias)


def delete(node: IPRoute, veth: Veth) -> None:
    """Remove both ends, and with them their addresses, routes and neighbours."""
    with explained(f"delete {veth.name}", tolerate=_GONE):
        node.link("del", ifname=veth.name)


def host_sysctls(veth: Veth) -> dict[str, str]:
    conf = f"ipv6/conf/{veth.name}"
    if veth.has_ipv6:
        return {f"{conf}/accept_ra": "0", f"{conf}/accept_dad": "0", f"{conf}/disable_ipv6": "0"}
    # Otherwise the pod could reach the node by link-local addresses. The folder is missing where the
    # kernel has no IPv6, or the MTU is too small for it.
    if not (_IPV6_SETTINGS / "conf" / veth.name).exists():
        return {}
    return {f"{conf}/accept_ra": "0", f"{conf}/disable_ipv6": "1"}


def _pod_sysctls(veth: Veth) -> dict[str, str]:
    conf = f"ipv6/conf/{veth.interface}"
    quiet = {f"{conf}/accept_ra": "0", f"{conf}/accept_dad": "0"}  # no solicitations that nobody answers
    if veth.has_ipv6:
        return {**quiet, f"{conf}/disable_ipv6": "0", "ipv6/conf/lo/disable_ipv6": "0"}
    return quiet if (_IPV6_SETTINGS / "conf" / veth.interface).exists() else {}


def _delete_address(netlink: IPRoute, index: int, address: str) -> None:
    with explained(f"delete the address {address}", tolerate=_NOT_THERE):
        netlink.addr("del", index=index, address=address, prefixlen=parse_address(address).max_prefixlen)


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
