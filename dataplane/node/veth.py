"""The values that describe the veth between a pod and its node. They are stored in ipam.json."""

import errno
import hashlib
import os
import re
from pathlib import Path
from typing import Annotated

import msgspec

from dataplane.addresses import parse_address
from dataplane.errors import DataplaneError
from dataplane.kernel import netns
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.shaping import RateLimit
from dataplane.kernel.tags import POD_LINK_PREFIX
from dataplane.state import HostPort, PodLink, Protocol

PortNumber = Annotated[int, msgspec.Meta(ge=1, le=65535)]

_MAX_LINK_NAME = 15
_POD_LINK = re.compile(f"{POD_LINK_PREFIX}[0-9a-f]{{12}}")
IPV6_SETTINGS = Path("/proc/sys/net/ipv6")
# What the kernel answers for a link or rule that is missing, and also for a route or address that is.
GONE = (errno.ENODEV, errno.ENOENT)
NOT_THERE = (*GONE, errno.ESRCH, errno.EADDRNOTAVAIL)


class Netns(msgspec.Struct, frozen=True):
    """A namespace by path and inode. A descriptor would keep it alive after its pod."""

    path: str
    inode: int

    @classmethod
    def of_pod(cls, path: str) -> "Netns":
        """Identify the namespace at `path`. Raises unless it is a network namespace other than the node's."""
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
        """Whether the path still leads to this same namespace."""
        try:
            return Netns.of_pod(self.path) == self
        except DataplaneError:
            return False


UNKNOWN_NETNS = Netns("", 0)  # for a record that was rebuilt from a link whose namespace was not found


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
    """A pod's veth pair, with all that is configured on its two ends.

    `interface` is the pod's end. `name` and `ifindex` (0 until it exists) are of the node's end.

    `ingress` limits what the node's end sends, and `egress` what the pod's does. `route_mtu` is on the pod's
    default routes, and is 0 where they have the link's. Of two `leases` of a family, the pod sends from the
    later.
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
    def link(self) -> PodLink:
        """This veth as a backend is told of it."""
        return PodLink(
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


def veth_name(container_id: str, interface: str) -> str:
    """The name of the node's end. It is a hash, so a DEL can find the link without any record."""
    digest = hashlib.sha256(f"{container_id}/{interface}".encode()).hexdigest()
    return (POD_LINK_PREFIX + digest)[:_MAX_LINK_NAME]


def is_pod_link(name: str) -> bool:
    return bool(_POD_LINK.fullmatch(name))


def random_mac() -> str:
    """A locally administered MAC. udev replaces a MAC that the kernel chose, but not one that was given."""
    return (b"\x02" + os.urandom(5)).hex(":")


def delete_address(writer: Writer, index: int, address: str) -> None:
    """Take a /32 or /128 from either end of a veth, if it is there."""
    parsed = parse_address(address)
    with explained(f"delete the address {address}", tolerate=NOT_THERE):
        writer.delete_address(index, parsed, parsed.max_prefixlen)
