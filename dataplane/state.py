"""The desired state, as plain frozen values that know nothing of Kubernetes."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from dataplane.addresses import Address, Network, with_port


class Protocol(IntEnum):
    TCP = 6
    UDP = 17


class Endpoint(NamedTuple):
    address: Address
    port: int

    def __str__(self) -> str:
        return with_port(self.address, self.port)


class FrontendKey(NamedTuple):
    """What a client dials."""

    address: Address
    port: int
    protocol: Protocol

    def __str__(self) -> str:
        return f"{with_port(self.address, self.port)}/{self.protocol.name}"


@dataclass(frozen=True, slots=True)
class Frontend:
    """Where connections to one address and port go. Without backends they are refused."""

    backends: frozenset[Endpoint]


@dataclass(frozen=True, slots=True)
class Peer:
    """A node as the cluster describes it, with at most one address and pod CIDR per family."""

    addresses: tuple[Address, ...]
    pod_cidrs: tuple[Network, ...]
    drops_foreign_addresses: bool = False


@dataclass(frozen=True, slots=True)
class PeerPath:
    """How this node deals with another.

    Pods reach `direct_addresses` under their own address, and the peer's other addresses as they
    reach the outside. Tunnel packets are accepted from `tunnel_address`.
    """

    pod_cidrs: tuple[Network, ...]
    direct_addresses: tuple[Address, ...]
    tunnel_address: Address | None


@dataclass(frozen=True, slots=True)
class PodPort:
    """A pod's veth pair. `name`, `ifindex` and `host_mac` are of the end that stays on the node."""

    name: str
    ifindex: int
    host_mac: str
    pod_mac: str
    addresses: tuple[Address, ...]


@dataclass(frozen=True, slots=True)
class Uplink:
    """A link to other machines. `sources` holds the address to masquerade to, per family.

    `mac` is empty on a link without Ethernet headers, such as WireGuard's.
    """

    name: str
    ifindex: int
    mac: str
    mtu: int
    sources: tuple[Address, ...]


@dataclass(frozen=True, slots=True)
class Tunnel:
    """The VXLAN link, whose `sources` are the pod gateways. Its packets use `address` and `port`."""

    link: Uplink
    address: Address
    port: int


@dataclass(frozen=True, slots=True)
class LocalNode:
    """This node. Pod traffic to `unmasqueraded` networks leaves with the pod's own address."""

    pod_cidrs: tuple[Network, ...]
    addresses: frozenset[Address]
    uplinks: tuple[Uplink, ...]
    tunnel: Tunnel | None
    unmasqueraded: frozenset[Network]

    @property
    def links(self) -> tuple[Uplink, ...]:
        return (*self.uplinks, self.tunnel.link) if self.tunnel else self.uplinks
